"""Checking that a translated random operator draws from the distribution that MXNet's does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

from mxamp._mxnet import mx
from mxamp.checkpoint.upgrade import current_version
from mxamp.export.axes import Axes
from mxamp.graph.ir import Entry, Graph, Node, typed_variable
from mxamp.graph.running import Program, from_numpy, shapes_of, to_numpy
from mxamp.verify.distributions import Draw, DrawCheck, compare_draws

import numpy

Translate = Callable[[Graph, dict[str, numpy.ndarray], Axes], Draw]


def check_draw(node: Node, parameters: Sequence[numpy.ndarray], translate: Translate) -> DrawCheck:
    """Translate the operator alone, and run it many times on these inputs."""
    inputs = {f"input{number}": values for number, values in enumerate(parameters)}
    variables = [Entry(typed_variable(Node("null", k), v.dtype.name)) for k, v in inputs.items()]
    alone = Node(node.op, node.name, node.attrs, variables)
    heads = [Entry(alone, number) for number in range(1 + node.is_set("get_prob"))]
    graph = Graph(heads, {"mxnet_version": ["int", current_version()]})
    axes = Axes(graph, shapes_of(inputs), dynamic=False)
    return compare_draws(node, _in_mxnet(graph, inputs), translate(graph, inputs, axes))


def _in_mxnet(graph: Graph, inputs: dict[str, numpy.ndarray]) -> Draw:
    # A graph that is run has to have an input, so one without any passes this on.
    idle = Entry(Node("_copy", "idle", {}, [Entry(Node("null", "unused"))]))
    program = Program(Graph([*graph.heads, idle], graph.attrs))
    arrays = {"unused": mx.nd.zeros(1), **{name: from_numpy(x) for name, x in inputs.items()}}
    return lambda: [to_numpy(each) for each in program(arrays)[:-1]]
