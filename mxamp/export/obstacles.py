"""What keeps a graph from export, and the message that says so. It needs no shapes and no onnx."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import mxamp.export.operators  # noqa: F401 (fills the table)
from mxamp._util.messages import some
from mxamp.checkpoint.deployment import cut_advice, downstream
from mxamp.export.registry import objection
from mxamp.graph.control_flow import subgraph_bindings
from mxamp.graph.ir import Graph, Node


def obstacles(graph: Graph) -> dict[Node, str]:
    """The nodes that are known, without any shapes, to have no translation."""
    found = {}
    for node, outputs in graph.used_outputs().items():
        bodies = node.subgraphs if subgraph_bindings(node) else []
        inner = dict.fromkeys(text for body in bodies for text in obstacles(body).values())
        if not node.is_variable and (text := objection(node, outputs) or " and ".join(inner)):
            found[node] = text
    return found


def refusal(graph: Graph, problems: Mapping[Node, str], target: str = "ONNX") -> str:
    layers: dict[str, dict[str, None]] = {}
    for node, problem in problems.items():
        layers.setdefault(problem, {})[node.name] = None
    listed = "; ".join(f"{problem} (in {some(names)})" for problem, names in layers.items())
    return f"no translation to {target} for {listed}{cut_advice(graph, problems)}"


def first_ones(
    graph: Graph, unshaped: Mapping[Node, str], problems: Collection[Node]
) -> dict[Node, str]:
    """A shape is unknown in all that follows its cause, which is not worth reporting."""
    after = downstream(graph, [*unshaped, *problems])
    return {
        node: text
        for node, text in unshaped.items()
        if after.isdisjoint(entry.node for entry in node.inputs)
    }
