"""Repeating a script's edits of a float16 gradient on the float32 copy that the update gets.

Under the switch a gradient array holds true values, so in float16 its small ones read as zero, and
only the copy has them. If the script clips, masks or zeroes the array, that must reach them too.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from mxamp._mxnet import NDArray
from mxamp._mxnet.arrays import as_nd, assign, at_least_float32, is_sparse, value_count
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.autograd import unrecorded
from mxamp._mxnet.patches.flow import CACHED_GRAPH, Run, position_in
from mxamp._mxnet.storage import storage_of
from mxamp.training.step.gradients import Gradient


class PreciseGradients(WeakValueDictionary[int, Gradient]):
    """The gradients that have such a copy, by the storage of their float16 array."""

    def values_of(self, array: NDArray) -> NDArray:
        """A view of the copy's part for `array`, if that is in such a gradient; else `array`."""
        if (gradient := self._owner(array)) is None:
            return array
        values, size = gradient.values(), value_count(array)
        if values.shape == array.shape:
            return values
        start = position_in(gradient.array, array)
        return values.reshape(-1)[start : start + size].reshape(array.shape)

    def computing(
        self, op: str, inputs: Sequence[NDArray], attrs: Mapping[str, Any], out: Any, run: Run
    ) -> Any:
        """Returns `run(inputs)`. If that writes such a gradient, its copy is written too."""
        outputs = [] if out is None else out if isinstance(out, (list, tuple)) else [out]
        written = [x for x in (inputs if op == "reset_arrays" else outputs) if self._owner(x)]
        if not written:
            return run(inputs)
        is_repeatable = len(outputs) == 1 and op != CACHED_GRAPH and "dtype" not in attrs
        if not (is_repeatable and any(map(self._owner, inputs))) or is_sparse(written[0]):
            result = run(inputs)
            for array in written:
                self.overwritten(array, is_copy="copy" in op)
            return result
        with unrecorded():
            wide = [at_least_float32(as_nd(self.values_of(array))) for array in inputs]
            target = self.values_of(written[0])
        result = run(inputs)
        with unrecorded():
            call(op, *wide, out=target, **attrs)
            call("Cast", target, dtype="float16", out=as_nd(written[0]))
        return result

    def overwritten(self, array: NDArray, is_copy: bool) -> None:
        """The script has written values of its own, which replace the copy's."""
        if (gradient := self._owner(array)) is None:
            return
        if value_count(array) == value_count(gradient.array):
            gradient.drop_copy()
        else:
            with unrecorded():
                assign(self.values_of(array), at_least_float32(as_nd(array)))
        if is_copy:
            warn_of_underflow("the script has copied another array into a float16 gradient")

    def _owner(self, array: NDArray) -> Gradient | None:
        gradient = self.get(storage_of(array))
        return gradient if gradient and gradient.is_precise else None


def warn_of_underflow(cause: str) -> None:
    warnings.warn(
        f"{cause}, so its values below 6e-8 reach the update as zero. Change it in place, as with "
        "`grad *= factor` or `out=grad`; or keep the parameters float32; or use scale_loss.",
        RuntimeWarning,
        stacklevel=2,
    )
