"""Putting a small graph in place of a node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, Optional

from mxamp._mxnet import Symbol, mx
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten

# From the copy of a node, whose inputs are rewritten already, to its outputs; None keeps it.
Expand = Callable[[Node], Optional[Sequence[Entry]]]


def expanded(graph: Graph, expand: Expand) -> Graph:
    """A new graph. `expand` is called once for each node, inputs first."""
    results: dict[Node, Sequence[Entry] | None] = {}

    def replace(old: Entry, node: Node) -> Entry | None:
        if node not in results:
            results[node] = expand(node)
        outputs = results[node]
        return outputs[old.output] if outputs else None

    return rewritten(graph, replace)


def inlined(graph: Graph, inputs: Sequence[Entry]) -> list[Entry]:
    """The heads of a copy of `graph` that reads these inputs in place of its variables."""
    given = dict(zip(graph.variables, inputs))
    return rewritten(graph, lambda old, _: given.get(old.node)).heads


def built(
    name: str, build: Callable[..., Sequence[Symbol]], inputs: Sequence[Entry]
) -> list[Entry]:
    """The outputs of `build`, which is written with `mx.sym`, for these inputs."""
    given = {f"__mxamp_input_{number}": entry for number, entry in enumerate(inputs)}
    with mx.name.Prefix(f"{name}_"):
        graph = Graph.from_symbol(mx.sym.Group(list(build(*map(mx.sym.var, given)))))
    return inlined(graph, [given[node.name] for node in graph.variables])
