"""Operators that sort, pick or threshold, after which an L2 distance means little.

Two boxes whose scores differ in the fourth digit change places, and the distance is large though
nothing is wrong. So the graph is cut at each such operator: what goes into it is compared, and
what comes after it is run on the original model's choice, and compared too. A random
operator is cut out in the same way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mxamp.checkpoint.upgrade import current_version
from mxamp.convert.selecting import DETECTORS, PROPOSERS, selecting_nodes
from mxamp.graph.ir import Entry, Graph, Node, typed_variable
from mxamp.graph.randomness import is_random
from mxamp.graph.rewrite import rewritten
from mxamp.graph.running import Program, from_numpy, to_numpy
from mxamp.verify.distances import worst_sample_error

import numpy

_MIN_OVERLAP = 0.9  # intersection over union at which two boxes are the same detection
# MXNet sorts these with std::sort, which leaves the order of equal scores open.
_UNSTABLE = ("topk", "argsort", *PROPOSERS)
_SAME_DETECTIONS = 0.99  # the rest may be overlaps within a rounding error of the threshold
_MAX_BOXES = 1000  # of the original's, best first, that are looked for in each picture


class Cut(NamedTuple):
    node: Node
    inputs: list[int]  # positions among the heads of the cut graph
    outputs: dict[str, int]  # the variable that stands in for an output, and that output's position
    entries: dict[str, Entry]  # the same variables, and the outputs that they stand for

    @property
    def is_draw(self) -> bool:
        return is_random(self.node.op, self.node.attrs)

    @property
    def picks(self) -> int | None:
        """The position of the output that says what was chosen, if the graph uses it."""
        wanted = int(self.node.attrs.get("ret_typ") == "both")  # values, then indices
        return next((self.outputs[k] for k, e in self.entries.items() if e.output == wanted), None)


def cut(graph: Graph, detach: bool) -> tuple[Graph, list[Cut]]:
    """`graph` with each selection's inputs and outputs as further heads.

    With `detach`, the users of a selection read a variable in its place.
    """
    nodes = {*selecting_nodes(graph), *(x for x in graph.nodes if is_random(x.op, x.attrs))}
    if not nodes:
        return graph, []
    types = graph.infer_types()
    cuts: dict[Node, Cut] = {}
    extra: list[Entry] = []

    def expose(entry: Entry) -> int:
        extra.append(entry)
        return len(graph.heads) + len(extra) - 1

    def replace(old: Entry, node: Node) -> Entry | None:
        if old.node not in nodes:
            return None
        if old.node not in cuts:
            cuts[old.node] = Cut(old.node, [expose(entry) for entry in node.inputs], {}, {})
        name = f"__mxamp_choice_{len(cuts)}_{old.output}"
        cuts[old.node].outputs[name] = expose(Entry(node, old.output))
        cuts[old.node].entries[name] = old
        return Entry(typed_variable(Node("null", name), types[old])) if detach else None

    heads = rewritten(graph, replace).heads
    return Graph([*heads, *extra], graph.attrs), list(cuts.values())


def fault(cut: Cut, runs: Sequence[Sequence[numpy.ndarray]], tolerance: float) -> float:
    """How far another runtime's selection is from the one that MXNet makes of the same input."""
    names = [f"input{i}" for i in range(len(cut.inputs))]
    variables = [Entry(Node("null", name)) for name in names]
    node = Node(cut.node.op, cut.node.name, cut.node.attrs, variables)
    heads = [Entry(node, entry.output) for entry in cut.entries.values()]
    program = Program(Graph(heads, {"mxnet_version": ["int", current_version()]}))
    worst = 0.0
    for run in runs:
        scores = run[cut.inputs[0]]
        if node.op in _UNSTABLE and numpy.unique(scores).size < scores.size:
            continue
        outputs = program({name: from_numpy(run[i]) for name, i in zip(names, cut.inputs)})
        pairs = [(to_numpy(a), run[i]) for a, i in zip(outputs, cut.outputs.values())]
        error = max(worst_sample_error([pair]) for pair in pairs)
        if error > tolerance and node.op in DETECTORS + PROPOSERS:
            counts = (agreement(node, *pair) for pair in (pairs[0], pairs[0][::-1]))
            if all(found >= _SAME_DETECTIONS * total > 0 for found, total in counts):
                continue
        worst = max(worst, error)
    return worst


def agreement(node: Node, original: numpy.ndarray, converted: numpy.ndarray) -> tuple[int, int]:
    """How many of the original's choices the converted model makes too, and out of how many."""
    if node.op not in DETECTORS + PROPOSERS:
        return int(numpy.count_nonzero(original == converted)), original.size
    defaults = (1, -1, 2) if node.op == "_contrib_box_nms" else (1, 0, 2)
    if node.op in PROPOSERS:
        defaults = (0, 0, 1)  # rows of the picture's number and a box
    keys = ("score_index", "id_index", "coord_start")
    score, kind, start = (int(node.attrs.get(key, value)) for key, value in zip(keys, defaults))
    if original.ndim < 2 or original.shape[-1] < start + 4:
        return 0, 0
    found = total = 0
    pictures = (each.reshape(-1, *original.shape[-2:]) for each in (original, converted))
    for wanted, rows in zip(*pictures):
        wanted, rows = (each[each[:, score] >= 0] for each in (wanted, rows))
        if node.op == "_contrib_MultiBoxDetection":
            wanted, rows = (each[each[:, kind] >= 0] for each in (wanted, rows))
        is_centred = node.attrs.get("out_format") == "center"
        wanted = wanted[:_MAX_BOXES]
        boxes = _corners(rows[:, start : start + 4], is_centred)
        for row, box in zip(wanted, _corners(wanted[:, start : start + 4], is_centred)):
            same_kind = rows[:, kind] == row[kind] if kind >= 0 else True
            found += bool((same_kind & _is_same_box(box, boxes)).any())
        total += len(wanted)
    return found, total


def _corners(boxes: numpy.ndarray, is_centred: bool) -> numpy.ndarray:
    centre, half = boxes[:, :2], boxes[:, 2:] / 2
    return (numpy.hstack([centre - half, centre + half]) if is_centred else boxes).astype(float)


def _is_same_box(box: numpy.ndarray, boxes: numpy.ndarray) -> numpy.ndarray:
    with numpy.errstate(invalid="ignore"):
        sides = numpy.minimum(box[2:], boxes[:, 2:]) - numpy.maximum(box[:2], boxes[:, :2])
        shared = sides.clip(0).prod(axis=1)
        union = (box[2:] - box[:2]).prod() + (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) - shared
        is_close = numpy.isclose(boxes, box, rtol=0.01).all(axis=1)  # for a box without area
        return numpy.where(shared > 0, shared >= _MIN_OVERLAP * union, is_close)
