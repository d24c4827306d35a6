"""A small network under the switch, and ways to steer and watch its late steps."""

import threading

from mxamp.kernels import native
from mxamp.training.step import late

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

LATE_EARLY = [
    pytest.mark.skipif(isinstance(native.load(), str), reason="needs the native kernels"),
    pytest.mark.usefixtures("late_early"),
]
CALM, LEARNED = 2, ".*(weight|bias|gamma|beta)"


def network(hybridize=True):
    mx.random.seed(1)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 3, in_channels=16, use_bias=False), nn.BatchNorm(in_channels=16))
    net.add(nn.Activation("tanh"), nn.Dense(3, in_units=64))
    net.initialize(mx.init.Xavier())
    net.hybridize(hybridize)
    return net


def batch(step, fault=None):
    values = np.random.RandomState(step).randn(4, 16, 4, 4)
    values[0, 0, 0, 0] = np.nan if fault == "data" else 0
    return nd.array(values)


def backward(net, step, fault=None):
    with autograd.record():
        scores = net(batch(step, fault))
        loss = (scores - 1).square().mean(axis=1)
        if fault == "gradient":  # a root at zero, so the loss is finite
            loss = loss + (net[-1].bias.data() * 0).sum().sqrt()
        if fault == "loss":  # and the gradients are finite
            loss = loss + nd.array([np.inf])
    loss.backward()
    return loss


def values_of(net):
    return [param.data().asnumpy() for param in net.collect_params().values()]


def assert_same(found, expected, tolerance=2e-5):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, equal_nan=False)


def steps_late(step, *args):
    """Calls a Trainer's `step` or a Module's `update` as an unedited script does."""
    earlier = set(late.results.unread)
    step(*args)
    return not earlier.issuperset(late.results.unread)


def calm_trainer(optimizer="sgd", adds=False, **settings):
    """A network and a Trainer under the switch, whose next step may be late."""
    net = network()
    if adds:
        net.collect_params(LEARNED).setattr("grad_req", "add")
    trainer = gluon.Trainer(net.collect_params(), optimizer, settings or None)
    for step in range(6):
        backward(net, step)
        trainer.step(4)
        if adds:
            net.collect_params().zero_grad()
    return net, trainer


class Gate(autograd.Function):
    """Its backward pass goes on only when the test lets it."""

    def __init__(self):
        super().__init__()
        self.opened, self.was_opened_in_time = threading.Event(), None

    def forward(self, x):
        return x + 0

    def backward(self, head):
        self.was_opened_in_time = self.opened.wait(20)
        return head


class Failing(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] + nd.random.normal(0, -1, out_grad[0].shape))


@mx.operator.register("failing_backward")
class FailingProperties(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Failing()
