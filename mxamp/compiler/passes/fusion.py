"""The pass that makes one operator of each connected group of decomposed nodes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler.programs.fragments import Fragment
from mxamp.compiler.programs.gradients import differentiated
from mxamp.compiler.programs.joining import CannotJoin, Member, Source, joined
from mxamp.compiler.programs.schedule import program_text
from mxamp.graph.ir import GROUP_ATTR, Entry, Graph, Node
from mxamp.graph.merging import Merged, Use, merged, uses_of_entries
from mxamp.kernels.operators import NATIVE_PREFIX, is_operator

FUSED = f"{NATIVE_PREFIX}fused"
# A group replaces MXNet's operators if the gains of its members add up to this.
WORTHWHILE = 2
# Each reduction makes a stage, which computes all before it again. So chains are cut at this cost.
_MAX_COST, _COST_OF_REDUCTION = 64, 12


class Part(NamedTuple):
    """A node, as a member of a group."""

    fragment: Fragment
    dtype: str  # of its results
    needs_gradient: tuple[bool, ...]  # for each operand
    gain: float  # over MXNet's operator


class Fusion(NamedTuple):
    graph: Graph
    replaced: set[Node]  # of the given graph


def fused(
    graph: Graph, parts: Mapping[Node, Part], joins: bool = True, fills_regions: bool = False
) -> Fusion:
    """Unless it `joins` them, each part is a group by itself.

    If it `fills_regions`, a group after a native operator is taken even if it is no faster.
    """
    users = uses_of_entries(graph)
    operators: list[Merged] = []
    for group in _groups(graph, parts) if joins else ([x] for x in graph.nodes if x in parts):
        follows_native = any(is_operator(x.node.op) for node in group for x in node.inputs)
        if sum(parts[x].gain for x in group) >= WORTHWHILE or (fills_regions and follows_native):
            operators += _operators(group, parts, users)
    return Fusion(merged(graph, operators), {x for each in operators for x in each.members})


def attributes_alone(part: Part) -> Mapping[str, str]:
    """Those of an operator that does this part and no other."""
    sources = tuple(Source(None, number) for number in range(len(part.fragment.operands)))
    results = tuple((Source(0, number), part.dtype) for number in range(len(part.fragment.results)))
    return _compiled((Member(part.fragment, sources),), results, part.needs_gradient)[0]


@lru_cache(maxsize=1024)
def _compiled(
    members: tuple[Member, ...],
    results: tuple[tuple[Source, str], ...],
    needs_gradient: tuple[bool, ...],
) -> tuple[Mapping[str, str], list[bool]]:
    """The operator's attributes, and for each result whether it is cut off from the gradients."""
    sources, dtypes = zip(*results)
    fragment = joined(members, sources)
    attrs = {
        "program": program_text(fragment, dtypes, needs_gradient),
        "needs_gradient": "".join(str(int(flag)) for flag in needs_gradient),
        "num_args": str(len(needs_gradient)),
        "num_outputs": str(len(results)),
    }
    outputs = [each.value for each in fragment.results]
    live = differentiated(outputs, needs_gradient)
    return attrs, [any(needs_gradient) and output not in live for output in outputs]


def _groups(graph: Graph, parts: Mapping[Node, Part]) -> list[list[Node]]:
    """Any edge that cannot be fused leads to a higher level, so no group can depend on itself."""
    levels: dict[Node, int] = {}
    costs: Counter[Node] = Counter()  # of the longest chain on its level that ends in a node
    leaders: dict[Node, Node] = {}

    def leader_of(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in graph.nodes:
        joinable = _joinable_sources(node, parts)
        levels[node] = max(
            (levels[x.node] + (x.node not in joinable) for x in node.inputs), default=0
        )
        if node not in parts:
            continue
        joined_to = [source for source in joinable if levels[source] == levels[node]]
        cost = 1 + _COST_OF_REDUCTION * parts[node].fragment.reductions
        costs[node] = cost + max((costs[source] for source in joined_to), default=0)
        if costs[node] > _MAX_COST:
            levels[node], costs[node], joined_to = levels[node] + 1, cost, []
        leaders[node] = node
        for source in joined_to:
            leaders[leader_of(source)] = node
    groups: dict[Node, list[Node]] = defaultdict(list)
    for node in leaders:
        groups[leader_of(node)].append(node)
    return list(groups.values())


def _joinable_sources(node: Node, parts: Mapping[Node, Part]) -> list[Node]:
    """What is read in parts must lie in memory, and so must what comes from another device."""
    if node not in parts or any(axis is not None for axis in parts[node].fragment.part_axes):
        return []
    device = node.attrs.get(GROUP_ATTR)
    return [x for x, _ in node.inputs if x in parts and x.attrs.get(GROUP_ATTR) == device]


def _operators(
    group: Sequence[Node], parts: Mapping[Node, Part], users: Mapping[Entry, Sequence[Use]]
) -> list[Merged]:
    with suppress(CannotJoin):
        return [_operator(group, parts, users, shares_operands=True)]
    return [_operator([node], parts, users, shares_operands=False) for node in group]


def _operator(
    group: Sequence[Node],
    parts: Mapping[Node, Part],
    users: Mapping[Entry, Sequence[Use]],
    shares_operands: bool,
) -> Merged:
    places = {node: place for place, node in enumerate(group)}
    operands: dict[object, tuple[Source, tuple[Node, int]]] = {}

    def source_of(node: Node, place: int) -> Source:
        entry = node.inputs[place]
        if entry.node in places:
            return Source(places[entry.node], entry.output)
        is_shared = shares_operands and parts[node].fragment.part_axes[place] is None
        new = Source(None, len(operands)), (node, place)
        return operands.setdefault(entry if is_shared else (node, place), new)[0]

    members = tuple(
        Member(parts[x].fragment, tuple(source_of(x, place) for place in range(len(x.inputs))))
        for x in group
    )
    results: list[tuple[Source, str]] = []
    outputs: dict[Use, int] = {}
    for node in group:
        for number in range(len(parts[node].fragment.results)):
            uses = [use for use in users.get(Entry(node, number), ()) if use[0] not in places]
            dtype = "bfloat16" if all(map(_rounds_anyway, uses)) else parts[node].dtype
            # MXNet is slow to sum bfloat16 gradients, and rounds towards zero.
            has_one_each = dtype != FLOAT32 and any(parts[node].needs_gradient)
            for sharing in ([use] for use in uses) if has_one_each else [uses] * bool(uses):
                outputs.update(dict.fromkeys(sharing, len(results)))
                results.append((Source(places[node], number), dtype))
    reads = [use for _, use in operands.values()]
    needs_gradient = tuple(parts[node].needs_gradient[place] for node, place in reads)
    attrs, are_cut_off = _compiled(members, tuple(results), needs_gradient)
    hidden, name = group[-1].hidden_attrs, group[-1].name
    operator = Node(FUSED, name, {**hidden, **attrs})
    # A Module asks the script for the gradient of any output that a backward operator would read.
    entries = [
        Entry(Node("BlockGrad", f"{name}_constant{i}", {**hidden}, [Entry(operator, i)]))
        if is_cut_off
        else Entry(operator, i)
        for i, is_cut_off in enumerate(are_cut_off)
    ]
    return Merged(operator, group, reads, {use: entries[i] for use, i in outputs.items()})


def _rounds_anyway(use: Use) -> bool:
    node, place = use
    if node is None or node.attrs.get("product_type") != "bfloat16":
        return False
    return place == 0 or node.op == f"{NATIVE_PREFIX}matmul"
