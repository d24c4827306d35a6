"""Which nodes of a graph count as layers, and which parameters belong to each."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from mxamp.checkpoint.upgrade import slot_names
from mxamp.compiler import table
from mxamp.compiler.policy import Policy, Role
from mxamp.graph.ir import Entry, Graph, Node

_CASTS = ("Cast", "amp_cast")


@dataclass
class Layer:
    """The nodes of one name. Gluon repeats a name when a block is called more than once."""

    name: str
    op: str
    computes_low: bool = False
    nodes: list[Node] = field(default_factory=list)
    data: set[Entry] = field(default_factory=set)  # its inputs that are not weights
    weights: dict[str, None] = field(default_factory=dict)  # an ordered set
    exact: set[str] = field(default_factory=set)  # the weights that must not be rounded


def find_layers(graph: Graph, params: Collection[str], policy: Policy) -> dict[str, Layer]:
    """The nodes that compute in low precision or use a parameter, inputs first."""
    layers: dict[str, Layer] = {}
    heads = {head.node for head in graph.heads}
    # For a parameter, and for a mere rearrangement of some, their names.
    made_of: dict[Node, list[str]] = {}
    for node in graph.all_nodes():
        if node.is_variable:
            if node.name in params:
                made_of[node] = [node.name]
            continue
        sources = [made_of.get(entry.node, []) for entry in node.inputs]
        only_moves = node.op in _CASTS or table.is_exact(node.op, node.attrs)
        if only_moves and all(sources) and node not in heads:
            made_of[node] = list(dict.fromkeys(name for names in sources for name in names))
            continue
        is_low = policy.role(node.op, node.attrs) is Role.LOW
        if not (is_low or any(sources)):
            continue
        layer = layers.setdefault(node.name, Layer(node.name, node.op))
        layer.nodes.append(node)
        layer.computes_low |= is_low
        layer.data.update(entry for entry, names in zip(node.inputs, sources) if not names)
        slots = dict(enumerate(slot_names(node))) if any(sources) else {}
        for position, names in enumerate(sources):
            layer.weights.update(dict.fromkeys(names))
            if node.op in table.NORMALISATION or table.stays_wide(node.op, slots.get(position, "")):
                layer.exact.update(names)
    return layers
