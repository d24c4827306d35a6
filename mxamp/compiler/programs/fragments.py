"""Fragments: what one operator, or several that are joined, compute from their operands."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import count, zip_longest
from typing import Callable, NamedTuple, Union

from mxamp.compiler.programs.values import REDUCTIONS, Axes, Value, in_order
from mxamp.graph.attributes import AttributeReader, Unsupported
from mxamp.graph.ir import Node
from mxamp.graph.shapes import Shape

# Each dimension of a tensor is the product of some axes. One of extent 1 has none.
Dimension = tuple[int, ...]
Layout = tuple[Dimension, ...]
# For each dimension of a tensor, whether its extent is above 1.
Form = tuple[bool, ...]


class Tensor(NamedTuple):
    value: Value
    layout: Layout


class Fragment(NamedTuple):
    """The `detail` of an input value is its operand's number, and the part of it that it is."""

    operands: tuple[Layout, ...]
    results: tuple[Tensor, ...]
    extents: tuple[tuple[int, int], ...]  # of the axes that do not follow the operands
    # For each operand, the axis that numbers its parts, if they are read one by one.
    part_axes: tuple[int | None, ...]

    @property
    def reductions(self) -> int:
        return sum(x.op in REDUCTIONS for x in in_order(each.value for each in self.results))

    def fits(self, shapes: Sequence[Shape]) -> bool:
        """Whether each axis gets one extent from operands of these shapes."""
        extents = dict(self.extents)
        for layout, shape in zip(self.operands, shapes):
            for dimension, extent in zip(layout, shape):
                known = math.prod(extents.get(axis, 1) for axis in dimension)
                found = (extents.setdefault(axis, extent // known) for axis in dimension)
                if math.prod(found) != extent:
                    return False
        return True


def axes_of(layout: Iterable[Dimension]) -> Axes:
    return frozenset(axis for dimension in layout for axis in dimension)


class Operation(AttributeReader):
    """What a decomposition is given. `dims` are those of the operands, once they are broadcast."""

    def __init__(self, node: Node, forms: Sequence[Form]) -> None:
        super().__init__(node)
        self.forms, self._numbers = forms, count()
        columns = zip_longest(*map(reversed, forms), fillvalue=False)
        self._set_dims([any(column) for column in columns][::-1])
        self.layouts: dict[int, Layout] = {}
        self.extents: dict[int, int] = {}
        self.part_axes: dict[int, int] = {}

    def _set_dims(self, form: Sequence[bool]) -> None:
        self.dims: list[Dimension] = [(next(self._numbers),) * is_long for is_long in form]

    @property
    def rank(self) -> int:
        return len(self.dims)

    def take_dims_of(self, number: int) -> None:
        """For an operator whose other operands are not broadcast with this one."""
        self._set_dims(self.forms[number])

    def input(self, number: int, dims: Sequence[Dimension] | None = None) -> Value:
        """An operand that lies along these `dims`, or else along the last ones."""
        form = self.forms[number]
        dims = self.dims[self.rank - len(form) :] if dims is None else dims
        if len(dims) != len(form) or any(is_long and not x for x, is_long in zip(dims, form)):
            raise Unsupported("an operand that does not fit the others")
        self.layouts[number] = tuple(x * is_long for x, is_long in zip(dims, form))
        return Value("input", (), axes_of(self.layouts[number]), (number, 0))

    def inputs(self) -> list[Value]:
        return [self.input(number) for number in range(len(self.forms))]

    def dim(self, key: str = "axis") -> int:
        return self.integer(key) % self.rank

    def axes(self, dims: Iterable[int]) -> Axes:
        return axes_of(self.dims[dim] for dim in dims)

    def new_dimension(self, extent: int) -> Dimension:
        axis = next(self._numbers)
        self.extents[axis] = extent
        return (axis,) * (extent > 1)

    def divide(self, dim: int, parts: int) -> tuple[Dimension, Dimension]:
        """Make a dimension of so many parts and of the places in a part, and return both."""
        if parts > 1 and not self.dims[dim]:
            raise Unsupported("more parts than values")
        outer, inner = self.new_dimension(parts), self.dims[dim]
        self.dims[dim] = outer + inner
        return outer, inner

    def without(self, dims: Iterable[int], keeps: bool) -> Layout:
        """The layout after a reduction, which `keeps` these dimensions with extent 1 or not."""
        gone = set(dims)
        return tuple(x * (i not in gone) for i, x in enumerate(self.dims) if keeps or i not in gone)


# A bare value has the operation's `dims`.
Decomposition = Callable[[Operation], Union[Value, Tensor, list[Tensor]]]
DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposes(*ops: str) -> Callable[[Decomposition], Decomposition]:
    def enter(function: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return enter


@lru_cache(maxsize=4096)
def decomposed(
    op: str, attrs: tuple[tuple[str, str], ...], forms: tuple[Form, ...]
) -> Fragment | None:
    """None for attributes or operands that the operator's decomposition does not cover."""
    operation = Operation(Node(op, op, dict(attrs)), forms)
    try:
        found = DECOMPOSITIONS[op](operation)
        operation.refuse_unread()
    except Unsupported:
        return None
    if isinstance(found, Value):
        found = Tensor(found, tuple(operation.dims))
    results = found if isinstance(found, list) else [found]
    # An extension cannot return a bare number.
    if len(operation.layouts) < len(forms) or not all(each.layout for each in results):
        return None
    return Fragment(
        tuple(operation.layouts[number] for number in range(len(forms))),
        tuple(Tensor(value.broadcast(axes_of(layout)), layout) for value, layout in results),
        tuple(operation.extents.items()),
        tuple(map(operation.part_axes.get, range(len(forms)))),
    )
