"""The guard of csrc/guard.cc, which checks a step and updates or skips inside MXNet's engine."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import empty, is_on_gpu, stored_values
from mxamp._mxnet.dtypes import CODE_OF_NAME, FLOAT32, dtype_of
from mxamp._mxnet.memory import host_bytes
from mxamp._util.agenda import Action
from mxamp.kernels.interface import Backup, Guard, StepChecks
from mxamp.kernels.native_arrays import address_of, scanned
from mxamp.kernels.rule import Hyperparameters

_GRADIENT, _SUM, _LOSS, _WITNESS, _STATISTIC = range(5)
_NEVER_RAN = 2  # the value of every flag until the guard runs
_ENTRY = struct.Struct("6q")


class NativeGuard(Guard):
    def __init__(
        self,
        library: ctypes.CDLL,
        gradients: Sequence[NDArray],
        update_arguments: Callable[[Hyperparameters], tuple[object, ...]],
    ) -> None:
        self._library, self._update_arguments = library, update_arguments
        self._rows = {role: [_row(role, each) for each in gradients] for role in (_GRADIENT, _SUM)}
        self.verdict = self._flags = _Flags(len(gradients) + 1)

    def can_make(self, checks: StepChecks) -> bool:
        values = [each.values for each in checks.backups]
        losses = [loss for batch in checks.batches for loss in batch.losses]
        is_on_cpu = not any(map(is_on_gpu, [*losses, *values]))
        return is_on_cpu and all(dtype_of(each) == FLOAT32 for each in values)

    def actions(self, checks: StepChecks, hyperparameters: Hyperparameters) -> list[Action]:
        return [partial(self._queue, checks, self._update_arguments(hyperparameters))]

    def _queue(self, checks: StepChecks, update: tuple[object, ...]) -> object:
        rows = [
            self._rows[_SUM if adds else _GRADIENT][i] for i, adds in enumerate(checks.accumulating)
        ]
        # These arrays must stay alive until the C++ code has copied their handles.
        losses = [
            (role, stored_values(array))
            for batch in checks.batches
            for role, arrays in ((_LOSS, batch.losses), (_WITNESS, batch.witness))
            for array in arrays
        ]
        rows += [_row(*each) for each in losses]
        rows += [row for each in checks.backups for row in _statistic_rows(each)]
        table = b"".join(rows), ctypes.c_int64(len(rows))
        queue = partial(self._library.mxamp_guarded_update, *table, *self._flags.arguments, *update)
        # One line, since an action must return straight from the call that changes something.
        return (status := queue()) and mx.base.check_call(status)


def _row(role: int, array: NDArray) -> bytes:
    """A `GuardEntry`, as guard.cc lays it out."""
    return _ENTRY.pack(role, *scanned(array), 0, 0)


def _statistic_rows(backup: Backup) -> list[bytes]:
    values, offsets = address_of(backup.values), accumulate(backup.sizes, initial=0)
    return [
        _ENTRY.pack(_STATISTIC, array.handle.value, CODE_OF_NAME[FLOAT32], size, values, offset)
        for array, size, offset in zip(backup.arrays, backup.sizes, offsets)
    ]


class _Flags:
    """The guard's verdict. It is read in place, since `asnumpy` is slow beside a small step."""

    def __init__(self, count: int) -> None:
        self.array = empty((count,), mx.cpu(), "uint8")
        self._bytes = host_bytes(self.array)  # stays valid, as no operator is ever given the array
        self.arguments = self.array.handle, self._bytes.obj

    def has_begun(self) -> bool:
        return bytes(self._bytes)[0] != _NEVER_RAN

    def read(self) -> list[bool] | None:
        self.array.wait_to_read()
        flags = bytes(self._bytes)
        return None if _NEVER_RAN in flags else list(map(bool, flags))
