"""What the rules are told of a node's place in its graph."""

from __future__ import annotations

from mxamp.compiler import table
from mxamp.compiler.options import SCOPE_ATTR, Options
from mxamp.compiler.programs.fragments import DECOMPOSITIONS
from mxamp.graph.analyses import after, awaiting_shape, before, made_of, read_only_by, user_counts
from mxamp.graph.ir import Graph, Node, integers


class Surroundings:
    """Sets of nodes. `Call` and `Operand` say what most of them mean."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.weights = made_of(graph, options.parameters)
        parameters = {node for node in graph.variables if node.name in options.parameters}
        self.learnt = self.weights & after(graph, parameters.__contains__, lambda _: True)
        self.attention = _attention_nodes(graph)
        self.frozen = made_of(graph, options.frozen)
        self.constant = made_of(graph, options.constant)
        # An operator that works in place hands a view on, forward and backward.
        views = (lambda x: x.op in table.RESHAPES, lambda x: x.op not in table.PRODUCTS)
        self.before_view, self.after_view = before(graph, *views), after(graph, *views)
        self.awaiting = awaiting_shape(graph)
        self.feeding_products = read_only_by(
            graph, lambda node: node.op in table.PRODUCTS, lambda node: node.op in table.PASSES_ON
        )
        self.feeding_normalization = read_only_by(
            graph, lambda x: x.op in table.NORMALIZING, lambda x: x.op in table.BEFORE_NORMALIZING
        )
        self.feeding_images = before(
            graph,
            lambda x: x.op in table.ON_IMAGES,
            lambda x: x.op in DECOMPOSITIONS or table.is_pointwise(x.op, x.attrs),
        )
        self.feeding_layers = before(graph, lambda x: x.op not in table.FLATTENING, lambda _: False)
        kernels = (
            x.attrs["kernel"] for x in graph.nodes if x.op in ("Convolution", "Deconvolution")
        )
        self.has_other_ranks_convolved = any(len(integers(each)) != 2 for each in kernels)
        # ReLU and rounding commute. Rounding after it lets it run in place, which saves memory.
        users = user_counts(graph)
        relus = (node for node in graph.nodes if _is_relu(node) and not options.marks_layers)
        self.before_relu = {x for node in relus for x in node.inputs if users[x] == 1}


def attention_weights(graph: Graph) -> set[Node]:
    """Each softmax, and what masks, dropout and reshapes make of it."""
    return after(graph, lambda x: x.op in table.SOFTMAX, lambda x: x.op in table.AFTER_SOFTMAX)


def _attention_nodes(graph: Graph) -> set[Node]:
    """The products that take a softmax, that softmax, and the products whose results it is of."""
    weights = attention_weights(graph)
    products = {node for node in graph.nodes if node.op in table.PRODUCTS}
    second = {node for node in products if any(entry.node in weights for entry in node.inputs)}
    taken = weights & before(graph, second.__contains__, lambda x: x.op in table.AFTER_SOFTMAX)
    first = before(
        graph,
        lambda x: x in taken and x.op in table.SOFTMAX,
        lambda x: x.op in table.BEFORE_SOFTMAX,
    )
    return second | taken | (first & products)


def _is_relu(node: Node) -> bool:
    """In the scope of its input, and so in no other low dtype than that."""
    is_relu = node.op == "relu" or (node.op == "Activation" and node.attrs["act_type"] == "relu")
    return is_relu and node.attrs.get(SCOPE_ATTR) == node.inputs[0].node.attrs.get(SCOPE_ATTR)
