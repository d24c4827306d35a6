"""Planning the executors of Modules and of scripts, whose symbols stay as they are."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Callable, NamedTuple

from mxamp._mxnet import Context, NDArray, Symbol, mx
from mxamp._mxnet.arrays import is_sparse
from mxamp._mxnet.dtypes import FASTEST, FLOAT32, dtype_of, name_of, numpy_dtype
from mxamp._mxnet.operators import input_names
from mxamp._mxnet.runtime import binding_of, copy_monitor, present_as, without_fusion
from mxamp._util.mixins import Mixin, mix_in
from mxamp.casting import levels, loss_layers, probe, scope
from mxamp.casting.watching import Watch
from mxamp.compiler import table
from mxamp.compiler.backends import Backends, backends_for, cpu_backends
from mxamp.compiler.decisions import CastGraph, Decision, Form, Layer
from mxamp.compiler.options import Options, in_float32
from mxamp.compiler.passes import loss_scaling
from mxamp.compiler.pipeline import plan_graph
from mxamp.compiler.plans import Plan, Plans
from mxamp.compiler.policy import Policy
from mxamp.graph.analyses import before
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
    return list(dict.fromkeys(loss_scaling.loss_layers_in(graph) + custom))


class _Binding(NamedTuple):
    """What an executor is bound to."""

    symbol: Symbol
    ctx: Context
    group2ctx: Mapping[str, Context] | None
    grad_req: Mapping[str, str]
    dtypes: Mapping[str, str]  # of the inputs at least
    parameters: Collection[str]
    states: Collection[str]  # other variables whose shapes may be left to be inferred
    training: bool
    owner: levels.Owner
    scales_gradients: bool


def bind_executor(
    group: Any, index: int, inputs: Sequence[Any], shared_group: Any, bind: Callable[[], Any]
) -> Any:
    """For one device of a Module."""
    policy = scope.current_policy()
    if policy is None:
        return bind()
    group.mxamp_watch_owner = watch_owner(shared_group or group)
    backend = backends_for(group.contexts[index]).of(policy.dtype)
    if policy.dtype != FLOAT32 and backend.dtype == "float16" and group.for_training:
        scope.process.has_recorded_float16 = True
    binding = _Binding(
        group.symbol,
        group.contexts[index],
        group.group2ctxs[index],
        group.grad_req,
        {desc.name: name_of(desc.dtype) for desc in inputs},
        {*group.param_names, *group.aux_names},
        group.state_names,
        group.for_training,
        watch_owner(group),
        is_scaling_gradients(),
    )
    planner = _Planner(binding, policy)
    bound = planner.plan_for({desc.name: desc.shape for desc in inputs})
    group.symbol = bound.plan.runnable
    group.grad_req[loss_scaling.SCALE_VARIABLE] = "null"
    try:
        with planner.binding(group.symbol):
            executor = bind()
    finally:
        group.symbol = binding.symbol
    if loss_scaling.SCALE_VARIABLE in executor.arg_dict:
        loss_layers.fill(executor.arg_dict[loss_scaling.SCALE_VARIABLE], 1.0)
    return _planned(executor, planner, bound)


def bind_symbol(plain: Callable[..., Any], symbol: Symbol, *args: Any, **kwargs: Any) -> Any:
    """Nothing scales the loss of such an executor, so only "fastest" on a CPU plans it."""
    executor, policy = plain(symbol, *args, **kwargs), scope.current_policy()
    if scope.thread.is_binding or policy is None or policy.dtype != FASTEST:
        return executor
    ctx, group2ctx, grad_req = binding_of(executor)
    arrays = {**executor.arg_dict, **executor.aux_dict}
    every_array = filter(lambda x: x is not None, [*arrays.values(), *(executor.grad_arrays or ())])
    if ctx.device_type == "gpu" or group2ctx or any(map(is_sparse, every_array)):
        return executor
    parameters = {*executor.aux_dict, *_layer_parameters(Graph.from_symbol(symbol))}
    dtypes = {name: dtype_of(array) for name, array in arrays.items()}
    training = set(grad_req.values()) != {"null"}
    binding = _Binding(
        symbol, ctx, None, grad_req, dtypes, parameters, {*arrays}, training, levels.Owner(), False
    )
    planner = _Planner(binding, policy)
    bound = planner.plan_for({name: x.shape for name, x in executor.arg_dict.items()})
    return _planned(planner.bound(bound, executor), planner, bound)


def _layer_parameters(graph: Graph) -> set[str]:
    """The variables from which the layers get what is not their data."""
    layers = (x for x in graph.nodes if x.op in table.LAYERS)
    sources = {
        entry.node
        for node in layers
        for entry, name in zip(node.inputs, input_names(node.op, node.attrs))
        if name in ("weight", "bias", "gamma", "beta", "parameters")
    }
    sources |= before(graph, sources.__contains__, lambda x: x.op not in table.LAYERS)
    return {node.name for node in graph.variables if node in sources}


def watch_owner(group: Any) -> levels.Owner:
    """The same for executor groups that share their weights, as buckets do."""
    return vars(group).setdefault("mxamp_watch_owner", levels.Owner())


class _Bound(NamedTuple):
    """A plan, and what it was made for."""

    plan: Plan[Symbol]
    shapes: Shapes
    kept: levels.Verdicts


class _Planner:
    """Plans a symbol for one device, and for any shapes of its inputs."""

    def __init__(self, binding: _Binding, policy: Policy) -> None:
        self.symbol, self.parameters, self._binding = binding.symbol, binding.parameters, binding
        self._names = self.symbol.list_arguments() + self.symbol.list_auxiliary_states()
        # Types cannot be inferred backwards through a cast, so parameters get theirs.
        given = {name: numpy_dtype(dtype) for name, dtype in binding.dtypes.items()}
        arguments = set(self.symbol.list_arguments())
        arg_types, _, aux_types = self.symbol.infer_type_partial(
            **{name: dtype for name, dtype in given.items() if name in arguments}
        )
        found = zip(self._names, (arg_types or []) + (aux_types or []))
        dtypes = {**binding.dtypes, **{k: name_of(v) for k, v in found if v is not None}}
        graph = Graph.from_symbol(self.symbol)
        excluded = {x for each in scope.current_exclusions() for x in each.nodes_in(graph)}
        self._graph = in_float32(graph, excluded)
        backends, groups = placed_backends(binding.ctx, binding.group2ctx)
        self._is_real = backends.of(policy.dtype).has_bfloat16
        # By `is_train`. One executor serves both modes, so what either finds holds for both.
        self.watches = [
            levels.watch_of([binding.owner], (self._graph.fingerprint(), is_train))
            for is_train in (False, True)
        ]
        constant = {name for name, request in binding.grad_req.items() if request == "null"}
        self._options = Options(
            policy,
            backends,
            dtypes,
            accumulating={name for name, request in binding.grad_req.items() if request == "add"},
            frozen=constant,
            constant=constant,
            training=binding.training,
            parameters=binding.parameters,
            groups=groups,
            scaled_layers=self_driven_layers if binding.scales_gradients else None,
        )
        self._plans: Plans[Symbol] = Plans()

    @contextmanager
    def binding(self, symbol: Symbol) -> Iterator[None]:
        scope.thread.is_binding = True
        try:
            with nullcontext() if self.fused_weights(symbol) is not None else without_fusion():
                yield
        finally:
            scope.thread.is_binding = False

    def fused_weights(self, symbol: Symbol) -> list[str] | None:
        """The variables that MXNet's fusion for inference reads only once. None rules it out.

        It gains only with convolutions, and would fold BatchNorm into rounded weights in each call.
        """
        if self._options.training or self._binding.ctx.device_type == "gpu":
            return []
        graph = Graph.from_symbol(symbol)
        if all(x.op != "Convolution" for x in graph.nodes) or (
            self._is_real and has_low_values(graph)
        ):
            return None
        layers = (x for x in graph.nodes if x.op in ("FullyConnected", "BatchNorm"))
        sources = [entry for node in layers for entry in node.inputs[1:]]
        return [node.name for node in Graph(sources).variables]

    def plan_for(self, shapes: Shapes) -> _Bound:
        """For these shapes of the inputs, and for what has been measured so far."""
        kept = self.watches[False].verdicts | self.watches[True].verdicts
        sizes = tuple(shapes.items())
        plan = self._plans.known(kept, sizes) or self._new_plan(kept, shapes)
        return _Bound(plan, shapes, kept)

    def _new_plan(self, kept: levels.Verdicts, given: Shapes) -> Plan[Symbol]:
        inferred = {*self.parameters, *self._binding.states} - given.keys()
        # Shapes cannot be inferred backwards through a cast either, so the plan states the rest.
        stated = {
            name: shape for name, shape in self._all_shapes(given).items() if name in inferred
        }
        shapes, is_explained = {**given, **stated}, scope.current_observer() is not None

        def make() -> tuple[CastGraph, Symbol]:
            options = replace(self._options, shapes=shapes, is_explained=is_explained, kept=kept)
            cast = plan_graph(with_shapes(self._graph, stated), options)
            return cast, self._plans.shared(cast.graph, cast.graph.to_symbol)

        def describe(decisions: Sequence[Decision]) -> list[Layer]:
            return [x for each in decisions if is_explained for x in each.layers(Form.HYBRIDIZED)]

        kind = is_explained, *stated.items()
        return self._plans.add(kept, tuple(given.items()), shapes, make, describe, kind)

    def _all_shapes(self, given: Shapes) -> Shapes:
        arguments, _, states = self.symbol.infer_shape(**given)
        return {**dict(zip(self._names, (arguments or []) + (states or []))), **given}

    def check_reshape(self, old: Any, given: Shapes, is_partial: bool, may_grow: bool) -> None:
        """As `Executor.reshape` checks, since an array that is replaced loses its values."""
        arrays = {**old.arg_dict, **old.aux_dict}
        for name, shape in self._all_shapes(given).items():
            if name not in arrays or shape == arrays[name].shape:
                continue
            if not (is_partial or name in given):
                raise mx.MXNetError(f"{name} would change its shape: pass partial_shaping=True.")
            if not may_grow and math.prod(shape) > arrays[name].size:
                raise mx.MXNetError(f"{name} would grow: pass allow_up_sizing=True.")

    def bound(self, new: _Bound, old: Any) -> Any:
        """An executor on the arrays of `old`, but for those that grow."""
        symbol, wanted = new.plan.runnable, self._all_shapes(new.shapes)

        def fitted(arrays: Mapping[str, NDArray | None]) -> dict[str, NDArray]:
            return {
                name: _fitted(x, wanted.get(name, x.shape))
                for name, x in arrays.items()
                if x is not None
            }

        _, ctx, group2ctx, grad_req = self._binding[:4]
        gradients = fitted(old.grad_dict) if old.grad_arrays else None
        with self.binding(symbol):
            executor = symbol.bind(
                ctx,
                fitted(old.arg_dict),
                gradients or None,
                grad_req,
                fitted(old.aux_dict),
                group2ctx,
                old,
            )
        copy_monitor(old, executor)
        return executor


def _fitted(array: NDArray, shape: Sequence[int]) -> NDArray:
    if shape == array.shape:
        return array
    if is_sparse(array) or math.prod(shape) > array.size:
        return mx.nd.zeros(shape, array.context, array.dtype, stype=array.stype)
    with mx.autograd.pause():
        return array.reshape(-1)[: math.prod(shape)].reshape(shape)


class _PlannedExecutor(Mixin):
    """A plan holds only for some shapes and values, so the executor is bound anew for others."""

    mxamp_planner: _Planner
    mxamp_bound: _Bound

    def reshape(
        self: Any, partial_shaping: bool = False, allow_up_sizing: bool = False, **shapes: Any
    ) -> Any:
        planner = self.mxamp_planner
        bound = planner.plan_for(shapes)
        if bound.plan.runnable is self.mxamp_bound.plan.runnable:
            reshaped = super().reshape(partial_shaping, allow_up_sizing, **shapes)  # type: ignore[misc]
        else:
            planner.check_reshape(self, shapes, partial_shaping, allow_up_sizing)
            reshaped = planner.bound(bound, self)
        return _planned(reshaped, planner, bound)

    def forward(self: Any, is_train: bool = False, **inputs: Any) -> Any:
        planner, (plan, shapes, kept) = self.mxamp_planner, self.mxamp_bound
        if plan.cast.low_values:
            values = {**self.arg_dict, **self.aux_dict}
            values.update(
                {name: mx.nd.array(x, values[name].context) for name, x in inputs.items()}
            )
            data = [name for name in shapes if name not in planner.parameters]
            probe.review(plan.cast, planner.watches[bool(is_train)], values, data, is_train)
        latest = planner.plan_for(shapes)
        if latest.kept != kept or self.has_stale_weights():
            # The Module holds this object, so it takes the new executor's place.
            new = planner.bound(latest, self)
            self.__dict__, new.__dict__ = new.__dict__, self.__dict__
            _planned(self, planner, latest).has_stale_weights()  # notes those that it has now
        if observer := scope.current_observer():
            observer(latest.plan.layers)
        return super().forward(is_train, **inputs)  # type: ignore[misc]

    def has_stale_weights(self: Any) -> bool:
        """As after `set_params`, or if it shares them with a Module that trains."""
        if not self.mxamp_fused_weights:
            return False
        arrays, is_first = {**self.arg_dict, **self.aux_dict}, self.mxamp_watch is None
        self.mxamp_watch = self.mxamp_watch or Watch()
        return (
            self.mxamp_watch.sees_change([arrays[x] for x in self.mxamp_fused_weights])
            and not is_first
        )


def _planned(executor: Any, planner: _Planner, bound: _Bound) -> Any:
    mix_in(executor, _PlannedExecutor)
    present_as(executor, planner.symbol)
    executor.mxamp_planner, executor.mxamp_bound = planner, bound
    executor.mxamp_fused_weights, executor.mxamp_watch = (
        planner.fused_weights(bound.plan.runnable),
        None,
    )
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
