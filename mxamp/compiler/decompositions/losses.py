"""Losses. A loss layer makes its own gradient, which here is for a result whose gradient is 1."""

from __future__ import annotations

from mxamp.compiler.decompositions.norms import probabilities
from mxamp.compiler.programs.fragments import Operation, Tensor, decomposes
from mxamp.compiler.programs.values import Value, equal, floor, log, maximum, position, size, where
from mxamp.graph.attributes import Unsupported


@decomposes("SoftmaxOutput")
def softmax_output(op: Operation) -> Value:
    op.take_dims_of(0)
    is_map, keeps_shape = op.flag("multi_output"), op.flag("preserve_shape")
    if len(op.forms[1]) != op.rank - 1 or (op.rank > 2 and not (is_map or keeps_shape)):
        raise Unsupported("chances as labels, or axes on which MXNet's kernels disagree")
    dim = 1 if is_map else op.rank - 1
    classes, x, given = op.axes([dim]), op.input(0), op.input(1, op.without([dim], keeps=False))
    label = where(given < 0, -floor(-given), floor(given))
    samples = op.axes(range(op.rank)) - classes
    is_right, is_ignored = (
        equal(position(op.dims[dim]), label),
        equal(label, int(op.number("ignore_label"))),
    )
    smoothing = 0 if is_map else op.number("smooth_alpha")
    target = (
        where(is_right, 1 - smoothing, smoothing / (size(classes) - 1)) if smoothing else is_right
    )
    divisor = size(op.axes(range(2, op.rank) if is_map else ()))
    if op.text("normalization") == "valid":
        divisor = maximum((1 - is_ignored).sum(samples), 1)
    elif op.text("normalization") == "batch":
        divisor *= size(op.axes([0]) if is_map else samples)
    y = probabilities(op, x, classes)
    slope = (y - target) * (op.number("grad_scale") / divisor)
    return y.with_slope(x, where(is_ignored, 0, slope) if op.flag("use_ignore") else slope)


@decomposes("softmax_cross_entropy")
def softmax_cross_entropy(op: Operation) -> Tensor:
    op.take_dims_of(0)
    x, is_right = op.input(0), equal(position(op.dims[1]), floor(op.input(1, op.dims[:1])))
    y = probabilities(op, x, op.axes([1]))
    terms = where(is_right, -log(maximum(y, 1e-8)), 0).with_slope(x, y - is_right)
    return Tensor(terms.sum(op.axes([0, 1])), ((),))
