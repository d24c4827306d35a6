"""A Trainer left out of `scale_loss` gets the right update for as long as it is in use."""

import copy

from mxamp.training import watch

import pytest
from mxnet import autograd
from pytest import approx
from support import backward, linear_loss, parameter, trainer_for, value

pytestmark = pytest.mark.usefixtures("kernel_set")
IDLE_LIMIT = 2


@pytest.fixture
def train(monkeypatch):
    """Steps a busy Trainer; the given parameters get a gradient of 1 from its backward pass."""
    monkeypatch.setattr(watch, "MAX_IDLE_PASSES", IDLE_LIMIT)
    weight = parameter(1, name="busy")
    busy = trainer_for(weight)

    def run(*others, steps=1):
        for _ in range(steps):
            backward(busy, (weight, 1), *((other, 1) for other in others))
            busy.step(1)

    return run


def test_getting_gradients_counts_as_use(train):
    weight = parameter(1, grad_req="add")
    trainer = trainer_for(weight)
    train(weight, steps=IDLE_LIMIT + 3)
    assert trainer.step(1).applied and value(weight) == approx(1 - 0.1 * (IDLE_LIMIT + 3))


def test_a_step_without_scale_loss_counts_as_use(train):
    weight = parameter(1)
    trainer = trainer_for(weight)
    train(steps=IDLE_LIMIT)
    with autograd.record():
        linear_loss(weight, 1).backward()
    trainer.step(1)
    train(weight)
    assert trainer.step(1).applied and value(weight) == approx(0.8)


def test_being_named_to_scale_loss_counts_as_use(train):
    weight = parameter(1)
    trainer = trainer_for(weight)
    train(steps=IDLE_LIMIT + 1)
    assert not watch.is_watched(trainer)
    backward(trainer, (weight, 1))
    assert watch.is_watched(trainer)


def test_a_copy_is_watched_too(train):
    twin = copy.deepcopy(trainer_for(parameter(1)))
    weight = twin._params[0]
    weight._init_grad()  # MXNet's copies of arrays forget their gradients
    train(weight)
    assert twin.step(1).applied and value(weight) == approx(0.9)
