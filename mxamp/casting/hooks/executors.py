"""Casting the executors of a Module. The Module keeps its own symbol, and saves that."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Callable, NamedTuple

from mxamp._mxnet import Context, NDArray, Symbol, mx
from mxamp._mxnet.dtypes import FLOAT32, name_of
from mxamp._mxnet.runtime import copy_monitor, present_as, without_fusion
from mxamp._util.mixins import Mixin, mix_in
from mxamp.casting import levels, loss_layers, probe, scope
from mxamp.casting.backends import Backends, backends_for, cpu_backends
from mxamp.casting.decisions import CastGraph, Form, Layer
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


def bind_executor(
    group: Any, index: int, inputs: Sequence[Any], shared_group: Any, bind: Callable[[], Any]
) -> Any:
    policy = scope.current_policy()
    if policy is None:
        return bind()
    group.mxamp_watch_owner = watch_owner(shared_group or group)
    backend = backends_for(group.contexts[index]).of(policy.dtype)
    if policy.dtype != FLOAT32 and backend.dtype == "float16" and group.for_training:
        scope.process.has_recorded_float16 = True
    symbol = group.symbol
    planner = _Planner(group, index, inputs, policy)
    plan = planner.plan_for({desc.name: desc.shape for desc in inputs})
    group.symbol = plan.symbol
    group.grad_req[loss_layers.SCALE_VARIABLE] = "null"
    try:
        with planner.binding(group.symbol):
            executor = bind()
    finally:
        group.symbol = symbol
    if loss_layers.SCALE_VARIABLE in executor.arg_dict:
        loss_layers.fill(executor.arg_dict[loss_layers.SCALE_VARIABLE], 1.0)
    return _planned(executor, planner, plan)


def watch_owner(group: Any) -> levels.Owner:
    """The same for executor groups that share their weights, as buckets do."""
    return vars(group).setdefault("mxamp_watch_owner", levels.Owner())


class _Plan(NamedTuple):
    symbol: Symbol  # the same object for all plans that compute alike
    cast: CastGraph
    layers: list[Layer]  # empty unless an observer wants them
    shapes: Shapes
    kept: levels.Verdicts


class _Planner:
    """Casts a Module's symbol for one device, and for any shapes of its inputs."""

    def __init__(self, group: Any, index: int, inputs: Sequence[Any], policy: Policy) -> None:
        symbol = self.symbol = group.symbol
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
        self._depends_on_shapes = backend.runs_on_cpu and not backend.is_emulation
        # By `is_train`. One executor serves both modes, so what either finds holds for both.
        self.watches = [
            levels.watch_of([watch_owner(group)], (self._graph.fingerprint(), is_train))
            for is_train in (False, True)
        ]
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
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._by_text: dict[str, tuple[Symbol, CastGraph]] = {}

    def binding(self, symbol: Symbol) -> AbstractContextManager[None]:
        """For inference MXNet would fold BatchNorm into rounded weights, again in every call."""
        infers = self._is_real and not self._options.training
        return (
            without_fusion()
            if infers and has_low_values(Graph.from_symbol(symbol))
            else nullcontext()
        )

    def plan_for(self, shapes: Shapes) -> _Plan:
        """For these shapes of the inputs, and for what has been measured so far."""
        kept = self.watches[False].verdicts | self.watches[True].verdicts
        key = kept, *(shapes.items() if self._depends_on_shapes else ())
        if key not in self._plans:
            is_explained = scope.current_observer() is not None
            options = replace(self._options, shapes=shapes, is_explained=is_explained, kept=kept)
            cast = plan_graph(self._graph, options)
            graph, decisions = cast.graph, cast.decisions if is_explained else ()
            driven = self_driven_layers(graph) if self._scales_gradients else []
            if driven or (self._scales_gradients and loss_layers.custom_operators(graph)):
                graph = loss_layers.scale_gradients(graph, driven)
            shared = self._by_text.setdefault(
                json.dumps(graph.to_json()), (graph.to_symbol(), cast)
            )
            layers = [x for each in decisions for x in each.layers(Form.HYBRIDIZED)]
            self._plans[key] = _Plan(*shared, layers, shapes, kept)
        return self._plans[key]

    def bound(self, symbol: Symbol, shapes: Shapes, old: Any) -> Any:
        """An executor on the arrays of `old`, but for those whose shapes change."""
        wanted = dict(zip(symbol.list_arguments(), symbol.infer_shape(**shapes)[0]))

        def fitted(arrays: Mapping[str, NDArray | None]) -> dict[str, NDArray]:
            return {
                name: x
                if x.shape == wanted[name]
                else mx.nd.zeros(wanted[name], x.context, x.dtype, stype=x.stype)
                for name, x in arrays.items()
                if x is not None
            }

        ctx, group2ctx = self._placement
        arrays = fitted(old.arg_dict), fitted(old.grad_dict) or None, self._grad_req, old.aux_dict
        with self.binding(symbol):
            new = symbol.bind(ctx, *arrays, group2ctx, shared_exec=old)
        copy_monitor(old, new)
        return new


class _PlannedExecutor(Mixin):
    """A plan holds only for some shapes and values, so the executor is bound anew for others."""

    mxamp_planner: _Planner
    mxamp_plan: _Plan

    def reshape(
        self: Any, partial_shaping: bool = False, allow_up_sizing: bool = False, **shapes: Any
    ) -> Any:
        planner = self.mxamp_planner
        plan = planner.plan_for(shapes)
        if plan.symbol is self.mxamp_plan.symbol:
            reshaped = super().reshape(partial_shaping, allow_up_sizing, **shapes)  # type: ignore[misc]
        else:
            reshaped = planner.bound(plan.symbol, shapes, self)
        return _planned(reshaped, planner, plan._replace(shapes=shapes))

    def forward(self: Any, is_train: bool = False, **inputs: Any) -> Any:
        planner, plan = self.mxamp_planner, self.mxamp_plan
        if plan.cast.low_values:
            values = {**self.arg_dict, **self.aux_dict}
            values.update(
                {name: mx.nd.array(x, values[name].context) for name, x in inputs.items()}
            )
            probe.review(plan.cast, planner.watches[bool(is_train)], values, plan.shapes, is_train)
        latest = planner.plan_for(plan.shapes)
        if latest.kept != plan.kept:
            # The Module holds this object, so it takes the new executor's place.
            new = planner.bound(latest.symbol, plan.shapes, self)
            self.__dict__, new.__dict__ = new.__dict__, self.__dict__
            _planned(self, planner, latest._replace(shapes=plan.shapes))
        if observer := scope.current_observer():
            observer(latest.layers)
        return super().forward(is_train, **inputs)  # type: ignore[misc]


def _planned(executor: Any, planner: _Planner, plan: _Plan) -> Any:
    mix_in(executor, _PlannedExecutor)
    present_as(executor, planner.symbol)
    executor.mxamp_planner, executor.mxamp_plan = planner, plan
    return executor


def placed_backends(
    default: Context, group2ctx: Mapping[str, Context] | None
) -> tuple[Backends, dict[str, Backends]]:
    """The backends for nodes without a `ctx_group`, and for each group that differs from those."""
    group2ctx = group2ctx or {}
    if len({ctx.device_type == "gpu" for ctx in (default, *group2ctx.values())}) == 1:
        return backends_for(default), {}
    # MXNet puts a node without a group beside its neighbours, so it must be able to run anywhere.
    return cpu_backends(), {name: backends_for(ctx) for name, ctx in group2ctx.items()}
