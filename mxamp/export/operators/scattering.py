"""Writing at indices, selecting by a mask, and arithmetic on indices."""

from __future__ import annotations

import math

from mxamp.export.operation import Operation
from mxamp.export.operators.indexing import sliced
from mxamp.export.registry import translates

import numpy


def _index_rows(op: Operation, operand: int) -> str:
    op.pinned(0, operand)  # it decides how many axes are indexed
    return op.transposed(op.indices(operand), [*range(1, op.rank(operand)), 0])


@translates("scatter_nd")
def scatter_nd(op: Operation) -> str:
    return op("ScatterND", op("Expand", 0.0, op.integers("shape")), _index_rows(op, 1), op.x)


@translates("_contrib_index_copy")
def index_copy(op: Operation) -> str:
    return op("ScatterND", op.x, op.unsqueezed(op.indices(1), 1), op.inputs[2])


@translates("_slice_assign", "_slice_assign_scalar")
def slice_assign(op: Operation) -> str:
    """The same slice of the numbers 0, 1, 2, ... says where the new values go."""
    places = sliced(op, op("Reshape", op.count_to(op("Size", op.x)), op.extents()))
    places = op.reshape(places, -1)
    if len(op.inputs) == 2:
        values = op.reshape(op.inputs[1], -1)
    else:
        values = op("Expand", op.number("scalar"), op("Shape", places))
    return op("Reshape", op("ScatterElements", op.reshape(op.x, -1), places, values), op.extents())


@translates("_contrib_boolean_mask", axis=("0",))
def boolean_mask(op: Operation) -> str:
    op.without_effect("axis")
    return op("Compress", op.x, op.cast(op.inputs[1], "bool"), axis=0)


@translates("_npx_nonzero")
def nonzero(op: Operation) -> str:
    return op.transposed(op("NonZero", op.cast(op.x, "bool")), [1, 0])


@translates("_contrib_index_array")
def index_array(op: Operation) -> str:
    rank = op.rank()
    axes = [axis % rank for axis in op.integers("axes")] or range(rank)
    counts = (op.count_to(op.extent(axis), axis, rank + 1) for axis in axes)
    return op("Concat", *(op("Expand", x, op.vector(op.extents(), 1)) for x in counts), axis=rank)


@translates("_ravel_multi_index", "_unravel_index")
def flat_indices(op: Operation) -> str:
    shape = op.integers("shape")
    strides = numpy.array([math.prod(shape[i + 1 :]) for i in range(len(shape))], numpy.int64)
    if op.node.op == "_ravel_multi_index":
        return op.cast(op("ReduceSum", op("Mul", op.indices(0), strides[:, None]), [0], keepdims=0))
    extents = numpy.array([n if n > 0 else 2**62 for n in shape], numpy.int64)
    upright = (-1, *[1] * op.rank())
    quotients = op("Div", op.indices(0), strides.reshape(upright))
    return op.cast(op("Mod", quotients, extents.reshape(upright)))
