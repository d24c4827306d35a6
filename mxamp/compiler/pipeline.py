"""The passes that turn a graph into a plan, for blocks, executors and loaded models alike."""

from __future__ import annotations

from dataclasses import replace

from mxamp._mxnet import mx
from mxamp.compiler.backends import Backends
from mxamp.compiler.decisions import CastGraph
from mxamp.compiler.options import Options, without_storage_casts
from mxamp.compiler.passes import loss_scaling
from mxamp.compiler.passes.attention import with_attention_joined
from mxamp.compiler.passes.cells import with_cells_rolled_up
from mxamp.compiler.passes.equal_nodes import with_equal_nodes_merged
from mxamp.compiler.passes.fusion import fused
from mxamp.compiler.passes.gradient_sums import with_private_inputs, with_short_sums
from mxamp.compiler.passes.lower import CastPass
from mxamp.compiler.passes.regions import has_regions, with_regions
from mxamp.compiler.passes.repairs import (
    with_copies_inside_control_flow,
    with_dropout_between_layers,
    with_whole_control_flow_gradients,
)
from mxamp.compiler.rules.convolution import keeps_blocks
from mxamp.compiler.rules.gpu import with_casts_apart_from_rectifiers
from mxamp.graph.ir import Graph, Node
from mxamp.graph.shapes import infer_shapes
from mxamp.kernels.operators import NATIVE_PREFIX


def cast_graph(graph: Graph, options: Options) -> Graph:
    """A new graph with the same variables, and float32 outputs."""
    return plan_graph(graph, options).graph


def plan_graph(graph: Graph, options: Options) -> CastGraph:
    graph = without_storage_casts(graph)
    options = replace(options, backends=backends_for_graph(graph, options.backends))
    for run in (_repair, _roll_up_cells, _merge_equal_nodes):
        graph = run(graph, options)
    cast = lowered(graph, options)
    for run in (_keep_gpu_roundings, _scale_losses, with_regions, _separate_gradients):
        cast.graph = run(cast.graph, options)
    return cast


def backends_for_graph(graph: Graph, backends: Backends) -> Backends:
    return backends if keeps_blocks(graph) else backends.with_own_convolutions()


def _repair(graph: Graph, options: Options) -> Graph:
    if not (options.training and options.shapes):
        return graph
    if options.train_mode is None and options.backends.float16.runs_on_cpu and not options.groups:
        graph = with_dropout_between_layers(graph)
    graph = with_whole_control_flow_gradients(graph, options.dtypes)
    return with_copies_inside_control_flow(graph)


def _roll_up_cells(graph: Graph, options: Options) -> Graph:
    def rolling_scope(node: Node) -> object | None:
        has_products = not options.placement(node)[0].kernels.operators.missing_products
        return options.merging_scope(node) if has_products else None

    is_plain = not options.sparse and "float64" not in options.dtypes.values()
    is_wanted = options.shapes and is_plain and options.runs("cells")
    return with_cells_rolled_up(graph, rolling_scope) if is_wanted else graph


def _merge_equal_nodes(graph: Graph, options: Options) -> Graph:
    return with_equal_nodes_merged(graph) if _shortens_sums(options) else graph


def _shortens_sums(options: Options) -> bool:
    """Shortening a sum has to count every user, so equal nodes are merged in the same plans."""
    runs_on_cpu = options.backends.float16.runs_on_cpu
    return bool(options.shapes) and runs_on_cpu and not options.marks_layers


def lowered(graph: Graph, options: Options, casting: type[CastPass] = CastPass) -> CastGraph:
    """With native operators wherever shape inference gets past them."""
    cast = _lower(graph, options, casting)
    if _shapes_get_through(cast.graph, options):
        return cast
    return _lower(graph, replace(options, shapes_flow_forward=False), casting)


def _lower(graph: Graph, options: Options, casting: type[CastPass]) -> CastGraph:
    """The rules match patterns, and choose precision, layout and kernel. Neighbours then join."""
    cast = casting(graph, options).result()
    if cast.parts:
        cast.graph, compiled = fused(
            cast.graph, cast.parts, options.runs("fusion"), has_regions(options)
        )
        cast.leave_to_mxnet(cast.parts.keys() - compiled)
    if options.runs("attention"):
        cast.graph = with_attention_joined(cast.graph)
    return cast


def _shapes_get_through(graph: Graph, options: Options) -> bool:
    """MXNet infers no shape backwards through one of mxamp's operators."""
    if options.shapes and any(node.op.startswith(NATIVE_PREFIX) for node in graph.nodes):
        try:
            infer_shapes(graph, [], options.shapes)
        except mx.MXNetError:
            return False
    return True


def _keep_gpu_roundings(graph: Graph, options: Options) -> Graph:
    # Without shapes the graph is being converted for the user, and gains nothing but casts.
    if options.shapes and not options.backends.float16.runs_on_cpu and not options.marks_layers:
        return with_casts_apart_from_rectifiers(graph)
    return graph


def _scale_losses(graph: Graph, options: Options) -> Graph:
    if options.scaled_layers is None:
        return graph
    backend = options.backends.of(options.policy.dtype)
    has_programs = not (backend.is_emulation or backend.kernels.operators.missing)
    is_fit = has_programs and options.runs("programs") and not (options.sparse or options.groups)
    layers = options.scaled_layers(graph)
    return loss_scaling.scale_gradients(graph, layers, options.shapes if is_fit else {})


def _separate_gradients(graph: Graph, options: Options) -> Graph:
    if not options.training:
        return graph
    constant = {*options.constant, loss_scaling.SCALE_VARIABLE}
    if _shortens_sums(options):
        graph = with_short_sums(graph, {*options.parameters, *options.sparse}, constant)
    return with_private_inputs(graph, options.accumulating, constant)
