"""Whether two runtimes draw from one distribution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypedDict

from mxamp.graph.ir import Node

import numpy

Draw = Callable[[], Sequence[numpy.ndarray]]  # one run of a random operator

_VALUES = 20_000  # from each runtime
_FEWEST_RUNS, _MOST_RUNS = 16, 2000
_CRITICAL_VALUE = 3.2  # of the Kolmogorov-Smirnov test; a right sampler fails once in 4e8 times


class DrawCheck(TypedDict):
    """One kind of draw in both runtimes, with the parameters that the samples gave it."""

    layer: str
    op: str
    distance: float
    limit: float
    passed: bool


def compare_draws(node: Node, original: Draw, other: Draw) -> DrawCheck:
    outputs = original()
    size = min(outputs[0].size, _VALUES)
    runs = min(max(_VALUES // size, _FEWEST_RUNS), _MOST_RUNS)
    expected, found = (
        numpy.stack([numpy.hstack([x.ravel()[:size] for x in draw()]) for _ in range(runs)])
        for draw in (original, other)
    )
    distance, limit = (
        _rank_distance(expected, found),
        _CRITICAL_VALUE * math.sqrt(2 / (runs * size)),
    )
    passed = distance <= limit
    return {
        "layer": node.name,
        "op": node.op,
        "distance": distance,
        "limit": limit,
        "passed": passed,
    }


def _rank_distance(first: numpy.ndarray, second: numpy.ndarray) -> float:
    """The Kolmogorov-Smirnov distance of two sets of runs, one run a row.

    Each column has a distribution of its own, so the values are ranked within their column.
    """
    values = numpy.concatenate([first, second]).astype(float)
    # Ties, and values that differ only in their rounding, have to fall in a random order.
    noise = numpy.random.default_rng(0).uniform(-1, 1, values.shape)
    with numpy.errstate(invalid="ignore"):
        jittered = values * (1 + 1e-5 * noise)
    is_from_first = numpy.lexsort((noise, jittered), axis=0) < len(first)
    surplus = numpy.cumsum(2 * is_from_first.mean(axis=1) - 1)
    return float(abs(surplus).max() / len(first))
