"""Hybridized control flow gives the gradients of the same code run call by call in float64."""

import mxamp

import numpy as np
import pytest
from compiler.compiling import Formula, normal, results
from mxnet import nd

BODIES = {
    "adds an outer value": lambda F, h, x, w: F.tanh(h * w) + x,
    "adds the state": lambda F, h, x, w: h + F.tanh(x * w),
    "only adds": lambda F, h, x, w: h + x + w,
    "cannot add to a gradient": lambda F, h, x, w: F.tanh(h) * F.clip(x, -1, 1) * F.reverse(w, 0),
    "forgets the state": lambda F, h, x, w: x * w + F.zeros_like(h),
    "reshapes": lambda F, h, x, w: F.reshape(F.reshape(h * w, -1) + F.reshape(x, -1), (3, 4)),
}


def foreach(F, body, h, x, w):
    def step(item, h):
        h = body(F, h + item, x, w)
        return h, h

    steps, last = F.contrib.foreach(step, F.stack(x, w, x), h)
    return F.sum(steps, axis=0) + last


def counted(F, step, h, x):
    return F.contrib.while_loop(lambda i, _: i < 3, step, [F.zeros_like(F.sum(x)), h], 3)


def while_loop(F, body, h, x, w):
    def step(i, h):
        h = body(F, h, x, w)
        return [h], [i + 1, h]

    (steps,), (_, last) = counted(F, step, h, x)
    return F.sum(steps, axis=0) + last


def while_loop_without_outputs(F, body, h, x, w):
    return counted(F, lambda i, h: ([], [i + 1, body(F, h, x, w)]), h, x)[1][1]


def cond(F, body, h, x, w):
    return F.contrib.cond(F.sum(x * x) > 0, lambda: body(F, h, x, w), lambda: F.sin(h))


def inside(outer, inner):
    return lambda F, body, *values: outer(F, lambda F, *own: inner(F, body, *own), *values)


FLOWS = {each.__name__: each for each in (foreach, while_loop, while_loop_without_outputs, cond)}
FLOWS["foreach in foreach"] = inside(foreach, foreach)
FLOWS["while_loop in cond"] = inside(cond, while_loop)


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("flow", FLOWS)
def test_gradients(flow, body):
    def function(F, h, x, w):
        # Every input is read outside too, so that each has a gradient in the reference.
        return F.sin(FLOWS[flow](F, BODIES[body], h, x, w) / 8) + h * x * w

    inputs = [normal(3, 4, seed=seed) / 2 for seed in range(3)]
    expected = results(lambda *arrays: function(nd, *arrays), inputs, "float64")
    mxamp.init("fastest", auto=True)
    block = Formula(function)
    block.hybridize()
    for found, wanted in zip(results(block, inputs), expected):
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)
