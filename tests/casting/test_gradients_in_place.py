"""A cast lets MXNet run a backward operator in place, which single calls never do.

Each parameter is judged by itself, since one wrong slope is lost in the norm of all gradients.
"""

import mxamp

import mxnet as mx
import pytest
from mxnet import gluon, nd
from mxnet.gluon import nn
from support import output_and_gradients, relative_error

FULL, BY_CHANNEL, VECTOR = (4, 16, 8, 8), (1, 16, 1, 1), (16,)
# The operators with several inputs whose backward pass may overwrite one of its own.
CASES = {
    "prelu": (lambda F, a, b, w: F.LeakyReLU(a, w, act_type="prelu") + b, VECTOR),
    "product": (lambda F, a, b, w: a * b * w, FULL),
    "difference": (lambda F, a, b, w: F.broadcast_sub(w, a - b), BY_CHANNEL),
    "scale": (lambda F, a, b, w: F.broadcast_mul(a, w) + F.broadcast_mul(w, b), BY_CHANNEL),
    "quotient": (lambda F, a, b, w: F.broadcast_div(w, a * a + 1) / (b * b + 1), BY_CHANNEL),
    "power": (lambda F, a, b, w: F.broadcast_power(a * a + 1, w) ** F.tanh(b), BY_CHANNEL),
    "hypot": (lambda F, a, b, w: F.broadcast_hypot(w, a) * b, BY_CHANNEL),
    "maximum": (lambda F, a, b, w: F.broadcast_maximum(w, F.minimum(a, b)), BY_CHANNEL),
    "gemm": (lambda F, a, b, w: F.linalg.gemm(a, b, w), FULL),
    "gemm2": (lambda F, a, b, w: F.linalg.gemm2(a, b, transpose_b=True) * w, FULL),
    "trmm": (lambda F, a, b, w: F.linalg.trmm(w, a) + b, FULL),
}


class BetweenLayers(gluon.HybridBlock):
    def __init__(self, function, shape):
        super().__init__()
        self.function = function
        self.left, self.right, self.last = (nn.Dense(8, flatten=False) for _ in range(3))
        self.w = self.params.get("w", shape=shape, init=mx.init.Uniform(1))

    def hybrid_forward(self, F, x, w):
        return self.last(self.function(F, self.left(x), self.right(x), w))


@pytest.mark.parametrize("name", CASES)
def test_a_graph_gives_the_gradients_of_single_calls(name, kernel_set):
    mx.random.seed(1)
    net, x = BetweenLayers(*CASES[name]), nd.random.normal(shape=FULL)
    net.initialize(mx.init.Xavier())
    expected = output_and_gradients(net, x)
    net.hybridize()
    with mxamp.autocast("float16"):
        found = output_and_gradients(net, x)
    for key, want in expected.items():
        assert relative_error([found[key]], [want]) < 0.05, key
