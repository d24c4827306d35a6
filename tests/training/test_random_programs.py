"""Random training programs against a float64 model of what the weights should be."""

import threading

import mxamp

import mxnet as mx
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from interrupts import interrupted
from mxnet import autograd, nd
from support import linear_loss, parameter, slow_unless, trainer_for, value

RATE = 0.125
OWNED = [(0, 1), (2,), (1, 3)]  # each Trainer's parameters; two of them share one
trainers = st.sampled_from(range(len(OWNED)))
slopes = st.sampled_from([0.25, 0.5, 1, 2, -1, 1, 2, -1, np.inf])
SEALS = {
    "nothing": lambda trainer: None,
    "unscale": mxamp.unscale,
    "allreduce": lambda trainer: trainer.allreduce_grads(),
    "clip": lambda trainer: mxamp.clip_grad_norm(trainer, 1.0),
}


class Program(RuleBasedStateMachine):
    @initialize(
        devices=st.integers(1, 2),
        adds=st.tuples(*[st.booleans()] * 4),
        dtypes=st.tuples(*[st.sampled_from(["float32", "float16"])] * 4),
    )
    def start(self, devices, adds, dtypes):
        self.contexts, self.adds = [mx.cpu(i) for i in range(devices)], adds
        dtypes = (dtypes[0], "float32", *dtypes[2:])  # each Trainer has master weights of its own
        self.params = [
            parameter(1, dtype, self.contexts, f"p{i}", grad_req="add" if add else "write")
            for i, (dtype, add) in enumerate(zip(dtypes, adds))
        ]
        self.trainers = [
            trainer_for(
                [self.params[i] for i in owned],
                settings={"learning_rate": RATE},
                scaler=mxamp.LossScaler(scale, 2, min_scale=1, max_scale=64),
            )
            for owned, scale in zip(OWNED, (4, 32, 8))
        ]
        self.weights = np.ones(4)
        self.gradients, self.fresh = np.zeros((4, devices)), np.zeros((4, devices), bool)

    @rule(
        chosen=st.dictionaries(st.tuples(st.integers(0, 3), st.integers(0, 1)), slopes, min_size=1),
        scaled_by=st.none() | trainers,
        way=st.sampled_from(["inside", "after", "mean", "unscaled", "thread", "mixed"]),
        loss_layer=st.booleans(),
    )
    def backward(self, chosen, scaled_by, way="inside", loss_layer=False):
        chosen = {(i, device % len(self.contexts)): slope for (i, device), slope in chosen.items()}
        with autograd.record():
            losses = [
                self.loss(self.params[i], slope, self.contexts[device], loss_layer)
                for (i, device), slope in chosen.items()
            ]
            heads = losses
            if scaled_by is not None:
                with mxamp.scale_loss(losses, self.trainers[scaled_by]) as scaled:
                    heads = {
                        "mean": [each.mean() for each in scaled],
                        "unscaled": losses,
                        "mixed": [scaled[0], *losses[1:]],
                    }.get(way, scaled)
                    if way == "inside":
                        autograd.backward(heads)
        if way == "thread":
            thread = threading.Thread(target=autograd.backward, args=(heads,))
            thread.start()
            thread.join()
        elif way != "inside" or scaled_by is None:
            autograd.backward(heads)
        for (i, device), slope in chosen.items():
            self.written(i, device, slope)

    @rule(
        first=st.tuples(st.integers(0, 3), st.integers(0, 1), slopes),
        second=st.integers(0, 3),
        scaled_by=st.none() | trainers,
        way=st.sampled_from(["head", "arithmetic", "device", "surrogate", "beside a plain loss"]),
        steps_between=st.none() | trainers,
    )
    def second_pass(self, first, second, scaled_by, way, steps_between):
        """One pass leaves a slope in the gradient of a leaf, and another starts from that."""
        (i, device, slope), cut = first, nd.zeros(1)
        device %= len(self.contexts)
        ctx = self.contexts[device]
        cut.attach_grad()
        with autograd.record():
            losses = [linear_loss(self.params[i], slope, ctx), cut * 0.5]
            if scaled_by is not None:
                with mxamp.scale_loss(losses, self.trainers[scaled_by]) as losses:
                    pass
        autograd.backward(losses)
        self.written(i, device, slope)
        if steps_between is not None:
            self.step(steps_between, "nothing", None, False)
        grad = cut.grad.as_in_context(ctx)
        with autograd.record():
            middle = linear_loss(self.params[second], 2, ctx)
            surrogate = (middle * grad).sum()
            head, given, slope = {
                "head": (middle, grad, 1),
                "arithmetic": (middle, grad * 3 - grad, 2),
                "device": (middle, grad.copyto(mx.cpu(2)).copyto(ctx), 1),
                "surrogate": (surrogate, None, 1),
                "beside a plain loss": (surrogate + middle * 0.25, None, 1.5),
            }[way]
        head.backward(given)
        self.written(second, device, slope)

    def written(self, i, device, slope):
        self.gradients[i, device] = slope + (self.gradients[i, device] if self.adds[i] else 0)
        self.fresh[i, device] = True

    @staticmethod
    def loss(param, slope, ctx, loss_layer):
        if loss_layer and np.isfinite(slope):
            return nd.MakeLoss(nd.cast(param.data(ctx), "float32"), grad_scale=slope)
        return linear_loss(param, slope, ctx)

    @rule(i=st.integers(0, 3))
    def zero_grad(self, i):
        self.params[i].zero_grad()
        self.gradients[i] = 0

    @rule(which=trainers, seal=st.sampled_from(sorted(SEALS)), scaled=st.booleans())
    def drop_a_batch(self, which, seal, scaled):
        everywhere = {(i, device): 1 for i in OWNED[which] for device in (0, 1)}
        self.backward(dict.fromkeys(everywhere, 64), which if scaled else None)
        SEALS[seal](self.trainers[which])
        for i in OWNED[which]:
            self.zero_grad(i)
        self.backward(everywhere, None if scaled else which)

    @rule(
        which=trainers,
        seal=st.sampled_from(sorted(SEALS)),
        line=st.none() | st.integers(1, 900),
        keeps=st.booleans(),
    )
    def step(self, which, seal, line, keeps):
        trainer, owned = self.trainers[which], list(OWNED[which])
        active = [i for i in owned if self.fresh[i].any()]
        counted = self.fresh | np.array(self.adds)[:, None]
        totals = np.where(counted, self.gradients, 0).sum(axis=1)[active]
        is_finite = np.isfinite(totals).all()
        if active:
            SEALS[seal](trainer)
        results = []

        def step():
            results.append(trainer.step(1, ignore_stale_grad=True))

        if interrupted(step, line):
            step()
        assert results[-1].applied == is_finite
        if is_finite and active:
            norm = np.linalg.norm(totals) if seal == "clip" else 1
            self.weights[active] -= RATE * totals / max(norm, 1)
        self.fresh[owned] = False
        # On two devices a gradient that is kept has been summed, and would be summed again.
        for i in owned if not (keeps and is_finite and len(self.contexts) == 1) else ():
            self.zero_grad(i)

    @invariant()
    def weights_are_the_models_on_every_device(self):
        for ctx in self.contexts:
            weights = [value(param, ctx).item() for param in self.params]
            np.testing.assert_allclose(weights, self.weights, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:unscale")
@pytest.mark.parametrize("programs", [15, slow_unless(False, 50)])
def test_weights_follow_the_model(programs, kernel_set):
    chosen = settings(
        max_examples=programs,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Program, settings=chosen)
