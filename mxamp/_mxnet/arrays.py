"""Small operations on arrays of any dtype, storage type and front end."""

from __future__ import annotations

import ctypes
import errno
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from mxamp._mxnet import Context, NDArray, Symbol, mx
from mxamp._mxnet.dtypes import FLOAT32, LOW, dtype_of, numpy_dtype
from mxamp._mxnet.operators import call

Value = TypeVar("Value", NDArray, Symbol)


def is_numpy(value: NDArray | Symbol) -> bool:
    return isinstance(value, (mx.np.ndarray, mx.sym.numpy._Symbol))


def value_count(array: NDArray) -> int:
    """Like `array.size`, which a sparse array refuses. Values that are not stored count too."""
    return math.prod(array.shape)


def as_nd(array: NDArray) -> NDArray:
    """A view of an `mx.np` array as an `mx.nd` one; other arrays as they are."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def same_kind(value: Value, model: NDArray | Symbol) -> Value:
    """A classic array or symbol as an `mx.np` one, if `model` is."""
    return value.as_np_ndarray() if is_numpy(model) else value


def in_current_front_end(value: Value) -> Value:
    return value.as_np_ndarray() if mx.is_np_array() else value


def is_sparse(array: NDArray) -> bool:
    return isinstance(array, mx.nd.sparse.BaseSparseNDArray)


def context_list(ctx: Context | Sequence[Context]) -> list[Context]:
    return list(ctx) if isinstance(ctx, Iterable) else [ctx]


def device_of(array: NDArray) -> tuple[str, int]:
    """The type and number of its context, which take half as long to get as the context."""
    kind, number = ctypes.c_int(), ctypes.c_int()
    ask = mx.base._LIB.MXNDArrayGetContext
    if status := ask(array.handle, ctypes.byref(kind), ctypes.byref(number)):
        mx.base.check_call(status)
    return mx.Context.devtype2str[kind.value], number.value


def is_on_gpu(array: NDArray) -> bool:
    return device_of(array)[0] == "gpu"


def in_own_memory(array: NDArray) -> NDArray:
    """A graph refuses a batch in shared or pinned memory beside weights that are not."""
    kind, number = device_of(array)
    return array.copyto(mx.cpu(number)) if kind in ("cpu_shared", "cpu_pinned") else array


def use_plain_layout(array: NDArray) -> None:
    """Undo, in place, the reordering of a weight by MKLDNN's inference."""
    mx.base.check_call(mx.base._LIB.MXNDArrayWaitToWrite(array.handle))
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(ctypes.c_void_p())))


def stored_values(array: NDArray) -> NDArray:
    """The array itself if it is dense, or a copy of the values that a sparse one holds."""
    return array.data if is_sparse(array) else as_nd(array)


def dense(array: NDArray) -> NDArray:
    return call("cast_storage", array, stype="default") if is_sparse(array) else as_nd(array)


def empty(shape: tuple[int, ...], ctx: Context, dtype: str = FLOAT32) -> NDArray:
    handle = mx.nd.ndarray._new_alloc_handle(shape, ctx, False, numpy_dtype(dtype))
    return mx.nd.NDArray(handle)


Step = tuple[str, dict[str, str]]  # an operator with one input, and its attributes


def cast_steps(source: str, target: str) -> list[Step]:
    """MXNet's operators that convert `source` to `target`, rounding to nearest."""
    if {source, target} != {FLOAT32, "bfloat16"}:
        return [("Cast", {"dtype": target})]
    # Cast truncates to bfloat16, forward and backward, where amp_cast rounds. But amp_cast fails
    # on a grouped weight that inference has left in an MKLDNN layout, so that is undone first.
    plain_layout = [("Cast", {"dtype": FLOAT32})] if source == FLOAT32 else []
    return [*plain_layout, ("amp_cast", {"dtype": target})]


def run_steps(array: NDArray, steps: list[Step], out: NDArray | None = None) -> NDArray:
    for number, (op, attrs) in enumerate(steps, 1):
        array = call(op, array, out=out if number == len(steps) else None, **attrs)
    return array


def converted(array: NDArray, dtype: str, out: NDArray | None = None) -> NDArray:
    """A copy of a dense array in `dtype`, rounded to nearest."""
    if array.size == 0:  # MKLDNN's operators fail on these
        return same_kind(empty(array.shape, array.context, dtype), array) if out is None else out
    return run_steps(array, cast_steps(dtype_of(array), dtype), out)


def at_least_float32(array: NDArray) -> NDArray:
    return converted(array, FLOAT32) if dtype_of(array) in LOW else array


def with_values(array: NDArray, values: NDArray) -> NDArray:
    """An array with the storage type and pattern of `array` that holds `values`."""
    if not is_sparse(array):
        return values
    if array.stype == "csr":
        parts = (values, array.indices, array.indptr)
        return mx.nd.sparse.csr_matrix(parts, array.shape, array.context, values.dtype)
    parts_of_rows = (values, array.indices)
    return mx.nd.sparse.row_sparse_array(parts_of_rows, array.shape, array.context, values.dtype)


def scaled(array: NDArray, factor: float, dtype: str) -> NDArray:
    """`array * factor` as a new array of `dtype`, multiplied in float32 or wider."""
    values = stored_values(array)
    if values.size:
        if dtype_of(values) not in (FLOAT32, "float64"):
            values = converted(values, FLOAT32)
        values = call("_mul_scalar", values, scalar=factor)
    return with_values(array, values if dtype_of(values) == dtype else converted(values, dtype))


def assign(target: NDArray, source: NDArray) -> None:
    """Overwrite `target`, across devices and storage types."""
    if value_count(target):
        call("_copyto", source, out=target)


def store_every_row(array: NDArray) -> None:
    """MXNet's updates refuse a row_sparse weight that leaves out its rows of zeros."""
    if array.stype == "row_sparse" and array.indices.size < array.shape[0]:
        with mx.autograd.pause():
            rows = call("_arange", start=0, stop=array.shape[0], ctx=array.context, dtype="int64")
            values = dense(array)
            parts = (values, rows)
            assign(
                array,
                mx.nd.sparse.row_sparse_array(parts, array.shape, array.context, values.dtype),
            )


def fill_zeros(array: NDArray) -> None:
    if value_count(array):
        call("zeros_like", array, out=array)


def save_arrays(path: Path, arrays: dict[str, NDArray]) -> None:
    """Write a `.params` file, and read it back: MXNet does not report a failed last write."""
    path.touch()  # MXNet's own error would not tell why a file cannot be made
    for array in filter(is_sparse, arrays.values()):
        array.wait_to_read()  # MXNet writes its number of stored values before it waits for them
    try:
        mx.nd.save(str(path), {name: as_nd(array) for name, array in arrays.items()})
        mx.nd.load(str(path))
    except mx.MXNetError as error:
        raise OSError(errno.ENOSPC, "the parameters were cut short; is the disk full?") from error
