"""One model's kept calls under the switch and in stock MXNet: errors, speed, and the cure."""

from __future__ import annotations

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from mxamp._mxnet import mx
from mxamp.casting import control, scope
from mxamp.casting.exclusion import Exclusion
from mxamp.casting.usage import Usage
from mxamp.diagnosis.search import needed
from mxamp.graph.running import to_numpy
from mxamp.tools.verifying.capture import Model
from mxamp.tools.verifying.replay import Replay
from mxamp.training.switch import deinit, init
from mxamp.verify.distances import relative_l2

import numpy

# Rounding flips a few ReLUs in each layer, which moves a gradient far more than an output.
USUAL_LIMITS = 0.1, 0.5
# A deep network with random weights magnifies any noise, so its limits follow what this does.
NOISE, _ROUNDINGS = 2.0**-8, 3
_SMALL_GRADIENT = 0.01  # of the median layer's; a smaller one may be all rounding noise
_SAME = 1e-4  # threads may sum in another order
_SEARCH_SECONDS = 20  # after that, the list of layers is not shortened any further
_TIMED_CALLS = 5

Arrays = dict[str, numpy.ndarray]


class Values(NamedTuple):
    outputs: Arrays
    gradients: Arrays  # by layer, since a bias before a normalisation has a true gradient of zero


class Error(NamedTuple):
    size: float
    place: str


class Errors(NamedTuple):
    output: Error
    gradient: Error | None

    @property
    def sizes(self) -> tuple[float, float]:
        return self.output.size, self.gradient.size if self.gradient else 0.0

    def are_within(self, limits: Sequence[float]) -> bool:
        return all(size <= limit for size, limit in zip(self.sizes, limits))


class Unverifiable(Exception):
    """Its message says why."""


class Comparison:
    """The switch has to be off, and is left so."""

    def __init__(self, model: Model, drops_out: bool) -> None:
        self._model, self._drops_out = model, drops_out
        self._expected = [self._values(call) for call in model.calls]
        first, call = self._expected[0], model.calls[0]
        if not first.outputs:
            raise Unverifiable("it returns no array")
        if not all(numpy.isfinite(x).any() for x in first.outputs.values() if x.size):
            raise Unverifiable("an output is not finite in float32 either")
        if _errors([first], [self._values(call)]).output.size > _SAME:
            raise Unverifiable("two float32 runs from the same seeds differ, so it keeps a state")
        disturbed = [self._values(call, noise=NOISE) for call in model.calls]
        responses = numpy.nan_to_num(_errors(self._expected, disturbed).sizes, posinf=0)
        self.limits = tuple(map(max, USUAL_LIMITS, (_ROUNDINGS * responses).tolist()))
        with self._switched_on():
            self.errors = self._errors_without(())
            one, other = (self._values(call, seed) for seed in (0, 1))
        self.is_random = _errors([one], [other]).output.size > _SAME

    def seconds(self) -> tuple[float, float]:
        """Of a forward and a backward pass in stock MXNet, and under the switch."""
        stock = self._least_seconds()
        with self._switched_on():
            own = self._least_seconds()
        return min(stock, self._least_seconds()), own

    def cure(self) -> tuple[list[str], Errors] | None:
        """Layers whose exclusion brings the errors within the limits, and the errors then."""

        @cache
        def trial(names: frozenset[str]) -> Errors:
            return self._errors_without(sorted(names))

        def cures(names: Sequence[str]) -> bool:
            return trial(frozenset(names)).are_within(self.limits)

        with self._switched_on():
            names = next(filter(cures, self._suspects()), None)
            if names is None:
                return None
            deadline = time.monotonic() + _SEARCH_SECONDS
            fewest = needed(lambda some: time.monotonic() < deadline and cures(some), [], names)
            fewest = [name for name in names if name in fewest]
            return fewest, trial(frozenset(fewest))

    def _suspects(self) -> list[list[str]]:
        usage = scope.thread.observer = Usage()
        try:
            self._values(self._model.calls[0])
        finally:
            scope.thread.observer = None
        products = [name for name, layer in usage.layers.items() if layer.multiplications]
        return [names for names in (products, list(usage.layers), ["*"]) if names]

    @contextmanager
    def _switched_on(self) -> Iterator[None]:
        policy = self._model.policy
        assert policy is not None
        init(policy.dtype, auto=True)  # type: ignore[arg-type]
        scope.process.policy = policy  # with the script's own lists of operators
        try:
            with control.excluding(*self._model.exclusions):
                yield
        finally:
            deinit()

    def _errors_without(self, names: Sequence[str]) -> Errors:
        with control.excluding(Exclusion(names)):
            return _errors(self._expected, [self._values(call) for call in self._model.calls])

    def _values(self, call: Replay, seed: int = 0, noise: float = 0) -> Values:
        with call.prepared(self._drops_out, noise) as run:
            for set_seed in (mx.random.seed, numpy.random.seed, random.seed):
                set_seed(seed)
            outputs, gradients = run()
            layers = defaultdict(list)
            for name, gradient in gradients.items():
                layers[name.rpartition("_")[0] or name].append(to_numpy(gradient).ravel())
            return Values(
                {name: to_numpy(output) for name, output in outputs.items()},
                {name: numpy.concatenate(parts) for name, parts in layers.items()},
            )

    def _least_seconds(self) -> float:
        times = []
        with self._model.calls[0].prepared(drops_out=True, noise=0) as run:
            for _ in range(_TIMED_CALLS):
                start = time.perf_counter()
                run()
                mx.nd.waitall()
                times.append(time.perf_counter() - start)
        return min(times)


def _errors(expected: Sequence[Values], found: Sequence[Values]) -> Errors:
    outputs, gradients = [], []
    for right, own in zip(expected, found):
        # By position, since tracing a block again may number its operators anew.
        pairs = zip(right.outputs.values(), own.outputs.values())
        outputs += [Error(relative_l2([pair]), name) for name, pair in zip(right.outputs, pairs)]
        norms = {name: float(numpy.linalg.norm(x)) for name, x in right.gradients.items()}
        finite = list(filter(math.isfinite, norms.values())) or [0]
        least = _SMALL_GRADIENT * float(numpy.median(finite))
        for name, norm in norms.items():
            error = relative_l2([(right.gradients[name], own.gradients[name])])
            if norm < least and math.isfinite(error):
                error *= (norm or 1) / least
            gradients.append(Error(error, name))
    return Errors(max(outputs), max(gradients, default=None))
