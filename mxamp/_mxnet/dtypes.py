"""Data types by name. MXNet spells bfloat16 as a numpy record, which few of its calls accept."""

from __future__ import annotations

import ctypes
from typing import Any

from mxamp._mxnet import NDArray, mx

import numpy

FLOAT32 = "float32"
LOW = ("float16", "bfloat16")
FASTEST = "fastest"  # stands for whichever dtype is faster, layer by layer
CASTABLE = (FLOAT32, *LOW)
BFLOAT16 = numpy.dtype([("bfloat16", numpy.uint16)])
# Every operator call asks this, and it is too short to release the GIL for.
_GET_DTYPE = ctypes.PyDLL(mx.base._LIB._name).MXNDArrayGetDType


def name_of(dtype: Any) -> str:
    if isinstance(dtype, str) and dtype == "bfloat16":
        return dtype
    dtype = numpy.dtype(dtype)
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


NAME_OF_CODE: dict[int, str] = {
    code: name_of(dtype)
    for code, dtype in mx.nd.ndarray._DTYPE_MX_TO_NP.items()
    if dtype is not None
}
CODE_OF_NAME = {name: code for code, name in NAME_OF_CODE.items()}


def numpy_dtype(name: str) -> Any:
    """What MXNet's Python functions take as `dtype`."""
    return BFLOAT16 if name == "bfloat16" else numpy.dtype(name).type


def dtype_of(array: NDArray) -> str:
    code = ctypes.c_int()
    if status := _GET_DTYPE(array.handle, ctypes.byref(code)):
        mx.base.check_call(status)
    return NAME_OF_CODE[code.value]


def low_dtype(target_dtype: Any) -> str:
    """Validate a user's `target_dtype` and return its name."""
    try:
        name = name_of(target_dtype)
    except TypeError:
        name = None
    if name not in LOW:
        raise ValueError(f"target_dtype must be 'float16' or 'bfloat16', got {target_dtype!r}")
    return name


def scope_dtype(target_dtype: Any) -> str:
    """As `low_dtype`, where "fastest" is allowed too."""
    if isinstance(target_dtype, str) and target_dtype == FASTEST:
        return FASTEST
    try:
        return low_dtype(target_dtype)
    except ValueError:
        choices = f"'float16' or 'bfloat16' or {FASTEST!r}"
        raise ValueError(f"target_dtype must be {choices}, got {target_dtype!r}") from None
