"""Running a low-precision graph on a CPU, where MXNet has no float16 matrix product.

Every operator computes in float32, and each value that the graph holds in low precision is
rounded to it. That is a tensor core's arithmetic, up to the order of summation.
"""

from __future__ import annotations

from collections.abc import Collection

from mxamp._mxnet import mx
from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW
from mxamp.casting import table
from mxamp.casting.graph import Entry, Graph, Node, typed_variable
from mxamp.casting.lowering import PORTABLE_CPU, Form, Lowering, plain
from mxamp.kernels import kernels_for
from mxamp.migration.rewriting import rewritten
from mxamp.migration.running import Shapes, shape_error


def has_low_values(graph: Graph) -> bool:
    return any(
        (node.declared_dtype if node.is_variable else node.attrs.get("dtype")) in LOW
        for node in graph.all_nodes()
    )


def for_cpu(graph: Graph, stored: Collection[str], shapes: Shapes) -> Graph:
    """`emulated`, with the native rounding operators wherever shape inference gets past them."""
    if not has_low_values(graph):
        return graph
    lowering = Lowering(False, kernels_for(mx.cpu()))
    result = emulated(graph, stored, lowering)
    if lowering.kernels.name == "native" and shape_error(result, shapes):
        return emulated(graph, stored)
    return result


def emulated(graph: Graph, stored: Collection[str], lowering: Lowering = PORTABLE_CPU) -> Graph:
    """The variables in `stored` keep their dtype; other low ones, and outputs, become float32."""
    types = graph.infer_types()

    def convert(entry: Entry, have: Form, want: Form) -> Entry:
        for op, attrs in lowering.steps(have, want):
            entry = Entry(Node(op, f"{entry.node.name}_rounded", dict(attrs), [entry]))
        return entry

    def replace(old: Entry, node: Node) -> Entry:
        dtype, entry = types[old], Entry(node, old.output)
        sources = [types[source] for source in old.node.inputs]
        if node.is_variable and dtype in LOW:
            if node.name in stored:
                return convert(entry, plain(dtype), Form(FLOAT32, dtype))
            entry = Entry(typed_variable(node, FLOAT32))
        elif node.op == "amp_multicast":
            entry, sources = node.inputs[old.output], [sources[old.output]]
        elif node.op in ("Cast", "amp_cast") and _is_rounding(sources[0], dtype):
            entry = node.inputs[0]
        elif node.attrs.get("dtype") in LOW:
            node.attrs["dtype"] = FLOAT32
        node.subgraphs = [emulated(g, ()) if has_low_values(g) else g for g in old.node.subgraphs]
        only_moves = entry.node is not node or table.is_exact(node.op, node.attrs)
        if dtype not in LOW or (only_moves and set(sources) == {dtype}):
            return entry
        return convert(entry, plain(FLOAT32), Form(FLOAT32, dtype))

    return rewritten(graph, replace)


def _is_rounding(source: str, target: str) -> bool:
    return source in CASTABLE and target in CASTABLE and (source in LOW or target in LOW)
