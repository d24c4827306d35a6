"""Stand-ins for what MXNet leaves undefined, or cannot run on a CPU, so that two runs can agree.

Inside a subgraph, each keeps the order in which the variables are first read, since that order
binds them to the inputs of the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from mxamp._mxnet import Symbol, mx
from mxamp.graph.control_flow import subgraph_bindings
from mxamp.graph.ir import Entry, Graph, Node, integers
from mxamp.graph.randomness import has_draws, is_random
from mxamp.graph.splicing import built, expanded
from mxamp.verify.padded_rnn import padded_rnn

_FLIPPED_AXES = {"_image_flip_top_bottom": "0", "_image_flip_left_right": "1"}


def repeatable(graph: Graph) -> Graph:
    """`graph` as the check runs it."""
    graph = with_steady_loops(graph)
    return _defined(graph) if any(map(_needs_stand_in, graph.all_nodes())) else graph


def draws_in_control_flow(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if any(map(has_draws, node.subgraphs))]


def with_steady_loops(graph: Graph) -> Graph:
    """A draw inside control flow cannot be cut out, so there it gives a sum of its parameters."""

    def steady(node: Node, is_inside: bool) -> Sequence[Entry] | None:
        node.subgraphs = [expanded(x, partial(steady, is_inside=True)) for x in node.subgraphs]
        if not (is_inside and is_random(node.op, node.attrs)):
            return None
        return built(node.name, partial(_steady_draw, node), [Entry(node), *node.inputs])

    if not draws_in_control_flow(graph):
        return graph
    return expanded(graph, partial(steady, is_inside=False))


def _steady_draw(node: Node, draw: Symbol, *parameters: Symbol) -> list[Symbol]:
    S, dtype = mx.sym, node.attrs.get("dtype", "None")
    result, more = S.cast(S.zeros_like(draw), "float32"), []
    terms = [] if node.op.endswith("_like") else [S.cast(x, "float32") for x in parameters]
    if node.op == "_sample_multinomial":
        more = [S.log(S.max(terms[0], axis=-1))]
        terms, dtype = [S.argmax(terms[0], axis=-1)], node.attrs.get("dtype", "int32")
    if node.op.startswith("_sample_"):  # the axes of `shape` follow those of the parameters
        for _ in integers(node.attrs.get("shape", "")):
            terms, more = ([S.expand_dims(x, -1) for x in each] for each in (terms, more))
    more = [S.broadcast_add(result, x) for x in more]
    for term in terms:
        result = S.broadcast_add(result, term)
    if dtype == "None":
        dtype = "int32" if node.op == "_random_randint" else "float32"
    return [S.cast(result if terms else result + 0.5, dtype), *more]


def _needs_stand_in(node: Node) -> bool:
    is_padded_rnn = node.op == "RNN" and node.is_set("use_sequence_length")
    return is_padded_rnn or node.op in ("_contrib_ROIAlign", "_while_loop", *_FLIPPED_AXES)


def _defined(graph: Graph, is_inside: bool = False) -> Graph:
    def expand(node: Node) -> Sequence[Entry] | None:
        if subgraph_bindings(node):
            node.subgraphs = [_defined(each, is_inside=True) for each in node.subgraphs]
        if node.op == "_contrib_ROIAlign":
            return _with_zeros_for_unused_regions(node)
        if node.op in _FLIPPED_AXES:  # these leave the middle of an odd side unwritten
            return [
                Entry(Node("reverse", node.name, {"axis": _FLIPPED_AXES[node.op]}, node.inputs))
            ]
        if node.op == "_while_loop":
            return _with_zeros_after_the_last_step(node)
        if _needs_stand_in(node) and not is_inside:
            return built(node.name, partial(padded_rnn, node), node.inputs)
        return None

    return expanded(graph, expand)


def _with_zeros_for_unused_regions(node: Node) -> list[Entry]:
    """For a region in picture -1, ROIAlign leaves its row unwritten and clears another value."""
    S, regions = mx.sym, node.inputs[1]

    def in_some_picture(rois: Symbol) -> list[Symbol]:
        pictures, boxes = S.slice_axis(rois, 1, 0, 1), S.slice_axis(rois, 1, 1, None)
        return [S.concat(S.relu(pictures), boxes, dim=1), S.reshape(pictures > -1, (0, 1, 1, 1))]

    node.inputs[1], is_used = built(node.name, in_some_picture, [regions])
    return [Entry(Node("broadcast_mul", f"{node.name}_used", {}, [Entry(node), is_used]))]


def _with_zeros_after_the_last_step(node: Node) -> list[Entry]:
    """A loop that ends early leaves its later rows unwritten. One more state counts the steps."""
    S, attrs, (condition, body) = mx.sym, node.attrs, node.subgraphs
    outputs = [Entry(node, number) for number in range(int(attrs["num_outputs"]))]
    counter = Entry(Node("null", f"{node.name}_steps"))
    counted = Entry(Node("_plus_scalar", f"{node.name}_count", {"scalar": "1"}, [counter]))
    node.subgraphs = [condition, Graph([*body.heads, counted], body.attrs)]
    places = {"func_input_locs": len(node.inputs), "func_var_locs": len(body.variables)}
    attrs.update({key: str([*integers(attrs[key]), place]) for key, place in places.items()})
    attrs.update({key: str(int(attrs[key]) + 1) for key in ("num_args", "num_outputs")})
    node.inputs += built(node.name, lambda: [S.zeros(1)], [])

    def cleared(steps: Symbol, *stacked: Symbol) -> list[Symbol]:
        has_run = S.broadcast_lesser(S.arange(int(attrs["max_iterations"])), steps)
        return [S.where(has_run, rows, S.zeros_like(rows)) for rows in stacked]

    count = int(attrs["num_out_data"])
    steps = Entry(node, len(outputs))
    return [
        *(built(node.name, cleared, [steps, *outputs[:count]]) if count else ()),
        *outputs[count:],
    ]
