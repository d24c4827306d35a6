"""Casting the executors of a Module. The Module keeps its own symbol, and saves that."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Callable

from mxamp._mxnet import Context, Symbol
from mxamp._mxnet.dtypes import FLOAT32, name_of
from mxamp._mxnet.runtime import without_fusion
from mxamp._util.mixins import Mixin, mix_in
from mxamp.casting import loss_layers, scope
from mxamp.casting.backends import Backends, backends_for, cpu_backends
from mxamp.casting.decisions import Form
from mxamp.casting.graph_pass import Options, in_float32, plan_graph
from mxamp.casting.policy import Policy
from mxamp.graph.ir import Graph, Node
from mxamp.graph.rewrite import with_shapes
from mxamp.graph.shapes import Shapes
from mxamp.graph.types import has_low_values


@contextmanager
def scaling_gradients() -> Iterator[None]:
    """Executors bound in this block get the variable that scales their loss layers' gradients."""
    before, scope.thread.is_scaling_gradients = scope.thread.is_scaling_gradients, True
    try:
        yield
    finally:
        scope.thread.is_scaling_gradients = before


def is_scaling_gradients() -> bool:
    return scope.thread.is_scaling_gradients


def self_driven_layers(graph: Graph) -> list[Node]:
    """Loss layers, and Custom outputs: under `Module.fit` nothing else gives those a gradient."""
    custom = [head.node for head in graph.heads if head.node.op == "Custom"]
    return list(dict.fromkeys(loss_layers.find(graph) + custom))


def bind_executor(group: Any, index: int, inputs: Sequence[Any], bind: Callable[[], Any]) -> Any:
    policy = scope.current_policy()
    if policy is None:
        return bind()
    backend = backends_for(group.contexts[index]).of(policy.dtype)
    if policy.dtype != FLOAT32 and backend.dtype == "float16" and group.for_training:
        scope.process.has_recorded_float16 = True
    symbol = group.symbol
    planner = _Planner(group, index, inputs, policy)
    group.symbol = planner.first_symbol
    group.arg_names = group.symbol.list_arguments()
    group.grad_req[loss_layers.SCALE_VARIABLE] = "null"
    try:
        with planner.binding(group.symbol):
            executor = bind()
    finally:
        group.symbol = symbol
    if loss_layers.SCALE_VARIABLE in executor.arg_dict:
        loss_layers.fill(executor.arg_dict[loss_layers.SCALE_VARIABLE], 1.0)
    if planner.depends_on_shapes:
        mix_in(executor, _ReplannedExecutor)
        executor.mxamp_planner = planner
    return executor


class _Planner:
    """Casts a Module's symbol for one device, and for any shapes of its inputs."""

    def __init__(self, group: Any, index: int, inputs: Sequence[Any], policy: Policy) -> None:
        symbol = group.symbol
        shapes = {desc.name: desc.shape for desc in inputs}
        dtypes = {desc.name: name_of(desc.dtype) for desc in inputs}
        # Shapes and types cannot be inferred backwards through a cast, so parameters get theirs.
        names = symbol.list_arguments() + symbol.list_auxiliary_states()
        arg_shapes, _, aux_shapes = symbol.infer_shape(**shapes)
        arg_types, _, aux_types = symbol.infer_type_partial(**{d.name: d.dtype for d in inputs})
        found = zip(names, (arg_types or []) + (aux_types or []))
        dtypes.update({name: name_of(dtype) for name, dtype in found if dtype is not None})
        pinned = {*group.param_names, *group.aux_names, *group.state_names}
        fixed = zip(names, (arg_shapes or []) + (aux_shapes or []))
        self._graph = with_shapes(
            Graph.from_symbol(symbol), {k: v for k, v in fixed if k in pinned}
        )
        excluded = {x for each in scope.current_exclusions() for x in each.nodes_in(self._graph)}
        self._graph = in_float32(self._graph, excluded)
        self._scales_gradients = is_scaling_gradients()
        self._placement = group.contexts[index], group.group2ctxs[index]
        self._grad_req = group.grad_req
        backends, groups = placed_backends(*self._placement)
        backend = backends.of(policy.dtype)
        self._is_real = backend.has_bfloat16
        self.depends_on_shapes = backend.runs_on_cpu and not backend.is_emulation
        self._options = Options(
            policy,
            backends,
            dtypes,
            accumulating={name for name, req in group.grad_req.items() if req == "add"},
            frozen={name for name, req in group.grad_req.items() if req == "null"},
            constant={name for name, req in group.grad_req.items() if req == "null"},
            training=group.for_training,
            parameters={*group.param_names, *group.aux_names},
            groups=groups,
        )
        self._symbols: dict[tuple[Any, ...], Symbol] = {}
        self._by_text: dict[str, Symbol] = {}
        self.first_symbol = self._symbol_for(shapes)

    def binding(self, symbol: Symbol) -> AbstractContextManager[None]:
        """For inference MXNet would fold BatchNorm into rounded weights, again in every call."""
        infers = self._is_real and not self._options.training
        return (
            without_fusion()
            if infers and has_low_values(Graph.from_symbol(symbol))
            else nullcontext()
        )

    def fitted(self, executor: Any, shapes: Shapes) -> Any:
        """`executor`, or one on the same arrays if these shapes call for another plan."""
        symbol = self._symbol_for(shapes)
        if symbol is self.first_symbol:
            return executor
        ctx, group2ctx = self._placement
        grads = {name: grad for name, grad in executor.grad_dict.items() if grad is not None}
        arrays = executor.arg_dict, grads or None, self._grad_req, executor.aux_dict
        with self.binding(symbol):
            return symbol.bind(ctx, *arrays, group2ctx, shared_exec=executor)

    def _symbol_for(self, shapes: Shapes) -> Symbol:
        key = tuple(shapes.items())
        if key not in self._symbols:
            observer = scope.current_observer()
            options = replace(self._options, shapes=shapes, is_explained=observer is not None)
            cast = plan_graph(self._graph, options)
            if observer:  # once for each shape, since an executor runs unseen
                observer([x for each in cast.decisions for x in each.layers(Form.HYBRIDIZED)])
            graph = cast.graph
            layers = self_driven_layers(graph) if self._scales_gradients else []
            if layers or (self._scales_gradients and loss_layers.custom_operators(graph)):
                graph = loss_layers.scale_gradients(graph, layers)
            text = json.dumps(graph.to_json())
            self._symbols[key] = self._by_text.setdefault(text, graph.to_symbol())
        return self._symbols[key]


class _ReplannedExecutor(Mixin):
    """A Module reshapes its executors, and a plan for a CPU holds for its shapes only."""

    mxamp_planner: _Planner

    def reshape(
        self, partial_shaping: bool = False, allow_up_sizing: bool = False, **shapes: Any
    ) -> Any:
        reshaped = super().reshape(partial_shaping, allow_up_sizing, **shapes)  # type: ignore[misc]
        return self.mxamp_planner.fitted(reshaped, shapes)


def placed_backends(
    default: Context, group2ctx: Mapping[str, Context] | None
) -> tuple[Backends, dict[str, Backends]]:
    """The backends for nodes without a `ctx_group`, and for each group that differs from those."""
    group2ctx = group2ctx or {}
    if len({ctx.device_type == "gpu" for ctx in (default, *group2ctx.values())}) == 1:
        return backends_for(default), {}
    # MXNet puts a node without a group beside its neighbours, so it must be able to run anywhere.
    return cpu_backends(), {name: backends_for(ctx) for name, ctx in group2ctx.items()}
