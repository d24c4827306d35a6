"""Normalization layers and softmax."""

from __future__ import annotations

from mxamp.export.operation import Operation
from mxamp.export.registry import translates

import numpy


@translates("BatchNorm", "BatchNorm_v1", "_contrib_BatchNormWithReLU", "_contrib_SyncBatchNorm")
def batch_norm(op: Operation) -> str:
    op.without_effect("use_global_stats", "output_mean_var", "ndev", "key")
    x, gamma, *others = op.inputs
    axis, rank = op.axis() if op.text("axis") else 1, op.rank()
    if op.flag("fix_gamma"):
        gamma = op.value(op.typed(numpy.ones(op.pinned(0, 1)), op.dtypes[1]))
    # Few runtimes take float16 data with float32 statistics.
    is_mixed = op.dtypes[0] != op.dtypes[1]
    x = op.cast(x, op.dtypes[1]) if is_mixed else x
    x = x if axis == 1 else op.swap(x, 1, axis, rank)
    settings = {"epsilon": op.number("eps"), "momentum": op.number("momentum")}
    y = op("BatchNormalization", x, gamma, *others, **settings)
    y = y if axis == 1 else op.swap(y, 1, axis, rank)
    y = op.cast(y) if is_mixed else y
    return op("Relu", y) if op.node.op.endswith("ReLU") else y


@translates("LayerNorm")
def layer_norm(op: Operation) -> str:
    op.without_effect("output_mean_var")
    axis, rank = op.axis(), op.rank()
    x = op.x if axis == rank - 1 else op.swap(op.x, axis, -1, rank)
    y = op("LayerNormalization", x, *op.inputs[1:], axis=-1, epsilon=op.number("eps"))
    return y if axis == rank - 1 else op.swap(y, axis, -1, rank)


@translates("InstanceNorm")
def instance_norm(op: Operation) -> str:
    return op("InstanceNormalization", *op.inputs, epsilon=op.number("eps"))


@translates("GroupNorm")
def group_norm(op: Operation) -> str:
    """MXNet 1.9 has one gamma and beta for each group, and not for each channel."""
    op.without_effect("output_mean_var")
    groups = op.reshape(op.x, 0, op.integer("num_groups"), -1)
    y = op("InstanceNormalization", groups, *op.inputs[1:], epsilon=op.number("eps"))
    return op("Reshape", y, op.extents())


@translates("LRN")
def lrn(op: Operation) -> str:
    alpha, beta, bias = map(op.number, ("alpha", "beta", "knorm"))
    return op("LRN", op.x, size=op.integer("nsize"), alpha=alpha, beta=beta, bias=bias)


@translates("L2Normalization")
def l2_normalization(op: Operation) -> str:
    rank = op.rank()
    axes = {"instance": range(1, rank), "channel": [1], "spatial": range(2, rank)}
    squares = op("ReduceSumSquare", op.x, axes=list(axes[str(op.text("mode"))]))
    return op("Div", op.x, op("Sqrt", op("Add", squares, op.number("eps"))))


@translates("softmax", "log_softmax", "softmin")
def softmax(op: Operation) -> str:
    op.without_effect("dtype")  # it is the inferred one
    axis, kind = op.axis(), "LogSoftmax" if op.node.op == "log_softmax" else "Softmax"
    x = op.x if op.dtype == op.dtypes[0] else op.cast(op.x)
    x = op("Neg", x) if op.node.op == "softmin" else x
    if op.text("temperature") is not None:
        x = op("Div", x, op.typed(op.number("temperature")))
    if not op.flag("use_length"):
        return op(kind, x, axis=axis)
    places = op.count_to(op.extent(axis), axis, op.rank())
    is_valid = op("Less", places, op("Unsqueeze", op.indices(1), [axis]))
    y = op(kind, op("Where", is_valid, x, op.typed(numpy.finfo(op.dtype).min)), axis=axis)
    return op("Where", is_valid, y, op.typed(0))


@translates("SoftmaxActivation")
def softmax_activation(op: Operation) -> str:
    return op("Softmax", op.x, axis=1 if op.text("mode") == "channel" else -1)
