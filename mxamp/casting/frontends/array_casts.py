"""Casting an array, in a way that its gradient survives."""

from __future__ import annotations

from functools import cache
from typing import Any, Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import (
    converted,
    is_sparse,
    run_steps,
    same_kind,
    scaled,
)
from mxamp._mxnet.dtypes import FLOAT32, LOW, dtype_of
from mxamp._mxnet.operators import call
from mxamp.casting import scope
from mxamp.casting.frontends import owners
from mxamp.casting.frontends.shared_weights import for_this_use
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.lowering import ValueType, stored
from mxamp.compiler.passes.gradient_sums import can_add
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.kernels.operators import NATIVE_PREFIX


def cast_array(
    backend: Backend, array: NDArray, want: ValueType | None, before_native: bool = False
) -> NDArray:
    if want is None:
        return array
    dtype = dtype_of(array)
    steps = backend.steps(stored(dtype), want)
    if steps and is_sparse(array):
        return scaled(array, 1.0, want.storage)
    if steps and array.size == 0:
        return converted(array, want.storage)
    if (steps or before_native) and mx.autograd.is_recording():
        has_sparse_gradient = is_sparse(array.grad)
        if has_sparse_gradient:  # only MXNet's own casts take one
            steps = backend.portable().steps(stored(dtype), want)
        first_can_add = can_add(steps[0][0]) if steps else not before_native
        if not first_can_add and (has_sparse_gradient or owners.may_accumulate(array)):
            steps = [("Cast", {"dtype": dtype}), *steps]  # it does the adding for the others
    if not steps:
        return array
    # No gradient of a native operator is known to be zero, and a bare Cast allows `create_graph`.
    only_adds = before_native and steps == [("Cast", {"dtype": FLOAT32})] and dtype == FLOAT32
    if mx.autograd.is_recording() and not (only_adds or steps[-1][0].startswith(NATIVE_PREFIX)):
        result = as_one_operator(tuple((op, *attrs.items()) for op, attrs in steps))(array)
        return same_kind(result, array)
    return run_steps(array, steps)


@cache
def as_one_operator(steps: tuple[tuple[Any, ...], ...]) -> Any:
    """MXNet crashes when a recorded Cast gets a gradient known to be zero, as below BlockGrad.

    It then reads an input that it did not keep. A CachedOp takes no such short cut.
    """
    entry = Entry(Node("null", "data"))
    for number, (op, *attrs) in enumerate(steps):
        entry = Entry(Node(op, f"step{number}", dict(attrs), [entry]))
    empty_graph = Graph.from_symbol(mx.sym.var("data"))  # has the version, which loading needs
    graph = mx.nd.CachedOp(Graph([entry], empty_graph.attrs).to_symbol(), [("inline_limit", 0)])

    def run(array: NDArray) -> Any:
        # An array in shared or pinned memory breaks a graph's backward pass, for later calls too.
        # A Cast's result is in ordinary memory, and its backward pass can add to a gradient.
        is_elsewhere = array.context.device_type in ("cpu_shared", "cpu_pinned")
        return graph(call("Cast", array, dtype=dtype_of(array)) if is_elsewhere else array)

    return run


def shared_weight(backend: Backend, array: NDArray) -> NDArray:
    if dtype_of(array) not in LOW or is_sparse(array) or array.grad is None:
        return array
    return for_this_use(array, lambda weight: cast_array(backend, weight, stored(FLOAT32)))


def attach_grad(
    plain: Callable[..., None], array: NDArray, grad_req: str = "write", *args: Any, **kwargs: Any
) -> None:
    plain(array, grad_req, *args, **kwargs)
    scope.process.has_attached_gradients = True
    # MXNet has made the gradient with `zeros_like`, which hands Python float32 for bfloat16.
    if dtype_of(array) == "bfloat16" and not is_sparse(array.grad):
        with mx.autograd.pause():
            mx.autograd.mark_variables([array], [call("zeros_like", array)], grad_req)
