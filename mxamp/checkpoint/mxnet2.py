"""Spelling the graphs of MXNet 2.0's betas as MXNet 1.9 does."""

from __future__ import annotations

from mxamp._mxnet import Symbol, mx
from mxamp._mxnet.operators import attribute_defaults, canonical_name
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.splicing import built, expanded

VERSION = 20000


def respell(node: Node) -> None:
    """Change `node` in place. An operator that 1.9 lacks is left for the caller to refuse."""
    older = node.op.replace("_npi_", "_np_")
    if not canonical_name(node.op) and canonical_name(older):
        node.op = older
    if node.op == "Pooling" and node.attrs.get("output_size") == "None":
        del node.attrs["output_size"]
    elif node.op == "_contrib_AdaptiveAvgPooling2D":  # it has all of Pooling's, and ignores them
        ignored = attribute_defaults("Pooling")
        node.attrs = {k: v for k, v in node.attrs.items() if k not in ignored and v != "None"}
    elif node.op == "_npi_pad" and "constant_values" in node.attrs:
        node.attrs["constant_value"] = node.attrs.pop("constant_values")
    if not node.inputs and node.attrs.get("dtype") == "None":
        del node.attrs["dtype"]


def with_group_norms_by_channel(graph: Graph) -> Graph:
    """GroupNorm has a gamma and a beta for each channel in MXNet 2, and for each group in 1.9."""

    def expand(node: Node) -> list[Entry] | None:
        if node.op != "GroupNorm":
            return None
        S, groups = mx.sym, int(node.attrs.get("num_groups", 1))

        def normalized(x: Symbol, gamma: Symbol, beta: Symbol) -> list[Symbol]:
            eps = node.attrs.get("eps", 1e-5)
            y = S.GroupNorm(x, S.ones(groups), S.zeros(groups), num_groups=groups, eps=eps)
            y = S.broadcast_mul(S.reshape(y, (0, 0, -1)), S.reshape(gamma, (1, -1, 1)))
            y = S.broadcast_add(y, S.reshape(beta, (1, -1, 1)))
            return [S.reshape_like(y, x)]

        (result,) = built(node.name, normalized, node.inputs)
        result.node.name = node.name
        return [result]

    return expanded(graph, expand)
