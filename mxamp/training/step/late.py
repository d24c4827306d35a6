"""Late steps, which do not wait for their gradients, so that the script can load its next batch.

Stock MXNet runs the backward pass while Python goes on, and a step that waited for its check would
lose that. So one operation in MXNet's engine checks the gradients, and runs the fused update only
if they are finite. Python reads its verdict at the next step, or before anything shows a count of
steps. A late step has no result to return.
"""

from __future__ import annotations

import atexit
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Callable

from mxamp._util.agenda import Action, Agenda
from mxamp._util.runtime import runtime
from mxamp.kernels import native
from mxamp.optim.updater import GuardedUpdate
from mxamp.scaling.scaler import LossScaler
from mxamp.training.step import outcome
from mxamp.training.step.outcome import RecentSkips, StepResult


class Waits:
    """Whether late steps pay. A tiny model's backward pass is over before its step begins."""

    SHORT = 3e-4  # seconds; a late step takes about this much more of Python's time
    _LONG_IN_A_ROW, _STEPS_UNMEASURED = 5, 100

    def __init__(self) -> None:
        self._long = self._unmeasured = 0

    @property
    def are_long(self) -> bool:
        return self._long >= self._LONG_IN_A_ROW and self._unmeasured < self._STEPS_UNMEASURED

    def note(self, seconds: float) -> None:
        self._long, self._unmeasured = self._long + 1 if seconds >= self.SHORT else 0, 0

    def note_late_step(self) -> None:
        self._unmeasured += 1


@dataclass
class _Results:
    # Called with the result of every step. For a late step, that is when its verdict is read.
    listeners: list[Callable[[StepResult], None]] = field(default_factory=list)
    unread: dict[LateStep, None] = field(default_factory=dict)

    def announce(self, result: StepResult) -> None:
        for listener in self.listeners:
            listener(result)

    def read_all(self) -> None:
        """For the end of a run, when no further step will read a Trainer's last verdict."""
        for step in list(self.unread):
            step.read()

    def finish_run(self) -> bool:
        """`read_all`, for when the script cannot be given an error. False if one was printed."""
        try:
            self.read_all()
        except Exception as error:  # MXNet's errors also come as IndexError, ValueError and others
            with suppress(OSError, ValueError):  # the stream may be closed
                print(f"mxamp: the last step failed, and was not taken: {error}", file=sys.stderr)
            self.finish_run()
            return False
        return True

    def close(self) -> None:
        self.unread.clear()


results = runtime.process_state(_Results)


@atexit.register
def _finish_process() -> None:
    if not results.finish_run() and isinstance(kernels := native.load(), native.NativeKernels):
        kernels.library.mxamp_exit_with_failure()


class LateStep:
    """It holds no weight and no gradient, so a model that is dropped is freed at once."""

    def __init__(
        self, update: GuardedUpdate, names: Sequence[str], scaler: LossScaler, skips: RecentSkips
    ) -> None:
        self.verdict, self._reset_counts = update.verdict, update.reset_counts
        self._names, self._scaler, self._skips = names, scaler, skips
        self._agenda: Agenda | None = None

    def register(self) -> None:
        results.unread[self] = None

    def read(self) -> None:
        """Wait for the verdict, and count the step once. It raises a failed operator's error."""
        if self._agenda is None:
            self._agenda = Agenda(self._counting(self._result()))
        self._agenda.run()

    def _result(self) -> StepResult:
        if (flags := self.verdict.read()) is None:
            return outcome.verdict(1.0, "error", ())
        names = tuple(compress(self._names, flags))
        return outcome.verdict(1.0, "loss" if flags[-1] else None, names)

    def _counting(self, result: StepResult) -> list[Action]:
        # The optimizer counted the update when it was queued, as a script expects of stock MXNet.
        return [
            *([] if result.applied else [self._reset_counts]),
            outcome.counting(self._scaler, result, was_scaled=True, retry=False),
            partial(results.unread.pop, self, None),
            partial(results.announce, result),
            partial(self._skips.note, result),
        ]
