"""The rewriter that every pass is built on. A pass never changes the graph that it is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable, Optional

from mxamp._mxnet.dtypes import FLOAT32, LOW
from mxamp.graph.ir import Entry, Graph, Node, typed_variable

# (an old entry, the copy of its node) -> what its users get; None for that copy's own output.
Replace = Callable[[Entry, Node], Optional[Entry]]


def rewritten(
    graph: Graph, replace: Replace, head: Callable[[Entry, Entry], Entry] | None = None
) -> Graph:
    """A new graph. `replace` is called once for each used entry, inputs first.

    It may change the copy that it is given, whose inputs are the rewritten ones and whose
    subgraphs are still the original's. `head(old, new)` has the last word on each output.
    """
    new: dict[Entry, Entry] = {}
    for node, outputs in graph.used_outputs().items():
        inputs = [new[entry] for entry in node.inputs]
        copy = Node(node.op, node.name, dict(node.attrs), inputs, list(node.subgraphs))
        for entry in outputs:
            new[entry] = replace(entry, copy) or Entry(copy, entry.output)
    return Graph([head(old, new[old]) if head else new[old] for old in graph.heads], graph.attrs)


def with_dtypes(graph: Graph, dtypes: Mapping[str, str | None]) -> Graph:
    """`graph` with its variables declaring these dtypes; None removes a declaration."""

    def declare(_: Entry, node: Node) -> None:
        if node.is_variable and node.name in dtypes:
            node.attrs.pop("__dtype__", None)
            if dtype := dtypes[node.name]:
                node.attrs = typed_variable(node, dtype).attrs

    return rewritten(graph, declare)


def with_shapes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> Graph:
    """`graph` with its variables declaring these shapes."""

    def declare(_: Entry, node: Node) -> None:
        if node.is_variable and node.name in shapes:
            node.attrs["__shape__"] = str(tuple(map(int, shapes[node.name])))

    return rewritten(graph, declare)


def widened(graph: Graph, dtypes: Mapping[str, str]) -> Graph:
    """`graph`, node for node, with float32 in place of every low type.

    `dtypes` overrides what its variables declare.
    """

    def widen(old: Entry, node: Node) -> None:
        if not node.is_variable:
            node.attrs = wide_attrs(node.attrs)
            node.subgraphs = [widened(subgraph, {}) for subgraph in old.node.subgraphs]
        elif dtype := dtypes.get(node.name) or node.declared_dtype:
            node.attrs = typed_variable(node, wide_dtype(dtype)).attrs

    return rewritten(graph, widen)


def wide_dtype(dtype: str) -> str:
    return FLOAT32 if dtype in LOW else dtype


def wide_attrs(attrs: Mapping[str, str]) -> dict[str, str]:
    return {key: wide_dtype(value) if key == "dtype" else value for key, value in attrs.items()}
