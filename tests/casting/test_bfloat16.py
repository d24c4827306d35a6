"""Real bfloat16 against its emulation, float32 and numpy. Its graphs are checked on any CPU."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import mxamp
from mxamp._mxnet import runtime
from mxamp.compiler.backends import bfloat16_choice, cpu_backends
from mxamp.compiler.options import Options
from mxamp.compiler.pipeline import cast_graph
from mxamp.compiler.policy import Policy
from mxamp.graph.ir import Graph
from mxamp.graph.types import has_low_values

import mxnet as mx
import numpy as np
import pytest
from model_cases import CASES, Function, chain, prepared
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from random_networks import RandomNetwork
from support import BFLOAT16, array, operators_run, relative_error, rounded, slow_unless, values_of

needs_avx512 = pytest.mark.skipif(not runtime.onednn_bfloat16().runs, reason="needs AVX-512")
# Written out, so that adding to the backend's list means adding to the random networks too.
TESTED = {"Convolution", "FullyConnected", "BatchNorm", "Activation", "LeakyReLU", "Pooling"}
TESTED |= {"elemwise_add", "Concat", "Flatten", "Cast", "amp_cast", "_copy"}


def real_graph(net, *inputs, training=True):
    data, symbol = net._get_graph(*inputs)
    shapes = {variable.name: x.shape for variable, x in zip(data, inputs)}
    dtypes = {variable.name: np.dtype(x.dtype).name for variable, x in zip(data, inputs)}
    params = net.collect_params()
    sparse = [p.name for p in params.values() if p._grad_stype != "default"]
    shapes |= {p.name: p.shape for p in params.values()}
    backends = cpu_backends(real_bfloat16=True)
    known = {"training": training, "shapes": shapes, "parameters": params.keys()}
    options = Options(Policy("bfloat16"), backends, dtypes, sparse, **known)
    return cast_graph(Graph.from_symbol(symbol), options)


def given_bfloat16(graph):
    types = graph.infer_types()
    return [n.op for n in graph.nodes if "bfloat16" in (types[x] for x in n.inputs)]


def layers_given_bfloat16(net, shape, **options):
    x = nd.ones(shape)
    net.initialize()
    net(x)
    return [op for op in given_bfloat16(real_graph(net, x, **options)) if "ast" not in op]


def test_activations_stay_in_bfloat16_from_layer_to_layer():
    net = gluon.model_zoo.vision.resnet18_v1(classes=10)
    ops = layers_given_bfloat16(net, (16, 3, 64, 64))
    counts = [ops.count(op) for op in ("Convolution", "BatchNorm", "Activation", "elemwise_add")]
    assert counts == [20, 20, 17, 8] and ops[-1] == "FullyConnected"


@pytest.mark.parametrize(
    ("layer", "shape", "is_real"),
    [
        (lambda: nn.Conv2D(32, 3), (8, 16, 16, 16), True),
        (lambda: nn.Conv2D(32, 3), (8, 3, 16, 16), True),
        (lambda: nn.Conv2D(32, 3, groups=32), (8, 32, 16, 16), True),
        (lambda: nn.Conv2D(40, 3), (8, 40, 16, 16), False),
        (lambda: nn.Conv2D(72, 3, groups=72), (8, 72, 16, 16), False),
        (lambda: nn.Conv2D(64, 3, groups=8), (8, 64, 16, 16), False),
        (lambda: nn.Dense(512), (16, 512), True),
        (lambda: nn.Dense(2048), (4, 2048), False),
        (lambda: nn.Dense(4096), (32, 4096), False),
        (lambda: Function(lambda F, layers, x: F.dot(x, x)), (256, 256), False),
    ],
)
def test_a_layer_stays_float32_where_that_is_the_faster_kernel(layer, shape, is_real):
    assert bool(layers_given_bfloat16(layer(), shape)) == is_real


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.traceable])
def test_only_tested_operators_are_given_bfloat16(name):
    if CASES[name].deep and name != "zoo-mobilenetv2_0.25":
        net, inputs = CASES[name].build(), CASES[name].sample()
        net.infer_shape(*inputs)
    else:
        net, inputs = prepared(name)
    graph = real_graph(net, *inputs)
    assert has_low_values(graph) or CASES[name].deep
    assert set(given_bfloat16(graph)) <= TESTED
    assert "bfloat16" not in map(graph.infer_types().get, graph.heads)


def random_run(seed, monkeypatch, mode):
    """Two rounds of training and inference, since each leaves arrays in layouts of its own."""
    mxamp.deinit()
    net, dice = RandomNetwork(seed), random.Random(seed)
    flags = dice.choice([None, {}, {}, {"static_alloc": True, "static_shape": True}])
    is_cast, grad_req = dice.random() < 0.4, dice.choice(["write", "add"])
    monkeypatch.setenv("MXAMP_KERNELS", dice.choice(["", "", "portable"]))
    monkeypatch.setenv("MXAMP_BFLOAT16", mode)
    net.hybridize(flags is not None, **flags or {})
    params = [p for p in net.collect_params().values() if p.grad_req != "null"]
    for param in params:
        param.grad_req = grad_req
    if mode:
        mxamp.cast_model(net, "bfloat16") if is_cast else mxamp.init("bfloat16")
    net.x.attach_grad(grad_req)
    outputs = []
    for _ in range(2):
        with autograd.record():
            y = net(net.x)
        y.backward(nd.array(np.random.RandomState(0).randn(*y.shape)))
        nd.waitall()  # MXNet updates running statistics in backward, and declares no write
        outputs += [y, net(net.x)]
    assert {y.dtype for y in outputs} == {np.float32}
    gradients = [net.x.grad, *(p.grad() for p in params)]
    return list(map(values_of, outputs)), list(map(values_of, gradients))


@pytest.mark.parametrize("bfloat16_mode", ["real"], indirect=True)
@pytest.mark.parametrize("seed", [slow_unless(seed < 30, seed) for seed in range(240)])
def test_the_emulation_predicts_a_random_network(seed, bfloat16_mode, monkeypatch):
    real, emulated = (random_run(seed, monkeypatch, mode) for mode in ("real", "emulated"))
    assert relative_error(real[0], emulated[0]) < 1e-2
    assert relative_error(real[1], emulated[1]) < 5e-2


@pytest.mark.parametrize("bfloat16_mode", ["amx"], indirect=True)
@pytest.mark.parametrize("seed", [slow_unless(seed < 30, seed) for seed in range(240)])
def test_a_random_network_on_own_convolutions_is_close_to_float32(seed, bfloat16_mode, monkeypatch):
    """They round in only some of the emulation's places, and a rounding can move a maximum."""
    real, *others = (random_run(seed, monkeypatch, mode) for mode in ("real", "emulated", ""))
    assert relative_error(real[0], others[1][0]) < 3e-2
    assert min(relative_error(real[1], each[1]) for each in others) < 0.1


@pytest.mark.parametrize("seed", range(20))
def test_the_emulation_of_a_random_network_is_close_to_float32(seed, monkeypatch):
    net = RandomNetwork(seed)
    assert set(given_bfloat16(real_graph(net, net.x))) <= TESTED
    emulated, exact = (random_run(seed, monkeypatch, mode) for mode in ("emulated", ""))
    assert relative_error(emulated[0], exact[0]) < 3e-2


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("level", ["init", "cast_model"])
def test_dot_with_a_weight(hybrid, transpose_b, level, bfloat16_mode):
    class Product(gluon.HybridBlock):
        def __init__(self, w):
            super().__init__()
            self.w = self.params.get("w", shape=w.shape, init=mx.init.Constant(nd.array(w)))

        def hybrid_forward(self, F, x, w):
            return F.dot(x, w, transpose_b=transpose_b)

    x, w = (rounded(np.random.randn(*shape), "bfloat16") for shape in ((4, 32, 256), (256, 96)))
    net = Product(w.T if transpose_b else w)
    net.initialize()
    net.hybridize(hybrid)
    mxamp.init("bfloat16") if level == "init" else mxamp.cast_model(net, "bfloat16")
    net.w.grad_req = "add"
    with operators_run() as ran:
        for _ in range(2):
            with autograd.record():
                net(nd.array(x)).backward()
    assert ("dot" in ran) == (bfloat16_mode == "emulated")
    assert np.mean(values_of(net(nd.array(x))) == rounded(x @ w, "bfloat16")) > 0.98
    gradient = 2 * x.sum(axis=(0, 1))[:, None] * np.ones(96)
    assert (
        relative_error([values_of(net.w.grad())], [gradient.T if transpose_b else gradient]) < 5e-3
    )


def small_net():
    net = chain(nn.Conv2D(16, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))
    net.add(nn.Conv2D(16, 3, 2, 1), nn.GlobalMaxPool2D(), nn.Dense(4))
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net, nd.random.normal(shape=(16, 3, 6, 6))


def mode_of(ran):
    return "amx" if "_mxamp_convolution" in ran else "real" if "amp_cast" in ran else "emulated"


def in_bfloat16(net, x):
    with mxamp.autocast("bfloat16"):
        return values_of(net(x))


def test_inference_sees_every_change_of_a_weight(kernel_set, bfloat16_mode):
    net, x = small_net()
    weight = net[3].weight
    trainer = mxamp.init_trainer(gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1}))

    def halve_one_filter():
        weight.data()[:8] *= 0.5

    changes = [
        lambda: net(x).wait_to_read(),  # float32 inference leaves the weights in another layout
        lambda: weight.set_data(weight.data() * 2),
        halve_one_filter,
        lambda: (net(x), halve_one_filter(), net(x), nd.waitall()),
        lambda: mxamp.run_step(trainer, lambda: net(x), 16),
        lambda: weight.initialize(mx.init.Normal(0.1), force_reinit=True),
    ]
    for change in changes:
        for _ in range(3):
            in_bfloat16(net, x)
        change()
        with mxamp.autocast("bfloat16"), autograd.record(train_mode=False):
            expected = values_of(net(x))  # recording casts the weights anew
        with mxamp.autocast("bfloat16"):
            np.testing.assert_allclose(values_of(net(x)), expected, rtol=1e-2, atol=1e-2)


@needs_avx512
@pytest.mark.parametrize("kernel_set", ["native"], indirect=True)
def test_inference_casts_unchanged_weights_once(kernel_set, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "real")
    net, x = small_net()
    counts = []
    for _ in range(3):
        with operators_run() as ran:
            in_bfloat16(net, x)
        counts.append(ran["_mxamp_narrow_bfloat16"])
    assert counts[0] > 0 == counts[-1]


@pytest.mark.parametrize("for_training", [False, True])
def test_a_module_agrees_with_gluon_at_every_shape(for_training, bfloat16_mode):
    """At a width of 1, oneDNN's bfloat16 gradient for the strided layer would be wrong."""
    net, x = small_net()
    net(x)
    symbol = net(mx.sym.var("data"))
    values = {name: param.data() for name, param in net.collect_params().items()}
    mxamp.init("bfloat16")
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", x.shape)], for_training=for_training)
    module.set_params(
        *(
            {k: values[k] for k in names}
            for names in (symbol.list_arguments()[1:], symbol.list_auxiliary_states())
        )
    )
    for shape in [x.shape, (96, 3, 6, 1), (16, 3, 9, 9), (96, 3, 6, 1)]:
        x = nd.random.normal(shape=shape)
        with operators_run() as ran:
            module.forward(mx.io.DataBatch([x]))
        assert mode_of(ran) == bfloat16_mode
        with autograd.record() if for_training else autograd.pause():
            y = net(x)
        assert relative_error([values_of(module.get_outputs()[0])], [values_of(y)]) < 1e-2
        if for_training:
            y.backward()
            module.backward([nd.ones(y.shape)])
            gradient = module._exec_group.execs[0].grad_dict[net[3].weight.name]
            assert relative_error([values_of(gradient)], [values_of(net[3].weight.grad())]) < 1e-2
            assert (
                not values_of(gradient)[..., ::2].any() or shape[-1] > 1
            )  # they meet only padding


@pytest.mark.parametrize("target", [None, "cpu", "gpu"], ids=["original", "cpu", "gpu"])
def test_a_loaded_model_runs_in_bfloat16_only_when_asked(target, tmp_path, bfloat16_mode):
    net, x = small_net()
    exact, prefix = values_of(net(x)), str(tmp_path / "original")
    net.export(prefix)
    if target:
        last = net[-1].name + "_fwd"
        report = mxamp.migrate(prefix, output=tmp_path / "m", data=x, target=target, exclude=[last])
        assert report["passed"]
        prefix = str(tmp_path / "m")
    model = mxamp.load_model(f"{prefix}-symbol.json", f"{prefix}-0000.params")
    verified = values_of(model(x))
    with operators_run() as ran:
        asked = in_bfloat16(model, x)
    assert relative_error([verified], [exact]) < 1e-3 < relative_error([asked], [exact]) < 2e-2
    assert mode_of(ran) == bfloat16_mode
    assert np.array_equal(asked, rounded(asked, "bfloat16")) == (target is None)  # it was excluded
    if target:
        mxamp.init("bfloat16")
        np.testing.assert_array_equal(values_of(model(x)), verified)


def test_a_block_converted_to_bfloat16_runs_on_the_backend_in_use(bfloat16_mode):
    net, x = small_net()
    expected = in_bfloat16(net, x)
    model = mxamp.convert_hybrid_block(net, "bfloat16")
    with operators_run() as ran:
        assert relative_error([values_of(model(x))], [expected]) < 1e-2
    assert mode_of(ran) == bfloat16_mode


AVX512 = {"avx512f", "avx512bw", "avx512dq", "avx512vl"}


@pytest.mark.parametrize(
    ("flags", "env", "is_real", "reason"),
    [
        ({"avx2"}, {}, False, "no AVX-512"),
        (AVX512, {}, False, "no bfloat16 instructions"),
        (AVX512, {"MXAMP_BFLOAT16": "real"}, True, "forced"),
        (AVX512 | {"avx512_bf16"}, {}, True, "has AVX-512 BF16"),
        (AVX512 | {"amx_bf16"}, {}, True, "has AMX"),
        (
            AVX512 | {"amx_bf16", "avx512_bf16"},
            {"DNNL_MAX_CPU_ISA": "AVX512_CORE_BF16"},
            True,
            "512 BF16",
        ),
        (AVX512 | {"amx_bf16"}, {"MXAMP_BFLOAT16": "emulated"}, False, "forced"),
        (AVX512 | {"amx_bf16"}, {"DNNL_MAX_CPU_ISA": "AVX512_CORE"}, False, "DNNL_MAX_CPU_ISA"),
        (AVX512 | {"amx_bf16"}, {"MXNET_MKLDNN_ENABLED": "0"}, False, "turns oneDNN off"),
        ({"avx2"}, {"MXAMP_BFLOAT16": "real"}, None, "real, but this CPU has no AVX-512"),
        (AVX512, {"MXAMP_BFLOAT16": "yes"}, None, "'real' or 'emulated', got 'yes'"),
    ],
)
def test_the_choice_of_backend(flags, env, is_real, reason, monkeypatch):
    monkeypatch.setattr(runtime.cpu, "flags", lambda: flags)
    for name in ("MXAMP_BFLOAT16", "DNNL_MAX_CPU_ISA", "MXNET_MKLDNN_ENABLED"):
        monkeypatch.setenv(name, env.get(name, ""))
    runtime.onednn_bfloat16.cache_clear()
    try:
        if is_real is None:
            with pytest.raises(mxamp.AmpError, match=reason):
                bfloat16_choice()
        else:
            assert bfloat16_choice()[0] == is_real and reason in bfloat16_choice()[1]
    finally:
        runtime.onednn_bfloat16.cache_clear()


TAILS = {
    "relu": lambda F, x: F.relu(x),
    "relu after a sum": lambda F, x: F.relu(x + x),
    "clip": lambda F, x: F.clip(x, 0, 6),
    "relu after a logarithm": lambda F, x: F.relu(x),
}


@pytest.mark.parametrize("way", ["training", "inference", "loaded", "loaded, bad weight"])
@pytest.mark.parametrize("tail", TAILS)
def test_a_nan_shows_wherever_it_does_in_float32(tail, way, tmp_path, kernel_set, bfloat16_mode):
    head = nn.HybridLambda(lambda F, x: F.log(x) if "logarithm" in tail else x * 2)
    net = chain(head, nn.Conv2D(16, 1), nn.HybridLambda(TAILS[tail]), nn.Conv2D(16, 1))
    net.initialize()
    net.hybridize()
    good = nd.random.uniform(1, 2, (4, 16, 3, 3))
    net(good)
    if "loaded" in way:
        net.export(f"{tmp_path}/m")
        net = mxamp.load_model(f"{tmp_path}/m-symbol.json", f"{tmp_path}/m-0000.params")
    bad = good.copy()
    for dtype in ("bfloat16", "fastest", None):
        with mxamp.autocast(dtype or "float16", enabled=bool(dtype)):
            assert "weight" in way or np.isfinite(values_of(net(good))).all()
            if "weight" in way:
                net(good)
                next(iter(net.collect_params().values())).data()[0] = np.nan
            else:
                bad[1, 2, 1, 1] = -1 if "logarithm" in tail else np.nan
            with autograd.record() if way == "training" else autograd.pause():
                assert np.isnan(values_of(net(bad))[1, :, 1, 1]).all()


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_stored_weight_can_be_read_and_written_after_inference(hybrid, bfloat16_mode):
    net = chain(nn.Conv2D(32, 3, use_bias=False), nn.Dense(64, use_bias=False))
    net.initialize(mx.init.Xavier())
    net.hybridize(hybrid)
    x = nd.random.normal(shape=(16, 32, 4, 4))
    net(x)
    mxamp.cast_model(net, "bfloat16")
    writes = [
        lambda param, values: param.set_data(nd.array(values)),
        lambda param, values: nd.array(values).copyto(param.data()),
        lambda param, values: param.data().__setitem__(
            slice(None), array(values, "bfloat16").asnumpy()
        ),
    ]
    for write in writes:
        before = values_of(net(x))
        for param in net.collect_params().values():
            write(param, param.data().astype("float32").asnumpy() * 2)
        np.testing.assert_array_equal(values_of(net(x)), 4 * before)


def test_inference_is_never_given_a_stored_weight_itself():
    """oneDNN would leave it in a layout that MXNet cannot convert to or from float32."""
    net, x = small_net()
    net(x)
    graph = Graph.from_symbol(net(mx.sym.var("data")))
    params = net.collect_params()
    shapes = {"data": x.shape, **{name: param.shape for name, param in params.items()}}
    dtypes = {name: "bfloat16" for name in params if name.endswith("weight")}
    known = {"training": False, "shapes": shapes, "parameters": params.keys()}
    options = Options(Policy("bfloat16"), cpu_backends(real_bfloat16=True), dtypes, **known)
    layers = [
        n for n in cast_graph(graph, options).nodes if n.op in ("Convolution", "FullyConnected")
    ]
    assert len(layers) == 3 and not any(layer.inputs[1].node.is_variable for layer in layers)


@pytest.mark.parametrize("way", ["hybridized", "imperative", "loaded", "converted"])
def test_several_threads_serve_one_model(way, tmp_path, bfloat16_mode):
    net, x = small_net()
    net(x)
    net.export(f"{tmp_path}/m")
    net.hybridize(way != "imperative")
    net(x)  # in stock MXNet too, only one thread may trace a block
    if way == "loaded":
        net = mxamp.load_model(f"{tmp_path}/m-symbol.json", f"{tmp_path}/m-0000.params")
    elif way == "converted":
        net = mxamp.convert_hybrid_block(net, "bfloat16")
    # Their sizes call for different plans, so the threads keep displacing each other's weights.
    batches = [nd.random.normal(shape=(rows, 3, 6, 6)) for rows in (1, 2, 4, 8, 16, 32)]

    def serve(batch):
        return [in_bfloat16(net, batch) for _ in range(8)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(batches)) as pool:
            served = list(pool.map(serve, batches))
    finally:
        sys.setswitchinterval(interval)
    for batch, results in zip(batches, served):
        for result in results:
            np.testing.assert_allclose(result, in_bfloat16(net, batch), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("layer", ["whole", "batch norm", "recurrent"])
def test_cast_takes_bfloat16_by_name_under_init(layer, bfloat16_mode):
    net, x = small_net()
    if layer == "recurrent":
        net, x = gluon.rnn.GRU(8), nd.random.normal(shape=(3, 2, 4))
        net.initialize()
    expected = values_of(net(x))
    mxamp.init("bfloat16")
    (net[1] if layer == "batch norm" else net).cast("bfloat16")
    weight = next(iter(net.collect_params().values()))
    assert (weight.data().dtype == BFLOAT16) == (layer != "batch norm")
    assert relative_error([values_of(net(x))], [expected]) < 3e-2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_what_trains_in_float32_does_not_kill_the_process(dtype, kernel_set, bfloat16_mode):
    """Each of these gives an operator a gradient in a oneDNN layout that it cannot take."""
    both = gluon.contrib.nn.HybridConcurrent(axis=1)
    both.add(nn.Conv2D(4, 3, padding=1), nn.Conv2D(4, 3, padding=1))
    deeper = nn.HybridLambda(lambda F, x: F.expand_dims(x, 2))
    for layers, shape in [
        ([both, nn.Conv2DTranspose(16, 2, 2)], (2, 3, 8, 8)),
        ([nn.Conv2D(16, 1), deeper, nn.GlobalAvgPool3D()], (17, 32, 5, 7)),
    ]:
        # With AVX2 alone, stock MXNet dies of the first too, unless a plain layout comes between.
        reference, net = (
            chain(
                layers[0], nn.HybridLambda(lambda F, x: F.slice_axis(x, 0, 0, None)), *layers[1:]
            ),
            chain(*layers),
        )
        net.initialize(mx.init.Xavier())
        net.hybridize()
        x, gradients = nd.random.normal(shape=shape), []
        for model in (net, reference):
            with mxamp.autocast(dtype, model is net), autograd.record():
                loss = model(x).square()
            loss.backward()
            gradients.append([values_of(p.grad()) for p in net.collect_params().values()])
        assert relative_error(*gradients) < 2e-2


@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_a_bfloat16_array_can_be_given_a_gradient(grad_req):
    mxamp.init("bfloat16")
    x = array([1, 3], "bfloat16")
    x.attach_grad(grad_req)
    for _ in range(2):
        with autograd.record():
            y = x * x
        y.backward()
    assert values_of(x.grad).tolist() == {"write": [2, 6], "add": [4, 12]}[grad_req]
