"""Reading a symbol file of any era. MXNet crashes on some malformed graphs, so this checks them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from mxamp._mxnet import mx
from mxamp._util.messages import mxnet_cause, some
from mxamp.checkpoint import file_kinds, mxnet2, upgrade
from mxamp.checkpoint.deployment import cut_advice, cut_at
from mxamp.checkpoint.file_kinds import ModelFile
from mxamp.checkpoint.unfolding import is_plain_subgraph, unfolded
from mxamp.errors import ModelFileError
from mxamp.graph.ir import Entry, Graph, Node

MAX_BYTES = 64 * 2**20
MAX_NODES = 200_000
MAX_NESTING = 16  # control flow inside control flow

# Among a graph's attributes, where MXNet ignores it.
FORMAT_KEY, FORMAT_VERSION = "mxamp_format", 1

_Document = dict[str, Any]  # parsed JSON, not yet checked


class UnknownOperators(ModelFileError):
    """The file is whole, but this MXNet cannot load `graph`."""

    graph: Graph
    version: int
    problem: str


def read_graph(path: ModelFile, until: Sequence[str] = ()) -> tuple[Graph, int, list[str]]:
    """The graph as MXNet 1.9 spells it, the version that wrote it, and notes on what changed.

    It is cut at the layers `until` first, so that what follows them need not be loadable.
    """
    kind = file_kinds.kind_of(path, "symbol file")
    if kind != file_kinds.GRAPH:
        raise file_kinds.wrong_kind(path, "an MXNet symbol file", kind)
    document = _parse(path)
    try:
        if (found := _number(document, FORMAT_KEY, FORMAT_VERSION)) > FORMAT_VERSION:
            raise ValueError(f"it is in format {found} of a newer mxamp; upgrade mxamp")
        reader = _Reader(_number(document, "mxnet_version", upgrade.UNVERSIONED))
        graph = reader.graph(document, 0, until)
        if reader.unknown:
            problem = _listed(reader.unknown) + cut_advice(graph, reader.unknown)
            refusal = UnknownOperators(f"cannot load {path}: {problem}")
            refusal.graph, refusal.version, refusal.problem = graph, reader.version, problem
            raise refusal
        if any(map(is_plain_subgraph, graph.nodes)):
            graph = unfolded(graph, is_plain_subgraph)
            reader.notes["The subgraphs that `optimize_for` made were unfolded."] = None
        graph.to_symbol()
    except _BadCut as error:
        raise ValueError(str(error)) from None
    except ValueError as error:
        raise ModelFileError(f"cannot load {path}: {error}") from error
    except mx.MXNetError as error:
        raise ModelFileError(f"MXNet cannot load {path}: {mxnet_cause(error)}") from error
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ModelFileError(f"{path} is damaged: a node or output is malformed") from error
    return graph, reader.version, list(reader.notes)


def graph_text(graph: Graph) -> bytes:
    """The symbol file of a converted model: one node a line."""
    document = graph.to_json()
    document["attrs"] = {**graph.attrs, FORMAT_KEY: ["int", FORMAT_VERSION]}

    def compact(value: object) -> str:
        # MXNet's parser knows no \u escapes.
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)

    nodes = ",\n".join(map(compact, document.pop("nodes")))
    return f'{{"nodes":[\n{nodes}\n],{compact(document)[1:]}\n'.encode()


def _parse(path: ModelFile) -> _Document:
    if (size := file_kinds.byte_count(path)) > MAX_BYTES:
        raise ModelFileError(f"{path} has {size:,} bytes; the limit for a graph is {MAX_BYTES:,}")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("latin-1")  # names typed in a Windows code page
    if text.count('"op"') > MAX_NODES:
        raise ModelFileError(f"{path} has more nodes than the limit of {MAX_NODES:,}")
    try:
        document = json.loads(text.rstrip("\0\x1a \t\r\n"), strict=False)
    except RecursionError:
        raise ModelFileError(f"{path} is nested too deeply, past the limit for a graph") from None
    except ValueError as error:
        raise ModelFileError(f"{path} is truncated or is not valid JSON: {error}") from error
    if not (isinstance(document, dict) and document.get("nodes") and document.get("heads")):
        raise ModelFileError(f"{path} is JSON, but not an MXNet graph: it has no nodes or heads")
    return document


def _number(document: _Document, key: str, default: int) -> int:
    return int((document.get("attrs") or {}).get(key, ["int", default])[1])


class _BadCut(Exception):
    """The fault of an argument, and not of the file."""


class _Reader:
    def __init__(self, version: int) -> None:
        self.version = version
        self.notes: dict[str, None] = {}
        self.unknown: dict[Node, tuple[str, ...]] = {}

    def graph(self, document: _Document, depth: int, until: Sequence[str] = ()) -> Graph:
        if depth > MAX_NESTING:
            raise ValueError(f"its subgraphs are nested deeper than the limit of {MAX_NESTING}")
        nodes: list[Node] = []
        for item in document["nodes"]:
            attrs = {
                key: str(value)
                for field in ("param", "attr", "attrs")
                for key, value in (item.get(field) or {}).items()
            }
            inputs = [_entry(nodes, reference) for reference in item.get("inputs") or ()]
            subgraphs = [self.graph(each, depth + 1) for each in item.get("subgraphs") or ()]
            nodes.append(Node(str(item["op"]), str(item["name"]), attrs, inputs, subgraphs))
        heads = [_entry(nodes, reference) for reference in document["heads"]]
        try:
            heads = cut_at(Graph(heads), until).heads
        except ValueError as error:
            raise _BadCut(error) from None
        for node in Graph(heads).nodes:
            try:
                if note := upgrade.modernise(node, self.version):
                    self.notes[note] = None
            except upgrade.UnknownOperator as error:
                self.unknown[node] = error.args
        attrs_of_graph = {"mxnet_version": ["int", upgrade.current_version()]}
        if _number(document, "is_np_shape", 0):
            attrs_of_graph["is_np_shape"] = ["int", 1]
        graph = Graph(heads, attrs_of_graph)
        if not self.unknown:
            _check_outputs_exist(graph)
            if self.version >= mxnet2.VERSION and depth == 0:
                graph = mxnet2.with_group_norms_by_channel(graph)
        return graph


def _listed(unknown: dict[Node, tuple[str, ...]]) -> str:
    """Each cause and its remedy once, with the operators and layers that it concerns."""
    causes: dict[str, dict[str, dict[str, None]]] = {}
    for node, (operator, cause) in unknown.items():
        causes.setdefault(cause, {}).setdefault(operator, {})[node.name] = None
    sentences = []
    for cause, operators in causes.items():
        first, *others = (f"{op} of {some(names)}" for op, names in list(operators.items())[:5])
        sentences.append(
            f"{first} {cause}" + "".join(f"; the same goes for {each}" for each in others)
        )
    return "; ".join(sentences)


def _entry(nodes: list[Node], reference: list[int]) -> Entry:
    number, output = reference[:2]
    if not (0 <= number < len(nodes) and isinstance(output, int) and output >= 0):
        raise ValueError(f"it is damaged: it refers to node {number} before that is defined")
    return Entry(nodes[number], output)


def _check_outputs_exist(graph: Graph) -> None:
    last = dict(sorted(graph.used_entries(), key=lambda entry: entry.output))
    for node, output in last.items():
        if output and output >= _output_count(node, graph):
            raise ValueError(f"it is damaged: {node.name!r} has no output {output}")


def _output_count(node: Node, graph: Graph) -> int:
    if node.is_variable:
        return 1
    inputs = [Entry(Node("null", f"input{i}")) for i in range(len(node.inputs))]
    alone = Node(node.op, node.name, node.attrs, inputs, node.subgraphs)
    return len(Graph([Entry(alone)], graph.attrs).to_symbol().get_internals()) - len(inputs)
