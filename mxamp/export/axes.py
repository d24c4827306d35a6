"""Which axes of a graph's inputs can be dynamic, found by inferring shapes at other sizes."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from mxamp._mxnet import mx
from mxamp.checkpoint.deployment import downstream
from mxamp.checkpoint.labels import label_shapes
from mxamp.export.inference import Misfit, ShapeInference, ShapeTable, is_shaped_by_data
from mxamp.export.operation import UnknownShape
from mxamp.graph.attributes import Unsupported
from mxamp.graph.ir import Entry, Graph
from mxamp.graph.shapes import Shape, Shapes

Axis = tuple[str, int]  # of the input with this name
_KEEP_LEADING_AXES = frozenset(
    ("Embedding", "one_hot", "FullyConnected", "Activation", "LayerNorm", "Dropout", "_mul_scalar")
).union(("Cast", "amp_cast", "_copy"))


class Dimension(NamedTuple):
    """Axes that have one extent, which may change."""

    name: str
    axes: tuple[Axis, ...]
    extent: int  # in the samples
    other: int  # a second extent that fits, and is cheap to run
    tables: dict[int, ShapeTable]  # every shape, at each other extent that was tried and fits


class Axes:
    """`shapes` are those of the inputs; `zeroed` are the variables whose shapes follow them."""

    def __init__(
        self, graph: Graph, shapes: Shapes, zeroed: Collection[str] = (), dynamic: bool = True
    ) -> None:
        self._graph, self._inputs, self._zeroed = graph, shapes, zeroed
        self._inference = ShapeInference(graph)
        self._shapes = self.infer(shapes) or {}
        self._with_other_data = self._shapes
        if sources := list(filter(is_shaped_by_data, graph.nodes)):
            after = downstream(graph, sources)
            before = {entry: x for entry, x in self._shapes.items() if entry.node not in after}
            self._with_other_data = self.infer(shapes, other_data=True) or before
        self._pins: set[tuple[Entry, int]] = set()
        self.candidates = self._find_dimensions() if dynamic else []

    @property
    def dimensions(self) -> list[Dimension]:
        """Those that change no pinned extent. Final once the graph is translated."""
        return [d for d in self.candidates if not any(self._moves(d, *pin) for pin in self._pins)]

    def shape(self, entry: Entry) -> Shape:
        if entry not in self._shapes:
            raise UnknownShape("a shape that cannot be inferred")
        return self._shapes[entry]

    def is_known(self, entry: Entry) -> bool:
        return entry in self._shapes

    def pin(self, entry: Entry, axis: int) -> int:
        extent = self.shape(entry)[axis]
        if self._depends_on_data(entry, axis):
            raise Unsupported("a shape that depends on the data")
        self._pins.add((entry, axis))
        return extent

    def follow(self, entry: Entry, axis: int) -> tuple[int, Axis | None]:
        """An extent as a multiple of an input's, or else pinned."""
        extent = self.shape(entry)[axis]
        moving = [d for d in self.candidates if self._moves(d, entry, axis)]
        if len(moving) == 1 and not self._depends_on_data(entry, axis):
            factor = extent // moving[0].extent
            if self._is_multiple(moving[0], factor, entry, axis):
                return factor, moving[0].axes[0]
        return self.pin(entry, axis), None

    def is_fixed(
        self, entry: Entry, axis: int, dimensions: Collection[Dimension] | None = None
    ) -> bool:
        """Whether an extent is the same for all data, at any size of these dimensions."""
        dimensions = self.candidates if dimensions is None else dimensions
        is_moved = any(self._moves(each, entry, axis) for each in dimensions)
        return not is_moved and not self._depends_on_data(entry, axis)

    def are_alike(self, first: Entry, second: Entry) -> bool:
        """Whether two values have one shape at every size."""
        others = (table for each in self.candidates for table in each.tables.values())
        tables = (self._shapes, self._with_other_data, *others)
        return all(first in table and table[first] == table.get(second) for table in tables)

    def declared(
        self, entry: Entry, dimensions: Collection[Dimension], stem: str
    ) -> list[int | str]:
        """A shape with names for its dynamic axes.

        In ONNX one name is one extent, so an axis that is only usually as large as an input's, as
        after halving and doubling, has a name of its own.
        """
        shape: list[int | str] = []
        for axis, extent in enumerate(self.shape(entry)):
            moving = [d for d in dimensions if self._moves(d, entry, axis)]
            is_decided = not self._depends_on_data(entry, axis)
            if is_decided and not moving:
                shape.append(extent)
            elif is_decided and len(moving) == 1 and self._is_multiple(moving[0], 1, entry, axis):
                shape.append(moving[0].name)
            else:
                shape.append(f"{stem}_axis{axis}")
        return shape

    def resized(self, extents: dict[Axis, int]) -> Shapes:
        return {
            name: tuple(extents.get((name, axis), extent) for axis, extent in enumerate(shape))
            for name, shape in self._inputs.items()
        }

    def infer(self, shapes: Shapes, other_data: bool = False) -> ShapeTable | None:
        """Every shape for these inputs, or None if they do not fit."""
        try:
            labels = label_shapes(self._graph, self._zeroed, shapes)
            return self._inference({**shapes, **labels}, other_data)
        except (mx.MXNetError, ValueError, Misfit):
            return None

    def _depends_on_data(self, entry: Entry, axis: int) -> bool:
        shape, other = self._shapes[entry], self._with_other_data.get(entry, ())
        return len(other) != len(shape) or other[axis] != shape[axis]

    def _moves(self, dimension: Dimension, entry: Entry, axis: int) -> bool:
        extent = self._shapes[entry][axis]
        return any(table[entry][axis] != extent for table in dimension.tables.values())

    def _is_multiple(self, dimension: Dimension, factor: int, entry: Entry, axis: int) -> bool:
        tables = {dimension.extent: self._shapes, **dimension.tables}
        return all(table[entry][axis] == factor * extent for extent, table in tables.items())

    def _find_dimensions(self) -> list[Dimension]:
        free = {(k, i): n for k, shape in self._inputs.items() for i, n in enumerate(shape)}
        found: list[Dimension] = []
        for axis in sorted(free, key=lambda each: each[1]):
            if axis not in free:
                continue
            equal = [each for each, extent in free.items() if extent == free[axis]]
            aligned = [each for each in equal if each[1] == axis[1]]
            groups = [aligned, [axis], equal] if axis[1] == 0 else [[axis], aligned, equal]
            for group in dict.fromkeys(map(tuple, groups)):
                name = self._name(axis, {each.name for each in found})
                if dimension := self._dimension(name, group, free[axis]):
                    found.append(dimension)
                    free = {each: extent for each, extent in free.items() if each not in group}
                    break
        return found

    def _dimension(self, name: str, axes: tuple[Axis, ...], extent: int) -> Dimension | None:
        def table_at(other: int) -> ShapeTable | None:
            table = self.infer(self.resized(dict.fromkeys(axes, other))) or {}
            ranks = (
                entry in table and len(table[entry]) == len(x) for entry, x in self._shapes.items()
            )
            return table if table and all(ranks) else None

        if not (doubled := table_at(2 * extent)):
            return None
        # A picture's side often has to be a multiple of the network's stride.
        near = extent + (32 if extent >= 32 and axes[0][1] else 1)
        # Odd sizes show what a stride rounds, and the extremes what a slice or a limit cuts off.
        others = {1, 2, extent // 2, extent - 1, extent + 1, extent + 2, near, 1024 * extent}
        tables = {n: x for n in others - {0, extent, 2 * extent} if (x := table_at(n))}
        tables[2 * extent] = doubled
        return Dimension(name, axes, extent, near if near in tables else 2 * extent, tables)

    def _name(self, axis: Axis, taken: Collection[str]) -> str:
        name, number = axis
        shape = self._inputs[name]
        usual = {0: "batch"}
        if len(shape) > 1 and _is_time_major(self._graph, name):
            usual = {0: "length", 1: "batch"}
        elif len(shape) == 4:
            first = 1 if shape[3] <= 4 < shape[1] else 2
            usual.update({first: "height", first + 1: "width"})
        elif len(shape) == 2:
            usual[1] = "length"
        wanted = usual.get(number)
        return wanted if wanted and wanted not in taken else f"{name}_axis{number}"


def _is_time_major(graph: Graph, name: str) -> bool:
    """Whether a recurrence steps through the first axis of this input."""
    return any(
        node.op in ("RNN", "_foreach")
        or (node.op == "SliceChannel" and node.attrs.get("axis") == "0")
        for node in graph.readers_of(name, lambda node: node.op in _KEEP_LEADING_AXES)
    )
