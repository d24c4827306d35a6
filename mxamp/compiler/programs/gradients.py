"""The derivative of each primitive, and the chain rule. At a kink they choose as MXNet does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Callable, NamedTuple, Optional

from mxamp.compiler.programs.values import (
    Axes,
    Value,
    cos,
    equal,
    exp,
    in_order,
    log,
    maximum,
    power,
    reduced,
    sign,
    sin,
    where,
)

# (the result's gradient, the result, the arguments) -> the arguments' gradients
_DERIVATIVES: dict[str, Callable[..., Sequence[Optional[Value]]]] = {  # noqa: UP045
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -(g / b) * y),
    "maximum": lambda g, y, a, b: (where(a >= b, g, 0), where(a < b, g, 0)),
    "minimum": lambda g, y, a, b: (where(a <= b, g, 0), where(a > b, g, 0)),
    "where": lambda g, y, chosen, a, b: (None, where(chosen, g, 0), where(chosen, 0, g)),
    "abs": lambda g, y, x: (g * sign(x),),
    "sqrt": lambda g, y, x: (g * (0.5 / y),),
    "exp": lambda g, y, x: (g * y,),
    "expm1": lambda g, y, x: (g * exp(x),),
    "log": lambda g, y, x: (g / x,),
    "log1p": lambda g, y, x: (g / (1 + x),),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "erf": lambda g, y, x: (g * (2 / math.sqrt(math.pi) * exp(-(x * x))),),
    "sin": lambda g, y, x: (g * cos(x),),
    "cos": lambda g, y, x: (-g * sin(x),),
    "arctan": lambda g, y, x: (g / (1 + x * x),),
    "power": lambda g, y, a, b: (g * (power(a, b - 1) * b), g * (y * log(a))),
    "sum": lambda g, y, x: (g,),
    "max": lambda g, y, x: (g * equal(x, y),),
    "broadcast": lambda g, y, x: (g,),
    "with_slope": lambda g, y, value, x, slope: (None, g * slope, None),
    **dict.fromkeys(("less", "less_equal", "equal", "floor", "detach"), lambda *_: ()),
}


class _Term(NamedTuple):
    """One user's share of a gradient."""

    value: Value
    domain: Axes  # it is still to be summed over those that the gradient lacks
    outputs: frozenset[int]  # those from whose gradients it comes


def gradients(outputs: Sequence[Value]) -> dict[Value, Value]:
    """The gradient of each input that has one, from the inputs and the outputs' gradients."""
    terms: dict[Value, list[_Term]] = defaultdict(list)
    for number, output in enumerate(outputs):
        head = Value("head", (), output.axes, number)
        terms[output].append(_Term(head, output.axes, frozenset([number])))
    found = {}
    for value in reversed(in_order(outputs)):
        if not terms[value]:
            continue
        sources = frozenset().union(*(term.outputs for term in terms[value]))
        if value.op == "input":
            found[value] = _total(terms[value], value.axes, frozenset(range(len(outputs))))
        elif value.args:
            total = _total(terms[value], value.axes, sources)
            for arg, share in zip(value.args, _DERIVATIVES[value.op](total, value, *value.args)):
                if share is not None:
                    terms[arg].append(_Term(share, value.domain, sources))
    return found


def differentiated(outputs: Sequence[Value], needs_gradient: Sequence[bool]) -> set[Value]:
    """The values whose gradient reaches an operand that needs one."""
    found: set[Value] = set()
    for value in in_order(outputs):
        shares = _DERIVATIVES[value.op](value, value, *value.args) if value.args else ()
        is_needed = value.op == "input" and needs_gradient[value.detail[0]]
        if is_needed or any(x in found for x, share in zip(value.args, shares) if share):
            found.add(value)
    return found


def _total(terms: Sequence[_Term], axes: Axes, outputs: frozenset[int]) -> Value:
    by_domain: dict[Axes, list[Value]] = defaultdict(list)
    for term in terms:
        by_domain[term.domain].append(term.value if term.outputs == outputs else _if_wanted(term))
    return reduce(add, (reduced("sum", reduce(add, v), k, axes) for k, v in by_domain.items()))


def _if_wanted(term: _Term) -> Value:
    """An output that no loss reads gets zeros, which an infinite derivative would turn into NaN."""
    if term.value.op == "head":
        return term.value
    flags = (Value("has_gradient", detail=number) for number in sorted(term.outputs))
    return where(reduce(maximum, flags), term.value, 0)
