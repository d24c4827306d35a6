"""Measuring the values that a plan would round, in a float32 run that leaves no trace.

That run draws no random number, writes to no array of the model and calls no code of the user's.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, at_least_float32
from mxamp.casting import levels
from mxamp.casting.frontends import stepwise
from mxamp.casting.scope import WIDENING, Operation
from mxamp.compiler import table
from mxamp.compiler.decisions import CastGraph, Place
from mxamp.compiler.lowering import Kept
from mxamp.compiler.options import LAYER_ATTR
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.randomness import is_random
from mxamp.graph.rewrite import rewritten
from mxamp.graph.running import shapes_of
from mxamp.graph.shapes import infer_shapes

import numpy

# MXNet raises these for an operator that fails.
_FAILURES = (mx.MXNetError, IndexError, TypeError, ValueError)


def review(
    cast: CastGraph,
    watch: levels.Watch,
    values: Mapping[str, NDArray],
    data: Collection[str],
    train_mode: bool,
) -> None:
    """Count a call with these `values` of the variables, and measure it if that is due."""
    if not watch.is_due(cast.low_places, map(values.__getitem__, data)):
        return
    # Reading an array clears its error, so one of the script's own must not surface in the probe.
    for array in values.values():
        array.wait_to_read()
    dtypes = {value.entry: value.dtype for value in cast.low_values}
    with mx.autograd.pause(train_mode):
        lossy = _lossy_entries(cast.twin, dtypes, values, train_mode)
    found: dict[Place, Kept] = dict.fromkeys(cast.low_places, Kept.NOTHING)
    for value in cast.low_values:
        for place in value.places if value.entry in lossy else ():
            found[place] = max(found[place], value.remedy)
    watch.note(found)


def _lossy_entries(
    graph: Graph, dtypes: Mapping[Entry, str], values: Mapping[str, NDArray], train_mode: bool
) -> set[Entry]:
    given = {x.name: at_least_float32(as_nd(values[x.name])) for x in graph.variables}
    lossy: set[Entry] = set()

    def measure(node: Node, results: Sequence[NDArray]) -> None:
        for number, result in enumerate(results):
            entry = Entry(node, number)
            if entry in dtypes and levels.loses_signal(result, dtypes[entry]):
                lossy.add(entry)

    def tap(
        operation: Operation,
        inputs: Sequence[NDArray],
        run: Callable[[Sequence[NDArray]], list[NDArray]],
    ) -> list[NDArray]:
        results = run(inputs)
        results[0].wait_to_read()  # an error that nothing reads would wait for the script
        if operation.layer:
            measure(graph.nodes[int(operation.layer)], results)
        return results

    for node in graph.variables:
        measure(node, [given[node.name]])
    with suppress(*_FAILURES):  # the real call will report it
        stepwise.run_graph(_without_side_effects(graph, given, train_mode), WIDENING, given, tap)
    return lossy


def _without_side_effects(graph: Graph, given: dict[str, NDArray], train_mode: bool) -> Graph:
    """Each node is labelled with its position in `graph`. Stand-ins are added to `given`."""

    def has_side_effects(node: Node) -> bool:
        inner = (each for subgraph in node.subgraphs for each in subgraph.nodes)
        if any(each.op in table.BATCH_NORMS or has_side_effects(each) for each in inner):
            return True
        return node.op == "Custom" or is_random(node.op, node.attrs, train_mode)

    entries = graph.used_entries()
    replaced = {x for x in graph.nodes if has_side_effects(x) and x.op not in ("Dropout", "RNN")}
    shapes = infer_shapes(graph, entries, shapes_of(given)) if replaced else {}
    types = graph.infer_types() if replaced else {}
    positions = {node: str(position) for position, node in enumerate(graph.nodes)}
    ctx, dice = next(iter(given.values())).context, numpy.random.RandomState(0)

    def copy_of(entry: Entry) -> Entry:
        return Entry(Node("_copy", "copy", {LAYER_ATTR: ""}, [entry]))

    def replace(old: Entry, node: Node) -> Entry | None:
        if old.node in replaced:
            shape, source = shapes.get(old, (1,)), old.node.inputs[:1]
            if source and (shapes.get(source[0]), types[source[0]]) == (shape, types[old]):
                return node.inputs[0]
            name = f"{node.name}_stand_in{len(given)}"
            given[name] = mx.nd.array(dice.uniform(size=shape), ctx, types[old])
            return Entry(Node("null", name))
        if node.op in ("Dropout", "RNN"):
            node.attrs["p"] = "0"
            node.op, node.attrs = ("_copy", {}) if node.op == "Dropout" else (node.op, node.attrs)
        if node.op == "_contrib_SyncBatchNorm":  # it would wait for the other devices
            node.op = "BatchNorm"
            node.attrs = {k: v for k, v in node.attrs.items() if k not in ("ndev", "key")}
        # Running statistics are updated in place, and oneDNN reorders a weight in place.
        if node.op in table.BATCH_NORMS or node.op in table.PRODUCTS:
            node.inputs[1:] = [copy_of(x) if x.node.is_variable else x for x in node.inputs[1:]]
        node.attrs[LAYER_ATTR] = positions[old.node]
        return None

    return rewritten(graph, replace)
