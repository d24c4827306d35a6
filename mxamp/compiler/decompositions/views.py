"""Operators that only choose or repeat values. Inside a fused program they cost nothing."""

from __future__ import annotations

from mxamp.compiler.programs.fragments import Operation, Tensor, axes_of, decomposes
from mxamp.compiler.programs.values import Value, floor, position, where
from mxamp.graph.attributes import Unsupported


@decomposes("SliceChannel", "_split_v2")
def split(op: Operation) -> list[Tensor]:
    dim, parts = op.dim(), op.integer("num_outputs" if op.node.op == "SliceChannel" else "sections")
    if parts < 2:
        raise Unsupported("parts of unequal size, or only one")
    op.without_effect("indices")  # Python passes those of the equal parts
    (part_axis,), within = op.divide(dim, parts)
    rest = [] if op.flag("squeeze_axis") else [within]
    dims = [*op.dims[:dim], *rest, *op.dims[dim + 1 :]]
    op.dims[dim] = (part_axis, *(within if rest else ()))
    op.input(0)
    op.part_axes[0] = part_axis
    return [Tensor(Value("input", (), axes_of(dims), (0, i)), tuple(dims)) for i in range(parts)]


@decomposes("broadcast_like")
def broadcast_like(op: Operation) -> Value:
    return op.inputs()[0]


@decomposes("SequenceMask")
def sequence_mask(op: Operation) -> Value:
    op.take_dims_of(0)
    if not op.flag("use_sequence_length") or op.rank < 2:
        raise Unsupported("no lengths")
    time = op.integer("axis")
    lengths = op.input(1, [op.dims[1 - time]])
    return where(position(op.dims[time]) < floor(lengths), op.input(0), op.number("value"))
