"""`foreach`, `while_loop` and `cond`, as Scan, Loop and If."""

from __future__ import annotations

from collections.abc import Sequence

from mxamp.export.operation import Operation, UnknownShape
from mxamp.export.registry import translates
from mxamp.graph.control_flow import loop_variables, subgraph_bindings
from mxamp.graph.ir import Entry


def _call(op: Operation, number: int, inputs: Sequence[str]) -> list[str]:
    """One of the node's subgraphs, with these values in place of the node's inputs."""
    op.without_effect(*op.node.attrs)  # they describe the subgraphs
    graph = op.node.subgraphs[number]
    if not all(map(op.around.axes.is_known, graph.heads)):
        raise UnknownShape("a body whose shapes cannot be inferred")
    return op.around.inline(graph, [inputs[i] for i in subgraph_bindings(op.node)[number]])


def _dtypes_of(op: Operation, number: int) -> list[str]:
    return [op.around.types[head] for head in op.node.subgraphs[number].heads]


def _replaced(values: Sequence[str], places: Sequence[int], new: Sequence[str]) -> list[str]:
    by_place = dict(zip(places, new))
    return [by_place.get(place, value) for place, value in enumerate(values)]


def _condition(op: Operation, inputs: Sequence[str]) -> str:
    return op("Squeeze", op.cast(_call(op, 0, inputs)[0], "bool"))


def _turned(values: Sequence[str], count: int) -> list[str]:
    """MXNet has a loop's stacked outputs before its states, and ONNX after them."""
    return [*values[count:], *values[:count]]


@translates("_foreach", several_outputs=True)
def foreach(op: Operation) -> list[str]:
    states, stacked = loop_variables(op.node), op.integer("num_out_data")
    sequences = range(len(op.integers("in_data_locs")))
    places = [*states, *sequences]
    # The steps of a vector are vectors of one value.
    scanned = [
        op.unsqueezed(op.inputs[i], 1) if op.rank(i) == 1 else op.inputs[i] for i in sequences
    ]
    body = op.subgraph(
        [op.dtypes[place] for place in places],
        _turned(_dtypes_of(op, 0), stacked),
        lambda *values: _turned(_call(op, 0, _replaced(op.inputs, places, values)), stacked),
    )
    first = [op.inputs[place] for place in states]
    count = len(body.outputs)
    results = op.several(count, "Scan", *first, *scanned, body=body, num_scan_inputs=len(scanned))
    return _turned(results, len(states))


@translates("_while_loop", several_outputs=True)
def while_loop(op: Operation) -> list[str]:
    """The stacked outputs have `max_iterations` rows. Those that no step wrote are zeros."""
    states, stacked = loop_variables(op.node), op.integer("num_out_data")
    limit = op.integer("max_iterations")

    def step(_number: str, _is_running: str, *values: str) -> list[str]:
        results = _call(op, 1, _replaced(op.inputs, states, values))
        goes_on = _condition(op, _replaced(op.inputs, states, results[stacked:]))
        return [goes_on, *_turned(results, stacked)]

    def padded(rows: str, head: Entry) -> str:
        # After no step at all, onnxruntime does not know the shape of a row.
        rank = len(op.around.axes.shape(head))
        rows = op.reshape(rows, -1, op.inferred_shape(head)) if rank else op.reshape(rows, -1)
        missing = op("Sub", [limit], op("Shape", rows, end=1))
        return op("Pad", rows, op.vector(*[0] * (rank + 1), missing, *[0] * rank))

    inputs = ["int64", "bool", *(op.dtypes[place] for place in states)]
    body = op.subgraph(inputs, ["bool", *_turned(_dtypes_of(op, 1), stacked)], step)
    first = [_condition(op, op.inputs), *(op.inputs[place] for place in states)]
    results = op.several(
        len(states) + stacked, "Loop", limit, *first, body=body._replace(scalars=2)
    )
    heads = op.node.subgraphs[1].heads
    return [*map(padded, results[len(states) :], heads), *results[: len(states)]]


@translates("_cond", several_outputs=True)
def cond(op: Operation) -> list[str]:
    first = op.subgraph([], _dtypes_of(op, 1), lambda: _call(op, 1, op.inputs))
    second = op.subgraph([], _dtypes_of(op, 2), lambda: _call(op, 2, op.inputs))
    is_first = _condition(op, op.inputs)
    return op.several(len(first.outputs), "If", is_first, then_branch=first, else_branch=second)
