import time
from pathlib import Path

import mxamp
from mxamp import LossScaler
from mxamp.kernels import kernels_for

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd, sym
from support import batch, needs_plain_mxnet, relative_error, run_python

pytestmark = pytest.mark.usefixtures("kernel_set")
SETTINGS = {"learning_rate": 0.1, "momentum": 0.9}


def network(head=lambda x: sym.SoftmaxOutput(x, name="softmax")):
    x = sym.Convolution(sym.var("data"), num_filter=4, kernel=(3, 3), no_bias=True, name="conv")
    x = sym.tanh(sym.BatchNorm(x, fix_gamma=False, name="bn"))
    return head(sym.FullyConnected(x, num_hidden=3, name="fc"))


def data():
    return mx.io.NDArrayIter(*batch(0, 32), batch_size=8)


def fit(module, epochs=3, **options):
    mx.random.seed(0)
    options = {"optimizer_params": SETTINGS, "initializer": mx.init.Xavier(), **options}
    # Without a wait, stock Module's running statistics vary from run to run under a Custom head.
    module.fit(data(), num_epoch=epochs, batch_end_callback=lambda _: nd.waitall(), **options)
    return weights(module)


def weights(module):
    nd.waitall()  # a CPU writes running statistics in the backward pass, unknown to the engine
    return np.concatenate([a.asnumpy().ravel() for d in module.get_params() for a in d.values()])


def ready(module, **options):
    mx.random.seed(0)
    module.bind(data().provide_data, data().provide_label, **options)
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params=SETTINGS)
    return module


def step(module, factor=1):
    x, y = batch(0)
    module.forward_backward(mx.io.DataBatch([x * factor], [y]))
    return module.update()


def assert_close_but_rounded(actual, expected, bound=1e-2):
    assert 1e-6 < np.abs(actual - expected).max() < bound


class OwnGradient(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], nd.softmax(in_data[0]))

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_data[0] - nd.one_hot(in_data[1], 3))


@mx.operator.register("loss_layers")
class OwnGradientProperties(mx.operator.CustomOpProp):
    def __init__(self):
        super().__init__(need_top_grad=False)

    def list_arguments(self):
        return ["data", "label"]

    def infer_shape(self, shapes):
        return [shapes[0], shapes[0][:1]], [shapes[0]], []

    def create_operator(self, *arguments):
        return OwnGradient()


def made_loss(x):
    loss = sym.MakeLoss(-sym.pick(sym.log_softmax(x), sym.var("softmax_label")))
    return sym.Group([sym.BlockGrad(x), loss])


HEADS = {
    "SoftmaxOutput": lambda x: sym.SoftmaxOutput(x, name="softmax"),
    "MakeLoss": made_loss,
    "Custom": lambda x: sym.Custom(x, op_type="loss_layers", name="softmax"),
}


@pytest.mark.parametrize("contexts", [[mx.cpu()], [mx.cpu(0), mx.cpu(1)]])
@pytest.mark.parametrize("head", HEADS)
def test_fit_agrees_with_float32_while_the_scale_changes(head, contexts):
    def module():
        return mx.mod.Module(network(HEADS[head]), context=contexts)

    expected = fit(module(), eval_metric="loss")
    scaler = LossScaler(2, scale_seq_len=2)
    actual = fit(mxamp.init_module(module(), scaler), eval_metric="loss")
    assert_close_but_rounded(actual, expected)
    assert (scaler.loss_scale, scaler.skipped_steps) == (128, 0)


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 1e-2), ("bfloat16", 1e-1)])
def test_fit_after_init_alone(dtype, bound):
    expected = fit(mx.mod.Module(network()))
    mxamp.init(dtype)
    module = mx.mod.Module(network())
    assert_close_but_rounded(fit(module), expected, bound)
    assert module.predict(mx.io.NDArrayIter(*batch(1, 6), batch_size=3)).shape == (6, 3)


@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_bad_steps_are_skipped_and_explained(grad_req):
    module = ready(mxamp.init_module(mx.mod.Module(network()), LossScaler(8)), grad_req=grad_req)
    assert step(module).applied
    before = weights(module)
    assert step(module, 1e6)[:3] == (False, 8, "loss")
    module.loss_scaler.loss_scale = 2**24
    module._params_dirty = True
    np.testing.assert_array_equal(weights(module), before)
    result = step(module)
    assert result.reason == "gradient" and "fc_weight" in result.non_finite
    module.loss_scaler.loss_scale = 8
    assert step(module).applied
    with pytest.raises(mxamp.AmpError, match="backward"):
        module.update()


def test_wrapping_keeps_the_statistics_of_a_backward_pass_that_still_runs(monkeypatch):
    backward = OwnGradient.backward
    monkeypatch.setattr(
        OwnGradient, "backward", lambda *x, **y: time.sleep(0.1) or backward(*x, **y)
    )
    plain, wrapped = (ready(mx.mod.Module(network(HEADS["Custom"]))) for _ in range(2))
    step(plain), step(wrapped)
    mxamp.init_module(wrapped)
    np.testing.assert_array_equal(weights(wrapped), weights(plain))


def test_a_module_can_be_wrapped_mid_run():
    plain, wrapped = ready(mx.mod.Module(network())), ready(mx.mod.Module(network()))
    for number in range(4):
        if number == 2:
            mxamp.init_module(wrapped, LossScaler(64))
        step(plain), step(wrapped)
    assert_close_but_rounded(weights(wrapped), weights(plain))


def test_given_output_gradients_and_input_gradients_are_true_ones():
    def run(wrap):
        module = wrap(mx.mod.Module(network(lambda x: x), label_names=None))
        mx.random.seed(0)
        module.bind(data().provide_data, inputs_need_grad=True)
        module.init_params(mx.init.Xavier())
        module.init_optimizer(optimizer_params=SETTINGS)
        module.forward(mx.io.DataBatch([batch(0)[0]]))
        module.backward([batch(1)[0][:, 0, 0, :3]])
        module.update()
        return np.concatenate([weights(module), module.get_input_grads()[0].asnumpy().ravel()])

    assert_close_but_rounded(run(lambda m: mxamp.init_module(m, LossScaler(64))), run(lambda m: m))


def test_float16_parameters_get_master_weights_that_are_saved(tmp_path):
    def module():
        x = sym.Cast(sym.var("data"), dtype="float16")
        y = sym.FullyConnected(x, sym.var("w_weight", dtype="float16"), num_hidden=1, no_bias=True)
        made = mxamp.init_module(mx.mod.Module(sym.MakeLoss(y), label_names=None), LossScaler(8))
        made.bind([("data", (1, 1))])
        made.init_params(mx.init.One())
        made.init_optimizer(optimizer_params={"learning_rate": 2e-4, "multi_precision": True})
        return made

    for saved in (False, True):
        current = module()
        if saved:
            current.load_optimizer_states(tmp_path / "states")
        current.forward_backward(mx.io.DataBatch([nd.ones((1, 1))]))
        current.update()
        current.save_optimizer_states(tmp_path / "states")
        assert weights(current) == (1 - 2**-11 if saved else 1)


PLAIN = """
import sys, numpy
numpy.bool = bool
import mxnet as mx
module = mx.mod.Module.load(sys.argv[1], 1, load_optimizer_states=True)
data = mx.io.NDArrayIter(mx.nd.ones((8, 2, 6, 6)), mx.nd.zeros(8), 8)
module.fit(data, num_epoch=1, optimizer_params={"momentum": 0.9})
assert "mxamp" not in sys.modules and "mxamp" not in module.symbol.tojson()
"""


@pytest.mark.slow
@needs_plain_mxnet
def test_a_checkpoint_resumes_here_and_in_plain_mxnet(tmp_path):
    def wrapped(module):
        return mxamp.init_module(module, LossScaler(4, scale_seq_len=3))

    expected, prefix = fit(wrapped(mx.mod.Module(network())), 2), str(tmp_path / "model")
    first = wrapped(mx.mod.Module(network()))
    fit(first, 1)
    first.save_checkpoint(prefix, 1, save_optimizer_states=True)
    second = wrapped(mx.mod.Module.load(prefix, 1, load_optimizer_states=True))
    np.testing.assert_array_equal(np.sort(fit(second, 1)), np.sort(expected))
    assert second.loss_scaler.steps == 8
    result = run_python("-c", PLAIN, prefix)
    assert result.returncode == 0, result.stderr


def test_a_states_file_of_format_1_loads():
    module = ready(mxamp.init_module(mx.mod.Module(network())))
    module.load_optimizer_states(Path(__file__).parent / "data" / "module-v1.states")
    assert (module.loss_scaler.loss_scale, module.loss_scaler.steps) == (256, 1)
    assert module._updater.states[0].abs().sum() > 0


@pytest.mark.parametrize("wrap_when", ["before bind", "mid-run"])
def test_bucketing(wrap_when):
    def symbol_for(length):
        cell = mx.rnn.LSTMCell(6, prefix="lstm_")
        embedded = sym.Embedding(sym.var("data"), input_dim=9, output_dim=4, name="embed")
        last = cell.unroll(length, embedded)[0][-1]
        scores = sym.FullyConnected(last, num_hidden=3, name="fc")
        return sym.SoftmaxOutput(scores, name="softmax"), ["data"], ["softmax_label"]

    def run(wrap):
        mx.random.seed(0)
        module, scaler = mx.mod.BucketingModule(symbol_for, 5), LossScaler(4, scale_seq_len=1)
        if wrap == "before bind":
            mxamp.init_module(module, scaler)
        module.bind([("data", (2, 5))], [("softmax_label", (2,))])
        module.init_params(mx.init.Xavier())
        module.init_optimizer(optimizer_params=SETTINGS)
        for number, length in enumerate([3, 5, 2, 3, 5, 4]):
            if wrap == "mid-run" and number == 2:
                mxamp.init_module(module, scaler)
            shapes = {"provide_data": [("data", (2, length))]}
            shapes["provide_label"] = [("softmax_label", (2,))]
            tokens = nd.arange(2 * length).reshape(2, -1) % 9
            module.forward_backward(
                mx.io.DataBatch([tokens], [nd.array([0, 2])], bucket_key=length, **shapes)
            )
            module.update()
        return weights(module)

    assert_close_but_rounded(run(wrap_when), run(None), 2e-3)


def test_devices_stay_equal_under_an_optimizer_that_draws_noise():
    module = mx.mod.Module(network(), context=[mx.cpu(0), mx.cpu(1)])
    ready(mxamp.init_module(module, LossScaler(64)))
    module.init_optimizer(optimizer="sgld", force_init=True)
    assert step(module).applied  # not `fit`, which levels the devices after each epoch
    for first, second in module._exec_group.param_arrays:
        np.testing.assert_array_equal(first.asnumpy(), second.asnumpy())


@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "ftml"])
def test_layers_on_different_devices(optimizer, auto, kernel_set, monkeypatch):
    def trained(wrap):
        with mx.AttrScope(ctx_group="first"):
            hidden = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, name="a")
        with mx.AttrScope(ctx_group="second"):
            scores = mx.sym.FullyConnected(hidden, num_hidden=2, name="b")
            symbol = mx.sym.SoftmaxOutput(scores, name="softmax")
        module = wrap(mx.mod.Module(symbol, group2ctxs={"first": mx.cpu(1), "second": mx.cpu(2)}))
        mx.random.seed(0)
        batches = mx.io.NDArrayIter(nd.arange(12).reshape(4, 3) / 12, nd.array([0, 1, 1, 1]), 2)
        module.fit(batches, num_epoch=2, optimizer=optimizer, initializer=mx.init.Xavier())
        return [each.asnumpy() for each in module.get_params()[0].values()]

    expected, kernels = trained(lambda module: module), type(kernels_for(mx.cpu()))
    devices, plain_update = [], kernels.update

    def update(self, rule, tensors):
        devices.append({tensor.weight.context for tensor in tensors})
        return plain_update(self, rule, tensors)

    monkeypatch.setattr(kernels, "update", update)
    mxamp.init(auto=auto)
    found = trained(lambda x: x if auto else mxamp.init_module(x, mxamp.LossScaler(64)))
    assert relative_error(found, expected) < 1e-3
    assert devices == ([] if optimizer == "ftml" else [{mx.cpu(1)}, {mx.cpu(2)}])


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.parametrize("optimizer", ["adam", "signum"])
@pytest.mark.parametrize("dtype", ["fastest", "float16"])
def test_under_the_switch_an_update_needs_no_new_backward_pass(dtype, optimizer, devices):
    """Stochastic depth leaves out a block's passes, and updates all the same."""

    def train():
        mx.random.seed(0)
        scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc")
        contexts = [mx.cpu(i) for i in range(devices)]
        module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"), context=contexts)
        module.bind([("data", (6, 2))], [("softmax_label", (6,))])
        module.init_params(mx.init.Xavier())
        module.init_optimizer(optimizer=optimizer, optimizer_params={"wd": 0.5})
        data = mx.nd.arange(12).reshape(6, 2) / 8
        for has_pass in (False, True, False, False, True, False):
            if has_pass:
                module.forward_backward(mx.io.DataBatch([data], [mx.nd.arange(6) % 2]))
            module.update()
        return module.get_params()[0]["fc_weight"].asnumpy()

    expected = train()
    mxamp.init(dtype, auto=True)
    np.testing.assert_allclose(train(), expected, atol=1e-6 if dtype == "fastest" else 1e-4)


def test_gradients_that_were_skipped_for_their_loss_are_not_applied_by_a_second_update():
    mxamp.init("fastest", auto=True)
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, name="fc")
    module = mx.mod.Module(mx.sym.MakeLoss(scores + float("inf")), label_names=None)
    module.bind([("data", (1, 1))])
    module.init_params()
    module.init_optimizer()
    module.forward_backward(mx.io.DataBatch([mx.nd.ones((1, 1))]))
    assert [module.update().reason for _ in range(2)] == ["loss", "loss"]
