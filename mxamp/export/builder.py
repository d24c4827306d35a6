"""An ONNX graph as plain Python objects, while it is being built."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Union

import numpy

OPSET = 17
IR_VERSION = 8  # the one that came with this opset, so that older runtimes read the file


class Subgraph(NamedTuple):
    """The body of a loop, or a branch. It may read the values around it."""

    inputs: dict[str, str]  # the dtype of each, in order
    outputs: dict[str, str]
    nodes: list[OnnxNode]
    scalars: int = 0  # how many of the first inputs are declared as such; the others have no shape


# A numpy dtype stands for ONNX's code of that type.
Attribute = Union[int, float, str, Sequence[int], Sequence[str], numpy.dtype, Subgraph]


def data_path(path: Path) -> Path:
    """Where a model that is too large for one file keeps its weights."""
    return path.with_name(f"{path.name}.data")


class OnnxNode(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: Mapping[str, Attribute]

    @property
    def bodies(self) -> dict[str, Subgraph]:
        return {key: value for key, value in self.attrs.items() if isinstance(value, Subgraph)}

    def reads(self) -> Iterator[str]:
        """Its inputs, and those of the nodes inside it."""
        yield from self.inputs
        for body in self.bodies.values():
            for node in body.nodes:
                yield from node.reads()

    def renamed(self, names: Mapping[str, str]) -> OnnxNode:
        """The same node, reading other values in place of these."""
        bodies = {
            key: body._replace(nodes=[node.renamed(names) for node in body.nodes])
            for key, body in self.bodies.items()
        }
        inputs = [names.get(name, name) for name in self.inputs]
        return OnnxNode(self.op, inputs, self.outputs, {**self.attrs, **bodies})


class Initializer(NamedTuple):
    values: numpy.ndarray  # float32 for bfloat16, which numpy lacks
    dtype: str


class Port(NamedTuple):
    """An input or output of the graph."""

    name: str
    dtype: str
    shape: Sequence[int | str]  # a dynamic axis has a name


class Builder:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.nodes: list[OnnxNode] = []
        self.initializers: dict[str, Initializer] = {}
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self._names = set(reserved)
        self._constant_names: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._constants: dict[tuple[str, tuple[int, ...], bytes], str] = {}

    def copy(self) -> Builder:
        other = Builder()
        vars(other).update({key: copy.copy(value) for key, value in vars(self).items()})
        return other

    def unique(self, stem: str) -> str:
        name = stem
        while name in self._names:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._names.add(name)
        return name

    def constant(self, values: numpy.ndarray) -> str:
        key = (values.dtype.name, values.shape, values.tobytes())
        if key not in self._constants:
            self._constants[key] = self.unique("constant")
            self._constant_names.add(self._constants[key])
        self.initializers[self._constants[key]] = Initializer(values, values.dtype.name)
        return self._constants[key]

    def is_constant(self, name: str) -> bool:
        """Whether this is an initializer that a translator made, and no weight of the model."""
        return name in self._constant_names

    def drop_unused(self) -> None:
        """Remove what no output depends on, about which onnxruntime would warn."""
        needed = {port.name for port in self.outputs}
        self.nodes = _needed_nodes(self.nodes, needed)
        self.initializers = {k: v for k, v in self.initializers.items() if k in needed}


def _needed_nodes(nodes: Sequence[OnnxNode], needed: set[str]) -> list[OnnxNode]:
    """The nodes that compute the values `needed`, to which all that they read is added."""
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs, *(body.outputs for body in node.bodies.values()))
            bodies = {
                key: body._replace(nodes=_needed_nodes(body.nodes, needed))
                for key, body in node.bodies.items()
            }
            kept.append(node._replace(attrs={**node.attrs, **bodies}))
    return kept[::-1]
