"""Distributions, built from ONNX's uniform draws. All values here are float32."""

from __future__ import annotations

import math
import zlib

from mxamp.export.operation import Operation
from mxamp.export.operators.special import positive_log_gamma

import numpy

# A rejection sampler draws all its tries at once. The chance that every one fails is below 1e-8.
_GAMMA_TRIES, _POISSON_TRIES = 7, 14
_SMALL_RATE, _SMALL_COUNTS = 10.0, 40  # below that rate, a larger count has a chance of 1e-12


def _float(value: object) -> numpy.ndarray:
    return numpy.array(value, numpy.float32)


def uniform(op: Operation, shape: str, dtype: str = "float32") -> str:
    """From 0 up to, and without, 1. It is the sum of two draws, modulo 1.

    onnxruntime gives consecutive seeds to nodes that have none, and their draws are correlated.
    A seed of its own makes a node independent, but makes it repeat its numbers in every process.
    """
    like = op("Expand", op.typed(0, dtype), shape)
    seed = zlib.crc32(op.around.builder.unique(f"{op.node.name}_seed").encode()) >> 8
    both = op("Add", op("RandomUniformLike", like, seed=float(seed)), op("RandomUniformLike", like))
    return op("Mod", both, op.typed(1, dtype), fmod=1)


def normal(op: Operation, shape: str) -> str:
    """Box and Muller's method."""
    radius = op("Sqrt", op("Mul", exponential(op, shape), _float(2)))
    return op("Mul", radius, op("Cos", op("Mul", uniform(op, shape), _float(2 * math.pi))))


def exponential(op: Operation, shape: str) -> str:
    """Never zero, so that its logarithm is finite."""
    return op("Neg", op("Log", open_uniform(op, shape)))


def open_uniform(op: Operation, shape: str) -> str:
    return op("Clip", uniform(op, shape), _float(2**-25), _float(1 - 2**-24))


def _first_accepted(op: Operation, tries: str, is_accepted: str, fallback: str) -> str:
    first = op("ArgMax", op.cast(is_accepted, "float32"), axis=0, keepdims=1)
    chosen = op("GatherElements", op("Where", is_accepted, tries, fallback), first, axis=0)
    return op("Squeeze", chosen, [0])


def gamma(op: Operation, shape: str, alpha: str) -> str:
    """Marsaglia and Tsang's method. Below 1, a draw for alpha + 1 is scaled down."""
    is_small, all_tries = op("Less", alpha, _float(1)), op.vector(_GAMMA_TRIES, shape)
    d = op("Add", alpha, op("Where", is_small, _float(2 / 3), _float(-1 / 3)))
    z = normal(op, all_tries)
    root = op("Add", op("Div", z, op("Sqrt", op("Mul", d, _float(9)))), _float(1))
    v = op("Mul", op("Mul", root, root), root)
    # A negative v has the logarithm NaN, and so is not accepted.
    bound = op("Mul", d, op("Add", op("Sub", _float(1), v), op("Log", v)))
    bound = op("Add", bound, op("Mul", op("Mul", z, z), _float(0.5)))
    is_accepted = op("Less", op("Log", uniform(op, all_tries)), bound)
    y = op("Mul", d, _first_accepted(op, v, is_accepted, op.value(_float(1))))
    shrunk = op("Mul", y, op("Pow", uniform(op, shape), op("Reciprocal", alpha)))
    return op("Where", is_small, shrunk, y)


def poisson(op: Operation, shape: str, rate: str) -> str:
    rate = op("Expand", rate, shape)
    small = _poisson_by_table(op, shape, op("Min", rate, _float(_SMALL_RATE)))
    large = _poisson_by_rejection(op, shape, op("Max", rate, _float(_SMALL_RATE)))
    return op("Where", op("Less", rate, _float(_SMALL_RATE)), small, large)


def _poisson_by_table(op: Operation, shape: str, rate: str) -> str:
    """The number of counts whose chance of being reached is above one uniform draw."""
    counts = range(1, _SMALL_COUNTS)
    rate = op.unsqueezed(rate, -1)
    logs = op("Sub", op("Mul", op("Log", rate), _float(counts)), rate)
    chances = op("Exp", op("Sub", logs, _float([math.lgamma(k + 1) for k in counts])))
    tails = op("CumSum", chances, -1, reverse=1)
    is_reached = op("Greater", tails, op.unsqueezed(open_uniform(op, shape), -1))
    return op("ReduceSum", op.cast(is_reached, "float32"), [-1], keepdims=0)


def _poisson_by_rejection(op: Operation, shape: str, rate: str) -> str:
    """Hörmann's transformed rejection, for rates from 10 on."""

    def line(x: str, slope: float, offset: float) -> str:
        return op("Add", op("Mul", x, _float(slope)), _float(offset))

    all_tries = op.vector(_POISSON_TRIES, shape)
    b = line(op("Sqrt", rate), 2.53, 0.931)
    a = line(b, 0.02483, -0.059)
    hat = line(op("Reciprocal", op("Sub", b, _float(3.4))), 1.1328, 1.1239)
    u = op("Sub", open_uniform(op, all_tries), _float(0.5))
    edge = op("Sub", _float(0.5), op("Abs", u))
    spread = op("Mul", op("Add", op("Div", op("Add", a, a), edge), b), u)
    k = op("Floor", op("Add", op("Add", spread, _float(0.43)), rate))
    slope = op("Add", op("Div", a, op("Mul", edge, edge)), b)
    height = op("Log", op("Div", op("Mul", open_uniform(op, all_tries), hat), slope))
    # The logarithm of k's chance is a small difference of large terms, so it needs float64.
    count, mean = (op.cast(x, "float64") for x in (op("Max", k, _float(0)), rate))
    factorial = positive_log_gamma(op, op("Add", count, op.typed(1, "float64")))
    chance = op("Sub", op("Sub", op("Mul", count, op("Log", mean)), mean), factorial)
    is_below = op("Less", height, op.cast(chance, "float32"))
    is_accepted = op("And", is_below, op("GreaterOrEqual", k, _float(0)))
    return _first_accepted(op, k, is_accepted, op("Floor", rate))
