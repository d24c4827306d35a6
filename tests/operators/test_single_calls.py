"""Single calls on mxamp's operators in bfloat16, among MXNet's own and their layouts."""

import random
from contextlib import nullcontext

import mxamp
from mxamp.compiler import backends

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from support import needs_operators, operators_run, relative_error, slow_unless

pytestmark = needs_operators
BATCH, LENGTH, WIDTH = 8, 32, 128


@pytest.fixture(autouse=True)
def real_bfloat16(monkeypatch):
    """mxamp's operators need no special instructions to give the numbers of real bfloat16."""
    monkeypatch.setattr(backends, "bfloat16_choice", lambda: (True, "set by a test"))


def initialised(*layers):
    net = nn.Sequential()
    net.add(*layers)
    net.initialize(mx.init.Xavier(magnitude=4))
    return net


def dense(units=WIDTH, in_units=WIDTH):
    return nn.Dense(units, flatten=False, in_units=in_units)


def batch():
    return nd.array(np.random.RandomState(0).randn(BATCH, LENGTH, WIDTH))


def differentiated(function, net, passes=1):
    """The result, and the gradients of the data and of each parameter."""
    mx.random.seed(1)
    # "fastest" would take any other input with a gradient for the start of a penalty.
    learnt = gluon.Parameter("x", shape=(BATCH, LENGTH, WIDTH))
    learnt.initialize("zeros")
    learnt.set_data(batch().as_np_ndarray() if mx.is_np_array() else batch())
    x = learnt.data()
    with autograd.record():
        y = function(x)
    assert y.dtype == np.float32
    for left in reversed(range(passes)):
        head = nd.array(np.random.RandomState(1).randn(*y.shape))
        y.backward(head, retain_graph=left > 0)
    return [
        each.asnumpy() for each in (y, x.grad, *(p.grad() for p in net.collect_params().values()))
    ]


def assert_agrees(function, net, dtype="bfloat16", tolerance=0.03, **options):
    expected = differentiated(function, net)  # in a second pass, stock's Dropout has lost its mask
    with mxamp.autocast(dtype), operators_run() as ran:
        found = differentiated(function, net, **options)
    largest = max(map(np.linalg.norm, expected[1:]))
    assert relative_error(found[:1], expected[:1]) < tolerance
    for ours, stock in zip(found[1:], expected[1:]):
        assert np.linalg.norm(ours - stock) <= tolerance * (np.linalg.norm(stock) + largest / 100)
    return ran


@pytest.mark.parametrize("dtype", ["bfloat16", "fastest"])
@pytest.mark.parametrize("is_numpy", [False, True])
def test_a_feed_forward_block_agrees_and_may_be_differentiated_again(dtype, is_numpy):
    if is_numpy:
        mx.npx.set_np()
    net = initialised(dense(4 * WIDTH), nn.GELU(), nn.Dropout(0.2), dense(in_units=4 * WIDTH))
    for _ in range(2):  # under "fastest", the second time follows what the first has remembered
        ran = assert_agrees(lambda x: net(x * 1), net, dtype, passes=2)
        assert (ran["_mxamp_dense"], ran["_mxamp_dropout"]) == (2, 1)


def test_a_result_that_is_given_a_gradient_of_its_own_adds_to_it():
    net = initialised(dense(), nn.GELU())
    with mxamp.autocast("bfloat16"), autograd.record():
        hidden = net[0](batch())
        hidden.attach_grad("add")
        y = net[1](hidden)
    y.backward(retain_graph=True)
    once = hidden.grad.asnumpy()
    y.backward()
    assert np.abs(once).max() > 1
    np.testing.assert_allclose(hidden.grad.asnumpy(), 2 * once, 1e-5)


def as_images(x, axes=2):
    return x.reshape((BATCH, 16, *{1: (256,), 2: (16, 16), 3: (4, 8, 8)}[axes]))


def through(layer, axes):
    """The gradient comes back from one of oneDNN's layouts, with other axes than the result's."""
    # Stock MXNet cannot pool a view of such a layout, which the product by 1 leaves.
    return layer, lambda x: (layer(as_images(x, axes)) * 1).reshape(x.shape)


STEPS = [
    *[lambda: (layer := dense(), layer)] * 5,
    lambda: (None, lambda x: nd.LeakyReLU(x, act_type="gelu")),
    lambda: (None, lambda x: nd.Activation(x, "tanh")),
    lambda: (None, lambda x: nd.Dropout(x, 0.1)),
    lambda: (None, lambda x: x + nd.BlockGrad(x)),
    lambda: (None, lambda x: nd.batch_dot(nd.softmax(nd.batch_dot(x, x, False, True) / WIDTH), x)),
    lambda: (None, lambda x: x.transpose((0, 2, 1)).reshape(x.shape)),
    lambda: (None, lambda x: nd.concat(*nd.split(x, 2, 1)[::-1], dim=1)),
    lambda: (layer := dense(), lambda x: x + nd.BlockGrad(layer(x))),
    lambda: (layer := dense(), lambda x: layer(x.reshape((-1, WIDTH))).reshape(x.shape)),
    lambda: (layer := dense(), lambda x: layer(x.reshape((2, 4, -1, WIDTH))).reshape(x.shape)),
    lambda: (layer := dense(), lambda x: layer(x.reshape((2, 2, 2, -1, WIDTH))).reshape(x.shape)),
    lambda: (layer := nn.LayerNorm(in_channels=WIDTH), layer),
    lambda: (layer := nn.Conv1D(LENGTH, 3, padding=1, in_channels=LENGTH), lambda x: layer(x) * 1),
    lambda: through(nn.Conv1D(16, 1, in_channels=16), 1),
    lambda: through(nn.Conv2D(16, 3, padding=1, in_channels=16), 2),
    lambda: through(nn.AvgPool2D(3, 1, 1), 2),
    lambda: through(nn.AvgPool3D(3, 1, 1), 3),
]


@pytest.mark.parametrize("seed", [slow_unless(seed < 6, seed) for seed in range(60)])
def test_random_chains_agree_with_stock_mxnet(seed):
    dice = random.Random(seed)
    steps = [make() for make in (STEPS[0], *dice.choices(STEPS, k=dice.randint(2, 6)))]
    net = initialised(*(layer for layer, _ in steps if layer is not None))
    convolutions = [layer for layer in net if "Conv" in type(layer).__name__]

    def function(x):
        for layer, step in steps:
            # MXNet's float32 kernel runs on any CPU, and leaves its gradient in oneDNN's layout.
            with mxamp.autocast(enabled=False) if layer in convolutions else nullcontext():
                x = step(x)
        return x

    assert assert_agrees(function, net, tolerance=0.05)["_mxamp_dense"]
