"""PReLU's slopes get the gradient of single calls, which MXNet's own graphs often get wrong."""

import mxamp
from mxamp.compiler.backends import Backends
from mxamp.compiler.backends.gpu import Gpu
from mxamp.compiler.options import Options
from mxamp.compiler.pipeline import cast_graph
from mxamp.compiler.policy import Policy
from mxamp.graph.ir import Graph

import mxnet as mx
import numpy as np
import pytest
from model_cases import Function, chain
from mxnet import nd, sym
from mxnet.gluon import nn
from support import output_and_gradients, relative_error

SHAPE, CHANNELS = (4, 32, 12, 12), 32


def reused(F, layers, x):
    """From eight users on, MXNet sums a gradient in another order."""
    return F.add_n(*(x * 0.01 for _ in range(9)), layers(x) * 2)


MODELS = {
    "convolutions": lambda prelu: chain(nn.Conv2D(CHANNELS, 3), prelu, nn.Conv2D(CHANNELS, 3)),
    "dense": lambda prelu: chain(nn.Dense(CHANNELS), prelu, nn.Dense(8)),
    "reused": lambda prelu: chain(nn.Conv2D(CHANNELS, 1), Function(reused, prelu)),
}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "fastest"])
@pytest.mark.parametrize("slopes", [1, CHANNELS])
@pytest.mark.parametrize("name", MODELS)
def test_a_hybridized_block(name, slopes, dtype, kernel_set, bfloat16_mode):
    mx.random.seed(0)
    net = MODELS[name](nn.PReLU(mx.init.Uniform(0.5), in_channels=slopes))
    net.initialize(mx.init.Xavier())
    x = nd.random.normal(shape=SHAPE)
    expected = output_and_gradients(net, x)
    net.hybridize()
    with mxamp.autocast(dtype):
        found = output_and_gradients(net, x)
    for key, want in expected.items():
        assert relative_error([found[key]], [want]) < 0.1, key


def doubled_prelu():
    return sym.LeakyReLU(sym.var("data") * 1, sym.var("slope_gamma"), act_type="prelu") * 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "fastest"])
def test_a_module(dtype, kernel_set):
    mxamp.init(dtype, auto=True)
    module = mx.mod.Module(doubled_prelu(), label_names=None)
    module.bind([("data", SHAPE)], inputs_need_grad=True)
    module.init_params(arg_params={"slope_gamma": nd.full(CHANNELS, 0.25)})
    module.init_optimizer(optimizer_params={"learning_rate": 1, "rescale_grad": 1})
    module.forward(mx.io.DataBatch([-nd.ones(SHAPE)]))
    module.backward([nd.ones(SHAPE)])
    assert (module.get_input_grads()[0].asnumpy() == 0.5).all()
    module.update()
    assert (module.get_params()[0]["slope_gamma"].asnumpy() == 0.25 + 2 * 4 * 12 * 12).all()


def gradient_of_slopes(graph):
    executor = graph.to_symbol().simple_bind(mx.cpu(), data=(3, 2), slope_gamma=(2,))
    executor.forward(True, data=-np.ones((3, 2)), slope_gamma=np.full(2, 0.25))
    executor.backward(nd.ones((3, 2)))
    return executor.grad_dict["slope_gamma"].asnumpy().tolist()


@pytest.mark.parametrize("is_cast", [False, True])
def test_the_graph_for_a_gpu_is_repaired_too(is_cast):
    """Memory is planned alike for every device, and this graph is float32, so a CPU can run it."""
    graph = Graph.from_symbol(doubled_prelu())
    graph = cast_graph(graph, Options(Policy(), Backends(Gpu(), None))) if is_cast else graph
    assert gradient_of_slopes(graph) == [-6 if is_cast else -1.5] * 2


@pytest.mark.parametrize("others", range(9))
@pytest.mark.parametrize("place", [0, -1])
def test_the_repair_holds_however_many_other_users_the_data_has(others, place):
    data = sym.var("data") * 1
    terms = [data * (2 + i) for i in range(others)]
    prelu = sym.LeakyReLU(data, sym.var("slope_gamma"), act_type="prelu") * 2
    total = sym.add_n(*([*terms, prelu] if place else [prelu, *terms]))
    graph = cast_graph(Graph.from_symbol(total), Options(Policy(), Backends(Gpu(), None)))
    assert gradient_of_slopes(graph) == [-6, -6]
