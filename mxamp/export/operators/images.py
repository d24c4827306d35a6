"""The operators behind Gluon's transforms. A picture is (height, width, channel), or a batch."""

from __future__ import annotations

from mxamp.export.operation import END, Operation
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported

# OpenCV's interpolations, by the number that MXNet passes to it.
_INTERPOLATIONS = {"0": "nearest", "1": "linear", "2": "cubic"}


@translates("_image_to_tensor")
def to_tensor(op: Operation) -> str:
    op.compute_in("float32")
    return op("Div", op.transposed(op.x, [2, 0, 1] if op.rank() == 3 else [0, 3, 1, 2]), 255.0)


@translates("_image_normalize")
def normalize(op: Operation) -> str:
    channels = op.pinned(op.rank() - 3)
    op.compute_in(op.dtype if "float" in op.dtype else "float32")
    mean, deviation = (
        op.typed(op.numbers(key)[:channels], op.dtypes[0]).reshape(-1, 1, 1)
        for key in ("mean", "std")
    )
    return op.as_output(op("Div", op("Sub", op.x, mean), deviation))


def _new_size(op: Operation) -> str:
    size, is_proportional = op.integers("size"), op.flag("keep_ratio")
    if len(size) == 2 or not is_proportional:
        return op.value([size[-1], size[0]])
    sides = op.extents(op.rank() - 3, op.rank() - 1)
    return op("Div", op("Mul", sides, size[0]), op("ReduceMin", sides))


def _nearest(op: Operation) -> str:
    """OpenCV's pixels, by its own float64 steps. Resize rounds in float32, and picks others."""
    y, size = op.x, _new_size(op)
    for place, axis in enumerate((op.rank() - 3, op.rank() - 2)):
        old, new = op.extent(axis), op.part(size, 0, place, place + 1)
        step = op("Reciprocal", op("Div", op.cast(new, "float64"), op.cast(old, "float64")))
        sources = op("Mul", op.cast(op.count_to(new), "float64"), step)
        y = op("Gather", y, op.cast(sources, "int64"), axis=axis)
    return y


@translates("_image_resize", interp=tuple(_INTERPOLATIONS))
def resize(op: Operation) -> str:
    mode = _INTERPOLATIONS[str(op.text("interp"))]
    if mode == "nearest":
        return _nearest(op)
    if "float" not in op.dtype:
        raise Unsupported(f"{op.dtype} pixels, which OpenCV interpolates in fixed point")
    interpolation = {"mode": mode, "coordinate_transformation_mode": "half_pixel"}
    x = op.transposed(op.x if op.rank() == 4 else op.unsqueezed(op.x, 0), [0, 3, 1, 2])
    size = op.vector(op("Shape", x, end=2), _new_size(op))
    if mode == "cubic":
        # onnxruntime would cancel the two transpositions, and then refuse to shrink that layout.
        planes = op.reshape(x, -1, 1, op("Shape", x, start=2))
        sides = op.vector(op("Shape", planes, end=2), _new_size(op))
        y = op("Reshape", op("Resize", planes, "", "", sides, **interpolation), size)
    else:
        y = op("Resize", x, "", "", size, **interpolation)
    y = op.transposed(y, [0, 2, 3, 1])
    return y if op.rank() == 4 else op("Squeeze", y, [0])


@translates("_image_crop")
def crop(op: Operation) -> str:
    left, top, width, height = map(op.integer, ("x", "y", "width", "height"))
    axes = [op.rank() - 3, op.rank() - 2]
    y = op("Slice", op.x, [top, left], [top + height, left + width], axes)
    return op.with_extents(y, dict(zip(axes, (height, width))))


@translates("_image_flip_left_right", "_image_flip_top_bottom")
def flip(op: Operation) -> str:
    return op("Slice", op.x, [-1], [-END], [int(op.node.op.endswith("right"))], [-1])
