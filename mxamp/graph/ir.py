"""A symbol's graph as plain Python objects. Nothing here recurses over its depth."""

from __future__ import annotations

import json
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from mxamp._mxnet import Symbol, mx
from mxamp._mxnet.dtypes import CODE_OF_NAME, FLOAT32, NAME_OF_CODE, name_of
from mxamp._util.ordering import depth_first

GROUP_ATTR = "__ctx_group__"  # names the device group of a node


@dataclass(eq=False, repr=False)
class Node:
    op: str  # "null" for a variable
    name: str
    attrs: dict[str, str] = field(default_factory=dict)
    inputs: list[Entry] = field(default_factory=list)
    subgraphs: list[Graph] = field(default_factory=list)

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    @property
    def declared_dtype(self) -> str | None:
        return NAME_OF_CODE.get(int(self.attrs.get("__dtype__", -1)))

    @property
    def hidden_attrs(self) -> dict[str, str]:
        """Those that its operator does not read, such as its device group."""
        return {key: value for key, value in self.attrs.items() if key.startswith("__")}

    def is_set(self, flag: str) -> bool:
        return is_set(self.attrs, flag)


class Entry(NamedTuple):
    """One output of a node."""

    node: Node
    output: int = 0


def is_set(attrs: Mapping[str, Any], flag: str) -> bool:
    return str(attrs.get(flag)).lower() in ("true", "1")


def integers(attribute: str) -> list[int]:
    """The numbers in an attribute such as "(3, -1)", "[3L, 3L]" or "64"."""
    return [int(number) for number in re.findall(r"-?\d+", attribute)]


def typed_variable(node: Node, dtype: str) -> Node:
    return Node("null", node.name, {**node.attrs, "__dtype__": str(CODE_OF_NAME[dtype])})


class Graph:
    """The nodes that `heads` depend on, in MXNet's order: depth first, inputs before users."""

    def __init__(self, heads: Sequence[Entry], attrs: Mapping[str, Any] | None = None) -> None:
        self.heads = list(heads)
        self.attrs = dict(attrs or {})
        self.nodes = depth_first((head.node for head in self.heads), _sources)

    @classmethod
    def from_symbol(cls, symbol: Symbol) -> Graph:
        return cls.from_json(json.loads(symbol.tojson(remove_amp_cast=False)))

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Graph:
        nodes: list[Node] = []
        for item in document["nodes"]:
            inputs = [Entry(nodes[source[0]], source[1]) for source in item["inputs"]]
            # Without the version among its attrs, MXNet would take a subgraph for one of 0.8.
            inner = ({**x, "attrs": document.get("attrs")} for x in item.get("subgraphs", ()))
            subgraphs = list(map(cls.from_json, inner))
            nodes.append(Node(item["op"], item["name"], item.get("attrs", {}), inputs, subgraphs))
        heads = [Entry(nodes[head[0]], head[1]) for head in document["heads"]]
        return cls(heads, document.get("attrs"))

    def to_json(self) -> dict[str, Any]:
        number = {node: i for i, node in enumerate(self.nodes)}

        def references(entries: Sequence[Entry]) -> list[list[int]]:
            return [[number[node], output, 0] for node, output in entries]

        items = []
        for node in self.nodes:
            item: dict[str, Any] = {"op": node.op, "name": node.name, "attrs": node.attrs}
            item["inputs"] = references(node.inputs)
            if node.subgraphs:
                item["subgraphs"] = [{**each.to_json(), "attrs": {}} for each in node.subgraphs]
            items.append(item)
        return {
            "nodes": items,
            "arg_nodes": [number[node] for node in self.variables],
            "heads": references(self.heads),
            "attrs": self.attrs,
        }

    def to_symbol(self) -> Symbol:
        # MXNet's parser knows no \u escapes.
        return mx.sym.load_json(json.dumps(self.to_json(), ensure_ascii=False))

    @property
    def variables(self) -> list[Node]:
        return [node for node in self.nodes if node.is_variable]

    def fingerprint(self) -> int:
        """A number for its sequence of operators, which is the same in every process."""
        return zlib.crc32(" ".join(node.op for node in self.nodes).encode())

    def all_nodes(self) -> Iterator[Node]:
        """The nodes, those of control-flow subgraphs included."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from subgraph.all_nodes()

    def readers_of(self, variable: str, passes_on: Callable[[Node], bool]) -> Iterator[Node]:
        """The nodes whose first input is this variable, or comes of it by such nodes alone."""
        carriers = {node for node in self.variables if node.name == variable}
        for node in self.nodes:
            if node.inputs and node.inputs[0].node in carriers:
                yield node
                if passes_on(node):
                    carriers.add(node)

    def used_entries(self) -> list[Entry]:
        inputs = (entry for node in self.nodes for entry in node.inputs)
        return list(dict.fromkeys([*inputs, *self.heads]))

    def used_outputs(self) -> dict[Node, list[Entry]]:
        """For each node in order, those of its outputs that are used."""
        outputs: dict[Node, list[Entry]] = {node: [] for node in self.nodes}
        for entry in self.used_entries():
            outputs[entry.node].append(entry)
        return outputs

    def infer_types(self) -> dict[Entry, str]:
        """The dtype of every used entry; float32 where nothing decides it."""
        entries = self.used_entries()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _, found, _ = Graph(entries, self.attrs).to_symbol().infer_type_partial()
        found = found or [None] * len(entries)
        return {e: FLOAT32 if t is None else name_of(t) for e, t in zip(entries, found)}


def _sources(node: Node) -> list[Node]:
    return [entry.node for entry in node.inputs]
