"""The fused RNN, and the operators on padded sequences."""

from __future__ import annotations

import math
from functools import partial

from mxamp.export.operation import END, Operation
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported

# For each mode: ONNX's operator, and for each of its gates the position among MXNet's.
_MODES = {
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
    "rnn_tanh": ("RNN", [0]),
    "rnn_relu": ("RNN", [0]),
}


@translates(
    "RNN",
    several_outputs=True,
    lstm_state_clip_min=(None,),
    lstm_state_clip_max=(None,),
)
def rnn(op: Operation) -> list[str]:
    """The packed parameters are all weights, then all biases: by layer, direction, and i2h, h2h."""
    op.without_effect("p", "state_outputs", "lstm_state_clip_nan")
    mode, size, layers = str(op.text("mode")), op.integer("state_size"), op.integer("num_layers")
    (kind, gates), directions = _MODES[mode], 1 + op.flag("bidirectional")
    lengths = op.cast(op.inputs.pop(), "int32") if op.flag("use_sequence_length") else ""
    if op.text("projection_size") is not None:
        if lengths:
            raise Unsupported("both a projection and sequence lengths")
        return _projected_lstm(op, size, layers, directions)
    x, packed, *states = op.inputs
    offset = 0

    def take(*columns: int) -> str:
        nonlocal offset
        start, offset = offset, offset + len(gates) * size * math.prod(columns)
        by_gate = op.reshape(op.part(packed, 0, start, offset), len(gates), -1)
        return op.reshape(op("Gather", by_gate, gates), 1, -1, *columns)

    widths = [op.pinned(2), *[size * directions] * (layers - 1)]
    weights = [[(take(width), take(size)) for _ in range(directions)] for width in widths]
    biases = [[op("Concat", take(), take(), axis=1) for _ in range(directions)] for _ in widths]
    attrs: dict[str, int | str | list[str]] = {
        "hidden_size": size,
        "direction": "bidirectional" if directions == 2 else "forward",
    }
    if kind == "GRU":
        attrs["linear_before_reset"] = 1
    elif kind == "RNN":
        attrs["activations"] = [mode[4:].title()] * directions
    finals = []
    for layer in range(layers):
        tensors = [op("Concat", *each, axis=0) for each in (*zip(*weights[layer]), biases[layer])]
        first = [op.part(s, 0, layer * directions, (layer + 1) * directions) for s in states]
        y, *last = op.several(1 + len(states), kind, x, *tensors, lengths, *first, **attrs)
        x = op.reshape(op("Transpose", y, perm=[0, 2, 1, 3]), 0, 0, size * directions)
        finals.append(last)
    return [x, *(op("Concat", *each, axis=0) for each in zip(*finals))]


def _projected_lstm(op: Operation, size: int, layers: int, directions: int) -> list[str]:
    """ONNX's LSTM has no projection, so this is a loop. Each h2h weight is followed by an h2r."""
    (x, packed, *states), out = op.inputs, op.integer("projection_size")
    offset = 0

    def take(rows: int, columns: int) -> str:
        nonlocal offset
        start, offset = offset, offset + rows * columns
        return op("Transpose", op.reshape(op.part(packed, 0, start, offset), rows, columns))

    def step(h2h: str, h2r: str, h: str, c: str, from_input: str) -> list[str]:
        gates = op("Add", from_input, op("MatMul", h, h2h))
        i, f, g, o = op.several(4, "Split", gates, axis=1)
        c = op("Add", op("Mul", op("Sigmoid", f), c), op("Mul", op("Sigmoid", i), op("Tanh", g)))
        h = op("MatMul", op("Mul", op("Sigmoid", o), op("Tanh", c)), h2r)
        return [h, c, h]

    widths = [op.pinned(2)] * directions + [out * directions] * (directions * (layers - 1))
    weights = [(take(4 * size, n), take(4 * size, out), take(out, size)) for n in widths]
    biases = [op("Add", take(4 * size, 1), take(4 * size, 1)) for _ in widths]
    results = []
    for number, ((i2h, h2h, h2r), bias) in enumerate(zip(weights, biases)):
        way = [number % directions]
        results.append(
            op.several(
                3,
                "Scan",
                *(op("Gather", each, number) for each in states),
                op("Add", op("MatMul", x, i2h), bias),
                body=op.subgraph([op.dtype] * 3, [op.dtype] * 3, partial(step, h2h, h2r)),
                num_scan_inputs=1,
                scan_input_directions=way,
                scan_output_directions=way,
            )
        )
        if way == [directions - 1]:
            x = op("Concat", *(each[2] for each in results[-directions:]), axis=2)
    finals = ([op("Unsqueeze", each[i], [0]) for each in results] for i in range(2))
    return [x, *(op("Concat", *each, axis=0) for each in finals)]


def _steps_and_lengths(op: Operation, axis: int) -> tuple[str, str]:
    rank = op.rank()
    return op.count_to(op.extent(axis), axis, rank), op.along(op.indices(1), 1 - axis, rank)


@translates("SequenceMask")
def sequence_mask(op: Operation) -> str:
    axis, value = op.axis(), op.number("value")
    if not op.flag("use_sequence_length"):
        return op.x
    return op("Where", op("Less", *_steps_and_lengths(op, axis)), op.x, value)


@translates("SequenceLast")
def sequence_last(op: Operation) -> str:
    axis = op.axis()
    if not op.flag("use_sequence_length"):
        return op("Gather", op.x, -1, axis=axis)
    last = op.reshape(op("Sub", op.indices(1), 1), -1, 1)
    return op("GatherND", op.x if axis else op.swap(op.x, 0, 1, op.rank()), last, batch_dims=1)


@translates("SequenceReverse", axis=("0",))
def sequence_reverse(op: Operation) -> str:
    if not op.flag("use_sequence_length"):
        return op("Slice", op.x, [-1], [-END], [0], [-1])
    steps, lengths = _steps_and_lengths(op, 0)
    mirrored = op("Sub", op("Sub", lengths, 1), steps)
    sources = op("Where", op("Less", steps, lengths), mirrored, steps)
    return op("GatherElements", op.x, op("Expand", sources, op.extents()), axis=0)
