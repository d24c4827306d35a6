"""Operators that only choose or repeat values. Inside a fused program they cost nothing."""

from __future__ import annotations

from itertools import zip_longest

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


@decomposes("broadcast_to", "broadcast_axis")
def broadcast(op: Operation) -> Tensor:
    if op.node.op == "broadcast_to":
        extents = dict(enumerate(op.integers("shape")))
    else:
        extents = {dim % op.rank: n for dim, n in zip(op.integers("axis"), op.integers("size"))}
    dims = (x or op.new_dimension(max(extents.get(i, 1), 1)) for i, x in enumerate(op.dims))
    return Tensor(op.input(0), tuple(dims))


@decomposes("tile")
def tile(op: Operation) -> Tensor:
    counts = op.integers("reps")
    if not counts or min(counts) < 1:
        raise Unsupported("an empty result")
    pairs = list(zip_longest(reversed(counts), reversed(op.dims)))[::-1]
    return Tensor(op.input(0), tuple(op.new_dimension(n or 1) + (x or ()) for n, x in pairs))


@decomposes("repeat")
def repeat(op: Operation) -> Tensor:
    if not op.text("axis") or op.integer("repeats") < 1:
        raise Unsupported("a flat or an empty result")
    dims = list(op.dims)
    dims[op.dim()] += op.new_dimension(op.integer("repeats"))
    return Tensor(op.input(0), tuple(dims))


@decomposes("depth_to_space", "space_to_depth")
def pixel_shuffle(op: Operation) -> Tensor:
    row, column = (op.new_dimension(op.integer("block_size")) for _ in range(2))
    images, channels, height, width = op.dims
    deep = (images, row + column + channels, height, width)
    wide = (images, channels, height + row, width + column)
    given, result = (deep, wide) if op.node.op == "depth_to_space" else (wide, deep)
    return Tensor(op.input(0, given), result)


@decomposes("SequenceMask")
def sequence_mask(op: Operation) -> Value:
    op.take_dims_of(0)
    if not op.flag("use_sequence_length") or op.rank < 2:
        raise Unsupported("no lengths")
    time = op.integer("axis")
    lengths = op.input(1, [op.dims[1 - time]])
    return where(position(op.dims[time]) < floor(lengths), op.input(0), op.number("value"))
