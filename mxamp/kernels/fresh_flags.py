"""Gluon's fresh-gradient flags in one native call. A step reads them several times."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Sequence

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.gluon import FreshFlags
from mxamp._mxnet.operators import c_function
from mxamp.kernels import cpu_choice
from mxamp.kernels.native import NativeKernels

import numpy


def fresh_flags(weights: Sequence[NDArray]) -> FreshFlags | NativeFreshFlags:
    """The flags are on the host, so the native ones serve weights on any device."""
    kernels = cpu_choice()[0]
    if isinstance(kernels, NativeKernels):
        return NativeFreshFlags(kernels.library, weights)
    return FreshFlags(weights)


class NativeFreshFlags:
    def __init__(self, library: ctypes.CDLL, weights: Sequence[NDArray]) -> None:
        self._weights = list(weights)  # keeps the handles alive
        self._handles = (ctypes.c_void_p * len(weights))(*(x.handle.value for x in weights))
        self._count = ctypes.c_int64(len(weights))
        self._flags = (ctypes.c_int * len(weights))()
        self._view = numpy.asarray(self._flags)
        self._read, self._write = library.mxamp_read_flags, library.mxamp_write_flags
        self._get, self._set = map(c_function, ("MXNDArrayGetGradState", "MXNDArraySetGradState"))

    def read(self) -> numpy.ndarray:
        mx.base.check_call(self._read(self._get, self._handles, self._flags, self._count))
        return self._view.astype(bool)

    def write(self, fresh: Iterable[int]) -> None:
        self._flags[:] = list(fresh)
        mx.base.check_call(self._write(self._set, self._handles, self._flags, self._count))
