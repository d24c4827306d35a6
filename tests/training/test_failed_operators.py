"""A step is never taken if one of its operators failed, wherever the script meets the error."""

import threading
from contextlib import suppress

import mxamp
from mxamp.training.step import late

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from pytest import approx
from support import parameter, run_python, slow_unless, value
from training.late_cases import (
    LATE_EARLY,
    Gate,
    assert_same,
    backward,
    batch,
    calm_trainer,
    steps_late,
    values_of,
)

pytestmark = LATE_EARLY
SKIPPED = (False, "error")


def failing(*shape):
    """Its operator fails in MXNet's engine."""
    return nd.random.normal(0, -1, shape)


def raises():
    return pytest.raises(mx.MXNetError, match="scale parameter")


def failed_forward(net):
    with autograd.record():
        scores = net(batch(9)) + failing(4, 3)
        return scores, scores.square().mean(axis=1)


def goes_on_as_if_the_batch_was_left_out(net, trainer, **settings):
    backward(net, 10)
    trainer.step(4)
    other, other_trainer = calm_trainer(**settings)
    backward(other, 10)
    other_trainer.step(4)
    assert_same(values_of(net), values_of(other), 0)
    assert trainer.optimizer.num_update == 7


READS = {
    "loss": lambda scores, loss, _: loss.asnumpy(),
    "scores": lambda scores, loss, _: scores.wait_to_read(),
    "mean": lambda scores, loss, _: loss.mean().asscalar(),
    "file": lambda scores, loss, path: nd.save(str(path / "scores"), [scores]),
    "everything": lambda *_: nd.waitall(),
}


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("read", READS)
def test_an_error_that_is_read_while_a_late_step_is_queued(read, adds, tmp_path, heard):
    mxamp.init("fastest", auto=True)
    (net, trainer), gate = calm_trainer("adam", adds), Gate()
    if adds:
        backward(net, 8)
    # Another Trainer's gradient holds the update back, so that the read comes first.
    nd.waitall()
    before, held = values_of(net), parameter(1)
    scores, loss = failed_forward(net)
    loss.backward()
    with autograd.record():
        gate(held.data()).backward()
    net[-1].bias.data().__iadd__(held.grad() * 0)
    assert steps_late(trainer.step, 4)
    threading.Timer(0.05, gate.opened.set).start()
    with raises():
        READS[read](scores, loss, tmp_path)
    gate.opened.set()
    assert_same(values_of(net), before, 0)
    assert not (adds and net[0].weight.grad().asnumpy().any())
    late.results.read_all()
    assert (heard[-1].applied, heard[-1].reason) == SKIPPED
    if not adds:
        goes_on_as_if_the_batch_was_left_out(net, trainer, optimizer="adam")


@pytest.mark.parametrize(("optimizer", "dtype"), [("sgd", "fastest"), ("signum", "bfloat16")])
@pytest.mark.parametrize("when", ["before backward", "before step", "in step"])
@pytest.mark.parametrize("read", ["loss", "mean", "everything"])
def test_a_script_that_catches_the_error_and_steps(read, when, optimizer, dtype, kernel_set):
    mxamp.init(dtype, auto=True)
    net, trainer = calm_trainer(optimizer)
    before, (scores, loss) = values_of(net), failed_forward(net)
    if when != "before backward":
        loss.backward()
    with raises():
        print(trainer.step(4)) if when == "in step" else READS[read](scores, loss, None)
    if when == "before backward":
        loss.backward()
    with pytest.warns(RuntimeWarning, match="an operator failed"):
        result = trainer.step(4)
    assert (result.applied, result.reason) == SKIPPED
    assert_same(values_of(net), before, 0)
    goes_on_as_if_the_batch_was_left_out(net, trainer, optimizer=optimizer)


@pytest.mark.parametrize("is_recording", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_a_failed_loss_that_is_scaled_after_its_error_was_read(enabled, is_recording):
    weight = parameter(1)
    trainer = mxamp.init_trainer(gluon.Trainer([weight], "sgd"), mxamp.LossScaler(enabled=enabled))
    with autograd.record():
        loss = weight.data() * failing(1)
    with raises(), autograd.record() if is_recording else autograd.pause():
        loss.mean().asscalar()
    with mxamp.scale_loss(loss, trainer) as scaled:
        scaled.backward()
    with pytest.warns(RuntimeWarning, match="an operator failed"):
        assert trainer.step(1).reason == "error"
    assert value(weight) == 1 and trainer.loss_scaler.loss_scale == (65536 if enabled else 1)


def test_a_loss_that_is_computed_from_an_array_whose_error_was_read():
    mxamp.init("fastest", auto=True)
    trainer = gluon.Trainer([weight := parameter(1)], "sgd")
    with autograd.record():
        scores = weight.data() * failing(1)
        with raises():
            scores.asnumpy()
        scores.sin().backward()
    with pytest.warns(RuntimeWarning, match="an operator failed"):
        assert trainer.step(1).reason == "error"


def test_the_batch_that_was_queued_behind_a_failed_late_step_is_skipped_too(heard):
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer()
    with autograd.record():
        loss = nd.Custom(net(batch(9)), op_type="failing_backward")
    before = values_of(net)
    loss.backward()
    assert steps_late(trainer.step, 4)
    backward(net, 10)
    with raises():
        trainer.step(4)
    with pytest.warns(RuntimeWarning, match="an operator failed"):
        trainer.step(4)
    assert [result.reason for result in heard[6:]] == ["error", "error"]
    assert_same(values_of(net), before, 0)
    goes_on_as_if_the_batch_was_left_out(net, trainer)


@pytest.mark.parametrize("drops_the_sum", [False, True])
@pytest.mark.filterwarnings("ignore:this step was skipped")
def test_a_failed_micro_batch_spoils_its_sum_unless_that_is_zeroed(drops_the_sum):
    mxamp.init("fastest", auto=True)
    trainer = gluon.Trainer([weight := parameter(1, grad_req="add")], "sgd", {"learning_rate": 0.5})
    with autograd.record():
        loss = weight.data() * failing(1)
    loss.backward()
    with raises():
        loss.asscalar()
    if drops_the_sum:
        weight.zero_grad()
    with autograd.record():
        (weight.data() * 1).backward()
    assert trainer.step(1).applied == drops_the_sum
    assert value(weight) == (0.5 if drops_the_sum else 1)


@pytest.mark.parametrize("optimizer", ["sgd", "signum"])
def test_errors_that_the_gradients_do_not_depend_on_cost_no_step(optimizer):
    """As when a script tries a factorisation, or leaves out an image that does not decode."""

    def stumble():
        with suppress(mx.MXNetError):
            (weight.data() * failing(1)).asnumpy()

    mxamp.init("fastest", auto=True)
    weight = parameter(1, grad_req="add")
    trainer = gluon.Trainer([weight], optimizer, {"learning_rate": 0.01})
    for _ in range(10):
        for _ in range(2):
            with autograd.record():
                stumble()
                loss = weight.data() * 0.5
            loss.backward()
            stumble()
        trainer.step(1)
        stumble()
        weight.zero_grad()
    assert value(weight) == approx(0.9) and trainer.loss_scaler.skipped_steps == 0


@pytest.mark.parametrize("optimizer", ["sgd", "signum"])
@pytest.mark.parametrize("when", ["before backward", "before update", "after update"])
@pytest.mark.filterwarnings("ignore:this step was skipped")
def test_a_module_whose_batch_failed(when, optimizer, heard):
    mxamp.init("fastest", auto=True)
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
    module = mx.mod.Module(mx.sym.SoftmaxOutput(scores, name="softmax"))
    module.bind([("data", (4, 2))], [("softmax_label", (4,))])
    module.init_params()
    module.init_optimizer(optimizer=optimizer)
    for data in [nd.ones((4, 2))] * 7:
        module.forward_backward(mx.io.DataBatch([data], [nd.zeros(4)]))
        module.update()
    before = module.get_params()[0]["fc_weight"].asnumpy()
    calls = [module.backward, lambda: steps_late(module.update)]
    early = ["before backward", "before update", "after update"].index(when)
    module.forward(mx.io.DataBatch([failing(4, 2)], [nd.zeros(4)]))
    with raises():
        for call in [*calls[:early], module.get_outputs()[0].asnumpy]:
            call()
    for call in calls[early:]:
        call()
    module.update()  # with no new backward pass, on the same garbage
    np.testing.assert_array_equal(module._exec_group.param_arrays[0][0].asnumpy(), before)
    assert {result.reason for result in heard[7:]} == {"error"}


def test_asking_for_failures_does_not_block_a_function_that_writes_gradients():
    """Gradient checkpointing runs a pass of its own, while the script may be waiting."""

    class Recomputed(Gate):
        def backward(self, head):
            with autograd.record():
                inner = second.data() * super().backward(head)
            inner.backward()
            return head

    mxamp.init("fastest", auto=True)
    first, second = parameter(1, name="first"), parameter(1, name="second")
    trainer, function = gluon.Trainer([second, first], "sgd"), Recomputed()
    with autograd.record():
        loss = function(first.data())
    loss.backward()
    threading.Timer(0.05, function.opened.set).start()
    nd.waitall()
    assert trainer.step(1).applied and value(first) == value(second) == approx(0.99)


def test_deinit_raises_the_error_of_the_last_step():
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer()
    failed_forward(net)[1].backward()
    assert steps_late(trainer.step, 4)
    with raises():
        mxamp.deinit()
    assert type(gluon.Trainer([parameter(1)], "sgd")) is gluon.Trainer


LOOP = """
import logging, sys
import mxamp
from mxamp.training.step import late
from mxnet import autograd, gluon, nd

late.Waits.SHORT = 0
logging.basicConfig(level=logging.INFO, force=True)
mxamp.init("fastest", auto=True)
net = gluon.nn.Dense(1)
net.initialize()
trainer, log = gluon.Trainer(net.collect_params(), "sgd"), open(sys.argv[1], "w")
for x in [nd.ones((1, 1))] * 25 + [None]:
    with autograd.record():
        loss = net({last} if x is None else x)
    loss.backward()
    trainer.step(1)
log.write("the end")
{ending}
"""
FAILING, NAN = "nd.random.normal(0, -1, (1, 1))", "nd.zeros((1, 1)) / 0"
RUN = ("-m", "mxamp", "run", "--amp", "fastest")


@pytest.mark.parametrize(
    ("launcher", "last", "ending", "status", "text"),
    [
        ((), FAILING, "", 1, "the last step failed"),
        (RUN, FAILING, "log.close(); sys.exit(0)", 1, "the last step failed"),
        slow_unless(False, (), NAN, "", 0, "step 26 skipped"),
        slow_unless(False, (), NAN, "mxamp.deinit()", 0, "step 26 skipped"),
        slow_unless(False, (), FAILING, "sys.exit(7)", 7, "the last step failed"),
        slow_unless(False, RUN, FAILING, "log.close(); sys.exit(7)", 7, "26 steps, 1 skipped"),
        slow_unless(False, RUN, FAILING, "log.close()", 1, "an operator failed"),
    ],
)
def test_the_last_step_of_a_run_is_reported(launcher, last, ending, status, text, tmp_path):
    (tmp_path / "train.py").write_text(LOOP.format(last=last, ending=ending))
    done = run_python(*launcher, tmp_path / "train.py", tmp_path / "log")
    assert (done.returncode, (tmp_path / "log").read_text()) == (status, "the end"), done.stderr
    assert text in done.stderr
