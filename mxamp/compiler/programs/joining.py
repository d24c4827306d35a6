"""Joining fragments into one, by finding which of their axes are the same."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from mxamp.compiler.programs.fragments import Dimension, Fragment, Layout, Tensor
from mxamp.compiler.programs.values import REDUCTIONS, Value, rebuilt


class Source(NamedTuple):
    """A result of a member, or with no member an operand of the whole."""

    member: int | None
    number: int


class Member(NamedTuple):
    fragment: Fragment
    sources: tuple[Source, ...]  # of its operands


class CannotJoin(Exception):
    """One axis would stand for two, as when a matrix's row sums are added to its columns."""


def joined(members: Sequence[Member], results: Sequence[Source]) -> Fragment:
    """Each member comes after those that it reads."""
    axes = _Axes(members)
    layouts: dict[Source, Layout] = {}
    part_axes: dict[int, int] = {}
    for place, (fragment, sources) in enumerate(members):
        for layout, source, part_axis in zip(fragment.operands, sources, fragment.part_axes):
            mine = axes.of_member(place, layout)
            for a, b in zip(mine, layouts.setdefault(source, mine)):
                axes.unify(a, b)
            if part_axis is not None:
                part_axes[source.number] = axes.numbers[place][part_axis]
        for number, result in enumerate(fragment.results):
            layouts[Source(place, number)] = axes.of_member(place, result.layout)
    values: dict[Source, Value] = {}
    for place, member in enumerate(members):
        found = _substituted(member, axes.renaming(place), values)
        values.update((Source(place, number), value) for number, value in enumerate(found))
    operands = range(sum(source.member is None for source in layouts))
    return Fragment(
        tuple(tuple(map(axes.resolved, layouts[Source(None, number)])) for number in operands),
        tuple(Tensor(values[x], tuple(map(axes.resolved, layouts[x]))) for x in results),
        tuple(axes.extents.items()),
        tuple(axes.resolved((part_axes[i],))[0] if i in part_axes else None for i in operands),
    )


class _Axes:
    """The axes of all members under distinct numbers. One may turn out to stand for others."""

    def __init__(self, members: Sequence[Member]) -> None:
        numbers = count()
        self.numbers = [{axis: next(numbers) for axis in _axes_in(x.fragment)} for x in members]
        self.extents = {
            renamed[axis]: extent
            for member, renamed in zip(members, self.numbers)
            for axis, extent in member.fragment.extents
        }
        self._aliases: dict[int, Dimension] = {}

    def of_member(self, place: int, layout: Layout) -> Layout:
        return tuple(tuple(map(self.numbers[place].__getitem__, each)) for each in layout)

    def resolved(self, dimension: Dimension) -> Dimension:
        while not self._aliases.keys().isdisjoint(dimension):
            dimension = tuple(x for axis in dimension for x in self._aliases.get(axis, (axis,)))
        return dimension

    def unify(self, a: Dimension, b: Dimension) -> None:
        a, b = self.resolved(a), self.resolved(b)
        if a == b:
            return
        for one, other in ((a, b), (b, a)):
            if len(one) == 1 and one[0] not in self.extents and one[0] not in other:
                self._aliases[one[0]] = other
                return
        if len(a) != len(b) or (len(a) == 1 and self.extents[a[0]] != self.extents[b[0]]):
            raise CannotJoin
        if len(a) == 1:
            self._aliases[a[0]] = b
            return
        for first, second in zip(a, b):
            self.unify((first,), (second,))

    def renaming(self, place: int) -> dict[int, Dimension]:
        found = {old: self.resolved((new,)) for old, new in self.numbers[place].items()}
        used = [axis for dimension in found.values() for axis in dimension]
        if len(set(used)) < len(used):
            raise CannotJoin
        return found


def _axes_in(fragment: Fragment) -> list[int]:
    layouts = (*fragment.operands, *(each.layout for each in fragment.results))
    axes = {axis for layout in layouts for dimension in layout for axis in dimension}
    return sorted(axes | dict(fragment.extents).keys())


def _substituted(
    member: Member, renaming: dict[int, Dimension], earlier: dict[Source, Value]
) -> list[Value]:
    def rebuild(value: Value, args: list[Value]) -> Value:
        axes, detail = [x for axis in value.axes for x in renaming[axis]], value.detail
        if value.op == "input":
            source = member.sources[detail[0]]
            if source.member is not None:
                return earlier[source]
            detail = source.number, detail[1]
        elif value.op in (*REDUCTIONS, "size", "position"):
            detail = type(detail)(x for axis in detail for x in renaming[axis])
        return Value(value.op, args, axes, detail)

    return rebuilt([each.value for each in member.fragment.results], rebuild)
