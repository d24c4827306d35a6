"""Which arrays are views of the same memory, and whether anything still uses that memory.

MXNet's C API tells neither, and its arrays take no weak reference. But a handle is the address of
a C++ `NDArray`, whose first member is a `shared_ptr` to the storage (include/mxnet/ndarray.h).
That is two pointers: to the storage, and to a block that counts its owners.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Generic, TypeVar
from weakref import WeakSet, WeakValueDictionary

from mxamp._mxnet import NDArray, mx
from mxamp._util.runtime import runtime

Key = TypeVar("Key")
Note = TypeVar("Note")
_POINTER_SIZE = ctypes.sizeof(ctypes.c_void_p)
_SWEPT_AT_ONCE = 32


class _OwnViews(WeakValueDictionary[int, "WeakSet[Held]"]):
    """The `Held` views of each storage. A count would go wrong if a finalizer were interrupted."""


_own_views = runtime.process_state(_OwnViews)


def storage_of(array: NDArray) -> int:
    """A number that all views of an array share. It is used again once they have all gone."""
    return ctypes.c_size_t.from_address(array.handle.value).value


def _owner_count(array: NDArray) -> int:
    block = ctypes.c_size_t.from_address(array.handle.value + _POINTER_SIZE).value
    # The count follows the block's vtable. An array with no storage has no block.
    return ctypes.c_int32.from_address(block + _POINTER_SIZE).value if block else 0


@cache
def _count_of_one_owner() -> int:
    """One C++ library counts from 1, and another from 0."""
    return _owner_count(mx.nd.NDArray(mx.nd.ndarray._new_alloc_handle((1,), mx.cpu(), True)))


class Held:
    """A view that keeps an array's storage, and so its number, but not its recorded graph."""

    def __init__(self, array: NDArray) -> None:
        handle = ctypes.c_void_p()
        mx.base.check_call(mx.base._LIB.MXNDArrayDetach(array.handle, ctypes.byref(handle)))
        self.array: NDArray = mx.nd.sparse._ndarray_cls(handle)
        self.storage = storage_of(array)
        with runtime.lock:
            self._all_views = _own_views.setdefault(self.storage, WeakSet())
            self._all_views.add(self)

    @property
    def is_abandoned(self) -> bool:
        """No array of the program, no recorded graph and no queued work uses the storage."""
        return _owner_count(self.array) - _count_of_one_owner() < len(self._all_views)


class NotesOnArrays(dict[Key, tuple[Held, Note]], Generic[Key, Note]):
    """A dict whose entries are dropped some time after the program has dropped their arrays."""

    _survivors = 0

    def snapshot(self) -> list[tuple[Key, tuple[Held, Note]]]:
        """`list(self.items())` allocates as it goes, and a collection lets other threads in."""
        return [(key, entry) for key in list(self) if (entry := self.get(key)) is not None]

    def sweep(self) -> None:
        """Costs a constant time on average, since a long dict is swept only once it has doubled."""
        if len(self) > _SWEPT_AT_ONCE and self._survivors <= len(self) < 2 * self._survivors:
            return
        for key, (held, _) in self.snapshot():
            if held.is_abandoned:
                self.pop(key, None)
        self._survivors = len(self)
