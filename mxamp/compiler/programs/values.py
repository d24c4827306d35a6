"""The values of a fused program: primitives over numbered axes.

A value has a set of axes and no shape. It is broadcast along any axis that it lacks, and the
extents come from the inputs when the program runs. Equal values are one object.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Callable, ClassVar, Union
from weakref import WeakValueDictionary

from mxamp._util.ordering import depth_first

import numpy

Axes = frozenset[int]
Operand = Union["Value", float]

# These reduce their argument from the axes in their `detail` to their own.
REDUCTIONS = ("sum", "max")
# These have the numbers of their first argument, and matter only to gradients.
IDENTITIES = ("broadcast", "detach", "with_slope")


class Value:
    __slots__ = ("__weakref__", "args", "axes", "detail", "op")
    _known: ClassVar[WeakValueDictionary[Hashable, Value]] = WeakValueDictionary()
    op: str
    args: tuple[Value, ...]
    axes: Axes
    detail: Any

    def __new__(
        cls, op: str, args: Sequence[Value] = (), axes: Iterable[int] = (), detail: Hashable = None
    ) -> Value:
        key = op, tuple(args), frozenset(axes), detail
        if (value := cls._known.get(key)) is None:
            value = cls._known[key] = super().__new__(cls)
            value.op, value.args, value.axes, value.detail = key
        return value

    @property
    def domain(self) -> Axes:
        """The axes over which its arguments are read."""
        return self.detail if self.op in REDUCTIONS else self.axes

    def __add__(self, other: Operand) -> Value:
        return pointwise("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return pointwise("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return pointwise("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else pointwise("multiply", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self if other == 1 else pointwise("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return pointwise("divide", other, self)

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return pointwise("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return pointwise("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return pointwise("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return pointwise("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return pointwise("less_equal", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def sum(self, axes: Axes) -> Value:
        return reduced("sum", self, self.axes | axes, self.axes - axes)

    def max(self, axes: Axes) -> Value:
        return reduced("max", self, self.axes | axes, self.axes - axes)

    def mean(self, axes: Axes) -> Value:
        return self.sum(axes) / size(axes)

    def broadcast(self, axes: Axes) -> Value:
        return self if axes <= self.axes else Value("broadcast", [self], self.axes | axes)

    def detach(self) -> Value:
        return Value("detach", [self], self.axes)

    def with_slope(self, x: Value, slope: Operand) -> Value:
        """The same numbers, as a function of `x` alone that has this derivative."""
        return pointwise("with_slope", self, x, slope)


def constant(number: Operand) -> Value:
    if isinstance(number, Value):
        return number
    with numpy.errstate(over="ignore"):
        return Value("constant", detail=int(numpy.float32(number).view(numpy.uint32)))


def size(axes: Axes) -> Value:
    """The product of their extents."""
    return Value("size", detail=axes)


def position(axes: Sequence[int]) -> Value:
    """0, 1, 2 and so on along the dimension that these axes make up."""
    return Value("position", (), axes, tuple(axes))


def pointwise(op: str, *operands: Operand) -> Value:
    args = list(map(constant, operands))
    return Value(op, args, (axis for each in args for axis in each.axes))


def reduced(op: str, value: Value, domain: Axes, axes: Axes) -> Value:
    return value.broadcast(axes) if domain == axes else Value(op, [value], axes, domain)


def _primitive(op: str) -> Callable[..., Value]:
    return lambda *operands: pointwise(op, *operands)


# csrc/operators/support/primitives.h defines them.
maximum, minimum, equal, where = map(_primitive, ("maximum", "minimum", "equal", "where"))
floor, sqrt, exp, expm1 = map(_primitive, ("floor", "sqrt", "exp", "expm1"))
log, log1p, sigmoid, tanh = map(_primitive, ("log", "log1p", "sigmoid", "tanh"))
erf, sin, cos, arctan, power = map(_primitive, ("erf", "sin", "cos", "arctan", "power"))


def sign(x: Value) -> Value:
    return (x > 0) - (x < 0)


def in_order(roots: Iterable[Value]) -> list[Value]:
    return depth_first(roots, lambda value: value.args)


def rebuilt(roots: Sequence[Value], rebuild: Callable[[Value, list[Value]], Value]) -> list[Value]:
    """`rebuild` is given each old value with its new arguments, and returns the new value."""
    new: dict[Value, Value] = {}
    for value in in_order(roots):
        new[value] = rebuild(value, [new[each] for each in value.args])
    return [new[root] for root in roots]
