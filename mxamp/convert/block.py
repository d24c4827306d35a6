"""The Gluon block that `load_model` and `convert_hybrid_block` return."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import Any

from mxamp._mxnet import Block, Context, NDArray, Symbol, containers, mx
from mxamp._mxnet.arrays import (
    as_nd,
    at_least_float32,
    context_list,
    converted,
    dense,
    in_current_front_end,
    is_sparse,
    same_kind,
)
from mxamp._mxnet.dtypes import FLOAT32, dtype_of, name_of, numpy_dtype
from mxamp._mxnet.gluon import cached_symbol, forget_graph, replace_symbol
from mxamp._mxnet.patches.unrecorded import explain_next_backward
from mxamp._util.files import PathLike
from mxamp._util.messages import count, some
from mxamp.casting import levels, scope
from mxamp.casting.exclusion import Exclusion
from mxamp.casting.scope import current_policy
from mxamp.casting.weight_cache import WeightCache
from mxamp.checkpoint.files import staged, write_model
from mxamp.checkpoint.labels import blame_labels, label_shapes
from mxamp.checkpoint.paths import checkpoint_paths
from mxamp.checkpoint.upgrade import pooling_doubt
from mxamp.compiler.backends import backends_for
from mxamp.compiler.options import depends_on_shapes, in_float32
from mxamp.compiler.policy import Policy
from mxamp.compiler.replay import emulated
from mxamp.convert.block_inputs import arithmetic_inputs, as_arrays, in_input_dtype, shape_mismatch
from mxamp.convert.casts import without_added_casts
from mxamp.convert.inference.plan import make_plan
from mxamp.convert.inference.runner import Runner
from mxamp.convert.planning import graph_to_run, has_bfloat16, requested_policy, scoped_policy
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten
from mxamp.graph.running import Program, shape_mode, shapes_of
from mxamp.graph.shapes import Shape, Shapes, shape_error, size_class
from mxamp.graph.types import has_low_values

_FOR_INFERENCE = "a converted model is for inference, and its parameters get no gradients"
_MAX_RUNNERS = 4  # each holds a copy of the weights


class ModelBlock(mx.gluon.SymbolBlock):
    """Holds the graph that a GPU runs and `export` writes; on a CPU it runs an emulation.

    After `make_fast`, which `load_model` calls, a CPU runs a fused plan where it can.
    """

    state_names: Sequence[str] = ()  # the inputs that default to zeros
    is_fast = False

    def __init__(
        self,
        graph: Graph,
        params: dict[str, NDArray],
        input_names: Sequence[str],
        ctx: Context | Sequence[Context] | None,
        labels: Sequence[str] = (),
    ) -> None:
        def make_dense(_: Entry, node: Node) -> None:  # as a SymbolBlock's parameters are
            if node.is_variable and node.name in params:
                node.attrs.pop("__storage_type__", None)

        graph = rewritten(graph, make_dense)
        outputs = [in_current_front_end(each) for each in graph.to_symbol()]
        inputs = [mx.sym.var(name, dtype=FLOAT32) for name in (*input_names, *labels)]
        super().__init__(outputs, [in_current_front_end(each) for each in inputs])
        self.input_names, self.label_names = list(input_names), list(labels)
        self.numpy_shapes = mx.util.is_np_shape()
        # The graph with the old pooling default, until the first input's shape decides.
        self.pooling_variant: Graph | None = None
        self.input_dtypes: dict[str, str] = {}  # known for a file; a block's are the caller's
        self._computed_on = arithmetic_inputs(graph)
        self._is_low = has_low_values(graph)
        self._programs: dict[Hashable, tuple[Program, WeightCache]] = {}
        self._runners: dict[Hashable, Runner] = {}
        self._label_shapes: dict[tuple[Shape, ...], Shapes] = {}
        ctx = mx.current_context() if ctx is None else ctx
        contexts = context_list(ctx)
        with mx.autograd.pause():
            for name, param in self.params.items():
                dtype = dtype_of(params[name])
                if self._is_low or "float" not in dtype:
                    param.grad_req = "null"
                containers.load_value(param, dense(params[name]), numpy_dtype(dtype), contexts)

    def make_fast(self) -> None:
        """For a new block, whose parameters nobody has seen."""
        self.is_fast, self._handed_out = True, containers.track(self.params)

    def forward(self, x: object, *args: object) -> Any:
        dtypes, params = self.input_dtypes.values(), self.params.values()
        given = [as_arrays(each, dtypes, params) for each in (x, *args)]
        flat, _ = containers.flatten(given)
        names = self.input_names + self.label_names  # labels that an output reads may follow
        if self.state_names and len(flat) == len(self.input_names) - len(self.state_names):
            names = [name for name in self.input_names if name not in self.state_names]
        elif len(flat) not in (len(self.input_names), len(names)):
            raise TypeError(
                f"the model takes {count(len(self.input_names), 'input')} "
                f"({some(self.input_names, 8)}), got {len(flat)}"
            )
        if isinstance(flat[0], mx.sym.Symbol):
            return self._compose(dict(zip(names, flat)))
        inputs = {
            name: in_input_dtype(array, self.input_dtypes.get(name), name in self._computed_on)
            for name, array in zip(names, flat)
        }
        if self._is_low and mx.autograd.is_recording():
            explain_next_backward(
                f"nothing that was recorded has a gradient: {_FOR_INFERENCE}. Train the original "
                "and convert it again; for the gradient of an input, call its attach_grad() first"
            )
            if mx.autograd.is_training():
                advice = "train the original, or call this one under autograd.pause()"
                warnings.warn(f"{_FOR_INFERENCE}; {advice}", stacklevel=3)
        with mx.util.np_shape(self.numpy_shapes or mx.util.is_np_shape()):
            labels = self._prepare(inputs)
            values = {**inputs, **{k: same_kind(v, flat[0]) for k, v in labels.items()}}
            outputs = self._run_fast(values, flat[0].context)
            if outputs is None and not self._is_low:
                if self.input_dtypes:
                    return super().forward(*map(values.get, self.input_names + self.label_names))
                return super().forward(*given, *labels.values())
            outputs = outputs or self._run_low(values, flat[0].context)
        outputs = [same_kind(output, flat[0]) for output in outputs]
        return containers.regroup(outputs, containers.structure_of(self).outputs)

    def export(self, path: PathLike, epoch: int = 0, remove_amp_cast: bool = True) -> None:
        """Write the files that plain MXNet loads. No cast is ever removed from them."""
        arrays = {name: param.list_data()[0] for name, param in self.params.items()}
        with shape_mode(self.numpy_shapes), staged(*checkpoint_paths(path, epoch)) as paths:
            write_model(self._graph(), arrays, *paths)

    def __getstate__(self) -> dict[str, object]:
        return {**containers.picklable_state(self), "_programs": {}, "_runners": {}}

    def _graph(self) -> Graph:
        return Graph.from_symbol(cached_symbol(self))

    def _exclusions(self) -> list[Exclusion]:
        """Those of `init` do not apply to a converted model, as its precision does not."""
        found = scope.thread.exclusions if self._is_low else scope.current_exclusions()
        return [*found, Exclusion("*")] if scope.thread.owner.is_excluded else [*found]

    def _graph_without(self, exclusions: Sequence[Exclusion]) -> Graph:
        """The graph to be planned for a scope, with the layers that it excludes in float32."""
        if not exclusions:
            return self._graph()
        plain = without_added_casts(self._graph())
        return in_float32(plain, {name for x in exclusions for name in x.nodes_in(plain, self)})

    def _prepare(self, inputs: dict[str, NDArray]) -> dict[str, NDArray]:
        """Check shapes that are new, settle the pooling default, and return zeros for labels."""
        shapes = shapes_of(inputs)
        key = tuple(shapes.values())
        if key not in self._label_shapes:
            graph = self._graph()
            absent = [name for name in self.input_names + self.label_names if name not in inputs]
            if self.pooling_variant and (
                doubt := pooling_doubt(graph, self.pooling_variant, shapes)
            ):
                warnings.warn(doubt, stacklevel=4)
            if error := shape_error(graph, shapes):
                if self.pooling_variant is None or shape_error(self.pooling_variant, shapes):
                    blame_labels(graph, absent, shapes)
                    raise shape_mismatch(graph, shapes, error)
                graph = self.pooling_variant
                replace_symbol(self, graph.to_symbol())
                forget_graph(self)
            self.pooling_variant = None
            self._label_shapes[key] = label_shapes(graph, absent, shapes)
        ctx = next(iter(inputs.values())).context
        return {name: mx.nd.zeros(shape, ctx) for name, shape in self._label_shapes[key].items()}

    def _run_fast(self, inputs: dict[str, NDArray], ctx: Context) -> list[NDArray] | None:
        """None where a gradient, an emulation of float16 or a look at each layer is wanted."""
        if not self.is_fast or ctx.device_type != "cpu" or containers.has_op_hook(self):
            return None
        if mx.autograd.is_recording() or mx.autograd.is_training() or scope.thread.observer:
            return None
        policy = scoped_policy() if self._is_low else current_policy()
        if (policy and policy.dtype == "float16") or any(map(is_sparse, inputs.values())):
            return None
        policy = policy if policy and depends_on_shapes([policy.dtype]) else None
        watch = levels.watch_of([self], policy and policy.dtype)
        runner = self._runner(inputs, ctx, policy, kept := watch.verdicts)
        runner.review(watch, inputs)
        if watch.verdicts != kept:
            runner = self._runner(inputs, ctx, policy, watch.verdicts)
        return runner(inputs)

    def _runner(
        self, inputs: dict[str, NDArray], ctx: Context, policy: Policy | None, kept: levels.Verdicts
    ) -> Runner:
        sizes = [size_class(array.shape) for array in inputs.values()] if policy else []
        backends, excluded = backends_for(ctx), self._exclusions() if policy else []
        setting = ctx, backends, policy, tuple(x.key for x in excluded), kept
        key = (setting, *map(dtype_of, inputs.values()), *sizes)
        # Other threads may be serving this model too, so each look at the runners stands alone.
        if (runner := self._runners.get(key)) is None:
            for old in list(self._runners)[: 1 - _MAX_RUNNERS]:
                self._runners.pop(old, None)
            read_params = partial(containers.values_on, self.params, ctx)
            graph = self._graph_without(excluded)
            plan = make_plan(graph, inputs, read_params(), policy, backends, kept)
            runner = self._runners[key] = Runner(plan, read_params, self._handed_out)
        return runner

    def cast(self, dtype: object) -> None:
        self.is_fast = False  # the plan is for the dtypes in the file
        super().cast(dtype)
        wide = "float64" if name_of(dtype) == "float64" else FLOAT32
        for name, taken in self.input_dtypes.items():
            self.input_dtypes[name] = wide if taken in (FLOAT32, "float64") else taken

    def _run_low(self, inputs: dict[str, NDArray], ctx: Context) -> list[NDArray]:
        # Gluon's own cached graph is not used: `mxamp.init` would cast the float32 layers again.
        values = {name: param.data(ctx) for name, param in self.params.items()}
        dtypes = {name: dtype_of(array) for name, array in inputs.items()}
        requested = requested_policy()
        sizes = [size_class(array.shape) for array in inputs.values()]
        is_planned = requested or self._has_bfloat16
        excluded = self._exclusions() if requested else []
        setting = backends_for(ctx), requested, tuple(x.key for x in excluded)
        key = (setting, *dtypes.values(), *(sizes if is_planned else ()))
        if key not in self._programs:
            graph = graph_to_run(self._graph_without(excluded), inputs, values, requested, ctx)
            cache = WeightCache(graph, values)
            self._programs[key] = Program(cache.graph), cache
        program, cache = self._programs[key]
        values.update(cache.weights(values))
        for name, array in inputs.items():
            wanted = program.dtypes.get(name) or dtypes[name]
            values[name] = array if wanted == dtypes[name] else converted(as_nd(array), wanted)
        return [at_least_float32(output) for output in program(values)]

    @cached_property
    def _has_bfloat16(self) -> bool:
        return has_bfloat16(self._graph())

    def _compose(self, inputs: dict[str, Symbol]) -> Any:
        """As part of a hybridized parent, whose graph must run where the parameters live."""
        graph = self._graph()
        devices = {ctx.device_type for p in self.params.values() for ctx in p.list_ctx()}
        if self._is_low and "gpu" not in devices:
            graph = emulated(graph, set(self.params.keys()))
        used = {node.name for node in graph.variables}
        given = {name: each for name, each in inputs.items() if name in used}
        outputs = [in_current_front_end(each) for each in graph.to_symbol()(**given)]
        return containers.regroup(outputs, containers.structure_of(self).outputs)


def label_names_of(block: Block) -> list[str]:
    """The inputs of a block's graph that its caller need not pass."""
    return block.label_names if isinstance(block, ModelBlock) else []
