"""No operator that cannot add to a gradient is asked to, whatever MXNet merges."""

import json
import re
from collections import Counter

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
from model_cases import Function
from mxnet import autograd, nd, sym
from mxnet.gluon import nn
from support import needs_operators, relative_error, values_of

SHAPE = (8, 64, 256)


def dense():
    return nn.Dense(SHAPE[-1], flatten=False, in_units=SHAPE[-1])


def norm():
    return nn.LayerNorm(in_channels=SHAPE[-1])


def repeated(F, layers, x):
    for _ in range(9):
        x = layers[1](x + F.tanh(layers[0](x)))
    return x


def equal_subexpressions(F, layers, x):
    hidden = layers[0](x)
    return F.add_n(*(layers[1 + i](hidden * 0.5) * (i + 1) for i in range(9)))


def through_sums(F, layers, x):
    """A sum with a constant has no backward operator, so nine norms reach one gradient."""
    hidden = layers[0](x)
    sums = (F.elemwise_add(F.BlockGrad(F.sin(x * i)), hidden) for i in range(9))
    return F.add_n(*(layers[1 + i](F.contrib.round_ste(y * 1) + y) for i, y in enumerate(sums)))


MODELS = {
    "repeated": lambda: Function(repeated, dense(), norm()),
    "equal": lambda: Function(equal_subexpressions, dense(), *(norm() for _ in range(9))),
    "sums": lambda: Function(through_sums, dense(), *(norm() for _ in range(9))),
}


def prepared(name):
    net = MODELS[name]()
    net.initialize(mx.init.Xavier())
    return net, nd.random.normal(shape=SHAPE), nd.random.normal(shape=SHAPE)


def gradients(net, x, head, passes=1):
    for _ in range(passes):
        with autograd.record():
            y = net(x)
        y.backward(head)
    return {name: values_of(param.grad()) for name, param in net.collect_params().items()}


def bound(symbol, params, grad_req="write"):
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", SHAPE)], grad_req=grad_req)
    module.init_params(arg_params={name: param.data() for name, param in params.items()})
    return module, module._exec_group.execs[0]


@pytest.mark.parametrize("form", ["static_alloc", "Module"])
@pytest.mark.parametrize("name", ["repeated", "equal"])
@pytest.mark.parametrize("dtype", ["fastest", "float16"])
def test_a_value_with_many_users_gets_all_of_their_gradients(dtype, name, form, own_bfloat16):
    net, x, head = prepared(name)
    expected = gradients(net, x, head)
    with mxamp.autocast(dtype):
        if form == "Module":
            module, executor = bound(net(sym.var("data")), net.collect_params())
            module.forward(mx.io.DataBatch([x]), True)
            module.backward([head])
            found = {key: values_of(executor.grad_dict[key]) for key in expected}
        else:
            net.hybridize(static_alloc=True)
            found = gradients(net, x, head)
    for key, want in expected.items():
        assert relative_error([found[key]], [want]) < 0.03, key


def backward_graph(executor):
    """Each node's operator and inputs, after MXNet has merged nodes and added the backward pass."""
    text = executor.debug_str()
    outputs = re.findall(r"output\[\d+\]=(\S+)\(\d+\)", text)
    nodes = re.findall(r"Op:(\S+), Name=(\S+)\n(.*?)(?=^-{20}|\Z)", text, re.S | re.M)
    return outputs, [(op, name, re.findall(r"arg\[\d+\]=(\S+)\((\d+)", x)) for op, name, x in nodes]


@needs_operators
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("passes_off", ["", "regions"])
def test_no_gradient_of_an_operator_that_cannot_add_is_a_term_of_any_sum(
    name, passes_off, own_bfloat16, monkeypatch
):
    """So it does not matter from how many terms on MXNet sums in place."""
    monkeypatch.setenv("MXAMP_PASSES_OFF", passes_off)
    net, _, _ = prepared(name)
    with mxamp.autocast("fastest"):
        _, executor = bound(net(sym.var("data")), net.collect_params(), "add")
    outputs, nodes = backward_graph(executor)
    cannot_add = {name for op, name, _ in nodes if re.match("_backward_(_mxamp|amp_cast)", op)}
    operands = {f"{name}_backward": [x for x, _ in inputs] for _, name, inputs in nodes}
    terms = {x for op, _, inputs in nodes if op in ("_grad_add", "add_n") for x in inputs}
    # MXNet also keeps long sums that nothing reads, for what has no gradient.
    terms = {
        x
        for x, i in terms
        if x not in cannot_add or not re.match("data|mxamp_mode", operands[x][int(i)])
    }
    assert cannot_add and len(terms) >= 8 * bool(passes_off)  # a region forms its own sums
    assert cannot_add.isdisjoint(terms) and cannot_add.isdisjoint(outputs)


def test_on_a_gpu_no_float16_gradient_has_a_long_sum_after_merging():
    data = sym.var("data")
    weight, shared = sym.var("weight", shape=(4, 4)), sym.var("shared", shape=(4, 4))

    def layer(x, w):
        return sym.FullyConnected(x, w, num_hidden=4, no_bias=True)

    # Twenty equal nodes, each with a user of its own, and a weight with twenty users.
    outputs = [layer(layer(data, weight), sym.var(f"w{i}", shape=(4, 4))) for i in range(20)]
    outputs += [layer(data + i, shared) for i in range(20)]
    graph = Graph.from_symbol(sym.add_n(*outputs))
    symbol = cast_graph(graph, Options(Policy(), Backends(Gpu(), None))).to_symbol()
    # Binding merges as it would on a GPU. Nothing is run.
    merged = symbol.simple_bind(mx.cpu(), data=(2, 4)).get_optimized_symbol()
    nodes = json.loads(merged.tojson())["nodes"]
    users = Counter(source for node in nodes for source, *_ in node["inputs"])
    is_low = [
        x["op"] == "FullyConnected" or x.get("attrs", {}).get("dtype") == "float16" for x in nodes
    ]
    assert max(count for source, count in users.items() if is_low[source]) == 7


@needs_operators
@pytest.mark.parametrize("hybrid", [False, True])
def test_a_sum_hands_the_request_to_add_on_to_the_layer_after_it(hybrid):
    layer, x, head = norm(), nd.random.normal(shape=SHAPE), nd.random.normal(shape=SHAPE)
    layer.initialize()
    layer.hybridize(hybrid)
    results = []
    for enabled in (False, True):
        offset = nd.zeros(SHAPE)
        offset.attach_grad("add")
        with mxamp.autocast("fastest", enabled):
            gradients(Function(lambda F, _, x, y=offset: layer(nd.elemwise_add(x, y))), x, head, 3)
        results.append([values_of(offset.grad)])
    assert relative_error(*results) < 1e-5


@needs_operators
@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("attached", ["write", "add"])
@pytest.mark.parametrize("grad_req", ["null", "write"])
def test_a_gradient_that_the_script_attaches_to_a_weight(grad_req, attached, hybrid):
    layer, x = norm(), nd.random.normal(shape=SHAPE)
    layer.initialize()
    layer.hybridize(hybrid)
    layer.collect_params().setattr("grad_req", grad_req)

    def run(passes):
        for _ in range(passes):
            with autograd.record():
                y = layer(x).square()
            y.backward()

    results = []
    for enabled in (True, False):
        with mxamp.autocast("fastest", enabled):
            run(grad_req == "write")
            layer.gamma.data().attach_grad(attached)
            run(3)
        results.append([values_of(layer.gamma.data().grad)])
    assert relative_error(*results) < 1e-4


def test_an_unrolled_lstm_in_a_module_trains_as_in_stock_mxnet(own_bfloat16):
    cell = mx.rnn.LSTMCell(256)
    outputs = cell.unroll(10, sym.var("data"), merge_outputs=False)[0]
    loss = sym.SoftmaxOutput(sym.FullyConnected(outputs[-1], num_hidden=4), name="softmax")
    x = np.random.randn(64, 10, 256)
    batch = mx.io.DataBatch([nd.array(x)], [nd.array(x[:, -3, :4].argmax(1))])

    def changes():
        mx.random.seed(0)
        module = mx.mod.Module(loss)
        module.bind([("data", x.shape)], [("softmax_label", x.shape[:1])])
        module.init_params(mx.init.Xavier())
        module.init_optimizer(optimizer_params={"learning_rate": 0.5})
        first = {name: each.asnumpy() for name, each in module.get_params()[0].items()}
        for _ in range(5):
            module.forward_backward(batch)
            module.update()
        return {name: each.asnumpy() - first[name] for name, each in module.get_params()[0].items()}

    expected = changes()
    mxamp.init("fastest", auto=True)
    for name, found in changes().items():
        assert relative_error([found], [expected[name]]) < 0.03, name
