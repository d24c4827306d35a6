"""A loaded model on a CPU: folded, fused, checked on its first call, and true to its weights."""

import copy
import pickle

import mxamp
from mxamp import load_model
from mxamp.compiler.backends import cpu_backends
from mxamp.compiler.passes import onednn as fusion
from mxamp.compiler.passes.onednn import fused
from mxamp.compiler.policy import Policy
from mxamp.convert.inference import runner
from mxamp.convert.inference.plan import make_plan
from mxamp.graph.ir import Graph

import mxnet as mx
import numpy as np
import pytest
from checkpoint.cases import as_numpy, convert, forward, normal, random_weights, save, written
from mxnet import sym
from random_networks import RandomNetwork
from support import operators_run, relative_error, slow_unless

pytestmark = pytest.mark.filterwarnings("error:.*unfused")
needs_onednn = pytest.mark.skipif(
    not mx.runtime.Features().is_enabled("MKLDNN"), reason="this MXNet has no oneDNN"
)
SHAPE = (2, 16, 8, 8)


def conv(x, name, **options):
    return sym.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=16, name=name, **options)


def residual():
    x = sym.clip(sym.BatchNorm(conv(sym.var("data"), "a", no_bias=True), name="a_bn"), 0, 6)
    y = sym.BatchNorm(conv(x, "b"), fix_gamma=False, eps=0.1, name="b_bn")
    pooled = sym.Pooling(sym.relu(sym.Dropout(y) + x), global_pool=True, kernel=(1, 1))
    return sym.FullyConnected(pooled, num_hidden=5, name="fc")


def pre_activation():
    """As in LFFD: a convolution feeds both an activation and a later sum."""
    x = conv(sym.var("data"), "a")
    y = conv(sym.Activation(conv(sym.Activation(x, "relu"), "b"), "relu"), "c")
    return sym.Group([sym.Activation(x + y, "relu"), conv(sym.Activation(x, "relu"), "d")])


class Loaded:
    def __init__(self, folder, symbol):
        self.symbol, self.weights = symbol, random_weights(symbol, data=SHAPE)
        self.files = save(folder, symbol, self.weights, normal(*SHAPE))
        self.model = load_model(*self.files[:2])

    def error(self, shape=SHAPE, model=None, seed=0):
        """Against plain MXNet."""
        x = normal(*shape, seed=seed)
        with pytest.MonkeyPatch.context() as patch, mxamp.autocast(enabled=False):
            patch.setenv("MXNET_SUBGRAPH_BACKEND", "NONE")
            expected = forward(self.symbol, self.weights, data=x)
        return relative_error(as_numpy((model or self.model)(x)), expected)

    def operators(self, model=None):
        x = mx.nd.ones(SHAPE)
        with operators_run() as counts:
            as_numpy((model or self.model)(x))
        return counts


@needs_onednn
@pytest.mark.parametrize("target", [None, "gpu", "cpu"])
def test_after_the_first_call_only_fused_layers_run(tmp_path, target, kernel_set):
    loaded = Loaded(tmp_path, residual())
    if target:
        convert(loaded.files, target=target)
        loaded.model = load_model(*written(tmp_path / "out"))
    assert loaded.error() < (2e-3 if target else 1e-5)
    counts = loaded.operators()
    assert counts["_sg_mkldnn_conv"] == 2
    layers = {"Convolution", "BatchNorm", "clip", "relu", "elemwise_add", "Dropout", "Cast"}
    assert not [op for op in counts if op in layers or op.startswith("_mxamp")]


@pytest.mark.parametrize("build", [residual, pre_activation])
def test_shapes_may_change_from_call_to_call(tmp_path, build):
    loaded = Loaded(tmp_path, build())
    shapes = [SHAPE, SHAPE, (1, 16, 5, 9), (3, 16, 8, 8), SHAPE]
    assert max(loaded.error(shape, seed=seed) for seed, shape in enumerate(shapes)) < 1e-5


def test_a_call_changes_neither_its_input_nor_earlier_outputs(tmp_path):
    data = sym.var("data")
    model, x = Loaded(tmp_path, sym.relu(conv(data, "a") + data)).model, mx.nd.ones(SHAPE)
    outputs = [model(x), model(x), model(x * 2), model(x)]
    first, second, other, last = as_numpy(outputs)
    assert (x.asnumpy() == 1).all() and not np.allclose(first, other)
    assert np.array_equal(first, second) and np.array_equal(first, last)


@pytest.mark.parametrize("name", ["a_weight", "b_bn_moving_var", "fc_weight"])
def test_a_changed_weight_counts_from_the_next_call(tmp_path, name, kernel_set):
    loaded = Loaded(tmp_path, residual())
    param, values = loaded.model.params[name], loaded.weights[name]
    assert loaded.error() < 1e-5
    values *= 3
    param.set_data(values)
    assert loaded.error() < 1e-5
    view = param.data()[:1]
    for _ in range(2):  # through an array that was taken before the last call
        values[:1] *= 2
        view *= 2
        assert loaded.error() < 1e-5
    values *= 2
    mx.nd.save(str(tmp_path / "new"), {k: mx.nd.array(v) for k, v in loaded.weights.items()})
    loaded.model.collect_params().load(str(tmp_path / "new"))
    assert loaded.error() < 1e-5
    assert not loaded.operators()["broadcast_mul"]  # nothing is folded again without a change


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_fine_tuning_between_inference_calls(tmp_path, is_wrapped, kernel_set):
    loaded = Loaded(tmp_path, residual())
    model, x = loaded.model, mx.nd.array(normal(*SHAPE))
    trainer = mx.gluon.Trainer(model.collect_params(), "sgd", {"learning_rate": 0.01})
    if is_wrapped:
        mxamp.init_trainer(trainer)
    for _ in range(2):
        before = model(x).asnumpy()
        with mx.autograd.record():
            loss = model(x).square()
        loss.backward()
        trainer.step(2)
        after = model(x).asnumpy()
        loaded.weights = {name: p.data().asnumpy() for name, p in model.params.items()}
        assert relative_error(after, before) > 1e-3 and loaded.error() < 1e-5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_weights_of_its_own(tmp_path, duplicate):
    loaded = Loaded(tmp_path, residual())
    loaded.error()
    twin = duplicate(loaded.model)
    assert loaded.error(model=twin) < 1e-5
    twin.params["a_weight"].data()[:] *= 2
    assert loaded.error() < 1e-5
    loaded.weights["a_weight"] *= 2
    assert loaded.error(model=twin) < 1e-5


@needs_onednn
@pytest.mark.parametrize("warm_up", [False, True])
def test_a_wrong_fusion_is_caught_and_dropped(tmp_path, monkeypatch, warm_up):
    def without_activations(chain, inputs, fuse=fusion._fused_node):
        return fuse(chain[:1], inputs)

    monkeypatch.setattr(fusion, "_fused_node", without_activations)
    loaded = Loaded(tmp_path, sym.relu(conv(sym.var("data"), "a", no_bias=True)))
    if warm_up:
        loaded.model(mx.nd.zeros(SHAPE))
    with pytest.warns(UserWarning, match="other results.*unfused"):
        assert loaded.error() < 1e-5
    assert loaded.error(seed=1) < 1e-5 and not loaded.operators()["_sg_mkldnn_conv"]


def test_without_onednn_batch_norm_is_still_folded(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "is_built_with", lambda _: False)
    loaded = Loaded(tmp_path, residual())
    assert loaded.error() < 1e-5
    counts = loaded.operators()
    assert (counts["Convolution"], counts["BatchNorm"]) == (2, 0)


def test_a_hook_on_operators_sees_every_layer(tmp_path):
    loaded, names = Loaded(tmp_path, residual()), []
    loaded.model.register_op_hook(lambda name, *_: names.append(name))
    loaded.model.hybridize()
    assert loaded.error() < 1e-5 and b"a_bn_output" in names


def test_a_bfloat16_scope_is_fused_too(tmp_path, bfloat16_mode):
    loaded = Loaded(tmp_path, residual())
    with mxamp.autocast("bfloat16"):
        assert 1e-4 < loaded.error() < 2e-2
        counts = loaded.operators()
    assert loaded.error() < 1e-5 and not counts["BatchNorm"]
    if bfloat16_mode == "real":
        assert counts["_sg_mkldnn_conv"] == 2 and not counts["clip"] + counts["elemwise_add"]
    if bfloat16_mode == "amx":
        assert counts["_mxamp_convolution"] and not counts["clip"] + counts["Convolution"]


def test_the_plan_for_real_bfloat16_fuses_rectifiers_after_a_folded_batch_norm():
    """It is only planned here, so that a CPU without AVX-512 checks it too."""
    symbol = residual()
    params = {k: mx.nd.array(v) for k, v in random_weights(symbol, data=SHAPE).items()}
    backends, inputs = cpu_backends(real_bfloat16=True), {"data": mx.nd.ones(SHAPE)}
    plan = make_plan(Graph.from_symbol(symbol), inputs, params, Policy("bfloat16"), backends)
    ops = {node.op for node in fused(plan.graph, {*params, *plan.constants}).nodes}
    assert "_sg_mkldnn_conv" in ops and not ops & {"clip", "relu", "elemwise_add"}


@pytest.mark.parametrize("seeds", [slow_unless(True, range(10)), slow_unless(False, range(10, 60))])
def test_random_networks(tmp_path, seeds, bfloat16_mode):
    for seed in seeds:
        net = RandomNetwork(seed)
        net.hybridize()
        for _ in range(2):  # statistics that are not those of a fresh BatchNorm
            with mx.autograd.train_mode():
                net(net.x * 2 + 1).wait_to_read()
        net.export(str(tmp_path / "model"))
        model = load_model(*written(tmp_path / "model"))
        for x in (net.x, mx.nd.concat(net.x, net.x[:1] * 2, dim=0)):
            expected = as_numpy(net(x))
            assert relative_error(as_numpy(model(x)), expected) < 1e-4, seed
            with mxamp.autocast("bfloat16"):
                assert relative_error(as_numpy(model(x)), expected) < 0.05, seed


def test_a_loaded_model_can_be_cast_to_float64(tmp_path):
    symbol = sym.FullyConnected(sym.var("data"), num_hidden=3)
    weights, x = random_weights(symbol, data=(2, 4)), normal(2, 4)
    model = load_model(*save(tmp_path, symbol, weights)[:2])
    for dtype in ("float64", "float32"):
        model.cast(dtype)
        assert model(x).dtype == np.dtype(dtype)
        assert relative_error(as_numpy(model(x)), forward(symbol, weights, data=x)) < 1e-5
