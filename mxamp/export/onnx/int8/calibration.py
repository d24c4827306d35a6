"""Choosing the kind of quantization, and the samples that set its ranges."""

from __future__ import annotations

import math

from mxamp._mxnet import NDArray
from mxamp.export.axes import Axes
from mxamp.export.onnx.int8.quantizer import Method
from mxamp.graph.ir import Entry, Graph
from mxamp.graph.running import to_numpy
from mxamp.verify.batching import batch_on_cpu
from mxamp.verify.samples import Samples

import numpy

FEWEST_TO_SPLIT = 16


def method_for(graph: Graph, axes: Axes) -> Method:
    """Static if convolutions do most of the work, since onnxruntime's dynamic ones are slow.

    Dense and recurrent layers are better off with the range of each call's own input.
    """
    work = dict.fromkeys(("Convolution", "FullyConnected", "RNN"), 0)
    for node in graph.nodes:
        op, entries = node.op.removesuffix("_v1"), [Entry(node), *node.inputs[1:2]]
        if op in work and all(map(axes.is_known, entries)):
            output, weight = map(axes.shape, entries)
            places = math.prod(output) // output[1 if op == "Convolution" else -1]
            work[op] += places * math.prod(weight)
    return "static" if work.pop("Convolution") > sum(work.values()) else "dynamic"


def halves(samples: Samples, axes: Axes) -> tuple[Samples, Samples] | None:
    """Every other sample, and the rest. None if there are too few."""
    parts: list[list[dict[str, NDArray]]] = [[], []]
    counts = [0, 0]
    places = batch_axes(axes)
    for number, batch in enumerate(samples.batches):
        if not places:  # the batch size is built in
            parts[number % 2].append(batch)
            counts[number % 2] += len(batch[samples.model.inputs[0]])
            continue
        start, length = sum(counts), next(batch[k].shape[axis] for k, axis in places.items())
        for side in range(2):
            if rows := range((start + side) % 2, length, 2):
                parts[side].append(
                    batch_on_cpu(samples.model, rows_of(samples, number, places, rows))
                )
                counts[side] += len(rows)
    if sum(counts) < FEWEST_TO_SPLIT or not all(counts):
        return None
    first, second = (samples._replace(batches=x, size=n) for x, n in zip(parts, counts))
    return first, second


def batch_axes(axes: Axes) -> dict[str, int]:
    """For each input that has one. Empty if the batch size is not free."""
    return next((dict(each.axes) for each in axes.dimensions if each.name == "batch"), {})


def rows_of(
    samples: Samples, number: int, places: dict[str, int], rows: range
) -> dict[str, numpy.ndarray]:
    arrays = {name: to_numpy(samples.batches[number][name]) for name in samples.model.inputs}
    return {k: v.take(rows, places[k]) if k in places else v for k, v in arrays.items()}
