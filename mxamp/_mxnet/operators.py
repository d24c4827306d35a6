"""MXNet's operator registry, and calling an operator directly."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from mxamp._mxnet import NDArray, mx

_LIB = mx.base._LIB
_invoke = mx.nd._internal._imperative_invoke


def call(op: str, *inputs: NDArray, out: NDArray | None = None, **attrs: Any) -> NDArray:
    """Run `op` with no automatic casts, on classic or NumPy arrays; the result is of their kind."""
    is_numpy = bool(inputs) and isinstance(inputs[0], mx.np.ndarray)
    return _invoke(_handle(op), inputs, list(attrs), list(attrs.values()), out, is_numpy, False)


def canonical_name(op: str) -> str | None:
    """The name that `op` has in a graph, or None if it is not registered."""
    try:
        return name_of_handle(_handle(op))
    except mx.MXNetError:
        return None


def registered_names() -> list[str]:
    """Every forward operator, aliases included."""
    names = mx.operator.get_all_registered_operators()
    return [name for name in names if "backward" not in name and not name.startswith("_mxamp")]


@cache
def name_of_handle(handle: int) -> str:
    name = ctypes.c_char_p()
    mx.base.check_call(
        _LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name))
    )
    return mx.base.py_str(name.value)


def input_names(op: str, attrs: Mapping[str, Any]) -> Sequence[str]:
    """The names of the inputs that `op` takes with these attributes."""
    return _input_names(op, tuple((key, str(value)) for key, value in attrs.items()))


@lru_cache(maxsize=4096)
def _input_names(op: str, attrs: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    keys, values = [key for key, _ in attrs], [value for _, value in attrs]
    handle = mx.base.SymbolHandle()
    mx.base.check_call(
        _LIB.MXSymbolCreateAtomicSymbol(
            ctypes.c_void_p(_handle(op)),
            len(keys),
            mx.base.c_str_array(keys),
            mx.base.c_str_array(values),
            ctypes.byref(handle),
        )
    )
    symbol = mx.sym.Symbol(handle)
    symbol._compose(name="x")  # makes a variable x_<input> for each missing input
    return tuple(name[2:] for name in symbol.list_inputs())


@cache
def _handle(op: str) -> int:
    handle = ctypes.c_void_p()
    mx.base.check_call(_LIB.NNGetOpHandle(mx.base.c_str(op), ctypes.byref(handle)))
    return handle.value or 0


def load_library(path: str) -> None:
    """Register a library's operators. Unlike mx.library.load, this rebuilds no Python module."""
    mx.base.check_call(_LIB.MXLoadLib(mx.base.c_str(path), ctypes.c_uint(0)))


def c_function(name: str) -> ctypes.c_void_p:
    """The address of a function of MXNet's C API, whether or not Python's name for it is hooked."""
    return ctypes.cast(_LIB[name], ctypes.c_void_p)


def plain_layout_function() -> ctypes.c_void_p | None:
    """`NDArray::Chunk::Reorder2Default`, if the build exports it, as the published wheels do.

    It is the one way for a running operation to bring an array out of an MKLDNN layout.
    """
    name = "_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv"
    return c_function(name) if hasattr(_LIB, name) else None


@cache
def attribute_defaults(op: str) -> dict[str, str | None]:
    """The attributes that `op` declares, each with its default if it has one."""
    arguments = mx.operator.get_operator_arguments(op)
    pairs = zip(arguments.names, arguments.types)
    return {n: kind.partition("default=")[2] or None for n, kind in pairs if "NDArray" not in kind}


def declared_inputs(op: str) -> list[str]:
    """The names of all the inputs that `op` can take."""
    arguments = mx.operator.get_operator_arguments(op)
    return [name for name, kind in zip(arguments.names, arguments.types) if "NDArray" in kind]
