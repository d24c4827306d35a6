"""Questions about a graph that several passes ask. Each takes one sweep over its nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Callable

from mxamp.graph.ir import Entry, Graph, Node, integers

Predicate = Callable[[Node], bool]

# The first input of known shape settles the output of these, and their other inputs too.
_SETTLING = ("add_n", "where", "Concat", "stack", "_npi_concatenate", "_maximum", "_minimum")


def user_counts(graph: Graph) -> Counter[Entry]:
    """Being an output of the graph counts as one use."""
    return Counter([*(entry for node in graph.nodes for entry in node.inputs), *graph.heads])


def made_of(graph: Graph, variables: Collection[str], by: Predicate = lambda _: True) -> set[Node]:
    """These variables, and what is computed from them alone, `by` such operators."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.is_variable:
            belongs = node.name in variables
        else:
            belongs = all(entry.node in found for entry in node.inputs) and by(node)
        if belongs:
            found.add(node)
    return found


def read_only_by(graph: Graph, readers: Predicate, through: Predicate) -> set[Node]:
    """The nodes whose values end in `readers` alone, after any number of nodes `through`."""
    escaping = {head.node for head in graph.heads}
    for node in reversed(graph.nodes):
        if not readers(node) and (node in escaping or not through(node)):
            escaping.update(entry.node for entry in node.inputs)
    return set(graph.nodes) - escaping


def after(graph: Graph, sources: Predicate, through: Predicate) -> set[Node]:
    """The `sources`, and what their values reach by nodes `through` alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        if sources(node) or (through(node) and any(entry.node in found for entry in node.inputs)):
            found.add(node)
    return found


def before(graph: Graph, readers: Predicate, through: Predicate) -> set[Node]:
    """The nodes whose values reach one of `readers`, by nodes `through` alone."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if readers(node) or (node in found and through(node)):
            found.update(entry.node for entry in node.inputs)
    return found


def leaves_extent_open(node: Node) -> bool:
    """Whether it is an array of known rank, such as a first state, whose users decide an extent."""
    if node.op == "expand_dims":
        return leaves_extent_open(node.inputs[0].node)
    extents = integers(node.attrs.get("shape", ""))
    return not (node.is_variable or node.inputs) and min(extents, default=1) <= 0


def awaiting_shape(graph: Graph) -> set[Node]:
    """The nodes whose shapes MXNet may not know yet when it first comes to them."""
    found: set[Node] = set()
    for node in graph.nodes:
        waits = [entry.node in found for entry in node.inputs[: 1 if node.op == "RNN" else None]]
        settles = node.op in _SETTLING or node.op.startswith("elemwise_")
        if (all(waits) if settles else any(waits)) or leaves_extent_open(node):
            found.add(node)
    return found
