"""The pass that makes one operator of attention's two products and the softmax between them."""

from __future__ import annotations

from mxamp.graph.analyses import user_counts
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten
from mxamp.kernels.operators import NATIVE_PREFIX


def with_attention_joined(graph: Graph) -> Graph:
    """For a graph in which the three are native operators already."""
    users = user_counts(graph)

    def join(old: Entry, context: Node) -> Entry | None:
        if not (_is_batched_product(context) and _is_long_softmax(context.inputs[0].node)):
            return None
        softmax, old_softmax = context.inputs[0].node, old.node.inputs[0]
        scores = softmax.inputs[0].node
        if users[old_softmax] > 1 or users[old_softmax.node.inputs[0]] > 1:
            return None
        if (
            not _is_batched_product(scores)
            or scores.attrs["product_type"] != context.attrs["product_type"]
        ):
            return None
        inputs = [*scores.inputs, context.inputs[1], *softmax.inputs[1:]]
        needs = [each.attrs["needs_gradient"] for each in (scores, context, softmax)]
        attrs = {
            **softmax.attrs,
            **{key: context.attrs[key] for key in ("product_type", "out_type", "rounds")},
            "transposes_keys": scores.attrs["transpose_b"],
            "transposes_values": context.attrs["transpose_b"],
            "score_scale": scores.attrs["scale"],
            "context_scale": context.attrs["scale"],
            "needs_gradient": needs[0] + needs[1][1:] + needs[2][1:],
            "num_args": str(len(inputs)),
        }
        return Entry(Node(f"{NATIVE_PREFIX}attention", context.name, attrs, inputs))

    return rewritten(graph, join) if any(map(_is_long_softmax, graph.nodes)) else graph


def _is_long_softmax(node: Node) -> bool:
    return node.op == f"{NATIVE_PREFIX}softmax" and node.is_set("is_long")


def _is_batched_product(node: Node) -> bool:
    is_product = node.op == f"{NATIVE_PREFIX}matmul"
    return is_product and node.is_set("is_batched") and not node.is_set("transpose_a")
