"""A region gives what its members give one by one, whatever it keeps, repeats or reuses."""

import gc
import random
import re
from pathlib import Path

import mxamp
from mxamp._mxnet.runtime import onednn_bfloat16

import mxnet as mx
import numpy as np
import pytest
from compiler.compiling import Formula, assert_close, by_compiler, by_single_calls, normal
from mxnet import autograd, nd
from mxnet.gluon import nn
from support import needs_operators, operators_run, relative_error, slow_unless, values_of

pytestmark = needs_operators
SHAPE = (8, 32, 16, 20)  # large enough for values to be repeated, and to lie in slabs


def convolution(size=3, **settings):
    return nn.Conv2D(32, size, padding=size // 2, in_channels=32, **settings)


def with_layer(layer, function=lambda F, layer, x, y: layer(x)):
    return [layer], lambda F, x, y: function(F, layer, x, y)


def shuffled(F, x, y):
    halves = [F.split(each, 2, 1)[i] for i, each in enumerate((x, y))]
    return F.concat(*halves).reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2))


def attended(F, x, y):
    x, y = (each.reshape((0, 0, -1)) for each in (x, y))
    weights = F.Dropout(F.softmax(F.batch_dot(x, y, transpose_b=True) / 320), 0.1)
    return F.batch_dot(weights, y).reshape(SHAPE)


def through_dense(F, layer, x, y):
    return layer(x.reshape((-3, -1))).reshape((-4, 8, -1, -4, 16, 20))


STEPS = [
    lambda: with_layer(convolution()),
    lambda: with_layer(convolution(1, activation="relu")),
    lambda: with_layer(convolution(groups=32), lambda F, layer, x, y: layer(x) + layer(y)),
    lambda: with_layer(nn.BatchNorm(in_channels=32)),
    lambda: with_layer(nn.BatchNorm(in_channels=32), lambda F, norm, x, y: F.relu(norm(x) + y)),
    lambda: with_layer(nn.InstanceNorm(in_channels=32, scale=True)),
    lambda: with_layer(nn.LayerNorm(in_channels=20), lambda F, norm, x, y: norm(x + F.Dropout(y))),
    lambda: with_layer(nn.Dense(320, in_units=320), through_dense),
    lambda: with_layer(nn.MaxPool2D(3, 1, 1)),
    lambda: with_layer(nn.AvgPool2D(3, 1, 1)),
    lambda: ([], lambda F, x, y: x + y),
    lambda: ([], lambda F, x, y: F.tanh(x) * F.sigmoid(y)),
    lambda: ([], lambda F, x, y: F.broadcast_mul(x, F.sigmoid(y.mean((2, 3), keepdims=True)))),
    lambda: ([], lambda F, x, y: F.Dropout(x, 0.2)),
    lambda: ([], lambda F, x, y: F.Dropout(x, 0.2, axes=(2, 3))),
    lambda: ([], lambda F, x, y: x + F.BlockGrad(y)),
    lambda: ([], lambda F, x, y: F.reverse(x, 2) - y),
    lambda: ([], shuffled),
    lambda: ([], attended),
]


def random_block(seed):
    dice = random.Random(seed)
    steps = [make() for make in (STEPS[0], *dice.choices(STEPS, k=dice.randint(4, 9)))]
    others = [dice.randrange(i + 1) for i in range(len(steps))]
    second_output = dice.randrange(1, len(steps))

    def function(F, x):
        values = [x]
        for (_, step), other in zip(steps, others):
            values.append(step(F, values[-1], values[other]))
        return values[-1], values[second_output]

    block = Formula(function)
    for layer in (layer for layers, _ in steps for layer in layers):
        block.register_child(layer)
    mx.random.seed(seed)
    block.initialize(mx.init.Xavier(magnitude=2))
    for param in block.collect_params(".*weight").values():
        param.grad_req = dice.choice(["write", "write", "add", "null"])
    return block


def trained(seed):
    """Two recordings are open at once, and the first is differentiated twice."""
    block, recordings = random_block(seed), []
    block.hybridize(static_alloc=seed % 3 == 0)
    with mxamp.autocast("fastest"), operators_run() as ran:
        for i in range(2):
            x = nd.array(normal(*SHAPE, seed=i))
            x.attach_grad()
            with autograd.record():
                recordings.append((x, block(x)))
        heads = [nd.array(normal(*SHAPE, seed=i)) for i in (2, 3)]
        found = []
        for x, outputs in (*recordings, recordings[0]):
            autograd.backward(outputs, heads, retain_graph=True)
            found += map(values_of, (*outputs, x.grad))
    for param in block.collect_params().values():
        found.append(values_of(param.data() if param.grad_req == "null" else param.grad()))
    return found, ran


def assert_same_without_regions(seed, monkeypatch, tolerance):
    found, ran = trained(seed)
    monkeypatch.setenv("MXAMP_PASSES_OFF", "regions")
    expected, _ = trained(seed)
    assert ran["_mxamp_region"]
    floor = max(map(np.linalg.norm, expected)) / 100  # a bias before a norm has no gradient
    for ours, apart in zip(found, expected):
        assert np.linalg.norm(ours - apart) < tolerance * (np.linalg.norm(apart) + floor)


@pytest.mark.parametrize("seed", [slow_unless(seed < 6, seed) for seed in range(60)])
def test_random_graphs_in_float32(seed, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    assert_same_without_regions(seed, monkeypatch, 2e-3)


@pytest.mark.parametrize("seed", [slow_unless(seed < 5, seed) for seed in range(2, 28)])
def test_random_graphs_in_bfloat16(seed, own_bfloat16, monkeypatch):
    try:
        assert_same_without_regions(seed, monkeypatch, 0.1)
    except mx.MXNetError as error:
        if "could not create a primitive" in str(error) and not onednn_bfloat16().runs:
            pytest.skip("its plan has one of MXNet's bfloat16 kernels, which cannot run here")
        raise


@pytest.mark.parametrize(
    ("codes", "is_view"),
    [
        *((codes, True) for codes in [(-1,), (0, -1), (-3, -2), (2, -1, 0, 5), (-2, 1)]),
        *((codes, True) for codes in [(0, -4, -1, 8, -3, 0), (-1, -4, 4, -1, -2), (-3, -1)]),
        ((-1, 0, 0), False),
    ],
)
def test_a_reshape_between_members_is_a_view(codes, is_view, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    inputs = [normal(4, 32, 16, 20, 1)]

    def function(F, x):
        return F.sin(F.reshape(F.tanh(x), codes, reverse=not is_view))

    found, ran = by_compiler(function, inputs)
    assert_close(found, by_single_calls(function, inputs))
    assert (ran["_mxamp_reshape"], ran["Reshape"]) == (is_view, not is_view)


@pytest.mark.parametrize("passes_off", ["", "regions"])
def test_the_gradients_of_a_low_result_are_summed_without_bias(
    passes_off, own_bfloat16, monkeypatch
):
    """MXNet's sum of bfloat16 values rounds towards zero, by 0.3% for each term."""
    monkeypatch.setenv("MXAMP_PASSES_OFF", passes_off)
    layers = [nn.Dense(256, in_units=256) for _ in range(7)]
    block = Formula(lambda F, x: [layer(y) for y in [layers[0](x)] for layer in layers[1:]])
    for layer in layers:
        block.register_child(layer)
    block.initialize(mx.init.Uniform(0.1))
    gradients = []
    for enabled in (False, True):
        block.hybridize(enabled)
        with mxamp.autocast("bfloat16", enabled), autograd.record():
            outputs = block(nd.array(normal(256, 256)))
        autograd.backward(outputs, [nd.array(normal(256, 256, seed=i)) for i in range(6)])
        gradients.append(values_of(layers[0].weight.grad()))
    exact, found = gradients
    assert relative_error([found], [exact]) < 0.01
    assert abs(np.vdot(found, exact) / np.vdot(exact, exact) - 1) < 5e-4


def resident_megabytes():
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@pytest.mark.parametrize("ending", ["deinit", "dropping the model"])
def test_its_memory_goes_back_to_the_system(ending, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    mxamp.init("fastest")
    block = Formula(lambda F, x: F.sin(F.Dropout(F.broadcast_mul(x, F.transpose(x)))).sum())
    block.hybridize()
    x = nd.ones((4096, 1))
    x.attach_grad()
    with autograd.record():
        y = block(x)
    y.backward()
    del y
    nd.waitall()
    before = resident_megabytes()
    if ending == "deinit":
        mxamp.deinit()
    else:
        del block
        gc.collect()
    assert before - resident_megabytes() > 60  # one value takes 64


def normalizing_block():
    first, second = convolution(), convolution()
    block = Formula(lambda F, x: second(F.Dropout(F.sin(first(F.tanh(x) * 2)), 0)))
    block.register_child(first), block.register_child(second)
    block.initialize(mx.init.Xavier())
    return block


def weight_gradients(block):
    return [values_of(param.grad()) for param in block.collect_params().values()]


def test_a_batch_may_be_overwritten_before_the_backward_pass(monkeypatch):
    """Stock MXNet's backward pass reads only what was computed from it."""
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    block, gradients = normalizing_block(), []
    block.hybridize()
    for enabled in (False, True):
        x = nd.array(normal(*SHAPE))
        with mxamp.autocast("fastest", enabled), autograd.record():
            y = block(x)
        x[:] = 0
        y.backward()
        gradients.append(weight_gradients(block))
    assert_close(*gradients, 1e-4)


@pytest.mark.parametrize("is_train", [True, False])
def test_a_module_computes_again_what_it_has_not_kept(is_train, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    block, x, head = normalizing_block(), nd.array(normal(*SHAPE)), nd.array(normal(*SHAPE, seed=1))
    with autograd.record():
        block(x).backward(head)
    params = block.collect_params()
    module = mx.mod.Module(block(mx.sym.var("data")), label_names=None)
    with mxamp.autocast("fastest"), operators_run() as ran:
        module.bind([("data", SHAPE)])
        module.set_params({name: param.data() for name, param in params.items()}, {})
        module.forward(mx.io.DataBatch([x]), is_train)
        for _ in range(2):
            module.backward([head])
            found = module._exec_group.execs[0].grad_dict
            assert_close([values_of(found[name]) for name in params], weight_gradients(block), 1e-4)
    assert ran["_mxamp_convolution"] == 2


def test_buckets_share_their_memory(monkeypatch):
    def bucket(_):
        x = mx.sym.broadcast_mul(mx.sym.var("data"), mx.sym.var("gain", shape=(1, 1)))
        y = mx.sym.FullyConnected(x, num_hidden=4096, name="wide")
        return mx.sym.MakeLoss(mx.sym.sin(y).sum()), ["data"], None

    def step(rows, is_train):
        data = [nd.ones((rows, 8))]
        module.forward(mx.io.DataBatch(data, None, 0, None, rows, [("data", (rows, 8))]), is_train)
        if is_train:
            module.backward()
        nd.waitall()

    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    mxamp.init("fastest")
    module = mx.mod.BucketingModule(bucket, 2048)
    module.bind([("data", (2048, 8))])
    module.init_params(
        mx.init.Mixed([".*"], [mx.init.Constant(0.1)]),
        {"gain": nd.ones((1, 1))},
        allow_missing=True,
    )
    step(2048, True), step(2048, True)
    before = resident_megabytes()
    for rows in range(2040, 2048):
        step(rows, rows % 2)
    assert resident_megabytes() - before < 64  # each would keep 32
