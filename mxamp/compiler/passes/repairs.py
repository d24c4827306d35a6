"""Repairs of MXNet's faults that change more of a graph than one operator's inputs and result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler.rules.recurrent import drops_between_layers, one_layer_at_a_time
from mxamp.graph.control_flow import loop_variables, subgraph_bindings
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.randomness import has_draws
from mxamp.graph.rewrite import rewritten, widened
from mxamp.graph.splicing import expanded, inlined

_FLOATS = (FLOAT32, "float64")
_FIRST_BODY = {"_foreach": 0, "_while_loop": 1, "_cond": 1}  # the subgraph before it is a test


class _Beside:
    """Makes nodes in the scope and on the device of another."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __call__(self, op: str, *inputs: Entry, **attrs: object) -> Entry:
        texts = {**self._node.hidden_attrs, **{key: str(value) for key, value in attrs.items()}}
        return Entry(Node(op, self._node.name, texts, list(inputs)))

    def tied(self, value: Entry, dtype: str, others: Sequence[Entry]) -> Entry:
        """The same numbers, with a gradient of zero for the `others` that MXNet has to compute."""
        for other in others:
            total = self("Cast", self("sum", other), dtype=dtype)
            zero = self("zeros_like", total)
            value = self("broadcast_add", value, self("where", zero, total, zero))
        return value


def with_dropout_between_layers(graph: Graph) -> Graph:
    """For an executor, which does not know its mode, so that only MXNet's Dropout can drop."""

    def expand(node: Node) -> list[Entry] | None:
        is_stacked = node.op == "RNN" and drops_between_layers(node.attrs)
        return one_layer_at_a_time(_Beside(node), node.inputs, node.attrs) if is_stacked else None

    return expanded(graph, expand) if any(node.op == "RNN" for node in graph.nodes) else graph


def with_copies_inside_control_flow(graph: Graph) -> Graph:
    """Each body reads a copy of its inputs, which gives each a gradient of its own.

    Behind a sum, an input's gradient is the very array that arrived. A loop then reads and writes
    the wrong one (subgraph_op_common.cc). It also asks operators to add that cannot.
    """

    def expand(node: Node) -> None:
        if (first := _FIRST_BODY.get(node.op)) is not None:
            node.subgraphs[first:] = map(_reading_copies, node.subgraphs[first:])

    return expanded(graph, expand) if any(x.op in _FIRST_BODY for x in graph.nodes) else graph


def _reading_copies(body: Graph) -> Graph:
    written = body.to_symbol().list_auxiliary_states()

    def copied(_: Entry, node: Node) -> Entry | None:
        is_read = node.is_variable and node.name not in written
        return Entry(Node("_copy", f"{node.name}_own", {}, [Entry(node)])) if is_read else None

    return rewritten(with_copies_inside_control_flow(body), copied)


def with_whole_control_flow_gradients(graph: Graph, dtypes: Mapping[str, str]) -> Graph:
    """`cond` and `while_loop` write gradients only for the inputs that the code they ran has read.

    A loop also passes a gradient from step to step only if its first state needs one.
    """
    if not any(node.op in ("_cond", "_while_loop") for node in graph.nodes):
        return graph
    twin = widened(graph, dtypes)
    types = dict(zip(graph.used_entries(), map(twin.infer_types().get, twin.used_entries())))
    originals = iter(graph.used_outputs().items())

    def expand(node: Node) -> None:
        old, outputs = next(originals)
        floats = {i: str(types[x]) for i, x in enumerate(old.inputs) if types[x] in _FLOATS}
        if node.op == "_cond":
            for output in [x for x in outputs if types[x] in _FLOATS][:1]:
                for number, branch in ((1, "then"), (2, "else")):
                    _read_all_inputs(node, number, branch, output.output, str(types[output]))
        elif node.op == "_while_loop" and floats.keys() & loop_variables(node):
            _repair_loop(node, floats)

    return expanded(graph, expand)


def _repair_loop(loop: Node, floats: Mapping[int, str]) -> None:
    beside, states, given = _Beside(loop), loop_variables(loop), list(loop.inputs)
    test, body = loop.subgraphs
    # With no step at all, it writes no gradient but the states'.
    starts = inlined(test, [given[i] for i in subgraph_bindings(loop)[0]])[0]
    for i, dtype in floats.items():
        if i in states:
            loop.inputs[i] = beside.tied(given[i], dtype, [given[k] for k in floats if k != i])
        elif not has_draws(test, True):
            flat = beside(
                "broadcast_like",
                beside("Reshape", starts, shape=(-1,)),
                beside("Reshape", given[i], shape=(-1,)),
            )
            flags = beside("reshape_like", flat, given[i])
            loop.inputs[i] = beside("where", flags, given[i], beside("BlockGrad", given[i]))
    state = next(number for number, i in enumerate(states) if i in floats)
    head = len(body.heads) - len(states) + state
    places = _read_all_inputs(loop, 1, "func", head, floats[states[state]])
    loop.attrs["func_var_locs"] = str(tuple(map(places.index, states)))


def _read_all_inputs(node: Node, number: int, part: str, head: int, dtype: str) -> list[int]:
    """Make one head of a subgraph depend on all the node's inputs. Returns its new bindings."""
    subgraph = node.subgraphs[number]
    places = dict(zip(subgraph.variables, subgraph_bindings(node)[number]))
    missing = sorted(set(range(len(node.inputs))).difference(places.values()))
    added = {Node("null", f"{node.name}_{part}_unread{i}"): i for i in missing}
    heads = list(subgraph.heads)
    heads[head] = _Beside(node).tied(heads[head], dtype, list(map(Entry, added)))
    node.subgraphs[number] = subgraph = Graph(heads, subgraph.attrs)
    bindings = [{**places, **added}[variable] for variable in subgraph.variables]
    node.attrs[f"{part}_input_locs"] = str(tuple(bindings))
    return bindings
