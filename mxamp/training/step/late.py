"""A step that does not wait for its gradients, so that the script can load its next batch.

Stock MXNet runs the backward pass while Python goes on, and a step that waited for its check would
lose that. So one operation in MXNet's engine checks the gradients and then updates or skips. Python
counts the update at once, and takes that back if it later hears of a skip. It hears before the next
step, and before anything shows the scaler or the optimizer. Such a step has no result to return.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Callable

from mxamp._util.agenda import Action, Agenda
from mxamp._util.runtime import runtime
from mxamp.optim.updater import Verdict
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
    # Each is told of every step, but unlike a Stepper's observer may be told a step late.
    listeners: list[Callable[[StepResult], None]] = field(default_factory=list)
    unheard: dict[LateStep, None] = field(default_factory=dict)

    def announce(self, result: StepResult) -> None:
        for listener in self.listeners:
            listener(result)

    def hear_all(self) -> None:
        """A Trainer's last step is heard only here, perhaps after the Trainer is gone."""
        for step in list(self.unheard):
            step.hear()

    def close(self) -> None:
        self.unheard.clear()


results = runtime.process_state(_Results)


class LateStep:
    """It holds no weight and no gradient, so a model that is dropped is freed at once."""

    def __init__(
        self, verdict: Verdict, names: Sequence[str], scaler: LossScaler, skips: RecentSkips
    ) -> None:
        self._verdict, self._names, self._scaler, self._skips = verdict, names, scaler, skips
        self._agenda: Agenda | None = None

    def note_queued(self) -> None:
        results.unheard[self] = None

    def hear(self) -> None:
        """The first call waits for the update, and counts the step."""
        if self._agenda is None:
            self._agenda = Agenda(self._consequences(self._verdict.non_finite()))
        if self._agenda:
            self._agenda.run()

    def _consequences(self, non_finite: list[bool] | None) -> list[Action]:
        forget = partial(results.unheard.pop, self, None)
        if non_finite is None:  # it counts as no step, like one that an operator's error ended
            return [self._verdict.uncount, forget]
        *gradients, loss_is_bad = non_finite
        result = outcome.verdict(1.0, loss_is_bad, tuple(compress(self._names, gradients)))
        return [
            *(() if result.applied else (self._verdict.uncount,)),
            outcome.counting(self._scaler, result, was_scaled=True, retry=False),
            forget,
            partial(results.announce, result),
            partial(self._skips.note, result),
        ]
