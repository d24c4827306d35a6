"""A small chain of dense layers in one call gives, bit for bit, what its single calls give."""

import mxamp
from mxamp.casting import backends
from mxamp.casting.hooks.stock_graphs import CALLS_BEFORE_TRACING

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, nd
from mxnet.gluon import nn
from support import needs_operators, operators_run, python_operator_calls

X = np.random.RandomState(0).randn(6, 5, 2)


def perceptron(kind=nn.Sequential, width=8, ctx=None):
    mx.random.seed(0)
    net, inner = kind(), nn.HybridSequential()
    inner.add(nn.Dense(width, use_bias=False), nn.Activation("relu"), nn.Dropout(0.25))
    net.add(nn.Flatten(), nn.Dense(width, "sigmoid"), inner, nn.Dense(3))
    net.initialize(mx.init.Xavier(), ctx)
    return net


def data(rows=6, ctx=None):
    return (mx.np if mx.is_np_array() else nd).array(
        np.resize(X, (rows, 5, 2)), dtype="float32", ctx=ctx
    )


def warmed(net, ctx=None):
    for _ in range(CALLS_BEFORE_TRACING + 1):
        net(data(ctx=ctx))
    return net


def results(net, x):
    mx.random.seed(1)
    with autograd.record():
        y = net(x)
    y.backward()
    params = [each for each in net.collect_params().values() if each.grad_req != "null"]
    return [each.asnumpy() for each in (y, net(x), *(each.grad(x.context) for each in params))]


def assert_as_stock(net, x):
    found = results(net, x)
    with mxamp.autocast(enabled=False):
        for ours, stock in zip(found, results(net, x)):
            np.testing.assert_array_equal(ours, stock)


def is_one_call(net, x):
    return python_operator_calls(lambda: net(x)) == 0


@pytest.mark.parametrize("is_numpy", [False, True])
@pytest.mark.parametrize("kind", [nn.Sequential, nn.HybridSequential])
def test_values_and_gradients_are_stock_mxnets_at_any_batch_size(kind, is_numpy):
    if is_numpy:
        mx.npx.set_np()
    mxamp.init("fastest")
    net = perceptron(kind)
    assert not is_one_call(net, data())
    warmed(net)
    for rows in (6, 1, 11):
        assert is_one_call(net, data(rows))
        assert_as_stock(net, data(rows))


def test_each_device_uses_its_own_weights():
    mxamp.init("fastest")
    net = warmed(perceptron(ctx=[mx.cpu(0), mx.cpu(1)]))
    net[-1].bias.data(mx.cpu(1))[:] = 7
    assert is_one_call(net, data(ctx=mx.cpu(1)))
    assert_as_stock(net, data(ctx=mx.cpu(1)))


def test_it_can_be_differentiated_twice():
    def penalty_gradient(net, is_traced):
        x = data().reshape(6, 10)
        x.attach_grad()
        with autograd.record():
            assert is_one_call(net, nd.negative(x)) == is_traced
            (slope,) = autograd.grad(net(nd.negative(x)), [x], create_graph=True)
            penalty = (slope * slope).sum()
        penalty.backward()
        return net[0].weight.grad().asnumpy()

    net = nn.Sequential()
    net.add(nn.Dense(8), nn.Dense(1))
    net.initialize(mx.init.Xavier())
    expected = penalty_gradient(warmed(net), is_traced=False)
    mxamp.init("fastest")
    assert np.abs(expected).max() > 0.1
    np.testing.assert_array_equal(penalty_gradient(warmed(net), is_traced=True), expected)


CHANGES = {
    "an attribute": lambda net: setattr(net[2][2], "_rate", 0.75),
    "a new layer": lambda net: net.add(nn.Activation("tanh")),
    "a method": lambda net: setattr(net[2][1], "hybrid_forward", lambda F, x: x * 3),
    "a hook": lambda net: net[1].register_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_and_is_not_traced_again(change):
    mxamp.init("fastest")
    net = warmed(perceptron())
    CHANGES[change](net)
    assert_as_stock(net, data())
    assert not is_one_call(warmed(net), data())


def test_the_bias_of_a_weight_that_is_frozen_later_gets_its_gradient():
    mxamp.init("fastest")
    net = warmed(perceptron())
    net[-1].weight.grad_req = "null"
    assert results(net, data())[-1].tolist() == [6, 6, 6]


def test_a_wrong_shape_is_refused_in_mxnets_words():
    mxamp.init("fastest")
    net = warmed(perceptron())
    with pytest.raises(mx.MXNetError, match="Shape inconsistent"):
        net(nd.ones((6, 3)))
    assert_as_stock(net, data())


@needs_operators
def test_a_gradient_penalty_that_starts_at_a_chain_is_noticed(monkeypatch):
    monkeypatch.setattr(backends, "bfloat16_choice", lambda: (True, "set by a test"))
    mxamp.init("fastest")
    net, wide, x = nn.Sequential(), nn.Dense(512), data(256).flatten().detach()
    net.add(nn.Dense(4), nn.Dense(4))
    for block in (net, wide):
        block.initialize()
    warmed(net)
    with autograd.record():
        assert is_one_call(net, x)
    autograd.mark_variables([x], [x * 0])  # attach_grad would be noticed by itself
    with autograd.record(), operators_run() as ran:
        wide(nd.tile(net(x), (1, 128)))
    assert ran["_mxamp_dense"] == 0


@needs_operators
def test_a_chain_that_gains_from_bfloat16_keeps_its_single_calls(monkeypatch):
    monkeypatch.setattr(backends, "bfloat16_choice", lambda: (True, "set by a test"))
    mxamp.init("fastest")
    net = warmed(perceptron(width=512))
    with autograd.record(), operators_run() as ran:
        assert not is_one_call(net, data(256))
    assert ran["_mxamp_dense"] == 1
