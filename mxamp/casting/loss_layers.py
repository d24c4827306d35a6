"""Loss scaling for the layers that make their own gradient, such as SoftmaxOutput.

They ignore the scaled gradient that reaches them. So their input is multiplied by a one-element
array, which holds 1 during the forward pass and the loss scale during the backward pass.

What Python code does with its gradient cannot be known. So the outputs of a `Custom` operator are
also divided by that array: it sees the true gradient, and whatever it returns is scaled.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable

from mxamp._mxnet import Context, NDArray, mx
from mxamp._mxnet.arrays import converted, empty, is_sparse
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.autograd import is_differentiated, recorded_name
from mxamp._mxnet.record import as_outputs_of_one_operator
from mxamp._util.runtime import runtime

_MAX_USES = 2**16  # of recordings that wait for their backward pass


@dataclass
class _ScaleBuffers:
    by_device: dict[Context, NDArray] = field(default_factory=dict)
    uses: OrderedDict[str, NDArray] = field(default_factory=OrderedDict)  # by recorded name
    # MXNet's engine keeps the order in which work was queued, so it is enough to queue under this.
    lock: threading.RLock = field(default_factory=threading.RLock)


_state = runtime.process_state(_ScaleBuffers)


@contextmanager
def scale_buffer(ctx: Context) -> Iterator[NDArray]:
    """The array to multiply by, which holds 1 for the operators queued inside this block."""
    with _state.lock:
        if ctx not in _state.by_device:
            _state.by_device[ctx] = empty((1,), ctx)
            fill(_state.by_device[ctx], 1.0)
        # A backward pass clears the record of its inputs, so each use has a view of its own.
        view = _state.by_device[ctx].detach()
        if mx.autograd.is_recording():
            mx.autograd.mark_variables([view], [view], "null")  # gives it a name
            _state.uses[recorded_name(view) or ""] = _state.by_device[ctx]
            if len(_state.uses) > _MAX_USES:
                _state.uses.popitem(last=False)
        yield view


def take_scale_buffers(names: set[str], is_last_pass: bool) -> list[NDArray]:
    """The buffers that these inputs of a backward pass stand for. They are taken out of `names`."""
    if not _state.uses:
        return []
    with _state.lock:
        found = _state.uses.keys() & names
        names -= found
        buffers = map(_state.uses.pop if is_last_pass else _state.uses.__getitem__, found)
        return list({id(buffer): buffer for buffer in buffers}.values())


@contextmanager
def scaled_by(scale: float, buffers: Collection[NDArray]) -> Iterator[None]:
    """The buffers hold `scale` for the backward pass that is queued inside this block."""
    changed = buffers if scale != 1 else ()
    with _state.lock if buffers else nullcontext():
        try:
            for buffer in changed:
                fill(buffer, scale)
            yield
        finally:
            for buffer in changed:
                fill(buffer, 1.0)


def fill(buffer: NDArray, value: float) -> None:
    with mx.autograd.pause():
        call("_full", shape=(1,), value=value, ctx=buffer.context, dtype=FLOAT32, out=buffer)


def by_buffer(op: str, array: NDArray, buffer: NDArray) -> NDArray:
    dtype = dtype_of(array)
    if dtype == FLOAT32:
        return call(op, array, buffer)
    wide = "float64" if dtype == "float64" else FLOAT32
    return converted(call(op, converted(array, wide), converted(buffer, wide)), dtype)


def with_true_gradients(run: Callable[[list[NDArray]], Any], inputs: Sequence[NDArray]) -> Any:
    """`run(inputs)`, recorded so that its own backward code never meets the loss scale."""
    needs_gradient = [is_differentiated(array) for array in inputs]

    def through(op: str, array: NDArray) -> NDArray:
        with scale_buffer(array.context) as buffer:
            return by_buffer(op, array, buffer) if "float" in dtype_of(array) else array

    if not any(needs_gradient) or any(map(is_sparse, inputs)):
        return run(list(inputs))
    result = run([through("broadcast_mul", x) if y else x for x, y in zip(inputs, needs_gradient)])
    if isinstance(result, (list, tuple)):
        outputs = [through("broadcast_div", each) for each in result]
        return type(result)(as_outputs_of_one_operator(outputs))
    return through("broadcast_div", result)
