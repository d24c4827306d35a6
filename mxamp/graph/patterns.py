"""Patterns are small trees of data, which compose. One matcher finds them all in a graph.

    product = op("FullyConnected", "x", "weight", ..., name="layer")
    either(op("relu", product), product)

A string stands for any value, and gives it a name. A name that occurs twice is one value.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple, Optional, Union

from mxamp._util.ordering import depth_first
from mxamp.graph.analyses import Predicate, user_counts
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten


class Pattern(NamedTuple):
    """With neither `ops` nor `alternatives`, it matches any value."""

    name: str = ""
    ops: frozenset[str] = frozenset()
    inputs: Sequence[Any] = ()
    rest: Any = None  # the pattern of each further input; None if there must be none
    having: Predicate = lambda _: True
    output: int = 0
    commutes: bool = False
    alternatives: Sequence[Any] = ()  # the preferred one first

    @property
    def last_ops(self) -> frozenset[str]:
        return self.ops.union(*(each.last_ops for each in self.alternatives))


Part = Union[Pattern, str]
ANY = Pattern()


def op(ops: str | Iterable[str], *inputs: Any, **fields: Any) -> Pattern:
    """A last input of `...` allows any further ones."""
    if inputs and inputs[-1] is ...:
        inputs, fields["rest"] = inputs[:-1], ANY
    names = frozenset([ops] if isinstance(ops, str) else ops)
    return Pattern(ops=names, inputs=tuple(map(_as_pattern, inputs)), **fields)


def either(*alternatives: Part, name: str = "") -> Pattern:
    return Pattern(name, alternatives=tuple(map(_as_pattern, alternatives)))


def _as_pattern(part: Part) -> Pattern:
    return Pattern(part) if isinstance(part, str) else part


class Found(NamedTuple):
    last: Node
    values: Mapping[str, Entry]
    # The inputs, as a node and a place, by which the pattern has reached its other nodes.
    edges: frozenset[tuple[Node, int]]

    def node(self, name: str) -> Node:
        return self.values[name].node

    @property
    def inner(self) -> set[Node]:
        """Its nodes, but for the last."""
        return {node.inputs[place].node for node, place in self.edges}

    def read_elsewhere(self, uses: Mapping[Node, int]) -> set[Node]:
        inside = Counter(node.inputs[place].node for node, place in self.edges)
        return {node for node, count in inside.items() if uses[node] > count}


def uses_of_nodes(graph: Graph) -> Counter[Node]:
    return Counter(entry.node for entry in user_counts(graph).elements())


def matches(pattern: Pattern, entry: Entry) -> Iterator[Found]:
    """Every way in which `pattern` ends in `entry`, the preferred one first."""
    return _matches(pattern, entry, None, Found(entry.node, {}, frozenset()))


def _matches(
    pattern: Pattern, entry: Entry, edge: tuple[Node, int] | None, found: Found
) -> Iterator[Found]:
    node = entry.node
    if pattern.ops and not (node.op in pattern.ops and entry.output == pattern.output):
        return
    if pattern.name:
        if found.values.get(pattern.name, entry) != entry:
            return
        found = found._replace(values={**found.values, pattern.name: entry})
    for each in pattern.alternatives:
        yield from _matches(each, entry, edge, found)
    if not (pattern.ops or pattern.alternatives):
        yield found
    spare = len(node.inputs) - len(pattern.inputs)
    if not pattern.ops or spare < 0 or (spare and not pattern.rest) or not pattern.having(node):
        return
    found = found._replace(edges=found.edges | {edge}) if edge else found
    parts = [*pattern.inputs, *[pattern.rest] * spare]
    for order in (parts, parts[::-1])[: 1 + pattern.commutes]:
        ways = [found]
        for place, (part, source) in enumerate(zip(order, node.inputs)):
            ways = [x for way in ways for x in _matches(part, source, (node, place), way)]
        yield from ways


def replaced(graph: Graph, pattern: Pattern, by: Callable[[Found], Optional[Entry]]) -> Graph:  # noqa: UP045
    """`by` builds on the old graph's values, or turns a match down with None.

    It is given only matches whose inner nodes nothing else reads.
    """
    uses, new = uses_of_nodes(graph), dict[Entry, Entry]()

    def replace(old: Entry, copy: Node) -> Entry:
        private = (x for x in matches(pattern, old) if not x.read_elsewhere(uses))
        new[old] = next(filter(None, map(by, private)), None) or Entry(copy, old.output)
        if new[old].node is not copy:
            for node in depth_first([new[old].node], unknown_sources):
                node.inputs = [new.get(entry, entry) for entry in node.inputs]
        return new[old]

    def unknown_sources(node: Node) -> list[Node]:
        return [entry.node for entry in node.inputs if entry not in new]

    return rewritten(graph, replace) if pattern.last_ops & {x.op for x in graph.nodes} else graph
