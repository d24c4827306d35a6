"""Moving work from every call to the weights. Each pass returns a new graph."""

from __future__ import annotations

from collections.abc import Collection

from mxamp._mxnet.operators import attribute_defaults
from mxamp.graph.analyses import leaves_extent_open, made_of
from mxamp.graph.ir import Entry, Graph, Node, integers, typed_variable
from mxamp.graph.patterns import Found, op, replaced
from mxamp.graph.rewrite import rewritten

_COPIES = ("_copy", "BlockGrad", "Dropout")


def is_channels_first(convolution: Node) -> bool:
    return convolution.attrs.get("layout", "None") in ("None", "NCW", "NCHW", "NCDHW")


def without_copies(graph: Graph) -> Graph:
    """For a graph that has no Dropout with mode='always'."""
    heads = set(graph.heads)

    def skip(old: Entry, node: Node) -> Entry | None:
        return node.inputs[0] if node.op in _COPIES and old not in heads else None

    return rewritten(graph, skip)


def with_batch_norm_folded(graph: Graph, params: Collection[str]) -> Graph:
    """A BatchNorm after a convolution becomes arithmetic on that convolution's weight and bias."""
    used, constant = graph.used_outputs(), _constants(graph, params)

    def fold(found: Found) -> Entry | None:
        convolution, norm = found.node("convolution"), found.last
        is_constant = all(x.node in constant for x in (*convolution.inputs[1:], *norm.inputs[1:]))
        is_usual = used[norm] == [Entry(norm)] and integers(norm.attrs.get("axis", "1")) == [1]
        return _folded(convolution, norm) if is_constant and is_usual else None

    layer = op("Convolution", ..., name="convolution", having=is_channels_first)
    return replaced(graph, op("BatchNorm", layer, ...), fold)


def _folded(convolution: Node, norm: Node) -> Entry:
    (data, weight, *bias), (gamma, beta, mean, variance) = convolution.inputs, norm.inputs[1:]

    def apply(kind: str, *inputs: Entry, **attrs: str) -> Entry:
        return Entry(Node(kind, f"{norm.name}_folded_{kind}", attrs, list(inputs)))

    eps = norm.attrs.get("eps", str(attribute_defaults("BatchNorm")["eps"]))
    scale = apply("rsqrt", apply("_plus_scalar", variance, scalar=eps))
    if "fix_gamma" in norm.attrs and not norm.is_set("fix_gamma"):
        scale = apply("elemwise_mul", scale, gamma)
    shape = (-1, 1, *(1 for _ in integers(convolution.attrs["kernel"])))
    weight = apply("broadcast_mul", weight, apply("Reshape", scale, shape=str(shape)))
    shift = apply("elemwise_sub", *bias, mean) if bias else apply("negative", mean)
    shift = apply("elemwise_add", apply("elemwise_mul", shift, scale), beta)
    attrs = {**convolution.attrs, "no_bias": "False"}
    return Entry(Node("Convolution", convolution.name, attrs, [data, weight, shift]))


def split_off_constants(graph: Graph, params: Collection[str]) -> tuple[Graph, dict[str, Entry]]:
    """`graph` with a variable for each value that is computed from parameters alone.

    The second result says, in the nodes of the given graph, how each of those is computed.
    """
    constant, weighted = _constants(graph, params), set[Node]()
    for node in graph.nodes:
        if node.is_variable or any(entry.node in weighted for entry in node.inputs):
            weighted.add(node)
    read = (entry for node in graph.nodes if node not in constant for entry in node.inputs)
    ends = (e for e in read if e.node in constant and e.node in weighted and e.node.inputs)
    names = {entry: f"__mxamp_constant_{i}" for i, entry in enumerate(dict.fromkeys(ends))}
    types = graph.infer_types() if names else {}

    def replace(old: Entry, _: Node) -> Entry | None:
        return Entry(typed_variable(Node("null", names[old]), types[old])) if old in names else None

    return rewritten(graph, replace), {name: entry for entry, name in names.items()}


def _constants(graph: Graph, params: Collection[str]) -> set[Node]:
    """Not the outputs, which the caller may change, and not zeros that await their shape."""
    heads = {head.node for head in graph.heads}

    def is_constant(node: Node) -> bool:
        return (
            node not in heads
            if node.inputs
            else "shape" in node.attrs and not leaves_extent_open(node)
        )

    return made_of(graph, params, is_constant)
