"""The shape and dtype of every value, also inside control flow and where the data decides.

MXNet infers no shape for `while_loop`, `cond` and the operators that select by a mask. Each of
those gets a rule here, and MXNet goes on from its result.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Callable

from mxamp._mxnet import Symbol, mx
from mxamp.graph.control_flow import loop_variables, subgraph_bindings
from mxamp.graph.ir import Entry, Graph, Node, integers
from mxamp.graph.rewrite import rewritten, with_dtypes
from mxamp.graph.shapes import Shape

import numpy

ShapeTable = dict[Entry, Shape]

_SHAPED_BY_DATA = ("_contrib_boolean_mask", "_npx_nonzero", "_cond", "_while_loop")

# For these, MXNet's inference erases extents of the inputs.
_STACKS: dict[str, Callable[[list[numpy.ndarray]], numpy.ndarray]] = {
    "_npi_hstack": numpy.hstack,
    "_npi_dstack": numpy.dstack,
    "_npi_column_stack": numpy.column_stack,
    "_npi_concatenate": partial(numpy.concatenate, axis=None),
}


class Misfit(Exception):
    """The graph does not take inputs of these shapes."""


def all_types(graph: Graph) -> dict[Entry, str]:
    """The dtype of every used entry, those of subgraphs included."""
    types = graph.infer_types()
    for node in graph.nodes:
        for subgraph, places in zip(node.subgraphs, subgraph_bindings(node)):
            given = {x.name: types[node.inputs[i]] for x, i in zip(subgraph.variables, places)}
            typed = with_dtypes(Graph(subgraph.heads, graph.attrs), given)
            found = all_types(typed)
            pairs = zip(_all_entries(subgraph), _all_entries(typed))
            types.update({old: found[new] for old, new in pairs if new in found})
    return types


def _all_entries(graph: Graph) -> Iterator[Entry]:
    yield from graph.used_entries()
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _all_entries(subgraph)


def is_shaped_by_data(node: Node) -> bool:
    inner = (each for subgraph in node.subgraphs for each in subgraph.nodes)
    return node.op in _SHAPED_BY_DATA or any(map(is_shaped_by_data, inner))


def _has_rule(node: Node) -> bool:
    if node.op == "_npi_concatenate":
        return node.attrs.get("axis") == "None"
    inner = (each for subgraph in node.subgraphs for each in subgraph.nodes)
    return node.op in (*_SHAPED_BY_DATA, *_STACKS) or any(map(_has_rule, inner))


class ShapeInference:
    """Infers one graph's shapes for many sizes of input. MXNet's symbols are built only once."""

    def __init__(self, graph: Graph, attrs: Mapping[str, object] | None = None) -> None:
        self._graph = Graph(graph.heads, attrs or graph.attrs)
        self._outputs = graph.used_outputs()
        self._inner = {
            node: [ShapeInference(each, self._graph.attrs) for each in node.subgraphs]
            for node in graph.nodes
            if subgraph_bindings(node)
        }
        # A node's stage counts the nodes with a rule that have to be settled before it.
        self._stage: dict[Node, int] = {}
        self._ruled = dict.fromkeys(filter(_has_rule, graph.nodes))
        for node in graph.nodes:
            before = max((self._stage[entry.node] for entry in node.inputs), default=0)
            self._stage[node] = before + (node in self._ruled)
        ruled = (entry for node in self._ruled for entry in self._outputs[node])
        self._stand_ins = {entry: f"__mxamp_shape_{i}" for i, entry in enumerate(ruled)}
        self._part = cache(self._build_part)

    def __call__(self, shapes: dict[str, Shape], other_data: bool = False) -> ShapeTable:
        """Masks keep every row and a `cond` takes its first branch, or with `other_data` not."""
        shapes, found = dict(shapes), ShapeTable()
        for stage in range(1 + max(self._stage.values())):
            for node in (each for each in self._ruled if self._stage[each] == stage):
                if not all(entry in found for entry in node.inputs):
                    return found
                results = self._results(node, found, other_data)
                if results is None:
                    return found
                shapes.update({self._stand_ins[e]: results[e.output] for e in self._outputs[node]})
            found.update(self._inferred(stage, shapes))
        for node in self._inner:
            if node not in self._ruled and all(entry in found for entry in node.inputs):
                self._results(node, found, other_data)
        if any(_is_misfit(node, found, shapes) for node in self._graph.nodes):
            raise Misfit
        return found

    def _build_part(self, stage: int) -> tuple[list[Entry], set[str], Symbol | None]:
        def stand_in(old: Entry, _: Node) -> Entry | None:
            return Entry(Node("null", self._stand_ins[old])) if old in self._stand_ins else None

        entries = [each for each in self._graph.used_entries() if self._stage[each.node] <= stage]
        part = rewritten(Graph(entries, self._graph.attrs), stand_in)
        return entries, {x.name for x in part.variables}, part.to_symbol() if entries else None

    def _inferred(self, stage: int, shapes: dict[str, Shape]) -> ShapeTable:
        entries, names, symbol = self._part(stage)
        if symbol is None:
            return {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                given = {name: shape for name, shape in shapes.items() if name in names}
                found = symbol.infer_shape_partial(**given)[1] or ()
        except mx.MXNetError as error:
            raise Misfit from error
        has_scalars = mx.util.is_np_shape()
        return {
            entry: shape
            for entry, shape in zip(entries, found)
            if shape is not None and min(shape, default=int(has_scalars)) > 0
        }

    def _results(self, node: Node, found: ShapeTable, other_data: bool) -> Sequence[Shape] | None:
        """The shapes of a node's outputs, if known. Those inside it are added to `found`."""
        given = [found[entry] for entry in node.inputs]
        if node.op in _STACKS:
            try:  # on arrays of a dtype that takes no memory
                return [_STACKS[node.op]([numpy.empty(shape, []) for shape in given]).shape]
            except ValueError as error:
                raise Misfit from error
        if node.op == "_contrib_boolean_mask":
            return [(given[0][0] + other_data, *given[0][1:])]
        if node.op == "_npx_nonzero":
            return [(math.prod(given[0]) + other_data, len(given[0]) or 1)]
        steps = given[0][0] if node.op == "_foreach" else int(node.attrs.get("max_iterations", 0))
        for place in range(len(integers(node.attrs.get("in_data_locs", "")))):
            given[place] = given[place][1:] or (1,)
        heads = []
        for graph, infer, places in zip(node.subgraphs, self._inner[node], subgraph_bindings(node)):
            found.update(
                infer({x.name: given[i] for x, i in zip(graph.variables, places)}, other_data)
            )
            if not all(head in found for head in graph.heads):
                return None
            heads.append([found[head] for head in graph.heads])
        if node.op == "_cond":
            return heads[1 + other_data]
        stacked = int(node.attrs["num_out_data"])
        if heads[-1][stacked:] != [given[i] for i in loop_variables(node)]:
            return None  # a state that grows from step to step
        return [*((steps, *shape) for shape in heads[-1][:stacked]), *heads[-1][stacked:]]


def _is_misfit(node: Node, found: ShapeTable, given: dict[str, Shape]) -> bool:
    """What MXNet's inference lets pass, and its kernels then read past the end of an array for."""
    if node.is_variable:  # BatchNorm and others overwrite the shapes of their parameters
        stated = given.get(node.name) or tuple(integers(node.attrs.get("__shape__", "")))
        return min(stated, default=0) > 0 and found.get(Entry(node), stated) != stated
    if not all(entry in found for entry in node.inputs):
        return False
    shapes = [found[entry] for entry in node.inputs]
    if node.op == "Reshape":
        return math.prod(shapes[0]) != math.prod(found.get(Entry(node), shapes[0]))
    if node.op == "where":
        return shapes[1] != shapes[2] or shapes[0] not in (shapes[1], shapes[1][:1])
    if node.op == "LeakyReLU" and len(shapes) == 2 and len(shapes[1]) == 1 < len(shapes[0]):
        return shapes[1][0] not in (1, shapes[0][1])
    if node.op.endswith("_valatt"):
        return shapes[1][0] != shapes[0][1] * int(node.attrs["heads"])
    if node.op == "Correlation":
        return shapes[0] != shapes[1]
    if node.op == "_foreach":
        return len({x[0] for x in shapes[: len(integers(node.attrs["in_data_locs"]))]}) > 1
    if node.op == "_contrib_boolean_mask":
        return shapes[1] != shapes[0][:1]
    return False
