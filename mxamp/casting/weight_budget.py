"""Keeping a model that is not hybridized within the memory that float32 takes.

In training, a bfloat16 convolution keeps a copy of its weight for the backward pass. Its smaller
activations usually more than make up for that. Where they do not, some layers stay float32.
"""

from __future__ import annotations

import math
from contextlib import suppress

from mxamp._mxnet import mx
from mxamp.compiler.decisions import Layer
from mxamp.graph.ir import Entry, Graph
from mxamp.graph.shapes import Shapes, infer_shapes

# Both count values of two bytes. A normalization or an activation follows nearly every layer.
_SAVED_FOR_EACH_OUTPUT = 2
_NEGLIGIBLE = 2**22


def over_budget(graph: Graph, shapes: Shapes) -> frozenset[str]:
    """The convolutions to keep in float32. Those with the most weights for each output go first."""
    layers = [node for node in graph.nodes if node.op == "Convolution"]
    weights = {node: math.prod(shapes.get(node.inputs[1].node.name, (0,))) for node in layers}
    found = {}
    if sum(weights.values()) > _NEGLIGIBLE:
        with suppress(mx.MXNetError):  # running the graph will report it
            found = infer_shapes(graph, list(map(Entry, layers)), shapes)
    saved = {x.node: _SAVED_FOR_EACH_OUTPUT * math.prod(shape) for x, shape in found.items()}
    kept = sorted(saved, key=lambda node: weights[node] / saved[node])
    excess = sum(weights[node] - saved[node] for node in kept)
    while excess > _NEGLIGIBLE:
        node = kept.pop()
        excess -= weights[node] - saved[node]
    return frozenset(node.name for node in saved.keys() - kept)


def as_over_budget(layer: Layer) -> Layer:
    reason = "a bfloat16 copy of its weight would take more memory than its outputs save"
    return layer._replace(reason=reason, advice="use a larger batch, or hybridize")
