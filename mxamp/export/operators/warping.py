"""Operators that read a picture between its pixels, or compare it with a shifted one."""

from __future__ import annotations

import itertools
import math

from mxamp.export.operation import Operation
from mxamp.export.operators.convolution import window
from mxamp.export.operators.detection import grid
from mxamp.export.registry import translates

import numpy


def _sampled(op: Operation, x: str, places: str, align_corners: int) -> str:
    """`places` has the shape (batch, height, width, 2), with x and y from -1 to 1."""
    options = {"mode": "bilinear", "padding_mode": "zeros"}
    return op("GridSample", x, places, align_corners=align_corners, **options)


def _channels_last(op: Operation, x: str) -> str:
    return op("Transpose", x, perm=[0, 2, 3, 1])


def _affine_grid(op: Operation, matrices: str) -> str:
    """Of the shape (batch, 2, height, width)."""
    height, width = op.integers("target_shape")
    y, x = numpy.meshgrid(*(numpy.linspace(-1, 1, n) for n in (height, width)), indexing="ij")
    places = op.typed([x.ravel(), y.ravel(), numpy.ones(x.size)], op.dtypes[0])
    return op.reshape(op("MatMul", op.reshape(matrices, -1, 2, 3), places), -1, 2, height, width)


@translates("GridGenerator")
def grid_generator(op: Operation) -> str:
    if op.text("transform_type") == "affine":
        return _affine_grid(op, op.x)
    op.without_effect("target_shape")  # a flow has its own
    pixels = op.reshape(op("Transpose", grid(op), perm=[2, 1, 0]), 2, op.extents(2))
    last = op.cast(op("Sub", op.vector(op.extent(3), op.extent(2)), 1))
    return op("Sub", op("Div", op("Add", op.x, pixels), op.along(op("Mul", last, 0.5), 0, 3)), 1.0)


@translates("BilinearSampler")
def bilinear_sampler(op: Operation) -> str:
    return _sampled(op, op.x, _channels_last(op, op.inputs[1]), align_corners=1)


@translates("SpatialTransformer", transform_type=("affine",), sampler_type=("bilinear",))
def spatial_transformer(op: Operation) -> str:
    op.without_effect("transform_type", "sampler_type")
    return _sampled(op, op.x, _channels_last(op, _affine_grid(op, op.inputs[1])), align_corners=1)


def _moved_places(op: Operation, taps: int) -> str:
    """The pixel (x, y) that each tap reads: shape (batch * groups, taps, height, width, 2)."""
    geometry = window(op)
    offsets = op.reshape(op.inputs[1], -1, taps, 2, op.extents(2, operand=1))
    offsets = op("Gather", op("Transpose", offsets, perm=[0, 1, 3, 4, 2]), [1, 0], axis=4)
    cells = numpy.array(list(itertools.product(*map(range, geometry["kernel_shape"]))))
    first = (cells * geometry["dilations"] - geometry["pads"][:2])[:, None, None, ::-1]
    corners = op("Mul", grid(op, 1, "float32"), op.typed(geometry["strides"][::-1], "float32"))
    corners = op.reshape(corners, op.extents(2, operand=1), 2)
    return op("Add", op("Add", corners, op.typed(first, "float32")), offsets)


@translates(
    "_contrib_DeformableConvolution",
    "_contrib_ModulatedDeformableConvolution",
    layout=(None, "NCHW"),
)
def deformable_convolution(op: Operation) -> str:
    """Each tap is sampled into a channel of its own, and a 1x1 convolution sums them."""
    op.without_effect("im2col_step")
    is_modulated, taps = "Modulated" in op.node.op, math.prod(op.integers("kernel"))
    weight, *bias = op.inputs[2 + is_modulated :]
    channels, groups, size = (
        op.pinned(1),
        op.integer("num_deformable_group"),
        op.extents(2, operand=1),
    )
    op.compute_in("float32")  # float16 has too few digits for a place
    places, sides = (
        _moved_places(op, taps),
        op.cast(op.vector(op.extent(3), op.extent(2)), "float32"),
    )
    if is_modulated:
        factors = op.inputs[2]
    else:  # it gives 0 outside the picture, and repeats the last row and column inside it
        is_inside = op("And", op("GreaterOrEqual", places, 0.0), op("Less", places, sides))
        factors = op("ReduceMin", op.cast(is_inside, "float32"), axes=[4])
        places = op("Max", op("Min", places, op("Sub", sides, 1.0)), 0.0)
    places = op("Sub", op("Div", op("Add", op("Add", places, places), 1.0), sides), 1.0)
    pictures = op.reshape(op.x, -1, channels // groups, op.extents(2))
    values = _sampled(op, pictures, op.reshape(places, 0, taps, -1, 2), align_corners=0)
    values = op("Mul", values, op.reshape(factors, op("Shape", values, end=1), 1, taps, -1))
    columns = op.reshape(values, -1, channels * taps, size)
    columns = columns if op.dtype == "float32" else op.cast(columns)
    weight = op.reshape(weight, 0, -1, 1, 1)
    return op("Conv", columns, weight, *bias, group=op.integer("num_group"), kernel_shape=[1, 1])


@translates("Correlation")
def correlation(op: Operation) -> str:
    """One channel for each shift of the second picture: the mean over a patch and all channels."""
    reach, step, pad = map(op.integer, ("max_displacement", "stride2", "pad_size"))
    first, second = (op("Pad", x, [0, 0, pad, pad] * 2) for x in op.inputs)

    def shifted(x: str, *shift: int) -> str:
        ends = [n - reach or 2**31 - 1 for n in shift]
        return op("Slice", x, [reach + n for n in shift], ends, [2, 3])

    centre, maps = shifted(first, 0, 0), []
    for shift in itertools.product(range(-(reach // step) * step, reach + 1, step), repeat=2):
        other = shifted(second, *shift)
        is_product = op.flag("is_multiply")
        terms = op("Mul", centre, other) if is_product else op("Abs", op("Sub", centre, other))
        maps.append(op("ReduceMean", terms, axes=[1]))
    patch = {
        "kernel_shape": [op.integer("kernel_size")] * 2,
        "strides": [op.integer("stride1")] * 2,
    }
    return op("AveragePool", op("Concat", *maps, axis=1), **patch)
