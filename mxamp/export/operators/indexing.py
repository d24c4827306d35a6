"""Slices and look-ups. MXNet clips or wraps an index that ONNX would refuse."""

from __future__ import annotations

from mxamp.export.operation import END, Operation
from mxamp.export.registry import translates


@translates("slice")
def slice_(op: Operation) -> str:
    return sliced(op, op.x)


def sliced(op: Operation, x: str) -> str:
    begin, end = op.optional_integers("begin"), op.optional_integers("end")
    steps = [step or 1 for step in op.optional_integers("step")] or [1] * len(begin)
    starts = [(0 if s > 0 else -1) if b is None else b for b, s in zip(begin, steps)]
    ends = [(END if s > 0 else -END) if e is None else e for e, s in zip(end, steps)]
    return op("Slice", x, starts, ends, list(range(len(begin))), steps)


@translates("slice_axis")
def slice_axis(op: Operation) -> str:
    axis, begin, end = op.axis(), op.integer("begin"), op.integers("end")
    y, last = op.part(op.x, axis, begin, *end), (end or [0])[0]
    has_fixed_length = (begin < 0) == (last <= 0)  # both ends count from the same side
    return op.with_extents(y, {axis: last - begin}) if has_fixed_length and last - begin > 1 else y


@translates("slice_like")
def slice_like(op: Operation) -> str:
    axes = [axis % op.rank() for axis in op.integers("axes")] or list(range(op.rank()))
    ends = op.vector(*(op.extent(axis, 1) for axis in axes))
    y = op("Slice", op.x, [0] * len(axes), ends, axes)
    if all(op.is_fixed(axis) and op.is_fixed(axis, 1) for axis in axes):
        return y
    return op.reshape(y, *(op.extent(i, 1) if i in axes else 0 for i in range(op.rank())))


@translates("Crop")
def crop(op: Operation) -> str:
    op.without_effect("num_args")
    fixed, offset = op.integers("h_w"), op.integers("offset")
    size = op.extents(2, operand=1) if len(op.inputs) == 2 else op.value(fixed)
    is_centred = op.flag("center_crop")
    start = op("Div", op("Sub", op.extents(2), size), 2) if is_centred else op.value(offset)
    y = op("Slice", op.x, start, op("Add", start, size), [2, 3])
    return op.reshape(y, 0, 0, size)  # which fails, as MXNet does, for a picture that is too small


@translates("reverse")
def reverse(op: Operation) -> str:
    axes = op.integers("axis")
    return op("Slice", op.x, [-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes))


def _in_range(op: Operation, indices: str, extent: str, mode: str | None) -> str:
    extent = op("Squeeze", extent)
    if mode == "wrap":
        return op("Mod", indices, extent)
    return op("Clip", indices, 0, op("Sub", extent, 1))


@translates("Embedding", "_contrib_SparseEmbedding")
def embedding(op: Operation) -> str:
    op.without_effect("output_dim", "dtype", "deterministic")  # the weight shows the first two
    return op("Gather", op.inputs[1], op("Clip", op.indices(0), 0, op.integer("input_dim") - 1))


@translates("take", mode=("clip", "wrap"))
def take(op: Operation) -> str:
    axis = op.axis()
    return op(
        "Gather", op.x, _in_range(op, op.indices(1), op.extent(axis), op.text("mode")), axis=axis
    )


@translates("pick")
def pick(op: Operation) -> str:
    axis = op.axis()
    indices = _in_range(op, op.indices(1), op.extent(axis), op.text("mode"))
    indices = op.reshape(indices, op.extents(0, axis), 1, op.extents(axis + 1))
    y = op("GatherElements", op.x, indices, axis=axis)
    return y if op.flag("keepdims") or op.rank() == 1 else op("Squeeze", y, [axis])


@translates("batch_take")
def batch_take(op: Operation) -> str:
    rows = op("Flatten", op.x, axis=op.rank() - 1) if op.rank() > 2 else op.x
    places = _in_range(op, op.reshape(op.indices(1), -1, 1), op.extent(-1), "clip")
    return op("Reshape", op("GatherElements", rows, places, axis=1), op.extents(operand=1))


@translates("gather_nd")
def gather_nd(op: Operation) -> str:
    indices = op("Transpose", op.indices(1), perm=[*range(1, op.rank(1)), 0])
    op.pinned(0, 1)  # it decides the result's rank
    return op("GatherND", op.x, indices)


@translates("one_hot")
def one_hot(op: Operation) -> str:
    op.without_effect("dtype")  # it is the inferred one
    classes = op.count_to(op.vector(op.integer("depth")))
    is_hot = op("Equal", op("Unsqueeze", op.indices(0), [-1]), classes)
    on, off = (op.typed(op.number(key), "float64") for key in ("on_value", "off_value"))
    return op.cast(op("Where", is_hot, on, off))
