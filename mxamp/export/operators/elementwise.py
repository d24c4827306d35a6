"""Arithmetic, comparisons, activation functions, casts and copies."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import Callable

from mxamp.export.operation import Operand, Operation
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported

import numpy

Unary = Callable[[Operation, str], str]
Binary = Callable[[Operation, Operand, Operand], str]


def _plain(name: str) -> Unary:
    return lambda op, x: op(name, x)


def _is_true(op: Operation, x: Operand) -> str:
    return op.cast(op.value(x), "bool")


def _with_sign(op: Operation, x: str, magnitude: str) -> str:
    return op("Mul", op("Sign", x), magnitude)


def _truncate(op: Operation, x: str) -> str:
    return _with_sign(op, x, op("Floor", op("Abs", x)))


def round_half_away(op: Operation, x: str) -> str:
    """Halves go away from zero, where ONNX's Round takes them to the even number."""
    whole = _truncate(op, x)
    is_up = op("GreaterOrEqual", op("Abs", op("Sub", x, whole)), 0.5)
    return op("Where", is_up, op("Add", whole, op("Sign", x)), whole)


def _rint(op: Operation, x: str) -> str:
    """MXNet takes halves down."""
    low = op("Floor", x)
    return op("Where", op("LessOrEqual", op("Sub", x, low), 0.5), low, op("Ceil", x))


def _log1p(op: Operation, x: str) -> str:
    """The quotient makes up for the rounding of 1 + x."""
    u = op("Add", x, 1.0)
    corrected = op("Mul", op("Log", u), op("Div", x, op("Sub", u, 1.0)))
    is_itself = op("Or", op("Equal", u, 1.0), op("Equal", u, math.inf))
    return op("Where", is_itself, x, corrected)


def _expm1(op: Operation, x: str) -> str:
    """By tanh, which keeps the digits of a small result."""
    return op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1.0))


def cube_root(op: Operation, x: str) -> str:
    return _with_sign(op, x, op("Pow", op("Abs", x), 1 / 3))


_NAMED_ALIKE = (
    "abs ceil cos cosh erf exp floor log reciprocal relu sigmoid sign sin sinh softsign sqrt "
    "tan tanh"
)
UNARY: dict[str, Unary] = {
    **{name: _plain(name.title()) for name in _NAMED_ALIKE.split()},
    **{f"arc{name}": _plain(f"A{name}") for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "negative": _plain("Neg"),
    "square": lambda op, x: op("Mul", x, x),
    "rsqrt": lambda op, x: op("Reciprocal", op("Sqrt", x)),
    "cbrt": cube_root,
    "rcbrt": lambda op, x: op("Reciprocal", cube_root(op, x)),
    "log2": lambda op, x: op("Div", op("Log", x), math.log(2)),
    "log10": lambda op, x: op("Div", op("Log", x), math.log(10)),
    "log1p": _log1p,
    "expm1": _expm1,
    "degrees": lambda op, x: op("Mul", x, 180 / math.pi),
    "radians": lambda op, x: op("Mul", x, math.pi / 180),
    "trunc": _truncate,
    "fix": _truncate,
    "round": round_half_away,
    "rint": _rint,
    "logical_not": lambda op, x: op.cast(op("Not", _is_true(op, x))),
}


_ROUNDINGS = ("ceil", "floor", "trunc", "fix", "round", "rint")
_EXACT_ON_INTEGERS = ("abs", "negative", "sign", "square", "relu", "logical_not")
_STRAIGHT_THROUGH = {"_contrib_round_ste": "round", "_contrib_sign_ste": "sign"}


def _widen_small_integers(op: Operation) -> None:
    """Runtimes have little arithmetic for them. Casting the result back wraps it as MXNet does."""
    if op.dtypes[0] in ("bool", "int8", "uint8"):
        op.compute_in("int32")


def of_one(op: Operation, name: str) -> str:
    """MXNet computes most functions of an integer in float32, and truncates the result."""
    if "float" in op.dtypes[0]:
        y = UNARY[name](op, op.x)
        return y if name == "logical_not" else op.as_output(y)
    if name in _ROUNDINGS:
        return op.as_output(op.x)
    _widen_small_integers(op)
    if name not in _EXACT_ON_INTEGERS:
        op.compute_in("float32")
    return op.cast(op("Max", op.x, 0.0) if name == "relu" else UNARY[name](op, op.x))


@translates(*UNARY, *_STRAIGHT_THROUGH)
def unary(op: Operation) -> str:
    return of_one(op, _STRAIGHT_THROUGH.get(op.node.op, op.node.op))


def _arithmetic(name: str) -> Binary:
    return lambda op, a, b: op(name, a, b)


def _comparison(name: str) -> Binary:
    return lambda op, a, b: op.cast(op(name, a, b))


def _logical(name: str) -> Binary:
    return lambda op, a, b: op.cast(op(name, _is_true(op, a), _is_true(op, b)))


def _modulo(op: Operation, a: Operand, b: Operand) -> str:
    """With the divisor's sign, and 0 for a divisor of 0."""
    divisor = op("Where", op("Equal", b, 0.0), 1.0, b)
    rest = op("Mod", a, divisor, fmod=1)
    is_opposite = op("Less", op("Mul", op("Sign", rest), op("Sign", divisor)), 0.0)
    rest = op("Where", is_opposite, op("Add", rest, divisor), rest)
    return op("Where", op("Equal", b, 0.0), 0.0, rest)


BINARY: dict[str, Binary] = {
    **{name: _arithmetic(name.title()) for name in ("add", "sub", "mul", "div")},
    "power": _arithmetic("Pow"),
    "maximum": _arithmetic("Max"),
    "minimum": _arithmetic("Min"),
    "mod": _modulo,
    "hypot": lambda op, a, b: op("Sqrt", op("Add", op("Mul", a, a), op("Mul", b, b))),
    "equal": _comparison("Equal"),
    "not_equal": lambda op, a, b: op.cast(op("Not", op("Equal", a, b))),
    "greater": _comparison("Greater"),
    "greater_equal": _comparison("GreaterOrEqual"),
    "lesser": _comparison("Less"),
    "lesser_equal": _comparison("LessOrEqual"),
    **{f"logical_{name}": _logical(name.title()) for name in ("and", "or", "xor")},
}
_OF_ARRAYS = {
    spelling: function
    for name, function in BINARY.items()
    for spelling in (
        f"broadcast_{name}",
        f"elemwise_{name}" if name in ("add", "sub", "mul", "div") else f"_{name}",
    )
}
_SCALAR_NAMES = {"add": "plus", "sub": "minus"}
_OF_SCALAR = {f"_{_SCALAR_NAMES.get(k, k)}_scalar": v for k, v in BINARY.items()}
_SCALAR_FIRST = {
    f"_r{_SCALAR_NAMES.get(k, k)}_scalar": BINARY[k] for k in ("sub", "div", "power", "mod")
}


_OF_ARRAYS.update(_grad_add=BINARY["add"], _scatter_elemwise_div=BINARY["div"])
_OF_SCALAR.update(_scatter_plus_scalar=BINARY["add"], _scatter_minus_scalar=BINARY["sub"])


def of_two(
    op: Operation, function: Binary, scalar: float | None = None, is_scalar_first: bool = False
) -> str:
    """Of the two inputs, or of the only one and a scalar."""
    is_integer = "float" not in op.dtypes[0]
    if scalar is not None and op.dtypes[0] in ("int8", "uint8"):
        scalar = float(op.typed(int(scalar), op.dtypes[0]))  # it wraps around first
    _widen_small_integers(op)
    if is_integer and function in (BINARY["power"], BINARY["hypot"]):
        op.compute_in("float32")
    operands: list[Operand] = [*op.inputs] if scalar is None else [op.x, scalar]
    y = function(op, *operands[:: -1 if is_scalar_first else 1])
    return op.cast(y) if is_integer else y


@translates(*_OF_ARRAYS)
def binary(op: Operation) -> str:
    return of_two(op, _OF_ARRAYS[op.node.op])


@translates(*_OF_SCALAR, *_SCALAR_FIRST)
def with_scalar(op: Operation) -> str:
    op.without_effect("is_int")  # it decides the result's dtype, which is inferred
    name, scalar = op.node.op, op.number("scalar")
    if "float" in op.dtype:
        op.compute_in(op.dtype)
    elif not scalar.is_integer():
        raise Unsupported(f"integers and the float {scalar}")
    return of_two(op, _OF_SCALAR.get(name) or _SCALAR_FIRST[name], scalar, name in _SCALAR_FIRST)


@translates("add_n")
def add_n(op: Operation) -> str:
    op.without_effect("num_args")
    if "float" in op.dtype:
        return op("Sum", *op.inputs)
    _widen_small_integers(op)
    return op.as_output(reduce(partial(op, "Add"), op.inputs))


@translates("_contrib_quadratic")
def quadratic(op: Operation) -> str:
    op.compute_in(op.dtype if "float" in op.dtype else "float32")
    linear = op("Add", op("Mul", op.x, op.number("a")), op.number("b"))
    return op.as_output(op("Add", op("Mul", op.x, linear), op.number("c")))


@translates("clip")
def clip(op: Operation) -> str:
    limits = [op.number("a_min"), op.number("a_max")]
    if "float" in op.dtype:
        return op("Clip", op.x, *limits)
    known = numpy.iinfo(op.dtype)
    whole = (op.typed(int(min(max(limit, known.min), known.max))) for limit in limits)
    return op("Clip", op.x, *whole)


@translates("where")
def where(op: Operation) -> str:
    condition = _is_true(op, op.x)
    if op.rank() < op.rank(1):  # one flag for each row
        condition = op.along(condition, 0, op.rank(1))
    if op.dtype in ("bool", "int8"):
        op.compute_in("int32", first=1)
    y = op("Where", condition, *op.inputs[1:])
    return y if op.dtypes[1] == op.dtype else op.cast(y)


@translates("smooth_l1")
def smooth_l1(op: Operation) -> str:
    if "float" not in op.dtype:
        raise Unsupported(op.dtype)
    sigma2, size = op.number("scalar") ** 2, op("Abs", op.x)
    near = op("Mul", op("Mul", op.x, op.x), sigma2 / 2)
    return op("Where", op("Greater", size, 1 / sigma2), op("Sub", size, 0.5 / sigma2), near)


@translates("hard_sigmoid")
def hard_sigmoid(op: Operation) -> str:
    return op("HardSigmoid", op.x, alpha=op.number("alpha"), beta=op.number("beta"))


@translates("Activation")
def activation(op: Operation) -> str:
    kind = str(op.text("act_type"))
    return op("Softplus" if kind == "softrelu" else kind.title(), op.x)


@translates("LeakyReLU")
def leaky_relu(op: Operation) -> str:
    kind, slope = op.text("act_type"), op.number("slope")
    middle = (op.number("lower_bound") + op.number("upper_bound")) / 2
    slope = middle if kind == "rrelu" else slope  # which is random only in training
    if kind == "prelu":
        slopes = op.inputs[1]
        if op.rank(1) == 1 and op.rank() > 2:  # one for each channel
            slopes = op.along(slopes, 0, op.rank() - 1)
        return op("PRelu", op.x, slopes)
    if kind == "gelu":
        erf = op("Erf", op("Div", op.x, math.sqrt(2)))
        return op("Mul", op("Mul", op.x, 0.5), op("Add", erf, 1.0))  # halved first, not to overflow
    if kind == "selu":
        return op("Selu", op.x)
    return op("Elu" if kind == "elu" else "LeakyRelu", op.x, alpha=slope)


@translates(
    *("_copy", "_np_copy", "BlockGrad", "make_loss", "MakeLoss", "cast_storage"),
    *("_contrib_gradientmultiplier", "_identity_with_attr_like_rhs", "IdentityAttachKLSparseReg"),
)
def copy(op: Operation) -> str:
    op.without_effect(*op.node.attrs)  # they concern the gradient or the storage
    return op.x


@translates("Cast", "amp_cast")
def cast(op: Operation) -> str:
    op.without_effect("dtype")  # it is the inferred one
    return op.x if op.dtype == op.dtypes[0] else op.cast(op.x)


@translates("amp_multicast", several_outputs=True)
def multicast(op: Operation) -> list[str]:
    op.without_effect("num_outputs", "cast_narrow")  # they decide the inferred dtype
    return [x if dtype == op.dtype else op.cast(x) for x, dtype in zip(op.inputs, op.dtypes)]
