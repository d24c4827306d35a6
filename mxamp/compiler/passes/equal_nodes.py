"""The pass that merges nodes which compute the same.

MXNet does so too, but cannot see into a fused operator, and gives values users that no pass knows.
"""

from __future__ import annotations

from collections.abc import Hashable

from mxamp.compiler import table
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.randomness import is_random
from mxamp.graph.rewrite import rewritten


def with_equal_nodes_merged(graph: Graph) -> Graph:
    """An output keeps its own node, and so its name."""
    heads, first = {head.node for head in graph.heads}, dict[Hashable, Node]()

    def merge(old: Entry, node: Node) -> Entry | None:
        if not _is_pure(node):
            return None
        key = node.op, frozenset(node.attrs.items()), tuple(node.inputs)
        equal = first.setdefault(key, node)
        return None if old.node in heads else Entry(equal, old.output)

    return rewritten(graph, merge)


def _is_pure(node: Node) -> bool:
    """A node without inputs may take its shape from its users."""
    has_effects = node.op in table.WITH_EFFECTS or table.runs_as_called(node.op)
    draws = is_random(node.op, node.attrs, training=True)
    return bool(node.inputs) and not (has_effects or draws or node.subgraphs)
