"""Running a graph for inference, untouched by `mxamp.init` and by MXNet's operator fusion."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import at_least_float32, classic, dense
from mxamp.casting.graph import Entry, Graph, integers

import numpy

Shapes = Mapping[str, tuple[int, ...]]
Found = dict[Entry, tuple[int, ...]]

_MAX_BUILT_IN_BATCH = 4096


@contextmanager
def semantics(numpy_shapes: bool) -> Iterator[None]:
    """Classic arrays and a model's own meaning of shapes, whatever the caller has set."""
    with mx.util.np_array(False), mx.util.np_shape(numpy_shapes), mx.autograd.pause():
        yield


class Program:
    """A graph that is ready to run. A bound executor would fuse layers, and log that it did."""

    def __init__(self, graph: Graph) -> None:
        self._names = [variable.name for variable in graph.variables]
        self.dtypes = {variable.name: variable.declared_dtype for variable in graph.variables}
        self._op = mx.nd.CachedOp(graph.to_symbol())

    def __call__(self, values: Mapping[str, NDArray]) -> list[NDArray]:
        outputs = self._op(*(classic(values[name]) for name in self._names))
        return outputs if isinstance(outputs, list) else [outputs]


def infer_shapes(graph: Graph, entries: Sequence[Entry], shapes: Shapes) -> Found:
    """The shapes of those `entries` that the inputs' shapes decide."""
    whole = Graph([*entries, *graph.heads], graph.attrs)
    used = {node.name: shapes[node.name] for node in whole.variables if node.name in shapes}
    found = whole.to_symbol().infer_shape_partial(**used)[1] or ()
    return {entry: shape for entry, shape in zip(entries, found) if shape and min(shape) > 0}


def shape_error(graph: Graph, shapes: Shapes) -> Exception | None:
    """The objection to these input shapes, if there is one."""
    reshapes = [(node.inputs[0], Entry(node)) for node in graph.nodes if node.op == "Reshape"]
    try:
        found = infer_shapes(graph, [entry for pair in reshapes for entry in pair], shapes)
    except mx.MXNetError as error:
        return error
    # MXNet's inference lets a reshape change the size, and the process aborts when that runs.
    for old, new in reshapes:
        if old in found and new in found and math.prod(found[old]) != math.prod(found[new]):
            return ValueError(f"{new.node.name} cannot reshape {found[old]} to {found[new]}")
    return None


def built_in_batch(graph: Graph, shapes: Shapes) -> int | None:
    """The batch size at which these shapes fit, for a graph that spells one out."""
    extents = set()
    for node in graph.nodes:
        numbers = integers(node.attrs.get("shape", ""))
        # Only a reshape that leaves nothing open can have its batch axis elsewhere than first.
        extents.update(numbers if min(numbers, default=0) > 0 else numbers[:1])
    # Divisors too, since a batch is often merged with a time axis.
    sizes = [
        n for n in range(1, _MAX_BUILT_IN_BATCH + 1) if any(e > 0 and e % n == 0 for e in extents)
    ]
    for size in sizes:
        if not shape_error(graph, {name: (size, *shape[1:]) for name, shape in shapes.items()}):
            return size
    return None


def shapes_of(arrays: Mapping[str, NDArray]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(array.shape) for name, array in arrays.items()}


def to_numpy(array: NDArray) -> numpy.ndarray:
    """Dense, and float32 if it was in low precision."""
    return at_least_float32(dense(array)).asnumpy()


def from_numpy(values: numpy.ndarray) -> NDArray:
    return mx.nd.array(values, ctx=mx.cpu(), dtype=values.dtype)
