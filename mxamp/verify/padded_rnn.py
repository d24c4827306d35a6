"""The fused RNN with sequence lengths, for a CPU. MXNet runs that form only in cuDNN.

There a sequence's state stands still after its last step, its later outputs are zeros, and the
backward direction starts from that step. This does the same, one step at a time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mxamp._mxnet import Symbol, mx
from mxamp.compiler.rules.recurrent import GATES
from mxamp.graph.ir import Node


def padded_rnn(node: Node, x: Symbol, packed: Symbol, *others: Symbol) -> list[Symbol]:
    """The outputs of `node`, from its inputs."""
    S, states, lengths = mx.sym, others[:-1], mx.sym.cast(others[-1], "float32")
    padding = {"sequence_length": lengths, "use_sequence_length": True}
    attrs = {k: v for k, v in node.attrs.items() if k in ("mode", "state_size", "projection_size")}
    directions, finals = 1 + node.is_set("bidirectional"), []
    for layer, parameters in enumerate(_by_layer(node, packed, directions)):
        outputs = []
        for way in range(directions):
            number = layer * directions + way
            first = [S.slice_axis(each, 0, number, number + 1) for each in states]
            own = S.reshape(S.slice_axis(parameters, 0, way, way + 1), -1)
            y, last = _steps(
                attrs, S.SequenceReverse(x, **padding) if way else x, own, first, lengths
            )
            outputs.append(S.SequenceMask(S.SequenceReverse(y, **padding) if way else y, **padding))
            finals.append(last)
        x = S.concat(*outputs, dim=2)
    return [x, *(S.concat(*each, dim=0) for each in zip(*finals))]


def _by_layer(node: Node, packed: Symbol, directions: int) -> list[Symbol]:
    """Each layer's weights and biases, with a row for each direction.

    They are counted from the end, since the size of the first layer depends on the input.
    """
    S, size, layers = mx.sym, int(node.attrs["state_size"]), int(node.attrs["num_layers"])
    projection = int(node.attrs.get("projection_size", "None").replace("None", "0"))
    rows, width = GATES[node.attrs["mode"]] * size, projection or size
    weights = directions * (rows * (directions + 1) * width + projection * size)
    biases = directions * 2 * rows

    def part(begin: int, end: int) -> Symbol:
        return S.reshape(S.slice_axis(packed, 0, begin, end or None), (directions, -1))

    result = []
    for layer in range(layers):
        end = -(layers * biases + (layers - 1 - layer) * weights)
        first_bias = -(layers - layer) * biases
        own = part(end - weights if layer else 0, end), part(first_bias, first_bias + biases)
        result.append(S.concat(*own, dim=1))
    return result


def _steps(
    attrs: Mapping[str, str], x: Symbol, parameters: Symbol, first: list[Symbol], lengths: Symbol
) -> tuple[Symbol, list[Symbol]]:
    S = mx.sym

    def step(data: Sequence[Symbol], states: list[Symbol]) -> tuple[Symbol, list[Symbol]]:
        y, *new = S.RNN(
            S.expand_dims(data[0], 0),
            parameters,
            *states,
            num_layers=1,
            state_outputs=True,
            **attrs,
        )
        is_running = S.broadcast_lesser(data[1], lengths)
        kept = (S.where(is_running, S.squeeze(a, 0), S.squeeze(b, 0)) for a, b in zip(new, states))
        return y.squeeze(0), [each.expand_dims(0) for each in kept]

    times = S.cast(S.contrib.arange_like(x, axis=0), "float32")
    return S.contrib.foreach(step, [x, times], first)
