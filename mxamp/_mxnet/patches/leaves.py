"""The gradient array of every array that has one, by its name in MXNet's record.

MXNet's arrays take no weak reference, so the C functions that mark and free them are watched.
"""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

from mxamp._mxnet import NDArray, Parameter, mx
from mxamp._mxnet.patches import autograd
from mxamp._mxnet.patches.autograd import borrowed, recorded_name
from mxamp._mxnet.patches.hooks import around
from mxamp._mxnet.storage import Held, NotesOnArrays
from mxamp._util.runtime import Patch, Replacement, runtime

_LIB = mx.base._LIB
_REQUEST_ADD = mx.nd.ndarray._GRAD_REQ_MAP["add"]


class Leaf(NamedTuple):
    gradient: NDArray
    accumulates: bool | None  # unknown if it was marked before the patch went in


@dataclass
class _Leaves:
    names: dict[int | None, str] = field(default_factory=dict)  # by the marked array's address
    alive: dict[str, tuple[Held, bool | None]] = field(default_factory=dict)
    # An array that Python has dropped may still be in a graph, and its gradient in a variable.
    dropped: NotesOnArrays[str, bool | None] = field(default_factory=NotesOnArrays)
    has_older_ones: bool = False  # those marked before the patch went in have been looked for
    parameter_changes: int = 0
    markings: int = 0

    def clear(self) -> None:
        for each in (self.names, self.alive, self.dropped):
            each.clear()
        self.has_older_ones = False
        self.parameter_changes += 1  # any may change while the patch is out


_leaves = runtime.process_state(_Leaves)


def named(name: str) -> Leaf | None:
    """None only for an array that was marked before the patch went in, and has been dropped."""
    if name not in _leaves.alive and name not in _leaves.dropped and not _leaves.has_older_ones:
        adopt(gc.get_objects())
    found = _leaves.alive.get(name) or _leaves.dropped.get(name)
    return None if found is None else Leaf(found[0].array, found[1])


def is_overwritten(array: NDArray) -> bool:
    """Whether this array is known to have been given its gradient without grad_req='add'."""
    found = _leaves.alive.get(_leaves.names.get(array.handle.value, ""))
    return found is not None and found[1] is False


def marked_arrays(names: Collection[str]) -> list[NDArray]:
    """Those arrays of these names that Python still has."""
    if any(name not in _leaves.alive for name in names) and not _leaves.has_older_ones:
        adopt(gc.get_objects())
    pairs = list(_leaves.names.items()) if names else ()
    return [borrowed(address) for address, name in pairs if address and name in names]


def adopt(objects: Iterable[object]) -> None:
    """Note the arrays among all of Python's `objects` that got their gradients unseen."""
    _leaves.has_older_ones = True
    arrays: list[Any] = [each for each in objects if issubclass(type(each), mx.nd.NDArray)]
    for array in arrays:
        is_new = getattr(array, "handle", None) and array.handle.value not in _leaves.names
        if is_new and (gradient := array.grad) is not None:
            _note(array.handle.value, gradient, None)


def forget_unused() -> None:
    if _leaves.dropped:
        _leaves.dropped.sweep()


def parameter_changes() -> int:
    """A count that rises whenever a Gluon parameter is given new gradient arrays."""
    return _leaves.parameter_changes


def markings() -> object:
    """A value that stays equal only while no array is given a gradient."""
    is_watched = runtime.is_installed(autograd.PATCH)
    return (_leaves.markings, _leaves.parameter_changes) if is_watched else object()


def note_parameter_change() -> None:
    _leaves.parameter_changes += 1


def _note(address: int, gradient: NDArray, accumulates: bool | None) -> None:
    _drop(address)
    if name := recorded_name(borrowed(address)):
        _leaves.names[address], _leaves.alive[name] = name, (Held(gradient), accumulates)


def _drop(address: int | None) -> None:
    if (name := _leaves.names.pop(address, None)) and (found := _leaves.alive.pop(name, None)):
        _leaves.dropped[name] = found
        _leaves.dropped.sweep()


def _init_grad(plain: Callable[[Parameter], None], param: Parameter) -> None:
    plain(param)
    note_parameter_change()


def _replacements() -> list[Replacement]:
    plain_mark, plain_free = _LIB.MXAutogradMarkVariables, _LIB.MXNDArrayFree
    names = _leaves.names

    def mark(count: int, arrays: Any, requests: Any, gradients: Any) -> int:
        _leaves.markings += 1
        failed = int(plain_mark(count, arrays, requests, gradients))
        for i in range(0 if failed else count):
            _note(arrays[i], borrowed(gradients[i]), requests[i] == _REQUEST_ADD)
        return failed

    def free(handle: ctypes.c_void_p | None) -> int:
        if handle is not None and handle.value in names:
            _drop(handle.value)
        return plain_free(handle)

    return [
        (_LIB, "MXAutogradMarkVariables", mark),
        (_LIB, "MXNDArrayFree", free),
        around(mx.gluon.Parameter, "_init_grad", _init_grad),
    ]


runtime.put_beneath(autograd.PATCH, Patch(_replacements, after_removal=_leaves.clear))
