"""The plainest form of a translated graph, for the runtimes that optimize nothing themselves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from mxamp.export.builder import Builder, Initializer, OnnxNode
from mxamp.export.onnx import onnx_file

import numpy

_REARRANGING = frozenset(("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"))
_FOLDED = _REARRANGING.union(
    ("Add", "Cast", "Concat", "Div", "Expand", "Gather", "Max", "Min", "Mod", "Mul", "Neg"),
    ("Range", "Reciprocal", "Slice", "Sqrt", "Sub", "Tile"),
)
_LARGEST_FOLDED = 1024  # values; a larger constant takes less room as the nodes that make it


def simplified(source: Builder, known: Mapping[str, numpy.ndarray]) -> Builder:
    """A copy of `source` without the work that needs no input. The values `known` are constant."""
    builder = source.copy()
    _fold_constants(builder, known)
    builder.drop_unused()
    _rearrange_weights(builder)
    _name_outputs_at_their_source(builder)
    builder.drop_unused()
    return builder


def _fold_constants(builder: Builder, known: Mapping[str, numpy.ndarray]) -> None:
    """Also merge nodes that are equal, such as those of a layer that is called at each step."""
    aliases = {name: builder.constant(values) for name, values in known.items()}
    outputs = {port.name for port in builder.outputs}
    seen: dict[str, list[str]] = {}
    nodes = []
    for node in (each.renamed(aliases) for each in builder.nodes if each.outputs[0] not in known):
        is_output = not outputs.isdisjoint(node.outputs)
        if is_output or node.op.startswith("Random") or node.bodies:
            nodes.append(node)
            continue
        key = repr((node.op, node.inputs, len(node.outputs), node.attrs))
        if key not in seen:
            values = _constant_result(builder, node)
            seen[key] = node.outputs if values is None else [builder.constant(values)]
            nodes += [node] * (values is None)
        aliases.update(zip(node.outputs, seen[key]))
    builder.nodes = nodes


def _constant_result(builder: Builder, node: OnnxNode) -> numpy.ndarray | None:
    if node.op not in _FOLDED or not all(map(builder.is_constant, node.inputs)):
        return None
    values = onnx_file.evaluate(node, [builder.initializers[name].values for name in node.inputs])
    return values if values.size <= _LARGEST_FOLDED else None


def _rearrange_weights(builder: Builder) -> None:
    """Store a weight in the shape that its only user wants, still in its own dtype."""
    uses = Counter(name for node in builder.nodes for name in node.reads())
    weights = {name: name for name in builder.initializers if not builder.is_constant(name)}
    aliases: dict[str, str] = {}
    nodes = []
    for old in builder.nodes:
        node = old.renamed(aliases)
        weight = weights.get(node.inputs[0]) if node.inputs and uses[old.inputs[0]] == 1 else None
        if weight and node.op in _REARRANGING and all(map(builder.is_constant, node.inputs[1:])):
            values, dtype = builder.initializers[weight]
            others = [builder.initializers[name].values for name in node.inputs[1:]]
            builder.initializers[weight] = Initializer(
                onnx_file.evaluate(node, [values, *others]), dtype
            )
            aliases[node.outputs[0]] = node.inputs[0]
            continue
        if weight and node.op == "Cast":
            weights[node.outputs[0]] = weight
        nodes.append(node)
    builder.nodes = nodes


def _name_outputs_at_their_source(builder: Builder) -> None:
    """Drop the Identity that only gives an output its name."""
    outputs = {port.name for port in builder.outputs}
    computed = {name for node in builder.nodes for name in node.outputs} - outputs
    names: dict[str, str] = {}
    for node in builder.nodes:
        if node.op == "Identity" and node.outputs[0] in outputs and node.inputs[0] in computed:
            names.setdefault(node.inputs[0], node.outputs[0])
    dropped = set(names.values())
    builder.nodes = [
        node.renamed(names)._replace(outputs=[names.get(name, name) for name in node.outputs])
        for node in builder.nodes
        if node.outputs[0] not in dropped
    ]
