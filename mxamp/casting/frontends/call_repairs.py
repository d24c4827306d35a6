"""What a single call needs around it, whatever precision the rules give it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import fill_zeros, is_sparse
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import Invocation, Run, call
from mxamp._mxnet.patches import dense_gradients
from mxamp.casting import loss_layers, scope
from mxamp.casting.frontends import owners, weights
from mxamp.compiler import table
from mxamp.compiler.policy import Policy


class Request(NamedTuple):
    policy: Policy | None
    invocation: Invocation
    inputs: Sequence[NDArray]
    out: Any
    run: Run  # MXNet's own operator, which is given the inputs after their casts

    @property
    def is_recorded(self) -> bool:
        return self.out is None and bool(mx.autograd.is_recording())


# It is given a function that takes a request's fields, and goes on with the call.
CallRepair = Callable[[Callable[..., Any], Request], Any]
CALL_REPAIRS: dict[str, CallRepair] = {}


def _around(*ops: str) -> Callable[[CallRepair], CallRepair]:
    """A later repair of the same operator runs inside the earlier one."""

    def enter(inner: CallRepair) -> CallRepair:
        for op in ops:
            outer = CALL_REPAIRS.get(op)
            CALL_REPAIRS[op] = partial(_nested, outer, inner) if outer else inner
        return inner

    return enter


def _nested(
    outer: CallRepair, inner: CallRepair, proceed: Callable[..., Any], request: Request
) -> Any:
    return outer(lambda *fields: inner(proceed, Request(*fields)), request)


@_around(*table.CANNOT_ADD, *table.HANDS_GRADIENT_ON)
def _adding_for_it(proceed: Callable[..., Any], request: Request) -> Any:
    """A copy adds to the gradient of an input, where this operator would overwrite it."""
    policy, invocation, inputs, out, run = request
    is_at_risk = invocation.op in table.CANNOT_ADD or any(x.grad is not None for x in inputs)
    if is_at_risk and request.is_recorded:
        inputs = list(map(_private, inputs))
    return proceed(policy, invocation, inputs, out, run)


def _private(array: NDArray) -> NDArray:
    is_dense = not (is_sparse(array) or is_sparse(array.grad))
    is_plain = is_dense and dtype_of(array) in (FLOAT32, "float64")
    return call("_copy", array) if is_plain and owners.may_accumulate(array) else array


@_around(*table.LOSS_LAYERS)
def _with_scaled_gradient(proceed: Callable[..., Any], request: Request) -> Any:
    def run(inputs: Sequence[NDArray], out: Any) -> Any:
        with loss_layers.scale_buffer(inputs[0].context) as buffer:
            scaled = loss_layers.by_buffer("broadcast_mul", inputs[0], buffer)
            return request.run([scaled, *inputs[1:]], out)

    return proceed(*request._replace(run=run if mx.autograd.is_recording() else request.run))


@_around("Custom")
def _with_true_gradients(proceed: Callable[..., Any], request: Request) -> Any:
    def run(inputs: Sequence[NDArray], out: None) -> Any:
        return loss_layers.with_true_gradients(lambda given: request.run(given, None), inputs)

    return proceed(*request._replace(run=run if request.is_recorded else request.run))


@_around("FullyConnected")
def _ready_for_a_penalty(proceed: Callable[..., Any], request: Request) -> Any:
    result = proceed(*request)
    is_followed = scope.process.has_attached_gradients and request.is_recorded
    if is_followed and weights.may_get_a_penalty(request.inputs, result):
        return dense_gradients.with_probe(request.inputs, result)
    return result


@_around("dot", "_np_dot")
def _squared_norm_in_float32(proceed: Callable[..., Any], request: Request) -> Any:
    """Gradient clipping computes one so."""
    first, second = request.inputs
    if request.policy and first is second and first.ndim == 1:
        request = request._replace(policy=scope.WIDENING)
    return proceed(*request)


@_around("reset_arrays")
def _zeroing_bfloat16(proceed: Callable[..., Any], request: Request) -> Any:
    """This is Gluon's zero_grad, whose operator knows no bfloat16."""
    if all(dtype_of(array) != "bfloat16" for array in request.inputs):
        return proceed(*request)
    for array in request.inputs:
        fill_zeros(array)
    return []
