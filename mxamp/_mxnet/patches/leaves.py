"""The gradient array of every array that has one, by its name in MXNet's record.

MXNet's arrays take no weak reference, so the C functions that mark and free them are watched.
"""

from __future__ import annotations

import ctypes
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.patches.autograd import borrowed, recorded_name
from mxamp._util.runtime import Patch, Replacement, runtime

_LIB = mx.base._LIB
_FREED_KEPT = 16


@dataclass
class _Leaves:
    names: dict[int | None, str] = field(default_factory=dict)  # by the marked array's address
    gradients: dict[str, NDArray] = field(default_factory=dict)
    # An array that Python has dropped may still be in a graph, and its gradient in a variable.
    freed: deque[str] = field(default_factory=deque)

    def close(self) -> None:
        for each in (self.names, self.freed, self.gradients):
            each.clear()


_leaves = runtime.process_state(_Leaves)


def gradient_named(name: str) -> NDArray | None:
    return _leaves.gradients.get(name)


def adopt(array: NDArray) -> None:
    """For an array that was given its gradient before the patch went in."""
    if getattr(array, "handle", None) and (gradient := array.grad) is not None:
        _note(array.handle.value, gradient.handle.value)


def forget_freed() -> None:
    while _leaves.freed:
        _leaves.gradients.pop(_leaves.freed.pop(), None)


def _note(address: int, gradient: int) -> None:
    _drop(address)
    if name := recorded_name(borrowed(address)):
        _leaves.names[address], _leaves.gradients[name] = name, borrowed(gradient)


def _drop(address: int | None) -> None:
    if name := _leaves.names.pop(address, None):
        _leaves.freed.append(name)
        if len(_leaves.freed) > _FREED_KEPT:
            _leaves.gradients.pop(_leaves.freed.popleft(), None)


def _replacements() -> list[Replacement]:
    plain_mark, plain_free = _LIB.MXAutogradMarkVariables, _LIB.MXNDArrayFree

    def mark(count: int, arrays: Any, requests: object, gradients: Any) -> int:
        failed = int(plain_mark(count, arrays, requests, gradients))
        for i in range(0 if failed else count):
            _note(arrays[i], gradients[i])
        return failed

    def free(handle: ctypes.c_void_p | None) -> int:
        if _leaves.names and handle is not None and handle.value in _leaves.names:
            _drop(handle.value)
        return int(plain_free(handle))

    return [(_LIB, "MXAutogradMarkVariables", mark), (_LIB, "MXNDArrayFree", free)]


PATCH = Patch(_replacements)
