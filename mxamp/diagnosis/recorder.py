"""A `Tap` that keeps a run from changing anything, and can note the range of every value."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Callable, NamedTuple

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import at_least_float32, is_sparse, stored_values, value_count
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.autograd import is_differentiated
from mxamp.casting.scope import Operation
from mxamp.compiler import table
from mxamp.diagnosis.draws import Draws
from mxamp.numerics.ranges import Range

import numpy


class Event(NamedTuple):
    """An operator gave a value that is not finite."""

    position: int  # in the forward pass
    layer: str
    op: str
    from_finite_inputs: bool
    gives_nan: bool = False


class LayerRanges(NamedTuple):
    inputs: Range
    outputs: Range
    gradients: Range  # of its inputs, as scaled


class Recorder:
    def __init__(self, dtype: str, forward: bool = False, backward: bool = False) -> None:
        """`forward` and `backward` say which values to look at."""
        self._dtype, self._forward, self._backward, self._count = dtype, forward, backward, 0
        self.draws = Draws()
        self.low_layers: dict[str, None] = {}  # an ordered set
        self.forward_events: list[Event] = []
        self.backward_events: list[Event] = []
        self.ranges: dict[str, LayerRanges] = defaultdict(
            lambda: LayerRanges(Range(dtype), Range(dtype), Range(dtype))
        )

    def __call__(
        self,
        operation: Operation,
        inputs: Sequence[NDArray],
        run: Callable[[Sequence[NDArray]], list[NDArray]],
    ) -> list[NDArray]:
        self._count += 1
        event = Event(self._count, operation.layer, operation.layer_op, True)
        if operation.is_low:
            self.low_layers[operation.layer] = None
        if operation.op in table.BATCH_NORMS:
            with mx.autograd.pause():
                inputs = [*inputs[:3], *(call("_copy", each) for each in inputs[3:])]
        if mx.autograd.is_recording():
            inputs = [_kept(array) for array in inputs]
        if self._backward and mx.autograd.is_recording():
            inputs = [_kept(self._watched(array, event, operation.is_low)) for array in inputs]
        drawn = self.draws.result(operation.op, operation.attrs, inputs)
        outputs = run(inputs) if drawn is None else [drawn]
        if self._forward and inputs:
            ranges = self.ranges[operation.layer]
            are_inputs_finite = _add(ranges.inputs, inputs)
            if not _add(ranges.outputs, outputs):
                self.forward_events.append(
                    event._replace(
                        from_finite_inputs=are_inputs_finite, gives_nan=_has_nan(outputs)
                    )
                )
        return outputs

    def _watched(self, array: NDArray, event: Event, is_low: bool) -> NDArray:
        is_plain = dtype_of(array) in (FLOAT32, "float16") and array.ndim and value_count(array)
        if (
            not is_plain
            or is_sparse(array)
            or is_sparse(array.grad)
            or not is_differentiated(array)
        ):
            return array
        ranges = self.ranges[event.layer]

        def note(gradient: NDArray) -> None:
            # An emulated graph rounds this gradient later, in the layer before.
            before = ranges.gradients.overflowing
            is_finite = _add(ranges.gradients, [gradient])
            if not is_finite or (is_low and ranges.gradients.overflowing > before):
                self.backward_events.append(event)

        # Past mxamp's own hook, which is for the user's functions.
        watched = inspect.unwrap(_Watch.__call__)(_Watch(note), array)
        # A Function reads freed memory if its gradient comes in oneDNN's layout. This undoes it.
        return call("_mul_scalar", _kept(watched), scalar=1)


class _Watch(mx.autograd.Function):
    def __init__(self, note: Callable[[NDArray], None]) -> None:
        super().__init__()
        self._note = note

    def forward(self, array: NDArray) -> NDArray:
        return call("_copy", array)

    def backward(self, gradient: NDArray) -> NDArray:
        self._note(gradient)
        return gradient


def _kept(array: NDArray) -> NDArray:
    """Makes the record keep `array`.

    Where an operator's output gets a zero gradient, as before a comparison, MXNet reads its inputs
    and crashes if they were not kept. A hybridized block is spared that, unless run stepwise.
    """
    if not is_sparse(array):
        call("size_array", array)
    return array


def _add(total: Range, arrays: Iterable[NDArray]) -> bool:
    """Returns whether they are finite."""
    before = total.non_finite
    for array in arrays:
        total.add(_floats(array))
    return total.non_finite == before


def _has_nan(arrays: Iterable[NDArray]) -> bool:
    return any(numpy.isnan(_floats(array)).any() for array in arrays)


def _floats(array: NDArray) -> numpy.ndarray:
    with mx.autograd.pause():
        if "float" in dtype_of(array) and (values := stored_values(array)).size:
            return numpy.asarray(at_least_float32(values).asnumpy())
    return numpy.empty(0, FLOAT32)
