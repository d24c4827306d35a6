"""Pointwise functions, products and reductions."""

from __future__ import annotations

import operator
import re
from functools import reduce
from typing import Callable

from mxamp.export.torch.program import (
    Code,
    Number,
    Numbers,
    Value,
    as_tuple,
    listed,
    literal,
    numbers,
    per_axis,
    short_float,
)
from mxamp.export.torch.steps import Step, writes
from mxamp.graph.attributes import Unsupported

import numpy

_NAMED_ALIKE = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Reciprocal Round Sigmoid "
    "Sign Sin Sinh Sqrt Tan Tanh"
)
_UNARY = {
    **{name: f"torch.{name.lower()}({{x}})" for name in _NAMED_ALIKE.split()},
    **{name: f"F.{name.lower()}({{x}})" for name in ("Relu", "Selu", "Softplus", "Softsign")},
    "Identity": "{x}",
    "Neg": "(-{x})",
    "Not": "(~{x})",
    "Elu": "F.elu({x}, {alpha})",
    "LeakyRelu": "F.leaky_relu({x}, {alpha})",
    "HardSigmoid": "({alpha} * {x} + {beta}).clamp(0, 1)",
    "Softmax": "F.softmax({x}, dim={axis})",
    "LogSoftmax": "F.log_softmax({x}, dim={axis})",
    "LRN": "F.local_response_norm({x}, {size}, {alpha}, {beta}, {bias})",
}
_INFIX = {"Add": "+", "Sum": "+", "Sub": "-", "Mul": "*", "Div": "/", "Pow": "**", "Mod": "%"}
_TESTS = {"Equal": "==", "Less": "<", "LessOrEqual": "<=", "Greater": ">", "GreaterOrEqual": ">="}
_TESTS.update(And="&", Or="|", Xor="^")
_CASTS = {"float32": "float", "float64": "double", "int64": "long", "int32": "int", "bool": "bool"}
_REDUCTIONS = {
    "ReduceSum": "{x}.sum({axes})",
    "ReduceMean": "{x}.mean({axes})",
    "ReduceMax": "{x}.amax({axes})",
    "ReduceMin": "{x}.amin({axes})",
    "ReduceSumSquare": "{x}.square().sum({axes})",
    "ReduceL1": "{x}.abs().sum({axes})",
    "ReduceL2": "torch.linalg.vector_norm({x}, 2, {axes})",
}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1}
_ON_NUMBERS: dict[str, tuple[str, Callable[..., Number]]] = {
    "Add": ("({} + {})", operator.add),
    "Sub": ("({} - {})", operator.sub),
    "Mul": ("({} * {})", operator.mul),
    "Div": ("({} // {})", operator.floordiv),  # extents are not negative
    "Mod": ("({} % {})", operator.mod),
    "Min": ("min({}, {})", min),
    "Max": ("max({}, {})", max),
}


@writes(*_UNARY)
def unary(step: Step) -> str:
    attrs = {k: short_float(v) if isinstance(v, float) else v for k, v in step.attrs.items()}
    return _UNARY[step.op].format(x=step.x, **{k: literal(v) for k, v in attrs.items()})


def _is_exact(value: Value) -> bool:
    """Whether Python's numbers and float32 agree on its products with an extent."""
    return isinstance(value, Numbers) and all(
        isinstance(each, str) or float(each * 256).is_integer() for each in value.items
    )


def _of_numbers(step: Step) -> Numbers:
    form, function = _ON_NUMBERS[step.op]
    first, second = map(numbers, step.inputs)

    def one(a: Number, b: Number) -> Number:
        if not (isinstance(a, str) or isinstance(b, str)):
            return function(a, b)
        return a if b == _NEUTRAL.get(step.op) else form.format(a, literal(b))

    count = max(len(first), len(second))
    items = map(one, first * (count // len(first)), second * (count // len(second)))
    return Numbers(tuple(items), max(each.rank for each in step.inputs), step.dtype)


def _pointwise(step: Step, text: str, dtype: str | None = None) -> Code:
    return step.result(text, max(each.rank for each in step.inputs), dtype)


def _operands(step: Step) -> list[str]:
    """Python's numbers serve beside a tensor that has all of the result's axes."""
    rank = max(each.rank for each in step.inputs)
    texts = list(map(step.program.operand, step.inputs))
    if all(isinstance(each, Numbers) or each.rank < rank for each in step.inputs):
        place = [each.rank for each in step.inputs].index(rank)
        texts[place] = step.code(place).text
    return texts


@writes(*_INFIX, "Min", "Max")
def binary(step: Step) -> Value:
    is_whole = "float" not in step.dtype
    if (
        step.op in _ON_NUMBERS
        and (is_whole or step.op == "Mul")
        and all(map(_is_exact, step.inputs))
    ):
        return _of_numbers(step)
    if step.op in ("Min", "Max"):
        a, b = sorted(step.inputs, key=lambda each: isinstance(each, Numbers))
        x, bound = step.program.code(a), "max" if step.op == "Min" else "min"
        if isinstance(b, Numbers) and b.rank == 0:
            return _pointwise(step, f"{x}.clamp({bound}={step.program.operand(b)})")
        return _pointwise(step, f"torch.{step.op.lower()}imum({x}, {step.program.code(b)})")
    if step.attrs.get("fmod"):
        return _pointwise(step, f"torch.fmod({listed(step.codes())})")
    if step.op == "Div" and is_whole:
        return _pointwise(step, f"torch.div({listed(step.codes())}, rounding_mode='trunc')")
    return _pointwise(step, "({})".format(f" {_INFIX[step.op]} ".join(_operands(step))))


@writes(*_TESTS)
def test(step: Step) -> Code:
    return _pointwise(step, "({})".format(f" {_TESTS[step.op]} ".join(_operands(step))), "bool")


def fill(step: Step, place: int, beside: int) -> str:
    """The lowest float32 stands for that of whatever dtype autocast gives the tensor beside it."""
    value = step.inputs[place]
    if isinstance(value, Numbers) and value.items == (float(numpy.finfo("float32").min),):
        return f"torch.finfo({step.named(beside)}.dtype).min"
    return step.program.operand(value)


@writes("Where")
def where(step: Step) -> Code:
    otherwise, dtype = fill(step, 2, 1), step.inputs[1].dtype
    first = step.program.operand(step.inputs[1])
    if dtype not in ("float32", "int64") and isinstance(step.inputs[1], Numbers):
        first = step.code(1).text
    return _pointwise(step, f"torch.where({step.x}, {first}, {otherwise})", dtype)


@writes("Clip")
def clip(step: Step) -> str:
    return f"{step.x}.clamp({listed(map(step.program.operand, step.inputs[1:]))})"


@writes("Cast")
def cast(step: Step) -> Value:
    value, dtype = step.inputs[0], step.attrs["to"].name
    if dtype == value.dtype:
        return value
    if isinstance(value, Numbers) and _is_exact(value) and dtype in ("float32", "int64"):
        form, kind = ("{}", float) if dtype == "float32" else ("int({})", int)
        items = (form.format(x) if isinstance(x, str) else kind(x) for x in value.items)
        return Numbers(tuple(items), value.rank, dtype)
    method = f"{_CASTS[dtype]}()" if dtype in _CASTS else f"to(torch.{dtype})"
    return step.result(f"{step.x}.{method}", dtype=dtype)


@writes("MatMul")
def matmul(step: Step) -> Code:
    a, b = step.codes()
    return step.result(f"({a} @ {b})", max(a.rank, b.rank) - (min(a.rank, b.rank) == 1))


@writes("Einsum")
def einsum(step: Step) -> Code:
    equation = step.attrs["equation"]
    if not re.fullmatch(r"[a-z,]*->[a-z]*", equation):
        raise Unsupported("an equation that does not name every axis")
    rank = len(equation.partition("->")[2])
    return step.result(f"torch.einsum({equation!r}, {listed(step.codes())})", rank)


@writes(*_REDUCTIONS, "ReduceProd")
def reduction(step: Step) -> Code:
    given = numbers(step.inputs[1]) if step.inputs[1:] else step.attrs.get("axes", range(step.rank))
    axes, keeps = sorted(axis % step.rank for axis in given), step.attrs.get("keepdims", 1)
    keepdim = ", keepdim=True" * keeps
    if step.op == "ReduceProd":  # it takes one axis at a time
        text = reduce(lambda x, axis: f"{x}.prod({axis}{keepdim})", axes[::-1], step.x.text)
    else:
        text = _REDUCTIONS[step.op].format(x=step.x, axes=per_axis(axes) + keepdim)
    if "float" not in step.dtype:  # PyTorch sums integers in int64
        text += f".to(torch.{step.dtype})"
    return step.result(text, step.rank - len(axes) * (not keeps))


@writes("GlobalAveragePool")
def global_mean(step: Step) -> str:
    return f"{step.x}.mean({as_tuple(range(2, step.rank))}, keepdim=True)"


@writes("ArgMax", "ArgMin")
def arg_extreme(step: Step) -> Code:
    keeps = step.attrs.get("keepdims", 1)
    text = f"{step.x}.{step.op.lower()}({step.attrs['axis']}{', keepdim=True' * keeps})"
    return step.result(text, step.rank - (not keeps), "int64")


@writes("CumSum")
def cumsum(step: Step) -> str:
    dtype = "" if "float" in step.dtype else f", dtype=torch.{step.dtype}"
    return f"{step.x}.cumsum({listed(numbers(step.inputs[1]))}{dtype})"


@writes("TopK")
def top(step: Step) -> list[Value]:
    values, places = step.program.token(), step.program.token()
    smallest = ", largest=False" * (not step.attrs.get("largest", 1))
    text = (
        f"{step.x}.topk({listed(numbers(step.inputs[1]))}, {step.attrs.get('axis', -1)}{smallest})"
    )
    step.program.assign(f"{values}, {places}", text)
    return [step.result(values), step.result(places, dtype="int64")]
