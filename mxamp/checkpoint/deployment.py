"""From a graph as training left it to the one that is deployed. Each pass returns a new graph."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Sequence

from mxamp._util.messages import some, suggestion
from mxamp.checkpoint.labels import is_label, uncast, without_loss_layers
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten

_MAKE_LOSS = ("MakeLoss", "make_loss")
_WRAPPERS = (*_MAKE_LOSS, "BlockGrad")
_TAKE_SCORES = ("CTCLoss", "softmax_cross_entropy")  # they apply a softmax themselves
# What a hand-made loss does to a prediction before it meets the label, as in -log(1 - p + eps).
_LOSS_ARITHMETIC = ("log", "negative", "_rminus_scalar", "_plus_scalar", "clip", "_maximum_scalar")
_WEIGHTED = ("Convolution", "Deconvolution", "FullyConnected", "RNN")
_MAX_CUTS = 8
_STOP_ATTR = "__mxamp_stops_gradient__"
_TARGET, _DETECTION = "_contrib_MultiBoxTarget", "_contrib_MultiBoxDetection"


def cut_at(graph: Graph, layers: Sequence[str]) -> Graph:
    """These layers are the outputs. `NAME_output` and `NAME_output1` are understood too.

    A block that is called several times repeats its names. Such a name stands for all of its
    uses, and `NAME@2` for the second.
    """
    if not layers:
        return graph
    by_name = _uses(graph)
    by_name.update({label: [node] for node, label in _labels_for_cuts(graph).items()})
    heads: list[Entry] = []
    for layer in dict.fromkeys(layers):
        name, output = layer, ""
        if layer not in by_name:
            name, _, output = layer.rpartition("_output")
        if name not in by_name or not (output == "" or output.isdecimal()):
            hint = suggestion(layer, by_name)
            raise ValueError(f"cannot cut at {layer!r}: the model has no such layer{hint}")
        heads += [Entry(node, int(output or 0)) for node in by_name[name]]
    return Graph(heads, graph.attrs)


def _uses(graph: Graph) -> dict[str, list[Node]]:
    by_name: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if not node.is_variable:
            by_name.setdefault(node.name, []).append(node)
    return by_name


def _labels_for_cuts(graph: Graph) -> dict[Node, str]:
    return {
        node: name if len(nodes) == 1 else f"{name}@{number}"
        for name, nodes in _uses(graph).items()
        for number, node in enumerate(nodes, 1)
    }


def last_layers_before(graph: Graph, obstacles: Collection[Node]) -> list[str]:
    """Where to cut so that none of `obstacles` is left."""
    blocked, labels = downstream(graph, obstacles), _labels_for_cuts(graph)
    fed = (e for node in graph.nodes if node in blocked for e in node.inputs)
    ends = dict.fromkeys(uncast(e) for e in (*fed, *graph.heads) if e.node not in blocked)
    # A value that no input decides is of no use as an output, and a model of only those has none.
    inputs = [x for x in graph.variables if not {"__shape__", "__init__"} & set(x.attrs)]
    varying = downstream(graph, inputs or graph.variables)
    cuts = [entry for entry in ends if entry.node.inputs and entry.node in varying]
    if len(cuts) <= _MAX_CUTS:  # with all of them, the rest can be computed elsewhere
        return [labels[e.node] + f"_output{e.output}" * (e.output > 0) for e in cuts]
    last = _outermost(list(dict.fromkeys(entry.node for entry in cuts)))
    if len(last) > _MAX_CUTS:  # as amid a detector's decoding; its last weights are fewer
        before = Graph([Entry(node) for node in last]).nodes
        last = _outermost([node for node in before if node.op in _WEIGHTED]) or last
    return [labels[node] for node in last]


def _outermost(nodes: list[Node]) -> list[Node]:
    inner = set(Graph([entry for node in nodes for entry in node.inputs]).nodes)
    return [node for node in nodes if node not in inner]


def cut_advice(graph: Graph, obstacles: Collection[Node]) -> str:
    layers = last_layers_before(graph, obstacles)
    options = " ".join(f"--until {shlex.quote(name)}" for name in layers)
    return f"; to keep the layers before, give {options}" if layers else ""


def downstream(graph: Graph, sources: Collection[Node]) -> set[Node]:
    """`sources` and all that depends on them."""
    found = set(sources)
    for node in graph.nodes:
        if any(entry.node in found for entry in node.inputs):
            found.add(node)
    return found


def for_inference(graph: Graph, params: Collection[str]) -> tuple[Graph, list[str]]:
    """The graph without its losses, and a note if that changed its outputs."""
    before = [head.node.name for head in graph.heads]
    graph = without_loss_layers(_with_detection(graph))
    labelled = downstream(graph, _labels(graph, params))
    kept = [head for head in graph.heads if head.node not in labelled]
    heads = dict.fromkeys([*kept, *_predictions(graph, labelled, kept, params)])
    if not heads:
        raise ValueError("every output is a loss with no prediction before it; give --until LAYER")

    def unwrap(old: Entry, node: Node) -> None:
        if node.op in _WRAPPERS:
            # On an output, BlockGrad only says that it is no loss.
            is_inner = node.op == "BlockGrad" and old not in heads
            node.op, node.attrs = (
                "_copy",
                {**node.hidden_attrs, _STOP_ATTR: "1"} if is_inner else {},
            )

    graph = rewritten(Graph(list(heads) if labelled else kept, graph.attrs), unwrap)
    after = [head.node.name for head in graph.heads]
    note = f"For inference, the outputs {some(before, 8)} became {some(after, 8)}."
    return graph, [note] * (before != after)


def stops_gradient(node: Node) -> bool:
    """Also after `for_inference`, for an export that is trained further."""
    return node.op == "BlockGrad" or _STOP_ATTR in node.attrs


def unresolved_labels(graph: Graph, params: Collection[str]) -> list[str]:
    """The labels that an output still reads when the loss layers only compute their prediction."""
    return [node.name for node in _labels(without_loss_layers(graph), params)]


def _labels(graph: Graph, params: Collection[str]) -> list[Node]:
    """The inputs that are named as labels, or that serve nothing but a loss."""
    free = [node for node in graph.variables if node.name not in params]
    layers = (n for n in graph.nodes if any(_is_weight(e.node, params) for e in n.inputs))
    feed_weights = set(Graph([Entry(node) for node in layers]).nodes)
    losses = downstream(graph, [n for n in graph.nodes if n.op in _MAKE_LOSS + _TAKE_SCORES])
    predicting = [h for h in graph.heads if h.node not in losses and h.node.op != "BlockGrad"]
    feed_predictions = set(Graph(predicting).nodes)
    feed_losses = set(Graph([head for head in graph.heads if head.node in losses]).nodes)

    def is_one(node: Node) -> bool:
        if is_label(node.name):
            return node not in feed_weights or node not in feed_predictions
        return node in feed_losses and node not in feed_weights and node not in feed_predictions

    labels = list(filter(is_one, free))
    return labels if len(labels) < len(free) else labels[1:]  # one input is the data


def _is_weight(node: Node, params: Collection[str]) -> bool:
    return node.is_variable and node.name in params


def _predictions(
    graph: Graph, labelled: Collection[Node], kept: Sequence[Entry], params: Collection[str]
) -> list[Entry]:
    """What the losses compare with their labels, unless an output shows that already."""
    found: dict[Entry, Entry] = {}  # each prediction, and the output that it becomes
    for user in graph.nodes:
        for entry in user.inputs if user in labelled else ():
            if entry.node in labelled:
                continue
            while entry.node.op in _LOSS_ARITHMETIC:
                entry = entry.node.inputs[0]
            node = entry.node
            if node.op == "log_softmax":
                found[entry] = Entry(Node("softmax", node.name, dict(node.attrs), node.inputs))
            elif user.op in _TAKE_SCORES and entry == user.inputs[0]:
                found[entry] = Entry(Node("softmax", user.name, {"axis": "-1"}, [entry]))
            else:
                found[entry] = entry
    shown = [_unwrapped(head) for head in kept]
    before = {entry: set(Graph([entry]).nodes) for entry in (*found, *shown)}
    reads = {entry: {n.name for n in nodes if n.is_variable} for entry, nodes in before.items()}

    def is_new(entry: Entry) -> bool:
        weights = {name for name in reads[entry] if name in params}
        if not weights or weights == reads[entry]:
            return False
        if any(reads[entry] <= reads[head] for head in shown):
            return False
        earlier = (e for e in found if e.node is not entry.node and e.node in before[entry])
        return all(reads[other] != reads[entry] for other in earlier)

    return [head for entry, head in found.items() if is_new(entry)]


def _unwrapped(entry: Entry) -> Entry:
    while entry.node.op in _WRAPPERS:
        entry = entry.node.inputs[0]
    return entry


def _with_detection(graph: Graph) -> Graph:
    """SSD's outputs for training give way to the detections, which the graph may have already."""
    targets = [node for node in graph.nodes if node.op == _TARGET]
    if not targets:
        return graph
    training = downstream(graph, targets)
    detecting = downstream(graph, [node for node in graph.nodes if node.op == _DETECTION])
    heads = [h for h in graph.heads if h.node not in training or h.node in detecting]
    if not detecting:
        names = ["detection", *(f"detection{i}" for i in range(1, len(targets)))]
        heads += [_detection(graph, target, name) for target, name in zip(targets, names)]
    return Graph(heads, graph.attrs)


def _detection(graph: Graph, target: Node, name: str) -> Entry:
    anchors, _, scores = target.inputs
    compared = (n.inputs for n in graph.nodes if n.op in ("elemwise_sub", "broadcast_sub"))
    pair = next((p for p in compared if Entry(target, 0) in map(_unwrapped, p)), None)
    if pair is None:
        raise ValueError(
            f"found no box offsets that are compared with those of {target.name!r}; "
            "name the predictions with --until LAYER"
        )
    offsets = next(entry for entry in pair if _unwrapped(entry).node is not target)
    probabilities = Entry(Node("softmax", f"{name}_prob", {"axis": "1"}, [scores]))
    attrs = {key: value for key, value in target.attrs.items() if key == "variances"}
    return Entry(Node(_DETECTION, name, attrs, [probabilities, offsets, anchors]))
