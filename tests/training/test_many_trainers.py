"""A Trainer's cost does not depend on how many others are alive."""

import gc
import sys

import mxamp

from mxnet import autograd, nd
from support import backward, parameter, trainer_for


def built_and_stepped():
    weight = parameter(1, "float16")
    trainer = trainer_for(weight, scaler=mxamp.LossScaler(8))
    backward(trainer, (weight, 1))
    assert trainer.step(1).applied
    return trainer


def calls_made(work=built_and_stepped):
    events = []
    gc.collect()  # the finalizers of other objects would be counted
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def test_building_and_stepping_makes_no_more_calls_beside_120_other_trainers():
    others = [built_and_stepped() for _ in range(20)]
    beside_few = calls_made()
    others += [built_and_stepped() for _ in range(100)]
    # Now and then a call also pays for tidying a table, which is no cost of each step.
    assert 100 < min(calls_made() for _ in range(3)) < beside_few + 50


def test_a_fresh_leaf_in_each_step_makes_no_more_calls_either():
    mxamp.init(auto=True)
    weight = parameter(1)
    trainer = trainer_for(weight)

    def step():
        x = nd.ones(1)
        x.attach_grad()
        with autograd.record():
            (weight.data() * x).backward()
        trainer.step(1)

    def calls_of_a_later_step():
        step()
        return calls_made(step)

    alone = calls_of_a_later_step()
    others = [built_and_stepped() for _ in range(100)]
    assert others and 100 < calls_of_a_later_step() < alone + 100
