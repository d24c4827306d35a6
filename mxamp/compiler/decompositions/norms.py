"""Normalisations that keep no running statistics, and the softmaxes."""

from __future__ import annotations

from mxamp.compiler.decompositions.reductions import variance
from mxamp.compiler.programs.fragments import Dimension, Operation, axes_of, decomposes
from mxamp.compiler.programs.values import Axes, Value, exp, log, sqrt
from mxamp.graph.attributes import Unsupported


def _normalized(op: Operation, axes: Axes, parameters_along: Dimension) -> Value:
    x, gamma, beta = op.input(0), *(op.input(number, [parameters_along]) for number in (1, 2))
    mean = x.mean(axes)
    return (x - mean) * (1 / sqrt(variance(x, mean, axes) + op.number("eps"))) * gamma + beta


def _take_images(op: Operation) -> None:
    op.take_dims_of(0)
    if op.rank < 3:
        raise Unsupported("data with no axis of space")


@decomposes("LayerNorm")
def layer_norm(op: Operation) -> Value:
    op.take_dims_of(0)
    return _normalized(op, op.axes([op.dim()]), op.dims[op.dim()])


@decomposes("InstanceNorm")
def instance_norm(op: Operation) -> Value:
    _take_images(op)
    return _normalized(op, op.axes(range(2, op.rank)), op.dims[1])


@decomposes("GroupNorm")
def group_norm(op: Operation) -> Value:
    """MXNet 1.9 has one gamma and beta for each group."""
    _take_images(op)
    groups, channels = op.divide(1, op.integer("num_groups"))
    return _normalized(op, axes_of([channels, *op.dims[2:]]), groups)


@decomposes("L2Normalization")
def l2_normalization(op: Operation) -> Value:
    x, mode = op.input(0), op.text("mode")
    if mode != "instance" and op.rank < 3:
        raise Unsupported("data with no axis of space")
    axes = op.axes([1] if mode == "channel" else range(1 if mode == "instance" else 2, op.rank))
    return x * (1 / sqrt((x * x).sum(axes) + op.number("eps")))


def _logits(op: Operation, x: Value, axes: Axes) -> Value:
    temperature = op.number("temperature") if op.text("temperature") else 1
    return (x - x.max(axes).detach()) / temperature


def probabilities(op: Operation, x: Value, axes: Axes) -> Value:
    powers = exp(_logits(op, x, axes))
    return powers * (1 / powers.sum(axes))


@decomposes("softmax", "softmin")
def softmax(op: Operation) -> Value:
    x, axes = op.input(0), op.axes([op.dim()])
    return probabilities(op, -x if op.node.op == "softmin" else x, axes)


@decomposes("log_softmax")
def log_softmax(op: Operation) -> Value:
    axes = op.axes([op.dim()])
    logits = _logits(op, op.input(0), axes)
    return logits - log(exp(logits).sum(axes))


@decomposes("SoftmaxActivation")
def softmax_activation(op: Operation) -> Value:
    if op.rank < 2 or (op.text("mode") != "channel" and op.rank > 2):
        raise Unsupported("an instance of several axes, on which MXNet's kernels disagree")
    return probabilities(op, op.input(0), op.axes([1]))
