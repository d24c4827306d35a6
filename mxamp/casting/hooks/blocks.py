"""Casting hybridized blocks. The block keeps its own graph; cast variants are cached beside it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple
from weakref import WeakKeyDictionary

from mxamp._mxnet import Block, NDArray, mx
from mxamp._mxnet.arrays import is_sparse
from mxamp._mxnet.dtypes import LOW, dtype_of, name_of
from mxamp._mxnet.gluon import (
    cached_inputs,
    cached_symbol,
    forward_op_hook,
    has_sparse_grad,
    make_cached_op,
)
from mxamp._util.runtime import runtime
from mxamp.casting import loss_layers, scope, table
from mxamp.casting.backends import backends_for, cpu_backends
from mxamp.casting.exclusion import Exclusion
from mxamp.casting.graph_pass import SCOPE_ATTR, Options, cast_graph, in_float32, stored_entry
from mxamp.casting.hooks import stepwise
from mxamp.casting.hooks.imperative import refuse_low_statistics, shared_weight
from mxamp.casting.policy import Policy
from mxamp.casting.weight_cache import WeightCache
from mxamp.graph.ir import Graph
from mxamp.graph.rewrite import with_dtypes
from mxamp.graph.shapes import Shape, size_class

import numpy


@dataclass
class _Graphs:
    variants: WeakKeyDictionary[Block, _Variants] = field(default_factory=WeakKeyDictionary)
    # The exclusions of the scopes that were opened while a block was traced.
    traced_exclusions: WeakKeyDictionary[Block, list[Exclusion]] = field(
        default_factory=WeakKeyDictionary
    )


graphs = runtime.process_state(_Graphs)


def cached_graph_for(block: Block, plain_op: object) -> Any:
    variants = graphs.variants.get(block)
    if variants is None or variants.plain_op is not plain_op:
        variants = graphs.variants[block] = _Variants(block, plain_op)
    policy = scope.policy_for_owner()
    if policy is None and (variants.scope_dtypes or _has_bfloat16_weights(block)):
        policy = scope.WIDENING
    if policy is None and not (variants.has_loss_layers or scope.thread.tap):
        return plain_op
    return _Call(variants, policy, block)


def _has_bfloat16_weights(block: Block) -> bool:
    """One that it shares with a cast block, say. Converted models have casts of their own."""
    if not scope.process.has_bfloat16_weights or isinstance(block, mx.gluon.SymbolBlock):
        return False
    return any(param and name_of(param.dtype) == "bfloat16" for param in cached_inputs(block))


class _Call(NamedTuple):
    """Stands in for the block's CachedOp."""

    variants: _Variants
    policy: Policy | None
    block: Block

    def __call__(self, *arrays: NDArray) -> Any:
        return self.variants.run(self.block, self.policy, arrays)

    def _register_op_hook(self, *hook: object) -> None:
        """Gluon calls this before each run; the variant that runs gets the hook in `run`."""


class _Variant(NamedTuple):
    op: Any
    names: list[str]  # of its inputs
    cache: WeightCache | None


class _Input(NamedTuple):
    dtype: str
    sparse: bool
    grad_req: str | None  # None for data, whose request is not known
    is_parameter: bool


class _Variants:
    def __init__(self, block: Block, plain_op: object) -> None:
        self.plain_op = plain_op
        self._symbol = cached_symbol(block)
        graph = Graph.from_symbol(self._symbol)
        self._names = [variable.name for variable in graph.variables]
        self.scope_dtypes = {n.attrs.get(SCOPE_ATTR) for n in graph.all_nodes() if n.inputs} - {
            None
        }
        # Whether a convolution is right in bfloat16 depends on its exact shape.
        has_convolutions = any(node.op == "Convolution" for node in graph.nodes)
        self._shape_key: Callable[[Shape], Any] = tuple if has_convolutions else size_class
        self.has_loss_layers = bool(loss_layers.custom_operators(graph)) or any(
            node.op in table.LOSS_LAYERS for node in graph.all_nodes()
        )
        self._excluded: dict[object, tuple[Exclusion, frozenset[str]]] = {}
        self._built: dict[tuple[Any, ...], _Variant] = {}
        self._by_graph: dict[tuple[str, bool], _Variant] = {}
        self._cache_in_use: WeightCache | None = None

    def run(self, block: Block, policy: Policy | None, arrays: Sequence[NDArray]) -> Any:
        ctx = arrays[0].context
        backends = policy and backends_for(ctx)
        # Only a plan for bfloat16 depends on shapes, and on whether a backward pass may follow.
        has_bfloat16 = policy is not None and "bfloat16" in (policy.dtype, *self.scope_dtypes)
        training = not has_bfloat16 or mx.autograd.is_recording()
        if backends and mx.autograd.is_recording():
            arrays = [
                shared_weight(backends.float16, x) if param and param.dtype != numpy.float32 else x
                for x, param in zip(arrays, cached_inputs(block))
            ]
        inputs = tuple(
            _Input(dtype_of(array), is_sparse(array), None, is_parameter=False)
            if param is None
            else _Input(dtype_of(array), has_sparse_grad(param), param.grad_req, True)
            for array, param in zip(arrays, cached_inputs(block))
        )
        shapes = [
            x.shape for x, each in zip(arrays, inputs) if has_bfloat16 and not each.is_parameter
        ]
        excluded = self._excluded_nodes(block) if policy else ()
        if (
            policy
            and mx.autograd.is_recording()
            and "float16" in (policy.dtype, *self.scope_dtypes)
        ):
            scope.process.has_recorded_float16 = True
        if scope.thread.tap is not None:
            graph = self._cast(policy, excluded, True, inputs, arrays, is_stepwise=True)
            return self._run_stepwise(graph, policy, arrays, scope.thread.tap)
        key = (policy, excluded, backends, training, inputs, *map(self._shape_key, shapes))
        if key not in self._built:
            caches_weights = not training and backends and backends.has_real_bfloat16
            graph = self._cast(policy, excluded, training, inputs, arrays)
            self._built[key] = self._variant(block, graph, bool(caches_weights))
        variant = self._built[key]
        forward_op_hook(block, variant.op)
        values = dict(zip(self._names, arrays))
        if variant.cache is not self._cache_in_use and self._cache_in_use is not None:
            self._cache_in_use.clear()  # training should not carry a second copy of the weights
        self._cache_in_use = variant.cache
        if variant.cache is not None:
            values.update(variant.cache.weights(values))
        with ExitStack() as stack:
            if self.has_loss_layers:
                scale = stack.enter_context(loss_layers.scale_buffer(ctx))
                values[loss_layers.SCALE_VARIABLE] = scale
            return variant.op(*(values[name] for name in variant.names))

    def _excluded_nodes(self, block: Block) -> tuple[frozenset[str], ...]:
        exclusions = [*scope.current_exclusions(), *graphs.traced_exclusions.get(block, ())]
        if scope.thread.owner.is_excluded:
            exclusions.append(Exclusion("*"))
        for each in exclusions:
            known = self._excluded.get(each.key)
            if known is None:
                nodes = frozenset(each.nodes_in(Graph.from_symbol(self._symbol), block))
                self._excluded[each.key] = each, nodes
            else:
                each.learn_from(known[0])
        return tuple(self._excluded[each.key][1] for each in exclusions)

    def _run_stepwise(
        self, graph: Graph, policy: Policy | None, arrays: Sequence[NDArray], tap: scope.Tap
    ) -> list[NDArray]:
        values = dict(zip(self._names, arrays))
        with loss_layers.scale_buffer(arrays[0].context) as values[loss_layers.SCALE_VARIABLE]:
            if self.has_loss_layers:
                graph = loss_layers.scale_gradients(graph, loss_layers.find(graph))
            return stepwise.run_graph(graph, policy or scope.WIDENING, values, tap)

    def _cast(
        self,
        policy: Policy | None,
        excluded: Sequence[frozenset[str]],
        training: bool,
        inputs: Sequence[_Input],
        arrays: Sequence[NDArray],
        is_stepwise: bool = False,
    ) -> Graph:
        dtypes = {name: dtype_of(array) for name, array in zip(self._names, arrays)}
        graph = Graph.from_symbol(self._symbol)
        if policy is None:
            return with_dtypes(graph, dtypes)
        for node in graph.nodes:
            statistics = node.inputs[3:] if node.op in table.BATCH_NORMS else ()
            if any(dtypes.get(entry.node.name) in LOW for entry in map(stored_entry, statistics)):
                refuse_low_statistics(node.name, node.attrs)
        named, backends = list(zip(self._names, inputs)), backends_for(arrays[0].context)
        options = Options(
            policy,
            cpu_backends() if is_stepwise and backends.has_real_bfloat16 else backends,
            dtypes,
            sparse={name for name, each in named if each.sparse},
            accumulating={name for name, each in named if each.grad_req in ("add", None)},
            frozen={name for name, each in named if each.grad_req in ("null", None)},
            shapes={name: array.shape for name, array in zip(self._names, arrays)},
            parameters={name for name, each in named if each.is_parameter},
            training=training,
            marks_layers=is_stepwise,
        )
        return cast_graph(in_float32(graph, frozenset().union(*excluded)), options)

    def _variant(self, block: Block, graph: Graph, caches_weights: bool) -> _Variant:
        """Equal graphs share a CachedOp, and with it the memory of `static_alloc`."""
        if self.has_loss_layers:
            graph = loss_layers.scale_gradients(graph, loss_layers.find(graph))
        key = (json.dumps(graph.to_json()), caches_weights)
        if key not in self._by_graph:
            given = zip(self._names, cached_inputs(block))
            data = {loss_layers.SCALE_VARIABLE, *(name for name, param in given if param is None)}
            cache = WeightCache(graph, set(self._names) - data) if caches_weights else None
            graph = cache.graph if cache else graph
            names = [variable.name for variable in graph.variables]
            op = make_cached_op(block, graph.to_symbol(), [name in data for name in names])
            self._by_graph[key] = _Variant(op, names, cache)
        return self._by_graph[key]
