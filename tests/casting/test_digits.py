"""Under "fastest", digits that matter are not rounded away, and ordinary layers still go low."""

import mxamp
from mxamp.casting import levels, probe
from mxamp.compiler.backends import Backends
from mxamp.compiler.backends.gpu import Gpu
from mxamp.compiler.options import Options
from mxamp.compiler.pipeline import plan_graph
from mxamp.compiler.policy import Policy
from mxamp.graph.ir import Graph
from mxamp.tools.run import switched_on

import mxnet as mx
import numpy as np
import pytest
from model_cases import Function, chain
from mxnet import autograd, gluon, nd, sym
from mxnet.gluon import nn
from support import operators_run, relative_error, values_of

pytestmark = pytest.mark.usefixtures("own_bfloat16")
ROWS, WIDTH = 256, 256
FORMS = ["single", "hybridized", "static_alloc", "Module"]


def normal(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype("float32")


def dense(units=WIDTH, **options):
    return nn.Dense(units, flatten=False, **options)


def runner(net, form, x, recording=True):
    """A function from numpy data to the output, which runs `net` in this form from now on."""
    if form == "Module":
        values = {name: param.data() for name, param in net.collect_params().items()}
        module = mx.mod.Module(net(sym.var("data")), label_names=None)
        module.bind([("data", x.shape)], for_training=recording)
        module.init_params(arg_params=values, aux_params=values, allow_extra=True)

        def run(x):
            module.forward(mx.io.DataBatch([nd.array(x)]), recording)
            return module.get_outputs()[0].asnumpy()

        return run
    net.hybridize(form != "single", static_alloc=form == "static_alloc")

    def run(x):
        with autograd.record() if recording else autograd.pause():
            return net(nd.array(x)).asnumpy()

    return run


def initialised(net, x):
    if not any(param._data for param in net.collect_params().values()):
        net.initialize(mx.init.Xavier())
        net(nd.array(x))
    return net


def error_in_variation(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(0))


def compared(net, x, form, recording=True):
    """The error against the part of the output that varies, and the operators of a later call."""
    expected = runner(initialised(net, x), "single", x, recording)(x)
    with mxamp.autocast("fastest"):
        run = runner(net, form, x, recording)
        first, _ = run(x), run(x)
        with operators_run() as ran:
            np.testing.assert_array_equal(run(x), first)
    return error_in_variation(first, expected), ran


def rows_of(net, x, recording=True):
    with mxamp.autocast("fastest"), autograd.record() if recording else autograd.pause():
        return mxamp.explain(net, nd.array(x))


def product_dtypes(net, x):
    return [row["dtype"] for row in rows_of(net, x)["layers"] if row["share"]]


def angles(F, layers, x):
    rates = F.exp(F.arange(WIDTH) * -0.03).reshape((1, -1))
    return F.sin(F.dot(F.slice_axis(x, 1, 0, 32).reshape((-1, 1)) * 500, rates))


def angles_by_a_layer(F, layers, x):
    return F.sin(layers[0](x.reshape((-1, 4)) * 500))


def gram(F, layers, x):
    return F.dot(x, x, transpose_b=True)


OTHER_PRODUCTS = {
    "angles": lambda: Function(angles),
    "angles by a layer": lambda: Function(angles_by_a_layer, dense()),
    "dot": lambda: Function(gram),
    "batch_dot": lambda: Function(
        lambda F, _, x: F.squeeze(F.batch_dot(*[x.expand_dims(0)] * 2), 0)
    ),
    "gemm2": lambda: Function(lambda F, _, x: F.linalg.gemm2(x, x, transpose_b=True)),
    "a dense layer of two activations": lambda: Function(
        lambda F, _, x: F.FullyConnected(x, x * 2, num_hidden=ROWS, no_bias=True)
    ),
    "a softmax that no product takes": lambda: Function(
        lambda F, _, x: F.softmax(gram(F, _, x) / 200)
    ),
}


@pytest.mark.parametrize("form", ["single", "hybridized", "Module"])
@pytest.mark.parametrize("name", OTHER_PRODUCTS)
def test_a_product_that_is_no_layer_keeps_its_digits(name, form):
    assert compared(OTHER_PRODUCTS[name](), normal(ROWS, WIDTH), form)[0] < 1e-4


class Weighted(gluon.HybridBlock):
    def __init__(self, function, **options):
        super().__init__()
        self.function = function
        self.weight = self.params.get("weight", shape=(WIDTH, WIDTH), **options)

    def hybrid_forward(self, F, x, weight):
        return self.function(F, x, weight)


def normalised(F, x, w):
    w = F.broadcast_div(w, F.norm(w, axis=1, keepdims=True))
    return F.FullyConnected(x, w, num_hidden=WIDTH, no_bias=True)


LAYERS = {
    "frozen": lambda: Weighted(lambda F, x, w: F.dot(x, w), grad_req="null"),
    "transposed": lambda: Weighted(lambda F, x, w: F.dot(x, F.transpose(w))),
    "reshaped": lambda: Weighted(lambda F, x, w: F.dot(x, w.reshape((WIDTH, -1)))),
    "on the left": lambda: Weighted(lambda F, x, w: F.dot(w, x)),
    "normalised": lambda: Weighted(normalised),
    "a product itself": lambda: Weighted(lambda F, x, w: F.dot(x, F.dot(w, w))),
}


@pytest.mark.parametrize("form", ["single", "hybridized", "Module"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_product_with_a_weight_goes_low(name, form):
    assert 1e-3 < compared(LAYERS[name](), normal(ROWS, WIDTH), form)[0] < 1e-2


def test_an_array_with_a_gradient_is_a_weight_outside_any_block():
    x, weight = nd.array(normal(ROWS, WIDTH)), nd.array(normal(WIDTH, WIDTH, seed=1))
    weight.attach_grad()
    expected = values_of(nd.dot(x, weight))
    with mxamp.autocast("fastest"), autograd.record():
        assert 1e-3 < relative_error([values_of(nd.dot(x, weight))], [expected]) < 1e-2
        assert relative_error([values_of(nd.dot(x, weight.copy().detach()))], [expected]) < 1e-6


def attention(F, layers, x):
    q, k, v = F.split(layers[0](x), 3, axis=-1)
    scores = F.batch_dot(q, k, transpose_b=True) / 16
    return F.batch_dot(F.Dropout(F.softmax(scores), 0.1), v)


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_attention_goes_low_even_while_its_weights_are_nearly_equal(spread):
    x = spread * normal(4, ROWS, WIDTH)
    net = initialised(Function(attention, dense(3 * WIDTH)), x)
    net.hybridize()
    assert product_dtypes(net, x) == ["bfloat16"] * 3


def test_on_a_gpu_too_only_layers_go_low():
    x = sym.FullyConnected(sym.var("x"), num_hidden=16, name="layer")
    options = Options(Policy("fastest"), Backends(Gpu(), None), parameters=x.list_arguments()[1:])
    decisions = plan_graph(Graph.from_symbol(sym.dot(x, x)), options).decisions
    assert [each.lowering.precision for each in decisions] == ["float16", "float32"]


def one_column(x):
    return x + np.float32(1013) * (np.arange(x.shape[-1]) == 7)


LEVELS = {
    "all": lambda x: x + 10_000,
    "one column": one_column,
    "each row its own": lambda x: x + 1000 * (1 + np.arange(len(x), dtype="float32"))[:, None],
}


def differences(x):
    """A layer that takes the level away, and an ordinary one."""
    net = initialised(chain(dense(use_bias=False), nn.BatchNorm(), dense()), x)
    net[0].weight.set_data(nd.array(np.eye(WIDTH) - np.roll(np.eye(WIDTH), 1, 0)))
    return net


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("level", LEVELS)
def test_a_layer_on_data_with_a_high_level_stays_float32_and_the_next_does_not(level, form):
    x = LEVELS[level](normal(ROWS, WIDTH))
    error, ran = compared(differences(x), x, form)
    assert 1e-3 < error < 1e-2 and ran["_mxamp_dense"]  # the second layer rounds


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_result_with_a_high_level_is_not_rounded(form, recording):
    net = chain(dense(bias_initializer=mx.init.Constant(10_000)))
    error, ran = compared(net, normal(ROWS, WIDTH), form, recording)
    assert error < 1e-2 and ran["_mxamp_dense"] == 1


IMAGES_AND_SERIES = {
    "maps": (lambda: [nn.Conv2D(32, 3), nn.BatchNorm(), nn.Conv2D(32, 3)], (8, 2, 34, 34)),
    "series": (
        lambda: [
            gluon.rnn.GRU(128, i2h_weight_initializer=mx.init.Constant(np.tile([1, -1], (384, 1))))
        ],
        (16, 32, 2),
    ),
}


@pytest.mark.parametrize("form", ["single", "hybridized"])
@pytest.mark.parametrize("name", IMAGES_AND_SERIES)
def test_convolutional_and_recurrent_layers_too(name, form):
    make, shape = IMAGES_AND_SERIES[name]
    assert compared(chain(*make()), 1013 + normal(*shape), form)[0] < 2e-2


@pytest.mark.parametrize("hybrid", [False, True])
def test_explain_names_the_layer_and_leaves_no_trace(hybrid):
    x = normal(ROWS, WIDTH)
    net = differences(x)
    net.hybridize(hybrid)
    explanation = rows_of(net, x + 1013)
    first = explanation["layers"][0]
    assert first["dtype"] == "float32" and "varies so little" in first["reason"]
    assert any("kept in float32" in x and first["name"] in x for x in explanation["advice"])
    assert product_dtypes(net, x) == ["bfloat16"] * 2


@pytest.mark.parametrize("form", FORMS)
def test_a_level_that_comes_later_is_found_at_the_next_look(form):
    x = normal(ROWS, WIDTH)
    net = differences(x)
    expected = runner(net, "single", x)(x + 10_000)
    with mxamp.autocast("fastest"):
        run = runner(net, form, x)
        for _ in range(5):
            run(x)
        errors = [error_in_variation(run(x + 10_000), expected) for _ in range(5, 18)]
    assert [error < 1e-2 for error in errors] == [call >= 16 for call in range(5, 18)]


@pytest.mark.parametrize("form", FORMS)
def test_warming_up_on_constants_uses_up_no_look(form):
    x = normal(ROWS, WIDTH) + 10_000
    net = differences(x)
    expected = runner(net, "single", x)(x)
    with mxamp.autocast("fastest"):
        run = runner(net, form, x)
        for _ in range(6):
            run(np.ones_like(x))
        assert error_in_variation(run(x), expected) < 1e-2


def test_looks_grow_ever_rarer():
    watch, data = levels.Watch(), [nd.arange(2)]
    assert [call for call in range(1100) if watch.is_due([], data)] == [0, 1, 4, 16, 64, 256, 1024]


@pytest.mark.parametrize(
    "values",
    [
        np.maximum(normal(64, 512), 0) * (np.arange(512) % 4 == 0),
        np.tanh(normal(64, 512) + 6 * (np.arange(512) < 50)),
        np.random.RandomState(0).randint(0, 256, (4, 3, 32, 32)),
        np.hstack([normal(64, 8), np.full((64, 1), 1013.7)]),
        np.full((4, 4), np.nan),
        np.zeros((0, 4)),
    ],
    ids=["dead units", "saturated units", "pixels", "a constant column", "NaN", "empty"],
)
def test_ordinary_values_keep_their_signal(values):
    with mx.util.np_shape(True):
        assert not levels.loses_signal(nd.array(values), "bfloat16")


class Counted(mx.operator.CustomOp):
    calls = 0

    def forward(self, is_train, req, in_data, out_data, aux):
        Counted.calls += 1
        self.assign(out_data[0], req[0], in_data[0])


@mx.operator.register("counted_identity")
class CountedProperties(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Counted()


def with_side_effects(F, layers, x):
    x = F.Custom(x, op_type="counted_identity") + 0.1 * F.random.normal_like(x)
    return layers[3](layers[2](layers[1](layers[0](x))))


def test_measuring_draws_nothing_writes_nothing_and_calls_no_code_of_the_users(monkeypatch):
    x, results, measured = normal(ROWS, WIDTH) + 100, [], []
    plain = probe._lossy_entries
    monkeypatch.setattr(probe, "_lossy_entries", lambda *a: measured.append(1) or plain(*a))
    for enabled in (False, True):
        mx.random.seed(0)
        layers = dense(), gluon.contrib.nn.SyncBatchNorm(), nn.Dropout(0.3), dense()
        net = initialised(Function(with_side_effects, *layers), x)
        nd.waitall()
        Counted.calls = 0
        with mxamp.autocast("fastest", enabled):
            y = runner(net, "hybridized", x)(x)
        results.append(
            [y, values_of(layers[1].running_mean.data()), values_of(nd.random.uniform(shape=99))]
        )
        assert Counted.calls == 1
    (y, mean, draws), expected = results[1], results[0]
    assert measured and error_in_variation(y, expected[0]) < 1e-2
    np.testing.assert_allclose(mean, expected[1], rtol=1e-5)
    np.testing.assert_array_equal(draws, expected[2])


def test_an_operator_that_fails_is_reported_by_the_real_call_alone():
    def picking(F, layers, x):
        return layers[1](F.take(layers[0](x), F.arange(ROWS) + 1, mode="raise"))

    net = Function(picking, dense(in_units=WIDTH), dense(in_units=WIDTH))
    net.initialize()
    with (
        mxamp.autocast("fastest"),
        pytest.raises((mx.MXNetError, IndexError), match="out of bound"),
    ):
        runner(net, "hybridized", None)(normal(ROWS, WIDTH))
    nd.waitall()


def batch_at(step):
    """The level is there in steps 3 to 5, of which 4 is measured, and from 9 on."""
    return normal(ROWS, WIDTH, seed=step) + np.float32(1013) * (3 <= step <= 5 or step >= 9)


def gluon_training(form):
    net = differences(batch_at(0))
    net.hybridize(form == "hybridized")
    trainer = gluon.Trainer(net.collect_params(), "adam")

    def step(x):
        with autograd.record():
            loss = net(nd.array(x)).square()
        loss.backward()
        trainer.step(len(x))
        return values_of(net[2].weight.data())

    def load(prefix):
        net.load_parameters(f"{prefix}.params")
        trainer.load_states(f"{prefix}.states")

    return (
        step,
        lambda x: (net.save_parameters(f"{x}.params"), trainer.save_states(f"{x}.states")),
        load,
    )


def module_training(_):
    hidden = sym.FullyConnected(sym.var("data"), num_hidden=WIDTH, name="first")
    module = mx.mod.Module(sym.MakeLoss(sym.sin(hidden * 0.01)), label_names=None)
    module.bind([("data", (ROWS, WIDTH))])
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params={"learning_rate": 1e-3, "momentum": 0.9})

    def step(x):
        module.forward_backward(mx.io.DataBatch([nd.array(x)]))
        module.update()
        return values_of(module.get_params()[0]["first_weight"])

    def load(prefix):
        module.load_params(f"{prefix}-0000.params")
        module.load_optimizer_states(f"{prefix}-0000.states")

    return step, lambda prefix: module.save_checkpoint(prefix, 0, True), load


@pytest.mark.parametrize("stop", [3, 7], ids=["before the verdict", "after the level has gone"])
@pytest.mark.parametrize("form", ["single", "hybridized", "Module"])
def test_a_resumed_run_rounds_the_same_layers_at_the_same_steps(form, stop, tmp_path):
    mxamp.init("fastest", auto=True)
    training, prefix = module_training if form == "Module" else gluon_training, f"{tmp_path}/run"
    step, save, _ = training(form)
    for number in range(stop):
        step(batch_at(number))
    save(prefix)
    expected = [step(batch_at(number)) for number in range(stop, 11)]
    step, _, load = training(form)
    load(prefix)
    np.testing.assert_array_equal([step(batch_at(number)) for number in range(stop, 11)], expected)


@pytest.mark.parametrize("level", [0, 10_000])
def test_a_loaded_model_is_measured_too(level, tmp_path):
    x = normal(ROWS, WIDTH) + level
    net = differences(x)
    expected = runner(net, "hybridized", x, recording=False)(x)
    net.export(f"{tmp_path}/model")
    model = mxamp.load_model(f"{tmp_path}/model-symbol.json", f"{tmp_path}/model-0000.params")
    with mxamp.autocast("fastest"):
        first, _ = model(x).asnumpy(), model(x)
        with operators_run() as ran:
            model(x)
    assert error_in_variation(first, expected) < 1e-2 and ran["_mxamp_dense"] == 2 - bool(level)


def test_the_summary_of_a_run_names_the_layer(capsys):
    x = normal(ROWS, WIDTH) + 1013
    net = differences(x)
    with switched_on("fastest", (), None):
        runner(net, "hybridized", x)(x)
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "kept in float32" in line)
    assert net[0].name in line and net[2].name not in line
