"""Models that are lowered to mxamp's operators, against the same models on stock MXNet."""

import json
import math

import mxamp
from mxamp.compiler import backends

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn, rnn
from support import needs_operators, operators_run, relative_error, slow_unless, values_of

pytestmark = needs_operators
WIDTH, HEADS, LENGTH, BATCH = 96, 3, 33, 8


class Model(gluon.HybridBlock):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.HybridSequential()
        self.layers.add(*layers)

    def hybrid_forward(self, F, *inputs):
        return self.function(F, self.layers, *inputs)


def dense(units=WIDTH):
    return nn.Dense(units, flatten=False)


def by_head(F, x):
    return F.transpose(x.reshape((0, 0, HEADS, -1)), (0, 2, 1, 3)).reshape((-3, 0, 0))


def masked(F, kind, scores, lengths):
    if kind == "length":
        rows = F.broadcast_axis(lengths.reshape((-1, 1)), 1, LENGTH)
        return F.softmax(scores, F.cast(rows, "int32"), use_length=True, temperature=1.5)
    mask = F.broadcast_lesser(F.arange(LENGTH).reshape((1, 1, -1)), lengths.reshape((-1, 1, 1)))
    if kind == "add":
        return F.softmax(F.broadcast_add(scores, (mask - 1) * 1e9))
    mask = F.broadcast_axis(mask, 1, LENGTH)
    return F.softmax(F.where(mask, scores, F.ones_like(scores) * -1e18)) * mask


def encoder(kind):
    def function(F, layers, x, lengths):
        q, k, v = (by_head(F, each) for each in F.split(layers[0](x), 3, axis=-1))
        scores = F.batch_dot(q, F.swapaxes(k, 1, 2)) / math.sqrt(WIDTH // HEADS)
        context = F.batch_dot(F.Dropout(masked(F, kind, scores, lengths), 0.1), v)
        context = F.transpose(context.reshape((-4, -1, HEADS, 0, 0)), (0, 2, 1, 3))
        x = layers[2](x + F.Dropout(layers[1](context.reshape((0, 0, -1))), 0.2))
        return layers[6](F.Dropout(layers[5](layers[4](layers[3](x))), 0.2) + x)

    layers = (
        dense(3 * WIDTH),
        dense(),
        nn.LayerNorm(),
        dense(200),
        nn.GELU(),
        dense(),
        nn.LayerNorm(),
    )
    lengths = np.random.randint(1, LENGTH, BATCH * HEADS)
    ops = {"matmul", "softmax", "layer_norm", "fused"}
    return Model(function, *layers), [(BATCH, LENGTH, WIDTH), lengths], ops


def decoder():
    def function(F, layers, x, memory):
        own, other, ops = layers[0](x), layers[1](memory), F.contrib
        weights = F.softmax(ops.interleaved_matmul_selfatt_qk(own, heads=HEADS))
        x = layers[2](ops.interleaved_matmul_selfatt_valatt(own, weights, heads=HEADS))
        weights = F.softmax(ops.interleaved_matmul_encdec_qk(x, other, heads=HEADS))
        return F.log_softmax(ops.interleaved_matmul_encdec_valatt(other, weights, heads=HEADS))

    model = Model(function, dense(3 * WIDTH), dense(2 * WIDTH), dense())
    return model, [(LENGTH, BATCH, WIDTH), (21, BATCH, 40)], {"interleaved"}


def products():
    def function(F, layers, x, bias):
        y = F.contrib.div_sqrt_dim(layers[0](x))
        scores = F.linalg.gemm2(y, x, transpose_b=True, alpha=0.5)
        weights = F.Dropout(F.softmax(F.broadcast_add(bias, scores)), 0.3)
        return F.relu(F.batch_dot(weights, x, transpose_a=True) + 0.1)

    return Model(function, dense()), [(32, LENGTH, WIDTH), (1, LENGTH, LENGTH)], {"matmul", "fused"}


def many_axes():
    def function(F, layers, x):
        parts = F.transpose(layers[0](x).reshape((0, 0, 2, HEADS, -1)), (2, 0, 3, 1, 4))
        a, b = (F.squeeze(F.expand_dims(each, 1), 1) for each in F.split(parts, 2, 0, True))
        return layers[1](F.Dropout(F.batch_dot(a * 0.5, b, transpose_b=True), 0.1))

    return Model(function, dense(2 * WIDTH), dense(7)), [(BATCH, LENGTH, WIDTH)], {"matmul"}


def upsampling():
    layers = (
        nn.Conv2DTranspose(6, 4, 2, 1, groups=2, in_channels=4),
        nn.Conv2DTranspose(5, 3, 2, 1, 1, use_bias=False),
    )
    return Model(lambda F, layers, x: layers(x), *layers), [(3, 4, 7, 5)], set()


def layer(kind, **settings):
    def function(F, layers, x, *states):
        outputs, states = layers[0](x, list(states)) if states else (layers[0](x), [])
        return F.concat(*(each.reshape((-1,)) for each in (outputs, *states)), dim=0)

    made = kind(37, input_size=20, **settings)
    states = [each["shape"] for each in made.state_info(5)] if "layout" not in settings else []
    return Model(function, made), [(9, 5, 20), *states], {"rnn"}


def unrolled(*cells, feeds_back=False):
    def function(F, layers, x):
        if not feeds_back:
            outputs, states = layers[0].unroll(7, x, merge_outputs=True)
            return F.concat(outputs.reshape((0, -1)), *states)
        x = F.sum(x, axis=1)
        states = [x, x]
        for _ in range(5):
            x, states = layers[0](x, states)
        return x

    stack = rnn.HybridSequentialRNNCell()
    for cell in cells:
        stack.add(cell)
    return Model(function, stack), [(5, 7, 24)], set() if feeds_back else {"rnn"}


def decoding_from_zeros():
    def function(F, layers, x):
        layers[0].reset()
        states = layers[0].begin_state(len(x) if F is nd else 0, F.zeros)
        for _ in range(3):
            x, states = layers[0](x, states)
        return x.reshape((0, 2, -1))

    return Model(function, lstm_cell()), [(5, 24)], set()


def lstm_cell():
    return rnn.LSTMCell(24, input_size=24)


MODELS = {
    **{f"encoder-{kind}": lambda kind=kind: encoder(kind) for kind in ("length", "add", "where")},
    "decoder": decoder,
    "products": products,
    "many-axes": many_axes,
    "upsampling": upsampling,
    "lstm": lambda: layer(rnn.LSTM, num_layers=2, bidirectional=True),
    "gru": lambda: layer(rnn.GRU, num_layers=2),
    "tanh": lambda: layer(rnn.RNN, activation="tanh", bidirectional=True),
    "lstm-from-zeros": lambda: layer(rnn.LSTM, layout="NTC"),
    "cells": lambda: unrolled(lstm_cell(), rnn.ResidualCell(rnn.GRUCell(24, input_size=24))),
    "plain-cells": lambda: unrolled(rnn.RNNCell(9, input_size=24), rnn.DropoutCell(0.2)),
    "fed-back-cell": lambda: unrolled(lstm_cell(), feeds_back=True),
    "fed-back-cell-from-zeros": decoding_from_zeros,
}


def prepared(name, flags=None):
    np.random.seed(0), mx.random.seed(0)
    net, given, ops = MODELS[name]()
    inputs = [nd.array(np.random.randn(*x) if isinstance(x, tuple) else x) for x in given]
    net.initialize(mx.init.Xavier())
    net(*inputs)
    for param in net.collect_params(".*bias|.*beta|.*gamma").values():
        param.set_data(param.data() + nd.random.normal(0, 0.2, param.shape))
    net.hybridize(flags is not None, **flags or {})
    return net, inputs, [x for x, each in zip(inputs, given) if isinstance(each, tuple)], ops


def trained(net, inputs, leaves, grad_req, train_mode=True):
    """The output of the second of two passes, and after each the gradients that there are."""
    params = list(net.collect_params().values())
    for number, param in enumerate(params):
        param.grad_req = "null"
        is_frozen = grad_req == "frozen" and number % 3 == 2 and "bias" not in param.name
        param.grad_req = "null" if is_frozen else "add" if grad_req == "add" else "write"
    inputs = [x if grad_req != "frozen" else x.copy() for x in inputs]
    for leaf in leaves if grad_req != "frozen" else ():
        leaf.attach_grad(grad_req)
    mx.random.seed(1)
    passes = []
    for _ in range(2):
        with autograd.record(train_mode):
            y = net(*inputs)
        y.backward(nd.array(np.random.RandomState(0).randn(*y.shape)), train_mode=train_mode)
        grads = {p.name: p.grad() for p in params if p.grad_req != "null"}
        grads |= {i: x.grad for i, x in enumerate(inputs) if x.grad is not None}
        passes.append({key: values_of(grad) for key, grad in grads.items()})
    return [values_of(y)], passes


@pytest.fixture(params=["float32", "bfloat16"])
def form(request, monkeypatch):
    """mxamp's operators need no special instructions to give the numbers of real bfloat16."""
    is_low = request.param == "bfloat16"
    monkeypatch.setattr(backends, "bfloat16_choice", lambda: (is_low, "set by a test"))
    return ("bfloat16", 3e-2) if is_low else ("fastest", 2e-5)


STATIC = {"static_alloc": True, "static_shape": True}
WAYS = [
    ({}, "write"),
    ({}, "add"),
    ({}, "frozen"),
    (STATIC, "add"),
    (None, "add"),
    (None, "frozen"),
]


def needs_mxnet_kernels(name, form):
    """Sums of two bfloat16 values, and dense layers in inference, are left to MXNet."""
    if form[0] == "bfloat16" and not mxamp._mxnet.runtime.onednn_bfloat16().runs:
        pytest.skip(f"{name} needs AVX-512")


@pytest.mark.parametrize(
    ("flags", "grad_req"), [slow_unless(i in (0, 3, 5), *x) for i, x in enumerate(WAYS)], ids=str
)
@pytest.mark.parametrize("name", MODELS)
def test_training_agrees(name, flags, grad_req, form):
    if "cell" in name and name != "plain-cells" and flags is not None:
        needs_mxnet_kernels(name, form)
    net, inputs, leaves, ops = prepared(name, flags)
    # Stock MXNet gives the bias of a frozen weight no gradient, so nothing is frozen here.
    expected, passes = trained(net, inputs, leaves, "write")
    with mxamp.autocast(form[0]), operators_run() as ran:
        found, (_, gradients) = trained(net, inputs, leaves, grad_req)
    assert relative_error(found, expected) < form[1]
    largest = max(map(np.linalg.norm, passes[1].values()))
    for key, got in gradients.items():
        want = passes[1][key] + (grad_req == "add") * passes[0][key]
        assert np.linalg.norm(got - want) < 3 * form[1] * (np.linalg.norm(want) + 0.01 * largest)
    if flags == {}:  # the profiler cuts short the names of operators that run in bulk
        ops -= {"fused"} if form[0] == "fastest" else set()  # MXNet's GELU is as fast
        assert {f"_mxamp_{op}" for op in ops} <= set(ran)


@pytest.mark.parametrize("name", MODELS)
def test_inference_agrees_at_other_batch_sizes_too(name, form):
    needs_mxnet_kernels(name, form)
    net, inputs, _, _ = prepared(name, {})
    batches = [inputs] + [[inputs[0][:rows]] for rows in (1, 3) if len(inputs) == 1]
    for batch in batches:
        expected = values_of(net(*batch))
        with mxamp.autocast(form[0]):
            assert relative_error([values_of(net(*batch))], [expected]) < form[1]


def test_nothing_is_dropped_when_predict_mode_is_recorded(form):
    net, inputs, leaves, _ = prepared("encoder-add", {})
    expected = [values_of(net(*inputs))]
    with mxamp.autocast(form[0]):
        trained(net, inputs, leaves, "write")
        assert relative_error(trained(net, inputs, leaves, "write", False)[0], expected) < form[1]


@pytest.mark.parametrize("kind", ["length", "add", "where"])
def test_attention_is_one_operator_between_its_products(kind, form):
    net, inputs, leaves, _ = prepared(f"encoder-{kind}", {})
    with mxamp.autocast(form[0]), operators_run() as ran:
        trained(net, inputs, leaves, "write")
    assert not {"Dropout", "_mxamp_dropout", "softmax", "where", "SwapAxis", "_div_scalar"} & set(
        ran
    )
    assert not {"amp_cast", "_mxamp_widen_bfloat16", "_mxamp_narrow_bfloat16"} & set(ran)


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.softmax(x, dtype="float32"),
        lambda F, x: F.Dropout(x, 0.5, axes=(1,)),
        lambda F, x: F.pick(x, F.ones((64, 64)), mode="wrap"),
        lambda F, x: F.LayerNorm(x, F.ones(64), F.ones(64), output_mean_var=True)[0],
        lambda F, x: F.linalg.gemm2(x, x, axis=0, transpose_b=True),
        lambda F, x: F.dot(x, x),
        lambda F, x: F.cast(F.softmax(F.cast(x, "float64")), "float32"),
    ],
)
def test_what_an_operator_does_not_cover_is_left_to_mxnet(function, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    net, x = nn.HybridLambda(function), nd.random.normal(shape=(64, 64, 64))
    net.hybridize()
    results = []
    for enabled in (False, True):
        mx.random.seed(0)
        with mxamp.autocast("fastest", enabled), autograd.train_mode(), operators_run() as ran:
            results.append(values_of(net(x)))
    np.testing.assert_array_equal(*results)
    assert not [op for op in ran if "mxamp" in op]


@pytest.mark.parametrize("shape", [(0, 4096), (3, 0, 4096)])
def test_an_empty_array_is_left_to_mxnet(shape):
    with mx.np_shape(), mxamp.autocast("fastest"), autograd.train_mode():
        assert nd.Dropout(nd.zeros(shape)).shape == shape


def test_an_excluded_layer_runs_on_mxnet(form):
    net, inputs, leaves, _ = prepared("encoder-add", {})
    with mxamp.autocast(form[0], exclude=net.layers[2]), operators_run() as ran:
        trained(net, inputs, leaves, "write")
    assert ran["LayerNorm"] == ran["_mxamp_layer_norm"] > 0


def test_an_exported_graph_holds_none_of_them(form, tmp_path):
    net, inputs, leaves, _ = prepared("encoder-add", {})
    with mxamp.autocast(form[0]):
        trained(net, inputs, leaves, "write")
        net.export(f"{tmp_path}/m")
    nodes = json.loads((tmp_path / "m-symbol.json").read_text())["nodes"]
    assert not [node for node in nodes if "mxamp" in node["op"]]


@pytest.mark.parametrize("name", ["encoder-where", "products", "lstm", "cells"])
def test_a_module_finds_its_arrays_and_follows_its_mode(name, form):
    if name == "cells":
        needs_mxnet_kernels(name, form)
    net, inputs, _, _ = prepared(name)
    names = [f"data{i}" for i in range(len(inputs))]
    y = net(*map(mx.sym.var, names))
    symbol = mx.sym.Group([mx.sym.BlockGrad(y), mx.sym.MakeLoss(mx.sym.sin(y))])

    def results():
        module = mx.mod.Module(symbol, names, None)
        layouts = ["N"] + ["C"] * (len(inputs) - 1)  # only the first has a batch axis
        module.bind(
            [mx.io.DataDesc(k, x.shape, layout=a) for k, x, a in zip(names, inputs, layouts)]
        )
        module.set_params({k: p.data() for k, p in net.collect_params().items()}, {})
        module.init_optimizer(optimizer_params={"learning_rate": 0.003})
        mx.random.seed(0)
        module.forward(mx.io.DataBatch(inputs), is_train=True)
        module.backward()
        module.update()
        nd.waitall()  # or MXNet's Dropout may learn of the next mode before its backward pass
        module.forward(mx.io.DataBatch(inputs), is_train=False)
        return [values_of(module.get_outputs()[0])]

    expected = results()
    with mxamp.autocast(form[0]):
        assert relative_error(results(), expected) < 3 * form[1]


def test_numpy_arrays(form):
    mx.npx.set_np()
    net = nn.HybridLambda(
        lambda F, a, b: F.np.matmul(F.npx.softmax(a * 0.5), F.np.swapaxes(b, -1, -2))
    )
    net.hybridize()
    a, b = (mx.np.random.normal(size=(2, 3, 40, 50)) for _ in range(2))
    expected = values_of(net(a, b))
    with mxamp.autocast(form[0]), operators_run() as ran:
        assert relative_error([values_of(net(a, b))], [expected]) < form[1]
    assert ran["_mxamp_matmul"] == ran["_mxamp_softmax"] == 1


def test_dropout_between_recurrent_layers_follows_the_seed(form):
    net, x = rnn.GRU(16, 2, dropout=0.5), nd.random.normal(shape=(5, 3, 4))
    net.initialize()

    def output(seed, train_mode=True):
        mx.random.seed(seed)
        with mxamp.autocast(form[0]), autograd.record(train_mode):
            return values_of(net(x))

    output(0)
    assert np.array_equal(output(1), output(1)) and not np.allclose(output(1), output(2))
    assert relative_error([output(1, False)], [values_of(net(x))]) < form[1]


def test_forked_data_workers_can_use_them():
    mxamp.init("fastest")
    x = nd.random.normal(shape=(4, 256, 256))
    nd.softmax(x).wait_to_read()

    def transform(each):
        with mxamp.autocast("fastest"):
            return nd.softmax(each)

    data = gluon.data.SimpleDataset(x).transform(transform)
    (batch,) = gluon.data.DataLoader(data, 4, num_workers=1, timeout=60)
    np.testing.assert_allclose(values_of(batch).sum(-1), 1, rtol=1e-5)
