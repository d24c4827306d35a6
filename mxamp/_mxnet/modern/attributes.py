"""MXNet hands attributes to C++ as text, where numpy 2 writes (3,) as "(np.int64(3),)"."""

from __future__ import annotations

import sys
from typing import Any, Callable

from mxamp._mxnet.modern.names import IS_NUMPY_2

import numpy

# These apply `str` to the attributes of operators, variables, graphs and data iterators.
_WRITERS = ("_ctypes.ndarray", "_ctypes.symbol", "symbol.symbol", "io.io")


def without_numpy_scalars(value: Any) -> Any:
    """A value that prints as `value` does on numpy 1."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([x if type(x) is int else without_numpy_scalars(x) for x in value])
    if kind is dict:
        return dict(without_numpy_scalars(list(value.items())))
    if not isinstance(value, numpy.generic):
        return value
    # A float32 0.1 is written as 0.1, which `item` would make 0.10000000149.
    return float(str(value)) if isinstance(value, numpy.floating) else value.item()


class _StandsForStr(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, str)

    def __call__(cls, value: object) -> str:
        return str(without_numpy_scalars(value))


class _PlainStr(metaclass=_StandsForStr):
    pass


text_of: Callable[[object], str] = _PlainStr if IS_NUMPY_2 else str  # type: ignore[assignment]


def write_plainly() -> None:
    """A global name hides the built-in one from its own module only, in every thread."""
    for name in _WRITERS:
        vars(sys.modules[f"mxnet.{name}"])["str"] = _PlainStr
