"""Translating a whole graph, or listing everything that stands in the way."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from mxamp._mxnet import NDArray
from mxamp._mxnet.dtypes import dtype_of
from mxamp.export.axes import Axes, Dimension
from mxamp.export.builder import Builder, Initializer, OnnxNode, Port
from mxamp.export.inference import all_types
from mxamp.export.obstacles import first_ones, obstacles, refusal
from mxamp.export.onnx.simplify import simplified
from mxamp.export.operation import HINTS, Operation, Surroundings, UnknownShape
from mxamp.export.registry import TRANSLATORS
from mxamp.graph.attributes import Unsupported
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.running import to_numpy
from mxamp.verify.selections import Cut

import numpy

_NODE_IN_COMPLAINT = re.compile(r"(?:node name: |with name '|[Nn]ode \()([^\s')]+)")


class Translation:
    """A variable that is neither one of `inputs` nor of `params` becomes zeros.

    Whatever uses an output of one of `cuts` reads a further input in its place, and the cuts'
    own inputs and outputs become further outputs, as in `selections.cut`.
    """

    def __init__(
        self,
        graph: Graph,
        params: Mapping[str, NDArray],
        inputs: Sequence[str],
        axes: Axes,
        cuts: Sequence[Cut] = (),
    ) -> None:
        self._graph, self._params, self._axes, self._types = graph, params, axes, all_types(graph)
        variables = {node.name: Entry(node) for node in graph.variables}
        self._inputs = {name: variables[name] for name in inputs if name in variables}
        self._builder, self._graph_heads = Builder(variables), set(graph.heads)
        self._around = Surroundings(self._builder, axes, self._types, self._inline, {})
        names = [self._builder.unique(name) for name in graph.to_symbol().list_outputs()]
        choices = {entry: name for cut in cuts for name, entry in cut.entries.items()}
        self._values: dict[Entry, str] = {}
        self._origins: dict[str, Node] = {}  # of each ONNX node, by its first output
        computed: dict[Entry, str] = {}
        problems, unshaped = obstacles(graph), dict[Node, str]()
        for node, outputs in graph.used_outputs().items():
            values = [""] * (1 + max(entry.output for entry in outputs))
            start = len(self._builder.nodes)
            try:
                values = values if node in problems else self._translated(outputs[0])
            except Unsupported as problem:
                kind = unshaped if isinstance(problem, UnknownShape) else problems
                kind[node] = f"{'an input' if node.is_variable else node.op} with {problem}"
            self._origins.update({each.outputs[0]: node for each in self._builder.nodes[start:]})
            for entry in outputs:
                computed[entry] = values[entry.output]
                self._values[entry] = choices.get(entry, computed[entry])
        if problems or unshaped:
            raise ValueError(refusal(graph, {**problems, **first_ones(graph, unshaped, problems)}))
        self._inputs.update({name: entry for entry, name in choices.items()})
        heads = [(head, self._values[head]) for head in graph.heads]
        for cut in cuts:
            heads += [(entry, self._values[entry]) for entry in cut.node.inputs]
            heads += [(entry, computed[entry]) for entry in cut.entries.values()]
        names += [self._builder.unique("probe") for _ in heads[len(names) :]]
        self._outputs = {name: entry for name, (entry, _) in zip(names, heads)}
        for name, (entry, value) in zip(names, heads):
            self._origins[name] = entry.node
            self._builder.nodes.append(OnnxNode("Identity", [value], [name], {}))

    def finished(self, dimensions: Collection[Dimension] = ()) -> Builder:
        """The ONNX graph, in which these dimensions are dynamic."""

        def port(name: str, entry: Entry) -> Port:
            return Port(name, self._types[entry], self._axes.declared(entry, dimensions, name))

        builder = self._builder
        builder.inputs = [port(*each) for each in self._inputs.items()]
        builder.outputs = [port(*each) for each in self._outputs.items()]
        fixed = {
            name: numpy.array([self._axes.shape(entry)[axis] for axis in axes], numpy.int64)
            for name, (entry, axes) in self._around.extents.items()
            if all(self._axes.is_fixed(entry, axis, dimensions) for axis in axes)
        }
        return simplified(builder, fixed)

    def layer_of(self, name: str) -> str:
        """The layer that an ONNX node came from, if it is one of this translation."""
        return self._origins[name].name if name in self._origins else name

    def explanation(self, complaint: str) -> str | None:
        """A refusal for the layer that a complaint of onnx or onnxruntime names, if any."""
        for name in _NODE_IN_COMPLAINT.findall(complaint):
            if node := self._origins.get(name):
                dtypes = " and ".join(dict.fromkeys(self._types[entry] for entry in node.inputs))
                return refusal(self._graph, {node: f"{node.op} with {dtypes or 'its dtype'}"})
        return None

    def _inline(self, graph: Graph, values: Sequence[str]) -> list[str]:
        self._values.update(zip(map(Entry, graph.variables), values))
        for node, outputs in graph.used_outputs().items():
            if not node.is_variable:
                try:
                    results = self._translated(outputs[0])
                except Unsupported as problem:
                    raise type(problem)(f"{node.op} with {problem}") from None
                self._values.update({entry: results[entry.output] for entry in outputs})
        return [self._values[head] for head in graph.heads]

    def _translated(self, output: Entry) -> list[str]:
        node = output.node
        if node.is_variable and node.name in self._params:
            array = self._params[node.name]
            dtype, values = dtype_of(array), to_numpy(array)
            values = values.astype(dtype) if dtype == "float16" else values
            self._builder.initializers[node.name] = Initializer(values, dtype)
            return [node.name]
        op = Operation(output, [self._values[entry] for entry in node.inputs], self._around)
        if node.is_variable:
            is_input = node.name in self._inputs
            return [node.name if is_input else op("Expand", 0.0, op.inferred_shape())]
        if op.dtype == "bfloat16":
            raise Unsupported("a result in bfloat16")
        result = TRANSLATORS[node.op].translate(op)
        op.without_effect(*HINTS)
        op.refuse_unread()
        if output in self._graph_heads:
            self._axes.shape(output)  # the file has to declare it
        return [result] if isinstance(result, str) else result
