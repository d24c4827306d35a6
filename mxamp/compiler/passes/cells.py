"""Steps of Gluon's recurrent cells that a graph has unrolled, rolled up into one RNN node.

Then all inputs share one product, and each weight is cast once and gets one gradient. That is only
possible while no step's input is made from an earlier step's output, as it is in a decoder.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import product
from typing import Any, Callable, NamedTuple

from mxamp.compiler.rules.recurrent import GATES
from mxamp.graph.analyses import awaiting_shape, user_counts
from mxamp.graph.ir import Entry, Graph, Node, is_set
from mxamp.graph.rewrite import rewritten

# A template is a name that stands for any value, or (operator, attributes, output, *inputs).
Template = Any
_WEIGHTS = ("i2h_weight", "h2h_weight", "i2h_bias", "h2h_bias")


def _of(op: str, *inputs: Template, output: int = 0, **attrs: object) -> Template:
    return op, attrs, output, *inputs


def _part(whole: Template, number: int, parts: int) -> Template:
    return _of("SliceChannel", whole, output=number, num_outputs=parts, axis=1, squeeze_axis=False)


def _add(a: Template, b: Template) -> Template:
    return _of("elemwise_add", a, b)


def _mul(a: Template, b: Template) -> Template:
    return _of("elemwise_mul", a, b)


def _templates() -> dict[str, Template]:
    """Each mode's next hidden state, as mxnet.gluon.rnn writes it."""
    i2h = _of("FullyConnected", "x", "i2h_weight", "i2h_bias", flatten=True)
    h2h = _of("FullyConnected", "h", "h2h_weight", "h2h_bias", flatten=True)
    i, f, g, o = (_part(_add(i2h, h2h), number, 4) for number in range(4))
    memory = _add(_mul(_of("sigmoid", f), "c"), _mul(_of("sigmoid", i), _of("tanh", g)))
    reset, update = (_of("sigmoid", _add(_part(i2h, n, 3), _part(h2h, n, 3))) for n in (0, 1))
    candidate = _of("tanh", _add(_part(i2h, 2, 3), _mul(reset, _part(h2h, 2, 3))))
    renewal = _of("elemwise_sub", _of("ones_like", update), update)
    return {
        "lstm": _mul(_of("sigmoid", o), _of("tanh", memory)),
        "gru": _add(_mul(renewal, candidate), _mul(update, "h")),
        "rnn_tanh": _of("tanh", _add(i2h, h2h)),
        "rnn_relu": _of("relu", _add(i2h, h2h)),
    }


_TEMPLATES = _templates()
_DEFAULTS = {"axis": "1", "flatten": "True"}


class _Step(NamedTuple):
    mode: str
    values: Mapping[str, Entry]  # by their names in the template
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
    users = user_counts(graph)
    by_last: dict[Entry, list[_Step]] = {}
    for node, mode in product(graph.nodes, _TEMPLATES):
        step = _step_at(Entry(node), mode, users)
        if step is None or scope_of(node) is None or len(set(map(scope_of, step.nodes))) > 1:
            continue
        run = by_last.get(step.values["h"], [])
        continues = (
            run and run[-1].cell == step.cell and scope_of(run[-1].hidden.node) == scope_of(node)
        )
        # Only the last step's memory comes out of an RNN node.
        memory = step.values.get("c")
        if continues and run[-1].memory == memory and (memory is None or users[memory] == 2):
            by_last[step.hidden] = by_last.pop(step.values["h"])
        by_last.setdefault(step.hidden, []).append(step)
    return list(by_last.values())


def _step_at(hidden: Entry, mode: str, users: Counter[Entry]) -> _Step | None:
    values: dict[str, Entry] = {}
    nodes: set[Node] = set()

    def fits(entry: Entry, template: Template) -> bool:
        if isinstance(template, str):
            return values.setdefault(template, entry) == entry
        (op, attrs, output, *inputs), node = template, entry.node
        if (node.attrs["act_type"] if node.op == "Activation" else node.op) != op:
            return False
        nodes.add(node)
        given = {**_DEFAULTS, **node.attrs}
        has_attrs = all(
            is_set(given, key) == want if isinstance(want, bool) else given[key] == str(want)
            for key, want in attrs.items()
        )
        is_alike = has_attrs and entry.output == output and len(node.inputs) == len(inputs)
        return is_alike and all(map(fits, node.inputs, inputs))

    if not fits(hidden, _TEMPLATES[mode]):
        return None
    memory = hidden.node.inputs[1].node.inputs[0] if mode == "lstm" else None
    inside = Counter(entry for node in nodes for entry in node.inputs if entry.node in nodes)
    if any(users[entry] > count for entry, count in inside.items() if entry != memory):
        return None
    return _Step(mode, values, nodes, hidden, memory)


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
