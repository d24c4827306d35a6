"""Casting the executors of a Module. The Module keeps its own symbol, and saves that."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Callable

from mxamp._mxnet.dtypes import name_of
from mxamp.casting import own_gradient, scope
from mxamp.casting.blocks import cast_for_shapes
from mxamp.casting.graph import Graph, Node
from mxamp.casting.graph_pass import Options
from mxamp.casting.lowering import lowering_for
from mxamp.casting.policy import Policy

_thread = threading.local()


@contextmanager
def scaling_gradients() -> Iterator[None]:
    """Executors bound in this block get the variable that scales their loss layers' gradients."""
    _thread.scaling = True
    try:
        yield
    finally:
        _thread.scaling = False


def self_driven_layers(graph: Graph) -> list[Node]:
    """Loss layers, and Custom outputs: under `Module.fit` nothing else gives those a gradient."""
    custom = [head.node for head in graph.heads if head.node.op == "Custom"]
    return list(dict.fromkeys(own_gradient.loss_layers(graph) + custom))


def bind_executor(group: Any, inputs: Sequence[Any], bind: Callable[[], Any]) -> Any:
    policy = scope.current_policy()
    if policy is None:
        return bind()
    symbol = group.symbol
    graph = _cast(group, inputs, policy)
    if getattr(_thread, "scaling", False) and (layers := self_driven_layers(graph)):
        graph = own_gradient.scale_gradients(graph, layers)
    group.symbol = graph.to_symbol()
    group.arg_names = group.symbol.list_arguments()
    group.grad_req[own_gradient.SCALE_VARIABLE] = "null"
    try:
        executor = bind()
    finally:
        group.symbol = symbol
    if own_gradient.SCALE_VARIABLE in executor.arg_dict:
        own_gradient.fill(executor.arg_dict[own_gradient.SCALE_VARIABLE], 1.0)
    return executor


def _cast(group: Any, inputs: Sequence[Any], policy: Policy) -> Graph:
    symbol, graph = group.symbol, Graph.from_symbol(group.symbol)
    shapes = {desc.name: desc.shape for desc in inputs}
    dtypes = {desc.name: name_of(desc.dtype) for desc in inputs}
    # Shapes and types cannot be inferred backwards through a cast, so parameters get theirs now.
    names = symbol.list_arguments() + symbol.list_auxiliary_states()
    arg_shapes, _, aux_shapes = symbol.infer_shape(**shapes)
    arg_types, _, aux_types = symbol.infer_type_partial(**{d.name: d.dtype for d in inputs})
    found = zip(names, (arg_types or []) + (aux_types or []))
    dtypes.update({name: name_of(dtype) for name, dtype in found if dtype is not None})
    fixed = dict(zip(names, (arg_shapes or []) + (aux_shapes or [])))
    pinned = {*group.param_names, *group.aux_names, *group.state_names}
    for variable in graph.variables:
        if variable.name in fixed and variable.name in pinned:
            variable.attrs["__shape__"] = str(fixed[variable.name])
    options = Options(
        policy,
        lowering_for(group.contexts[0], policy),
        dtypes,
        accumulating={name for name, req in group.grad_req.items() if req == "add"},
    )
    return cast_for_shapes(graph, options, shapes)
