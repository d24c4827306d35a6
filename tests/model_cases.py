"""The table of models that casting is tested on. Each has a matrix product, so each runs low."""

from typing import Callable, NamedTuple

import mxamp  # noqa: F401

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import loss, nn, rnn
from mxnet.gluon.model_zoo import vision


class Case(NamedTuple):
    build: Callable
    inputs: tuple  # shapes of normal inputs, or functions of a RandomState
    numpy_mode: bool = False
    deep: bool = False
    traceable: bool = True

    def sample(self):
        """Seeded inputs, as arrays of the front end that this switches MXNet to."""
        if self.numpy_mode:
            mx.npx.set_np()
        random = np.random.RandomState(1)
        raw = [x(random) if callable(x) else random.randn(*x).astype("f4") for x in self.inputs]
        return [(mx.np if self.numpy_mode else mx.nd).array(x, dtype=x.dtype) for x in raw]


def chain(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


class Function(gluon.HybridBlock):
    """`function(F, layers, *inputs)` as a block."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, chain(*layers)

    def hybrid_forward(self, F, *inputs):
        return self.function(F, self.layers, *inputs)


def dense(units=8, **options):
    return nn.Dense(units, flatten=False, **options)


def integers(high, *shape, low=0, dtype="float32"):
    return lambda random: random.randint(low, high, shape).astype(dtype)


def uniform(*shape):
    return lambda random: random.uniform(0.1, 0.9, shape).astype("float32")


def signs(*shape):
    return lambda random: random.choice([-1.0, 1.0], shape).astype("float32")


def prepared(name):
    case = CASES[name]
    inputs = case.sample()
    mx.random.seed(1)
    with mx.name.NameManager():
        net = case.build()
    net.initialize(mx.init.Xavier(factor_type="in", magnitude=4))
    net(*inputs)
    return net, inputs


CASES = {}
CONVOLUTIONS = {1: nn.Conv1D, 2: nn.Conv2D, 3: nn.Conv3D}


def after_convolution(name, layer, dims=2):
    CASES[name] = Case(lambda: chain(CONVOLUTIONS[dims](8, 3), layer()), ((4, 3, *[8] * dims),))


for dims in (1, 2, 3):
    for pattern in ("Conv{}D", "Conv{}DTranspose"):
        layer = getattr(nn, pattern.format(dims))
        after_convolution(layer.__name__, lambda layer=layer: layer(4, 2), dims)
    for pattern in ("MaxPool{}D", "AvgPool{}D", "GlobalMaxPool{}D", "GlobalAvgPool{}D"):
        after_convolution(pattern.format(dims), getattr(nn, pattern.format(dims)), dims)
for name in ["BatchNorm", "BatchNormReLU", "InstanceNorm", "LayerNorm", "GroupNorm", "Flatten"]:
    after_convolution(name, getattr(nn, name))
for name in ["PReLU", "ELU", "SELU", "GELU", "Swish"]:
    after_convolution(name, getattr(nn, name))
for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
    after_convolution(f"Activation-{kind}", lambda kind=kind: nn.Activation(kind))
after_convolution(
    "Conv2DTranspose-grouped",
    lambda: nn.Conv2DTranspose(6, (3, 2), 2, 1, 1, dilation=2, groups=2, in_channels=8),
)
after_convolution("LeakyReLU", lambda: nn.LeakyReLU(0.1))
after_convolution("Dropout", lambda: nn.Dropout(0.3))
after_convolution("ReflectionPad2D", lambda: nn.ReflectionPad2D(1))
after_convolution("HybridLambda", lambda: nn.HybridLambda(lambda F, x: F.softmax(x * 2, axis=1)))
after_convolution("Dense", lambda: nn.Dense(5))
CASES["HybridSequential"] = Case(lambda: chain(dense(activation="relu"), dense()), ((4, 6),))


def sequential(*layers):
    net = nn.Sequential()
    net.add(*layers)
    return net


CASES["Sequential"] = Case(lambda: sequential(dense(), dense()), ((4, 6),))
CASES["Lambda"] = Case(lambda: sequential(dense(), nn.Lambda("tanh")), ((4, 6),))
# Odd indices above 2,048 do not exist in float16.
TOKENS = (integers(4000, 4, 5, low=2049),)
CASES["Embedding"] = Case(lambda: chain(nn.Embedding(4000, 6), dense()), TOKENS)
CASES["Embedding-sparse"] = Case(
    lambda: chain(nn.Embedding(4000, 6, sparse_grad=True), dense()), TOKENS
)


def symbol_block():
    data = mx.sym.var("data")
    hidden = mx.sym.FullyConnected(data, num_hidden=8, no_bias=True)
    hidden = mx.sym.BatchNorm(hidden, fix_gamma=False)
    block = gluon.SymbolBlock(mx.sym.FullyConnected(hidden, num_hidden=3, no_bias=True), data)
    for param in block.collect_params(".*batchnorm").values():
        param.init = mx.init.One()
    return block


CASES["SymbolBlock"] = Case(symbol_block, ((4, 6),))

SEQUENCE = ((5, 4, 6),)
for layer in (rnn.RNN, rnn.LSTM, rnn.GRU):
    CASES[layer.__name__] = Case(
        lambda layer=layer: chain(layer(8, 2, bidirectional=True, input_size=6)), SEQUENCE
    )


def unrolled(name, make_cell):
    def unroll(F, layers, x):
        layers[0].reset()
        return layers[0].unroll(5, x, layout="TNC", merge_outputs=True)[0]

    CASES[name] = Case(lambda: Function(unroll, make_cell()), SEQUENCE)


def stacked(container, *cells):
    for cell in cells:
        container.add(cell)
    return container


for cell in (rnn.RNNCell, rnn.LSTMCell, rnn.GRUCell):
    unrolled(cell.__name__, lambda cell=cell: cell(8, input_size=6))
unrolled("ResidualCell", lambda: rnn.ResidualCell(rnn.GRUCell(6, input_size=6)))
unrolled("ZoneoutCell", lambda: rnn.ZoneoutCell(rnn.RNNCell(8, input_size=6), zoneout_states=0.3))
unrolled(
    "BidirectionalCell",
    lambda: rnn.BidirectionalCell(rnn.LSTMCell(4, input_size=6), rnn.GRUCell(4, input_size=6)),
)
unrolled(
    "HybridSequentialRNNCell-DropoutCell",
    lambda: stacked(
        rnn.HybridSequentialRNNCell(), rnn.LSTMCell(8, input_size=6), rnn.DropoutCell(0.2)
    ),
)


class UnrolledStack(gluon.Block):
    def __init__(self):
        super().__init__()
        self.cell = stacked(rnn.SequentialRNNCell(), rnn.LSTMCell(8), rnn.GRUCell(4))

    def forward(self, x):
        return self.cell.unroll(5, x, layout="TNC", merge_outputs=True)[0]


CASES["SequentialRNNCell"] = Case(UnrolledStack, SEQUENCE)


def with_loss(name, *labels, shape=(4, 6), activation=None):
    def apply(F, layers, x, *labels):
        return layers[1](layers[0](x), *labels)

    def build():
        return Function(apply, dense(activation=activation), getattr(loss, name)())

    CASES[name] = Case(build, (shape, *labels))


for name in ("L1Loss", "L2Loss", "HuberLoss"):
    with_loss(name, (4, 8))
for name in ("HingeLoss", "SquaredHingeLoss", "LogisticLoss"):
    with_loss(name, signs(4, 8))
for name in ("SigmoidBinaryCrossEntropyLoss", "KLDivLoss", "PoissonNLLLoss"):
    with_loss(name, uniform(4, 8))
with_loss("SoftmaxCrossEntropyLoss", integers(8, 4))
with_loss("CTCLoss", integers(6, 4, 3), shape=(4, 10, 6))
with_loss("TripletLoss", (4, 8), (4, 8))
with_loss("CosineEmbeddingLoss", (4, 8), signs(4))


class Sdml(gluon.Block):
    def __init__(self):
        super().__init__()
        self.encode, self.loss = dense(), loss.SDMLLoss()

    def forward(self, a, b):
        return self.loss.hybrid_forward(mx.nd, self.encode(a), self.encode(b))


CASES["SDMLLoss"] = Case(Sdml, ((4, 6), (4, 6)))

ZOO = {
    "alexnet": 64,
    "densenet121": 224,
    "inceptionv3": 299,
    "mobilenet0.25": 32,
    "mobilenetv2_0.25": 32,
    "resnet18_v1": 32,
    "resnet18_v2": 32,
    "squeezenet1.1": 224,
    "vgg11": 32,
}


def zoo_model(name):
    def steadied(layer):
        # Batch statistics of one small image would amplify any difference without bound.
        if isinstance(layer, nn.BatchNorm):
            layer._kwargs["use_global_stats"] = True
        # Where an image's channels come last, the same draws fall on other places.
        if isinstance(layer, nn.Dropout) and "squeezenet" in name:
            layer._rate = 0

    return vision.get_model(name, classes=10).apply(steadied)


for name, size in ZOO.items():
    CASES[f"zoo-{name}"] = Case(lambda name=name: zoo_model(name), ((1, 3, size, size),), deep=True)


def encoder(F, layers, tokens, lengths, interleaved):
    embed, project, merge, norm1, expand, shrink, norm2 = layers
    x = embed(tokens).swapaxes(0, 1)  # time, batch, width
    qkv = project(x)
    if interleaved:
        scores = F.contrib.interleaved_matmul_selfatt_qk(qkv, heads=1)
    else:
        q, k, v = F.split(qkv.swapaxes(0, 1), 3, axis=2)
        scores = F.batch_dot(q, k, transpose_b=True) / 4
    valid = F.broadcast_axis(lengths.expand_dims(1), axis=1, size=5)
    weights = F.softmax(scores, valid, use_length=True)
    if interleaved:
        context = F.contrib.interleaved_matmul_selfatt_valatt(qkv, weights, heads=1)
    else:
        context = F.batch_dot(weights, v).swapaxes(0, 1)
    x = norm1(x + merge(context))
    return norm2(x + shrink(expand(x)))


def transformer(interleaved):
    layers = [nn.Embedding(4000, 16), dense(48), dense(16), nn.LayerNorm()]
    layers += [dense(32, activation="relu"), dense(16), nn.LayerNorm()]
    return Function(lambda *args: encoder(*args, interleaved), *layers)


MASKED = (*TOKENS, integers(6, 4, low=2, dtype="int32"))
CASES["transformer"] = Case(lambda: transformer(False), MASKED)
CASES["transformer-interleaved"] = Case(lambda: transformer(True), MASKED)


def function_case(name, function, *inputs, numpy_mode=False, layers=1):
    def build():
        return Function(function, *(dense(6, in_units=6) for _ in range(layers)))

    CASES[name] = Case(build, inputs or ((6, 6),), numpy_mode)


def encoder_decoder(F, layers, x):
    memory = F.concat(x * 2, x, dim=2)
    scores = F.contrib.interleaved_matmul_encdec_qk(x, memory, heads=2)
    context = F.contrib.interleaved_matmul_encdec_valatt(memory, F.softmax(scores), heads=2)
    return layers[0](context)  # no parameter before these two: their CPU gradient corrupts memory


def many_users(F, layers, x):
    # Past eight users MXNet accumulates a gradient in place.
    hidden = F.tanh(layers[0](x))
    return F.add_n(layers[1](hidden), *(F.sin(hidden * n) / 9 for n in range(9)), F.dot(hidden, x))


def for_each(F, layers, x, state):
    def step(item, states):
        hidden = F.tanh(layers[0](item) + states[0])
        return hidden, [hidden]

    return F.contrib.foreach(step, x, [layers[1](state)])[0]


def while_loop(F, layers, x):
    def step(count, hidden):
        hidden = F.tanh(layers[0](hidden))
        return [hidden], [count + 1, hidden]

    start = [F.zeros((1,)), layers[1](x)]  # MXNet's gradient needs a start that has one
    return F.contrib.while_loop(lambda count, _: count < 3, step, start, max_iterations=3)[0][0]


def condition(F, layers, x):
    return F.contrib.cond(F.abs(x).sum() > 0, lambda: layers[0](x), lambda: layers[0](x * 2))


function_case("encoder-decoder-attention", encoder_decoder, *SEQUENCE)
function_case("dot", lambda F, layers, x: F.dot(layers[0](x), x))
function_case("gemm2", lambda F, layers, x: F.linalg.gemm2(layers[0](x), x))
function_case("shared-parameters", lambda F, layers, x: layers[0](F.tanh(layers[0](x))))
function_case("blocked-gradient", lambda F, layers, x: layers[0](x) * F.BlockGrad(layers[0](x)))
function_case("plus-plain-input", lambda F, layers, x, y: layers[0](x) + y, (6, 6), (6, 6))
function_case("many-users", many_users, layers=2)
function_case("several-outputs", lambda F, layers, x: list(F.split(layers[0](x), 2, axis=1)))
function_case("moments", lambda F, layers, x: list(F.moments(layers[0](x), axes=1)))
function_case("foreach", for_each, *SEQUENCE, (4, 6), layers=2)
function_case("while_loop", while_loop, layers=2)
function_case("cond", condition)
function_case(
    "boolean_mask",
    lambda F, layers, x, keep: F.dot(F.contrib.boolean_mask(layers[0](x), keep), x),
    (6, 6),
    lambda random: np.array([1, 0, 1, 1, 0, 1], "float32"),
)


class Triple(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] * 3)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] * 3)


@mx.operator.register("triple")
class TripleProperties(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Triple()


class Square(mx.autograd.Function):
    def forward(self, x):
        self.save_for_backward(x)
        return x * x

    def backward(self, gradient):
        return 2 * gradient * self.saved_tensors[0]


function_case("CustomOp", lambda F, layers, x: F.dot(F.Custom(layers[0](x), op_type="triple"), x))
CASES["autograd.Function"] = Case(
    lambda: sequential(dense(), nn.Lambda(lambda x: Square()(x)), dense()), ((4, 6),)
)

for name in ("Dense", "Conv2D", "BatchNorm", "LayerNorm", "MaxPool2D", "Embedding"):
    CASES[f"np-{name}"] = CASES[name]._replace(numpy_mode=True)
for name in ("L2Loss", "SoftmaxCrossEntropyLoss"):
    CASES[f"np-{name}"] = CASES[name]._replace(numpy_mode=True)
CASES["np-LSTM"] = Case(
    lambda: Function(lambda F, layers, x, h, c: layers[0](x, [h, c])[0], rnn.LSTM(8)),
    (*SEQUENCE, (1, 4, 8), (1, 4, 8)),
    numpy_mode=True,
)
NUMPY_PRODUCTS = {
    "dot": lambda F, a, b: F.np.dot(a, b),
    "matmul": lambda F, a, b: F.np.matmul(a, b),
    "tensordot": lambda F, a, b: F.np.tensordot(a, b, axes=1),
    "einsum": lambda F, a, b: F.np.einsum("ij,jk->ik", a, b),
    "inner-product": lambda F, a, b: F.np.dot(a.reshape(-1), b.reshape(-1)),
}
for name, product in NUMPY_PRODUCTS.items():
    function_case(
        f"np-{name}", lambda F, layers, x, f=product: f(F, layers[0](x), x), numpy_mode=True
    )

# These hold Python code.
for name in ("Sequential", "Lambda", "SequentialRNNCell", "SDMLLoss", "autograd.Function"):
    CASES[name] = CASES[name]._replace(traceable=False)
