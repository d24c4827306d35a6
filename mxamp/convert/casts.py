"""The passes around `cast_graph` that mark conversion's casts, so that it can be undone.

Each returns a new graph.
"""

from __future__ import annotations

from collections.abc import Collection

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler import table
from mxamp.compiler.options import SCOPE_ATTR, STORAGE_ATTR
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten

# These three are written into converted files.
ADDED_ATTR = "__mxamp_cast__"  # on a Cast that conversion put in
KEPT_ATTR = "__mxamp_keep__"  # on a node that has a dtype of its own: that dtype
_RENAMED_ATTR = "__mxamp_name__"  # on a node that gave its name to the Cast after it: that name
# During the pass, on a Cast of the model's own.
_OWN_ATTR = "__mxamp_own__"


def without_added_casts(graph: Graph) -> Graph:
    """Drop the casts of an earlier conversion, MXNet's included. Kept layers stay marked."""

    def replace(old: Entry, node: Node) -> Entry | None:
        if node.op == "amp_multicast":
            return node.inputs[old.output]
        if node.op == "amp_cast" or ADDED_ATTR in node.attrs or STORAGE_ATTR in node.attrs:
            return node.inputs[0]
        node.name = node.attrs.pop(_RENAMED_ATTR, node.name)
        if KEPT_ATTR in node.attrs:
            node.attrs[SCOPE_ATTR] = node.attrs.pop(KEPT_ATTR)
        node.subgraphs = [without_added_casts(subgraph) for subgraph in old.node.subgraphs]
        return None

    return rewritten(graph, replace)


def without_idle_casts(graph: Graph) -> Graph:
    """Drop casts from float32 to float32, but not on an input, whose dtype is the caller's."""
    if not any(node.op == "Cast" for node in graph.nodes):
        return graph
    types, heads = graph.infer_types(), set(graph.heads)
    raw: set[Node] = set()

    def replace(old: Entry, node: Node) -> Entry | None:
        is_raw = all(entry.node in raw for entry in old.node.inputs)
        if node.is_variable or (is_raw and table.is_exact(node.op, node.attrs)):
            raw.add(old.node)
        if node.op == "Cast" and types[old] == types[old.node.inputs[0]] == FLOAT32:
            if not is_raw and old not in heads:
                return node.inputs[0]
            node.attrs[_OWN_ATTR] = "idle"
        return None

    return rewritten(graph, replace)


def with_precision_marks(graph: Graph, kept: Collection[str], compute_low: bool) -> Graph:
    """Tell `cast_graph` which nodes stay float32, and mark the model's own casts."""
    heads = set(graph.heads)

    def replace(old: Entry, node: Node) -> None:
        node.subgraphs = [
            with_precision_marks(each, kept, compute_low) for each in old.node.subgraphs
        ]
        if node.is_variable or node.op == "Custom":  # which would get our attributes as arguments
            return
        if own_dtype := FLOAT32 if node.name in kept else old.node.attrs.get(SCOPE_ATTR):
            node.attrs[SCOPE_ATTR] = node.attrs[KEPT_ATTR] = own_dtype
        if node.attrs.get(_OWN_ATTR) == "idle":  # the pass would drop it
            node.op, node.attrs = "_copy", {_OWN_ATTR: "idle", SCOPE_ATTR: FLOAT32}
        elif node.op == "Cast":
            node.attrs[_OWN_ATTR] = "active"
        # No Cast can be given the name of a split's output, so the split is done in float32.
        if not compute_low or (old in heads and node.op in ("SliceChannel", "_split_v2")):
            node.attrs[SCOPE_ATTR] = FLOAT32

    return rewritten(graph, replace)


def with_marked_casts(graph: Graph, mark: str) -> Graph:
    """After `cast_graph`: put `mark` on the casts that it added, and restore the model's own."""

    def replace(old: Entry, node: Node) -> None:
        node.subgraphs = [with_marked_casts(each, mark) for each in old.node.subgraphs]
        own = node.attrs.pop(_OWN_ATTR, None)
        if own == "idle":
            node.op, node.attrs = "Cast", {"dtype": FLOAT32}
        elif node.op in ("Cast", "amp_cast") and own is None:
            node.attrs[mark] = "1"

    return rewritten(graph, replace)


def with_output_names(graph: Graph, output_names: list[str]) -> Graph:
    """A Cast that was added at an output takes that output's name."""
    names: dict[Node, str] = {}
    displaced = set()
    for (node, _), output_name in zip(graph.heads, output_names):
        source = node
        while ADDED_ATTR in source.attrs:
            source = source.inputs[0].node
        if source is not node and not source.is_variable:
            names[node] = output_name.removesuffix("_output")
            if source.name == names[node]:
                displaced.add(source)

    def rename(old: Entry, node: Node) -> None:
        if old.node in displaced:
            node.attrs[_RENAMED_ATTR], node.name = old.node.name, f"{old.node.name}_low"
        node.name = names.get(old.node, node.name)

    return rewritten(graph, rename)
