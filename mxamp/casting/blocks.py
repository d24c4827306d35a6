"""Casting hybridized blocks. The block keeps its own graph; cast variants are cached beside it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mxamp._mxnet import NDArray, Symbol, mx
from mxamp._mxnet.arrays import is_sparse
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.gluon import (
    cached_inputs,
    cached_symbol,
    forward_op_hook,
    has_sparse_grad,
    make_cached_op,
)
from mxamp.casting import own_gradient, scope, table
from mxamp.casting.graph import Graph, typed_variable
from mxamp.casting.graph_pass import SCOPE_ATTR, Options, cast_graph
from mxamp.casting.lowering import lowering_for
from mxamp.casting.policy import Policy

_variants: weakref.WeakKeyDictionary[Any, _Variants] = weakref.WeakKeyDictionary()


def cached_graph_for(block: Any, plain_op: Any) -> Any:
    variants = _variants.get(block)
    if variants is None or variants.plain_op is not plain_op:
        variants = _variants[block] = _Variants(block, plain_op)
    policy = scope.current_policy()
    if policy is not None and not scope.in_model_code():
        policy = None
    if policy is None and variants.has_scopes:
        policy = Policy(FLOAT32)
    if policy is None and not variants.has_loss_layers:
        return plain_op
    return _Call(variants, policy, block)


class _Call(NamedTuple):
    """Stands in for the block's CachedOp."""

    variants: _Variants
    policy: Policy | None
    block: Any

    def __call__(self, *arrays: NDArray) -> Any:
        return self.variants.run(self.block, self.policy, arrays)

    def _register_op_hook(self, *hook: Any) -> None:
        """Gluon calls this before each run; the variant that runs gets the hook in `run`."""


class _Variant(NamedTuple):
    op: Any
    order: list[int]  # for each input its place among the block's, the scale being last
    takes_scale: bool


class _Variants:
    def __init__(self, block: Any, plain_op: Any) -> None:
        self.plain_op = plain_op
        self._symbol = cached_symbol(block)
        graph = Graph.from_symbol(self._symbol)
        self._names = [variable.name for variable in graph.variables]
        self.has_scopes = any(SCOPE_ATTR in n.attrs for n in graph.all_nodes() if n.inputs)
        self.has_loss_layers = any(node.op in table.OWN_GRADIENT for node in graph.all_nodes())
        self._built: dict[tuple[Any, ...], _Variant] = {}

    def run(self, block: Any, policy: Policy | None, arrays: Sequence[NDArray]) -> Any:
        ctx = arrays[0].context
        params = cached_inputs(block)
        inputs = tuple(
            (dtype_of(array), is_sparse(array), True)
            if param is None
            else (param.dtype, has_sparse_grad(param), param.grad_req == "add")
            for array, param in zip(arrays, params)
        )
        lowering = lowering_for(ctx, policy) if policy else None
        key = (policy, lowering, inputs)
        if key not in self._built:
            options = None
            if policy is not None and lowering is not None:
                options = Options(
                    policy,
                    lowering,
                    sparse={name for name, (_, sparse, _) in zip(self._names, inputs) if sparse},
                    accumulating={name for name, (*_, adds) in zip(self._names, inputs) if adds},
                )
            self._built[key] = self._build(block, options, arrays)
        variant = self._built[key]
        forward_op_hook(block, variant.op)
        if not variant.takes_scale:
            return variant.op(*(arrays[i] for i in variant.order))
        with own_gradient.forward_cell(ctx) as cell:
            arrays = (*arrays, cell)
            return variant.op(*(arrays[i] for i in variant.order))

    def _build(self, block: Any, options: Options | None, arrays: Sequence[NDArray]) -> _Variant:
        dtypes = {name: dtype_of(array) for name, array in zip(self._names, arrays)}
        graph = Graph.from_symbol(self._symbol)
        if options is None:
            for variable in graph.variables:
                variable.attrs = typed_variable(variable, dtypes[variable.name]).attrs
        else:
            shapes = {name: array.shape for name, array in zip(self._names, arrays)}
            graph = cast_for_shapes(graph, replace(options, dtypes=dtypes), shapes)
        if self.has_loss_layers:
            graph = own_gradient.scale_gradients(graph, own_gradient.loss_layers(graph))
        place = {name: i for i, name in enumerate([*self._names, own_gradient.SCALE_VARIABLE])}
        order = [place[variable.name] for variable in graph.variables]
        params = [*cached_inputs(block), None]
        op = make_cached_op(block, graph.to_symbol(), [params[i] is None for i in order])
        return _Variant(op, order, self.has_loss_layers)


def cast_for_shapes(graph: Graph, options: Options, shapes: dict[str, tuple[int, ...]]) -> Graph:
    """Cast `graph`, with native operators wherever shape inference gets past them."""
    cast = cast_graph(graph, options)
    if options.lowering.kernels.name == "native" and not _shapes_infer(cast.to_symbol(), shapes):
        return cast_graph(graph, replace(options, shapes_flow_forward=False))
    return cast


def _shapes_infer(symbol: Symbol, shapes: dict[str, tuple[int, ...]]) -> bool:
    try:
        symbol.infer_shape_partial(**shapes)
    except mx.MXNetError:
        return False
    return True
