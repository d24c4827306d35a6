"""Convolutional models as a CPU with AMX runs them, against stock MXNet in float32.

The operators need no special instructions to give those numbers.
"""

import mxamp
from mxamp._mxnet.runtime import onednn_bfloat16
from mxamp.compiler import backends
from mxamp.compiler.options import Options
from mxamp.compiler.pipeline import plan_graph
from mxamp.compiler.policy import Policy
from mxamp.graph.ir import Graph

import mxnet as mx
import numpy as np
import pytest
from image_models import MODELS, STATIC, convolution, norm, prepared, trained
from model_cases import chain
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from support import operators_run, output_and_gradients, relative_error, slow_unless, values_of

pytestmark = pytest.mark.usefixtures("own_bfloat16")


@pytest.mark.parametrize(
    ("flags", "grad_req"),
    [({}, "write"), slow_unless(False, STATIC, "add"), slow_unless(False, None, "add")],
    ids=str,
)
@pytest.mark.parametrize("name", MODELS)
def test_training_and_inference_agree(name, flags, grad_req):
    if name == "u-net" and not onednn_bfloat16().runs:
        pytest.skip("stock MXNet cannot run this concatenation with AVX2")
    expected, gradients = trained(name, flags, grad_req)
    mxamp.init("bfloat16")
    found = trained(name, flags, grad_req)
    for got, want in zip(found[0], expected):
        assert relative_error([got], [want]) < 2e-2
    largest = max(map(np.linalg.norm, gradients))
    for got, want in zip(found[1], gradients):
        assert np.linalg.norm(got - want) < 0.1 * (np.linalg.norm(want) + 0.02 * largest)


def test_a_very_large_kernel_agrees():
    net, x = nn.Conv2DTranspose(8, 15, 1, 7), nd.random.normal(shape=(1, 8, 16, 16))
    net.initialize()
    expected = output_and_gradients(net, x)
    mxamp.init("bfloat16")
    assert relative_error(output_and_gradients(net, x).values(), expected.values()) < 2e-2


def test_a_resnet_keeps_its_channels_last_from_the_first_layer_to_the_last():
    net = gluon.model_zoo.vision.resnet18_v1(classes=10)
    net.initialize()
    x = nd.random.normal(shape=(4, 3, 64, 64))
    with mxamp.autocast("fastest"), autograd.record():
        layers = mxamp.explain(net, x)["layers"]
    inner = [row for row in layers if row["op"] not in ("Flatten", "FullyConnected")]
    assert len(inner) == 20 + 20 + 17 + 8 + 2
    assert all(row["kernel"].startswith("mxamp") and row["dtype"] == "bfloat16" for row in inner)


def test_the_channels_stay_last_through_a_prelu():
    net = chain(convolution(), nn.PReLU(), norm(), convolution())
    net.initialize()
    net.hybridize()
    with mxamp.autocast("bfloat16"), operators_run() as ran, autograd.record():
        net(nd.ones((6, 5, 14, 12))).wait_to_read()
    assert ran["_mxamp_fused"] and ran["_mxamp_batch_norm"] and not ran["_mxamp_transpose"]


def test_gradients_of_several_users_are_not_summed_by_mxnet():
    mxamp.init("bfloat16")
    with operators_run() as ran:
        trained("sum-of-three", {}, "write")
    assert ran["_mxamp_fused"] and not ran["add_n"]


@pytest.mark.parametrize("frozen", ["", ".*beta", ".*gamma"])
def test_the_statistics_can_be_read_at_once_after_a_backward_pass(frozen):
    first = norm()
    net = chain(convolution(64), first, *(convolution(64) for _ in range(3)))
    net.initialize()
    net.hybridize()
    net.collect_params(frozen or "none").setattr("grad_req", "null")
    mxamp.init("bfloat16")
    x, seen = nd.random.normal(1, shape=(8, 16, 24, 24)), []
    for _ in range(3):
        with autograd.record():
            y = net(x)
        assert not seen or np.array_equal(values_of(first.running_mean.data()), seen[-1])
        y.backward()
        seen.append(values_of(first.running_mean.data()))
    np.testing.assert_allclose(seen[1], 1.7 * seen[0], rtol=1e-5)
    assert seen[0].all()


def test_a_module_keeps_its_statistics_and_follows_its_mode():
    net, x = prepared("residual", None)
    symbol = mx.sym.MakeLoss(mx.sym.square(net(mx.sym.var("data"))))
    values = {name: param.data() for name, param in net.collect_params().items()}
    names = symbol.list_arguments()[1:], symbol.list_auxiliary_states()

    def results():
        module = mx.mod.Module(symbol, label_names=None)
        module.bind([("data", x.shape)])
        module.set_params(*({name: values[name].copy() for name in each} for each in names))
        found = []
        for is_train in (False, True, False):
            module.forward(mx.io.DataBatch([x]), is_train)
            found.append(values_of(module.get_outputs()[0]))
            if is_train:
                module.backward()
                nd.waitall()
        module._params_dirty = True
        return [*found, *map(values_of, module.get_params()[1].values())]

    expected = results()
    mxamp.init("bfloat16")
    with operators_run() as ran:
        found = results()
    assert len(found) == 7 and not ran["Convolution"]
    assert all(relative_error([a], [b]) < 3e-2 for a, b in zip(found, expected))


def test_without_own_operators_fastest_leaves_convolutions_in_float32(monkeypatch):
    monkeypatch.setenv("MXAMP_KERNELS", "portable")
    net = nn.Conv2D(64, 3)
    net.initialize()
    with mxamp.autocast("fastest"):
        (layer,) = mxamp.explain(net, nd.ones((8, 64, 16, 16)))["layers"]
    assert layer["dtype"] == "float32" and "AMX" in layer["reason"]


@pytest.fixture
def without_amx(monkeypatch):
    support = backends.onednn_bfloat16()._replace(has_amx=False)
    monkeypatch.setattr(backends, "onednn_bfloat16", lambda: support)


@pytest.mark.parametrize("name", ["relu6", "by-channel", "padded", "resized", "shuffled"])
def test_without_amx_they_serve_graphs_that_would_break_mxnets_blocks(name, without_amx):
    expected, gradients = trained(name, {}, "write", images=24, channels=3)
    mxamp.init("fastest")
    with operators_run() as ran:
        found = trained(name, {}, "write", images=24, channels=3)
    assert ran["_mxamp_convolution"] and not ran["_backward_Convolution"]
    assert 1e-4 < relative_error(found[0], expected) < 2e-2
    assert relative_error(found[1], gradients) < 0.1


@pytest.mark.parametrize(
    ("name", "is_own"),
    [("resnet18_v1", False), ("vgg11", False), ("squeezenet1.1", False), ("mobilenet0.5", True)],
)
def test_without_amx_plain_networks_keep_mxnets_kernels(name, is_own, without_amx):
    symbol = gluon.model_zoo.vision.get_model(name).features(mx.sym.var("data", dtype="float32"))
    arguments, _, states = symbol.infer_shape(data=(2, 3, 224, 224))
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    options = Options(
        Policy("fastest"),
        backends.backends_for(mx.cpu()),
        shapes=dict(zip(names, arguments + states)),
        parameters=names[1:],
    )
    planned = plan_graph(Graph.from_symbol(symbol), options).graph
    assert any(node.op == "Convolution" for node in planned.nodes) != is_own
