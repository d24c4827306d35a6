"""The graph that fast inference runs, and which models it is for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from mxamp._mxnet import NDArray
from mxamp._mxnet.dtypes import LOW
from mxamp.casting.levels import Verdicts
from mxamp.checkpoint.deployment import downstream
from mxamp.compiler.backends import Backends
from mxamp.compiler.decisions import CastGraph
from mxamp.compiler.options import SCOPE_ATTR, Options
from mxamp.compiler.passes.folding import (
    split_off_constants,
    with_batch_norm_folded,
    without_copies,
)
from mxamp.compiler.passes.onednn import RECTIFIERS, with_clips_as_relu, with_clips_restored
from mxamp.compiler.pipeline import plan_graph
from mxamp.compiler.policy import Policy
from mxamp.convert.casts import without_added_casts
from mxamp.convert.planning import with_uncast_inputs
from mxamp.convert.selecting import selecting_nodes
from mxamp.graph.ir import Entry, Graph
from mxamp.graph.randomness import is_random
from mxamp.graph.rewrite import widened
from mxamp.graph.running import shapes_of


class Plan(NamedTuple):
    """Both graphs take float32 in place of low parameters, and have the same heads."""

    graph: Graph  # folded, and not yet fused
    constants: dict[str, Entry]  # its variables that are computed from parameters
    reference: Graph  # what it is checked against
    outputs: int  # the first heads are the model's
    checked: list[int]  # the heads that come before any selection
    tolerance: float
    may_hide_nan: bool  # unless its inputs and weights are of ordinary size
    cast: CastGraph | None  # what the rules decided, in a scope


def is_plannable(graph: Graph) -> bool:
    """A plan runs twice at first, and knows no low precision but that of its scope."""
    return not any(
        node.subgraphs
        or node.op == "Custom"
        or is_random(node.op, node.attrs)
        or node.attrs.get("dtype") == "bfloat16"
        or node.attrs.get(SCOPE_ATTR) in LOW
        for node in graph.nodes
    )


def make_plan(
    graph: Graph,
    inputs: Mapping[str, NDArray],
    params: Mapping[str, NDArray],
    policy: Policy | None,
    backends: Backends,
    kept: Verdicts = frozenset(),
) -> Plan:
    plain = with_uncast_inputs(widened(without_added_casts(graph), {}), inputs)
    plain, checked = _with_checked_heads(plain)
    names: Collection[str] = params.keys()
    folded = with_batch_norm_folded(without_copies(plain), names)
    reference, tolerance, cast = plain, 1e-3, None
    if policy is not None:
        shapes = shapes_of({**inputs, **params})
        options = Options(
            policy,
            backends.for_fusion(),
            training=False,
            train_mode=False,
            shapes=shapes,
            parameters=names,
            kept=kept,
        )
        # mxamp's own convolution takes in its rectifier, whose ceiling it has to see.
        if not backends.has_own_convolutions(policy.dtype):
            folded = with_clips_as_relu(folded, names)
        cast = plan_graph(folded, options)
        folded = with_clips_restored(cast.graph)
        reference, tolerance = folded, 0.05  # fused layers round less often
    planned, constants = split_off_constants(folded, names)
    may_hide_nan = any(node.op in RECTIFIERS for node in plain.nodes)
    outputs = len(graph.heads)
    return Plan(planned, constants, reference, outputs, checked, tolerance, may_hide_nan, cast)


def _with_checked_heads(graph: Graph) -> tuple[Graph, list[int]]:
    """The smallest difference reorders a detector's boxes, so its scores are compared instead."""
    selections = selecting_nodes(graph)
    after = downstream(graph, selections)
    before = (e for node in selections for e in node.inputs if e.node.inputs)
    more = dict.fromkeys(e for e in before if e.node not in after and e not in graph.heads)
    heads = [*graph.heads, *more]
    return Graph(heads, graph.attrs), [i for i, head in enumerate(heads) if head.node not in after]
