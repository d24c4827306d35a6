"""The setting "fastest", on a CPU with and without bfloat16."""

import mxamp
from mxamp.casting.frontends import blocks
from mxamp.compiler import backends, pipeline
from mxamp.compiler.backends import Backends, cpu_backends
from mxamp.compiler.backends.gpu import Gpu
from mxamp.compiler.options import Options
from mxamp.compiler.policy import Policy
from mxamp.graph.ir import Graph

import mxnet as mx
import numpy as np
import pytest
from model_cases import CASES, chain, prepared
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from support import needs_operators, operators_run, relative_error, slow_unless, values_of


@pytest.fixture
def without_bfloat16(monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")


def passes(net, inputs, enabled):
    mx.random.seed(0)
    with mxamp.autocast("fastest", enabled), autograd.record():
        outputs = net(*inputs)
    outputs = mx.gluon.block._flatten(outputs, "output")[0]
    autograd.backward(outputs)
    params = [p for p in net.collect_params().values() if p.grad_req != "null"]
    return list(map(values_of, outputs)), [values_of(p.grad()) for p in params]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("name", [slow_unless(not case.deep, name) for name, case in CASES.items()])
def test_without_bfloat16_every_model_gives_float32s_numbers(name, hybrid, without_bfloat16):
    net, inputs = prepared(name)
    net.hybridize(hybrid and CASES[name].traceable)
    expected, found = (passes(net, inputs, enabled) for enabled in (False, True))
    assert relative_error(found[0], expected[0]) < (1e-3 if CASES[name].deep else 1e-5)
    if expected[1] and not CASES[name].deep and name != "SELU":  # whose stock slope is wrong
        assert relative_error(found[1], expected[1]) < 1e-4


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_small_model_is_left_alone_and_not_rounded(hybrid, bfloat16_mode):
    net = chain(nn.Conv1D(16, 3), nn.Dense(32, "relu"), nn.Dense(4))
    net.initialize()
    net.hybridize(hybrid)
    x = [nd.random.normal(shape=(16, 16, 8))]
    net(*x)
    expected = passes(net, x, False)
    for _ in range(2):  # the second time finds its plans in the cache
        with operators_run() as ran:
            found = passes(net, x, True)
        assert not [op for op in ran if "mxamp" in op or "ast" in op]
        for got, want in zip(found[0] + found[1], expected[0] + expected[1]):
            np.testing.assert_array_equal(got, want)


@needs_operators
@pytest.mark.parametrize("hybrid", [False, True])
def test_the_choice_goes_by_the_shapes_and_not_by_what_ran_before(hybrid, monkeypatch):
    monkeypatch.setattr(backends, "bfloat16_choice", lambda: (True, "set by a test"))
    net = nn.Dense(2048, in_units=256)
    net.initialize()
    net.hybridize(hybrid)
    for rows in (4, 32, 31, 4, 64, 32, 31):
        with operators_run() as ran:
            passes(net, [nd.ones((rows, 256))], True)
        assert ("_mxamp_dense" in ran) == (rows >= 32)


@pytest.mark.parametrize("hybrid", [False, True])
def test_freezing_a_weight_is_seen_after_a_plan_was_cached(hybrid):
    net, x = nn.Dense(3, in_units=2), [nd.ones((4, 2))]
    net.initialize()
    net.hybridize(hybrid)
    passes(net, x, True)
    net.weight.grad_req = "null"
    net.bias.zero_grad()
    np.testing.assert_array_equal(passes(net, x, True)[1], [[4, 4, 4]])


@pytest.mark.parametrize("dtype", ["bfloat16", "fastest"])
def test_a_new_shape_needs_no_new_graph_if_the_rules_answer_the_same(dtype, monkeypatch):
    net = chain(nn.Conv2D(8, 3), nn.GlobalAvgPool2D(), nn.Dense(4))
    net.initialize()
    net.hybridize()
    planned = []
    monkeypatch.setattr(
        blocks, "plan_graph", lambda *a: planned.append(1) or pipeline.plan_graph(*a)
    )
    with mxamp.autocast(dtype):
        for shape in [(16, 8, 5, 5), (17, 8, 9, 4), (70, 8, 6, 6)]:
            assert net(nd.ones(shape)).shape == (shape[0], 4)
        assert len(planned) == 1
        net(nd.ones((2, 8, 5, 5)))  # too few rows for a dense layer in bfloat16
    assert len(planned) == 2 or dtype == "fastest"


def test_on_a_gpu_it_is_float16():
    symbol = mx.sym.softmax(mx.sym.FullyConnected(mx.sym.var("x"), num_hidden=4))
    known = {"backends": Backends(Gpu(), None), "parameters": symbol.list_arguments()[1:]}
    graphs = [
        pipeline.cast_graph(Graph.from_symbol(symbol), Options(Policy(x), **known))
        for x in ("fastest", "float16")
    ]
    assert graphs[0].to_json() == graphs[1].to_json()
    assert not cpu_backends().fastest.is_emulation


def test_the_switch_uses_no_loss_scale_on_a_cpu_and_still_skips_a_bad_step():
    mxamp.init("fastest", auto=True)
    net = nn.Dense(1, in_units=2)
    net.initialize()
    trainer, results = gluon.Trainer(net.collect_params(), "adam"), []
    for value in (1, np.nan):
        with autograd.record():
            loss = net(nd.full((2, 2), value))
        loss.backward()
        results.append(trainer.step(2))
    assert [(x.applied, x.loss_scale) for x in results] == [(True, 1), (False, 1)]


@needs_operators
def test_diagnose_sees_each_operator_of_a_model_that_would_be_fused(bfloat16_mode):
    mxamp.init("fastest")
    net = chain(
        nn.Dense(64, prefix="first_"), nn.HybridLambda(lambda F, x: F.log(x - 99)), nn.LayerNorm()
    )
    net.initialize()
    net.hybridize()
    x = nd.ones((64, 8))
    net(x)
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    assert "log" in str(mxamp.diagnose(trainer, lambda: net(x)))


@pytest.mark.parametrize(
    "call",
    [
        lambda: mxamp.cast_model(nn.Dense(1), "fastest"),
        lambda: mxamp.convert_symbol(mx.sym.var("x"), "fastest"),
    ],
)
def test_what_is_stored_needs_a_real_dtype(call):
    with pytest.raises(ValueError, match="'float16' or 'bfloat16', got 'fastest'"):
        call()


def test_a_gradient_penalty_passes_through_dropout(without_bfloat16):
    def penalty_gradient(enabled):
        mx.random.seed(0)
        x = nd.random.normal(shape=(256, 256))
        x.attach_grad()
        with mxamp.autocast("fastest", enabled), autograd.record():
            (slope,) = autograd.grad(nd.Dropout(nd.sin(x)), [x], create_graph=True)
            penalty = slope * slope
        penalty.backward()
        return values_of(x.grad)

    np.testing.assert_allclose(penalty_gradient(True), penalty_gradient(False), rtol=1e-6)


@pytest.mark.parametrize("rows", [4, 1024])
def test_a_scripts_own_float16_arrays_stay_float16(rows):
    x = nd.array(np.random.RandomState(0).randn(rows, 256), dtype="float16")

    def results():
        return [x.T, x + x, x.clip(0, 0.3), x.tile((2, 1)), x.tanh(), nd.concat(x, x), x / x[:1]]

    expected = results()
    mxamp.init("fastest", auto=True)
    for a, b in zip(results(), expected):
        assert a.dtype == b.dtype and (a.asnumpy() == b.asnumpy()).all()
