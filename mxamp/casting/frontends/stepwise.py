"""Running a cast graph one operator at a time, so that a `Tap` sees each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, in_current_front_end
from mxamp._mxnet.operators import call
from mxamp.casting.frontends.array_casts import as_one_operator
from mxamp.casting.scope import Operation, Tap
from mxamp.compiler.options import LAYER_ATTR
from mxamp.compiler.policy import Policy, Role
from mxamp.graph.analyses import user_counts
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.shapes import infer_shapes


def run_graph(
    graph: Graph, policy: Policy, given: Mapping[str, NDArray], tap: Tap
) -> list[NDArray]:
    ctx, outputs = next(iter(given.values())).context, graph.used_outputs()
    # The extents of an RNN's first state are left to inference.
    created = [Entry(node) for node in graph.nodes if "shape" in node.attrs and not node.inputs]
    shapes = infer_shapes(graph, created, {k: x.shape for k, x in given.items()}) if created else {}
    ops = {node.name: node.op for node in graph.nodes}
    values: dict[Entry, NDArray] = {}
    users = user_counts(graph)
    for node in graph.nodes:
        if node.is_variable:
            values[Entry(node)] = as_nd(given[node.name])
            continue
        attrs = {key: value for key, value in node.attrs.items() if not key.startswith("__")}
        if not node.inputs:
            attrs["ctx"] = str(ctx)
        if Entry(node) in shapes:
            attrs["shape"] = str(shapes[Entry(node)])
        if node.subgraphs:
            run = partial(_run_control_flow, node, outputs[node], graph)
        else:
            run = partial(_run_operator, node.op, attrs)
        layer = node.attrs.get(LAYER_ATTR, node.name)
        is_low = bool(node.subgraphs) or policy.role(node.op, attrs) is Role.LOW
        operation = Operation(layer, node.op, attrs, is_low, ops.get(layer, node.op))
        results = tap(operation, [values[entry] for entry in node.inputs], run)
        values.update((entry, as_nd(results[entry.output])) for entry in outputs[node])
        for entry in node.inputs:
            users[entry] -= 1
            if not users[entry]:
                del values[entry]
    return [in_current_front_end(values[head]) for head in graph.heads]


def _run_operator(op: str, attrs: Mapping[str, str], inputs: Sequence[NDArray]) -> list[NDArray]:
    if op in ("Cast", "amp_cast"):
        return [as_one_operator(((op, *attrs.items()),))(*inputs)]
    result = call(op, *inputs, **attrs)  # type: ignore[arg-type]
    return result if isinstance(result, list) else [result]


def _run_control_flow(
    node: Node, used: Sequence[Entry], graph: Graph, inputs: Sequence[NDArray]
) -> list[NDArray]:
    variables = [Entry(Node("null", f"input{i}")) for i in range(len(inputs))]
    alone = Node(node.op, node.name, node.attrs, variables, node.subgraphs)
    heads = [Entry(alone, i) for i in range(max(entry.output for entry in used) + 1)]
    result = mx.nd.CachedOp(Graph(heads, graph.attrs).to_symbol())(*inputs)
    return result if isinstance(result, list) else [result]
