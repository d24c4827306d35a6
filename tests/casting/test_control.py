import copy
import threading

import mxamp

import mxnet as mx
import numpy as np
import pytest
from model_cases import Function, chain, dense
from mxnet import autograd, gluon, nd
from support import (
    BFLOAT16,
    LOW,
    backward,
    batch,
    convnet,
    needs_plain_mxnet,
    rounded,
    run_python,
    value,
    values_of,
)

pytestmark = pytest.mark.usefixtures("kernel_set")
X = 1 + 2**-9 + 2**-13
SEEN = {X: "float32", 1 + 2**-9: "float16", 1: "bfloat16"}
hybrid_or_not = pytest.mark.parametrize("hybrid", [False, True])


def unit_layer(weight=1.0, hybrid=False, **options):
    net = gluon.nn.Dense(1, use_bias=False, in_units=1)
    net.initialize(mx.init.Constant(weight))
    net.hybridize(hybrid, **options)
    return net


def precision_of(function=lambda x: nd.dot(x, nd.ones((1, 1)))):
    return SEEN[function(nd.array([[X]])).asnumpy().item()]


@hybrid_or_not
@pytest.mark.parametrize("level", ["init", "cast_model"])
def test_overflow_and_underflow_are_real(hybrid, level):
    net = unit_layer(100, hybrid)
    mxamp.init() if level == "init" else mxamp.cast_model(net)
    assert net(nd.array([[1000]])).asnumpy().item() == np.inf
    trainer = mxamp.init_trainer(gluon.Trainer(net.collect_params(), "sgd"))
    for scaled, expected in ((False, 0), (True, 1e-9 * 65536)):
        trainer.loss_scaler.enabled = scaled
        with autograd.record(), mxamp.scale_loss(net(nd.ones((1, 1))) * 1e-9, trainer) as loss:
            loss.backward()
        assert values_of(net.weight.grad()) == pytest.approx(expected, rel=1e-3)
        trainer.step(1)


@hybrid_or_not
@pytest.mark.parametrize("dtype", LOW)
def test_a_product_is_tensor_core_arithmetic(hybrid, dtype):
    x, w, head = (np.random.randn(*shape) for shape in ((5, 300), (7, 300), (5, 7)))
    net = gluon.nn.Dense(7, use_bias=False)  # its shape is deferred
    net.initialize(mx.init.Constant(nd.array(w)))
    net.hybridize(hybrid)
    with mxamp.autocast(dtype), autograd.record():
        y = net(nd.array(x))
    y.backward(nd.array(head))
    x, w, head = (rounded(each, dtype) for each in (x, w, head))
    for actual, expected in ((y, x @ w.T), (net.weight.grad(), head.T @ x)):
        # Only the order of summation is free, which may tip a rare value to its neighbour.
        assert np.mean(values_of(actual) == rounded(expected, dtype)) > 0.94


def test_scopes_nest_override_init_and_unwind():
    mxamp.init("bfloat16")
    with pytest.raises(KeyError), mxamp.autocast():
        assert precision_of() == "float16"
        with mxamp.autocast(enabled=False):
            assert precision_of() == "float32"
            assert mxamp.autocast("bfloat16")(precision_of)() == "bfloat16"
        assert precision_of() == "float16"
        raise KeyError
    assert precision_of() == "bfloat16"


def test_a_scope_belongs_to_its_thread_and_init_to_the_process():
    seen = []

    def look():
        thread = threading.Thread(target=lambda: seen.append(precision_of()))
        thread.start()
        thread.join()

    with mxamp.autocast("bfloat16"):
        look()
        mxamp.init()
        look()
    assert seen == ["float32", "float16"]


@pytest.mark.parametrize("options", [{}, {"static_alloc": True, "static_shape": True}])
def test_a_block_is_traced_once_and_follows_the_precision_in_force(options, monkeypatch):
    traces, passes = [], []
    net = Function(lambda F, layers, x: traces.append(F) or layers(x), unit_layer())
    net.hybridize(**options)
    assert precision_of(net) == "float32"
    real = mxamp.casting.frontends.blocks.plan_graph
    monkeypatch.setattr(
        mxamp.casting.frontends.blocks, "plan_graph", lambda *a: passes.append(1) or real(*a)
    )
    for _ in range(3):
        for dtype in LOW:
            with mxamp.autocast(dtype):
                assert precision_of(net) == dtype
        assert precision_of(net) == "float32"
    assert (len(traces), len(passes)) == (1, 2)


@hybrid_or_not
@pytest.mark.parametrize("outer", ["none", "init", "cast_model"])
def test_a_scope_inside_hybrid_forward_holds_for_that_part(hybrid, outer):
    def parts(F, layers, x):
        with mxamp.autocast(enabled=False):
            off = layers(x)
        with mxamp.autocast("bfloat16"):
            brain = layers(x)
        return layers(x), off, brain

    net = Function(parts, unit_layer())
    net.hybridize(hybrid)
    {"none": list, "init": mxamp.init, "cast_model": lambda: mxamp.cast_model(net)}[outer]()
    for _ in range(2):
        seen = [SEEN[y.asnumpy().item()] for y in net(nd.array([[X]]))]
        assert seen == ["float32" if outer == "none" else "float16", "float32", "bfloat16"]


@hybrid_or_not
def test_a_cast_part_of_a_plain_model(hybrid):
    inner = copy.deepcopy(mxamp.cast_model(chain(unit_layer())))
    net = Function(lambda F, layers, x: (layers[0](x), layers[1](x)), inner, unit_layer())
    net.hybridize(hybrid)
    assert [SEEN[y.asnumpy().item()] for y in net(nd.array([[X]]))] == ["float16", "float32"]
    assert precision_of(inner) == precision_of(inner[0]) == "float16"


@pytest.mark.parametrize("dtype", LOW)
def test_cast_model_before_initialisation_and_loading_float32(dtype, tmp_path):
    net, plain, x = mxamp.cast_model(convnet(), dtype), convnet(seed=1), batch(0)[0]
    expected = plain(x).asnumpy()
    assert net(x).dtype == np.float32
    low = np.float16 if dtype == "float16" else BFLOAT16
    assert [p.data().dtype == low for p in net.collect_params().values()] == [
        *(True, True),
        *(False,) * 4,
        *(True, True),
    ]
    plain.save_parameters(str(tmp_path / "p"))
    net.load_parameters(str(tmp_path / "p"))
    np.testing.assert_allclose(net(x).asnumpy(), expected, atol=3e-2)


def test_cast_model_refuses_to_make_a_weight_infinite():
    net = chain(unit_layer(1), unit_layer(1e5))
    with pytest.raises(ValueError, match=f"{net[1].weight.name} holds values too large"):
        mxamp.cast_model(net)
    assert net[0].weight.data().dtype == np.float32 and precision_of(net[0]) == "float32"


@pytest.mark.parametrize("options", [None, {}, {"static_alloc": True}])
@pytest.mark.parametrize("level", ["init", "cast_model"])
@pytest.mark.parametrize("dtype", LOW)
def test_gradients_accumulate(options, level, dtype):
    net, x = unit_layer(2, options is not None, **(options or {})), nd.ones((1, 1))
    mxamp.init(dtype) if level == "init" else mxamp.cast_model(net, dtype)
    net(x)
    net.weight.grad_req = "add"
    x.attach_grad("add")
    for _ in range(3):
        with autograd.record():
            net(x).backward()
    assert (values_of(net.weight.grad()), x.grad.asnumpy().item()) == (3, 6)


def test_a_gradient_with_many_users_is_whole_under_static_alloc():
    def many(F, layers, x):
        return F.add_n(*(x * n for n in range(1, 6)), layers(x), *(x * n for n in range(6, 11)))

    net, x = (
        Function(lambda F, layers, x: many(F, layers, F.relu(x)), unit_layer()),
        nd.ones((1, 1)),
    )
    net.hybridize(static_alloc=True, static_shape=True)
    x.attach_grad()
    with mxamp.autocast(), autograd.record():
        net(x).backward()
    assert x.grad.asnumpy().item() == 56


def test_code_that_is_not_the_model_is_not_cast():
    seen = []

    class Init(mx.init.Initializer):
        def _init_weight(self, name, array):
            seen.append(precision_of())
            array[:] = 1

    class Optimizer(mx.optimizer.Optimizer):
        def update(self, index, weight, grad, state):
            seen.append(precision_of())

    mxamp.init()
    net = gluon.nn.Dense(1, use_bias=False)
    net.initialize(Init())
    data = gluon.data.SimpleDataset([0]).transform(lambda x: seen.append(precision_of()) or x)
    for _ in gluon.data.DataLoader(data, 1):
        assert precision_of(net) == "float16"
    metric = mx.metric.CustomMetric(lambda *_: seen.append(precision_of()) or 0)
    metric.update([nd.ones(1)], [nd.ones(1)])
    trainer = mxamp.init_trainer(gluon.Trainer([net.weight], Optimizer()))
    backward(trainer, (net.weight, 1))
    trainer.step(1)
    assert seen == ["float32"] * 4


def test_other_types_and_given_outputs_are_respected():
    mxamp.init()
    wide = nd.array([[X]], dtype="float64")
    assert nd.dot(wide, nd.ones_like(wide)).asnumpy().item() == X
    out, half = nd.zeros((1, 1)), nd.full(8192, 10, dtype="float16")
    assert nd.dot(nd.array([[X]]), nd.ones((1, 1)), out=out) is out
    assert SEEN[out.asnumpy().item()] == "float16"
    half += nd.ones(8192)
    assert half.dtype == np.float16 and half.mean().asnumpy().item() == 11


PLAIN = """
import sys, numpy
numpy.bool = bool
import mxnet as mx
prefix = sys.argv[1]
net = mx.gluon.SymbolBlock.imports(prefix + "-symbol.json", "data", prefix + "-0000.params")
mx.nd.save(sys.argv[1] + ".out", net(mx.nd.load(sys.argv[1] + ".in")[0]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("level", "kernel_set"),
    [("init", "native"), ("float16", "portable"), ("bfloat16", "native")],
    indirect=["kernel_set"],
)
@needs_plain_mxnet
def test_an_export_runs_in_plain_mxnet_and_is_cast_when_imported(level, tmp_path):
    net, x, prefix = convnet(), batch(0)[0], str(tmp_path / "model")
    mxamp.init() if level == "init" else mxamp.cast_model(net, level)
    net.hybridize()
    expected = net(x).asnumpy()
    net.export(prefix)
    nd.save(prefix + ".in", x)
    result = run_python("-c", PLAIN, prefix)
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(nd.load(prefix + ".out")[0].asnumpy(), expected, atol=2e-2)
    mxamp.init("bfloat16" if level == "bfloat16" else "float16")
    imported = gluon.SymbolBlock.imports(prefix + "-symbol.json", "data", prefix + "-0000.params")
    np.testing.assert_array_equal(imported(x).asnumpy(), expected)


LOSS_LAYERS = {
    "SoftmaxOutput": lambda F, x, y: F.SoftmaxOutput(x, F.argmax(y, axis=1)),
    "SoftmaxOutput-out_grad": lambda F, x, y: F.SoftmaxOutput(x, F.argmax(y, 1), out_grad=True),
    "SVMOutput": lambda F, x, y: F.SVMOutput(x, F.argmax(y, axis=1)),
    "LinearRegressionOutput": lambda F, x, y: F.LinearRegressionOutput(x, y),
    "LogisticRegressionOutput": lambda F, x, y: F.LogisticRegressionOutput(x, y),
    "MAERegressionOutput": lambda F, x, y: F.MAERegressionOutput(x, y),
    "MakeLoss": lambda F, x, y: F.MakeLoss(x * y, grad_scale=0.5),
    "make_loss": lambda F, x, y: F.make_loss(x * y),
}


@hybrid_or_not
@pytest.mark.parametrize("casting", [False, True])
@pytest.mark.parametrize("name", LOSS_LAYERS)
def test_a_layer_that_makes_its_own_gradient_gets_the_current_scale(name, casting, hybrid):
    def train(wrap):
        mx.random.seed(0)
        net = Function(
            lambda F, layers, x, y: LOSS_LAYERS[name](F, layers(x), y), dense(3, in_units=3)
        )
        net.initialize(mx.init.Xavier())
        net.hybridize(hybrid)
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
        mxamp.init_trainer(trainer, mxamp.LossScaler(4, scale_seq_len=1, enabled=wrap))
        x = nd.random.uniform(shape=(4, 3))
        for _ in range(3):
            with autograd.record():
                out = net(x, x)
                with mxamp.scale_loss(out, trainer) as scaled:
                    scaled.backward()
            assert trainer.step(4).applied
        return [*value(net.layers[0].weight).ravel(), *out.asnumpy().ravel()]

    expected = train(False)
    if casting:
        mxamp.init()
    np.testing.assert_allclose(train(True), expected, atol=2e-3)


def test_the_sparseness_penalty_is_scaled_and_the_gradient_through_it_only_once():
    def gradient(scale):
        data, x = mx.sym.var("data"), nd.array([[0.2, 0.6]])
        net = gluon.SymbolBlock(mx.sym.IdentityAttachKLSparseReg(data, penalty=1), data)
        net.initialize(mx.init.Constant(0.5))
        x.attach_grad()
        with mxamp.autocast(), autograd.record():
            y = net(x)
        mxamp.compat.LossScaler(scale).backward(y)
        return x.grad.asnumpy() / scale

    expected = gradient(1)
    np.testing.assert_allclose(gradient(64), expected, rtol=1e-6)


def test_a_loss_layer_inside_control_flow_is_named():
    net = Function(lambda F, _, x: F.contrib.foreach(lambda a, s: (F.MakeLoss(a), s), x, [])[0])
    net.hybridize()
    with mxamp.autocast(), pytest.raises(mxamp.AmpError, match=r"MakeLoss.*inside _foreach"):
        net(nd.ones((2, 2)))


def test_a_slice_of_a_cast_sequential_is_cast():
    assert precision_of(mxamp.cast_model(chain(unit_layer(), unit_layer()))[:1]) == "float16"


@pytest.mark.parametrize("numpy_mode", [False, True])
def test_zero_grad_after_a_bfloat16_cast(numpy_mode):
    if numpy_mode:
        mx.npx.set_np()
    net = mxamp.cast_model(unit_layer(), "bfloat16")
    with autograd.record():
        net((mx.np if numpy_mode else nd).ones((1, 1))).backward()
    assert values_of(net.weight.grad()) == 1
    net.collect_params().zero_grad()
    assert values_of(net.weight.grad()) == 0


def test_an_empty_numpy_array_stays_one():
    mx.npx.set_np()
    with mxamp.autocast():
        product = mx.np.dot(mx.np.ones((0, 2)), mx.np.ones((2, 3)))
    assert isinstance(product, mx.np.ndarray) and product.asnumpy().shape == (0, 3)
