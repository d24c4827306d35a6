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
            node.attrs = typed_variable(node, dtypes[node.name]).attrs
    return graph


def fully_typed(graph: Graph) -> Graph:
    """A copy in which every variable declares a dtype. Several operators insist on knowing it.

    Those that declare none are float32 if that fits, or else what the parameters are.
    """
    graph = with_dtypes(graph, dict.fromkeys(_untyped_lengths(graph), "int32"))
    untyped = [node.name for node in graph.variables if not node.declared_dtype]
    declared = (node.declared_dtype or FLOAT32 for node in graph.variables)
    guesses = [dict.fromkeys(untyped, dtype) for dtype in dict.fromkeys([FLOAT32, *declared])]
    errors = []
    for guess in (*guesses, {}):
        try:
            types = with_dtypes(graph, guess).infer_types()
        except mx.MXNetError as error:
            errors.append(error)
        else:
            found = {node.name: dtype for (node, _), dtype in types.items() if node.is_variable}
            return with_dtypes(graph, found)
    raise ValueError(f"the dtypes in the model do not agree: {mxnet_cause(errors[0])}")


def _untyped_lengths(graph: Graph) -> list[str]:
    """A masked softmax needs integer lengths, and says so only when it runs."""
    lengths: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op in ("softmax", "log_softmax", "softmin"):
            lengths.update(entry.node for entry in node.inputs[1:])
        elif node in lengths and node.inputs and "dtype" not in node.attrs:
            lengths.add(node.inputs[0].node)
    return [node.name for node in graph.variables if node in lengths and not node.declared_dtype]
