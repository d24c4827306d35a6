"""Running a graph that has its casts already, such as a converted model's, on a CPU.

The graph's own types take the place of a device's plan, and the emulation follows that.
"""

from __future__ import annotations

from collections.abc import Collection

from mxamp._mxnet import mx
from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW
from mxamp.compiler import rules
from mxamp.compiler.backends import cpu_backends
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.lowering import Call, Lowering, ValueType, stored
from mxamp.compiler.options import Options
from mxamp.compiler.passes.lower import CastPass, Value
from mxamp.compiler.pipeline import lowered
from mxamp.compiler.policy import Policy
from mxamp.graph.ir import Entry, Graph, Node, typed_variable
from mxamp.graph.shapes import Shapes
from mxamp.graph.types import has_low_values
from mxamp.kernels import kernels_for


def emulated(graph: Graph, parameters: Collection[str], shapes: Shapes | None = None) -> Graph:
    """`parameters` keep their dtype; other low variables, and the outputs, become float32.

    Without the inputs' `shapes`, the result holds MXNet's own operators alone.
    """
    if not has_low_values(graph):
        return graph
    backends = cpu_backends(kernels_for(mx.cpu())) if shapes else cpu_backends()
    options = Options(
        Policy(FLOAT32), backends, training=False, shapes=shapes or {}, parameters=parameters
    )
    return lowered(graph, options, _Replay).graph


class _Replay(CastPass):
    def __init__(self, graph: Graph, options: Options) -> None:
        super().__init__(graph, options)
        self._types = graph.infer_types()

    def _type_of(self, entry: Entry) -> ValueType:
        return rules.emulated_type(stored(self._types[entry]))

    def _variable(self, node: Node) -> Value:
        value = super()._variable(node)
        if value.type.dtype not in LOW or node.name in self._options.parameters:
            return value
        wide = Value(Entry(typed_variable(node, FLOAT32)), stored(FLOAT32))
        return self._in_type_of(Entry(node), wide)

    def _cast(self, node: Node, inputs: list[Value]) -> list[Value] | None:
        pairs = [(entry, inputs[entry.output]) for entry in self._outputs[node]]
        dtypes = {dtype for entry, x in pairs for dtype in (self._types[entry], x.type.dtype)}
        if node.op == "amp_multicast" or (dtypes <= set(CASTABLE) and dtypes != {FLOAT32}):
            return [self._in_type_of(entry, value) for entry, value in pairs]
        return None

    def _in_type_of(self, old: Entry, value: Value) -> Value:
        if value.type.dtype not in CASTABLE:
            return value
        want = self._type_of(old)
        if want.dtype == FLOAT32:
            return self._widened(value, old.node)
        return Value(self._as(value, want, old.node), want)

    def _lower(self, node: Node, backend: Backend, policy: Policy, call: Call) -> Lowering:
        inputs = [
            stored(self._types[e]) if self._types[e] in CASTABLE else None for e in node.inputs
        ]
        low = [self._types[e] for e in self._outputs[node] if self._types[e] in LOW]
        return rules.emulated(Lowering(inputs, stored(low[0] if low else FLOAT32)), call)

    def _output_type(self, old: Entry, lowering: Lowering) -> ValueType:
        return self._type_of(old)

    def _head(self, old: Entry, _: Entry) -> Entry:
        return self._widened(self._values[old], old.node).entry

    def _subgraphs(self, node: Node, inputs: list[Value]) -> list[Graph]:
        return [emulated(subgraph, ()) for subgraph in node.subgraphs]
