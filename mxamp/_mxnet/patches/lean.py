"""Cheaper forms of MXNet's Python plumbing, which win back the time that mxamp's hooks take.

A small model spends most of its time there. Each form handles the usual call only, and leaves any
other, with every error message, to MXNet's own function.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Sequence
from functools import lru_cache, wraps
from typing import Any, Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import device_of, value_count
from mxamp._util.runtime import Replacement

_LIB = mx.base._LIB
_REGISTER = sys.modules["mxnet.ndarray.register"]
_PLAIN_INVOKE = _REGISTER._imperative_invoke
_HANDLE = ctypes.c_void_p
_HANDLES, _NUMBERS = ctypes.POINTER(_HANDLE), ctypes.POINTER(ctypes.c_int)
_CLASSIC: Any = mx.nd.NDArray
_NUMPY = mx.np.ndarray
_BLOCK = mx.gluon.HybridBlock
_PLAIN_FORWARD = _BLOCK.forward
_DENSE = frozenset({_CLASSIC, _NUMPY})


def lean_form_of(invoke: Callable[..., Any]) -> Callable[..., Any]:
    """MXNet's pure Python way to call an operator encodes its attributes on every call."""
    return _invoke if invoke is _PLAIN_INVOKE and "_ctypes" in invoke.__module__ else invoke


def _invoke(
    handle: int, inputs: Any, keys: Any, values: Any, out: Any, is_numpy: bool, gives_list: bool
) -> Any:
    if out is not None:
        return _PLAIN_INVOKE(handle, inputs, keys, values, out, is_numpy, gives_list)
    count, results, stypes, byref = ctypes.c_int(), _HANDLES(), _NUMBERS(), ctypes.byref
    arrays = (_HANDLE * len(inputs))(*[array.handle for array in inputs])
    op, size, names, texts = _encoded(handle, *keys, *map(str, values))
    if status := _LIB.MXImperativeInvokeEx(
        op, len(inputs), arrays, byref(count), byref(results), size, names, texts, byref(stypes)
    ):
        mx.base.check_call(status)
    if count.value == 1 and not (gives_list or stypes[0]):
        return (_NUMPY if is_numpy else _CLASSIC)(_HANDLE(results[0]))
    make = mx._global_var._np_ndarray_cls if is_numpy else mx._global_var._ndarray_cls
    outputs = [make(_HANDLE(results[i]), stype=stypes[i]) for i in range(count.value)]
    return outputs if gives_list or len(outputs) != 1 else outputs[0]


@lru_cache(maxsize=4096)
def _encoded(handle: int, *keys_then_values: str) -> tuple[Any, int, Any, Any]:
    count = len(keys_then_values) // 2
    keys, values = keys_then_values[:count], keys_then_values[count:]
    return _HANDLE(handle), count, mx.base.c_str_array(keys), mx.base.c_str_array(values)


def _checking_kinds(name: str, kind: type) -> Replacement:
    """MXNet's check that an operator was given its own kind of array runs an import statement."""
    plain, allowed = getattr(_REGISTER, name), {kind}

    def verify(op: str, function: str, arrays: Sequence[object], out: object) -> None:
        if out is not None or not allowed.issuperset(map(type, arrays)):
            plain(op, function, arrays, out)

    return _REGISTER, name, verify


def lean_forward(block: Any, x: Any, *args: Any) -> Any:
    """HybridBlock's own asks each input twice for its device, and then makes that the default."""
    ctx = getattr(mx.Context._default_ctx, "value", None)
    arrays = (x, *[y for each in args for y in (each if type(each) is list else (each,))])
    if ctx is None or not _DENSE.issuperset(map(type, arrays)):
        return _PLAIN_FORWARD(block, x, *args)
    if {*map(device_of, arrays)} != {(ctx.device_type, ctx.device_id)}:
        return _PLAIN_FORWARD(block, x, *args)
    if block._active:
        return block._call_cached_op(x, *args)
    try:
        params = {name: param.data(ctx) for name, param in block._reg_params.items()}
    except mx.gluon.parameter.DeferredInitializationError:
        params = None
    if params is None:
        return _PLAIN_FORWARD(block, x, *args)
    return block.hybrid_forward(mx.nd, x, *args, **params)


def _is_stock_forward() -> bool:
    """A script may have put in a method of its own, before or after mxamp was imported."""
    return _BLOCK.forward is _PLAIN_FORWARD and _PLAIN_FORWARD.__globals__ is vars(mx.gluon.block)


def _reshaping() -> Replacement:
    """MXNet checks the size of each reshaped array with numpy, which takes longer than the rest."""
    plain = _CLASSIC.reshape

    @wraps(plain)
    def reshape(array: Any, *shape: Any, **options: Any) -> NDArray:
        extents = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
        if type(array) is _CLASSIC and not options and {*map(type, extents)} == {int}:
            handle, wanted = _HANDLE(), (ctypes.c_int64 * len(extents))(*extents)
            place = ctypes.byref(handle)
            if not _LIB.MXNDArrayReshape64(array.handle, len(extents), wanted, False, place):
                result = _CLASSIC(handle, array.writable)
                if value_count(result) == value_count(array):
                    return result
        return plain(array, *shape, **options)

    return _CLASSIC, "reshape", reshape


def lean_replacements() -> list[Replacement]:
    return [
        _checking_kinds("_verify_all_legacy_ndarrays", _CLASSIC),
        _checking_kinds("_verify_all_np_ndarrays", _NUMPY),
        _reshaping(),
        *([(_BLOCK, "forward", lean_forward)] if _is_stock_forward() else []),
    ]
