"""Convolutions and resizing."""

from __future__ import annotations

import itertools
import math

from mxamp.export.operation import END, Operation
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported

import numpy

_CHANNELS_FIRST = (None, "NCW", "NCHW", "NCDHW")


def window(op: Operation) -> dict[str, list[int]]:
    op.without_effect("num_filter", "no_bias", "layout")  # the inputs show the first two
    kernel = op.integers("kernel")
    return {
        "kernel_shape": kernel,
        "strides": op.integers("stride") or [1] * len(kernel),
        "dilations": op.integers("dilate") or [1] * len(kernel),
        "pads": (op.integers("pad") or [0] * len(kernel)) * 2,
    }


@translates("Convolution", "Convolution_v1", layout=_CHANNELS_FIRST)
def convolution(op: Operation) -> str:
    return op("Conv", *op.inputs, group=op.integer("num_group"), **window(op))


@translates("Deconvolution", layout=_CHANNELS_FIRST)
def deconvolution(op: Operation) -> str:
    geometry = window(op)
    kernel, strides = geometry["kernel_shape"], geometry["strides"]
    extra = op.integers("adj") or [0] * len(kernel)
    if any(target := op.integers("target_shape")):  # it overrides `pad` and `adj`
        excess = [
            strides[i] * (op.pinned(2 + i) - 1) + geometry["dilations"][i] * (k - 1) + 1 - target[i]
            for i, k in enumerate(kernel)
        ]
        geometry["pads"], extra = [(n + 1) // 2 for n in excess] * 2, [n % 2 for n in excess]
    # ONNX limits output_padding by the stride, so as much as can be comes off the padding.
    before = geometry["pads"][: len(kernel)]
    geometry["pads"] = before + [max(pad - more, 0) for pad, more in zip(before, extra)]
    geometry["output_padding"] = [max(more - pad, 0) for pad, more in zip(before, extra)]
    return op("ConvTranspose", *op.inputs, group=op.integer("num_group"), **geometry)


@translates("UpSampling")
def upsampling(op: Operation) -> str:
    scale, channels = op.integer("scale"), op.integer("num_filter")
    combination = op.text("multi_input_mode")
    op.without_effect("num_args")
    if op.text("sample_type") == "bilinear":  # a deconvolution, whatever its weights are
        return op(
            "ConvTranspose",
            *op.inputs,
            group=channels,
            kernel_shape=[2 * scale - scale % 2] * 2,
            strides=[scale] * 2,
            pads=[scale // 2] * 4,
        )
    nearest = {
        "mode": "nearest",
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    maps = [op("Resize", op.x, "", op.typed([1, 1, scale, scale], "float32"), **nearest)]
    for i in range(1, len(op.inputs)):  # each is brought to the size of the first
        size = op.vector(op.extents(0, 2, i), op("Mul", op.extents(2), scale))
        maps.append(op("Resize", op.inputs[i], "", "", size, **nearest))
    if len(maps) == 1:
        return maps[0]
    return op("Sum", *maps) if combination == "sum" else op("Concat", *maps, axis=1)


def _one_hot_kernels(op: Operation, channels: int, kernel: list[int]) -> numpy.ndarray:
    """For each channel, a filter for each tap that reads just that tap."""
    return op.typed(numpy.tile(numpy.eye(math.prod(kernel)), (channels, 1))).reshape(-1, 1, *kernel)


@translates("im2col")
def patches(op: Operation) -> str:
    """A slice for each tap, which starts there and ends where the last patch has that tap."""
    geometry, count = window(op), op.rank() - 2
    kernel, pads = geometry["kernel_shape"], geometry["pads"][:count]
    x, taps = op("Pad", op.x, [0, 0, *pads] * 2), []
    for tap in itertools.product(*map(range, kernel)):
        starts = [i * d for i, d in zip(tap, geometry["dilations"])]
        ends = [(i + 1 - k) * d or END for i, k, d in zip(tap, kernel, geometry["dilations"])]
        part = op("Slice", x, starts, ends, range(2, op.rank()), geometry["strides"])
        taps.append(op.reshape(part, 0, 0, -1))
    return op.reshape(op("Concat", *taps, axis=2), 0, op("Mul", op.extent(1), len(taps)), -1)


@translates("col2im")
def summed_patches(op: Operation) -> str:
    geometry, size = window(op), op.integers("output_size")
    kernel, pads = geometry["kernel_shape"], geometry["pads"][: len(size)]
    spans = zip(size, pads, kernel, geometry["dilations"], geometry["strides"])
    steps, extra = zip(*(divmod(n + 2 * p - d * (k - 1) - 1, s) for n, p, k, d, s in spans))
    channels = op.pinned(1) // math.prod(kernel)
    x = op.reshape(op.x, 0, 0, *(count + 1 for count in steps))
    geometry["pads"] = [0] * len(geometry["pads"])
    y = op("ConvTranspose", x, _one_hot_kernels(op, channels, kernel), group=channels, **geometry)
    y = op("Pad", y, [*[0] * (len(size) + 4), *extra])
    return op("Slice", y, pads, [p + n for p, n in zip(pads, size)], range(2, len(size) + 2))


def _resized_extents(op: Operation) -> str:
    mode, size = str(op.text("mode")), op.extents(2)
    fixed = [op.integer("height"), op.integer("width")]
    factors = op.numbers("scale_height") + op.numbers("scale_width")
    is_odd = op("Mod", size, 2)

    def scaled(extents: str) -> str:
        if len(factors) != 2:
            raise Unsupported("only one of scale_height and scale_width")
        return op.cast(
            op("Mul", op.cast(extents, "float32"), op.typed(factors, "float32")), "int64"
        )

    if mode == "size":
        return op.value(fixed) if op.text("scale_height") is None else scaled(size)
    if mode == "like":
        return op.extents(2, operand=1)
    if mode == "odd_scale":
        return op("Add", scaled(op("Sub", size, is_odd)), is_odd)
    is_wrong = is_odd if "even" in mode else op("Sub", 1, is_odd)
    return op("Add" if mode.endswith("up") else "Sub", size, is_wrong)


@translates("_contrib_BilinearResize2D")
def bilinear_resize(op: Operation) -> str:
    size = op.vector(op.extents(0, 2), _resized_extents(op))
    grid = "align_corners" if op.flag("align_corners") else "pytorch_half_pixel"
    return op("Resize", op.x, "", "", size, mode="linear", coordinate_transformation_mode=grid)
