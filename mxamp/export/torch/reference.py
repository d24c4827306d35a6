"""MXNet's gradients in training mode, as the reference for PyTorch's.

They come from single calls, since a graph gets some wrong, such as that of PReLU's slopes. And they
are in float64: in float32, rounding moves a few values across the kink of a ReLU, and that alone
changes a deep network's gradients by a percent.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import attribute_defaults, call
from mxamp._util.messages import mxnet_cause
from mxamp.casting.control import autocast
from mxamp.checkpoint.deployment import stops_gradient
from mxamp.compiler.rules.faults import last_step
from mxamp.compiler.rules.leaky_relu import as_scaled_elu
from mxamp.compiler.rules.recurrent import one_layer_at_a_time
from mxamp.errors import AmpError
from mxamp.export.axes import Axes
from mxamp.graph.attributes import attribute_text
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.running import from_numpy

import numpy

# MXNet has no float64 kernel for these.
FLOAT32_ONLY = frozenset(
    ("InstanceNorm", "Crop", "LRN", "SoftmaxActivation", "GridGenerator")
).union(
    f"_contrib_interleaved_matmul_{kind}_{step}"
    for kind in ("selfatt", "encdec")
    for step in ("qk", "valatt")
)
# MXNet's gradient of these is zero, though their decompositions have one.
WITHOUT_GRADIENT = ("_contrib_box_decode", "_contrib_box_iou")
_READ_ONLY_SHAPES = ("zeros_like", "ones_like", "shape_array", "size_array", "_contrib_arange_like")
# These compute what the plain operator does, but need float32, sparse arrays or several devices.
_PLAIN = {
    **dict.fromkeys(
        ("BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU"), "BatchNorm"
    ),
    "_contrib_SparseEmbedding": "Embedding",
    "amp_cast": "Cast",
}


def in_float64(values: numpy.ndarray) -> numpy.ndarray:
    return values.astype("float64" if values.dtype == FLOAT32 else values.dtype)


def gradients_in_mxnet(
    graph: Graph,
    axes: Axes,
    values: Mapping[str, numpy.ndarray],
    trained: Collection[str],
    heads: Mapping[int, numpy.ndarray],
) -> dict[str, numpy.ndarray]:
    """`heads` has the gradient of some outputs. Dropout keeps everything."""
    arrays = {name: from_numpy(in_float64(each)) for name, each in values.items()}
    for name in trained:
        arrays[name].attach_grad()
    learning = {node for node in graph.variables if node.name in trained}
    for node in graph.nodes:
        if any(node.inputs[place].node in learning for place in _differentiable(node)):
            learning.add(node)
    types, found = graph.infer_types(), dict[Entry, NDArray]()
    try:
        with autocast(enabled=False):
            for node, outputs in graph.used_outputs().items():
                with (mx.autograd.record if node in learning else mx.autograd.pause)(True):
                    if node.is_variable:
                        results = [arrays[node.name]]
                    else:
                        attrs = _attributes(outputs[0], types[outputs[0]], axes)
                        inputs = [found[entry] for entry in node.inputs]
                        for place in set(range(len(inputs))).difference(_differentiable(node)):
                            inputs[place] = inputs[place].detach()
                        results = _run(node, inputs, attrs)
                found.update({entry: results[entry.output] for entry in outputs})
            if places := [place for place in heads if graph.heads[place].node in learning]:
                with mx.autograd.record():
                    ends = [found[graph.heads[place]] for place in places]
                    parts = [
                        call("elemwise_mul", end, from_numpy(heads[i]))
                        for end, i in zip(ends, places)
                    ]
                found.clear()
                mx.autograd.backward(parts)
            return {name: arrays[name].grad.asnumpy() for name in trained}
    except mx.MXNetError as error:
        raise AmpError(
            f"MXNet cannot compute the original's gradients, so there is nothing to compare "
            f"PyTorch's with: {mxnet_cause(error)}; cut the model before that layer with --until"
        ) from error


def _differentiable(node: Node) -> range:
    """The inputs that get a gradient. MXNet's backward pass can crash on a branch of zeros."""
    if stops_gradient(node) or node.op in (*WITHOUT_GRADIENT, *_READ_ONLY_SHAPES):
        return range(0)
    if node.op in ("slice_like", "broadcast_like", "reshape_like"):
        return range(1)
    is_first_an_index = _PLAIN.get(node.op, node.op) in ("Embedding", "where")
    return range(is_first_an_index, len(node.inputs))


def _attributes(output: Entry, dtype: str, axes: Axes) -> dict[str, Any]:
    node = output.node
    attrs: dict[str, Any] = {k: v for k, v in node.attrs.items() if k not in node.hidden_attrs}
    declared = attribute_defaults(node.op)
    if "dtype" in declared and dtype == FLOAT32 and node.op != "topk":
        attrs["dtype"] = "float64"
    if "ctx" in declared:
        attrs["ctx"] = "cpu(0)"
    if not node.inputs and "shape" in declared:  # a first state leaves its batch size open
        attrs["shape"] = str(axes.shape(output))
    if node.op in ("Dropout", "RNN"):
        attrs["p"] = 0
    if attrs.get("act_type") == "rrelu":
        bounds = (float(str(attribute_text(node, f"{x}_bound"))) for x in ("lower", "upper"))
        attrs = {"act_type": "leaky", "slope": sum(bounds) / 2}
    if node.op in _PLAIN:
        attrs = {key: x for key, x in attrs.items() if key in attribute_defaults(_PLAIN[node.op])}
    return attrs


def _run(node: Node, inputs: Sequence[NDArray], attrs: Mapping[str, Any]) -> list[NDArray]:
    op = _PLAIN.get(node.op, node.op)
    if op in FLOAT32_ONLY:
        inputs = [call("Cast", each, dtype=FLOAT32) for each in inputs]
    if op == "SequenceLast" and len(inputs) == 1:  # its gradient would read lengths that nobody set
        return [last_step(call, inputs, attrs)]
    if op == "amp_multicast":  # it has no float64 kernel, and here all floats are alike
        return list(inputs)
    if attrs.get("act_type") == "selu":  # MXNet's gradient of it is wrong below zero
        return [as_scaled_elu(call, inputs, attrs)]
    if op == "RNN":  # in float64, its gradients are wrong if it has several layers
        return one_layer_at_a_time(call, inputs, {**attrs, "state_outputs": True})
    results: Any = call(op, *inputs, **attrs)
    if node.op == "_contrib_BatchNormWithReLU":
        results = call("relu", results)
    return [
        call("Cast", each, dtype="float64") if dtype_of(each) == FLOAT32 else each
        for each in (results if isinstance(results, list) else [results])
    ]
