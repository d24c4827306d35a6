"""The pass that makes one operator of attention's two products and the softmax between them."""

from __future__ import annotations

from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.patterns import ANY, Found, Pattern, either, op, replaced
from mxamp.kernels.operators import NATIVE_PREFIX

_MATMUL, _SOFTMAX, _INTERLEAVED = (NATIVE_PREFIX + x for x in ("matmul", "softmax", "interleaved"))


def _is_batched(product: Node) -> bool:
    return product.is_set("is_batched") and not product.is_set("transpose_a")


def _weights(scores: Pattern) -> Pattern:
    return op(_SOFTMAX, scores, ..., name="softmax", having=lambda x: x.is_set("is_long"))


_SCORES = op(_MATMUL, ANY, ANY, name="scores", having=_is_batched)
_OF_MATRICES = op(_MATMUL, _weights(_SCORES), ANY, having=_is_batched)
_OF_PROJECTIONS = op(_INTERLEAVED, ANY, _weights(op(_INTERLEAVED, ..., name="scores")))


def with_attention_joined(graph: Graph) -> Graph:
    """For a graph in which the three are native operators already."""
    return replaced(graph, either(_OF_MATRICES, _OF_PROJECTIONS), _joined)


def _joined(found: Found) -> Entry | None:
    scores, softmax, context = found.node("scores"), found.node("softmax"), found.last
    joined = (_of_matrices if context.op == _MATMUL else _of_projections)(scores, context)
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


def _of_matrices(scores: Node, context: Node) -> Node | None:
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
    fits = all(scores.attrs[key] == context.attrs[key] for key in ("heads", "parts"))
    is_in_order = (scores.attrs["result"], context.attrs["result"]) == ("scores", "context")
    if not (fits and is_in_order and scores.inputs[-1] == context.inputs[0]):
        return None
    attrs = {key: scores.attrs[key] for key in ("heads", "parts", "result", "needs_gradient")}
    attrs["transposes_keys"] = "1"
    return Node(f"{_INTERLEAVED}_attention", context.name, attrs, list(scores.inputs))
