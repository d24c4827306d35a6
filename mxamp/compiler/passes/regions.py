"""The pass that makes one operator of each run of native operators; see csrc/operators/region.h.

MXNet then sees only a region's inputs and results. The memory of the values between them, and the
sums of their gradients, are mxamp's to plan.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count

from mxamp.compiler.options import Options
from mxamp.compiler.rules.batch_norm import zero_in_train_mode
from mxamp.graph.ir import Entry, Graph, Node, integers
from mxamp.graph.merging import Merged, Use, merged, uses_of_entries
from mxamp.graph.randomness import is_random
from mxamp.kernels.operators import NATIVE_PREFIX, attribute_text, is_operator

REGION = f"{NATIVE_PREFIX}region"
_VIEW = f"{NATIVE_PREFIX}reshape"
_REST, _SPLIT = -2, -4  # two of the codes in a Reshape's shape


def has_regions(options: Options) -> bool:
    return options.training and options.runs("regions") and not options.groups


def with_regions(graph: Graph, options: Options) -> Graph:
    """With this pass off, an operator still becomes a region to sum its bfloat16 gradients."""
    if not (options.training and options.shapes):
        return graph
    uses, joins = uses_of_entries(graph), has_regions(options)
    has_low = any("bfloat16" in x for node in graph.nodes for x in node.attrs.values())
    types = graph.infer_types() if has_low else {}
    low = {entry for entry, dtype in types.items() if dtype == "bfloat16"}
    shared = {entry.node for entry in low if len(uses[entry]) > 1}
    positions = {node: position for position, node in enumerate(graph.nodes)}
    runs = _runs(graph) if joins else ([node] for node in graph.nodes if _can_join(node))
    mode = [_mode()] if joins and options.train_mode is None else []
    regions = [
        _Region(members, positions, mode).merged(uses, low, options.parameters)
        for members in runs
        if sum(map(_can_join, members)) > 1 or not shared.isdisjoint(members)
    ]
    joined = merged(graph, regions)
    for region in regions:
        region.node.inputs += mode
    return Graph(joined.heads, joined.attrs)


def _mode() -> Entry:
    numbers = count()

    def apply(op: str, *inputs: Entry, **attrs: object) -> Entry:
        texts = {key: str(value) for key, value in attrs.items()}
        return Entry(Node(op, f"mxamp_mode{next(numbers)}", texts, list(inputs)))

    return zero_in_train_mode(apply)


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
    def __init__(
        self, members: Sequence[Node], positions: Mapping[Node, int], mode: Sequence[Entry]
    ) -> None:
        self._members = dict.fromkeys(members)
        reads = ((entry, (x, place)) for x in members for place, entry in enumerate(x.inputs))
        outer = {entry: use for entry, use in reads if entry.node not in self._members}
        # MXNet runs what a node depends on in the order of its inputs.
        self._operands = {x: outer[x] for x in sorted(outer, key=lambda x: positions[x.node])}
        self._made = [entry for node in members for entry in _outputs(node)]
        self._inputs, self._asks_mode = [*self._operands, *mode], bool(mode)
        self._numbers = dict(zip([*self._inputs, *self._made], count()))

    def merged(
        self,
        uses: Mapping[Entry, Sequence[Use]],
        low: Collection[Entry],
        parameters: Collection[str],
    ) -> Merged:
        *_, last = self._members
        node, users, results = Node(REGION, last.name, last.hidden_attrs), {}, list[Entry]()
        for entry in self._made:
            outside = [use for use in uses.get(entry, ()) if use[0] not in self._members]
            sharings = [[use] for use in outside] if entry in low else [outside]
            for sharing in filter(None, sharings):
                users.update(dict.fromkeys(sharing, Entry(node, len(results))))
                results.append(entry)
        node.attrs.update(self._attributes(results, parameters))
        return Merged(node, list(self._members), list(self._operands.values()), users)

    def _attributes(self, results: Sequence[Entry], parameters: Collection[str]) -> dict[str, str]:
        wanted = {
            entry
            for node in self._members
            for i, entry in enumerate(node.inputs)
            if node.attrs.get("needs_gradient", "")[i : i + 1] != "0"
        }
        written = [x.inputs[i] for x in self._members for i in integers(x.attrs.get("writes", ""))]
        variables = (entry for entry in self._operands if entry.node.is_variable)
        return {
            "members": "|".join(map(self._text_of, self._members)),
            "results": self._listed(results),
            "writes": self._listed(written),
            "batches": self._listed([x for x in variables if x.node.name not in parameters]),
            "needs_gradient": "".join(str(int(entry in wanted)) for entry in self._inputs),
            "asks_mode": attribute_text(self._asks_mode),
            "num_args": str(len(self._inputs)),
            "num_outputs": str(len(results)),
        }

    def _text_of(self, node: Node) -> str:
        own = {key: value for key, value in node.attrs.items() if not key.startswith("__")}
        attrs = {"op": node.op, **own}
        if (codes := _view_codes(node)) is not None:
            attrs = {"op": _VIEW, "shape": attribute_text(codes)}
        attrs.update({"in": self._listed(node.inputs), "out": self._listed(_outputs(node))})
        return ";".join(f"{key}={value}" for key, value in attrs.items())

    def _listed(self, entries: Sequence[Entry]) -> str:
        return attribute_text([self._numbers[entry] for entry in entries])


def _outputs(node: Node) -> list[Entry]:
    return [Entry(node, i) for i in range(int(node.attrs.get("num_outputs", 1)))]
