"""Which operands of a single call are a layer's weights, and what was measured of that layer.

A weight is a Parameter's array, what is computed from such arrays alone, or an array that the
script has given a gradient. Arrays take no weak reference, so they are known by their storage.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Callable
from weakref import ref

from mxamp._mxnet import NDArray, Parameter, mx
from mxamp._mxnet.arrays import at_least_float32
from mxamp._mxnet.gluon import gradient_arrays, stored_arrays
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches import autograd
from mxamp._mxnet.patches.autograd import recorded_name, recording_notes
from mxamp._mxnet.record import leaves_of, recorded_operator
from mxamp._mxnet.storage import Held, NotesOnArrays, storage_of
from mxamp._util.runtime import runtime
from mxamp.casting import levels, loss_layers, scope
from mxamp.compiler.lowering import Call, Kept
from mxamp.compiler.single_calls import CallPlan

_MAX_SEARCHES = 256  # in one recording, since each goes through all that came before it


@dataclass
class _Weights:
    # Every call looks here, and a WeakValueDictionary takes four times as long.
    parameters: dict[int, ref[Parameter]] = field(default_factory=dict)
    others: NotesOnArrays[int, object] = field(default_factory=NotesOnArrays)
    outside_blocks: levels.Owner = field(default_factory=levels.Owner)
    recorded_names: set[str | None] = field(default_factory=set)  # of the parameters' arrays

    def close(self) -> None:
        self.others.clear()


_weights = runtime.process_state(_Weights)


def parameter_data(
    plain: Callable[..., NDArray], param: Parameter, *args: Any, **kwargs: Any
) -> Any:
    array = plain(param, *args, **kwargs)
    known = _weights.parameters.get(storage := storage_of(array))
    if known is None or known() is not param:
        _weights.parameters[storage] = ref(param, lambda _: _weights.parameters.pop(storage, None))
    return array


def owner_of(array: NDArray) -> object | None:
    """The Parameter that a weight comes from, or what stands for one. None for other arrays."""
    storage = storage_of(array)
    param = (known := _weights.parameters.get(storage)) and known()
    # The storage of an array that a parameter has dropped may be another array's by now.
    if param is not None and storage in map(storage_of, stored_arrays(param)):
        return param
    return _weights.others.get(storage, (None, None))[1]


def note_result(inputs: Sequence[NDArray], result: object) -> None:
    """For an operator's call: what it has computed from weights alone is a weight."""
    if inputs and all(map(owner_of, inputs)) and isinstance(result, mx.nd.NDArray):
        _note(result, owner_of(inputs[0]))


def is_weight(array: NDArray) -> bool:
    return owner_of(array) is not None or array.grad is not None


def _note(array: NDArray, owner: object) -> object:
    _weights.others.sweep()
    _weights.others[storage_of(array)] = Held(array), owner
    return owner


def judged(plan: CallPlan, inputs: Sequence[NDArray]) -> CallPlan:
    """For a product that may run low: its plan, given its weights and what was measured."""
    plan = plan.given(weights=list(map(is_weight, inputs)))
    if not plan.lowering.is_low:
        return plan
    use, dtype = plan.call, plan.backend.dtype
    is_affected = use.training and plan.given(has_penalty=True).lowering != plan.lowering
    has_penalty = is_affected and follows_input_gradient(inputs[0])
    pairs = [(array, x.is_weight) for array, x in zip(inputs, use.operands) if "float" in x.dtype]
    if weight := [array for array, is_weight in pairs[:2] if is_weight][-1:]:
        owners = [owner_of(weight[0]) or _note(weight[0], levels.Owner())]
    elif (block := scope.thread.owner.block) is not None:
        owners = [*block.collect_params().values(), block]
    else:
        owners = [_weights.outside_blocks]
    data = [array for array, is_weight in pairs if not is_weight] or inputs[:1]
    # Attention's weights carry no less for being nearly equal.
    data = data[:1] if use.op.endswith("valatt") else data
    watch = levels.watch_of(owners, (use.op, use.training))
    if watch.is_due([use.op], data):
        is_lossy = any(levels.loses_signal(array, dtype) for array in data)
        watch.note({use.op: Kept.LAYER if is_lossy else _verdict_on_result(use, inputs, dtype)})
    return plan.given(kept=Kept(watch.found.get(use.op, Kept.NOTHING)), has_penalty=has_penalty)


def _verdict_on_result(use: Call, inputs: Sequence[NDArray], dtype: str) -> Kept:
    attrs = {**use.attrs, "p": 0} if use.op == "RNN" else use.attrs  # so that it draws nothing
    with mx.autograd.pause(train_mode=True):  # in predict mode, oneDNN would reorder the weight
        result = call(use.op, *map(at_least_float32, inputs), **attrs)
    first = result[0] if isinstance(result, list) else result
    return Kept.RESULT if levels.loses_signal(first, dtype) else Kept.NOTHING


def may_get_a_penalty(inputs: Sequence[NDArray], result: NDArray) -> bool:
    """For a recorded dense layer: whether a script may want its second derivative."""
    if not runtime.is_installed(autograd.PATCH):
        return False
    return recorded_operator(result) == "FullyConnected" and any(
        map(follows_input_gradient, inputs[:2])
    )


def follows_input_gradient(array: NDArray) -> bool:
    """Whether it comes from an input that was given a gradient, as for a gradient penalty."""
    if (notes := recording_notes()) is not None:
        notes["searches"] = searches = notes.get("searches", 0) + 1
        if searches > _MAX_SEARCHES:
            return False
    names = leaves_of(array)
    loss_layers.take_scale_buffers(names, is_last_pass=False)
    if not names <= _weights.recorded_names:
        alive = filter(None, (each() for each in list(_weights.parameters.values())))
        trained = filter(gradient_arrays, alive)
        _weights.recorded_names = {recorded_name(x) for p in trained for x in stored_arrays(p)}
    return not names <= _weights.recorded_names
