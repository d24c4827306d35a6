"""Noticing that a weight has changed, since a fused layer reads its own only once."""

from __future__ import annotations

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd
from mxamp._mxnet.memory import host_bytes
from mxamp.kernels import kernels_for


class Watch:
    """Goes by checksums, and without the native kernels by a copy of the contents."""

    def __init__(self) -> None:
        self._checksums: list[int] = []
        self._contents: list[bytes] = []

    def sees_change(self, arrays: list[NDArray]) -> bool:
        """Whether these arrays hold other values than those of the last call."""
        checksums = kernels_for(mx.cpu()).checksums(arrays) if arrays else []
        if checksums is not None:
            before, self._checksums = self._checksums, checksums
            return checksums != before
        views = [host_bytes(as_nd(array)) for array in arrays]
        # startswith is a memcmp, where == would compare byte by byte.
        is_same = len(views) == len(self._contents) and all(
            map(bytes.startswith, self._contents, views)
        )
        self._contents = self._contents if is_same else list(map(bytes, views))
        return not is_same
