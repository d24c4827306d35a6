"""A step that does not wait for its gradients, so that the script can load its next batch.

Stock MXNet runs the backward pass while Python goes on, and a step that waited for its check would
lose that. So one operation in MXNet's engine checks the gradients and then updates or skips. Python
counts the update at once, and takes that back if it later hears of a skip. It hears before a step
that uses the counts, and before anything shows them. Such a step has no result to return.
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
    unheard: dict[LateSteps, None] = field(default_factory=dict)

    def announce(self, result: StepResult) -> None:
        for listener in self.listeners:
            listener(result)

    def hear_all(self) -> None:
        """A Trainer's last step is heard only here, perhaps after the Trainer is gone."""
        for steps in list(self.unheard):
            steps.hear()

    def close(self) -> None:
        self.unheard.clear()


results = runtime.process_state(_Results)


class LateSteps:
    """Steps in a row that Python hears of together.

    A script that reads no result runs many steps ahead of stock MXNet, and then sleeps. Woken for
    each step, Python would start with cold caches, on a core that OpenMP's threads are using.
    It holds no weight and no gradient, so a model that is dropped is freed at once.
    """

    MOST = 64  # below the default `max_consecutive_skips`, which only a step that waits enforces

    def __init__(self, names: Sequence[str], scaler: LossScaler, skips: RecentSkips) -> None:
        self._names, self._scaler, self._skips = names, scaler, skips
        self.verdicts: list[Verdict] = []
        self._agenda: Agenda | None = None

    @property
    def has_room(self) -> bool:
        """Whether the next step may be queued before these are heard."""
        if self._agenda is not None or not 0 < len(self.verdicts) < self.MOST:
            return False
        # A script that reads a result in each step is never more than two ahead.
        last_but_one = self.verdicts[-2:][0]
        return self.takes(last_but_one) and not last_but_one.is_ready()

    def takes(self, verdict: Verdict) -> bool:
        """An update behind others must be the same whether or not they are skipped."""
        if not self.verdicts:
            return True
        return verdict.ignores_counts and verdict.indices == self.verdicts[0].indices

    def adding(self, verdict: Verdict) -> list[Action]:
        return [
            partial(self.verdicts.append, verdict),
            partial(results.unheard.update, {self: None}),
        ]

    def hear(self) -> None:
        """The first call waits for the updates, and counts the steps."""
        if self._agenda is None:
            self._agenda = Agenda(self._consequences())
        if self._agenda:
            self._agenda.run()

    def _consequences(self) -> list[Action]:
        # Raising an operator's error clears it, and steps still queued would then run on garbage.
        flags = [verdict.non_finite() for verdict in reversed(self.verdicts)][::-1]
        # One that never ran counts as no step, like one that an operator's error ended.
        heard = [self._result(each) for each in flags if each is not None]
        applied = sum(result.applied for result in heard)
        return [
            # The counts from before the next of these are those after so many updates.
            *(verdict.uncount for verdict in self.verdicts[applied:][:1]),
            *(partial(self._counting, result) for result in heard),
            partial(results.unheard.pop, self, None),
        ]

    def _result(self, non_finite: list[bool]) -> StepResult:
        *gradients, loss_is_bad = non_finite
        return outcome.verdict(1.0, loss_is_bad, tuple(compress(self._names, gradients)))

    def _counting(self, result: StepResult) -> list[Action]:
        return [
            outcome.counting(self._scaler, result, was_scaled=True, retry=False),
            partial(results.announce, result),
            partial(self._skips.note, result),
        ]
