"""The stages of a step. Each holds only what is known in it; see docs/architecture.md."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, Union

from mxamp._util.agenda import Agenda
from mxamp.training.step.gradients import Gradient, Mask
from mxamp.training.step.outcome import StepResult
from mxamp.training.step.step_state import Losses, StepGroup


class OutsideScale(NamedTuple):
    """A loss scale that the step need not divide by, since the switch or the caller does that."""

    scale: float
    is_beyond_help: bool  # a pass overflowed at every scale, so the scaler need not back off


@dataclass(eq=False)
class Passes:
    """What the backward passes of one step have done."""

    group: StepGroup | None = None
    inherited: StepGroup | None = None  # the latest pass's group, if this Stepper is not in it
    written: set[Gradient] = field(default_factory=set)
    losses: Losses = field(default_factory=Losses)
    outside: OutsideScale | None = None


class Seal(NamedTuple):
    """What has been done to gradients that makes it wrong to add to them."""

    caller: str  # the latest such call
    is_reduced: bool = False
    is_unscaled: bool = False
    # Found by `unscale`, before the caller could clip an infinity into a finite value.
    overflowed: frozenset[str] = frozenset()
    clip_factor: float = 1.0


class Inspection(NamedTuple):
    """What the check found in one Stepper's gradients."""

    active: Mask  # the parameters that this step updates
    cause: str | None  # "loss" or "error", if either skips the step whatever the gradients are
    non_finite: list[str]


class Idle(NamedTuple):
    # The last step's result, until its caller has it. Taking it from a list cannot be interrupted.
    undelivered: list[StepResult | None]


class Accumulating(NamedTuple):
    """Backward passes are writing the gradients, each at a scale of its own."""

    passes: Passes


class Settled(NamedTuple):
    """The gradients are at one scale. More may still be added."""

    passes: Passes
    scale: float
    agenda: Agenda  # what is left to do to the gradients


class Sealed(NamedTuple):
    """The gradients have been reduced, unscaled or clipped, so none can be added."""

    passes: Passes
    scale: float  # that they were computed at
    agenda: Agenda
    seal: Seal


class Checked(NamedTuple):
    """The gradients have been inspected. The group gives its verdict once all members have."""

    passes: Passes
    scale: float
    seal: Seal | None
    inspection: Inspection


class Updating(NamedTuple):
    """The verdict is being carried out. After a skip there is only the step to finish."""

    passes: Passes
    seal: Seal | None
    group: StepGroup
    result: StepResult | None  # None for a late step
    agenda: Agenda
    saturated: list[str]  # float16 weights that the update overflowed


Stage = Union[Idle, Accumulating, Settled, Sealed, Checked, Updating]


def passes_of(stage: Stage) -> Passes | None:
    return None if isinstance(stage, Idle) else stage.passes


def seal_of(stage: Stage) -> Seal | None:
    return stage.seal if isinstance(stage, (Sealed, Checked, Updating)) else None


def stored_scale(stage: Settled | Sealed | Checked) -> float:
    """The scale that the gradient arrays hold."""
    return 1.0 if (seal := seal_of(stage)) and seal.is_unscaled else stage.scale


def gradient_factor(stage: Settled | Sealed | Checked) -> float:
    """What turns the stored gradients into those that the optimizer is to see."""
    return (seal.clip_factor if (seal := seal_of(stage)) else 1.0) / stored_scale(stage)
