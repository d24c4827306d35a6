"""Fusing a convolution with the sum and the activation after it, into MXNet's oneDNN operator.

MXNet's own pass is not used. Where a convolution feeds both an activation and, further on, a sum
with what comes of that activation, it drops the activation. Here only a value that has a single
user is ever fused away.

It serves loaded models, for which it needs no native build. It also runs MobileNetV2 1.6 times as
fast as mxamp's own convolutions do.
"""

from __future__ import annotations

from collections.abc import Collection

from mxamp.compiler import table
from mxamp.compiler.passes.folding import is_channels_first
from mxamp.graph.analyses import made_of, user_counts
from mxamp.graph.ir import Entry, Graph, Node, integers
from mxamp.graph.patterns import Found, either, op, replaced
from mxamp.graph.rewrite import rewritten
from mxamp.kernels.operators import NATIVE_PREFIX

FUSED = "_sg_mkldnn_conv"
_CEILING_ATTR = "__mxamp_ceiling__"
# These let a NaN through by themselves, and turn it into a number when they are fused.
RECTIFIERS = ("relu", "clip")
_ACTIVATIONS = ("Activation", "LeakyReLU", *RECTIFIERS)
_TAME_NATIVE = tuple(NATIVE_PREFIX + name for name in ("narrow", "widen", "round", "dense"))
# From values of ordinary size, these cannot make a NaN.
_TAME = (
    *("Convolution", "FullyConnected", "Pooling", "Activation", "LeakyReLU", *RECTIFIERS),
    *("elemwise_add", "elemwise_mul", "broadcast_add", "broadcast_sub", "broadcast_mul"),
    *("_plus_scalar", "_minus_scalar", "_mul_scalar", "Concat", "Pad", "UpSampling", "_zeros"),
    *("Cast", "amp_cast", "Flatten", "Reshape", "transpose", "slice_axis", "sigmoid"),
)


def _tame_nodes(graph: Graph, weights: Collection[str]) -> set[Node]:
    """Those that hold no NaN as long as the inputs and weights are of ordinary size.

    That is checked, and so is whatever is computed from weights alone, such as a folded BatchNorm.
    """
    variables, constants = {node.name for node in graph.variables}, made_of(graph, weights)

    def is_tame(node: Node) -> bool:
        return node in constants or node.op in _TAME or node.op.startswith(_TAME_NATIVE)

    return made_of(graph, variables, is_tame)


def fused(graph: Graph, weights: Collection[str]) -> Graph:
    """The fused operator reads its weights once, so they have to be variables among `weights`."""
    types, tame = graph.infer_types(), _tame_nodes(graph, weights)

    def is_fusable(node: Node) -> bool:
        return _is_fusable(node, weights) and types[Entry(node)] in ("float32", "bfloat16")

    def can_follow(node: Node) -> bool:
        return _is_activation(node) and (node.op not in RECTIFIERS or node in tame)

    def fuse(found: Found) -> Entry:
        chain = [found.node(x) for x in ("layer", "sum", "activation") if x in found.values]
        others = filter(None, [found.values.get("other")])
        return Entry(_fused_node(chain, [*chain[0].inputs, *others]))

    layer = op("Convolution", ..., name="layer", having=is_fusable)
    summed = either(op("elemwise_add", layer, "other", name="sum", commutes=True), layer)
    activated = op(_ACTIVATIONS, summed, name="activation", having=can_follow)
    return replaced(graph, either(activated, summed), fuse)


def _is_fusable(node: Node, weights: Collection[str]) -> bool:
    if node.op != "Convolution" or len(integers(node.attrs["kernel"])) != 2:
        return False
    has_weights = all(x.node.is_variable and x.node.name in weights for x in node.inputs[1:])
    return has_weights and is_channels_first(node)


def _is_activation(node: Node) -> bool:
    if node.op == "clip":
        return float(node.attrs["a_min"]) == 0 < float(node.attrs["a_max"])
    if node.op == "LeakyReLU":
        return node.attrs.get("act_type", "leaky") == "leaky"
    return node.op == "relu" or (node.op == "Activation" and node.attrs["act_type"] == "relu")


def _fused_node(chain: list[Node], inputs: list[Entry]) -> Node:
    variables = [Entry(Node("null", f"input{i}")) for i in range(len(inputs))]
    count, attrs = len(chain[0].inputs), {}
    last = Node("Convolution", chain[0].name, chain[0].attrs, variables[:count])
    for layer in chain[1:]:
        if layer.op == "elemwise_add":
            attrs["with_sum"] = "true"
            last = Node(layer.op, layer.name, {}, [Entry(last), variables[count]])
        else:
            attrs["with_postsum_act" if attrs else "with_act"] = "true"
            relu = "Activation", {"act_type": "relu"}
            kind, settings = relu if layer.op == "relu" else (layer.op, layer.attrs)
            last = Node(kind, layer.name, settings, [Entry(last)])
    return Node(FUSED, last.name, attrs, inputs, [Graph([Entry(last)])])


def with_clips_as_relu(graph: Graph, weights: Collection[str]) -> Graph:
    """For the cast pass, which would take `relu` and ReLU6 out of reach of fusion."""
    users, tame = user_counts(graph), _tame_nodes(graph, weights)

    def disguise(old: Entry, node: Node) -> None:
        if old.node not in tame:
            return
        if node.op == "relu":
            node.op, node.attrs["act_type"] = "Activation", "relu"
        elif node.op == "clip" and _is_activation(node) and table.is_exact(node.op, node.attrs):
            source = old.node.inputs[0]
            if source.node.op == "Convolution" and users[source] == 1:
                del node.attrs["a_min"]
                node.attrs[_CEILING_ATTR] = node.attrs.pop("a_max")
                node.op, node.attrs["act_type"] = "Activation", "relu"

    return rewritten(graph, disguise)


def with_clips_restored(graph: Graph) -> Graph:
    def restore(_: Entry, node: Node) -> None:
        if _CEILING_ATTR in node.attrs:
            node.op, node.attrs = "clip", {"a_min": "0", "a_max": node.attrs[_CEILING_ATTR]}

    return rewritten(graph, restore)
