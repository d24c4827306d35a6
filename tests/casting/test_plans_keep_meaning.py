"""What a plan keeps from call to call, or assumes of a call, changes no result."""

import mxamp

import mxnet as mx
import numpy as np
import pytest
from model_cases import Function
from mxnet import autograd, gluon, nd, sym
from mxnet.gluon import nn
from support import operators_run, relative_error, values_of

pytestmark = pytest.mark.usefixtures("own_bfloat16")


class DropConnect(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(256, 256))

    def hybrid_forward(self, F, x, weight):
        return F.FullyConnected(x, F.Dropout(weight, 0.5), num_hidden=256, no_bias=True)


def test_dropout_on_a_weight_is_drawn_in_every_call():
    net, x, results = DropConnect(), nd.random.normal(shape=(256, 256)), []
    net.initialize()
    net.hybridize()
    for enabled in (False, True):
        mx.random.seed(1)
        with mxamp.autocast("fastest", enabled), autograd.train_mode():
            results.append([values_of(net(x)) for _ in range(3)])
    assert 1e-3 < relative_error(*results) < 1e-2


@pytest.mark.parametrize("is_loaded", [False, True])
def test_one_value_of_a_weight_written_through_shared_memory_is_seen(is_loaded, tmp_path):
    net, x = nn.Dense(257, use_bias=False, in_units=255), nd.random.normal(shape=(512, 255))
    net.initialize()
    net.hybridize()
    net(x)
    if is_loaded:
        net.export(f"{tmp_path}/m")
        net = mxamp.load_model(tmp_path / "m-symbol.json", tmp_path / "m-0000.params")
    (weight,) = net.collect_params().values()
    shared = nd.from_dlpack(weight.data().to_dlpack_for_write())
    with mxamp.autocast("fastest"):
        for place in [(0, 0), (100, 7), (256, 254)]:
            net(x).wait_to_read()
            shared[place] = 5
            expected = x.asnumpy() @ shared.asnumpy().T
            assert 1e-3 < relative_error([values_of(net(x))], [expected]) < 1e-2


@pytest.mark.parametrize("training", [False, True])
def test_a_module_takes_batches_for_which_its_first_plan_is_unfit(training):
    data = sym.FullyConnected(sym.var("data"), num_hidden=256, flatten=False, name="layer")
    symbol = sym.broadcast_add(sym.var("position_weight", shape=(1, 256, 256)), data)

    def results():
        mx.random.seed(0)
        module, seen = mx.mod.Module(symbol, label_names=None), []
        module.bind([("data", (1, 256, 256))], for_training=training, inputs_need_grad=training)
        module.init_params()
        module._exec_group.execs[0].set_monitor_callback(lambda name, _: seen.append(name))
        for rows in (1, 4, 2, 1):
            seen.clear()
            module.forward(mx.io.DataBatch([nd.random.normal(shape=(rows, 256, 256))]))
            yield values_of(module.get_outputs()[0])
            assert seen
            if training:
                module.backward([module.get_outputs()[0] * 1])
                yield values_of(module.get_input_grads()[0])
                yield from (values_of(each[0]) for each in module._exec_group.grad_arrays)

    expected = list(results())
    with mxamp.autocast("fastest"):
        for found, want in zip(list(results()), expected):
            assert relative_error([found], [want]) < 1e-2


@pytest.mark.parametrize(
    "then", [lambda x: x * 1, lambda x: sym.LayerNorm(x + sym.var("b_bias", shape=(64, 256)))]
)
def test_a_backward_pass_that_repeats_operators_draws_no_new_mask(then, monkeypatch):
    symbol, results = then(sym.Dropout(sym.var("data") * 2, 0.5, "always")), []
    for enabled in (False, True):
        monkeypatch.setenv("MXNET_BACKWARD_DO_MIRROR", str(int(enabled)))
        mx.random.seed(0)
        x, head = (nd.random.normal(shape=(64, 256)) for _ in range(2))
        with mxamp.autocast("fastest", enabled):
            module = mx.mod.Module(symbol, label_names=None)
            module.bind([("data", x.shape)], inputs_need_grad=True)
            module.init_params()
        module.forward(mx.io.DataBatch([x]))
        module.backward([head])
        results.append([values_of(module.get_input_grads()[0])])
    assert relative_error(*results) < 1e-5


def test_a_cell_flattens_its_first_state():
    def unrolled(F, layers, x, state):
        return layers[0].unroll(5, x, [state], merge_outputs=True)[0]

    net = Function(unrolled, gluon.rnn.RNNCell(16, input_size=12))
    net.initialize()
    inputs = nd.random.normal(shape=(8, 5, 12)), nd.random.normal(shape=(8, 16, 1, 1))
    expected = values_of(net(*inputs))
    net.hybridize()
    with mxamp.autocast("fastest"), operators_run() as ran:
        assert relative_error([values_of(net(*inputs))], [expected]) < 1e-5
    assert ran["_mxamp_rnn"]


def test_a_softmax_has_subnormal_results_as_mxnets_has():
    x = nd.broadcast_to(nd.arange(128).reshape((1, -1)) * -0.08, (512, 128))
    expected = values_of(nd.softmax(x, temperature=0.1).log())
    with mxamp.autocast("fastest"), operators_run() as ran:
        found = values_of(nd.softmax(x, temperature=0.1).log())
    assert ran["_mxamp_softmax"] and -103 < expected.min() < -100
    np.testing.assert_allclose(found, expected, rtol=1e-3)
