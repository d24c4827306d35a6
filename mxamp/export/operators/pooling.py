"""Pooling. ONNX's `ceil_mode` drops windows that MXNet keeps, so padding stands in for it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mxamp.export.operation import Operation
from mxamp.export.operators.elementwise import cube_root
from mxamp.export.registry import translates

import numpy


@translates("Pooling", "Pooling_v1", p_value=(None, "1", "2", "3"))
def pooling(op: Operation) -> str:
    rank, kind = op.rank(), op.text("pool_type")
    is_channels_last = (op.text("layout") or "").endswith("C")
    x = op("Transpose", op.x, perm=[0, rank - 1, *range(1, rank - 1)]) if is_channels_last else op.x
    op.without_effect("p_value", "count_include_pad")  # but for lp and avg, which read them
    power = op.integer("p_value") if kind == "lp" else 1
    if power > 1:
        x = op("Pow", x, float(power))
    y = _global(op, x) if op.flag("global_pool") else _windowed(op, x)
    if power > 1:
        y = op("Sqrt", y) if power == 2 else cube_root(op, y)
    return op("Transpose", y, perm=[0, *range(2, rank), 1]) if is_channels_last else y


def _global(op: Operation, x: str) -> str:
    op.without_effect("kernel", "stride", "pad", "pooling_convention")
    kind = op.text("pool_type")
    if kind in ("sum", "lp"):
        return op("ReduceSum", x, list(range(2, op.rank())))
    return op("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)


def _windowed(op: Operation, x: str) -> str:
    kind, kernel = op.text("pool_type"), op.integers("kernel")
    strides = op.integers("stride") or [1] * len(kernel)
    pad = op.integers("pad")[: len(kernel)] or [0] * len(kernel)
    none = [0] * len(kernel)
    # How far the last window may reach past the padding.
    overhang = {
        "valid": none,
        "full": [stride - 1 for stride in strides],
        "same": [size - 1 for size in kernel],
    }[str(op.text("pooling_convention"))]
    after = [a + b for a, b in zip(pad, overhang)]
    window = {"kernel_shape": kernel, "strides": strides}
    is_native = all(a < size for a, size in zip(after, kernel))  # as onnxruntime demands
    counts_pad = op.text("count_include_pad") != "0"

    def padded(values: str, start: Sequence[int], end: Sequence[int], fill: float) -> str:
        return op("Pad", values, [0, 0, *start, 0, 0, *end], fill)

    def mean(values: str, start: list[int], end: list[int]) -> str:
        """Over whole windows, with zeros around."""
        if is_native:
            return op("AveragePool", values, pads=start + end, count_include_pad=1, **window)
        # The product keeps onnxruntime from merging the padding in, and then refusing it.
        values = op("Mul", padded(values, start, end, 0.0), 0.5)
        return op("Mul", op("AveragePool", values, **window), 2.0)

    if op.node.op == "Pooling_v1":  # it pads with zeros, and every window counts as whole
        if kind == "avg":
            return mean(x, pad, after)
        if kind == "max":
            x = padded(padded(x, pad, pad, 0.0), none, overhang, -math.inf)
            return op("MaxPool", x, **window)
    if kind == "max":
        if is_native:
            return op("MaxPool", x, pads=pad + after, **window)
        return op("MaxPool", padded(x, pad, after, float(numpy.finfo(op.dtype).min)), **window)
    if kind != "avg":
        return op("Mul", mean(x, pad, after), float(math.prod(kernel)))
    if counts_pad and overhang == none:
        return mean(x, pad, after)
    if is_native and (pad == none or not counts_pad):
        return op("AveragePool", x, pads=pad + after, count_include_pad=0, **window)
    # The padding may count, but the overhang never does.
    ones = op("Expand", 1.0, op.vector(1, 1, op("Shape", x, start=2)))
    counted = mean(padded(ones, pad, pad, float(counts_pad)), none, overhang)
    # A window with nothing to count in it gives 0.
    return op("Div", mean(x, pad, after), op("Max", counted, 1e-4))


@translates("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(op: Operation) -> str:
    height, width = ((op.integers("output_size") or [1]) * 2)[:2]
    if height == width == 1:
        return op("GlobalAveragePool", op.x)

    def means(x: str, axis: int, bins: int) -> str:
        """Bin i averages from floor(i * n / bins) to ceil((i + 1) * n / bins)."""
        parts, extent = [], op.extent(axis)
        for number in range(bins):
            start = op("Div", op("Mul", extent, number), bins)
            end = op("Div", op("Add", op("Mul", extent, number + 1), bins - 1), bins)
            parts.append(op("ReduceMean", op.part(x, axis, start, end), axes=[axis]))
        return op("Concat", *parts, axis=axis)

    # A product with a matrix of weights would turn one infinity into NaN for all other bins.
    return means(means(op.x, 2, height), 3, width)
