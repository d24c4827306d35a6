"""The pass that gives the loss scale to the layers that make their own gradient.

It multiplies their inputs by a variable, which casting/loss_layers.py fills.
"""

from __future__ import annotations

import math

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler import table
from mxamp.compiler.passes.fusion import FUSED, WORTHWHILE, Part, attributes_alone
from mxamp.compiler.programs.fragments import decomposed
from mxamp.compiler.rules.site import MIN_VALUES
from mxamp.errors import AmpError
from mxamp.graph.ir import GROUP_ATTR, Entry, Graph, Node, typed_variable
from mxamp.graph.rewrite import rewritten
from mxamp.graph.shapes import Shapes, infer_shapes

SCALE_VARIABLE = "mxamp_gradient_scale"
# This one passes the incoming gradient on as well, and that is scaled already.
_ADDS_TO_GRADIENT = "IdentityAttachKLSparseReg"


def loss_layers_in(graph: Graph) -> list[Node]:
    for node in graph.nodes:
        for inner in (inner for subgraph in node.subgraphs for inner in subgraph.all_nodes()):
            if inner.op in table.LOSS_LAYERS:
                raise AmpError(
                    f"{inner.op} ({inner.name}) makes its own gradient inside {node.op}, where "
                    "the loss scale cannot reach it. Move it out of the control flow."
                )
    return [node for node in graph.nodes if node.op in table.LOSS_LAYERS]


def custom_operators(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "Custom"]


def scale_gradients(graph: Graph, layers: list[Node], shapes: Shapes | None = None) -> Graph:
    """Route `layers`, and the other `Custom` operators, through the variable `SCALE_VARIABLE`.

    Given the variables' `shapes`, large values pass through a program, since MXNet's gradient of
    a product with one number takes twenty times as long.
    """
    if not (layers or custom_operators(graph)):
        return graph
    types = graph.infer_types()
    inputs = [node.inputs[0] for node in layers if node.op != "Custom"]
    large = infer_shapes(graph, inputs, shapes) if shapes and inputs else {}
    large = {k: v for k, v in large.items() if math.prod(v) >= MIN_VALUES and types[k] == FLOAT32}
    # A Module with `group2ctxs` would copy the variable to another device in the forward pass,
    # while it holds 1. So the variable and all its readers are put into one group.
    grouped = [
        node.attrs[GROUP_ATTR] for node in (*layers, *graph.nodes) if GROUP_ATTR in node.attrs
    ]
    place = {GROUP_ATTR: grouped[0]} if grouped else {}
    variable = Node("null", SCALE_VARIABLE, {"__shape__": "(1,)", **place})
    buffer = Entry(typed_variable(variable, FLOAT32))

    def through(op: str, entry: Entry, dtype: str, name: str) -> Node:
        if dtype == FLOAT32:
            return Node(op, name, {**place}, [entry, buffer])
        wide = "float64" if dtype == "float64" else FLOAT32  # 65,536 is too large for float16
        pair = [
            Entry(Node("Cast", f"{name}_in", {"dtype": wide, **place}, [e]))
            for e in (entry, buffer)
        ]
        return Node(
            "Cast", name, {"dtype": dtype}, [Entry(Node(op, f"{name}_wide", {**place}, pair))]
        )

    has_sparse = any(
        x.op == "cast_storage" or int(x.attrs.get("__storage_type__", 0)) > 0 for x in graph.nodes
    )

    def is_float(entry: Entry) -> bool:
        return "float" in types[entry] and int(entry.node.attrs.get("__storage_type__", 0)) <= 0

    passing_on = {*custom_operators(graph)} - {*layers}
    passing_on.update(node for node in layers if node.op == _ADDS_TO_GRADIENT)
    waiting = {*layers, *passing_on}
    states = graph.to_symbol().list_auxiliary_states() if passing_on else []

    def replace(old: Entry, layer: Node) -> Entry | None:
        node = old.node
        if node in waiting:
            waiting.remove(node)
            is_whole = node in passing_on and node.op == "Custom"
            for i, source in enumerate(node.inputs if is_whole else node.inputs[:1]):
                if is_float(source) and source.node.name not in states:
                    name = f"{node.name}_scale{i or ''}"
                    scaled = through("broadcast_mul", layer.inputs[i], types[source], name)
                    if source in large and not has_sparse:
                        scaled = _as_program(scaled, len(large[source]))
                    layer.inputs[i] = Entry(scaled)
        if node not in passing_on or not is_float(old):
            return None
        layer.name, name = f"{node.name}_inner", f"{node.name}{old.output or ''}"
        return Entry(through("broadcast_div", Entry(layer, old.output), types[old], name))

    return rewritten(graph, replace)


def _as_program(product: Node, rank: int) -> Node:
    fragment = decomposed(product.op, (), ((True,) * rank, (False,)))
    assert fragment is not None
    attrs = attributes_alone(Part(fragment, FLOAT32, (True, False), WORTHWHILE))
    return Node(FUSED, product.name, {**product.attrs, **attrs}, product.inputs)
