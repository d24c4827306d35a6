"""Running an exported model at another size than that of the samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, NamedTuple, TypedDict

from mxamp.errors import AmpError
from mxamp.export.axes import Axes, Dimension
from mxamp.graph.ir import Graph
from mxamp.graph.running import shapes_of, to_numpy
from mxamp.verify.batching import batch_on_cpu
from mxamp.verify.comparison import Comparison, OutputResult, Runner
from mxamp.verify.samples import Samples

import numpy


class Trial(NamedTuple):
    """A run with one dimension at its other extent."""

    dimension: Dimension
    error: float
    passed: bool


class ParameterCheck(TypedDict):
    name: str  # in the state dict
    source: str | None  # MXNet's name
    trainable: bool
    gradient_error: float | None


def axes_of(graph: Graph, samples: Samples, dynamic: bool = True) -> Axes:
    model, shapes = samples.model, shapes_of(samples.batches[0])
    return Axes(graph, {name: shapes[name] for name in model.inputs}, model.read_labels, dynamic)


def tried(
    samples: Samples,
    dimension: Dimension,
    whole: Runner,
    probe: Runner,
    tolerance: float,
    rounding: Callable[[Comparison], float] = lambda _: 0.0,
) -> Trial | None:
    """None if MXNet itself refuses that size, or a block's code makes another graph for it.

    `rounding` gives the error that low precision alone has on the new data. The search saw other
    data, so that is no fault of the translation.
    """
    model = samples.model
    arrays = {name: to_numpy(samples.batches[0][name]) for name in model.inputs}
    for name, axis in dimension.axes:
        arrays[name] = numpy.take(arrays[name], range(dimension.other), axis, mode="wrap")
    if model.holds_for is not None and not model.holds_for(arrays):
        return None
    try:
        comparison = Comparison(samples._replace(batches=[batch_on_cpu(model, arrays)]))
    except AmpError:
        return None
    try:
        error = worst(comparison.outputs_in(whole, probe, tolerance))
    except AmpError:
        return Trial(dimension, numpy.inf, False)
    return Trial(dimension, error, error <= tolerance or error - rounding(comparison) <= tolerance)


def worst(outputs: Sequence[OutputResult]) -> float:
    return max(each["error"] for each in outputs)
