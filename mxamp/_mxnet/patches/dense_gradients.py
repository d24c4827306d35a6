"""What `autograd.grad` gets wrong about FullyConnected.

Its oneDNN kernel computes the bias's gradient only with the weight's. And its second derivative
takes the gradient that arrives at the layer for a constant (fully_connected-inl.h), so a gradient
penalty misses all that comes after the first layer. MXNet gives gradients only of leaves, so leaves
of zeros serve as probes:

1. Where a penalty may follow, one is added to the layer's result, and gets the arriving gradient.
2. A pass with `create_graph` adds one to the gradient of each of the layer's operands.
3. A later pass reads from those what the arriving gradient should have got, and gives it that.
"""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Callable, NamedTuple

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches import autograd, leaves
from mxamp._mxnet.patches.autograd import Backward, HeadGradients, has_derivative, recorded_name
from mxamp._mxnet.record import leaves_of
from mxamp._util.runtime import runtime

_MAX_WAITING = 512  # layers in records that no backward pass has freed
# (heads, their gradients, variables, whether to keep the graph) -> the variables' gradients
Differentiate = Callable[[Sequence[NDArray], HeadGradients, Sequence[NDArray], bool], list[NDArray]]


class _Layer(NamedTuple):
    operands: Sequence[NDArray]
    probe: NDArray


class _LayerGradient(NamedTuple):
    operands: Sequence[NDArray]
    probes: dict[int, NDArray]  # by the operand's position
    arriving: NDArray

    def within(self, names: Collection[str]) -> _LayerGradient:
        """A loss may use the gradients of only some of the operands."""
        return self._replace(
            probes={i: x for i, x in self.probes.items() if recorded_name(x) in names}
        )


@dataclass
class _Record:
    """Layers and their gradients go by the name of a probe, and are in the order of the layers."""

    layers: OrderedDict[str, _Layer] = field(default_factory=OrderedDict)
    gradients: OrderedDict[str, _LayerGradient] = field(default_factory=OrderedDict)
    # The numbers of the operators that passes through layers without a probe have recorded.
    unrepaired: list[range] = field(default_factory=list)

    def close(self) -> None:
        for each in (self.layers, self.gradients, self.unrepaired):
            each.clear()


_record = runtime.process_state(_Record)


def with_probe(operands: Sequence[NDArray], result: NDArray) -> NDArray:
    """The result of a recorded FullyConnected, ready for a second derivative."""
    probe = _new_probe(result)
    _note(_record.layers, probe, _Layer(operands, probe))
    return call("elemwise_add", result, probe)


def _new_probe(like: NDArray) -> NDArray:
    with mx.autograd.pause():
        probe = call("zeros_like", like)
        mx.autograd.mark_variables([probe], [call("zeros_like", like)])
    return probe


def _note(notes: OrderedDict[str, Any], probe: NDArray, note: object) -> None:
    notes[str(recorded_name(probe))] = note
    if len(notes) > _MAX_WAITING:
        notes.popitem(last=False)


def _run_pass(
    differentiate: Differentiate,
    backward: Backward,
    variables: Sequence[NDArray],
    head_gradients: HeadGradients,
    keeps_graph: bool,
) -> list[NDArray]:
    heads, given = list(backward.heads), list(head_gradients)
    if not (variables or _record.layers or _record.gradients or _record.unrepaired):
        return differentiate(heads, given, (), keeps_graph)
    _refuse_unrepaired(heads)
    names = {name for each in backward.inputs for name in each}
    reached = {key: y for key, x in _record.gradients.items() if (y := x.within(names)).probes}
    for gradient in reached.values():
        found = differentiate(heads, given, list(gradient.probes.values()), True)
        heads.append(gradient.arriving)
        given.append(_missing_term(gradient, found))
    wanted = [*variables, *_weights_beside(variables, names)]
    if backward.creates_graph:
        return _with_graph(differentiate, heads, given, wanted, names)[: len(variables)]
    found = differentiate(heads, given, wanted, keeps_graph)
    for name in () if keeps_graph else {*names, *reached}:
        _record.layers.pop(name, None)
        _record.gradients.pop(name, None)
    return found[: len(variables)]


def _weights_beside(variables: Sequence[NDArray], names: Collection[str]) -> list[NDArray]:
    """The matrices in the record that a vector among `variables` may be the bias of."""
    if not (lengths := {len(x) for x in variables if x.ndim == 1}):
        return []
    others = autograd.with_gradient_arrays(names) - {
        *map(recorded_name, variables),
        *_record.layers,
    }
    return [x for x in leaves.marked_arrays(others) if x.ndim == 2 and len(x) in lengths]


def _with_graph(
    differentiate: Differentiate,
    heads: Sequence[NDArray],
    given: HeadGradients,
    wanted: Sequence[NDArray],
    names: Collection[str],
) -> list[NDArray]:
    layers = [layer for name, layer in _record.layers.items() if name in names]
    dense = {x["name"] for head in heads for x in _nodes(head) if x["op"] == "FullyConnected"}
    first, wanted_names = autograd.next_operator_number(), set(map(recorded_name, wanted))
    probes, more = [], []
    with mx.autograd.record(mx.autograd.is_training()):
        for layer in layers:
            reached = (i for i, x in enumerate(layer.operands) if leaves_of(x) & wanted_names)
            probes.append({i: _new_probe(layer.operands[i]) for i in reached})
            more += [_adding_to_gradient(layer.operands[i], x) for i, x in probes[-1].items()]
    arriving = [layer.probe for layer in layers]
    found = differentiate(
        [*heads, *more], [*given, *(None for _ in more)], [*wanted, *arriving], True
    )
    for layer, own, gradient in zip(layers, probes, found[len(wanted) :]):
        if own and has_derivative(gradient):
            _note(_record.gradients, own[min(own)], _LayerGradient(layer.operands, own, gradient))
    if len(dense) > len(layers):
        _record.unrepaired.append(range(first, autograd.next_operator_number()))
        del _record.unrepaired[:-_MAX_WAITING]
    return found


def _adding_to_gradient(operand: NDArray, probe: NDArray) -> NDArray:
    """A head that adds exp(probe) - 1 to the gradient of `operand`, and has a second derivative."""
    zero = call("elemwise_add", operand, call("negative", operand.detach()))
    shifted = call("exp", call("elemwise_add", zero, probe))
    return call("elemwise_add", shifted, call("negative", call("exp", zero)))


def _missing_term(gradient: _LayerGradient, found: Sequence[NDArray]) -> NDArray:
    """The layer is linear in each operand, so each term is the layer with one of them replaced."""
    data, weight = gradient.operands[:2]
    settings: dict[str, Any] = {"num_hidden": len(weight), "flatten": gradient.arriving.ndim == 2}
    with mx.autograd.pause(train_mode=True):  # in predict mode, oneDNN would reorder the weight
        terms = [call("zeros_like", gradient.arriving)]
        for position, x in zip(gradient.probes, found):
            pair = (x, weight) if position == 0 else (data, x)
            terms.append(
                x if position == 2 else call("FullyConnected", *pair, no_bias=True, **settings)
            )
        return reduce(lambda a, b: call("broadcast_add", a, b), terms)


def _refuse_unrepaired(heads: Sequence[NDArray]) -> None:
    for head in heads if _record.unrepaired else ():
        learnt: set[int] = set()
        for place, node in enumerate(_nodes(head)):
            sources = [source[0] for source in node["inputs"]]
            if autograd.has_gradient_array(node["name"]) or not learnt.isdisjoint(sources):
                learnt.add(place)
            if node["op"] == "_backward_FullyConnected" and sources[0] in learnt:
                number = int(node["name"].removeprefix("node_"))
                if any(number in numbers for numbers in _record.unrepaired):
                    raise autograd.SecondDerivativeError(
                        "MXNet's second derivative of a dense layer, as in a gradient penalty, "
                        "leaves out the layers after it. For mxamp to add them, call attach_grad() "
                        "on the network's input after mxamp.init, do not hybridize the layers, and "
                        "exclude them from low precision. MXNet's recurrent cells have none."
                    )


def _nodes(head: NDArray) -> list[dict[str, Any]]:
    return list(json.loads(mx.autograd.get_symbol(head).tojson())["nodes"])


autograd.set_repair(_run_pass)
