"""Running a function of arrays as a compiled graph, and by stock MXNet's single calls."""

import mxamp
from mxamp.compiler.rules import compiled

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from support import operators_run, values_of


@pytest.fixture
def compile_everything(monkeypatch):
    """Whatever decomposes is compiled, however small or quick it is, in float32."""
    monkeypatch.setattr(compiled, "_gain", lambda *_: compiled.WORTHWHILE)
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")


class Formula(gluon.HybridBlock):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def hybrid_forward(self, F, *inputs):
        return self.function(F, *inputs)


def results(function, inputs, dtype="float32", heads=None):
    """The outputs, and then the gradients of the float inputs under seeded head gradients."""
    make = mx.np.array if mx.is_np_array() else mx.nd.array
    arrays = [make(x, dtype=dtype if x.dtype.kind == "f" else x.dtype) for x in inputs]
    floats = [array for array, x in zip(arrays, inputs) if x.dtype.kind == "f"]
    for array in floats:
        array.attach_grad()
        array.grad[:] = 7 if isinstance(function, Formula) else 0  # a graph writes every gradient
    with autograd.record():
        outputs = function(*arrays)
    outputs = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
    dice = np.random.RandomState(1)
    heads = heads or [
        (dice.uniform(0.5, 1.5, y.shape) * dice.choice([-1, 1], y.shape)).astype("float32")
        for y in outputs
    ]
    autograd.backward(outputs, [make(head, dtype=dtype) for head in heads])
    return [*map(values_of, outputs), *(values_of(array.grad) for array in floats)]


def by_single_calls(function, inputs, dtype="float32"):
    return results(lambda *arrays: function(mx.nd, *arrays), inputs, dtype)


def by_compiler(function, inputs, **hybridizing):
    """The results, and the operators that ran."""
    block = Formula(function)
    block.hybridize(**{"inline_limit": 0, **hybridizing})
    with mxamp.autocast("fastest"), operators_run() as ran:
        return results(block, inputs), ran


def assert_close(found, expected, tolerance=1e-5):
    """Relative to each value, or to the typical one where terms have cancelled."""
    assert len(found) == len(expected)
    for number, (a, b) in enumerate(zip(found, expected)):
        finite = np.abs(b[np.isfinite(b)])
        floor = tolerance * np.sqrt(np.mean(finite**2)) if finite.size else 0
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, tolerance, floor, err_msg=f"result {number}")


def normal(*shape, seed=0):
    return np.random.RandomState([seed, *shape]).randn(*shape).astype("float32")
