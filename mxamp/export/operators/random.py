"""Random operators. They draw from MXNet's distributions, with the runtime's own generator."""

from __future__ import annotations

import math
from typing import Callable

from mxamp.export.operation import Operation
from mxamp.export.operators import samplers
from mxamp.export.registry import translates

Sampler = Callable[..., str]  # from the operation, the shape and the parameters


def _uniform(op: Operation, shape: str, low: str, high: str) -> str:
    return op("Add", op("Mul", samplers.uniform(op, shape), op("Sub", high, low)), low)


def _located(noise: Callable[[Operation, str], str]) -> Sampler:
    return lambda op, shape, mean, scale: op("Add", op("Mul", noise(op, shape), scale), mean)


def _gamma(op: Operation, shape: str, alpha: str, scale: str) -> str:
    return op("Mul", samplers.gamma(op, shape, alpha), scale)


def _negative_binomial(op: Operation, shape: str, failures: str, chance: str) -> str:
    odds = op("Div", op("Sub", op.typed(1, "float32"), chance), chance)
    return samplers.poisson(op, shape, _gamma(op, shape, failures, odds))


def _dispersed_poisson(op: Operation, shape: str, mean: str, dispersion: str) -> str:
    rate = _gamma(op, shape, op("Reciprocal", dispersion), op("Mul", dispersion, mean))
    return samplers.poisson(op, shape, op("Where", op.cast(dispersion, "bool"), rate, mean))


def _gumbel(op: Operation, shape: str) -> str:
    return op("Neg", op("Log", samplers.exponential(op, shape)))


def _logistic(op: Operation, shape: str) -> str:
    u = samplers.open_uniform(op, shape)
    return op("Log", op("Div", u, op("Sub", op.typed(1, "float32"), u)))


def _pareto(op: Operation, shape: str, a: str) -> str:
    growth = op("Exp", op("Div", samplers.exponential(op, shape), a))
    return op("Sub", growth, op.typed(1, "float32"))


def _rayleigh(op: Operation, shape: str, scale: str) -> str:
    doubled = op("Mul", samplers.exponential(op, shape), op.typed(2, "float32"))
    return op("Mul", op("Sqrt", doubled), scale)


def _root_of(noise: Callable[[Operation, str], str]) -> Sampler:
    return lambda op, shape, a: op("Pow", noise(op, shape), op("Reciprocal", a))


# For each distribution: its sampler, and the attributes that hold its parameters.
_CLASSIC: dict[str, tuple[Sampler, str]] = {
    "uniform": (_uniform, "low high"),
    "normal": (_located(samplers.normal), "loc scale"),
    "gamma": (_gamma, "alpha beta"),
    "exponential": (lambda op, shape, x: op("Div", samplers.exponential(op, shape), x), "lam"),
    "poisson": (samplers.poisson, "lam"),
    "negative_binomial": (_negative_binomial, "k p"),
    "generalized_negative_binomial": (_dispersed_poisson, "mu alpha"),
}
_NUMPY: dict[str, tuple[Sampler, str]] = {
    **{name + end: _CLASSIC[name] for name in ("uniform", "normal") for end in ("", "_n")},
    "gamma": (_gamma, "shape scale"),
    "exponential": (lambda op, shape, x: op("Mul", samplers.exponential(op, shape), x), "scale"),
    "gumbel": (_located(_gumbel), "loc scale"),
    "logistic": (_located(_logistic), "loc scale"),
    "pareto": (_pareto, "a"),
    "powerd": (_root_of(samplers.uniform), "a"),
    "rayleigh": (_rayleigh, "scale"),
    "weibull": (_root_of(samplers.exponential), "a"),
}


def _result(op: Operation, values: str) -> str:
    op.without_effect("dtype")  # it is the inferred one
    return values if op.dtype == "float32" else op.cast(values)


def _given_shape(op: Operation) -> str:
    shape = op.integers("shape")
    return op.value(shape) if min(shape, default=0) > 0 else op.inferred_shape()


@translates(*(f"_random_{name}{end}" for name in _CLASSIC for end in ("", "_like")))
def with_fixed_parameters(op: Operation) -> str:
    sampler, keys = _CLASSIC[op.node.op.removeprefix("_random_").removesuffix("_like")]
    parameters = (op.value(op.typed(op.number(key), "float32")) for key in keys.split())
    return _result(op, sampler(op, op.extents() if op.inputs else _given_shape(op), *parameters))


@translates(*(f"_sample_{name}" for name in _CLASSIC))
def with_arrays_as_parameters(op: Operation) -> str:
    """Each set of parameters gets draws of this shape, on further axes."""
    shape, each = op.extents(), op.integers("shape")
    op.compute_in("float32")
    parameters = (op.unsqueezed(x, *range(-len(each), 0)) for x in op.inputs)
    sampler, _ = _CLASSIC[op.node.op.removeprefix("_sample_")]
    return _result(op, sampler(op, op.vector(shape, *each), *parameters))


def _numpy_parameters(op: Operation, keys: list[str]) -> tuple[str, list[str]]:
    """The shape to draw in, and the parameters. One that is no attribute is the next input."""
    op.compute_in("float32")
    arrays, size = iter(op.inputs), op.integers("size")
    parameters = [
        op.value(op.typed(op.number(key), "float32")) if op.text(key) else next(arrays)
        for key in keys
    ]
    if op.text("size") and not op.node.op.endswith("_n"):
        return op.value(size), parameters
    together = op("Add", *parameters) if len(parameters) > 1 else parameters[0]
    return op.vector(*size, op("Shape", together)), parameters


@translates(*(f"_npi_{name}" for name in _NUMPY))
def numpy_draw(op: Operation) -> str:
    sampler, keys = _NUMPY[op.node.op.removeprefix("_npi_")]
    shape, parameters = _numpy_parameters(op, keys.split())
    return _result(op, sampler(op, shape, *parameters))


@translates("_npi_bernoulli")
def bernoulli(op: Operation) -> str:
    op.without_effect("prob", "logit", "dtype")  # only one of the first two is used
    shape, (x,) = _numpy_parameters(op, ["logit" if op.flag("is_logit") else "prob"])
    chance = op("Sigmoid", x) if op.flag("is_logit") else x
    return op.cast(op("Greater", chance, samplers.uniform(op, shape)))


@translates("_random_randint")
def randint(op: Operation) -> str:
    low, count = op.integer("low"), op.integer("high") - op.integer("low")
    scaled = op(
        "Mul", samplers.uniform(op, _given_shape(op), "float64"), op.typed(count, "float64")
    )
    return _result(op, op("Add", op.cast(scaled, "int64"), low))


@translates("_sample_multinomial", several_outputs=True)
def multinomial(op: Operation) -> list[str]:
    op.without_effect("get_prob")
    each, dtype = op.integers("shape"), op.dtypes[0]
    shape = op.vector(op.extents(0, op.rank() - 1), *each) if op.rank() > 1 else each or [1]
    rows = op("Flatten", op.cast(op.x, "float64"), axis=op.rank() - 1)
    starts, last = op("CumSum", rows, 1, exclusive=1), op("Sub", op.extent(-1), 1)
    draws = op.vector(op("Shape", rows, end=1), math.prod(each))
    points = op("Mul", samplers.uniform(op, draws, "float64"), op("ReduceSum", rows, [1]))
    # A binary search for the last class whose share of the row starts at or before the point.
    picks, axis = op("Expand", 0, draws), op.rank() - 1
    for bit in reversed(range(op.pinned(axis).bit_length() if op.is_fixed(axis) else 31)):
        further = op("Min", op("Add", picks, 2**bit), last)
        is_too_far = op("Greater", op("GatherElements", starts, further, axis=1), points)
        picks = op("Where", is_too_far, picks, further)
    chances = op("Log", op.cast(op("GatherElements", rows, picks, axis=1), "float32"))
    results = op.cast(picks, op.text("dtype")), op.cast(chances, dtype)
    return [op("Reshape", x, shape) for x in results]


@translates("_shuffle")
def shuffle(op: Operation) -> str:
    _, order = op.several(2, "TopK", samplers.uniform(op, op.extent(0), "float64"), op.extent(0))
    return op("Gather", op.x, order)


@translates("Dropout")
def dropout(op: Operation) -> str:
    """With mode="always" it drops values in inference too, alike along `axes`."""
    kept, shared = 1 - op.number("p"), op.integers("axes")
    if op.text("mode") != "always" or kept == 1:
        return op.x
    shape = op.vector(*(1 if axis in shared else op.extent(axis) for axis in range(op.rank())))
    is_kept = op("Less", samplers.uniform(op, shape), op.typed(kept, "float32"))
    return op("Mul", op.x, op("Where", is_kept, 1 / kept if kept else math.nan, 0.0))
