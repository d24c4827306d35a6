"""Undoing MKLDNN fusion and `optimize_for`. A fused node holds the layers that it replaced."""

from __future__ import annotations

from typing import Callable

from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.splicing import expanded, inlined


def is_fused(node: Node) -> bool:
    """A quantized node is not: its layers no longer say what it computes."""
    is_subgraph = node.op == "_CachedOp" or node.op.startswith("_sg_mkldnn_")
    return is_subgraph and len(node.subgraphs) == 1 and not node.is_set("quantized")


def is_plain_subgraph(node: Node) -> bool:
    """What a backend without operators of its own leaves. MXNet saves it, and cannot run that."""
    return node.op == "_CachedOp" and is_fused(node)


def unfolded(graph: Graph, is_chosen: Callable[[Node], bool] = is_fused) -> Graph:
    """The last layer of each fused node takes its name, so that the outputs keep theirs."""

    def unfold(node: Node) -> list[Entry] | None:
        if not is_chosen(node):
            return None
        heads = inlined(unfolded(node.subgraphs[0], is_chosen), node.inputs)
        if len(heads) == 1 and heads[0] not in node.inputs:
            heads[0].node.name = node.name
        return heads

    return expanded(graph, unfold)
