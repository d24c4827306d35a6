"""Turning a fragment into the program that csrc/operators/fused.h runs.

Only reductions, and values that are broadcast, are kept in temporaries. All else is computed again
in each stage that needs it, forward and backward, which costs less than a trip through memory.

A program has one item on each line. A list is written as its length and then its members.

    extents LIST                      of the axes; 0 for one that follows the inputs
    tensor KIND LAYOUT DETAIL         the inputs, the outputs, and then the others
    stage AXES                        outermost first; its instructions are numbered from 0
    load PLACE                        PLACE is a tensor, 1 for its gradient, a part's axis, a part
    PRIMITIVE INSTRUCTION...
    store|sum|max PLACE INSTRUCTION
    backward                          the stages of the backward pass follow
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mxamp._mxnet.dtypes import CODE_OF_NAME
from mxamp._util.ordering import depth_first
from mxamp.compiler.programs.fragments import Fragment, Layout, axes_of
from mxamp.compiler.programs.gradients import gradients
from mxamp.compiler.programs.values import (
    IDENTITIES,
    REDUCTIONS,
    Axes,
    Value,
    constant,
    pointwise,
    rebuilt,
)


class _Place(NamedTuple):
    tensor: int
    is_gradient: int = 0
    part_axis: int = -1
    part: int = 0


class _Write(NamedTuple):
    how: str  # "store", or a reduction
    value: Value
    domain: Axes
    place: _Place | None  # None for a temporary, which is made with its stage
    result: Value | None = None  # what that temporary holds


def program_text(fragment: Fragment, dtypes: Sequence[str], needs_gradient: Sequence[bool]) -> str:
    """`dtypes` are those of the results, and `needs_gradient` has a flag for each operand."""
    program = _Program(fragment, dtypes)
    outputs = [each.value for each in fragment.results]
    first = len(fragment.operands)
    lines = program.stages([(x, _Place(first + i)) for i, x in enumerate(outputs)])
    if any(needs_gradient):
        found = {value.detail: gradient for value, gradient in gradients(outputs).items()}
        wanted = [
            i for i, flag in enumerate(needs_gradient) if flag and any(i == x for x, _ in found)
        ]
        lines += ["backward"]
        lines += program.stages(
            [
                (found.get((i, part), constant(0)), program.place_of_input(i, part, is_gradient=1))
                for i in wanted
                for part in range(program.extents.get(fragment.part_axes[i], 1))
            ]
        )
    return "\n".join([*program.declarations(), *lines])


class _Program:
    def __init__(self, fragment: Fragment, dtypes: Sequence[str]) -> None:
        self._fragment = fragment
        self.extents: dict[int | None, int] = dict(fragment.extents)
        self._tensors: list[tuple[str, Layout, Sequence[int]]] = [
            *(("input", layout, ()) for layout in fragment.operands),
            *(("output", x.layout, [CODE_OF_NAME[t]]) for x, t in zip(fragment.results, dtypes)),
        ]
        self._places: dict[Value, _Place] = {}

    def declarations(self) -> Iterator[str]:
        count = 1 + max((x for _, layout, _ in self._tensors for x in axes_of(layout)), default=0)
        yield f"extents {_listed([self.extents.get(axis, 0) for axis in range(count)])}"
        for kind, layout, detail in self._tensors:
            yield f"tensor {kind} {_listed(list(map(_listed, layout)))} {_listed(detail)}"

    def place_of_input(self, number: int, part: int, is_gradient: int = 0) -> _Place:
        axis = self._fragment.part_axes[number]
        return _Place(number, is_gradient, -1 if axis is None else axis, part)

    def stages(self, stores: Sequence[tuple[Value, _Place]]) -> list[str]:
        """Writes share a stage if they have the same axes, and wait for as many stages."""
        values = rebuilt([value for value, _ in stores], _without_identities)
        writes = [_Write("store", x, self._axes(at), at) for x, (_, at) in zip(values, stores)]
        pending = depth_first(values, lambda x: () if x in self._places else x.args)
        pending = [x for x in pending if x.args and x not in self._places]
        reads = [(x.value, x.domain) for x in writes]
        reads += [(arg, value.domain) for value in pending for arg in value.args]
        broadcast = {value for value, domain in reads if value.axes != domain}
        depths: dict[Value, int] = defaultdict(int)
        by_stage: dict[tuple[int, Axes], list[_Write]] = defaultdict(list)
        for value in pending:
            depths[value] = max(depths[arg] for arg in value.args)
            if value.op in REDUCTIONS or value in broadcast:
                how, source = (
                    (value.op, value.args[0]) if value.op in REDUCTIONS else ("store", value)
                )
                by_stage[depths[value], value.domain].append(
                    _Write(how, source, value.domain, None, value)
                )
                depths[value] += 1
        for write in writes:
            by_stage[depths[write.value], write.domain].append(write)
        in_turn = sorted(by_stage, key=lambda key: key[0])
        return [line for key in in_turn for line in self._stage(by_stage[key])]

    def _stage(self, writes: Sequence[_Write]) -> list[str]:
        def args_of(value: Value) -> Sequence[Value]:
            return () if value in self._places else value.args

        values = depth_first((each.value for each in writes), args_of)
        loads = {value: self._place_of(value) for value in values if not args_of(value)}
        order = self._loop_order(
            [*loads.values(), *(x.place for x in writes if x.place)], writes[0].domain
        )
        writes_of: dict[Value, list[_Write]] = defaultdict(list)
        for write in writes:
            writes_of[write.value].append(write)
        lines: list[str] = []
        numbers: dict[Value, int] = {}
        for value in values:
            numbers[value] = len(lines)
            if value in loads:
                lines.append(_line("load", *loads[value]))
            else:
                lines.append(_line(value.op, *(numbers[arg] for arg in value.args)))
            for how, _, _, place, result in writes_of[value]:
                if result is not None:
                    layout = tuple((axis,) for axis in order if axis in result.axes)
                    place = self._places[result] = self._declare("temporary", layout)
                lines.append(_line(how, *(place or ()), numbers[value]))
        return [f"stage {_listed(order)}", *lines]

    def _loop_order(self, places: Sequence[_Place], domain: Axes) -> list[int]:
        """That of the largest tensors in memory, so that they are read in one sweep."""
        order: list[int] = []
        for place in sorted(places, key=lambda each: -len(self._axes(each))):
            axes = [axis for dimension in self._tensors[place.tensor][1] for axis in dimension]
            order[:0] = (axis for axis in axes if axis in domain and axis not in order[:])
        return [*sorted(domain.difference(order)), *order]

    def _axes(self, place: _Place) -> Axes:
        return axes_of(self._tensors[place.tensor][1]) - {place.part_axis}

    def _place_of(self, value: Value) -> _Place:
        if value.op == "input":
            return self.place_of_input(*value.detail)
        if value.op == "head":
            return _Place(len(self._fragment.operands) + value.detail, 1)
        if value not in self._places:
            if value.op == "position":
                self._places[value] = self._declare(value.op, (value.detail,))
            else:
                detail = sorted(value.detail) if value.op == "size" else [value.detail]
                self._places[value] = self._declare(value.op, (), detail)
        return self._places[value]

    def _declare(self, kind: str, layout: Layout, detail: Sequence[int] = ()) -> _Place:
        self._tensors.append((kind, layout, detail))
        return _Place(len(self._tensors) - 1)


def _without_identities(value: Value, args: list[Value]) -> Value:
    if value.op in IDENTITIES:
        return args[0]
    if value.op in REDUCTIONS:
        return Value(value.op, args, value.axes, value.detail)
    return pointwise(value.op, *args) if args else value


def _line(*words: object) -> str:
    return " ".join(map(str, words))


def _listed(members: Sequence[object]) -> str:
    return _line(len(members), *members)
