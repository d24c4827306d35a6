"""Sums, means and extremes along axes, and `pick`, which is a sum of one term."""

from __future__ import annotations

import math
from typing import Callable

from mxamp.compiler.programs.fragments import Operation, Tensor, decomposes
from mxamp.compiler.programs.values import (
    Axes,
    Value,
    equal,
    floor,
    minimum,
    position,
    size,
    sqrt,
    where,
)
from mxamp.graph.attributes import Unsupported

Formula = Callable[[Operation, Value, Axes], Value]


def reduction(names: str, formula: Formula) -> None:
    def decomposition(op: Operation) -> Tensor:
        is_numpy, keeps = op.node.op.startswith("_np"), op.flag("keepdims")
        dims = {dim % op.rank for dim in op.integers("axis")}
        if dims and op.flag("exclude"):
            dims = set(range(op.rank)) - dims
        elif not dims and not (is_numpy and op.text("axis")):  # only numpy takes () as no axis
            dims = set(range(op.rank))
            op.without_effect("exclude")
        layout = op.without(dims, keeps) or (() if is_numpy else ((),))
        return Tensor(formula(op, op.input(0), op.axes(dims)), layout)

    decomposes(*names.split())(decomposition)


def variance(x: Value, mean: Value, axes: Axes) -> Value:
    """The deviations add up to zero, and so would the gradient through their mean."""
    deviation = x - mean.detach()
    return (deviation * deviation).mean(axes)


def _norm(op: Operation, x: Value, axes: Axes) -> Value:
    if op.integer("ord") == 1:
        return abs(x).sum(axes)
    if op.integer("ord") != 2:
        raise Unsupported("this order")
    # As in MXNet, the squares neither overflow nor vanish.
    largest = abs(x).max(axes).detach()
    scale = where((largest > 0) * (largest < math.inf), largest, 1)
    return scale * sqrt(((x / scale) * (x / scale)).sum(axes))


reduction("sum _np_sum", lambda op, x, axes: x.sum(axes))
reduction("mean _npi_mean", lambda op, x, axes: x.mean(axes))
reduction("max _np_max", lambda op, x, axes: x.max(axes))
reduction("min _np_min", lambda op, x, axes: -(-x).max(axes))
reduction("norm", _norm)
reduction("nansum", lambda op, x, axes: where(equal(x, x), x, 0).sum(axes))


@decomposes("moments")
def moments(op: Operation) -> list[Tensor]:
    dims = {dim % op.rank for dim in op.integers("axes")}
    x, axes, layout = op.input(0), op.axes(dims), op.without(dims, op.flag("keepdims")) or ((),)
    return [Tensor(x.mean(axes), layout), Tensor(variance(x, x.mean(axes), axes), layout)]


@decomposes("pick")
def pick(op: Operation) -> Tensor:
    op.take_dims_of(0)
    dim = op.dim()
    axes = op.axes([dim])
    index = op.input(1, op.without([dim], keeps=len(op.forms[1]) == op.rank) or [()])
    clipped = where(index > 0, minimum(floor(index), size(axes) - 1), 0)
    picked = where(equal(position(op.dims[dim]), clipped), op.input(0), 0).sum(axes)
    return Tensor(picked, op.without([dim], op.flag("keepdims")) or ((),))
