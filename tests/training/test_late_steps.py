"""Under the switch, a step leaves its check to MXNet's engine. The numbers must not tell."""

import gc
import itertools
import json
import pickle
import weakref

import mxamp
from mxamp.tools.run import switched_on
from mxamp.training.step import late
from mxamp.training.step.late import Waits

import mxnet as mx
import numpy as np
import pytest
from interrupts import interrupted
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from support import slow_unless
from training.late_cases import (
    LATE_EARLY,
    LEARNED,
    Gate,
    assert_same,
    backward,
    batch,
    calm_trainer,
    network,
    steps_late,
    values_of,
)

pytestmark = LATE_EARLY
STEPS = 16
# Some skips come when steps are late, and some just after another, when they are not.
FAULTS = {7: "data", 8: "gradient", 11: "gradient", 14: "loss"}


FUSED = ["sgd", "nag", "adam", "adagrad", "rmsprop", "lamb"]
UNFUSED = ["signum", "nadam", "lars"]


@pytest.mark.parametrize(
    ("optimizer", "hybridize"), [*itertools.product(FUSED + UNFUSED, [True, False])]
)
def test_the_weights_are_those_of_stock_mxnet_without_the_bad_batches(optimizer, hybridize, heard):
    def train(is_stock):
        net, schedule = network(hybridize), mx.lr_scheduler.FactorScheduler(2, 0.7, base_lr=0.01)
        settings = {"lr_scheduler": schedule, "wd": 0.01}
        settings.update({"momentum": 0.9} if optimizer in ("sgd", "nag", "lars") else {})
        trainer, lates = gluon.Trainer(net.collect_params(), optimizer, settings), []
        for step in range(STEPS):
            if not (is_stock and FAULTS.get(step) == "data"):
                backward(net, step, FAULTS.get(step))  # which leaves its statistics
            if is_stock:
                nd.waitall()
            if not (is_stock and step in FAULTS):
                lates.append(steps_late(trainer.step, 4))
        return values_of(net), trainer, lates

    expected, _, _ = train(is_stock=True)
    mxamp.init("fastest", auto=True)
    found, trainer, lates = train(is_stock=False)
    assert_same(found, expected)
    assert [step for step, x in enumerate(lates) if x] == [5, 6, 7, 11, 14] * (optimizer in FUSED)
    reasons = {step: x.reason for step, x in enumerate(heard) if not x.applied}
    assert reasons == {7: "loss", 8: "gradient", 11: "gradient", 14: "loss"}
    assert heard[11].non_finite == tuple(x.name for x in trainer._params if x.shape == (3,))
    assert heard[14].non_finite == ()
    scaler = trainer.loss_scaler
    assert (scaler.steps, scaler.skipped_steps, trainer.optimizer.num_update) == (STEPS, 4, 12)


@pytest.mark.parametrize("optimizer", ["adam", "adadelta"])
@pytest.mark.parametrize("zeroes_first", [False, True])
def test_sums_of_gradients_end_as_in_stock_mxnet_without_the_bad_steps(
    optimizer, zeroes_first, heard
):
    def train(is_stock):
        net, lates = network(), []
        params = net.collect_params(LEARNED)
        params.setattr("grad_req", "add")
        trainer = gluon.Trainer(net.collect_params(), optimizer)
        for step in range(STEPS):
            if zeroes_first:
                params.zero_grad()
            if not (is_stock and step in FAULTS):
                backward(net, step, FAULTS.get(step))
                backward(net, STEPS + step)
                if is_stock:
                    nd.waitall()
                lates.append(steps_late(trainer.step, 8))
            if not zeroes_first and step not in FAULTS:  # a skip must zero the sums itself
                params.zero_grad()
        assert all(np.isfinite(each).all() for each in values_of(net))
        return [param.data().asnumpy() for param in params.values()], lates

    expected, _ = train(is_stock=True)
    mxamp.init("fastest", auto=True)
    found, lates = train(is_stock=False)
    assert_same(found, expected)
    assert [step for step, x in enumerate(lates) if x] == [5, 6, 7, 11, 14] * (optimizer in FUSED)
    reasons = {step: x.reason for step, x in enumerate(heard) if not x.applied}
    assert reasons == {7: "loss", 8: "gradient", 11: "gradient", 14: "loss"}


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize(
    ("passes", "reason"),
    [
        (["loss", "zero", None], None),
        ([None, "zero", "loss", None], "loss"),
        (["loss", None, "zero", None, None], None),
        (["loss", "zero", "gradient"], "loss"),
    ],
)
def test_the_loss_of_a_batch_that_was_dropped_from_a_sum(passes, reason, waits, heard):
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer(adds=True)
    if waits:
        mxamp.init_trainer(trainer)
    for each in passes:
        net.collect_params().zero_grad() if each == "zero" else backward(net, 9, each)
    assert steps_late(trainer.step, 4) != waits
    late.results.read_all()
    assert heard[-1].reason == reason


def embedded():
    mx.random.seed(1)
    net = nn.HybridSequential()
    net.add(nn.Embedding(9, 4, sparse_grad=True), nn.Dense(2, in_units=12))
    net.initialize(mx.init.Xavier())
    return net


def embedded_backward(net, step, factor=None):
    """With a `factor` of infinity or NaN, only the sparse gradient is not finite."""
    with autograd.record():
        vectors = net[0](nd.array(np.random.RandomState(step).randint(9, size=(2, 3))))
        loss = (net[1](vectors if factor is None else Spoil(factor)(vectors)) - 1).square()
    loss.backward()


class Spoil(autograd.Function):
    def __init__(self, factor):
        super().__init__()
        self.factors = nd.ones((2, 3, 4))
        self.factors[-1, -1, -1] = factor

    def forward(self, x):
        return x + 0

    def backward(self, head):
        return head * self.factors


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "ftrl", "groupadagrad"])
def test_a_sparse_gradient_ends_as_in_stock_mxnet_without_the_bad_batches(optimizer, heard):
    # A square of the large one overflows, which must not make it count as infinite.
    factors = {7: np.inf, 11: np.nan, 14: 1e25 if optimizer == "sgd" else None}

    def train(is_stock):
        net, lates = embedded(), []
        params = (net[0] if optimizer == "groupadagrad" else net).collect_params()
        settings = {"momentum": 0.9} if optimizer == "sgd" else {}
        trainer = gluon.Trainer(params, optimizer, {"clip_gradient": 5, **settings})
        for step in [x for x in range(STEPS) if not (is_stock and x in (7, 11))]:
            embedded_backward(net, step, factors.get(step))
            lates.append(steps_late(trainer.step, 2))
        return values_of(net), lates, net[0].weight.name

    expected, _, _ = train(is_stock=True)
    mxamp.init("fastest", auto=True)
    found, lates, name = train(is_stock=False)
    assert_same(found, expected)
    assert not any(lates)
    skips = {step: x.non_finite for step, x in enumerate(heard) if not x.applied}
    assert skips == {7: (name,), 11: (name,)}


def test_a_sparse_sum_is_zeroed_by_a_skip():
    mxamp.init("fastest", auto=True)
    param = gluon.Parameter("rows", "add", (2, 1), init="zeros", grad_stype="row_sparse")
    param.initialize()
    trainer = gluon.Trainer([param], "sgd", {"learning_rate": 1})
    for factor in [1] * 7 + [np.nan, 1]:
        rows = nd.array([[factor / 2, 0]]).tostype("csr")
        with autograd.record():  # MXNet can add only the sum of several uses to a sparse gradient
            loss = nd.dot(rows, param.data()) + nd.dot(rows, param.data())
        loss.backward()
        trainer.step(1)
        if factor == 1:
            param.zero_grad()
        assert not param.grad().asnumpy().any()
    assert param.data().asnumpy().ravel().tolist() == [-8, 0]


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_a_late_skip_leaves_no_trace_in_the_optimizers_attributes(optimizer):
    def numbers():
        return {k: v for k, v in vars(trainer.optimizer).items() if isinstance(v, (int, float))}

    mxamp.init("fastest", auto=True)
    schedule = mx.lr_scheduler.CosineScheduler(20, base_lr=0.01)
    net, trainer = calm_trainer(optimizer, lr_scheduler=schedule)
    before = numbers()
    backward(net, 6, "gradient")
    assert steps_late(trainer.step, 4)
    assert numbers() == before


@pytest.mark.parametrize(("optimizer", "adds"), [("sgd", False), ("adam", False), ("sgd", True)])
def test_neither_the_step_nor_reading_the_loss_waits_for_the_backward_pass(optimizer, adds):
    mxamp.init("fastest", auto=True)
    (net, trainer), gate = calm_trainer(optimizer, adds), Gate()
    before = values_of(net)
    with autograd.record():
        loss = gate(net(batch(9))).square().mean(axis=1)
    loss.backward()
    trainer.step(4)
    assert np.isfinite(loss.asnumpy()).all()
    gate.opened.set()
    assert not np.array_equal(values_of(net)[0], before[0])
    assert gate.was_opened_in_time


def test_a_step_reads_the_verdict_of_the_one_before(heard):
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer()
    for step in range(6, 10):
        backward(net, step)
        assert steps_late(trainer.step, 4)
        assert (len(heard), len(late.results.unread)) == (step, 1)


def test_a_model_that_is_saved_straight_after_a_skip_is_the_last_good_one(tmp_path):
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer()
    before = values_of(net)
    backward(net, 9, "data")
    assert steps_late(trainer.step, 4)
    net.save_parameters(str(tmp_path / "net.params"))
    assert_same([x.asnumpy() for x in nd.load(str(tmp_path / "net.params")).values()], before, 0)


def saved_count(trainer, path):
    trainer.save_states(path)
    other = gluon.Trainer(network().collect_params(), "adam")
    other.load_states(path)
    assert other.loss_scaler.skipped_steps == 1
    return other.optimizer.num_update


READINGS = {
    "optimizer": lambda trainer, _: trainer.optimizer.num_update,
    "learning rate": lambda trainer, _: round(trainer.learning_rate * 1000),
    "scaler": lambda trainer, _: trainer.loss_scaler.steps - trainer.loss_scaler.skipped_steps,
    "pickle": lambda trainer, _: pickle.loads(pickle.dumps(trainer)).optimizer.num_update,
    "states": saved_count,
}


class Rising(mx.lr_scheduler.LRScheduler):
    def __call__(self, num_update):
        return num_update / 1000


@pytest.mark.parametrize("reading", READINGS)
def test_a_trainer_never_shows_a_skipped_update_as_counted(reading, tmp_path):
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer("adam", lr_scheduler=Rising())
    backward(net, 9, "gradient")
    assert steps_late(trainer.step, 4)
    assert READINGS[reading](trainer, tmp_path / "trainer.states") == 6


def test_a_late_skip_does_not_undo_states_that_were_loaded_since(tmp_path):
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer("adam")
    trainer.save_states(tmp_path / "trainer.states")
    backward(net, 9, "gradient")
    assert steps_late(trainer.step, 4)
    trainer.load_states(tmp_path / "trainer.states")
    assert (trainer.loss_scaler.steps, trainer.loss_scaler.skipped_steps) == (6, 0)


def assigned(trainer):
    result = trainer.step(4)
    return result


def after_reducing(trainer):
    trainer.allreduce_grads()
    return trainer.update(4)


USES = {
    "assigned": assigned,
    "returned": lambda trainer: trainer.step(4),
    "argument": lambda trainer: max([trainer.step(batch_size=4)]),
    "unpacked arguments": lambda trainer: trainer.step(*[4]),
    "update": after_reducing,
}


@pytest.mark.parametrize("use", USES)
def test_a_step_whose_result_is_used_returns_a_real_one(use):
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer()
    backward(net, 9, "loss")
    assert json.dumps(USES[use](trainer)) == '[false, 1.0, "loss", []]'


def test_the_summary_counts_the_last_step_of_a_model_that_is_gone(capsys):
    with switched_on("fastest", (), None):
        net, trainer = calm_trainer()
        backward(net, 9, "loss")
        assert steps_late(trainer.step, 4)
        weight = weakref.ref(net[0].weight)
        del net, trainer
        while gc.collect():
            pass
        assert weight() is None
    assert "7 steps, 1 skipped" in capsys.readouterr().err


def test_arrays_in_onednns_layouts_are_checked_and_updated():
    """Inference reorders a weight in place, and a view of a convolution's result is reordered."""

    def train():
        net, lates = network(hybridize=False)[0], []
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.9})
        for step in range(12):
            with autograd.record():
                loss = net(batch(step)).reshape(-1)
            loss.backward()
            result = net(batch(0))
            if step % 2:
                result.wait_to_read()
                nd.waitall()
            lates.append(steps_late(trainer.step, 4))
        return values_of(net), lates

    expected, _ = train()
    mxamp.init("fastest", auto=True)
    found, lates = train()
    assert all(lates[5:])
    assert_same(found, expected)


@pytest.mark.parametrize("fault", [None, "gradient"])
@pytest.mark.parametrize("stride", [23, slow_unless(False, 1)])
def test_an_exception_at_any_line_of_a_step_that_follows_a_late_one(fault, stride):
    def ending(line):
        net, trainer = calm_trainer("adam")
        backward(net, 6, fault)
        trainer.step(4)
        backward(net, 7, None if fault else "gradient")
        if was_stopped := interrupted(lambda: steps_late(trainer.step, 4), line):
            trainer.step(4)
        counts = trainer.loss_scaler.state_dict(), trainer.optimizer.num_update
        return was_stopped, counts, values_of(net)

    mxamp.init("fastest", auto=True)
    _, expected_counts, expected = ending(0)
    for line in itertools.count(1, stride):
        was_stopped, counts, found = ending(line)
        assert counts == expected_counts, line
        assert_same(found, expected, 0)
        if not was_stopped:
            break
    assert line > 200


def test_two_trainers_of_one_loss_both_keep_their_statistics():
    mxamp.init("fastest", auto=True)
    net = network()
    trainers = [gluon.Trainer(part.collect_params(), "sgd") for part in (net[3], net[:3])]
    for step in range(7):
        before = values_of(net)
        backward(net, step, "data" if step == 6 else None)
        lates = [steps_late(trainer.step, 4) for trainer in trainers]
    assert all(lates)
    assert_same(values_of(net), before, 0)


def test_statistics_of_no_block_are_kept_when_another_trainer_skips():
    """As a critic's are, when only the generator steps."""
    mxamp.init("fastest", auto=True)
    norm, head = nn.BatchNorm(in_channels=16), nn.Dense(1)
    for block in (norm, head):
        block.initialize()
    trainers = [gluon.Trainer(block.collect_params(), "sgd") for block in (head, norm)]
    for step in range(7):
        before, arrays = values_of(norm), [x.data() for x in norm.collect_params().values()]
        with autograd.record():
            loss = head(nd.BatchNorm(batch(step, "data" if step == 6 else None), *arrays))
        loss.backward()
        lates = [steps_late(each.step, 4) for each in trainers[: 1 if step == 6 else 2]]
    assert lates == [True]
    assert_same(values_of(norm), before, 0)


def test_a_scalar_loss_of_the_numpy_front_end():
    mx.npx.set_np()
    mxamp.init("fastest", auto=True)
    net = nn.Dense(1, in_units=1, use_bias=False, weight_initializer="ones")
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})
    for extra in [0] * 7 + [np.inf]:
        with autograd.record():
            loss = net(mx.np.ones((1, 1))).sum() + extra
        loss.backward()
        is_late = steps_late(trainer.step, 1)
    assert is_late
    assert net.weight.data().item() == -6


@pytest.mark.parametrize("optimizer", ["adam", "nadam"])
@pytest.mark.parametrize("has_buckets", [False, True])
def test_a_module_ends_as_stock_mxnet_does_without_the_bad_batch(has_buckets, optimizer, heard):
    def symbol(_=None):
        hidden = mx.sym.BatchNorm(mx.sym.var("data"), fix_gamma=False, name="norm")
        scores = mx.sym.FullyConnected(hidden.mean(axis=(2, 3)), num_hidden=3, name="scores")
        return mx.sym.SoftmaxOutput(scores, name="softmax"), ["data"], ["softmax_label"]

    def train(is_stock):
        mx.random.seed(1)
        module = mx.mod.BucketingModule(symbol, 4) if has_buckets else mx.mod.Module(symbol()[0])
        labels, lates = [("softmax_label", (4,))], []
        module.bind([("data", (4, 16, 4, 4))], labels)
        module.init_params(mx.init.Xavier())
        module.init_optimizer(optimizer=optimizer)
        for step in [x for x in range(12) if not (is_stock and x in (7, 11))]:
            data = batch(step, "data" if step in (7, 11) else None)
            data = data[:, :, : 4 - step % 2 * has_buckets]
            shapes = {"provide_data": [("data", data.shape)], "provide_label": labels}
            module.forward_backward(
                mx.io.DataBatch([data], [nd.arange(4) % 3], bucket_key=data.shape[2], **shapes)
            )
            if is_stock:
                nd.waitall()
            lates.append(steps_late(module.update))
        return [x.asnumpy() for part in module.get_params() for x in part.values()], lates

    expected, _ = train(is_stock=True)
    mxamp.init("fastest", auto=True)
    found, lates = train(is_stock=False)
    assert_same(found, expected)
    late.results.read_all()
    assert [(lates[x], heard[x].applied) for x in (7, 11)] == [(optimizer in FUSED, False)] * 2


def calm_module(kind=mx.mod.Module):
    """A Module under the switch, and a function that steps it and says whether that was late."""
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3)
    module = kind(mx.sym.SoftmaxOutput(scores, name="softmax"))
    module.bind([("data", (4, 16, 4, 4))], [("softmax_label", (4,))])
    module.init_params()
    module.init_optimizer(optimizer="adam")

    def step(fault=None):
        module.forward_backward(mx.io.DataBatch([batch(0, fault)], [nd.zeros(4)]))
        return steps_late(module.update)

    for _ in range(6):
        step()
    return module, step


@pytest.mark.parametrize("is_saved_first", [False, True])
def test_a_modules_states_have_the_counts_of_when_they_were_saved(is_saved_first, tmp_path):
    mxamp.init("fastest", auto=True)
    (module, step), path = calm_module(), tmp_path / "module.states"
    if is_saved_first:
        module.save_optimizer_states(path)
    assert step("data")
    if not is_saved_first:
        module.save_optimizer_states(path)
    module.load_optimizer_states(path)
    assert module.loss_scaler.skipped_steps == (0 if is_saved_first else 1)


def test_a_modules_own_update_is_always_called():
    calls = []

    class Counting(mx.mod.Module):
        def update(self):
            calls.append(self)
            super().update()

    mxamp.init("fastest", auto=True)
    _, step = calm_module(Counting)
    assert (step(), len(calls)) == (False, 7)


def test_a_trainers_own_update_is_always_called():
    calls = []

    class Counting(gluon.Trainer):
        def _update(self, ignore_stale_grad=False):
            calls.append(self)
            super()._update(ignore_stale_grad)

    mxamp.init("fastest", auto=True)
    net = network()
    trainer = Counting(net.collect_params(), "sgd")
    for step in range(8):
        backward(net, step)
        trainer.step(4)
    assert len(calls) == 8


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_a_weight_that_needs_more_than_the_fused_update_is_waited_for(dtype):
    """A float16 weight may have to be held in range, and no kernel takes a float64 one."""
    mxamp.init("fastest", auto=True)
    params = [gluon.Parameter(x, shape=(1,), dtype=x, init="zeros") for x in ("float32", dtype)]
    for param in params:
        param.initialize()
    trainer = gluon.Trainer(params, "sgd", {"learning_rate": 1})
    for _ in range(8):
        with autograd.record():
            loss = sum(param.data().astype("float32") for param in params)
        loss.backward()
        assert not steps_late(trainer.step, 1)
    assert [param.data().asscalar() for param in params] == [-8, -8]


REASONS_TO_WAIT = {
    "none": lambda net, trainer, _: None,
    "init_trainer": lambda net, trainer, _: mxamp.init_trainer(trainer),
    "scaler": lambda net, trainer, _: trainer.loss_scaler,
    "monitor": lambda net, trainer, path: mxamp.Monitor(None, path / "run.html"),
    "bfloat16": lambda net, trainer, _: mxamp.init("bfloat16"),
    "short waits": lambda net, trainer, _: setattr(Waits, "SHORT", 3600),
}


class OwnOptimizer(mx.optimizer.SGD):
    """What else its update might do is unknown."""


@pytest.mark.parametrize("reason", [*REASONS_TO_WAIT, "own optimizer", "not fused", "portable"])
def test_a_step_waits_if_anything_needs_its_verdict_or_cannot_do_without(
    reason, tmp_path, monkeypatch
):
    monkeypatch.setenv("MXAMP_KERNELS", "portable" if reason == "portable" else "native")
    mxamp.init("fastest", auto=True)
    net = network()
    optimizer = {"own optimizer": OwnOptimizer(), "not fused": "signum"}.get(reason, "sgd")
    trainer = gluon.Trainer(net.collect_params(), optimizer)
    kept = REASONS_TO_WAIT.get(reason, lambda *_: None)(net, trainer, tmp_path)
    for step in range(8):
        backward(net, step, "gradient" if step == 7 else None)
        is_late = steps_late(trainer.step, 4)
    if reason == "monitor":
        kept.close()
    assert (is_late, trainer.loss_scaler.skipped_steps) == (reason == "none", 1)
    assert all(np.isfinite(each).all() for each in values_of(net))


def test_waits_that_have_become_short_are_noticed(monkeypatch):
    mxamp.init("fastest", auto=True)
    net, trainer = calm_trainer()
    monkeypatch.setattr(Waits, "SHORT", 3600)
    lates = []
    for _ in range(104):
        backward(net, 0)
        lates.append(steps_late(trainer.step, 4))
    assert lates == [True] * 99 + [False] * 5
