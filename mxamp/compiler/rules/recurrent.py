"""RNN on a CPU. MXNet has it in float32 alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mxamp.compiler.lowering import Apply, Lowering
from mxamp.compiler.rules.elementwise import dropout_rate
from mxamp.compiler.rules.registry import Match, pattern, repair, rule
from mxamp.compiler.rules.site import Site
from mxamp.graph.ir import Entry, is_set
from mxamp.graph.patterns import ANY, Found, either, op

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


@repair("RNN", alone=True)
def _several_layers(site: Site, lowering: Lowering) -> Lowering | None:
    """oneDNN's kernel ignores dropout between them, and the float64 one gets gradients wrong."""
    drops = site.call.train_mode and drops_between_layers(site.attrs)
    is_learnt_in_float64 = site.call.training and site.operands[0].dtype == "float64"
    if drops or (is_learnt_in_float64 and _can_be_split(site.attrs)):
        return lowering._replace(substitute=one_layer_at_a_time)
    return None


def _can_be_split(attrs: Mapping[str, Any]) -> bool:
    is_plain = not is_set(attrs, "use_sequence_length") and str(attrs.get(_UNCOVERED[0])) == "None"
    return is_plain and int(attrs["num_layers"]) > 1


def drops_between_layers(attrs: Mapping[str, Any]) -> bool:
    return _can_be_split(attrs) and float(attrs.get("p", 0)) > 0


def one_layer_at_a_time(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> list[Any]:
    """The parameters hold all layers' weights, and then their biases."""
    (x, parameters, *states), layers = inputs, int(attrs["num_layers"])
    width, directions = int(attrs["state_size"]), 1 + is_set(attrs, "bidirectional")
    rows = directions * GATES[attrs["mode"]] * width
    weights, biases = rows * (directions + 1) * width, 2 * rows

    def part(array: Any, begin: int, end: int) -> Any:
        return apply("slice_axis", array, axis=0, begin=begin, end=end or None)

    def outputs_of(result: Any, count: int) -> list[Any]:
        if isinstance(result, Entry):
            return [result._replace(output=i) for i in range(count)]
        return result if isinstance(result, list) else [result]

    # Unlike a slice, a split lets MXNet infer a state's batch size from the layer that takes it.
    split = [
        outputs_of(apply("SliceChannel", x, axis=0, num_outputs=layers), layers) for x in states
    ]
    last_states = []
    for layer in range(layers):
        # Counted from the end, since the size of the first layer's weights depends on the data.
        after = layers - 1 - layer
        end = -layers * biases - after * weights
        own = part(parameters, end - weights if layer else 0, end)
        own = apply(
            "Concat",
            own,
            part(parameters, -(after + 1) * biases, -after * biases),
            num_args=2,
            dim=0,
        )
        first_states = (each[layer] for each in split)
        x = apply("Dropout", x, p=attrs.get("p", 0)) if layer else x
        result = apply(
            "RNN",
            x,
            own,
            *first_states,
            **{**attrs, "num_layers": 1, "p": 0, "state_outputs": True},
        )
        x, *last = outputs_of(result, 1 + len(states))
        last_states.append(last)
    joined = (apply("Concat", *each, num_args=layers, dim=0) for each in zip(*last_states))
    return [x, *joined] if is_set(attrs, "state_outputs") else [x]


_FLATTENED = op(("Reshape", "_np_reshape", "_npx_reshape"), ANY)
_JOINED = (op("_rnn_param_concat", rest=piece, name="joined") for piece in (_FLATTENED, ANY))


@pattern(op("RNN", ANY, either(*_JOINED), ...))
def _on_separate_weights(found: Found) -> Match | None:
    """Gluon joins a layer's weights into one vector on every call, which ours does not need."""
    node, inner = found.last, found.inner
    pieces = [x.node.inputs[0] if x.node in inner else x for x in found.node("joined").inputs]
    passes = int(node.attrs["num_layers"]) * (1 + node.is_set("bidirectional"))
    inputs = [node.inputs[0], *pieces, *node.inputs[2:]]
    return Match(node.op, node.attrs, inputs) if len(pieces) == 4 * passes else None
