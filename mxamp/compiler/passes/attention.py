"""The pass that makes one operator of attention's two products and the softmax between them."""

from __future__ import annotations

from mxamp.graph.analyses import user_counts
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten
from mxamp.kernels.operators import NATIVE_PREFIX

_INTERLEAVED = f"{NATIVE_PREFIX}interleaved"


def with_attention_joined(graph: Graph) -> Graph:
    """For a graph in which the three are native operators already."""
    users = user_counts(graph)

    def join(old: Entry, context: Node) -> Entry | None:
        place = int(context.op == _INTERLEAVED)  # of the weights among its inputs
        if len(context.inputs) != 2 or not _is_long_softmax(softmax := context.inputs[place].node):
            return None
        scores, old_softmax = softmax.inputs[0].node, old.node.inputs[place]
        if users[old_softmax] > 1 or users[old_softmax.node.inputs[0]] > 1:
            return None
        joined = _of_matrices(scores, context) or _of_projections(scores, context)
        if joined is None or scores.attrs["product_type"] != context.attrs["product_type"]:
            return None
        joined.inputs += softmax.inputs[1:]
        joined.attrs = {
            **softmax.attrs,
            **{key: context.attrs[key] for key in ("product_type", "out_type", "rounds")},
            **joined.attrs,
            "needs_gradient": joined.attrs["needs_gradient"] + softmax.attrs["needs_gradient"][1:],
            "num_args": str(len(joined.inputs)),
        }
        return Entry(joined)

    return rewritten(graph, join) if any(map(_is_long_softmax, graph.nodes)) else graph


def _of_matrices(scores: Node, context: Node) -> Node | None:
    if not (_is_batched_product(scores) and _is_batched_product(context)):
        return None
    attrs = {
        "transposes_keys": scores.attrs["transpose_b"],
        "transposes_values": context.attrs["transpose_b"],
        "score_scale": scores.attrs["scale"],
        "context_scale": context.attrs["scale"],
        "needs_gradient": scores.attrs["needs_gradient"] + context.attrs["needs_gradient"][1:],
    }
    inputs = [*scores.inputs, context.inputs[1]]
    return Node(f"{NATIVE_PREFIX}attention", context.name, attrs, inputs)


def _of_projections(scores: Node, context: Node) -> Node | None:
    if not (scores.op == context.op == _INTERLEAVED and scores.inputs[-1] == context.inputs[0]):
        return None
    fits = all(scores.attrs[key] == context.attrs[key] for key in ("heads", "parts"))
    if not fits or (scores.attrs["result"], context.attrs["result"]) != ("scores", "context"):
        return None
    attrs = {key: scores.attrs[key] for key in ("heads", "parts", "result", "needs_gradient")}
    attrs["transposes_keys"] = "1"
    return Node(f"{_INTERLEAVED}_attention", context.name, attrs, list(scores.inputs))


def _is_long_softmax(node: Node) -> bool:
    return node.op == f"{NATIVE_PREFIX}softmax" and node.is_set("is_long")


def _is_batched_product(node: Node) -> bool:
    is_product = node.op == f"{NATIVE_PREFIX}matmul"
    return is_product and node.is_set("is_batched") and not node.is_set("transpose_a")
