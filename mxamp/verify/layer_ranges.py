"""The ranges of each layer's weights and activations, measured in float32."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from mxamp._mxnet.arrays import stored_values
from mxamp._mxnet.dtypes import CASTABLE, dtype_of
from mxamp.checkpoint.labels import without_loss_layers
from mxamp.convert.converter import Converter
from mxamp.convert.layers import Layer, find_layers
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.running import Program, shapes_of, to_numpy
from mxamp.graph.shapes import Shapes, infer_shapes
from mxamp.numerics.ranges import Range
from mxamp.verify.measuring import run_once
from mxamp.verify.repeatable import repeatable
from mxamp.verify.samples import Samples

_VALUES_AT_ONCE = 2**26  # activations held in memory by one run


class LayerRanges(NamedTuple):
    weights: dict[str, Range]
    inputs: Range
    outputs: Range


def measure_ranges(
    converter: Converter, samples: Samples, training: bool = False
) -> dict[str, LayerRanges]:
    """Inside control flow only weights are seen."""
    dtype, params = converter.policy.dtype, samples.model.params
    weights = {
        name: Range(dtype, [to_numpy(stored_values(array))])
        for name, array in params.items()
        if dtype_of(array) in CASTABLE
    }
    graph = without_loss_layers(converter.plain)
    layers = find_layers(graph, params, converter.policy)
    visible = set(graph.nodes)
    sides = {name: _activations(layer, visible) for name, layer in layers.items()}
    seen = {entry: Range(dtype) for pair in sides.values() for side in pair for entry in side}
    wide = converter.storage.wide_arrays()
    for entries in _groups(graph, list(seen), shapes_of(samples.batches[0])):
        part = Graph(entries, graph.attrs)
        program = Program(repeatable(part))
        for batch in samples.batches:
            for entry, values in zip(entries, run_once(program, part, {**wide, **batch}, training)):
                seen[entry].add(values)
    return {
        name: LayerRanges(
            {weight: weights[weight] for weight in layer.weights if weight in weights},
            *(
                Range.merged(dtype, map(seen.__getitem__, side))
                for side in sides.get(name, ((), ()))
            ),
        )
        for name, layer in converter.layers.items()
    }


def _activations(layer: Layer, visible: set[Node]) -> tuple[list[Entry], list[Entry]]:
    """What the layer reads besides its weights, if it rounds that, and what it writes."""
    nodes = [node for node in layer.nodes if node in visible]
    inputs = [entry for node in nodes for entry in node.inputs if entry in layer.data]
    return inputs if layer.computes_low else [], [Entry(node) for node in nodes]


def _groups(graph: Graph, entries: list[Entry], shapes: Shapes) -> Iterator[list[Entry]]:
    if not entries:
        return
    found = infer_shapes(graph, entries, shapes)
    group: list[Entry] = []
    size = 0
    for entry in entries:
        if size > _VALUES_AT_ONCE:
            yield group
            group, size = [], 0
        group.append(entry)
        size += math.prod(found.get(entry, ()))
    yield group
