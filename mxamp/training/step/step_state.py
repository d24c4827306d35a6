"""What the Steppers of one step share, and the losses that it has to check."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import stored_values
from mxamp._util.agenda import Agenda
from mxamp.kernels import scan
from mxamp.kernels.interface import LossBatch
from mxamp.scaling.scaler import LossScaler
from mxamp.training.step.gradients import Gradient
from mxamp.training.step.outcome import StepResult

_MAX_LOSSES_HELD = 256


@dataclass(eq=False)
class StepGroup:
    """Steppers that apply or skip together, and the scale of their backward passes."""

    scale: float
    scaler: LossScaler | None  # None if the caller advances the schedule
    members: list[weakref.ref[Any]] = field(default_factory=list)  # Steppers
    is_scaled: bool = True
    is_inherited: bool = False  # another Trainer's scaler scaled the gradients, and counts the step
    is_outside: bool = False  # the gradients do not hold the scale; see `OutsideScale`
    is_retried: bool = False  # run_step will repeat the batch after an overflow
    last_losses: list[NDArray] = field(default_factory=list)  # of the latest `scale_loss`
    has_run: bool = False  # a backward pass has started from one of its losses
    result: StepResult | None = None  # set by the first member to step
    agenda: Agenda = field(default_factory=Agenda)  # what follows from the result, for all members


class Losses:
    """The losses behind the present gradients. One that is not finite skips the step."""

    def __init__(self) -> None:
        self.batches: list[LossBatch] = []
        self.has_failure = False

    def add(self, losses: list[NDArray], accumulating: list[Gradient]) -> None:
        """Call it before their backward pass, with the gradients that it will add to."""
        held = [each for each in accumulating if each.is_current]
        if held and self.batches:
            smallest = min((stored_values(each.array) for each in held), key=lambda x: x.size)
            self.batches[-1].witness.append(smallest.copy())
        if len(self.batches) > _MAX_LOSSES_HELD:
            bad = self.non_finite(zeroed_too=False)[:1]
            self.batches = [LossBatch(bad, [])]
        self.batches.append(LossBatch(losses, []))

    def add_nan(self, is_failure: bool) -> None:
        """Have the step skipped, unless the script drops the batch. A failure is an operator's."""
        self.batches.append(LossBatch([mx.nd.full(1, math.nan, mx.cpu())], []))
        self.has_failure |= is_failure

    def all(self) -> list[NDArray]:
        return [loss for batch in self.batches for loss in batch.losses]

    def non_finite(self, zeroed_too: bool) -> list[NDArray]:
        """Without `zeroed_too`, batches that the script dropped by `zero_grad` do not count."""
        losses = self.all()
        if not zeroed_too and not scan(losses).all_finite():
            losses = []
            for batch in self.batches:
                is_zeroed = batch.witness and scan(batch.witness).sum_of_squares() == 0
                losses = [] if is_zeroed else losses + batch.losses
        return [losses[i] for i in scan(losses).non_finite()]
