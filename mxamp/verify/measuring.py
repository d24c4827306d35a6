"""One run of a model, with its outputs as numpy arrays."""

from __future__ import annotations

from collections.abc import Mapping

from mxamp._mxnet import NDArray, mx
from mxamp.graph.ir import Graph
from mxamp.graph.running import Program, to_numpy

import numpy


def run_once(
    program: Program, graph: Graph, values: Mapping[str, NDArray], training: bool
) -> list[numpy.ndarray]:
    """Train mode works on copies of the running statistics, which it would change."""
    if training:
        statistics = graph.to_symbol().list_auxiliary_states()
        values = {**values, **{name: values[name].copy() for name in statistics}}
    with mx.autograd.pause(train_mode=training):
        outputs = program(values)
    return [to_numpy(each) for each in outputs]
