"""The end of a step: telling the scaler, the log and the caller what happened."""

from __future__ import annotations

import logging
import warnings
from collections import deque
from typing import NamedTuple

from mxamp._util.agenda import Action
from mxamp.errors import DivergenceError
from mxamp.scaling.scaler import LossScaler
from mxamp.scaling.schedule import Outcome

_log = logging.getLogger("mxamp")
_MANY_SKIPS, _WINDOW = 10, 50
CALM_STEPS = 20


class StepResult(NamedTuple):
    """What one step did. Like any tuple it is always true, so test `applied`.

    Attributes:
        applied: Whether the weights were updated.
        loss_scale: The scale that this step used; 1 if its gradients were not scaled.
        reason: Why it was skipped: "gradient"; "loss" if the loss itself was not finite; or "error"
            if an operator failed. Only the first lowers the scale. None if it was applied.
        non_finite: The parameters whose gradients were not finite.

    Example:
        >>> weight = mx.gluon.Parameter("w", shape=1)
        >>> weight.initialize("zeros")
        >>> trainer = mxamp.init_trainer(mx.gluon.Trainer([weight], "sgd"))
        >>> with mx.autograd.record(), mxamp.scale_loss(weight.data().sqrt(), trainer) as scaled:
        ...     scaled.backward()
        >>> trainer.step(1)
        StepResult(applied=False, loss_scale=65536.0, reason='gradient', non_finite=('w',))
    """

    applied: bool
    loss_scale: float
    reason: str | None
    non_finite: tuple[str, ...]


class RecentSkips:
    """Warns once if many steps are skipped. A few are normal while the scale settles."""

    def __init__(self) -> None:
        self._recent: deque[bool] | None = deque(maxlen=_WINDOW)
        self._applied_in_a_row = 0
        self.last_reason: str | None = None

    @property
    def is_calm(self) -> bool:
        """A run that has just begun, or has just skipped a step, is likely to skip."""
        return self._applied_in_a_row >= CALM_STEPS

    def note(self, result: StepResult) -> None:
        self.last_reason = result.reason
        self._applied_in_a_row = self._applied_in_a_row + 1 if result.applied else 0
        if self._recent is None:
            return
        self._recent.append(not result.applied)
        if not result.applied and sum(self._recent) >= _MANY_SKIPS:
            steps, self._recent = len(self._recent), None
            may_be_scale = result.reason == "gradient" and result.loss_scale > 1
            more = ", and mxamp.run_step loses no batch to a scale that is too high" * may_be_scale
            warnings.warn(
                f"{_MANY_SKIPS} of the last {steps} steps were skipped, the latest because "
                f"{skip_cause(result)}. mxamp.diagnose finds the cause{more}.",
                RuntimeWarning,
                stacklevel=2,
            )


def verdict(scale: float, cause: str | None, non_finite: tuple[str, ...]) -> StepResult:
    """`cause` is "loss" or "error", if either skips the step whatever the gradients are."""
    reason = cause or ("gradient" if non_finite else None)
    return StepResult(reason is None, scale, reason, non_finite)


def counting(scaler: LossScaler, result: StepResult, was_scaled: bool, retry: bool) -> Action:
    """The action that counts the step in the scaler, which may change its scale."""
    if result.applied:
        return scaler.advancing(Outcome.CLEAN if was_scaled else Outcome.APPLIED)
    _log.info("step %d skipped: %s", scaler.steps + 1, skip_cause(result))
    # A shared scaler may have been lowered since this step's pass, and must not be lowered twice.
    if result.reason == "gradient" and was_scaled and scaler.loss_scale >= result.loss_scale:
        return scaler.advancing(Outcome.RETRY if retry else Outcome.OVERFLOW)
    return scaler.advancing(Outcome.SKIPPED)


def has_diverged(scaler: LossScaler, result: StepResult) -> bool:
    limit = scaler.max_consecutive_skips
    return not result.applied and limit is not None and scaler.consecutive_skips >= limit


def divergence(scaler: LossScaler, result: StepResult) -> DivergenceError:
    if result.reason == "error":
        advice = "The script has caught that operator's error, and gone on."
    elif result.reason == "loss":
        advice = (
            "No loss scale can help. Check the data for NaNs, or lower the learning rate. In "
            "float16, keep the layer whose output overflows in float32, or use bfloat16."
        )
    elif result.loss_scale > 1:
        advice = (
            "Try a lower init_scale, with dynamic=True and less hysteresis and tolerance, "
            "or a higher max_consecutive_skips."
        )
    else:
        advice = (
            "The scale is not the cause. Try a lower learning rate, and look for a root, logarithm "
            "or division at zero, whose gradient is infinite. Check the data for NaNs too, since "
            "a ReLU can hide them from the loss."
        )
    return DivergenceError(
        f"{scaler.consecutive_skips} steps in a row were skipped, the last because "
        f"{skip_cause(result)}. The weights are those of the last good step. {advice} "
        "Call mxamp.diagnose(trainer, compute_loss) to find the layer."
    )


def skip_cause(result: StepResult) -> str:
    if result.reason == "error":
        return "an operator failed"
    names = ", ".join(result.non_finite[:8])
    if len(result.non_finite) > 8:
        names += f" and {len(result.non_finite) - 8} more"
    if result.reason == "loss":
        return "the loss is not finite" + (f" (nor are the gradients of {names})" if names else "")
    return f"the gradients of {names} are not finite at loss scale {result.loss_scale:g}"
