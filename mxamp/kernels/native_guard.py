"""The guard of csrc/guard.cc, which checks a step and updates or skips inside MXNet's engine."""

from __future__ import annotations

import ctypes
import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import empty, is_on_gpu, is_sparse, stored_values, value_count
from mxamp._mxnet.dtypes import CODE_OF_NAME, FLOAT32, dtype_of
from mxamp._mxnet.memory import host_bytes
from mxamp._mxnet.operators import call, plain_layout_function
from mxamp._mxnet.runtime import is_built_with
from mxamp._util.agenda import Action
from mxamp.kernels.interface import Backup, Guard, Guarded, StepChecks
from mxamp.kernels.native_arrays import address_of, scanned
from mxamp.kernels.rule import Hyperparameters

MAX_KEPT_VALUES = 2**26  # a skip copies them all, and must not be what runs out of memory
_GRADIENT, _SUM, _LOSS, _WITNESS, _STATISTIC, _KEPT = range(6)
_NEVER_RAN = 2  # in place of the flags
_ENTRY = struct.Struct("6q")
_NO_UPDATE = (None, None, None, None, ctypes.c_int64(0), None)

UpdateArguments = Callable[[Hyperparameters], tuple[object, ...]]


def can_guard(kept: Sequence[NDArray]) -> bool:
    """Without MXNet's help, an array in an MKLDNN layout must be waited for."""
    if is_built_with("MKLDNN") and plain_layout_function() is None:
        return False
    are_plain = all(dtype_of(each) == FLOAT32 and not is_sparse(each) for each in kept)
    return are_plain and sum(map(value_count, kept)) <= MAX_KEPT_VALUES


class NativeGuard(Guard):
    def __init__(
        self,
        library: ctypes.CDLL,
        gradients: Sequence[NDArray],
        update: UpdateArguments | None,
        kept: Sequence[NDArray],
    ) -> None:
        self._library, self._gradients, self._update = library, list(gradients), update
        self._rows = {role: [_row(role, each) for each in gradients] for role in (_GRADIENT, _SUM)}
        self._sparse = [i for i, each in enumerate(gradients) if is_sparse(each)]
        self._flags: dict[int, _Flags] = defaultdict(partial(_Flags, len(gradients) + 1))
        sizes = list(map(value_count, kept))
        # Its pages are first touched by a skip, so until then it takes no memory.
        self._kept = Backup(list(kept), sizes, empty((max(sum(sizes), 1),), mx.cpu()))
        self._kept_rows = _backup_rows(_KEPT, self._kept)

    def of_step(self, checks: StepChecks) -> Guarded | None:
        values = [each.values for each in checks.backups]
        losses = [loss for batch in checks.batches for loss in batch.losses]
        if any(map(is_on_gpu, [*losses, *values])) or any(dtype_of(x) != FLOAT32 for x in values):
            return None
        if any(checks.accumulating[i] for i in self._sparse):
            return None
        flags = self._flags[checks.unread]
        undo: list[Action] = [partial(self._queue_undo, flags)] if self._kept_rows else []
        return Guarded(partial(self._actions, checks), undo, flags.read, flags.are_written)

    def _actions(self, checks: StepChecks, hyperparameters: Hyperparameters) -> list[Action]:
        update = self._update(hyperparameters) if self._update else _NO_UPDATE
        return [partial(self._queue, checks, update)]

    def _queue(self, checks: StepChecks, update: tuple[object, ...]) -> object:
        rows = [
            self._rows[_SUM if adds else _GRADIENT][i] for i, adds in enumerate(checks.accumulating)
        ]
        # These arrays must stay alive until the C++ code has copied their handles.
        probes = {i: _probe(self._gradients[i]) for i in self._sparse}
        losses = [
            (role, stored_values(array))
            for batch in checks.batches
            for role, arrays in ((_LOSS, batch.losses), (_WITNESS, batch.witness))
            for array in arrays
        ]
        for i, probe in probes.items():
            rows[i] = _row(_GRADIENT, probe)
        rows += [_row(*each) for each in losses]
        rows += [row for each in checks.backups for row in _backup_rows(_STATISTIC, each)]
        table = _table([*rows, *self._kept_rows])
        flags = self._flags[checks.unread]
        queue = partial(self._library.mxamp_guarded_update, *table, *flags.arguments, *update)
        # One line, since an action must return straight from the call that changes something.
        return (status := queue()) and mx.base.check_call(status)

    def _queue_undo(self, flags: _Flags) -> None:
        count = ctypes.c_int64(len(self._gradients) + 1)
        status = self._library.mxamp_undo(*_table(self._kept_rows), *flags.arguments, count)
        mx.base.check_call(status)


def _probe(gradient: NDArray) -> NDArray:
    """A number that is finite just if a sparse array is. Reading the array's values would wait."""
    return call("norm", call("_mul_scalar", gradient, scalar=0))


def _row(role: int, array: NDArray) -> bytes:
    """A `GuardEntry`, as guard.cc lays it out."""
    return _ENTRY.pack(role, *scanned(array), 0, 0)


def _backup_rows(role: int, backup: Backup) -> list[bytes]:
    """Each array is on the same device as the values."""
    values, offsets = address_of(backup.values), accumulate(backup.sizes, initial=0)
    return [
        _ENTRY.pack(role, array.handle.value, CODE_OF_NAME[FLOAT32], size, values, offset)
        for array, size, offset in zip(backup.arrays, backup.sizes, offsets)
    ]


def _table(rows: Sequence[bytes]) -> tuple[bytes, ctypes.c_int64]:
    return b"".join(rows), ctypes.c_int64(len(rows))


class _Flags:
    """Bytes that a queued operation writes. For a small model `asnumpy` would take too long."""

    def __init__(self, count: int) -> None:
        self._array = empty((count,), mx.cpu(), "uint8")
        self._bytes = host_bytes(self._array)  # no operator of MXNet's is ever given the array
        self.arguments = self._array.handle, self._bytes.obj

    def are_written(self) -> bool:
        return bytes(self._bytes)[0] != _NEVER_RAN

    def read(self) -> list[bool] | None:
        self._array.wait_to_read()
        flags = bytes(self._bytes)
        return None if _NEVER_RAN in flags else list(map(bool, flags))
