"""MXNet's operator registry, and calling an operator directly."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from ctypes import byref
from functools import cache, lru_cache
from typing import Any, Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.modern.attributes import text_of

_LIB = mx.base._LIB
_INVOKE, check_call = _LIB.MXImperativeInvokeEx, mx.base.check_call
_Handles, _Integers = ctypes.POINTER(ctypes.c_void_p), ctypes.POINTER(ctypes.c_int)
Run = Callable[[Sequence[NDArray], Any], Any]  # (inputs, the arrays to write or None) -> outputs


class Invocation:
    """An operator with its attributes, which are encoded once for all its calls."""

    def __init__(self, handle: int, is_numpy: bool, gives_list: bool, *texts: str) -> None:
        """`texts` are the attributes' names, and then their values."""
        names, values = texts[: len(texts) // 2], texts[len(texts) // 2 :]
        # mx.np spells bfloat16 by the name of its numpy record, which the back end does not know.
        values = tuple("bfloat16" if value == "void16" else value for value in values)
        self.op, self.attrs = name_of_handle(handle), dict(zip(names, values))
        self._handle, self._gives_list = ctypes.c_void_p(handle), gives_list
        self._attributes = len(names), mx.base.c_str_array(names), mx.base.c_str_array(values)
        self._array = mx.np.multiarray._np_ndarray_cls if is_numpy else mx.nd.sparse._ndarray_cls

    def run(self, inputs: Sequence[NDArray], out: Any) -> Any:
        count, results, stypes = ctypes.c_int(), _Handles(), _Integers()
        if out is not None:
            targets = mx.base.c_handle_array([out] if isinstance(out, mx.nd.NDArray) else out)
            count.value, results = len(targets), _Handles(targets)
        given = self._handle, len(inputs), handles_of(inputs), byref(count), byref(results)
        if out is not None:  # in one statement, as the actions of an Agenda must end
            return check_call(_INVOKE(*given, *self._attributes, byref(stypes))) or out
        check_call(_INVOKE(*given, *self._attributes, byref(stypes)))
        if count.value == 1 and not self._gives_list:
            return self._array(ctypes.c_void_p(results[0]), True, stypes[0])
        found = zip(results[: count.value], stypes[: count.value])
        return [self._array(ctypes.c_void_p(handle), True, stype) for handle, stype in found]


_known_invocation = lru_cache(maxsize=4096)(Invocation)


def invocation_of(
    handle: int, names: Iterable[str], values: Iterable[object], is_numpy: bool, gives_list: bool
) -> Invocation:
    """The same object for equal calls, so that it can be a key."""
    return _known_invocation(handle, is_numpy, gives_list, *names, *map(text_of, values))


def handles_of(arrays: Sequence[NDArray]) -> Any:
    """As a C array."""
    return b"".join([array.handle for array in arrays])


def call(op: str, *inputs: NDArray, out: NDArray | None = None, **attrs: Any) -> NDArray:
    """Run `op` with no automatic casts, on classic or NumPy arrays; the result is of their kind."""
    is_numpy = bool(inputs) and isinstance(inputs[0], mx.np.ndarray)
    return invocation_of(handle_of(op), attrs, attrs.values(), is_numpy, False).run(inputs, out)


def canonical_name(op: str) -> str | None:
    """The name that `op` has in a graph, or None if it is not registered."""
    try:
        return name_of_handle(handle_of(op))
    except mx.MXNetError:
        return None


def registered_names() -> list[str]:
    """Every forward operator, aliases included."""
    names = mx.operator.get_all_registered_operators()
    return [name for name in names if "backward" not in name and not name.startswith("_mxamp")]


@cache
def name_of_handle(handle: int) -> str:
    name = ctypes.c_char_p()
    check_call(_LIB.MXSymbolGetAtomicSymbolName(ctypes.c_void_p(handle), ctypes.byref(name)))
    return mx.base.py_str(name.value)


def input_names(op: str, attrs: Mapping[str, Any]) -> Sequence[str]:
    """The names of the inputs that `op` takes with these attributes."""
    return _input_names(op, tuple((key, str(value)) for key, value in attrs.items()))


@lru_cache(maxsize=4096)
def _input_names(op: str, attrs: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    keys, values = [key for key, _ in attrs], [value for _, value in attrs]
    handle = mx.base.SymbolHandle()
    check_call(
        _LIB.MXSymbolCreateAtomicSymbol(
            ctypes.c_void_p(handle_of(op)),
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
def handle_of(op: str) -> int:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(mx.base.c_str(op), ctypes.byref(handle)))
    return handle.value or 0


def load_library(path: str) -> None:
    """Register a library's operators. Unlike mx.library.load, this rebuilds no Python module."""
    check_call(_LIB.MXLoadLib(mx.base.c_str(path), ctypes.c_uint(0)))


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
