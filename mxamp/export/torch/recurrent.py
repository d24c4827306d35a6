"""MXNet's fused RNN as `nn.LSTM`, `nn.GRU` or `nn.RNN`. Both have their gates in one order."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mxamp.compiler.rules.recurrent import GATES
from mxamp.export.operation import Operation
from mxamp.export.torch.operators import rule
from mxamp.export.torch.program import Held, Program, as_tuple, short_float
from mxamp.export.torch.steps import Step
from mxamp.graph.attributes import Unsupported
from mxamp.graph.ir import Node

_ZEROS = ("_zeros", "_npi_zeros", "_zeros_without_dtype")


@rule("RNN")
def rnn(op: Operation, step: Step) -> list[str]:
    op.without_effect("state_outputs", "lstm_state_clip_nan")
    mode, size, layers = str(op.text("mode")), op.integer("state_size"), op.integer("num_layers")
    kind, gates = mode.partition("_")[0].upper(), GATES[mode]
    ways = ["", "_reverse"][: 1 + op.flag("bidirectional")]
    width, program = op.pinned(2), step.program
    # MXNet packs all weights and then all biases: by layer, by direction, and i2h before h2h.
    shapes = {
        f"{role}_{side}_l{layer}{way}": (gates * size, columns)[: 1 + (role == "weight")]
        for role in ("weight", "bias")
        for layer in range(layers)
        for way in ways
        for side, columns in (("ih", size * len(ways) if layer else width), ("hh", size))
    }
    parts = _unpacked(program, op.node.inputs[1].node, list(shapes.values()))
    rate = short_float(op.number("p"))
    layer = program.layer(
        f"nn.{kind}",
        dict(zip(shapes, parts)),
        input_size=width,
        hidden_size=size,
        num_layers=layers,
        dropout=rate if layers > 1 else 0.0,  # both drop only between layers
        bidirectional=len(ways) == 2,
        **({"nonlinearity": repr(mode[4:])} if kind == "RNN" else {}),
    )
    states = step.codes(2)
    first = ""
    if any(entry.node.op not in _ZEROS for entry in op.node.inputs[2:]):
        texts = [f"{each}.contiguous()" for each in states]
        first = f", {as_tuple(texts) if kind == 'LSTM' else texts[0]}"
    y, *last = (program.token() for _ in range(1 + len(states)))
    target = f"{y}, ({last[0]}, {last[1]})" if kind == "LSTM" else f"{y}, {last[0]}"
    program.assign(target, f"{layer}({step.x}{first})")
    return [y, *last]


def _unpacked(program: Program, packed: Node, shapes: list[tuple[int, ...]]) -> Iterator[Held]:
    """A symbol has one packed parameter. Gluon packs its own at each call."""
    pieces = [x.node for x in packed.inputs] if "concat" in packed.op.lower() else [packed]
    nodes = [x.inputs[0].node if x.op.lower().endswith("reshape") else x for x in pieces]
    if not all(node.is_variable and node.name in program.params for node in nodes):
        raise Unsupported("parameters that the graph computes")
    names, start = [node.name for node in nodes], 0
    for shape in shapes:
        values = program.params[names[0]].reshape(-1)
        end = start + math.prod(shape)
        if end > values.size:
            raise Unsupported("parameters that are packed in another way")
        yield Held(values[start:end].reshape(shape), names[0], start)
        names, start = (names[1:], 0) if end == values.size else (names, end)
