"""The circular and hyperbolic functions, and their inverses.

A slope is given where that of the formula would be infinite or zero for no reason.
"""

from __future__ import annotations

import math

from mxamp.compiler.decompositions.arithmetic import unary
from mxamp.compiler.programs.values import (
    Value,
    arctan,
    cos,
    exp,
    expm1,
    log,
    log1p,
    sign,
    sin,
    sqrt,
    where,
)

_HUGE = 1e9  # beside its square, 1 is nothing


def tan(x: Value) -> Value:
    y = sin(x) / cos(x)
    return y.with_slope(x, 1 + y * y)


def _cosine_of_arcsin(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


def arcsin(x: Value) -> Value:
    return arctan(x / _cosine_of_arcsin(x)).with_slope(x, 1 / _cosine_of_arcsin(x))


def arccos(x: Value) -> Value:
    return (2 * arctan(sqrt((1 - x) / (1 + x)))).with_slope(x, -1 / _cosine_of_arcsin(x))


def _half_growth(x: Value) -> Value:
    """e^|x| / 2, which is finite a little further than e^|x|."""
    root = exp(0.5 * abs(x))
    return (0.5 * root) * root


def _sinh(x: Value) -> Value:
    growth = expm1(abs(x))
    return sign(x) * where(abs(x) > 20, _half_growth(x), 0.5 * (growth + growth / (growth + 1)))


def _cosh(x: Value) -> Value:
    return _half_growth(x) + 0.25 / _half_growth(x)


def arcsinh(x: Value) -> Value:
    size = abs(x)
    root = where(size > _HUGE, size, sqrt(1 + x * x))
    y = where(size > _HUGE, log(size) + math.log(2), log1p(size + x * x / (1 + root)))
    return (sign(x) * y).with_slope(x, 1 / root)


def arccosh(x: Value) -> Value:
    root = sqrt(x - 1) * sqrt(x + 1)
    y = where(x > _HUGE, log(x) + math.log(2), log1p((x - 1) + root))
    return y.with_slope(x, 1 / sqrt((x - 1) * (x + 1)))


def arctanh(x: Value) -> Value:
    return (0.5 * (log1p(x) - log1p(-x))).with_slope(x, 1 / ((1 - x) * (1 + x)))


unary("sin _npi_sin", sin)
unary("cos _npi_cos", cos)
unary("tan _npi_tan", tan)
unary("arcsin _npi_arcsin", arcsin)
unary("arccos _npi_arccos", arccos)
unary("arctan _npi_arctan", arctan)
unary("sinh _npi_sinh", lambda x: _sinh(x).with_slope(x, _cosh(x)))
unary("cosh _npi_cosh", lambda x: _cosh(x).with_slope(x, _sinh(x)))
unary("arcsinh _npi_arcsinh", arcsinh)
unary("arccosh _npi_arccosh", arccosh)
unary("arctanh _npi_arctanh", arctanh)
unary("degrees _npi_degrees", lambda x: x * math.degrees(1))
unary("radians _npi_radians", lambda x: x * math.radians(1))
