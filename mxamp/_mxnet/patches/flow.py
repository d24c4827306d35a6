"""Hooks that show values passing from one array to another, and leaving and entering MXNet."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, Callable, Protocol

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.operators import name_of_handle
from mxamp._mxnet.patches.autograd import borrowed
from mxamp._mxnet.record import as_outputs_of_one_operator
from mxamp._util.runtime import Replacement

import numpy

CACHED_GRAPH = "CachedOp"  # stands for the operator's name when a hybridized block runs
Run = Callable[[Sequence[NDArray]], Any]
_LIB = mx.base._LIB


class Follower(Protocol):
    """It sees the program's calls, but not its own, nor those that other hooks make."""

    is_following: bool  # it wants to see operators and transfers
    expects_imports: bool  # it wants to see transfers in any case

    def computing(
        self, op: str, inputs: Sequence[NDArray], attrs: Mapping[str, Any], out: Any, run: Run
    ) -> Any:
        """Returns `run(inputs)`."""

    def exported(self, array: NDArray) -> None:
        """Its values have gone to numpy, a pickle or a file."""

    def imported(self, array: NDArray) -> None:
        """Its values have come from numpy, a pickle or a file."""


def flow_replacements(follower: Follower) -> list[Replacement]:
    return [*_computation_hooks(follower), *_transfer_hooks(follower)]


def position_in(whole: NDArray, view: NDArray) -> int:
    """The flat index in a dense array at which one of its views begins."""
    start, found = ctypes.c_void_p(), ctypes.c_void_p()
    for array, address in ((whole, start), (view, found)):
        mx.base.check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    return ((found.value or 0) - (start.value or 0)) // numpy.dtype(whole.dtype).itemsize


def _unfollowed(function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


def _is_inside_follower() -> bool:
    """This reads the stack, since an interrupt could leave a flag set for ever."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _unfollowed.__code__:
        frame = frame.f_back
    return frame is not None


def _computation_hooks(follower: Follower) -> list[Replacement]:
    register = sys.modules["mxnet.ndarray.register"]
    numpy_api = sys.modules["mxnet.ndarray.numpy._op"]._api_internal
    plain_invoke, plain_tensordot = register._imperative_invoke, numpy_api.tensordot
    plain_graph = mx.nd.CachedOp.__call__

    def invoke(
        handle: int, inputs: Any, keys: Any, values: Any, out: Any, is_numpy: bool, gives_list: bool
    ) -> Any:
        if not follower.is_following or _is_inside_follower():
            return plain_invoke(handle, inputs, keys, values, out, is_numpy, gives_list)
        result = _unfollowed(
            follower.computing,
            *(name_of_handle(handle), inputs, dict(zip(keys, values)), out),
            lambda given: plain_invoke(handle, given, keys, values, out, is_numpy, gives_list),
        )
        return (
            as_outputs_of_one_operator(result) if type(result) is list and out is None else result
        )

    def tensordot(a: NDArray, b: NDArray, axes: Any) -> Any:
        if not follower.is_following or _is_inside_follower():
            return plain_tensordot(a, b, axes)
        return _unfollowed(
            follower.computing,
            *("_npi_tensordot", [a, b], {}, None),
            lambda given: plain_tensordot(*given, axes),
        )

    def run_graph(graph: object, *inputs: NDArray, **options: Any) -> Any:
        if not follower.is_following or _is_inside_follower():
            return plain_graph(graph, *inputs, **options)
        return _unfollowed(
            follower.computing,
            *(CACHED_GRAPH, inputs, {}, options.get("out")),
            lambda given: plain_graph(graph, *given, **options),
        )

    return [
        (register, "_imperative_invoke", invoke),
        (numpy_api, "tensordot", tensordot),
        (mx.nd.CachedOp, "__call__", run_graph),
    ]


def _transfer_hooks(follower: Follower) -> list[Replacement]:
    def hook(
        name: str, tell: Callable[[NDArray], None], handles: Callable[..., Sequence[int]]
    ) -> Replacement:
        """`handles` finds the arrays among the C function's arguments, once it has returned."""
        plain = getattr(_LIB, name)

        def function(*arguments: object) -> int:
            failed: int = plain(*arguments)
            is_wanted = follower.is_following or follower.expects_imports
            if is_wanted and not (failed or _is_inside_follower()):
                for address in handles(*arguments):
                    _unfollowed(tell, borrowed(address))
            return failed

        return _LIB, name, function

    def first(handle: Any, *_: object) -> list[int]:
        return [handle.value]

    def last_result(*arguments: Any) -> list[int]:
        return [arguments[-1]._obj.value]

    return [
        hook("MXNDArraySyncCopyToCPU", follower.exported, first),
        hook("MXNDArraySaveRawBytes", follower.exported, first),
        hook("MXNDArrayToDLPack", follower.exported, first),
        hook("MXNDArraySave", follower.exported, lambda path, count, handles, keys: handles),
        hook("MXNDArraySyncCopyFromCPU", follower.imported, first),
        hook("MXNDArrayLoadFromRawBytes", follower.imported, last_result),
        hook("MXNDArrayFromDLPackEx", follower.imported, last_result),
        hook(
            "MXNDArrayLoad", follower.imported, lambda _, n, found, *r: found._obj[: n._obj.value]
        ),
    ]
