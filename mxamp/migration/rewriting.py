"""Making a changed copy of a graph, in one sweep."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable, Optional

from mxamp._mxnet import mx
from mxamp._mxnet.dtypes import FLOAT32
from mxamp.casting.graph import Entry, Graph, Node, typed_variable
from mxamp.migration.messages import mxnet_cause

# (an old entry, the copy of its node) -> what its users get; None for that copy's own output.
Replace = Callable[[Entry, Node], Optional[Entry]]


def rewritten(graph: Graph, replace: Replace) -> Graph:
    """`replace` is called once for each used entry, inputs first. Subgraphs are shared."""
    outputs: dict[Node, list[Entry]] = {node: [] for node in graph.nodes}
    for entry in graph.used_entries():
        outputs[entry.node].append(entry)
    new: dict[Entry, Entry] = {}
    for node in graph.nodes:
        inputs = [new[entry] for entry in node.inputs]
        copy = Node(node.op, node.name, dict(node.attrs), inputs, list(node.subgraphs))
        for entry in outputs[node]:
            new[entry] = replace(entry, copy) or Entry(copy, entry.output)
    return Graph([new[head] for head in graph.heads], graph.attrs)


def copied(graph: Graph) -> Graph:
    return rewritten(graph, lambda entry, copy: None)


def with_dtypes(graph: Graph, dtypes: Mapping[str, str]) -> Graph:
    """A copy whose variables declare these dtypes."""
    graph = copied(graph)
    for node in graph.variables:
        if node.name in dtypes:
            _declare(node, dtypes[node.name])
    return graph


def declare_dtypes(graph: Graph) -> Graph:
    """Give each variable a dtype, in place, since several operators insist on knowing it.

    Those that declare none are float32 if that fits, or else what the parameters are.
    """
    for node in _untyped_lengths(graph):
        _declare(node, "int32")
    untyped = [node for node in graph.variables if not node.declared_dtype]
    declared = [node.declared_dtype for node in graph.variables if node.declared_dtype]
    errors = []
    for guess in dict.fromkeys([FLOAT32, *declared, None]):
        for node in untyped:
            _declare(node, guess)
        try:
            types = graph.infer_types()
        except mx.MXNetError as error:
            errors.append(error)
        else:
            for node in untyped:
                _declare(node, types[Entry(node)])
            return graph
    raise ValueError(f"the dtypes in the model do not agree: {mxnet_cause(errors[0])}")


def _declare(node: Node, dtype: str | None) -> None:
    attrs = {key: value for key, value in node.attrs.items() if key != "__dtype__"}
    node.attrs = typed_variable(node, dtype).attrs if dtype else attrs


def _untyped_lengths(graph: Graph) -> list[Node]:
    """A masked softmax needs integer lengths, and says so only when it runs."""
    lengths: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op in ("softmax", "log_softmax", "softmin"):
            lengths.update(entry.node for entry in node.inputs[1:])
        elif node in lengths and node.inputs and "dtype" not in node.attrs:
            lengths.add(node.inputs[0].node)
    return [node for node in graph.variables if node in lengths and not node.declared_dtype]
