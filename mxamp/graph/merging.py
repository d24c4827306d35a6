"""Putting one node in the place of each of several groups of nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Optional

from mxamp.graph.ir import Entry, Graph, Node

Use = tuple[Optional[Node], int]  # an input of a node, or with None a head of the graph


class Merged(NamedTuple):
    node: Node  # without its inputs
    members: Sequence[Node]
    operands: Sequence[Use]  # for each input, one use of it by a member
    users: Mapping[Use, Entry]  # of the members' results outside the group, with what each reads


def uses_of_entries(graph: Graph) -> dict[Entry, list[Use]]:
    uses: dict[Entry, list[Use]] = defaultdict(list)
    for node, entries in (*((node, node.inputs) for node in graph.nodes), (None, graph.heads)):
        for place, entry in enumerate(entries):
            uses[entry].append((node, place))
    return uses


def merged(graph: Graph, groups: Sequence[Merged]) -> Graph:
    """No group may depend on itself by way of other nodes."""
    copies = {x: Node(x.op, x.name, {**x.attrs}, [], x.subgraphs) for x in graph.nodes}
    found = uses_of_entries(graph).items()
    reads = {use: Entry(copies[x.node], x.output) for x, uses in found for use in uses}
    for group in groups:
        reads.update(group.users)
    for node, copy in copies.items():
        copy.inputs = [reads[node, place] for place in range(len(node.inputs))]
    for group in groups:
        group.node.inputs = [reads[use] for use in group.operands]
    return Graph([reads[None, place] for place in range(len(graph.heads))], graph.attrs)
