"""The fused, vectorised and threaded CPU kernels of csrc/."""

from __future__ import annotations

import ctypes
import importlib.util
import multiprocessing
import struct
import threading
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import (
    Step,
    as_nd,
    empty,
    is_on_gpu,
    is_sparse,
    stored_values,
    value_count,
)
from mxamp._mxnet.dtypes import CODE_OF_NAME, FLOAT32, dtype_of
from mxamp._mxnet.operators import c_function, call, handles_of, load_library, plain_layout_function
from mxamp._mxnet.patches.waits import wait_for
from mxamp._mxnet.runtime import chosen_threads, default_threads, is_built_with
from mxamp._util.agenda import Action
from mxamp._util.cpu import physical_cores
from mxamp._util.runtime import runtime
from mxamp.errors import AmpError
from mxamp.kernels.interface import Guard, Kernels, Scan, Update
from mxamp.kernels.native_arrays import address_of, scanned
from mxamp.kernels.native_guard import NativeGuard
from mxamp.kernels.operators import NATIVE_PREFIX, Operators, attribute_text, connect
from mxamp.kernels.portable import PortableKernels
from mxamp.kernels.rule import Hyperparameters, Rule, Tensor

import numpy

_ROW_OUT_OF_RANGE = -2
_SCAN_ENTRY = struct.Struct("3q")
_C_FUNCTIONS = (
    *("MXEnginePushSyncND", "MXNDArrayWaitToRead", "MXNDArrayGetData"),
    *("MXShallowCopyNDArray", "MXNDArrayFree"),
)
# In the order of `Api` in csrc/signatures.cc.
_QUESTIONS = (
    *("MXAutogradIsRecording", "MXAutogradIsTraining", "MXNDArrayGetDType"),
    *("MXNDArrayGetStorageType", "MXNDArrayGetContext", "MXNDArrayGetShapeEx", "MXNDArrayGetGrad"),
    *("MXNDArrayFree", "MXAutogradGetSymbol", "MXSymbolGetName", "MXSymbolGetAttr", "MXSymbolFree"),
)


@cache
def load() -> NativeKernels | str:
    """The native kernels, or the reason why there are none."""
    spec = importlib.util.find_spec("mxamp.kernels._libmxamp")
    if spec is None or spec.origin is None:
        return "the native library was not built at install, which takes a C++ compiler"
    try:
        return NativeKernels(spec.origin)
    except (OSError, AttributeError) as error:  # the latter for a build of other sources
        return f"the native library does not load: {error}"


def release_memory() -> None:
    """Give back what regions keep from step to step; see csrc/slabs.h."""
    if load.cache_info().currsize and isinstance(kernels := load(), NativeKernels):
        kernels.library.mxamp_release_slabs()


class _KeptMemory:
    def close(self) -> None:
        release_memory()


runtime.process_state(_KeptMemory)


class NativeKernels(Kernels):
    name = "native"

    def __init__(self, path: str) -> None:
        self._path = path
        self._operators_registered, self._registration = False, threading.Lock()
        self.library = ctypes.CDLL(path)
        self.library.mxamp_connect(*map(c_function, _C_FUNCTIONS), plain_layout_function())
        self.library.mxamp_instruction_set.restype = ctypes.c_char_p
        self.library.mxamp_describe_rule.restype = ctypes.c_char_p
        self.instruction_set: str = self.library.mxamp_instruction_set().decode()
        self._signature = ctypes.PyDLL(path).mxamp_signature  # it is too short to release the GIL
        self._signature.restype = ctypes.c_char_p
        self._questions = b"".join(map(bytes, map(c_function, _QUESTIONS)))
        # A forked worker gets no team of its own: OpenMP would hang there.
        chosen, is_worker = chosen_threads(), multiprocessing.parent_process() is not None
        own = 0 if chosen or is_worker else physical_cores()
        has_threads = self.library.mxamp_use_threads(own)
        self.threads = (own or (chosen[1] if chosen else default_threads())) if has_threads else 1

    def scan(self, arrays: Sequence[NDArray]) -> Scan:
        return _Scan(self.library, arrays)

    def update(self, rule: Rule, tensors: Sequence[Tensor]) -> Update:
        return _Update(self.library, rule, tensors)

    def conversion(self, source: str, via: str, target: str) -> list[Step]:
        self._register_operators()
        kind = "widen" if source != FLOAT32 else "round" if target == FLOAT32 else "narrow"
        return [(f"{NATIVE_PREFIX}{kind}_{via}", {})]

    @cached_property
    def operators(self) -> Operators:
        self._register_operators()
        return connect(self.library)

    def signature(self, inputs: Sequence[NDArray]) -> bytes:
        return self._signature(self._questions, handles_of(inputs), len(inputs))

    def has_failed(self, handles: Sequence[int]) -> bool:
        table = struct.pack(f"{len(handles)}P", *handles)
        return bool(handles and self.library.mxamp_has_failed(table, ctypes.c_int64(len(handles))))

    def checksums(self, arrays: Sequence[NDArray]) -> list[int]:
        self._register_operators()
        sizes = [value_count(x) * numpy.dtype(x.dtype).itemsize for x in arrays]
        attrs: dict[str, Any] = {"num_args": len(arrays), "bytes": attribute_text(sizes)}
        return call(f"{NATIVE_PREFIX}checksums", *map(as_nd, arrays), **attrs).asnumpy().tolist()

    def _register_operators(self) -> None:
        if self._operators_registered:  # an exception as the lock is released can leave it held
            return
        with self._registration:
            if not self._operators_registered:
                load_library(self._path)
                self._operators_registered = True


class _Scan(Scan):
    def __init__(self, library: ctypes.CDLL, arrays: Sequence[NDArray]) -> None:
        self._library = library
        self._arrays = list(arrays)
        self._token = empty((1,), mx.cpu())
        self._table, self._handles = _scan_table(arrays), [x.handle.value for x in arrays]
        self._sparse = [i for i, array in enumerate(arrays) if is_sparse(array)]

    def all_finite(self, extra: Sequence[NDArray] = ()) -> bool:
        if any(map(is_on_gpu, extra)):
            return not any(self._run((), None)) and PortableKernels().scan(extra).all_finite()
        return not any(self._run(extra, None))

    def non_finite(self) -> list[int]:
        return [i for i, flag in enumerate(self._run((), None)) if flag]

    def sum_of_squares(self) -> float:
        total = ctypes.c_double()
        self._run((), ctypes.byref(total))
        return total.value

    def _run(self, extra: Sequence[NDArray], total: object) -> bytes:
        """A byte for each array, which is 1 if the array is not finite."""
        # A sparse array's values move and change in number, so their entries are made anew.
        values = {i: stored_values(self._arrays[i]) for i in self._sparse}
        extra = [stored_values(array) for array in extra]
        table = self._table + _scan_table(extra)
        for i, array in values.items():
            table[i] = _scan_table([array])[0]
        flags, count = ctypes.create_string_buffer(len(table)), ctypes.c_int64(len(table))
        arguments = b"".join(table), count, self._token.handle, flags, total
        handles = [*self._handles, *(array.handle.value for array in extra)]
        wait_for(handles, partial(self._library.mxamp_scan, *arguments))
        return flags.raw


def _scan_table(arrays: Sequence[NDArray]) -> list[bytes]:
    """The `ScanEntry` of each array, as engine.h lays it out."""
    return [_SCAN_ENTRY.pack(*scanned(array)) for array in arrays]


class _Update(Update):
    def __init__(self, library: ctypes.CDLL, rule: Rule, tensors: Sequence[Tensor]) -> None:
        self._library, self._rule, self._tensors = library, rule, list(tensors)
        self._names = _hyperparameter_names(library, rule)
        self._overflowed = empty((max(len(tensors), 1),), mx.cpu(), "uint8")
        entries = [_update_entry(tensor, tensor.grad, None) for tensor in tensors]
        self._table = numpy.array(entries, numpy.int64)
        states = [[address_of(state) for state in tensor.states] for tensor in tensors]
        self._states = numpy.array(states, numpy.int64).reshape(len(tensors), rule.states)
        self._sparse = [i for i, tensor in enumerate(tensors) if is_sparse(tensor.grad)]

    def actions(self, hyperparameters: Hyperparameters) -> list[Action]:
        numbers = self._numbers(hyperparameters)
        return [partial(self._queue, numbers)] if self._tensors else []

    def overflow_suspects(self) -> list[int]:
        return numpy.flatnonzero(self._overflowed.asnumpy()[: len(self._tensors)]).tolist()

    def guard(self) -> Guard | None:
        # Only by waiting can Python find the rows of a sparse gradient, or undo an MKLDNN layout.
        if self._sparse or (is_built_with("MKLDNN") and plain_layout_function() is None):
            return None
        gradients = [tensor.grad for tensor in self._tensors]
        return NativeGuard(self._library, gradients, lambda x: self._arguments(self._numbers(x)))

    def _queue(self, numbers: numpy.ndarray) -> object:
        parts = {
            i: (self._tensors[i].grad.data, self._tensors[i].grad.indices) for i in self._sparse
        }
        for i, (values, rows) in parts.items():
            self._table[i] = _update_entry(self._tensors[i], values, rows)
        queue = partial(self._library.mxamp_update, *self._arguments(numbers))
        # One line, since an action must return straight from the call that changes something.
        return (status := queue()) and _fail(status)

    def _numbers(self, hyperparameters: Hyperparameters) -> numpy.ndarray:
        numbers = numpy.empty((len(self._tensors), len(self._names)), numpy.float32)
        for column, name in enumerate(self._names):
            if name not in hyperparameters:
                raise AmpError(f"the rule {self._rule.name!r} was given no {name!r}")
            numbers[:, column] = hyperparameters[name]
        return numbers

    def _arguments(self, numbers: numpy.ndarray) -> tuple[object, ...]:
        tables = self._table.tobytes(), self._states.tobytes(), numbers.tobytes()
        count = ctypes.c_int64(len(numbers))
        return self._rule.name.encode(), *tables, count, self._overflowed.handle


def _fail(status: int) -> object:
    if status == _ROW_OUT_OF_RANGE:
        raise ValueError("a row_sparse gradient names a row that its parameter does not have")
    return mx.base.check_call(status)


def _hyperparameter_names(library: ctypes.CDLL, rule: Rule) -> list[str]:
    """In the order of the C++ rule's fields."""
    states = ctypes.c_int()
    names = library.mxamp_describe_rule(rule.name.encode(), ctypes.byref(states))
    if names is None:
        raise AmpError(
            f"the native kernels have no rule {rule.name!r}: add csrc/rules/{rule.name}.h, and "
            "build them again"
        )
    if states.value != rule.states:
        raise AmpError(
            f"the rule {rule.name!r} has {rule.states} states in Python, and {states.value} in C++"
        )
    return [name.strip() for name in names.decode().split(",")]


def _update_entry(tensor: Tensor, values: NDArray, rows: NDArray | None) -> list[int]:
    arrays = (values, rows, tensor.weight, tensor.master)
    height = tensor.weight.shape[0] if rows is not None else 0
    width = value_count(tensor.weight) // height if height else 0
    dtype = CODE_OF_NAME[dtype_of(tensor.weight)]
    return [*map(address_of, arrays), dtype, value_count(values), width, height]
