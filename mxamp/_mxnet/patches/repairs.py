"""Repairs of faults in MXNet's Python, and of calls that do not wait for its engine."""

from __future__ import annotations

import ctypes
from typing import Any, Callable

from mxamp._mxnet import mx
from mxamp._mxnet.arrays import is_sparse, use_plain_layout
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches import waits
from mxamp._mxnet.patches.autograd import borrowed, copied_handle
from mxamp._mxnet.patches.hooks import around
from mxamp._util.runtime import Patch, Replacement, runtime

_LIB = mx.base._LIB
_NULL, _WRITE, _ADD = (mx.nd.ndarray._GRAD_REQ_MAP[x] for x in ("null", "write", "add"))


def _replacements() -> list[Replacement]:
    return [
        _honouring_requests(),
        _copying_into_any_layout(),
        _saving_finished_arrays(),
        around(mx.mod.Module, "_sync_params_from_devices", _after_backward_passes),
        around(mx.gluon.Parameter, "_reduce", _after_backward_passes),
    ]


def _honouring_requests() -> Replacement:
    """A Function stops at the first input that needs no gradient, and ignores a request to add."""
    make_callback = mx.autograd.Function._bwd_functype

    def repaired(backward: Callable[..., bool]) -> Any:
        def entry(heads: int, count: int, addresses: Any, requests: Any, *rest: object) -> bool:
            given, stand_ins = addresses[: heads + count], {}
            for i in (i for i in range(count) if requests[i] in (_NULL, _ADD)):
                gradient = mx.nd.NDArray(ctypes.c_void_p(given[heads + i]))  # it owns the handle
                stand_ins[i] = gradient, call("zeros_like", gradient)
                given[heads + i] = copied_handle(stand_ins[i][1].handle.value)
            succeeded = backward(heads, count, given, [_WRITE] * count, *rest)
            for i, (gradient, term) in stand_ins.items():
                if succeeded and requests[i] == _ADD:
                    call("elemwise_add", gradient, term, out=gradient)
            return succeeded

        return make_callback(entry)

    return mx.autograd.Function, "_bwd_functype", staticmethod(repaired)


def _copying_into_any_layout() -> Replacement:
    """Inference queues a weight's reordering while it runs, so one wait does not cover that."""
    plain = _LIB.MXNDArraySyncCopyFromCPU

    def copy_from_numpy(handle: Any, *source: object) -> int:
        if failed := _LIB.MXNDArrayWaitToWrite(handle):
            return int(failed)
        if failed := plain(handle, *source):
            if b"IsMKLDNNData" not in _LIB.MXGetLastError():
                return int(failed)
            use_plain_layout(borrowed(handle.value))
            return int(plain(handle, *source))
        return 0

    return _LIB, "MXNDArraySyncCopyFromCPU", copy_from_numpy


def _saving_finished_arrays() -> Replacement:
    """MXNet writes a sparse array's size without waiting for it."""
    plain = _LIB.MXNDArraySave

    def save(path: object, count: object, handles: Any, keys: object) -> int:
        for array in filter(is_sparse, map(borrowed, handles)):
            array.wait_to_read()
        return int(plain(path, count, handles, keys))

    return _LIB, "MXNDArraySave", save


def _after_backward_passes(plain: Callable[[Any], Any], owner: Any) -> Any:
    """oneDNN's BatchNorm writes its running statistics in backward, unknown to the engine."""
    if not isinstance(owner, mx.gluon.Parameter) or owner.grad_req == "null":
        mx.nd.waitall()
    return plain(owner)


PATCH = Patch(_replacements)
runtime.put_beneath(waits.PATCH, PATCH)  # it replaces some of the same functions
