"""The pass that makes one operator of each run of native operators; see csrc/operators/region.h.

MXNet then sees only a region's inputs and results. The memory of the values between them, and the
sums of their gradients, are mxamp's to plan.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from mxamp.graph.ir import Entry, Graph, Node, integers
from mxamp.graph.randomness import is_random
from mxamp.kernels.operators import NATIVE_PREFIX, attribute_text, is_operator

REGION = f"{NATIVE_PREFIX}region"
_VIEW = f"{NATIVE_PREFIX}reshape"
_REST, _SPLIT = -2, -4  # two of the codes in a Reshape's shape
_Use = tuple["Node | None", int]  # an input of a node, or with None a head of the graph


def with_regions(graph: Graph, joins: bool = True) -> Graph:
    """Unless it `joins` them, an operator becomes a region only to sum its bfloat16 gradients."""
    uses: dict[Entry, list[_Use]] = defaultdict(list)
    for node, entries in (*((node, node.inputs) for node in graph.nodes), (None, graph.heads)):
        for place, entry in enumerate(entries):
            uses[entry].append((node, place))
    has_low = any("bfloat16" in x for node in graph.nodes for x in node.attrs.values())
    low = (
        {x for x, dtype in graph.infer_types().items() if dtype == "bfloat16"} if has_low else {*()}
    )
    shared = {entry.node for entry in low if len(uses[entry]) > 1}
    runs = _runs(graph) if joins else ([node] for node in graph.nodes if _can_join(node))
    runs = (x for x in runs if sum(map(_can_join, x)) > 1 or not shared.isdisjoint(x))
    copies = {x: Node(x.op, x.name, {**x.attrs}, [], x.subgraphs) for x in graph.nodes}
    reads = {use: Entry(copies[x.node], x.output) for x, found in uses.items() for use in found}
    positions = {node: position for position, node in enumerate(graph.nodes)}
    operands: dict[Node, list[_Use]] = {}
    for members in runs:
        region = _Region(members, positions)
        results: list[Entry] = []
        for entry in region.made:
            outside = [use for use in uses.get(entry, ()) if use[0] not in region.members]
            for sharing in (
                ([use] for use in outside) if entry in low else [outside] * bool(outside)
            ):
                reads.update(dict.fromkeys(sharing, Entry(region.node, len(results))))
                results.append(entry)
        region.node.attrs.update(region.attributes(results))
        operands[region.node] = list(region.operands.values())
    for node, copy in copies.items():
        copy.inputs = [reads[node, place] for place in range(len(node.inputs))]
    for node, found in operands.items():
        node.inputs = [reads[use] for use in found]
    return Graph([reads[None, place] for place in range(len(graph.heads))], graph.attrs)


def _runs(graph: Graph) -> Iterator[list[Node]]:
    """A run ends where a native operator needs something of MXNet's that needs the run."""
    run: dict[Node, None] = {}
    waiting: set[Node] = set()
    for node in graph.nodes:
        sources = [entry.node for entry in node.inputs]
        is_view = _view_codes(node) is not None and sources[0] in run
        if _can_join(node) or is_view:
            if not waiting.isdisjoint(sources):
                yield list(run)
                run, waiting = {}, set()
            run[node] = None
        elif _may_draw(node):  # a seeded run must draw its numbers in the same order
            yield list(run)
            run, waiting = {}, set()
        elif any(source in run or source in waiting for source in sources):
            waiting.add(node)
    yield list(run)


def _can_join(node: Node) -> bool:
    return is_operator(node.op) and not node.is_set("rounds")


def _may_draw(node: Node) -> bool:
    return is_random(node.op, node.attrs, training=True) or bool(node.subgraphs)


def _view_codes(node: Node) -> list[int] | None:
    """For an operator that csrc/operators/reshape.h can stand in for."""
    if node.op == "Flatten":
        return [0, -1]
    codes = integers(node.attrs.get("shape", ""))
    if node.op != "Reshape" or not codes or node.is_set("reverse") or "target_shape" in node.attrs:
        return None
    # After either of these codes, MXNet puts an inferred extent in the wrong place.
    first = next((i for i, code in enumerate(codes) if code in (_REST, _SPLIT)), len(codes))
    later = (i for i in range(first, len(codes)) if _SPLIT not in codes[max(i - 2, 0) : i])
    return None if any(codes[i] == -1 for i in later) else codes


class _Region:
    def __init__(self, members: Sequence[Node], positions: Mapping[Node, int]) -> None:
        self.members = dict.fromkeys(members)
        self.node = Node(REGION, members[-1].name, members[-1].hidden_attrs)
        reads = ((entry, (x, place)) for x in members for place, entry in enumerate(x.inputs))
        outer = {entry: use for entry, use in reads if entry.node not in self.members}
        # MXNet runs what it depends on in this order.
        self.operands: dict[Entry, _Use] = dict(
            sorted(outer.items(), key=lambda x: positions[x[0].node])
        )
        self.made = [
            Entry(x, i) for x in members for i in range(int(x.attrs.get("num_outputs", 1)))
        ]
        self._numbers = dict(zip([*self.operands, *self.made], count()))

    def attributes(self, results: Sequence[Entry]) -> dict[str, str]:
        flags = (
            zip(x.inputs, x.attrs.get("needs_gradient", "").ljust(len(x.inputs), "1"))
            for x in self.members
        )
        wanted = {entry for pairs in flags for entry, flag in pairs if flag == "1"}
        written = (x.inputs[i] for x in self.members for i in integers(x.attrs.get("writes", "")))
        return {
            "members": "|".join(map(self._text_of, self.members)),
            "results": self._listed(results),
            "writes": self._listed(list(written)),
            "needs_gradient": "".join(str(int(entry in wanted)) for entry in self.operands),
            "num_args": str(len(self.operands)),
            "num_outputs": str(len(results)),
        }

    def _text_of(self, node: Node) -> str:
        attrs = {key: value for key, value in node.attrs.items() if not key.startswith("__")}
        attrs = {"op": node.op, **attrs}
        if (codes := _view_codes(node)) is not None:
            attrs = {"op": _VIEW, "shape": attribute_text(codes)}
        outputs = [Entry(node, i) for i in range(int(attrs.get("num_outputs", 1)))]
        attrs.update({"in": self._listed(node.inputs), "out": self._listed(outputs)})
        return ";".join(f"{key}={value}" for key, value in attrs.items())

    def _listed(self, entries: Sequence[Entry]) -> str:
        return attribute_text([self._numbers[entry] for entry in entries])
