"""Judging each result of a run by itself, against stock MXNet's single calls.

MXNet's graphs and its oneDNN kernels have faults of their own. Single calls in float64 use neither.
Each step is repeated from the weights that the run had before it, so differences do not build up.

Rounding alone can move a result far: it may flip a ReLU, and a bias before a norm has a gradient
of pure noise. So a result that misses the tolerance gets a second look. The reference is run again
with noise on every weight and operator, and the result may be off by a few times what that moves
it. Each draw is used with both signs, so a value that lies on a kink is sure to cross it.
"""

from typing import NamedTuple

import mxnet as mx
import numpy as np
from programs.forms import LEARNING_RATE
from programs.model import is_statistic
from programs.running import changes_of_statistics, named


class Precision(NamedTuple):
    tolerance: float  # relative to the norm of the result
    noise: float  # relative to each value


FLOAT32, BFLOAT16 = Precision(1e-4, 2**-16), Precision(0.03, 2**-8)
_DRAWS, _MARGIN = 2, 3
_ONLY_IN_FLOAT32 = ("InstanceNorm", "interleaved_matmul")


class _Operators:
    """MXNet's operators in float64, with noise on their results and so on their gradients too."""

    def __init__(self, operators, disturbed):
        self._operators, self._disturbed = operators, disturbed

    def __getattr__(self, name):
        found = getattr(self._operators, name)
        if not callable(found):
            return _Operators(found, self._disturbed)

        if name in ("cond", "while_loop"):
            return found

        def call(*inputs, **attrs):
            if not name.startswith(_ONLY_IN_FLOAT32):
                return self._disturbed(found(*inputs, **attrs))
            result = found(*(mx.nd.cast(x, "float32") for x in inputs), **attrs)
            return self._disturbed(mx.nd.cast(result, "float64"))

        return call


def _array(values):
    return mx.nd.array(values, dtype="float64")


def _reference(model, record, noise=0.0, draw=0):
    random = np.random.default_rng(draw)

    def factors(shape):
        return _array(random.uniform(-1, 1, shape) * noise + 1)

    def disturbed(x):
        if isinstance(x, list):
            return [disturbed(each) for each in x]
        return x * factors(x.shape) if noise else x

    params, results, sums = model.collect_params(), {}, {}
    for name, x in record.values.items():
        params[name].set_data(_array(x) if is_statistic(name) else disturbed(_array(x)))
    arrays = {name: param.data() for name, param in params.items()}
    for i, (data, heads) in enumerate(record.batches):
        x = _array(data)
        x.attach_grad()
        with mx.autograd.pause() if heads is None else mx.autograd.record():
            outputs = model.outputs(mx.nd, x, arrays, _Operators(mx.nd, disturbed))
        if heads is None:
            return named(i, outputs)
        mx.autograd.backward(outputs, [_array(head) for head in heads])
        results.update(named(i, outputs, x.grad.asnumpy()))
        for name in model.trained_names():
            sums[name] = sums.get(name, 0) + params[name].grad().asnumpy()
    after = {name: x.asnumpy() for name, x in arrays.items() if is_statistic(name)}
    return {**results, **sums, **changes_of_statistics(record.values, after)}


def _norm(x):
    return np.sqrt(np.square(x, dtype=np.float64).sum())


def _wrong_results(model, record, precision):
    expected = _reference(model, record)
    errors = {name: _norm(x - expected[name]) for name, x in record.results.items()}
    allowed = {name: precision.tolerance * _norm(expected[name]) for name in errors}
    for draw in range(_DRAWS):
        if all(errors[name] <= allowed[name] for name in errors):
            break
        for sign in (1, -1):
            noisy = _reference(model, record, sign * precision.noise, draw)
            for name in errors:
                allowed[name] = max(allowed[name], _MARGIN * _norm(noisy[name] - expected[name]))
    for name, error in errors.items():
        if not error <= allowed[name]:
            size = _norm(expected[name])
            yield f"{name} is off by {error:.3g} in {size:.3g}, where {allowed[name]:.3g} may be"


def _wrong_updates(record):
    for name, before in record.values.items():
        change = record.results.get(name, 0)
        change = change if is_statistic(name) else -LEARNING_RATE * np.clip(change, -1, 1)
        if not np.allclose(record.values_after[name], before + change, rtol=1e-5, atol=1e-6):
            yield f"{name} did not change by its gradient"


def faults(program, records, precision):
    """A line for each wrong result. mxamp has to be off."""
    model = program.model()
    model.cast("float64")
    model.initialize("zeros")
    return [
        f"{record.title}: {fault}"
        for record in records
        for fault in (*_wrong_results(model, record, precision), *_wrong_updates(record))
    ]
