"""What a Stepper needs from the thing that it trains, and the check of that thing's gradients."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Protocol

from mxamp._util.agenda import Action
from mxamp.kernels.interface import StepChecks
from mxamp.optim.updater import GuardedUpdate
from mxamp.training.step.gradients import Gradients, Mask
from mxamp.training.step.stages import Inspection, Passes, Seal

import numpy


class Target(Protocol):
    """A Trainer or Module, as the Stepper sees it."""

    def gradients(self, reread: bool = False) -> Gradients:
        """`reread` says that the arrays may have been given new names in MXNet's record."""

    def weight_dtypes(self) -> list[str]:
        """The dtypes of all parameters, initialised or not."""

    def callers_scale(self) -> float | None:
        """The scale that the caller has put into both the loss and `rescale_grad`, if any."""

    def sums_gradients(self) -> bool:
        """Whether there are several devices or workers, or a subclass has a sum of its own."""

    def reduction(self) -> list[Action]:
        """The actions that sum the gradients over devices and workers."""

    def any_worker(self, flags: numpy.ndarray) -> numpy.ndarray | None:
        """Each flag, raised if any worker raised it; None without other workers."""

    def update(self, active: Mask, factor: float, ignore_stale: bool) -> list[Action]:
        """Apply the optimizer to the `active` gradients times `factor`."""

    def guarded_update(self, checks: StepChecks) -> GuardedUpdate | None:
        """An update of all weights that checks the gradients itself, if there can be one."""

    def overflowed_weights(self) -> Sequence[int]:
        """The positions of the float16 parameters that the update left not finite."""


def inspection(target: Target, passes: Passes, seal: Seal | None, is_checked: bool) -> Inspection:
    """Wait for the reduced gradients and their losses, and find those that are not finite."""
    gradients, is_checked = target.gradients(), is_checked or passes.losses.has_failure
    active, bad = gradients.active(), ~gradients.every
    if seal and seal.overflowed:
        bad = numpy.array([name in seal.overflowed for name in gradients.names], bool)
    if passes.outside is not None and is_checked:
        bad |= gradients.flagged() & active
    if not passes.written and passes.group is not None:
        passes.losses.add(passes.group.last_losses, [])
    loss_is_bad, losses = False, passes.losses.all()
    if target.any_worker(active[:0]) is not None:
        # Summed gradients are the same everywhere, but each worker has its own loss and its own
        # used parameters. All must decide alike, so they share those.
        loss_is_bad = is_checked and bool(passes.losses.non_finite(zeroed_too=False))
        flags = target.any_worker(numpy.concatenate([active, bad, [loss_is_bad]]))
        assert flags is not None
        (active, bad), loss_is_bad, losses = numpy.split(flags[:-1], 2), bool(flags[-1]), []
    if is_checked and not gradients.all_finite(active, losses):
        bad = bad | gradients.non_finite(active)
        loss_is_bad = loss_is_bad or bool(losses and passes.losses.non_finite(bad.any()))
    names = list(compress(gradients.names, bad.tolist()))
    cause = "error" if passes.losses.has_failure else "loss"
    return Inspection(active, cause if loss_is_bad else None, names)
