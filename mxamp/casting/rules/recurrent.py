"""RNN on a CPU. MXNet has it in float32 alone."""

from __future__ import annotations

from mxamp.casting.lowering import Lowering
from mxamp.casting.rules.elementwise import dropout_rate
from mxamp.casting.rules.registry import Match, Surroundings, pattern, rule
from mxamp.casting.rules.site import Site
from mxamp.graph.ir import Node, is_set

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_UNCOVERED = ("projection_size", "lstm_state_clip_min", "lstm_state_clip_max")


@rule("RNN")
def _rnn(site: Site) -> Lowering | None:
    attrs = site.attrs
    if not (site.is_product and site.can_be_native(multiplies=True)):
        return None
    layers, mode = int(attrs["num_layers"]), attrs["mode"]
    rate = dropout_rate(site, {"p": attrs.get("p", 0) if layers > 1 else 0})
    if site.flag("use_sequence_length") or any(map(site.has, _UNCOVERED)):
        return site.without_kernel("mxamp's RNN takes no projection, clipping or sequence lengths")
    if rate is None:
        return site.without_kernel("mxamp's RNN cannot tell when a Module's dropout applies")
    states = 2 if mode == "lstm" else 1
    steps, batch = site.shapes[0][:2]
    lowering = site.native_product(
        "rnn",
        steps * batch * sum(operand.size for operand in site.operands[1:-states]),
        "its gates and states are float32, and it",
        mode=mode,
        state_size=int(attrs["state_size"]),
        num_layers=layers,
        bidirectional=site.flag("bidirectional"),
        p=rate,
        num_outputs=1 + states * site.flag("state_outputs"),
        is_recorded=site.call.training,
    )
    return lowering._replace(widens_the_rest=True)


@pattern("RNN")
def _on_separate_weights(node: Node, absorb: Surroundings) -> Match | None:
    """Gluon joins a layer's weights into one vector on every call, which ours does not need."""
    joined = absorb(node.inputs[1], "_rnn_param_concat")
    passes = int(node.attrs["num_layers"]) * (1 + is_set(node.attrs, "bidirectional"))
    if joined is None or len(joined.inputs) != 4 * passes:
        return None
    reshapes = [absorb(piece, "Reshape", "_np_reshape", "_npx_reshape") for piece in joined.inputs]
    pieces = [x.inputs[0] if x else piece for x, piece in zip(reshapes, joined.inputs)]
    inputs = [node.inputs[0], *pieces, *node.inputs[2:]]
    return Match(node.op, node.attrs, inputs, [joined, *filter(None, reshapes)])
