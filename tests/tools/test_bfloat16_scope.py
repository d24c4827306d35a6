"""`audit` and `migrate` in bfloat16 speak for the model as it is served in a bfloat16 scope."""

import mxamp

import mxnet as mx
import numpy as np
import pytest
from export.onnx_runs import Wrapped
from mxnet.gluon import nn
from support import relative_error

FILES = "model-symbol.json", "model-0000.params"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def levelling(layer, shape):
    """`layer` takes a level of 1024 off its input, and its weights are exact in bfloat16."""
    layer.initialize()
    layer.weight.set_data(mx.nd.eye(shape[1]).reshape(layer.weight.shape))
    layer.bias.set_data(mx.nd.full(shape[1], -1024))
    return layer, 1024 + mx.nd.random.normal(shape=shape)


def dense(rows=256):
    return (*levelling(nn.Dense(512, in_units=512, prefix="hot_"), (rows, 512)), "hot_fwd")


def convolution():
    """Without AMX, so many odd channels stay float32."""
    layer, x = levelling(nn.Conv2D(24, 1, in_channels=24, prefix="hot_"), (8, 24, 32, 32))
    net = nn.HybridSequential()
    net.add(layer, nn.BatchNorm(), nn.MaxPool2D(16))
    net[1].initialize()
    return net, x, "hot_fwd"


def product_without_weights():
    def differences(F, _, x):
        signs = F.concat(*(F.ones_like(F.slice_axis(x, 2, 0, 1)) * k for k in (1, -1)), dim=2)
        return F.batch_dot(x, signs, transpose_b=True, name="hot")

    block = Wrapped(differences, None)
    return block, 1024 + mx.nd.random.normal(shape=(16, 8, 2)), f"{block.prefix}hot"


def inside_a_loop():
    layer, x = levelling(nn.Dense(64, in_units=64, prefix="hot_"), (32, 64))

    def loop(F, layer, x):
        return F.contrib.foreach(lambda row, _: (layer(row), []), F.expand_dims(x, 1), [])[0]

    with pytest.warns(UserWarning, match="already initialized"):
        return Wrapped(loop, layer), x, "hot_fwd"


def saved(first, x):
    net = nn.HybridSequential()
    net.add(first, nn.Dense(16))
    net[1].initialize(mx.init.Xavier())
    net.hybridize()
    expected = net(x).asnumpy()
    net.export("model")
    return net, expected


def served_error(model, x, expected, exclude=()):
    with mxamp.autocast("bfloat16", exclude=exclude):
        return relative_error([model(x).asnumpy()], [expected])


@pytest.mark.parametrize("make", [dense, convolution, product_without_weights, inside_a_loop])
def test_the_layer_that_is_blamed_is_the_one_that_cures_the_model(make):
    first, x, hot = make()
    net, expected = saved(first, x)
    for source in (FILES, [net]):
        report = mxamp.audit(*source, data=x, dtype="bfloat16", tolerance=0.03)
        assert not report["passed"] and report["verdict"].endswith(f"The cause is {hot!r}.")
        assert mxamp.audit(*source, data=x, dtype="bfloat16", tolerance=0.03, exclude=hot)["passed"]
    loaded = mxamp.load_model(*FILES)
    for model in (net, loaded):
        assert make is convolution or served_error(model, x, expected) > 0.3
        assert served_error(model, x, expected, hot) < 0.01

    report = mxamp.migrate(*FILES, output="low", data=x, dtype="bfloat16", tolerance=0.03)
    assert report["passed"] and len(report["float32_layers"]) == 1
    assert served_error(mxamp.load_model(*report["files"]), x, expected) < 0.01


def test_few_samples_speak_for_large_batches():
    """At 8 rows this layer would run in float32."""
    first, x, _ = dense()
    net, expected = saved(first, x)
    assert served_error(net, x[:8], expected[:8]) < 0.01 < served_error(net, x, expected)
    assert not mxamp.audit(*FILES, data=x[:8], dtype="bfloat16")["passed"]


def test_the_error_is_the_one_that_is_served():
    _, expected = saved(nn.Activation("tanh"), x := mx.nd.random.normal(shape=(32, 64)))
    report = mxamp.audit(*FILES, data=x, dtype="bfloat16")
    with mxamp.autocast("bfloat16"):
        found = mxamp.load_model(*FILES)(x).asnumpy()
    served = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert report["outputs"][0]["relative_l2"] == pytest.approx(served, rel=0.2)


def test_a_scope_excludes_layers_of_a_converted_model_too():
    first, x, hot = dense()
    _, expected = saved(first, x)
    report = mxamp.migrate(*FILES, output="low", data=x - 1024, dtype="bfloat16", tolerance=1)
    model = mxamp.load_model(*report["files"])
    for _ in ("fused", "plain"):
        assert served_error(model, x, expected) > 0.3
        assert served_error(model, x, expected, hot) < 0.01
        assert served_error(model, x, expected, model) < 0.005
        model.is_fast = False


def test_a_verdict_says_when_the_blamed_layers_are_not_enough():
    first, x, hot = dense()
    net = nn.HybridSequential()
    net.add(first, *(nn.Dense(64) for _ in range(12)))
    net[1:].initialize(mx.init.Xavier())
    rest = mxamp.audit(net, x, dtype="bfloat16", exclude=hot)["worst_error"]
    verdict = mxamp.audit(net, x, dtype="bfloat16", tolerance=0.8 * rest)["verdict"]
    assert f"The cause is {hot!r}. The other layers add up" in verdict
