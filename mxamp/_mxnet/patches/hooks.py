"""The hooks through which mxamp casts. All are reversible; autograd.py has the others.

There are three ways into MXNet's back end: an operator call, a hybridized block's cached graph,
and binding a Module. Each gets a hook, and `np.tensordot` a fourth since it bypasses the first.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial, wraps
from types import FrameType
from typing import Any, Callable, NamedTuple

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.operators import Run, handle_of, invocation_of
from mxamp._mxnet.record import as_outputs_of_one_operator
from mxamp._util.runtime import Replacement

_TRACE_CODE = mx.gluon.HybridBlock._get_graph.__code__


class Handlers(NamedTuple):
    # (invocation, inputs, out, run) -> outputs, where run(inputs, out) is MXNet's call
    operator: Callable[..., Any]
    # (block, its CachedOp, inputs) -> outputs
    cached_graph: Callable[[Any, Any, Sequence[NDArray]], Any]
    # (executor group, device index, inputs' descriptions, shared group, MXNet's bind) -> executor
    bind: Callable[[Any, int, list[Any], Any, Callable[[], Any]], Any]


class _StandIn(tuple[Any, Any, Any]):
    """A handler, a block and its CachedOp. Gluon asks for one three times in each call."""

    __slots__ = ()

    def __call__(self, *arrays: NDArray, **options: object) -> Any:
        handler, block, plain = self
        return plain(*arrays, **options) if options else handler(block, plain, arrays)

    def __getattr__(self, name: str) -> Any:
        return getattr(self[2], name)


def block_being_traced() -> Any:
    """The block whose graph this thread is building, if any."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _TRACE_CODE:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def name_given_to_operator() -> tuple[str | None, str]:
    """For the operator call being handled: its `name=`, which MXNet drops, and its function's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals is not globals():
        frame = frame.f_back
    while frame is not None and frame.f_globals["__name__"].startswith("mxamp."):
        frame = frame.f_back  # past the hooks that lie above this one
    return (frame.f_locals.get("name"), frame.f_code.co_name) if frame else (None, "")


def around(owner: type, name: str, handler: Callable[..., object]) -> Replacement:
    """Calls of this method go to `handler(the plain method, self, ...)`."""
    plain = getattr(owner, name)

    @wraps(plain)
    def method(*args: object, **kwargs: object) -> object:
        return handler(plain, *args, **kwargs)

    return owner, name, method


def _quick_check(register: object, is_numpy: bool) -> Replacement:
    """MXNet's check of an operator's arrays runs an import, which takes as long as our hook."""
    name = f"_verify_all_{'np' if is_numpy else 'legacy'}_ndarrays"
    plain, usual = getattr(register, name), mx.np.ndarray if is_numpy else mx.nd.NDArray

    def check(op: str, function: str, inputs: Sequence[object], out: object) -> object:
        for array in inputs:
            if type(array) is not usual:
                return plain(op, function, inputs, out)
        return None if out is None else plain(op, function, inputs, out)

    return register, name, check


def hook_replacements(handlers: Handlers) -> list[Replacement]:
    register = sys.modules["mxnet.ndarray.register"]
    numpy_api = sys.modules["mxnet.ndarray.numpy._op"]._api_internal
    group_class = mx.mod.executor_group.DataParallelExecutorGroup
    plain_invoke, plain_tensordot = register._imperative_invoke, numpy_api.tensordot
    run_operator, plain_bind = handlers.operator, group_class._bind_ith_exec
    is_lowest_hook = plain_invoke is mx.nd._internal._imperative_invoke
    product = invocation_of(handle_of("_npi_tensordot_int_axes"), ["axes"], [1], True, False)

    def invoke(
        handle: int, inputs: Any, keys: Any, values: Any, out: Any, is_numpy: bool, gives_list: bool
    ) -> Any:
        invocation = invocation_of(handle, keys, values, is_numpy, gives_list)
        run: Run = invocation.run
        if not is_lowest_hook:
            run = partial(through_other_hook, handle, keys, values, is_numpy, gives_list)
        result = run_operator(invocation, inputs, out, run)
        is_several = type(result) is list and out is None
        return as_outputs_of_one_operator(result) if is_several else result

    def through_other_hook(*arguments: Any) -> Any:
        handle, keys, values, is_numpy, gives_list, inputs, out = arguments
        return plain_invoke(handle, inputs, keys, values, out, is_numpy, gives_list)

    def tensordot(a: NDArray, b: NDArray, axes: Any) -> NDArray:
        def run(inputs: Sequence[NDArray], out: None) -> NDArray:
            return plain_tensordot(*inputs, axes)

        return run_operator(product, [a, b], None, run)

    # A property leaves each block's own attribute in place, so removing it restores everything.
    def get_cached_op(block: Any) -> Any:
        try:
            plain = block.__dict__["_cached_op"]
        except KeyError:
            raise AttributeError("_cached_op") from None
        return None if plain is None else _StandIn((handlers.cached_graph, block, plain))

    def set_cached_op(block: Any, value: Any) -> None:
        vars(block)["_cached_op"] = value[2] if type(value) is _StandIn else value

    def bind(group: Any, index: int, data: list[Any], labels: Any, shared: Any) -> Any:
        inputs = [*data, *(labels or ())]
        return handlers.bind(
            group, index, inputs, shared, lambda: plain_bind(group, index, data, labels, shared)
        )

    return [
        (register, "_imperative_invoke", invoke),
        *(_quick_check(register, is_numpy) for is_numpy in (False, True)),
        (numpy_api, "tensordot", tensordot),
        (mx.gluon.HybridBlock, "_cached_op", property(get_cached_op, set_cached_op)),
        (group_class, "_bind_ith_exec", bind),
    ]
