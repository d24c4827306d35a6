"""What the rules have decided for each layer: to tell the user, and to check for other shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from mxamp._mxnet import Symbol, mx
from mxamp._mxnet.dtypes import FASTEST, LOW
from mxamp.compiler import table
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.lowering import Call, Kept, Lowering, Native
from mxamp.compiler.passes.fusion import Part
from mxamp.compiler.policy import Policy
from mxamp.compiler.rules import lower
from mxamp.compiler.rules.digits import CENTRE_IT
from mxamp.compiler.surroundings import attention_weights
from mxamp.graph.ir import Entry, Graph, Node, integers, is_set
from mxamp.graph.shapes import Shape, Shapes

# A node, by its graph's size and its position there. Names may repeat, and differ between runs.
Place = tuple[int, int]


class Form(Enum):
    """How a layer came to be run."""

    HYBRIDIZED = "in a graph of the user's"
    TRACED = "in a graph that mxamp made of Gluon's own layers"
    SINGLE = "by itself"


class Layer(NamedTuple):
    """One operator of a model, as a user is told of it."""

    name: str
    op: str
    dtype: str
    kernel: str
    reason: str
    advice: str
    multiplications: int  # of a matrix product; 0 for other operators
    form: Form
    is_kept: bool = False  # it, or its result, is float32 because of its values


class Decision(NamedTuple):
    backend: Backend
    policy: Policy
    call: Call
    lowering: Lowering
    # The name and operator of each node that it covers; none for a pattern that was turned down.
    nodes: Sequence[tuple[str, str]]
    operands: Sequence[Entry] = ()  # in the graph on which shapes are inferred
    places: Sequence[Place] = ()  # of its nodes
    is_left_to_mxnet: bool = False  # it could be compiled, but would not gain with its neighbours

    def layers(self, form: Form) -> list[Layer]:
        lowering, call = self.lowering, self.call
        dtype, kernel = lowering.precision, "MXNet"
        if self.is_left_to_mxnet:
            lowering = lowering._replace(reason="MXNet's float32 kernel is as fast as mxamp's")
        elif isinstance(lowering.substitute, Native):
            kernel = f"mxamp {lowering.substitute.name}"
        elif dtype != "float32" and (self.backend.is_emulation or lowering.output.dtype != dtype):
            kernel = "MXNet, float32 on rounded values"
        work, advice = _multiplications(call), lowering.advice
        return [
            Layer(
                name,
                op,
                dtype,
                kernel,
                lowering.reason,
                advice,
                work * (op == call.op),
                form,
                lowering.advice == CENTRE_IT,
            )
            for name, op in self.nodes
        ]


class LowValue(NamedTuple):
    """A value that "fastest" rounds."""

    entry: Entry  # in the float32 twin of the graph
    dtype: str
    places: Sequence[Place]  # of the layer that rounds it
    remedy: Kept


class CastGraph:
    """A graph with its casts, which serves any shapes for which the rules answer the same."""

    def __init__(
        self,
        graph: Graph,
        decisions: Sequence[Decision],
        twin: Graph,
        found: dict[Entry, Shape],
        parts: Mapping[Node, tuple[Part, Place]] | None = None,
    ) -> None:
        # The nodes of `graph` that are still MXNet's, and are for the compiler to take.
        self.parts = {node: part for node, (part, _) in (parts or {}).items()}
        self._places_of_parts = {node: place for node, (_, place) in (parts or {}).items()}
        self.graph, self.decisions = graph, decisions
        self.twin, self._entries = twin, twin.used_entries()
        self._ranks = [len(found.get(entry, ())) for entry in self._entries]

    def leave_to_mxnet(self, parts: Iterable[Node]) -> None:
        places = {self._places_of_parts[node] for node in parts}
        self.decisions = [
            x._replace(is_left_to_mxnet=True) if len(x.places) == 1 and x.places[0] in places else x
            for x in self.decisions
        ]

    @cached_property
    def _symbol(self) -> Symbol:
        return Graph(self._entries, self.twin.attrs).to_symbol()

    @cached_property
    def low_values(self) -> list[LowValue]:
        """But for attention's weights, which carry no less for being nearly equal."""
        found, weights = [], attention_weights(self.twin)
        for each in self.decisions:
            if not (each.nodes and each.policy.dtype == FASTEST and each.lowering.is_low):
                continue
            op, values = each.call.op, []
            if op in table.PRODUCTS:
                pairs = zip(each.operands, each.call.operands)
                values = [(entry, Kept.LAYER) for entry, x in pairs if not x.is_weight]
            if each.lowering.output.precision in LOW and not table.is_exact(op, each.call.attrs):
                values.append((Entry(self.twin.nodes[each.places[-1][1]]), Kept.RESULT))
            found += [
                LowValue(entry, each.backend.dtype, each.places, remedy)
                for entry, remedy in values
                if entry.node not in weights
            ]
        return found

    @cached_property
    def low_places(self) -> frozenset[Place]:
        return frozenset(place for value in self.low_values for place in value.places)

    @cached_property
    def _questions(self) -> list[tuple[int, list[int]]]:
        """For each decision, a number that it shares with its repeats, and its operands' places."""
        places = {entry: place for place, entry in enumerate(self._entries)}
        kinds: dict[object, int] = {}
        return [
            (
                kinds.setdefault((id(x.backend), x.policy, repr(x.call)), len(kinds)),
                [places[entry] for entry in x.operands],
            )
            for x in self.decisions
        ]

    def decisions_for(self, shapes: Shapes) -> list[Decision] | None:
        """None if these shapes of the variables call for another graph."""
        inferred = None
        with suppress(mx.MXNetError):  # running the graph will report it
            inferred = self._symbol.infer_shape_partial(**shapes)[1]
        inferred = inferred or [None] * len(self._entries)
        found = [shape if shape and min(shape) > 0 else None for shape in inferred]
        if [len(shape or ()) for shape in found] != self._ranks:
            return None
        calls: dict[object, Call] = {}
        decisions = []
        for old, (kind, places) in zip(self.decisions, self._questions):
            key = kind, tuple(map(found.__getitem__, places))
            if key not in calls:
                pairs = zip(old.call.operands, key[1])
                calls[key] = old.call._replace(operands=[x._replace(shape=s) for x, s in pairs])
                if lower(old.backend, old.policy, calls[key]) != old.lowering:
                    return None
            decisions.append(Decision(old.backend, old.policy, calls[key], *old[3:]))
        return decisions


def _multiplications(call: Call) -> int:
    """Of the forward pass. For the rarer products, such as einsum, it is a lower bound."""
    shapes = [operand.shape for operand in call.operands if operand.shape]
    if call.op not in table.PRODUCTS or len(shapes) < len(call.operands):
        return 0
    first, second = math.prod(shapes[0]), shapes[min(1, len(shapes) - 1)]
    if call.op.startswith("Convolution"):
        strides = math.prod(integers(str(call.attrs.get("stride", ""))))
        return first // shapes[0][1] // strides * math.prod(second)
    if call.op in ("FullyConnected", "Deconvolution"):
        return first * (second[0] if call.op == "FullyConnected" else math.prod(second[1:]))
    if call.op == "RNN":
        weights = shapes[1 : -2 if call.attrs["mode"] == "lstm" else -1]
        return first // shapes[0][-1] * sum(map(math.prod, weights))
    if "interleaved" in call.op:
        keys = math.prod(second) if call.op.endswith("qk") else first
        queries = shapes[0][0] if call.op.endswith("qk") else second[1]
        return keys // (3 if "selfatt" in call.op else 2) * queries
    if len(second) == 1:  # two vectors, as in a gradient's norm, are no layer's work
        return first if len(shapes[0]) > 1 else 0
    return first * second[-2 if is_set(call.attrs, "transpose_b") else -1]
