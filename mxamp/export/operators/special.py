"""The gamma function and the inverse of erf. ONNX has neither, so they are series in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

from mxamp.export.operation import Operation
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported

import numpy

_SHIFT = 6  # from which on Stirling's series is good to 1e-10
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
_LAST_TAIL = 4.1  # sqrt(-log(1 - x * x)) for the last float32 below 1


def _double(value: float) -> numpy.ndarray:
    return numpy.array(value, numpy.float64)


def _polynomial(op: Operation, x: str, coefficients: Sequence[float]) -> str:
    result = op.value(_double(coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        result = op("Add", op("Mul", result, x), _double(coefficient))
    return result


def positive_log_gamma(op: Operation, x: str) -> str:
    """For positive, finite float64 values."""
    product = x
    for step in range(1, _SHIFT):
        product = op("Mul", product, op("Add", x, _double(step)))
    z = op("Add", x, _double(_SHIFT))
    series = op("Div", _polynomial(op, op("Div", _double(1), op("Mul", z, z)), _STIRLING), z)
    leading = op("Sub", op("Mul", op("Sub", z, _double(0.5)), op("Log", z)), z)
    stirling = op("Add", op("Add", leading, series), _double(math.log(2 * math.pi) / 2))
    return op("Sub", stirling, op("Log", product))


@translates("gammaln", "gamma")
def gamma_function(op: Operation) -> str:
    """Below zero, by the reflection gamma(x) gamma(1 - x) = pi / sin(pi x)."""
    op.compute_in("float64")
    is_negative, rest = op("Less", op.x, 0.0), op("Sub", op.x, op("Round", op.x))
    direct = positive_log_gamma(op, op("Where", is_negative, op("Sub", 1.0, op.x), op.x))
    sine = op("Abs", op("Sin", op("Mul", rest, math.pi)))  # exactly zero at a pole
    reflected = op("Sub", op("Log", op("Div", math.pi, sine)), direct)
    y = op("Where", is_negative, reflected, direct)
    y = op("Where", op("Equal", op("Abs", op.x), math.inf), math.inf, y)
    if op.node.op == "gamma":
        sign = op("Sign", op("Sin", op("Mul", op.x, math.pi)))
        sign = op("Where", op("Equal", rest, 0.0), math.nan, sign)
        y = op("Mul", op("Exp", y), op("Where", is_negative, sign, 1.0))
    return op.cast(y)


@cache
def _erfinv_coefficients() -> list[float]:
    """erfinv(x) / x is smooth in sqrt(-log(1 - x * x)). This fits it to 1e-7, for -1 to 1."""

    def quotient(places: numpy.ndarray) -> numpy.ndarray:
        x = numpy.sqrt(-numpy.expm1(-(((places + 1) / 2 * _LAST_TAIL) ** 2)))
        return numpy.array([NormalDist().inv_cdf((1 + v) / 2) for v in x]) / math.sqrt(2) / x

    chebyshev = numpy.polynomial.chebyshev
    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(quotient, 24)))


@translates("erfinv")
def erfinv(op: Operation) -> str:
    if op.dtype == "float64":
        raise Unsupported("float64")
    op.compute_in("float64")
    rest = op("Sub", 1.0, op("Mul", op.x, op.x))
    place = op("Sub", op("Mul", op("Sqrt", op("Neg", op("Log", rest))), 2 / _LAST_TAIL), 1.0)
    quotient = _polynomial(op, place, _erfinv_coefficients())
    return op.cast(op("Mul", op.x, op("Where", op("Equal", rest, 0.0), math.inf, quotient)))
