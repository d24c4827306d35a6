"""The arithmetic of `mx.np`. It mixes dtypes and has booleans, and is otherwise the classic one."""

from __future__ import annotations

import math

from mxamp.export.operation import Operand, Operation
from mxamp.export.operators.elementwise import BINARY, UNARY, Binary, Unary, of_one, of_two
from mxamp.export.registry import translates

import numpy

_UNNAMED_IN_NUMPY = "abs relu sigmoid softsign erf rsqrt rcbrt round"
_UNARY = {
    **{f"_npi_{name}": name for name in UNARY if name not in _UNNAMED_IN_NUMPY.split()},
    **{"_npi_absolute": "abs", "_npx_relu": "relu", "_npx_sigmoid": "sigmoid"},
}


@translates(*_UNARY)
def unary(op: Operation) -> str:
    return of_one(op, _UNARY[op.node.op])


def _is_infinite(op: Operation, x: str) -> str:
    return op("Equal", op("Abs", x), math.inf)


_TESTS: dict[str, Unary] = {
    "_npi_isnan": lambda op, x: op("Not", op("Equal", x, x)),
    "_npi_isinf": _is_infinite,
    "_npi_isfinite": lambda op, x: op("Less", op("Abs", x), math.inf),
    "_npi_isposinf": lambda op, x: op("Equal", x, math.inf),
    "_npi_isneginf": lambda op, x: op("Equal", x, -math.inf),
}


@translates(*_TESTS)
def test_of_values(op: Operation) -> str:
    op.compute_in("float64" if op.dtypes[0] == "float64" else "float32")
    return _TESTS[op.node.op](op, op.x)


@translates("_npi_nan_to_num")
def nan_to_num(op: Operation) -> str:
    op.without_effect("copy", "nan", "posinf", "neginf")  # an integer has nothing to replace
    if "float" not in op.dtype:
        return op.x
    y, largest = op.x, float(numpy.finfo(op.dtype).max)
    for key, default in (("nan", 0.0), ("posinf", largest), ("neginf", -largest)):
        value = op.number(key) if op.text(key) else default
        y = op("Where", _TESTS[f"_npi_is{key}"](op, op.x), value, y)
    return y


@translates("_npi_around")
def around(op: Operation) -> str:
    decimals = op.integer("decimals")
    if "float" not in op.dtype and decimals >= 0:
        return op.x
    op.compute_in(op.dtype if "float" in op.dtype else "float64")
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    y = op.x
    for kind in (*[there] * abs(decimals), "Round", *[back] * abs(decimals)):  # as MXNet rounds
        y = op(kind, y) if kind == "Round" else op(kind, y, 10.0)
    return op.as_output(y)


def _copysign(op: Operation, a: Operand, b: Operand) -> str:
    size = op("Abs", a)
    return op("Where", op("GreaterOrEqual", b, 0.0), size, op("Neg", size))


def _arctan2(op: Operation, y: Operand, x: Operand) -> str:
    angle = op("Where", op("Equal", y, 0.0), 0.0, op("Atan", op("Div", y, x)))
    return op("Where", op("Less", x, 0.0), op("Add", angle, _copysign(op, math.pi, y)), angle)


_RENAMED = {"sub": "subtract", "mul": "multiply", "div": "true_divide", "lesser": "less"}
_RENAMED["lesser_equal"] = "less_equal"
_CLASSIC_ONLY = ("maximum", "minimum", "logical_and", "logical_or", "logical_xor")
_BINARY: dict[str, Binary] = {
    **{_RENAMED.get(name, name): f for name, f in BINARY.items() if name not in _CLASSIC_ONLY},
    "copysign": _copysign,
    "arctan2": _arctan2,
    "ldexp": lambda op, a, b: op("Mul", a, op("Pow", 2.0, b)),
}
_SCALAR_FIRST = ("subtract", "true_divide", "power", "mod", "arctan2", "ldexp")


@translates(*(f"_npi_{name}" for name in _BINARY))
def binary(op: Operation) -> str:
    common = numpy.result_type(*op.dtypes).name if op.dtype == "bool" else op.dtype
    op.compute_in(common)
    return of_two(op, _BINARY[op.node.op.removeprefix("_npi_")])


@translates(
    *(f"_npi_{name}_scalar" for name in _BINARY if name not in ("hypot", "copysign")),
    *(f"_npi_r{name}_scalar" for name in _SCALAR_FIRST),
)
def with_scalar(op: Operation) -> str:
    op.without_effect("is_int")  # it decides the result's dtype, which is inferred
    name, scalar = op.node.op.removeprefix("_npi_").removesuffix("_scalar"), op.number("scalar")
    if op.dtype != "bool":
        op.compute_in(op.dtype)
    elif "float" not in op.dtypes[0] and not scalar.is_integer():
        op.compute_in("float64")
    return of_two(op, _BINARY.get(name) or _BINARY[name[1:]], scalar, name not in _BINARY)


@translates("_npi_where", "_npi_where_lscalar", "_npi_where_rscalar", "_npi_where_scalar2")
def where(op: Operation) -> str:
    work = op.dtype if "float" in op.dtype or op.dtype == "int64" else "int32"
    op.compute_in(work, first=1)
    choices: list[Operand] = [*op.inputs[1:]]
    if op.node.op.endswith("scalar2"):
        choices = [op.typed(op.number(key), work) for key in "xy"]
    elif op.node.op.endswith("scalar"):
        choices.insert(int("rscalar" in op.node.op), op.typed(op.number("scalar"), work))
    y = op("Where", op.cast(op.x, "bool"), *choices)
    return y if work == op.dtype else op.cast(y)
