"""Where its update ignores the counts, a late step is queued before earlier ones are heard."""

import itertools

import mxamp
from mxamp.optim.adamw import AdamW
from mxamp.optim.rules import all_rules
from mxamp.training.step.late import LateSteps, results

import mxnet as mx
import pytest
from interrupts import interrupted
from mxnet import autograd, nd
from support import slow_unless
from training.late_cases import (
    LATE_EARLY,
    Gate,
    assert_same,
    backward,
    batch,
    calm_trainer,
    steps_late,
    unheard,
    values_of,
)

pytestmark = LATE_EARLY
MOST = 5


@pytest.fixture(autouse=True)
def ahead(late_early, monkeypatch):
    monkeypatch.setattr(LateSteps, "MOST", MOST)
    mxamp.init("fastest", auto=True)


def held_up(optimizer="sgd", last=lambda x: x, **settings):
    """A network and its Trainer, whose seventh step cannot end until the gate is opened."""
    (net, trainer), gate = calm_trainer(optimizer, **settings), Gate()
    assert trainer.optimizer.num_update == 6
    with autograd.record():
        loss = gate(last(net(batch(6)))).square().mean(axis=1)
    loss.backward()
    assert steps_late(trainer.step, 4)
    return net, trainer, gate


def open_when_heard(gate, monkeypatch):
    hear = LateSteps.hear
    monkeypatch.setattr(LateSteps, "hear", lambda steps: (gate.opened.set(), hear(steps)))


def ending(net, trainer):
    optimizer = trainer.optimizer
    counts = optimizer.num_update, set(optimizer._index_update_count.values())
    return counts, trainer.loss_scaler.state_dict(), values_of(net)


def assert_same_ending(found, expected):
    assert found[:2] == expected[:2]
    assert_same(found[2], expected[2], 0)


@pytest.mark.parametrize("optimizer", ["sgd", "nag", "adagrad", "rmsprop"])
@pytest.mark.parametrize(
    "faults", [(None,) * 4, ("data", None, "gradient", None), (None, None, "loss", "data")]
)
def test_steps_that_ran_ahead_end_as_those_that_waited(optimizer, faults, heard):
    def train(waits):
        net, trainer, gate = held_up(optimizer, learning_rate=0.01)
        if waits:
            gate.opened.set()
            trainer.loss_scaler  # noqa: B018 (from now on no step is late)
        for step, fault in enumerate(faults, 7):
            trainer.set_learning_rate(0.1 / step)
            backward(net, step, fault)
            trainer.step(step)
        assert len(unheard()) == (0 if waits else MOST)
        gate.opened.set()
        found = ending(net, trainer)
        assert gate.was_opened_in_time
        return found

    found = train(waits=False)
    assert_same_ending(found, train(waits=True))
    assert found[0] == (7 + faults.count(None), {7 + faults.count(None)})
    causes = [(result.reason, len(result.non_finite)) for result in heard]
    assert causes[:11] == causes[11:]


def schedule(net, optimizer):
    optimizer.lr_scheduler = mx.lr_scheduler.CosineScheduler(20, base_lr=0.01)


def freeze(net, optimizer):
    net[-1].bias.grad_req = "null"


@pytest.mark.parametrize(
    ("optimizer", "change", "queued"),
    [
        *[(name, None, 0) for name in ("adam", "lamb", "signum")],
        *[("sgd", schedule, 1), ("sgd", freeze, 1), ("sgd", None, MOST - 1)],
    ],
)
def test_a_step_hears_of_those_before_it_if_it_must(optimizer, change, queued, monkeypatch):
    net, trainer, gate = held_up(optimizer)
    for step in range(queued):
        backward(net, step, "gradient")
        trainer.step(4)
    if change:
        change(net, trainer._optimizer)
    open_when_heard(gate, monkeypatch)
    backward(net, 12)
    earlier = unheard()
    trainer.step(4)
    was_heard = gate.opened.is_set()
    gate.opened.set()
    assert was_heard and len(earlier) == queued + 1 and not earlier & unheard()
    assert trainer.optimizer.num_update == 8


def test_a_step_hears_of_one_that_is_over():
    net, trainer, gate = held_up()
    gate.opened.set()
    backward(net, 7)
    nd.waitall()
    assert steps_late(trainer.step, 4) and len(unheard()) == 1


@pytest.mark.parametrize(("still_queued", "left_unheard"), [(1, 1), (2, 4)])
def test_steps_are_heard_once_the_engine_is_one_behind(still_queued, left_unheard, monkeypatch):
    net, trainer, first_gate = held_up()
    gate, scores = Gate(), []
    for step in (7, 8):
        with autograd.record():
            scores.append(net(batch(step)))
            loss = (gate(scores[-1]) if step == 9 - still_queued else scores[-1]).square()
        loss.backward()
        trainer.step(4)
    first_gate.opened.set()
    scores[-still_queued].wait_to_read()
    backward(net, 9)
    open_when_heard(gate, monkeypatch)
    trainer.step(4)
    gate.opened.set()
    assert len(unheard()) == left_unheard


def test_an_operator_that_fails_costs_the_steps_that_were_queued_behind_it():
    net, trainer, gate = held_up(last=lambda x: nd.Custom(x, op_type="failing_backward"))
    for step in range(MOST - 1):
        backward(net, step)
        trainer.step(4)
    gate.opened.set()
    with pytest.raises(mx.MXNetError, match="scale parameter"):
        trainer.optimizer  # noqa: B018 (reading it waits)
    found, expected = ending(net, trainer), ending(*calm_trainer())
    assert found[:2] == expected[:2]
    assert_same([found[2][0], found[2][-1]], [expected[2][0], expected[2][-1]], 0)


def test_no_step_joins_those_that_have_been_heard():
    net, trainer, gate = held_up(last=lambda x: nd.Custom(x, op_type="failing_backward"))
    gate.opened.set()
    with pytest.raises(mx.MXNetError, match="scale parameter"):
        results.hear_all()
    results.hear_all()
    backward(net, 7)
    trainer.step(4)
    assert trainer.loss_scaler.steps == 7


@pytest.mark.parametrize("stride", [17, slow_unless(False, 1)])
def test_an_exception_at_any_line_of_a_step_behind_a_skip(stride):
    def ending_after(line):
        net, trainer, gate = held_up()
        backward(net, 7, "gradient")
        trainer.step(4)
        backward(net, 8)
        was_stopped = interrupted(lambda: steps_late(trainer.step, 4), line)
        gate.opened.set()
        if was_stopped:
            trainer.optimizer  # noqa: B018 (as a script that saves a checkpoint would)
            trainer.step(4)
        return was_stopped, ending(net, trainer)

    _, expected = ending_after(0)
    for line in itertools.count(1, stride):
        was_stopped, found = ending_after(line)
        assert_same_ending(found, expected)
        if not was_stopped:
            break
    assert line > 200


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.name)
def test_a_rule_knows_whether_it_ignores_the_counts(rule):
    settings = [{}, {"momentum": 0.9}, {"centered": True}]
    optimizers = [
        kind(**each)
        for kind in (AdamW, *mx.optimizer.Optimizer.opt_registry.values())
        for each in settings
        if set(each) <= set(kind.__init__.__code__.co_varnames)
    ]
    optimizer = next(filter(rule.applies_to, optimizers))
    first, later = (rule.hyperparameters(optimizer, [0.1], [0.01], [t]) for t in (1, 9))
    assert rule.ignores_counts == (first == later)
