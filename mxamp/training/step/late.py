"""A step that does not wait for its gradients, so that the script can load its next batch.

Stock MXNet runs the backward pass while Python goes on, and a step that waited for its check would
lose that. So one operation in MXNet's engine checks the gradients and then updates or skips. Python
counts the update at once, and takes that back if it later hears of a skip. It hears before the next
step, and before anything shows the scaler or the optimizer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable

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
            step.result()

    def close(self) -> None:
        self.unheard.clear()


results = runtime.process_state(_Results)


class LateStep:
    """It holds no weight and no gradient, so a model that is dropped is freed at once."""

    def __init__(
        self, verdict: Verdict, names: Sequence[str], scaler: LossScaler, skips: RecentSkips
    ) -> None:
        self._verdict, self._names, self._scaler, self._skips = verdict, names, scaler, skips
        self._heard: tuple[StepResult, Agenda] | None = None

    def note_queued(self) -> None:
        results.unheard[self] = None

    def result(self) -> StepResult:
        """The first call waits for the update, and counts the step."""
        if self._heard is None:
            *gradients, loss_is_bad = self._verdict.non_finite()
            names = tuple(name for name, is_bad in zip(self._names, gradients) if is_bad)
            result = outcome.verdict(1.0, loss_is_bad, names)
            self._heard = result, Agenda(self._consequences(result))
        result, agenda = self._heard
        if agenda:
            agenda.run()
        return result

    def _consequences(self, result: StepResult) -> list[Action]:
        return [
            *(() if result.applied else (self._verdict.uncount,)),
            outcome.counting(self._scaler, result, was_scaled=True, retry=False),
            partial(results.unheard.pop, self, None),
            partial(results.announce, result),
            partial(self._skips.note, result),
        ]


class LateResult:
    """Stands for a `StepResult`. An unedited script never reads it, and so never waits."""

    def __init__(self, step: LateStep) -> None:
        self._result = step.result

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Which kind a step returns depends on a timing, so `isinstance` must not tell."""
        return StepResult

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result(), name)

    def __iter__(self) -> Iterator[object]:
        return iter(self._result())

    def __len__(self) -> int:
        return len(StepResult._fields)

    def __getitem__(self, index: int) -> object:
        return self._result()[index]

    def __eq__(self, other: object) -> bool:
        return self._result() == other

    def __hash__(self) -> int:
        return hash(self._result())

    def __repr__(self) -> str:
        return repr(self._result())

    def __reduce__(self) -> tuple[type[StepResult], tuple[object, ...]]:
        return StepResult, tuple(self._result())
