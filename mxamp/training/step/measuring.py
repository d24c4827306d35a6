"""Reading gradients without changing a step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, at_least_float32, stored_values
from mxamp._mxnet.patches.autograd import recorded_name

import numpy


def largest_magnitude(arrays: Iterable[NDArray]) -> float:
    """Infinite if any value is not finite."""
    values = (x for x in map(stored_values, arrays) if x.size)
    largest = numpy.max([0.0, *(abs(at_least_float32(x).asnumpy()).max() for x in values)])
    return float(largest) if math.isfinite(largest) else math.inf


def gradients_aside(heads: Sequence[NDArray], weights: Sequence[NDArray]) -> dict[int, NDArray]:
    """The gradients of those `weights` that `heads` depend on, by position. None is written."""
    recorded = [as_nd(head) for head in heads if recorded_name(head)]
    names = {name for head in recorded for name in mx.autograd.get_symbol(head).list_inputs()}
    used = {i: as_nd(weight) for i, weight in enumerate(weights) if recorded_name(weight) in names}
    found = mx.autograd.grad(recorded, list(used.values())) if used else ()
    return dict(zip(used, found))
