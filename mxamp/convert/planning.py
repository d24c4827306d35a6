"""The graph that a converted block really runs, given its device and the `autocast` scope."""

from __future__ import annotations

from collections.abc import Mapping

from mxamp._mxnet import Context, NDArray
from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW, dtype_of
from mxamp.casting import scope
from mxamp.compiler import table
from mxamp.compiler.backends import backends_for
from mxamp.compiler.options import Options
from mxamp.compiler.pipeline import cast_graph
from mxamp.compiler.policy import Policy
from mxamp.compiler.replay import emulated
from mxamp.convert.casts import ADDED_ATTR, KEPT_ATTR, without_added_casts
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten, with_dtypes
from mxamp.graph.running import shapes_of


def scoped_policy() -> Policy | None:
    """That of the innermost `autocast`."""
    return scope.thread.scopes[-1].policy if scope.thread.scopes else None


def requested_policy() -> Policy | None:
    """That of an enclosing `autocast("bfloat16")`.

    A process-wide `init` says nothing about a model that was checked in another precision.
    """
    policy = scoped_policy()
    return policy if policy and policy.dtype == "bfloat16" else None


def has_bfloat16(graph: Graph) -> bool:
    nodes = graph.all_nodes()
    return any("bfloat16" in (node.declared_dtype, node.attrs.get("dtype")) for node in nodes)


def with_uncast_inputs(graph: Graph, inputs: Mapping[str, NDArray]) -> Graph:
    """`graph`, stating the dtype of each input that casting leaves alone, such as integer ids."""
    dtypes = {name: dtype_of(array) for name, array in inputs.items()}
    return with_dtypes(graph, {k: v for k, v in dtypes.items() if v not in CASTABLE})


def graph_to_run(
    graph: Graph,
    inputs: Mapping[str, NDArray],
    params: Mapping[str, NDArray],
    requested: Policy | None,
    ctx: Context,
) -> Graph:
    """bfloat16 is planned anew for these shapes; float16 is real on a GPU and emulated on a CPU."""
    uses_bfloat16 = requested is not None or has_bfloat16(graph)
    graph = with_uncast_inputs(graph, inputs)
    backends, shapes = backends_for(ctx), shapes_of({**inputs, **params})
    if uses_bfloat16:
        backends.of("bfloat16")  # refuses a GPU
        if plain := _for_bfloat16(graph, is_requested=requested is not None):
            policy = requested or Policy("bfloat16")
            options = Options(policy, backends, training=False, shapes=shapes, parameters=params)
            return cast_graph(plain, options)
    return graph if ctx.device_type == "gpu" else emulated(graph, params, shapes)


def with_float32_sums(graph: Graph) -> Graph:
    """Widen the products that a GPU would sum in float16. Files were verified with float32 sums."""
    if not any(node.op in table.FLOAT16_SUMS for node in graph.all_nodes()):
        return graph
    types = graph.infer_types()

    def cast(entry: Entry, dtype: str, name: str) -> Entry:
        return Entry(Node("Cast", name, {"dtype": dtype, ADDED_ATTR: "1"}, [entry]))

    def replace(old: Entry, node: Node) -> Entry | None:
        node.subgraphs = [with_float32_sums(each) for each in old.node.subgraphs]
        if node.op not in table.FLOAT16_SUMS or types[old] != "float16":
            return None
        node.inputs = [cast(x, FLOAT32, f"{node.name}_in{i}") for i, x in enumerate(node.inputs)]
        return cast(Entry(node), "float16", f"{node.name}_float16")

    return rewritten(graph, replace)


def _for_bfloat16(graph: Graph, is_requested: bool) -> Graph | None:
    """A converted graph without its casts, to be planned anew for this CPU's bfloat16.

    Unless that `is_requested`, only the layers that compute in bfloat16 already may do so, and
    None says that there are none. Layers that conversion kept in float32 stay there.
    """
    if not is_requested:
        if not any(node.attrs.get("dtype") == "bfloat16" for node in graph.all_nodes()):
            return None
        graph = _with_float32_nodes_kept(graph)
    return without_added_casts(graph)


def _with_float32_nodes_kept(graph: Graph) -> Graph:
    types = graph.infer_types()

    def replace(old: Entry, node: Node) -> None:
        node.subgraphs = [_with_float32_nodes_kept(each) for each in old.node.subgraphs]
        if node.inputs and node.op != "Custom" and not node.subgraphs:
            dtype = types[old.node.inputs[0]]
            node.attrs[KEPT_ATTR] = dtype if dtype in LOW else FLOAT32

    return rewritten(graph, replace)
