"""Loss scaling for the layers that make their own gradient, such as SoftmaxOutput.

They ignore the scaled gradient that reaches them. So their input is multiplied by a one-element
array, which holds 1 during the forward pass and the loss scale during the backward pass.

What Python code does with its gradient cannot be known. So the outputs of a `Custom` operator are
also divided by that array: it sees the true gradient, and whatever it returns is scaled.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable

from mxamp._mxnet import Context, NDArray, mx
from mxamp._mxnet.arrays import converted, empty, is_sparse
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.autograd import is_differentiated, recorded_name
from mxamp._mxnet.record import as_outputs_of_one_operator
from mxamp._util.runtime import runtime
from mxamp.casting import table
from mxamp.casting.rules.site import MIN_VALUES
from mxamp.compiler.fragments import decomposed
from mxamp.compiler.fusion import FUSED, WORTHWHILE, Part, attributes_alone
from mxamp.errors import AmpError
from mxamp.graph.ir import Entry, Graph, Node, typed_variable
from mxamp.graph.rewrite import rewritten
from mxamp.graph.shapes import Shapes, infer_shapes

SCALE_VARIABLE = "mxamp_gradient_scale"
# This one passes the incoming gradient on as well, and that is scaled already.
_ADDS_TO_GRADIENT = "IdentityAttachKLSparseReg"

_GROUP = "__ctx_group__"
_MAX_USES = 2**16  # of recordings that wait for their backward pass


@dataclass
class _ScaleBuffers:
    by_device: dict[Context, NDArray] = field(default_factory=dict)
    uses: OrderedDict[str, NDArray] = field(default_factory=OrderedDict)  # by recorded name
    # MXNet's engine keeps the order in which work was queued, so it is enough to queue under this.
    lock: threading.RLock = field(default_factory=threading.RLock)


_state = runtime.process_state(_ScaleBuffers)


@contextmanager
def scale_buffer(ctx: Context) -> Iterator[NDArray]:
    """The array to multiply by, which holds 1 for the operators queued inside this block."""
    with _state.lock:
        if ctx not in _state.by_device:
            _state.by_device[ctx] = empty((1,), ctx)
            fill(_state.by_device[ctx], 1.0)
        # A backward pass clears the record of its inputs, so each use has a view of its own.
        view = _state.by_device[ctx].detach()
        if mx.autograd.is_recording():
            mx.autograd.mark_variables([view], [view], "null")  # gives it a name
            _state.uses[recorded_name(view) or ""] = _state.by_device[ctx]
            if len(_state.uses) > _MAX_USES:
                _state.uses.popitem(last=False)
        yield view


def take_scale_buffers(names: set[str], is_last_pass: bool) -> list[NDArray]:
    """The buffers that these inputs of a backward pass stand for. They are taken out of `names`."""
    if not _state.uses:
        return []
    with _state.lock:
        found = _state.uses.keys() & names
        names -= found
        buffers = map(_state.uses.pop if is_last_pass else _state.uses.__getitem__, found)
        return list({id(buffer): buffer for buffer in buffers}.values())


@contextmanager
def scaled_by(scale: float, buffers: Collection[NDArray]) -> Iterator[None]:
    """The buffers hold `scale` for the backward pass that is queued inside this block."""
    with _state.lock if buffers else nullcontext():
        try:
            for buffer in buffers:
                fill(buffer, scale)
            yield
        finally:
            for buffer in buffers:
                fill(buffer, 1.0)


def fill(buffer: NDArray, value: float) -> None:
    with mx.autograd.pause():
        call("_full", shape=(1,), value=value, ctx=buffer.context, dtype=FLOAT32, out=buffer)


def by_buffer(op: str, array: NDArray, buffer: NDArray) -> NDArray:
    dtype = dtype_of(array)
    if dtype == FLOAT32:
        return call(op, array, buffer)
    wide = "float64" if dtype == "float64" else FLOAT32
    return converted(call(op, converted(array, wide), converted(buffer, wide)), dtype)


def with_true_gradients(run: Callable[[list[NDArray]], Any], inputs: Sequence[NDArray]) -> Any:
    """`run(inputs)`, recorded so that its own backward code never meets the loss scale."""
    needs_gradient = [is_differentiated(array) for array in inputs]

    def through(op: str, array: NDArray) -> NDArray:
        with scale_buffer(array.context) as buffer:
            return by_buffer(op, array, buffer) if "float" in dtype_of(array) else array

    if not any(needs_gradient) or any(map(is_sparse, inputs)):
        return run(list(inputs))
    result = run([through("broadcast_mul", x) if y else x for x, y in zip(inputs, needs_gradient)])
    if isinstance(result, (list, tuple)):
        outputs = [through("broadcast_div", each) for each in result]
        return type(result)(as_outputs_of_one_operator(outputs))
    return through("broadcast_div", result)


def find(graph: Graph) -> list[Node]:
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
    grouped = [node.attrs[_GROUP] for node in (*layers, *graph.nodes) if _GROUP in node.attrs]
    place = {_GROUP: grouped[0]} if grouped else {}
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
