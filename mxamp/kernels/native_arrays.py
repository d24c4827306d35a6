"""How an array is described to the C++ code."""

from __future__ import annotations

from mxamp._mxnet import NDArray
from mxamp._mxnet.arrays import is_on_gpu, value_count
from mxamp._mxnet.dtypes import CODE_OF_NAME, dtype_of
from mxamp.errors import AmpError


def address_of(array: NDArray | None) -> int:
    if array is not None and is_on_gpu(array):
        raise AmpError(
            f"the native kernels run on a CPU, but were given an array on {array.context}"
        )
    return 0 if array is None else array.handle.value


def scanned(array: NDArray) -> tuple[int, int, int]:
    """Its address, its dtype, and how many of its values could fail to be finite."""
    dtype = dtype_of(array)
    return address_of(array), CODE_OF_NAME[dtype], value_count(array) if "float" in dtype else 0
