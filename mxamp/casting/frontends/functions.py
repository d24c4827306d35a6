"""`autograd.Function`, whose `backward` MXNet calls later and on a thread of its own."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.dtypes import FLOAT32, LOW, dtype_of
from mxamp._mxnet.operators import call
from mxamp._mxnet.record import map_outputs
from mxamp.casting import loss_layers, scope
from mxamp.casting.frontends.array_casts import cast_array
from mxamp.compiler.backends import backends_for
from mxamp.compiler.lowering import stored


def call_function(
    hooks_held: Callable[[], AbstractContextManager[None]],
    plain: Callable[..., Any],
    function: Any,
    *inputs: NDArray,
) -> Any:
    thread, policy = scope.thread, scope.policy_for_owner()
    if policy is None and not (thread.scopes or scope.process.policy):
        return plain(function, *inputs)
    if policy is not None:  # MXNet adds a Function's gradients wrongly, and a cast's rightly
        inputs = tuple(map(_widened, inputs))
    # An unedited script's `backward` gets the true gradient, which float16 could not hold.
    sees_truth = scope.process.is_automatic and mx.autograd.is_recording()
    backward_scope = scope.Scope(scope.WIDENING if sees_truth else policy, False)
    outer, exclusions, own_backward = thread.owner, thread.exclusions, function.backward
    owner = outer._replace(is_model=True) if policy else outer

    def backward(*gradients: NDArray) -> Any:
        before = thread.scopes, thread.owner, thread.exclusions
        thread.scopes, thread.owner, thread.exclusions = [backward_scope], owner, exclusions
        try:
            with hooks_held():
                return own_backward(*gradients)
        finally:
            thread.scopes, thread.owner, thread.exclusions = before

    if mx.autograd.is_recording():
        function.backward = backward
    try:
        thread.owner = owner
        if sees_truth:
            return loss_layers.with_true_gradients(lambda given: plain(function, *given), inputs)
        return map_outputs(_with_plain_gradient, plain(function, *inputs))
    finally:
        thread.owner = outer


def _with_plain_gradient(array: NDArray) -> NDArray:
    """Given a gradient in oneDNN's layout, a Function would read a copy of it that is freed."""
    is_image = array.ndim >= 3 and dtype_of(array) == FLOAT32 and mx.autograd.is_recording()
    return call("_mul_scalar", array, scalar=1) if is_image else array


def _widened(array: NDArray) -> NDArray:
    if not isinstance(array, mx.nd.NDArray) or dtype_of(array) not in LOW:
        return array
    return cast_array(backends_for(array.context).float16, array, stored(FLOAT32))
