"""What a translator is given: one MXNet node, and the means to emit ONNX nodes for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Callable, NamedTuple, Union

from mxamp.export.builder import Attribute, Builder, OnnxNode, Subgraph
from mxamp.graph.attributes import AttributeReader, Unsupported
from mxamp.graph.ir import Entry, Graph

import numpy

if TYPE_CHECKING:
    from mxamp.export.axes import Axes

# The name of a value, or a constant. A float has the node's dtype, and whole numbers are int64.
Operand = Union[str, int, float, Sequence[int], numpy.ndarray]
# An extent: a number, or the name of a value that holds one or more of them in a vector.
Extent = Union[int, str]

END = 2**63 - 1  # of an axis, for Slice
# These choose a kernel, a device or a storage format, and never a result.
HINTS = ("workspace", "cudnn_tune", "cudnn_off", "ctx", "sparse_grad", "forward_stype")


class UnknownShape(Unsupported):
    """A shape that is not known, perhaps only because an earlier operator has no translation."""


class Surroundings(NamedTuple):
    """What all the nodes of one translation share."""

    builder: Builder
    axes: Axes
    types: Mapping[Entry, str]
    # Translates a subgraph, from the values of its variables to those of its heads.
    inline: Callable[[Graph, Sequence[str]], list[str]]
    extents: dict[str, tuple[Entry, range]]  # the values that hold some axes of an entry's shape


class Operation(AttributeReader):
    """Calling it emits a node."""

    def __init__(self, output: Entry, inputs: list[str], around: Surroundings) -> None:
        super().__init__(output.node)
        self.inputs, self.around = inputs, around
        self.dtypes = [around.types[entry] for entry in self.node.inputs]
        self.dtype = around.types[output]  # of the first output that is used
        self._builder, self._axes, self._output = around.builder, around.axes, output

    @property
    def x(self) -> str:
        return self.inputs[0]

    def axis(self, key: str = "axis", operand: int = 0) -> int:
        return self.integer(key) % self.rank(operand)

    # Shapes. Those of the samples must not get into the graph, unless they are pinned.

    def rank(self, operand: int = 0) -> int:
        return len(self._axes.shape(self.node.inputs[operand]))

    def pinned(self, axis: int, operand: int = 0) -> int:
        """An extent as a number. The graph's inputs lose the dynamic axes that would change it."""
        return self._axes.pin(self.node.inputs[operand], axis)

    def pinned_if_one(self, axis: int) -> bool:
        return self._axes.shape(self.node.inputs[0])[axis] == 1 and self.pinned(axis) == 1

    def extent(self, axis: int, operand: int = 0) -> str:
        axis %= self.rank(operand)
        return self.extents(axis, axis + 1, operand)

    def extents(self, start: int = 0, end: int | None = None, operand: int = 0) -> str:
        end = self.rank(operand) if end is None else end
        value = self("Shape", self.inputs[operand], start=start, end=end)
        self.around.extents[value] = self.node.inputs[operand], range(self.rank(operand))[start:end]
        return value

    def is_fixed(self, axis: int, operand: int = 0) -> bool:
        """Whether no size of the inputs changes this extent."""
        return self.rank(operand) > 0 and self._axes.is_fixed(self.node.inputs[operand], axis)

    def keeps_shape(self) -> bool:
        return self._axes.are_alike(self.node.inputs[0], self._output)

    def output_rank(self) -> int:
        return len(self._axes.shape(self._output))

    def inferred_shape(self, entry: Entry | None = None) -> str:
        """The shape of an entry, by default of the output, where no operand shows it."""
        entry, parts = entry or self._output, []
        for axis in range(len(self._axes.shape(entry))):
            factor, source = self._axes.follow(entry, axis)
            if source is None:
                parts.append(self.vector(factor))
            else:
                extent = self("Shape", source[0], start=source[1], end=source[1] + 1)
                parts.append(self("Mul", extent, factor))
        return self.vector(*parts)

    # Nodes.

    def __call__(self, op: str, *inputs: Operand, **attrs: Attribute) -> str:
        return self.several(1, op, *inputs, **attrs)[0]

    def several(self, count: int, op: str, *inputs: Operand, **attrs: Attribute) -> list[str]:
        outputs = [self._builder.unique(f"{self.node.name}_{op}") for _ in range(count)]
        self._builder.nodes.append(OnnxNode(op, list(map(self.value, inputs)), outputs, attrs))
        return outputs

    def subgraph(
        self, inputs: Sequence[str], outputs: Sequence[str], body: Callable[..., list[str]]
    ) -> Subgraph:
        """The nodes that `body` emits from the names of its inputs. The lists are of dtypes."""
        builder = self._builder
        names = [builder.unique(f"{self.node.name}_loop") for _ in inputs]
        outer, builder.nodes = builder.nodes, []
        try:
            # Each output of a subgraph has to be a value of its own, made inside it.
            results = [self("Identity", value) for value in body(*names)]
            return Subgraph(dict(zip(names, inputs)), dict(zip(results, outputs)), builder.nodes)
        finally:
            builder.nodes = outer

    def compute_in(self, dtype: str, first: int = 0) -> None:
        """Cast the inputs from the `first` on, so that a Python float takes this dtype as well."""
        for place in range(first, len(self.inputs)):
            if self.dtypes[place] != dtype:
                self.inputs[place], self.dtypes[place] = self.cast(self.inputs[place], dtype), dtype

    def value(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        if isinstance(operand, float):
            dtype = self.dtypes[0] if self.dtypes else self.dtype
            if "float" not in dtype and not operand.is_integer():
                raise Unsupported(f"{dtype} values and the float {operand:g}")
            operand = self.typed(operand, dtype)
        elif not isinstance(operand, numpy.ndarray):
            operand = numpy.array(operand, numpy.int64)
        return self._builder.constant(operand)

    def typed(self, values: object, dtype: str | None = None) -> numpy.ndarray:
        with numpy.errstate(over="ignore", invalid="ignore"):
            return numpy.array(values).astype(dtype or self.dtype)

    def cast(self, x: str, dtype: str | None = None) -> str:
        return self("Cast", x, to=numpy.dtype(dtype or self.dtype))

    def as_output(self, x: str) -> str:
        """Back from the dtype of `compute_in`."""
        return x if self.dtypes[0] == self.dtype else self.cast(x)

    def indices(self, operand: int) -> str:
        return self.cast(self.inputs[operand], "int64")

    def vector(self, *parts: Extent) -> str:
        numbers = [part for part in parts if isinstance(part, int)]
        if len(numbers) == len(parts):
            return self.value(numbers)
        if len(parts) == 1:
            return str(parts[0])
        return self("Concat", *([p] if isinstance(p, int) else p for p in parts), axis=0)

    def reshape(self, x: str, *parts: Extent) -> str:
        return self("Reshape", x, self.vector(*parts))

    def with_extents(self, part: str, extents: Mapping[int, Extent]) -> str:
        """A slice of the first input, which fails if it is smaller than this.

        ONNX shortens a slice that MXNet refuses, and the shapes that the file declares would be
        wrong then.
        """
        if all(map(self.is_fixed, extents)):
            return part
        return self.reshape(part, *(extents.get(axis, 0) for axis in range(self.rank())))

    def at_least_vector(self, scalar: str) -> str:
        """Classic shapes have no scalars; NumPy's do."""
        return self.reshape(scalar, 1) if self.output_rank() else scalar

    def part(self, x: str, axis: int, start: Extent, end: Extent = END) -> str:
        return self("Slice", x, self.vector(start), self.vector(end), [axis])

    def count_to(self, extent: str, axis: int = 0, rank: int = 1) -> str:
        """0, 1, 2, ... in int64, along one axis of `rank`."""
        numbers = self("Range", 0, self("Squeeze", extent), 1)
        return self.along(numbers, axis, rank)

    def unsqueezed(self, x: str, *axes: int) -> str:
        return self("Unsqueeze", x, axes) if axes else x

    def transposed(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def along(self, x: str, axis: int, rank: int) -> str:
        """A vector, shaped to broadcast along this axis."""
        return self.reshape(x, *(-1 if i == axis else 1 for i in range(rank)))

    def swap(self, x: str, a: int, b: int, rank: int) -> str:
        order = list(range(rank))
        order[a], order[b] = order[b], order[a]
        return self.transposed(x, order)
