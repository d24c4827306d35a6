"""A model that is not hybridized keeps Python's meaning while its stock layers run as graphs."""

import copy
import functools
import gc
import weakref

import mxamp
from mxamp._mxnet.gluon import TracedBlock
from mxamp.casting.weight_budget import over_budget
from mxamp.compiler import backends
from mxamp.graph.ir import Graph

import mxnet as mx
import numpy as np
import pytest
from model_cases import chain
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from support import needs_operators, operators_run, python_operator_calls, relative_error, values_of

X = nd.random.normal(shape=(2, 3, 8, 8))


@pytest.fixture(autouse=True)
def switched_on(clean_process):
    mxamp.init("fastest")


def model():
    net = chain(
        nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu"), nn.Conv2D(4, 1), nn.Dense(3)
    )
    net.initialize(mx.init.Xavier())
    net(X)
    return net


def runs_as_one_graph(net):
    with autograd.record(train_mode=False):
        return (
            mx.autograd.get_symbol(net(X)).tojson().count('"op": "null"')
            == len(mx.autograd.get_symbol(net(X)).get_internals()) - 1
        )


def agrees_with_stock(net):
    found = values_of(net(X))
    with mxamp.autocast(enabled=False):
        return relative_error([found], [values_of(net(X))]) < 1e-5


def test_stock_layers_run_as_one_graph_and_the_block_is_as_it_was():
    net = model()
    variable = net[0].weight._var
    assert runs_as_one_graph(net) and agrees_with_stock(net)
    assert not net._active and not net._cached_graph and net[0].weight._var is variable
    net = chain(nn.Conv2D(4, 3, in_channels=3), nn.Conv2D(4, 1, in_channels=4), nn.Flatten())
    net.initialize()
    assert runs_as_one_graph(net) and net[0].weight._var is None
    assert agrees_with_stock(copy.deepcopy(net))


CHANGES = {
    "an attribute": lambda net: setattr(net[2], "_act_type", "tanh"),
    "a setting": lambda net: net[1]._kwargs.update(eps=5.0),
    "a new layer": lambda net: net.add(nn.Activation("sigmoid")),
    "another layer": lambda net: net._children.update({"2": nn.Activation("softrelu")}),
    "a weight": lambda net: net[0].weight.set_data(net[0].weight.data() * 2),
    "a method": lambda net: setattr(net[2], "hybrid_forward", lambda F, x: x * 3),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_counts(change):
    net = model()
    before = values_of(net(X))
    CHANGES[change](net)
    assert agrees_with_stock(net) and not np.allclose(values_of(net(X)), before)


def test_a_patched_class_counts(monkeypatch):
    net, calls = model(), []
    monkeypatch.setattr(nn.Activation, "hybrid_forward", lambda self, F, x: calls.append(F) or x)
    net(X), net(X)
    assert calls == [nd, nd]


def copied_layer(net):
    net.add(nn.Dense(3, in_units=3))
    net[-1].initialize()
    net.add(copy.deepcopy(net[-1]))
    net[-1].weight.set_data(net[-1].weight.data() * -3)


KEPT_ON_A_BLOCK = {
    "a copied layer": copied_layer,
    "an array": lambda net: setattr(net[0], "mask", nd.ones(3)),
    "arrays in a dict": lambda net: setattr(net, "history", {"last": nd.ones(3)}),
    "a function of arrays": lambda net: setattr(net[0], "act", nd.tanh),
    "a function that reads values": lambda net: setattr(
        net[0], "act", lambda x: x / x.max().asscalar()
    ),
    "a layer that is no child": lambda net: vars(net[0]).update(act=nn.Lambda(lambda x: x * 2)),
}


@pytest.mark.parametrize("name", KEPT_ON_A_BLOCK)
def test_whatever_is_kept_on_a_block_has_pythons_meaning(name):
    net = model()
    net(X)
    KEPT_ON_A_BLOCK[name](net)
    assert agrees_with_stock(net)
    net.history = {"last": nd.zeros(3)}
    assert agrees_with_stock(net)


@pytest.mark.parametrize("name", ["Convolution", "FullyConnected"])
def test_an_operator_that_the_script_replaced_is_called_every_time(name, monkeypatch):
    net, plain, calls = model(), getattr(nd, name), []
    net(X)

    @functools.wraps(plain)
    def with_signs(data, weight, *rest, **attrs):
        calls.append(name)
        return plain(data, weight.sign(), *rest, **attrs)

    monkeypatch.setattr(nd, name, with_signs)
    assert all(agrees_with_stock(net) for _ in range(12)) and len(calls) == 24 * (
        1 + (name == "Convolution")
    )
    monkeypatch.undo()
    assert runs_as_one_graph(net)


def test_a_scope_that_is_opened_for_each_step_traces_once(monkeypatch):
    net, traces, plain = model(), [], TracedBlock.trace_and_run
    mxamp.deinit()
    monkeypatch.setattr(TracedBlock, "trace_and_run", lambda *a: traces.append(1) or plain(*a))
    for _ in range(3):
        with mxamp.autocast("fastest"):
            net(X)
    assert len(traces) == 1


def test_a_patched_base_class_counts(monkeypatch):
    net = model()
    net(X)
    plain = nn.Conv2D.__base__.hybrid_forward
    monkeypatch.setattr(nn.Conv2D.__base__, "hybrid_forward", lambda *a, **k: -plain(*a, **k))
    assert agrees_with_stock(net)


@pytest.mark.parametrize("memory", ["cpu_shared", "cpu_pinned"])
def test_a_batch_from_a_loaders_workers_or_pinned_memory(memory, bfloat16_mode):
    net, results = model(), []
    for enabled in (False, True):
        x = X.copyto(mx.Context(memory))
        x.attach_grad()
        with mxamp.autocast("fastest", enabled), autograd.record():
            y = net(x)
        y.backward()
        results.append([values_of(each) for each in (y, x.grad, net[0].weight.grad())])
        assert y.context == mx.cpu()
    assert relative_error(*results) < 1e-5


def test_deferred_first_values_are_those_of_stock_mxnet():
    def first_weights(enabled):
        mx.random.seed(3)
        net = chain(nn.Conv2D(4, 3), nn.Dropout(0.5), nn.Conv2D(3, 1))
        net.initialize()
        with mxamp.autocast("fastest", enabled), autograd.record():
            net(X)
        return values_of(net[2].weight.data())

    np.testing.assert_array_equal(first_weights(True), first_weights(False))


def test_hooks_fire_on_every_call_and_see_float32(bfloat16_mode):
    mxamp.init("bfloat16")
    net, seen = model(), []
    handles = [
        net[1].register_forward_hook(lambda block, inputs, y: seen.append(y.asnumpy().dtype)),
        net.register_forward_pre_hook(lambda block, inputs: seen.append(inputs[0].dtype)),
    ]
    net(X), net(X)
    assert seen == [np.float32] * 4
    for handle in handles:
        handle.detach()
    assert runs_as_one_graph(net) == (bfloat16_mode != "emulated")


def test_a_users_forward_runs_on_every_call():
    class Counting(nn.HybridSequential):
        calls = 0

        def hybrid_forward(self, F, x):
            self.calls += 1
            return super().hybrid_forward(F, x) * self.calls

    net = Counting()
    net.add(model())
    first = values_of(net(X))
    np.testing.assert_allclose(values_of(net(X)), 2 * first, rtol=1e-6)


def test_training_updates_the_statistics_and_gives_the_gradients():
    results = []
    for enabled in (False, True):
        mx.random.seed(0)
        net = model()
        with mxamp.autocast("fastest", enabled), autograd.record():
            loss = net(X).square()
        loss.backward()
        nd.waitall()
        results.append([values_of(x) for x in (net[1].running_var.data(), net[0].weight.grad())])
    assert relative_error(*results) < 1e-5


def test_dense_layers_can_still_be_differentiated_twice():
    net, x = chain(*(nn.Dense(units, flatten=False) for units in (4, 4, 1))), nd.ones((2, 3))
    net.initialize()
    x.attach_grad()
    with autograd.record():
        penalty = autograd.grad(net(x), x, create_graph=True)[0].square()
    penalty.backward()
    assert values_of(net[0].weight.grad()).any()


def test_tracing_takes_no_names_and_keeps_no_block_alive():
    net = gluon.model_zoo.vision.resnet18_v1()
    net.initialize()
    number = int(nn.Flatten().name.removeprefix("flatten"))
    net(nd.ones((1, 3, 32, 32)))
    assert nn.Flatten().name == f"flatten{number + 1}"
    alive = weakref.ref(net)
    del net
    gc.collect()
    assert alive() is None


@needs_operators
@pytest.mark.parametrize("is_computed", [False, True])
def test_a_gradient_penalty_passes_through_dense_layers_that_would_gain(is_computed, monkeypatch):
    monkeypatch.setattr(backends, "bfloat16_choice", lambda: (True, "set by a test"))
    net = chain(nn.Dense(1024), nn.HybridLambda("sigmoid"), nn.Dense(1))
    x = nd.random.normal(shape=(64, 256))
    net.initialize(mx.init.Xavier())

    def gradient():
        with autograd.record():
            scores = net(nd.sin(x) if is_computed else x)
            penalty = autograd.grad(scores, x, create_graph=True)[0].square()
        penalty.backward()
        return [values_of(net[0].weight.grad())]

    with autograd.record(), operators_run() as ran:
        net(x)
    assert "_mxamp_dense" in ran
    x.attach_grad()
    gradient()
    gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0}).step(1, True)
    found = gradient()  # the input has kept its gradient from the step before
    with autograd.record(), operators_run() as ran:
        net(x.detach())
    assert "_mxamp_dense" in ran
    with mxamp.autocast(enabled=False):
        assert relative_error(found, gradient()) < 1e-6


@pytest.mark.parametrize(("images", "in_float32"), [(1, ["b"]), (200, [])])
def test_layers_stay_float32_only_while_their_copies_outweigh_what_is_saved(images, in_float32):
    data = mx.sym.Convolution(mx.sym.var("x"), kernel=(3, 3), num_filter=640, name="a")
    data = mx.sym.Convolution(data, kernel=(3, 3), num_filter=640, name="b")
    shapes = dict(zip(data.list_arguments(), data.infer_shape(x=(images, 640, 6, 6))[0]))
    assert sorted(over_budget(Graph.from_symbol(data), shapes)) == in_float32


def test_explain_names_a_layer_that_memory_keeps_in_float32(bfloat16_mode):
    net = chain(nn.Conv2D(2304, 1, in_channels=2304))
    net.initialize("zeros")
    with autograd.record():
        (layer,) = mxamp.explain(net, nd.ones((1, 2304, 1, 1)))["layers"]
    # mxamp's own convolution keeps no copy of its weight.
    assert layer["dtype"] == ("bfloat16" if bfloat16_mode == "amx" else "float32")
    assert ("more memory" in layer["reason"]) == (bfloat16_mode == "real")


def unrolled_gradients(cell, steps, grad_req, shares_states):
    """Two backward passes, the second of which carries the state of the first without `detach`."""
    cell.collect_params().setattr("grad_req", grad_req)
    cell.collect_params().zero_grad()
    xs = nd.array(np.random.RandomState(0).randn(steps, 64, 24))
    xs.attach_grad()
    states = cell.begin_state(64)
    states = states[:1] * len(states) if shares_states else states
    for _ in range(2):
        with autograd.record():
            outputs, states = cell.unroll(steps, xs, states, "TNC", merge_outputs=True)
            loss = (outputs**2).sum() + states[-1].sum()
        loss.backward()
    return [values_of(x) for x in (outputs, xs.grad, *(p.grad() for p in cell.params.values()))]


@pytest.mark.parametrize("kind", [gluon.rnn.LSTMCell, gluon.rnn.GRUCell])
@pytest.mark.parametrize(("steps", "grad_req"), [(1, "add"), (12, "write"), (12, "add")])
def test_a_gated_cell_runs_as_one_graph_in_each_step(kind, steps, grad_req, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    cell = kind(64, input_size=24)
    cell.initialize(mx.init.Xavier())
    with mxamp.autocast(enabled=False):
        expected = unrolled_gradients(cell, steps, grad_req, steps == 1)
    with mxamp.autocast("fastest"):
        found = unrolled_gradients(cell, steps, grad_req, steps == 1)
        assert cell._counter == steps - 1
        x, states = nd.ones((64, 24)), cell.begin_state(64)
        assert python_operator_calls(lambda: cell(x, states)) == 0
        output, states = cell(x, states)
    assert output is states[0] and type(states) is list
    for ours, stock in zip(found, expected):
        assert relative_error([ours], [stock]) < 1e-5
