"""Keeping a step from being taken after one of its operators has failed.

MXNet's engine leaves out whatever depends on a failed operator, but only until Python has been
given the error. After that, queued operations run on memory that was never written, and nothing
shows that an array is garbage. So before a wait raises such an error, the open steps are asked
whether their gradients depend on it. That waits for them, and so for any late update, which the
engine still leaves out. The steps that do depend on it are marked, and will be skipped.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.patches import autograd, waits
from mxamp._util.runtime import runtime
from mxamp.kernels import cpu_choice
from mxamp.training.step.late import results
from mxamp.training.step.stepper import Stepper, all_steppers, statistics_in_use


@dataclass
class _Errors:
    """What is known of the errors that Python has been given, for passes that are yet to run."""

    count: int = 0
    recorded_before: int = 0  # operators with a lower number were recorded before the last error
    failed: set[str] = field(default_factory=set)  # the recorded names of results that are garbage

    def close(self) -> None:
        self.recorded_before, self.failed = 0, set()

    def note(self, handles: Sequence[int]) -> None:
        self.count, self.recorded_before = self.count + 1, autograd.next_operator_number()
        self.note_failed(map(autograd.borrowed, handles))

    def note_failed(self, arrays: Iterable[NDArray]) -> None:
        self.failed.update(filter(None, map(autograd.recorded_name, arrays)))

    def may_have_spoilt(self, heads: Sequence[NDArray]) -> bool:
        """Whether one was computed before the last error, or from an array that raised an error.

        A forward pass that catches an error and goes on by another way is not spoilt.
        """
        if not self.recorded_before:
            return False
        numbers = [x for x in map(autograd.operator_number, heads) if x is not None]
        if any(number < self.recorded_before for number in numbers):
            return True
        if numbers and self.failed and self.failed.isdisjoint(autograd.recorded_operators(heads)):
            self.failed.clear()  # the script has moved on, and searching each graph takes time
        return bool(numbers and self.failed)


errors = runtime.process_state(_Errors)


def fail_steps(steppers: Sequence[Stepper]) -> None:
    """Have their open steps skipped, and restore the running statistics from before the batch."""
    opened = [each for each in steppers if each.note_failure()]
    for saved in statistics_in_use(opened) if opened else ():
        if saved.statistics.arrays:
            mx.nd.waitall()  # the engine does not know that a backward pass writes them
            saved.before_batch.restore(saved.statistics)


def _wait(handles: waits.Handles, wait: waits.Wait) -> None:
    failed = _steps_that_failed(handles) if all_steppers.active or results.unread else []
    try:
        mx.base.check_call(wait())
    except Exception:
        if not _is_in_operator():
            errors.note(handles or ())
            fail_steps(failed)
        raise


def _steps_that_failed(handles: waits.Handles) -> list[Stepper]:
    """Empty if waiting for these arrays will raise no error."""
    has_failed = cpu_choice()[0].has_failed
    busy = [x for ref in all_steppers.active.keyrefs() if (x := ref()) and x.is_busy]
    # A late step is here even if its Trainer is gone.
    queued = [step.verdict.array for step in list(results.unread) if not step.verdict.has_begun()]
    if not (busy or queued) or _is_in_operator() or (handles and has_failed(handles) is False):
        return []

    def may_have_failed(arrays: Sequence[NDArray]) -> bool:
        # A list, so that every array is waited for, and not only those up to the first failed one.
        return [has_failed([array.handle.value]) for array in arrays].count(False) < len(arrays)

    may_have_failed(queued)  # waits until the engine has run these updates, or left them out
    return [each for each in busy if may_have_failed(each.arrays_of_step())]


def _is_in_operator() -> bool:
    """MXNet runs a CustomOp or a Function on its own threads, which must not wait for a step."""
    return isinstance(threading.current_thread(), threading._DummyThread)  # noqa: SLF001


waits.set_handler(_wait)
