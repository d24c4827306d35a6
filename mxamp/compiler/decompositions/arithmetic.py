"""Functions of one number and of two. `mx.np` has some under names of its own."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Callable

from mxamp.compiler.programs import values as v
from mxamp.compiler.programs.fragments import Operation, decomposes
from mxamp.compiler.programs.values import Value, constant, equal, floor, sqrt, where
from mxamp.graph.attributes import Unsupported


def unary(names: str, formula: Callable[[Value], Value]) -> None:
    decomposes(*names.split())(lambda op: formula(op.input(0)))


def binary(
    formula: Callable[[Value, Value], Value], names: str, scalar: str = "", scalar_first: str = ""
) -> None:
    """The operators of two arrays, those of an array and a number, and those of the reverse."""
    decomposes(*names.split())(lambda op: formula(*op.inputs()))
    decomposes(*scalar.split())(lambda op: formula(op.input(0), constant(_scalar(op))))
    decomposes(*scalar_first.split())(lambda op: formula(constant(_scalar(op)), op.input(0)))


def _scalar(op: Operation) -> float:
    op.without_effect("is_int")  # it decides the result's dtype for an array of integers
    return op.number("scalar")


def _truth(x: Value) -> Value:
    return 1 - equal(x, 0)


unary("negative _npi_negative", operator.neg)
unary("abs _npi_absolute", abs)
unary("sign _npi_sign", v.sign)
unary("floor _npi_floor", floor)
unary("ceil _npi_ceil", lambda x: -floor(-x))
unary("square _npi_square", lambda x: x * x)
unary("sqrt _npi_sqrt", sqrt)
unary("rsqrt", lambda x: (1 / sqrt(x)).with_slope(x, -0.5 / (sqrt(x) * x)))
unary("reciprocal _npi_reciprocal", lambda x: 1 / x)
unary("exp _npi_exp", v.exp)
unary("expm1 _npi_expm1", v.expm1)
unary("log _npi_log", v.log)
unary("log2 _npi_log2", lambda x: v.log(x) / math.log(2))
unary("log10 _npi_log10", lambda x: v.log(x) / math.log(10))
unary("log1p _npi_log1p", v.log1p)
unary("erf", v.erf)
unary("logical_not", lambda x: equal(x, 0))
unary("_copy", lambda x: x)
unary("BlockGrad", Value.detach)
unary("zeros_like", lambda x: constant(0))
unary("ones_like", lambda x: constant(1))

binary(operator.add, "elemwise_add broadcast_add _npi_add", "_plus_scalar _npi_add_scalar")
binary(
    operator.sub,
    "elemwise_sub broadcast_sub _npi_subtract",
    "_minus_scalar _npi_subtract_scalar",
    "_rminus_scalar _npi_rsubtract_scalar",
)
binary(operator.mul, "elemwise_mul broadcast_mul _npi_multiply", "_mul_scalar _npi_multiply_scalar")
binary(
    operator.truediv,
    "elemwise_div broadcast_div _npi_true_divide",
    "_div_scalar _npi_true_divide_scalar",
    "_rdiv_scalar _npi_rtrue_divide_scalar",
)
binary(v.maximum, "_maximum broadcast_maximum", "_maximum_scalar")
binary(v.minimum, "_minimum broadcast_minimum", "_minimum_scalar")

_TESTS: dict[str, Callable[[Value, Value], Value]] = {
    "equal": equal,
    "not_equal": lambda a, b: 1 - equal(a, b),
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "lesser": operator.lt,
    "lesser_equal": operator.le,
    "logical_and": lambda a, b: _truth(a) * _truth(b),
    "logical_or": lambda a, b: v.maximum(_truth(a), _truth(b)),
}
for _name, _test in _TESTS.items():
    binary(_test, f"_{_name} broadcast_{_name}", f"_{_name}_scalar")


@decomposes("add_n")
def add_n(op: Operation) -> Value:
    return reduce(operator.add, op.inputs())


binary(
    v.power, "_power broadcast_power _npi_power", scalar_first="_rpower_scalar _npi_rpower_scalar"
)


@decomposes("_power_scalar", "_npi_power_scalar")
def power(op: Operation) -> Value:
    x, exponent = op.input(0), _scalar(op)
    if exponent == 0.5:
        return sqrt(x + 0)  # the sum turns -0 into 0
    if exponent in (1, 2, 3, 4):
        return reduce(operator.mul, [x] * int(exponent))
    return v.power(x, exponent)


@decomposes("clip")
def clip(op: Operation) -> Value:
    low, high = op.number("a_min"), op.number("a_max")
    if not low <= high:
        raise Unsupported("crossed bounds")
    return v.minimum(v.maximum(op.input(0), low), high)


@decomposes("where")
def where_rows(op: Operation) -> Value:
    """A vector as the condition chooses whole rows."""
    if len(op.forms[0]) == op.rank:
        return where(*op.inputs())
    op.take_dims_of(1)
    return where(op.input(0, op.dims[:1]), op.input(1), op.input(2))


@decomposes("_npi_where")
def where_broadcast(op: Operation) -> Value:
    return where(*op.inputs())


@decomposes("_contrib_div_sqrt_dim")
def divide_by_root_of_width(op: Operation) -> Value:
    return op.input(0) / sqrt(v.size(op.axes([-1])))
