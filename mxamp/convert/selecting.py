"""The operators that sort, pick or threshold, after which two close runs may differ widely."""

from __future__ import annotations

from mxamp.compiler import table
from mxamp.graph.ir import Graph, Node

DETECTORS = ("_contrib_box_nms", "_contrib_MultiBoxDetection")
PROPOSERS = ("_contrib_Proposal", "_contrib_MultiProposal")
_PICKERS = frozenset(DETECTORS + PROPOSERS).union(
    ("argmax", "argmin", "argmax_channel", "argsort", "topk", "_npi_argmax", "_npi_argmin"),
    ("_contrib_bipartite_matching", "_contrib_MultiBoxTarget"),
)
_COMPARISONS = ("greater", "greater_equal", "lesser", "lesser_equal", "equal", "not_equal")
_THRESHOLDS = frozenset(
    pattern.format(name)
    for name in (*_COMPARISONS, "less", "less_equal")
    for pattern in ("_{}", "_{}_scalar", "broadcast_{}", "_npi_{}", "_npi_{}_scalar")
).union(("round", "rint", "floor", "ceil", "fix", "trunc"))


def selecting_nodes(graph: Graph) -> list[Node]:
    # A threshold ahead of further layers is an activation function, and is judged like one.
    feeds_layer: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op in table.PRODUCTS or node in feeds_layer:
            feeds_layer.update(entry.node for entry in node.inputs)
    return [
        node
        for node in graph.nodes
        if (node.op in _PICKERS and node.attrs.get("ret_typ") != "value")
        or (node.op in _THRESHOLDS and node not in feeds_layer)
    ]
