"""Steps of Gluon's recurrent cells that a graph has unrolled, rolled up into one RNN node.

Then all inputs share one product, and each weight is cast once and gets one gradient. That is only
possible while no step's input is made from an earlier step's output, as it is in a decoder.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Callable, NamedTuple

from mxamp.compiler.rules.recurrent import GATES
from mxamp.graph.analyses import awaiting_shape
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.patterns import Pattern, either, matches, op, uses_of_nodes
from mxamp.graph.rewrite import rewritten

_WEIGHTS = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias")
_add, _mul = partial(op, "elemwise_add"), partial(op, "elemwise_mul")


def _activated(kind: str, x: Pattern) -> Pattern:
    return either(op(kind, x), op("Activation", x, having=lambda y: y.attrs["act_type"] == kind))


def _flattens(layer: Node) -> bool:
    return "flatten" not in layer.attrs or layer.is_set("flatten")


def _part(whole: Pattern, number: int, parts: int) -> Pattern:
    def splits_gates(node: Node) -> bool:
        form = int(node.attrs["num_outputs"]), int(node.attrs.get("axis", 1))
        return form == (parts, 1) and not node.is_set("squeeze_axis")

    return op("SliceChannel", whole, output=number, having=splits_gates)


def _patterns() -> dict[str, Pattern]:
    """Each mode's next hidden state, as mxnet.gluon.rnn writes it."""
    sigmoid, tanh = partial(_activated, "sigmoid"), partial(_activated, "tanh")
    i2h = op("FullyConnected", "x", "i2h_weight", "i2h_bias", having=_flattens)
    h2h = op("FullyConnected", "h", "h2h_weight", "h2h_bias", having=_flattens)
    i, f, g, o = (_part(_add(i2h, h2h), number, 4) for number in range(4))
    memory = _add(_mul(sigmoid(f), "c"), _mul(sigmoid(i), tanh(g)), name="memory")
    reset, update = (sigmoid(_add(_part(i2h, n, 3), _part(h2h, n, 3))) for n in (0, 1))
    candidate = tanh(_add(_part(i2h, 2, 3), _mul(reset, _part(h2h, 2, 3))))
    renewal = op("elemwise_sub", op("ones_like", update), update)
    return {
        "lstm": _mul(sigmoid(o), tanh(memory)),
        "gru": _add(_mul(renewal, candidate), _mul(update, "h")),
        "rnn_tanh": tanh(_add(i2h, h2h)),
        "rnn_relu": _activated("relu", _add(i2h, h2h)),
    }


_PATTERNS = _patterns()


class _Step(NamedTuple):
    mode: str
    values: Mapping[str, Entry]  # by their names in the pattern
    nodes: set[Node]
    hidden: Entry
    memory: Entry | None

    @property
    def cell(self) -> tuple[object, ...]:
        return self.mode, *(self.values[name] for name in _WEIGHTS)


def with_cells_rolled_up(graph: Graph, scope_of: Callable[[Node], object | None]) -> Graph:
    """`scope_of` is equal for nodes that may be merged, and None for one that must stay."""
    if sum(node.op == "FullyConnected" for node in graph.nodes) < 4:
        return graph
    copy = rewritten(graph, lambda *_: None)
    runs = _runs(copy, scope_of)
    circular = _cells_that_feed_themselves(copy, runs)
    awaiting = awaiting_shape(copy)
    new: dict[Entry, Entry] = {}
    for run in runs:
        if len(run) > 1 and run[0].cell not in circular:
            new.update(_rolled_up(run, awaiting))
    if not new:
        return graph
    for node in [*copy.nodes, *Graph(list(new.values())).nodes]:
        node.inputs = [new.get(entry, entry) for entry in node.inputs]
    return Graph([new.get(head, head) for head in copy.heads], graph.attrs)


def _runs(graph: Graph, scope_of: Callable[[Node], object | None]) -> list[list[_Step]]:
    uses = uses_of_nodes(graph)
    by_last: dict[Entry, list[_Step]] = {}
    for node, mode in product(graph.nodes, _PATTERNS):
        step = _step_at(Entry(node), mode, uses)
        if step is None or scope_of(node) is None or len(set(map(scope_of, step.nodes))) > 1:
            continue
        run = by_last.get(step.values["h"], [])
        continues = (
            run and run[-1].cell == step.cell and scope_of(run[-1].hidden.node) == scope_of(node)
        )
        # Only the last step's memory comes out of an RNN node.
        memory = step.values.get("c")
        if continues and run[-1].memory == memory and (memory is None or uses[memory.node] == 2):
            by_last[step.hidden] = by_last.pop(step.values["h"])
        by_last.setdefault(step.hidden, []).append(step)
    return list(by_last.values())


def _step_at(hidden: Entry, mode: str, uses: Counter[Node]) -> _Step | None:
    if (found := next(matches(_PATTERNS[mode], hidden), None)) is None:
        return None
    values = dict(found.values)
    memory = values.pop("memory", None)
    if not found.read_elsewhere(uses) <= {memory and memory.node}:
        return None
    return _Step(mode, values, {*found.inner, hidden.node}, hidden, memory)


def _cells_that_feed_themselves(graph: Graph, runs: list[list[_Step]]) -> set[object]:
    """Rolling these up could make the graph circular."""
    owners = {node: step.cell for run in runs for step in run for node in step.nodes}
    upstream: dict[Node, frozenset[object]] = {}
    for node in graph.nodes:
        own = frozenset([owners[node]] if node in owners else ())
        upstream[node] = own.union(*(upstream[entry.node] for entry in node.inputs))
    needs: dict[object, set[object]] = {}
    for run in runs:
        found = needs.setdefault(run[0].cell, set())
        found.update(*(upstream[step.values["x"].node] for step in run))
        found.update(*(upstream[entry.node] - {run[0].cell} for entry in run[0].values.values()))
    for via, found in product(needs, needs.values()):
        found.update(needs[via] if via in found else ())
    return {cell for cell, found in needs.items() if cell in found}


def _rolled_up(run: list[_Step], awaiting: set[Node]) -> dict[Entry, Entry]:
    """For each value of the run that is used outside it, the one to take in its place."""
    first, last = run[0], run[-1]
    layer = next(x for x in first.nodes if first.values["i2h_weight"] in x.inputs)
    names: Counter[str] = Counter()

    def make(op: str, *inputs: Entry, **attrs: object) -> Entry:
        names[op] += 1
        name = f"{layer.name}_{op.strip('_').lower()}{names[op] - 1}"
        texts = {key: str(value) for key, value in attrs.items()}
        return Entry(Node(op, name, {**layer.hidden_attrs, **texts}, list(inputs)))

    data = make("stack", *(make("Flatten", x.values["x"]) for x in run), num_args=len(run))
    weights = [make("Reshape", first.values[name], shape=(-1,)) for name in _WEIGHTS]
    states = [first.values[name] for name in "hc" if name in first.values]
    # A dense layer flattens its input. No shape is inferred backwards through a Flatten.
    states = [x if x.node in awaiting else make("Flatten", x) for x in states]
    states = [make("expand_dims", each, axis=0) for each in states]
    rnn = make(
        "RNN",
        data,
        make("_rnn_param_concat", *weights, dim=0, num_args=len(weights)),
        *states,
        mode=first.mode,
        state_size=int(layer.attrs["num_hidden"]) // GATES[first.mode],
        num_layers=1,
        state_outputs=True,
    )
    steps = make("SliceChannel", rnn, axis=0, num_outputs=len(run), squeeze_axis=True).node
    new = {step.hidden: Entry(steps, number) for number, step in enumerate(run[:-1])}
    # The last states are float32, for a script that carries them on.
    for output, old in enumerate(filter(None, (last.hidden, last.memory)), 1):
        new[old] = make("Reshape", Entry(rnn.node, output), shape=(-3, 0))
    return new
