"""The steps that models are made of. A step keeps the shape of its input, so any can follow any.

A step is given MXNet's operators as `F`, a `model.Scope` as `s`, and its input.
"""

import mxnet as mx
from mxnet.gluon import nn

ROWS, SEQUENCES, SIGNALS, IMAGES = "rows", "sequences", "signals", "images"
FEATURES_LAST, CHANNELS_FIRST = (ROWS, SEQUENCES), (SIGNALS, IMAGES)


def dense(F, s, x, inputs=None, units=None, bias=True):
    inputs, units = inputs or s.width, units or s.width
    weights = [s.weight(units, inputs), *([s.bias(units)] if bias else [])]
    return F.FullyConnected(x, *weights, num_hidden=units, no_bias=not bias, flatten=False)


def convolution(F, s, x, size=3, inputs=None, filters=None, groups=1, stride=1, dilate=1):
    inputs, filters, axes = inputs or s.width, filters or s.width, s.rank - 2
    weights = s.weight(filters, inputs // groups, *[size] * axes), s.bias(filters)
    window = {"kernel": size, "stride": stride, "dilate": dilate, "pad": size // 2 * dilate}
    window = {key: (value,) * axes for key, value in window.items()}
    return F.Convolution(x, *weights, num_filter=filters, num_group=groups, no_bias=False, **window)


def linear(F, s, x, inputs=None, outputs=None):
    if s.axis == 1 and s.rank > 2:
        return convolution(F, s, x, 1, inputs, outputs)
    return dense(F, s, x, inputs, outputs)


def relu(F, x):
    return F.Activation(x, act_type="relu")


def batch_norm(F, s, x):
    return F.BatchNorm(x, s.gain(), s.bias(), *s.statistics(), axis=s.axis, fix_gamma=False)


def layer_norm(F, s, x):
    return F.LayerNorm(x, s.gain(), s.bias(), axis=s.axis)


def mean(F, x, axis):
    return F.mean(x, axis=axis, keepdims=True)


def rms_norm(F, s, x):
    inverse = F.rsqrt(mean(F, F.square(x), s.axis) + 0.01)
    return F.broadcast_mul(F.broadcast_mul(x, inverse), s.gain(*s.per_feature))


def standardized(F, x, axis):
    centred = F.broadcast_sub(x, mean(F, x, axis))
    return F.broadcast_div(centred, F.sqrt(mean(F, centred * centred, axis) + 0.01))


def by_moments(F, s, x):
    level, spread = F.moments(x, axes=(s.axis,), keepdims=True)
    return (x - F.broadcast_axis(level, axis=s.axis, size=s.width)) * F.broadcast_like(
        F.rsqrt(spread + 0.01), x
    )


def plus_reduced(F, s, x, reduced):
    """Adds a value from which the axis of the features is gone."""
    return F.broadcast_add(x, F.expand_dims(reduced, axis=s.axis))


def gated(F, s, x):
    a, b = F.split(linear(F, s, x, outputs=2 * s.width), num_outputs=2, axis=s.axis)
    return F.tanh(a) * F.sigmoid(b)


def concatenated(F, s, x):
    return linear(F, s, F.concat(x, relu(F, linear(F, s, x)), dim=s.axis), 2 * s.width)


def attention(F, s, x, mask=lambda scores: scores):
    def heads():
        y = F.reshape(dense(F, s, x), shape=(0, 0, s.groups, -1))
        return F.reshape(F.transpose(y, axes=(0, 2, 1, 3)), shape=(-3, 0, 0))

    scores = F.batch_dot(heads(), heads(), transpose_b=True) * (s.groups / s.width) ** 0.5
    y = F.batch_dot(F.softmax(mask(scores), axis=-1), heads())
    y = F.transpose(F.reshape(y, shape=(-4, -1, s.groups, 0, 0)), axes=(0, 2, 1, 3))
    return F.reshape(y, shape=(0, 0, -3))


def masked_attention(F, s, x):
    keeps = F.batch_dot(s.signs, s.signs, transpose_b=True) > 0
    keeps = F.repeat(keeps, repeats=s.groups, axis=0)
    return attention(F, s, x, lambda scores: F.where(keeps, scores, F.ones_like(scores) * -1e4))


def one_head(F, s, x):
    scores = F.batch_dot(dense(F, s, x), F.transpose(x, axes=(0, 2, 1))) / s.width**0.5
    return F.batch_dot(F.softmax(scores, axis=-1), x)


def interleaved_attention(F, s, x):
    parts = dense(F, s, F.transpose(x, axes=(1, 0, 2)), units=3 * s.width)
    weights = F.softmax(F.contrib.interleaved_matmul_selfatt_qk(parts, heads=s.groups))
    y = F.contrib.interleaved_matmul_selfatt_valatt(parts, weights, heads=s.groups)
    return F.transpose(y, axes=(1, 0, 2))


def cross_attention(F, s, x):
    x = F.transpose(x, axes=(1, 0, 2))
    queries, memory = dense(F, s, x), dense(F, s, x, units=2 * s.width)
    weights = F.softmax(F.contrib.interleaved_matmul_encdec_qk(queries, memory, heads=s.groups))
    y = F.contrib.interleaved_matmul_encdec_valatt(memory, weights, heads=s.groups)
    return F.transpose(y, axes=(1, 0, 2))


def branching(F, s, x):
    """Each branch reads a value that the other does not."""
    a, b = F.split(dense(F, s, x, units=2 * s.width), num_outputs=2, axis=s.axis)
    return F.contrib.cond(F.sum(s.signs) > 0, lambda: F.tanh(a), lambda: F.sigmoid(b) * x)


def looping(F, s, x):
    """The first state needs no gradient, and the later ones do."""
    drive = dense(F, s, x)

    def step(state, count):
        return [], [F.tanh(state + drive), count + 1]

    start = [F.zeros_like(s.signs), F.zeros_like(F.sum(s.signs))]
    return F.contrib.while_loop(lambda _, count: count < 3, step, start, max_iterations=4)[1][0]


def unrolled(kind):
    def step(F, s, x):
        cell = s.layer(lambda: kind(s.width, input_size=s.width))
        inputs = list(F.SliceChannel(x, num_outputs=s.extent[0], axis=1, squeeze_axis=True))
        states, outputs = [F.zeros_like(inputs[0])] * len(cell.state_info()), []
        for each in inputs:
            output, states = cell(each, states)
            outputs.append(output)
        return F.stack(*outputs, axis=1)

    return step


def shuffled(F, s, x):
    y = F.swapaxes(F.reshape(x, shape=(0, -4, s.groups, -1, -2)), dim1=1, dim2=2)
    return F.reshape(y, shape=(0, -3, -2))


def pooled(F, s, x, kind, size=3, stride=1):
    window = {"kernel": size, "stride": stride, "pad": (size - 1) // 2}
    return F.Pooling(x, pool_type=kind, **{key: (n,) * (s.rank - 2) for key, n in window.items()})


def squeezed_and_excited(F, s, x):
    summary = F.Pooling(x, kernel=(1,) * (s.rank - 2), pool_type="avg", global_pool=True)
    return F.broadcast_mul(x, F.sigmoid(linear(F, s, summary)))


def doubled(F, x):
    return F.UpSampling(x, scale=2, sample_type="nearest")


def deconvolved(F, s, x):
    window = {"kernel": (4, 4), "stride": (2, 2), "pad": (1, 1)}
    return F.Deconvolution(x, s.weight(s.width, s.width, 4, 4), num_filter=s.width, **window)


def volume(F, s, x):
    """A 3-D convolution, on a map that is only one cell deep."""
    window = {"kernel": (3, 3, 3), "pad": (1, 1, 1), "num_filter": s.width}
    weights = s.weight(s.width, s.width, 3, 3, 3), s.bias()
    return F.squeeze(F.Convolution(F.expand_dims(x, axis=2), *weights, **window), axis=2) * 1.5


def padded(F, x, mode):
    return F.Pooling(
        F.pad(x, mode=mode, pad_width=(0, 0, 0, 0, 1, 1, 2, 0)), kernel=(3, 3), pool_type="avg"
    )


def resized(F, s, x):
    smaller = F.contrib.BilinearResize2D(x, height=5, width=7)
    return x + F.contrib.BilinearResize2D(smaller, height=s.extent[0], width=s.extent[1])


def sequential(*layers):
    block = nn.HybridSequential()
    block.add(*layers)
    return block


def gluon_convolutions(width):
    """Where a model is not hybridized, mxamp traces such a block of Gluon's own layers."""
    return sequential(
        nn.Conv2D(width, 3, padding=1, use_bias=False, in_channels=width),
        nn.BatchNorm(in_channels=width),
        nn.Activation("relu"),
        nn.Conv2D(width, 1, in_channels=width),
    )


def gluon_dense_layers(width):
    first, second = (nn.Dense(width, flatten=False, in_units=width) for _ in range(2))
    return sequential(first, nn.GELU(), second, nn.LayerNorm(in_channels=width))


_ANYWHERE = {
    "linear": linear,
    "two_layers": lambda F, s, x: linear(F, s, relu(F, linear(F, s, x, outputs=48)), 48),
    "gated": gated,
    "concat": concatenated,
    "batch_norm": batch_norm,
    "layer_norm": layer_norm,
    "residual_norm": lambda F, s, x: layer_norm(F, s, x + linear(F, s, x)),
    "rms_norm": rms_norm,
    "standardized": lambda F, s, x: standardized(F, x, s.axis),
    "standardized_batch": lambda F, s, x: standardized(F, x, 0),
    "relu": lambda F, s, x: F.relu(x),
    "leaky_relu": lambda F, s, x: F.LeakyReLU(x, act_type="leaky", slope=0.1),
    "gelu": lambda F, s, x: F.LeakyReLU(linear(F, s, x), act_type="gelu"),
    "tanh_gelu": lambda F, s, x: 0.5 * x * (1 + F.tanh(0.79788 * (x + 0.044715 * x**3))),
    "erf_gelu": lambda F, s, x: x * (F.erf(x / 2**0.5) + 1) * 0.5,
    "swish": lambda F, s, x: x * F.sigmoid(x),
    "hard_swish": lambda F, s, x: x * F.clip(x + 3, 0, 6) / 6,
    "mish": lambda F, s, x: x * F.tanh(F.Activation(x, act_type="softrelu")),
    "clip": lambda F, s, x: F.clip(linear(F, s, x), -1, 1.5),
    "tanh": lambda F, s, x: F.Activation(x, act_type="tanh"),
    "exp_log_sqrt": lambda F, s, x: F.log(F.sqrt(x * x + 1) + F.exp(F.tanh(x))) - 1,
    "powers": lambda F, s, x: F.broadcast_power(F.abs(x) + 0.5, F.tanh(x)) - (x * x + 1) ** -0.75,
    "angles": lambda F, s, x: F.arctan(x) + F.sinh(F.arcsinh(x) * 0.5) * F.cos(x),
    "moments": by_moments,
    "tiled": lambda F, s, x: linear(
        F, s, F.tile(F.tanh(x), reps=[1 + (i == s.axis) for i in range(s.rank)]), 2 * s.width
    ),
    "repeated": lambda F, s, x: linear(F, s, F.repeat(x, repeats=3, axis=s.axis), 3 * s.width),
    "scalars": lambda F, s, x: (1 - x) / 3 + 2 / (F.abs(x) + 2) - F.maximum(x, 0.25),
    "stopped_gate": lambda F, s, x: x * F.BlockGrad(F.sigmoid(x)),
    "bias": lambda F, s, x: F.broadcast_add(x, s.bias(*s.per_feature)),
    "gain": lambda F, s, x: F.broadcast_mul(s.gain(*s.per_feature), x),
    "quotient": lambda F, s, x: F.broadcast_div(x, F.exp(s.bias(*s.per_feature))),
    "sum": lambda F, s, x: plus_reduced(F, s, x, F.sum(F.tanh(x), axis=s.axis) / s.width),
    "mean": lambda F, s, x: plus_reduced(F, s, x, F.mean(F.abs(x), axis=s.axis)),
    "max": lambda F, s, x: plus_reduced(F, s, x, F.max(x, axis=s.axis) * -0.25),
    "max_kept": lambda F, s, x: F.broadcast_sub(x, F.max(x, axis=0, keepdims=True) * 0.25),
    "mean_of_all": lambda F, s, x: F.broadcast_mul(x, mean(F, F.sigmoid(x), None)) * 2,
    "where": lambda F, s, x: F.where(s.signs > 0, x, F.tanh(x) * -0.5),
    "softmax": lambda F, s, x: x + F.softmax(x, axis=s.axis, temperature=2.0) * s.width**0.5,
    "pick": lambda F, s, x: plus_reduced(
        F, s, x, F.pick(F.log_softmax(x, axis=s.axis), s.labels, axis=s.axis) * 0.25
    ),
    "transposed": lambda F, s, x: F.transpose(F.tanh(F.transpose(x)) * 1.5),
}
_ON_FEATURES_LAST = {
    "without_bias": lambda F, s, x: dense(F, s, x, bias=False),
    "dot": lambda F, s, x: F.dot(x, s.weight(s.width, s.width)),
    "computed_weight": lambda F, s, x: F.dot(x, F.tanh(s.weight(s.width, s.width))),
    "embedding": lambda F, s, x: (
        x + F.Embedding(s.labels, s.bias(s.width, s.width), input_dim=s.width, output_dim=s.width)
    ),
    "cond": branching,
    "while_loop": looping,
    "gluon_dense": lambda F, s, x: s.layer(lambda: gluon_dense_layers(s.width))(x),
}
_ON_SEQUENCES = {
    "attention": attention,
    "masked_attention": masked_attention,
    "one_head": one_head,
    "interleaved_attention": interleaved_attention,
    "cross_attention": cross_attention,
    "lstm_cell": unrolled(mx.gluon.rnn.LSTMCell),
    "gru_cell": unrolled(mx.gluon.rnn.GRUCell),
    "rnn_cell": unrolled(mx.gluon.rnn.RNNCell),
}
_ON_CHANNELS_FIRST = {
    "convolution": convolution,
    "dilated": lambda F, s, x: convolution(F, s, x, dilate=2),
    "grouped": lambda F, s, x: convolution(F, s, x, groups=s.groups),
    "depthwise": lambda F, s, x: convolution(F, s, linear(F, s, x), groups=s.width),
    "prelu": lambda F, s, x: F.LeakyReLU(linear(F, s, x), s.bias(), act_type="prelu"),
    "instance_norm": lambda F, s, x: F.InstanceNorm(x, s.gain(), s.bias()),
    "group_norm": lambda F, s, x: F.GroupNorm(
        x, s.gain(s.groups), s.bias(s.groups), num_groups=s.groups
    ),
    "l2_channels": lambda F, s, x: F.L2Normalization(x, mode="channel", eps=0.01) * s.width**0.5,
    "l2_positions": lambda F, s, x: F.L2Normalization(x, mode="spatial", eps=0.01) * 8,
    "shuffle": lambda F, s, x: shuffled(F, s, convolution(F, s, x, 1, groups=s.groups)),
    "max_pool": lambda F, s, x: pooled(F, s, linear(F, s, x), "max") - 1,
    "average_pool": lambda F, s, x: pooled(F, s, x, "avg") * 2,
    "squeeze_excite": squeezed_and_excited,
    "norm_pool": lambda F, s, x: pooled(F, s, batch_norm(F, s, convolution(F, s, x)), "max") - 1,
}
_ON_IMAGES = {
    "conv_norm_relu": lambda F, s, x: relu(F, batch_norm(F, s, convolution(F, s, x))),
    "conv_norm_sum": lambda F, s, x: relu(F, x + batch_norm(F, s, linear(F, s, x))),
    "relu6": lambda F, s, x: F.clip(batch_norm(F, s, linear(F, s, x)) * 3, 0, 6) / 3,
    "strided": lambda F, s, x: doubled(F, convolution(F, s, x, stride=2)),
    "upsampled": lambda F, s, x: x + doubled(F, pooled(F, s, x, "max", 2, 2)) * 0.5,
    "deconvolution": lambda F, s, x: deconvolved(F, s, pooled(F, s, x, "avg", 2, 2)) * 4,
    "reflected": lambda F, s, x: x + padded(F, x, "reflect"),
    "zero_padded": lambda F, s, x: x + padded(F, x, "constant"),
    "resized": resized,
    "pixel_shuffle": lambda F, s, x: F.depth_to_space(
        linear(F, s, F.space_to_depth(x, block_size=2), 4 * s.width, 4 * s.width), block_size=2
    ),
    "volume": volume,
    "gluon_convolutions": lambda F, s, x: s.layer(lambda: gluon_convolutions(s.width))(x),
}
_TABLES = [
    (_ANYWHERE, FEATURES_LAST + CHANNELS_FIRST),
    (_ON_FEATURES_LAST, FEATURES_LAST),
    (_ON_SEQUENCES, (SEQUENCES,)),
    (_ON_CHANNELS_FIRST, CHANNELS_FIRST),
    (_ON_IMAGES, (IMAGES,)),
]
STEPS = {name: step for table, _ in _TABLES for name, step in table.items()}
LAYOUTS_OF = {name: layouts for table, layouts in _TABLES for name in table}
