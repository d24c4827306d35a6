"""Casting hybridized blocks. The block keeps its own graph; cast variants are cached beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from mxamp._mxnet import Block, NDArray, Parameter, mx
from mxamp._mxnet.arrays import is_sparse
from mxamp._mxnet.dtypes import FASTEST, FLOAT32, LOW, dtype_of, name_of
from mxamp._mxnet.gluon import (
    TracedBlock,
    cached_inputs,
    cached_symbol,
    dtype_and_request,
    forward_op_hook,
    has_sparse_grad,
    inlines,
    is_overwritten_by_backward,
    make_cached_op,
)
from mxamp._mxnet.patches import leaves
from mxamp._mxnet.patches.autograd import autograd_modes, is_differentiated
from mxamp._mxnet.record import recorded_operator
from mxamp._util.runtime import runtime
from mxamp.casting import levels, loss_layers, probe, scope
from mxamp.casting.exclusion import Exclusion
from mxamp.casting.frontends import stepwise
from mxamp.casting.frontends.array_casts import shared_weight
from mxamp.casting.frontends.imperative import refuse_low_statistics
from mxamp.casting.weight_budget import as_over_budget, over_budget
from mxamp.casting.weight_cache import WeightCache
from mxamp.compiler import table
from mxamp.compiler.backends import Backends, backends_for
from mxamp.compiler.decisions import CastGraph, Decision, Form, Layer
from mxamp.compiler.options import (
    SCOPE_ATTR,
    Options,
    depends_on_shapes,
    in_float32,
    stored_entry,
)
from mxamp.compiler.passes import loss_scaling
from mxamp.compiler.pipeline import backends_for_graph, plan_graph
from mxamp.compiler.plans import Plan, Plans
from mxamp.compiler.policy import Policy
from mxamp.graph.ir import Graph
from mxamp.graph.rewrite import with_dtypes
from mxamp.graph.shapes import Shape

import numpy

_FLOAT32_REQUESTS = frozenset(
    product([FLOAT32, numpy.float32, numpy.dtype(FLOAT32)], ["write", "add", "null"])
)


@dataclass
class _Graphs:
    variants: WeakKeyDictionary[Block, _Variants] = field(default_factory=WeakKeyDictionary)
    # The exclusions of the scopes that were opened while a block was traced.
    traced_exclusions: WeakKeyDictionary[Block, list[Exclusion]] = field(
        default_factory=WeakKeyDictionary
    )


graphs = runtime.process_state(_Graphs)


def run_cached_graph(block: Block, plain_op: Any, arrays: Sequence[NDArray]) -> Any:
    variants = graphs.variants.get(block)
    if variants is None or variants.plain_op is not plain_op:
        variants = graphs.variants[block] = _Variants(block, plain_op)
    policy = scope.policy_for_owner()
    if policy is None and (variants.scope_dtypes or _has_bfloat16_weights(block)):
        policy = scope.WIDENING
    if policy is None and not (variants.has_loss_layers or scope.thread.tap):
        return plain_op(*arrays)
    return variants.call(block, policy, arrays)


def _has_bfloat16_weights(block: Block) -> bool:
    """One that it shares with a cast block, say. Converted models have casts of their own."""
    if not scope.process.has_bfloat16_weights or isinstance(block, mx.gluon.SymbolBlock):
        return False
    return any(param and name_of(param.dtype) == "bfloat16" for param in cached_inputs(block))


class _Variant(NamedTuple):
    op: Any
    names: list[str] | None  # of its inputs; None for those of the block's own graph
    cache: WeightCache | None


class _Gradient(NamedTuple):
    """What a plan depends on, of the gradient of one input."""

    may_accumulate: bool
    is_needed: bool


class _Setting(NamedTuple):
    """All that decides the casts, but for shapes."""

    policy: Policy | None
    backends: Backends | None
    excluded: tuple[frozenset[str], ...]
    training: bool
    train_mode: bool
    data: tuple[tuple[str, bool], ...]  # the dtype of each, and whether it is sparse
    parameters: tuple[object, ...]
    gradients: tuple[_Gradient, ...]  # of all inputs, in training
    is_explained: bool
    kept: levels.Verdicts = frozenset()


class _Variants:
    def __init__(self, block: Block, plain_op: Any) -> None:
        self.plain_op = plain_op
        self._symbol = cached_symbol(block)
        graph = Graph.from_symbol(self._symbol)
        self._names = [variable.name for variable in graph.variables]
        self._sources = cached_inputs(block)
        self._parameters = [param for param in self._sources if param is not None]
        self._data_places = [i for i, param in enumerate(self._sources) if param is None]
        self.scope_dtypes = {n.attrs.get(SCOPE_ATTR) for n in graph.all_nodes() if n.inputs} - {
            None
        }
        self.has_loss_layers = bool(loss_scaling.custom_operators(graph)) or any(
            node.op in table.LOSS_LAYERS for node in graph.all_nodes()
        )
        self._excluded: dict[object, tuple[Exclusion, frozenset[str]]] = {}
        self._plans: Plans[_Variant] = Plans()
        self._is_inlined = inlines(block, len(graph.nodes) - len(self._names))
        # With static_shape, MXNet fails on these if a graph's first call is for inference.
        self._has_open_shapes = any(x.op in ("_cond", "_while_loop") for x in graph.nodes)
        self._fingerprint = graph.fingerprint()
        self._seen_gradients: tuple[object, list[_Gradient]] = None, []
        self._cache_in_use: WeightCache | None = None

    def call(self, block: Block, policy: Policy | None, arrays: Sequence[NDArray]) -> Any:
        requests = tuple(map(dtype_and_request, self._parameters))
        is_all_float32 = _FLOAT32_REQUESTS.issuperset(requests)
        ctx, (is_recording, is_training) = arrays[0].context, autograd_modes()
        backends = backends_for(ctx) if policy else None
        dtypes = (policy.dtype, *self.scope_dtypes) if policy else ()
        if backends and is_recording:
            if any(x != FLOAT32 and backends.of(str(x)).dtype == "float16" for x in dtypes):
                scope.process.has_recorded_float16 = True
            if not is_all_float32:
                pairs = zip(arrays, self._sources)
                arrays = [shared_weight(backends.float16, x) if param else x for x, param in pairs]
        observer = scope.current_observer() if policy else None
        # A plan for float16 depends neither on shapes, nor on whether a backward pass may follow.
        is_particular = depends_on_shapes(dtypes)
        data = [arrays[place] for place in self._data_places]
        training = is_recording or not is_particular
        setting = _Setting(
            policy,
            backends,
            self._excluded_nodes(block) if policy else (),
            training,
            is_training,
            tuple((dtype_of(array), is_sparse(array)) for array in data),
            requests if is_all_float32 else (*requests, *self._parameter_dtypes(arrays)),
            self._gradients(arrays, requests, is_particular)
            if training or scope.thread.tap
            else (),
            observer is not None,
        )
        watch = None
        if FASTEST in dtypes:
            watch = levels.watch_of(self._parameters or [block], (self._fingerprint, is_recording))
            setting = setting._replace(kept=watch.verdicts)
        if scope.thread.tap is not None:
            graph = self._plan(setting._replace(training=True), arrays, is_stepwise=True).graph
            return self._run_stepwise(graph, policy, arrays, scope.thread.tap)
        shapes = tuple(array.shape for array in data if is_particular or observer)
        plan = self._plan_for(block, setting, shapes, arrays)
        if watch and plan.cast.low_values:
            names = [self._names[place] for place in self._data_places]
            # `explain` runs in predict mode, but speaks of training if it is recorded.
            train_mode = is_training or (is_recording and levels.is_trial())
            probe.review(plan.cast, watch, dict(zip(self._names, arrays)), names, train_mode)
            if (kept := watch.verdicts) != setting.kept:
                setting = setting._replace(kept=kept)
                plan = self._plan_for(block, setting, shapes, arrays)
        variant, layers = plan.runnable, plan.layers
        if observer:
            observer(layers)
        forward_op_hook(block, variant.op)
        if variant.cache is not (earlier := self._cache_in_use):
            self._cache_in_use = variant.cache
            if earlier is not None:
                earlier.clear()  # training should not carry a second copy of the weights
        if variant.names is None:
            return variant.op(*arrays)
        values = dict(zip(self._names, arrays))
        if variant.cache is not None:
            values.update(variant.cache.weights(values))
        if not self.has_loss_layers:
            return variant.op(*map(values.__getitem__, variant.names))
        with loss_layers.scale_buffer(ctx) as values[loss_scaling.SCALE_VARIABLE]:
            return variant.op(*map(values.__getitem__, variant.names))

    def _parameter_dtypes(self, arrays: Sequence[NDArray]) -> list[str]:
        """A low parameter that is used many times is replaced by a float32 copy."""
        return [dtype_of(x) for x, param in zip(arrays, self._sources) if param]

    def _gradients(
        self, arrays: Sequence[NDArray], requests: tuple[object, ...], is_particular: bool
    ) -> tuple[_Gradient, ...]:
        """Unless the plan `is_particular`, it serves any data."""
        own = [array for array, param in zip(arrays, self._sources) if param]
        # Asking each parameter at each call would take a fortieth of a ResNet's step.
        state, (seen, found) = (leaves.markings(), requests, *map(id, own)), self._seen_gradients
        if state != seen or not _FLOAT32_REQUESTS.issuperset(requests):
            found = list(map(_gradient_of, own, self._parameters))
            self._seen_gradients = state, found
        found = list(found)
        for place in self._data_places:
            of_data = _gradient_of(arrays[place], None) if is_particular else _Gradient(True, True)
            found.insert(place, of_data)
        return tuple(found)

    def _plan_for(
        self, block: Block, setting: _Setting, sizes: tuple[Shape, ...], arrays: Sequence[NDArray]
    ) -> Plan[_Variant]:
        if plan := self._plans.known(setting, sizes):
            return plan
        shapes = {name: array.shape for name, array in zip(self._names, arrays)}
        form = Form.TRACED if isinstance(block, TracedBlock) else Form.HYBRIDIZED
        heavy: frozenset[str] = frozenset()
        is_real = setting.backends and setting.backends.has_real_bfloat16
        if form is Form.TRACED and setting.training and is_real and setting.backends:
            graph, dtype = Graph.from_symbol(self._symbol), (setting.policy or Policy()).dtype
            if not backends_for_graph(graph, setting.backends).has_own_convolutions(dtype):
                heavy = over_budget(graph, shapes)

        def make() -> tuple[CastGraph, _Variant]:
            cast = self._plan(setting._replace(excluded=(*setting.excluded, heavy)), arrays)
            caches_weights = bool(is_real and not setting.training)
            build = partial(self._variant, block, cast.graph, caches_weights)
            return cast, self._plans.shared(cast.graph, build, caches_weights)

        def describe(decisions: Sequence[Decision]) -> list[Layer]:
            layers = (x for each in decisions if setting.is_explained for x in each.layers(form))
            return [as_over_budget(x) if x.name in heavy else x for x in layers]

        return self._plans.add(setting, sizes, shapes, make, describe, heavy)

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
        with loss_layers.scale_buffer(arrays[0].context) as values[loss_scaling.SCALE_VARIABLE]:
            return stepwise.run_graph(graph, policy or scope.WIDENING, values, tap)

    def _plan(
        self, setting: _Setting, arrays: Sequence[NDArray], is_stepwise: bool = False
    ) -> CastGraph:
        dtypes = {name: dtype_of(array) for name, array in zip(self._names, arrays)}
        graph = Graph.from_symbol(self._symbol)
        if setting.policy is None or setting.backends is None:
            typed = with_dtypes(graph, dtypes)
            return CastGraph(
                loss_scaling.scale_gradients(typed, loss_scaling.loss_layers_in(typed)),
                [],
                graph,
                {},
            )
        for node in graph.nodes:
            statistics = node.inputs[3:] if node.op in table.BATCH_NORMS else ()
            if any(dtypes.get(entry.node.name) in LOW for entry in map(stored_entry, statistics)):
                refuse_low_statistics(node.name, node.attrs)
        data = {self._names[place]: each for place, each in zip(self._data_places, setting.data)}
        params = {name: param for name, param in zip(self._names, self._sources) if param}
        gradients = dict(zip(self._names, setting.gradients))
        constant = {name for name, each in gradients.items() if not each.is_needed}
        options = Options(
            setting.policy,
            setting.backends.one_by_one() if is_stepwise else setting.backends,
            dtypes,
            sparse={name for name, (_, is_sparse) in data.items() if is_sparse}
            | {name for name, param in params.items() if has_sparse_grad(param)},
            accumulating={name for name, each in gradients.items() if each.may_accumulate},
            frozen=constant | set(data),
            constant=constant,
            shapes={name: array.shape for name, array in zip(self._names, arrays)},
            parameters=params.keys(),
            training=setting.training,
            train_mode=setting.train_mode,
            declares_states=False,
            is_inlined=self._is_inlined,
            marks_layers=is_stepwise,
            is_explained=setting.is_explained,
            kept=setting.kept,
            scaled_layers=loss_scaling.loss_layers_in if self.has_loss_layers else None,
        )
        return plan_graph(in_float32(graph, frozenset().union(*setting.excluded)), options)

    def _variant(self, block: Block, graph: Graph, caches_weights: bool) -> _Variant:
        data = {loss_scaling.SCALE_VARIABLE, *(self._names[i] for i in self._data_places)}
        cache = WeightCache(graph, set(self._names) - data) if caches_weights else None
        cache = cache if cache and cache.holds_weights else None
        graph = cache.graph if cache else graph
        names = [variable.name for variable in graph.variables]
        is_data = [name in data for name in names]
        op = make_cached_op(block, graph.to_symbol(), is_data, not self._has_open_shapes)
        return _Variant(op, None if names == self._names else names, cache)


def _gradient_of(array: NDArray, param: Parameter | None) -> _Gradient:
    """It goes by the array, since a script may attach a gradient to that of any parameter."""
    if (gradient := array.grad) is not None:
        is_own = param and is_overwritten_by_backward(param, gradient)
        return _Gradient(not (is_own or leaves.is_overwritten(array)), True)
    if (param and param.grad_req == "null") or not is_differentiated(array):
        return _Gradient(False, False)
    return _Gradient(recorded_operator(array) in table.HANDS_GRADIENT_ON, True)
