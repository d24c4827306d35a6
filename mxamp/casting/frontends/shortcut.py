"""Under "fastest", the calls that the rules leave as they are go straight to MXNet.

On a CPU that setting never hands Python a low array, so such a call needs no look at its dtypes.
For a small model, asking the rules each time would take as long as the operators do.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from mxamp._mxnet import NDArray
from mxamp._mxnet.arrays import value_count
from mxamp._mxnet.dtypes import FASTEST
from mxamp._mxnet.gluon import has_frozen_parameter
from mxamp._mxnet.patches.autograd import autograd_modes
from mxamp._mxnet.runtime import is_built_with
from mxamp._util.runtime import runtime
from mxamp.casting import scope
from mxamp.casting.frontends import low_results, owners, weights
from mxamp.compiler import table
from mxamp.compiler.decisions import Layer
from mxamp.compiler.rules.registry import FASTER_ALONE, REPAIRS, may_need_repair
from mxamp.compiler.rules.site import MIN_VALUES_ALONE

_MAY_CHANGE = table.PRODUCTS | table.LOSS_LAYERS | FASTER_ALONE | {"Custom"}
_MAX_REMEMBERED = 4096


class Unchanged(dict[Hashable, Sequence[Layer]]):
    """Calls that were left as they are, each with what an observer was told of it."""

    def note(self, key: Hashable, layers: Sequence[Layer]) -> None:
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        self[key] = layers

    def recalls(self, key: Hashable) -> bool:
        layers = self.get(key)
        if layers is not None and scope.process.observer:
            scope.process.observer(layers)
        return layers is not None

    def close(self) -> None:
        self.clear()


_unchanged = runtime.process_state(Unchanged)


def is_open() -> bool:
    """Every operator call asks this, so it reads the scope's fields and calls nothing."""
    thread, process = scope.thread, scope.process
    policy = thread.scopes[-1].policy if thread.scopes else process.policy
    if policy is None or policy.dtype != FASTEST or policy.low or process.has_bfloat16_weights:
        return False
    is_watched = thread.tap or thread.observer or thread.exclusions or process.exclusions
    return not (is_watched or is_built_with("CUDA"))


def key_of(arrays: Iterable[NDArray], *more: Hashable) -> Hashable:
    return scope.current_policy(), *autograd_modes(), *more, *[array.shape for array in arrays]


def is_left_alone(op: str, inputs: Sequence[NDArray], values: Iterable[object]) -> bool:
    if not is_open():
        return False
    if scope.process.has_low_results and low_results.kept_array_of(inputs) is not None:
        return False
    if inputs and scope.thread.owner.is_model is not False and weights.owner_of(inputs[0]):
        return False  # its result may be a weight too
    is_followed = op == "FullyConnected" and scope.process.has_attached_gradients
    if is_followed or may_need_repair(op, inputs):
        return False
    if op in table.HANDS_GRADIENT_ON and any(x.grad is not None for x in inputs):
        return False
    if op in table.CANNOT_ADD and any(map(owners.may_accumulate, inputs)):
        return False
    if op not in _MAY_CHANGE:
        return True
    if op in FASTER_ALONE and inputs and value_count(inputs[0]) < MIN_VALUES_ALONE:
        return True
    return _unchanged.recalls(_call_key(op, inputs, values))


def note_left_alone(
    op: str, inputs: Sequence[NDArray], values: Iterable[object], layers: Sequence[Layer]
) -> None:
    if is_open() and (key := _call_key(op, inputs, values)):
        _unchanged.note(key, layers)


def _call_key(op: str, inputs: Sequence[NDArray], values: Iterable[object]) -> Hashable:
    """None for a call whose lowering depends on more than its shapes."""
    owner = scope.thread.owner
    if op != "FullyConnected":
        if op in REPAIRS and len(inputs) > 1:  # a repair looks at the weight
            return None
        return key_of(inputs[:2], op, owner.prefix, str(list(values)))
    is_plain = owner.block is not None and not has_frozen_parameter(owner.block)
    more = op, owner.prefix, str(list(values))
    return key_of(inputs[:1], *more) if is_plain else None
