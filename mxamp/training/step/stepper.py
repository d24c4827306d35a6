"""The state machine of a training step: accumulate, reduce, check, then update or skip.

Trainers, Modules and the other front ends reach it through a `Target`. Whatever changes an array
or a counter is an action on an `Agenda`, so that a step that was interrupted can be finished.
"""

from __future__ import annotations

import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Callable, Protocol

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.dtypes import LOW, dtype_of
from mxamp._mxnet.operators import call
from mxamp._util.agenda import Action, Agenda
from mxamp._util.messages import some
from mxamp._util.runtime import runtime
from mxamp.errors import AmpError
from mxamp.scaling.scaler import LossScaler
from mxamp.training.step import outcome
from mxamp.training.step.carried import follower
from mxamp.training.step.gradients import Gradient, Gradients, Mask
from mxamp.training.step.outcome import StepResult
from mxamp.training.step.statistics import Snapshot
from mxamp.training.step.step_state import Finding, Losses, Stage, StepGroup, StepState

import numpy

_LARGEST_FLOAT16 = float(numpy.finfo(numpy.float16).max)
Observer = Callable[["Stepper", StepResult], None]  # called after each step


@dataclass
class _AllSteppers:
    observers: list[Observer] = field(default_factory=list)
    # A skipped batch may have passed through their frozen layers too, as through a GAN's critic.
    recent: deque[weakref.ref[Stepper]] = field(default_factory=partial(deque, maxlen=16))


all_steppers = runtime.process_state(_AllSteppers)


class Target(Protocol):
    """What is being trained."""

    def gradients(self, reread: bool = False) -> Gradients:
        """`reread` says that the arrays may have been given new names in MXNet's record."""

    def weight_dtypes(self) -> list[str]:
        """Of all parameters, initialised or not."""

    def callers_scale(self) -> float | None:
        """The scale that the caller has put into both the loss and `rescale_grad`, if any."""

    def reduction(self) -> list[Action] | None:
        """The sum over devices and workers; None if there is nothing to sum."""

    def any_worker(self, flags: numpy.ndarray) -> numpy.ndarray | None:
        """Each flag, raised if any worker raised it; None without other workers."""

    def update(self, active: Mask, factor: float, ignore_stale: bool) -> list[Action]:
        """Apply the optimizer to the `active` gradients times `factor`."""

    def overflowed_weights(self) -> Sequence[int]:
        """The positions of the float16 parameters that the update left not finite."""


class Stepper:
    def __init__(self, target: Target, scaler: LossScaler) -> None:
        self.scaler, self.scaler_is_default = scaler, True
        self.statistics = Snapshot()
        self.statistics_before_pass = Snapshot()  # for repeating a backward pass
        self.has_warned_of_underflow = False
        self.observers: list[Observer] = []
        self.is_implicit = False  # nobody called `init_trainer` for it
        self.repaired: list[str] = []  # the layers that `run_step` has moved to float32
        self.skips = outcome.RecentSkips()
        self._target, self._state = target, StepState()
        self._undelivered: list[StepResult] = []

    @property
    def stage(self) -> Stage:
        return Stage.FINISHED if self._undelivered else self._state.stage

    @property
    def group(self) -> StepGroup | None:
        return self._state.group

    @property
    def is_reduced(self) -> bool:
        return self._state.is_reduced

    @property
    def needs_to_see_passes(self) -> bool:
        """Whether a backward pass that it was not told of could make its next step wrong."""
        if self.stage not in (Stage.IDLE, Stage.FINISHED):
            return True
        sums = (each for each in self.gradients().all if each.accumulates)
        return any(each.scale != 1 or dtype_of(each.array) in LOW for each in sums)

    def gradients(self) -> Gradients:
        return self._target.gradients()

    def weight_dtypes(self) -> list[str]:
        return self._target.weight_dtypes()

    def callers_scale(self) -> float | None:
        return self._target.callers_scale()

    def save_statistics(self) -> None:
        self.statistics.take(self.gradients().statistics)

    # Accumulating.

    def reopen(self, caller: str) -> None:
        """More gradients are coming. If those here are final, their step was abandoned."""
        state = self._state
        if state.is_updating and state.agenda.has_begun:
            self._run(state.agenda)
            warnings.warn(
                "the last step was interrupted and not repeated; it has now been finished, after "
                "this batch's forward pass. Call step() again after an error in it.",
                RuntimeWarning,
                stacklevel=2,
            )
        elif state.stage not in (Stage.IDLE, Stage.ACCUMULATING):
            gradients = self.gradients()
            if state.sealed_by is not None:
                if gradients.accumulating.any() and gradients.sum_of_squares(
                    gradients.accumulating
                ):
                    raise AmpError(
                        f"{caller} was called after {state.sealed_by} and before step(). With "
                        f"grad_req='add', call {state.sealed_by} once, after the last micro-batch, "
                        "and then step(); or drop the batch with zero_grad()."
                    )
                gradients.forget()
            self._state = StepState()
        self._undelivered = []

    def abandon(self, caller: str) -> None:
        """Start afresh, at the scaler's present scale."""
        self.reopen(caller)
        self._state = StepState()

    def join(self, group: StepGroup) -> None:
        if self._state.group is not group:
            group.members.append(weakref.ref(self))
            self._state.group = group

    def note_pass(
        self, written: set[Gradient], group: StepGroup | None, losses: list[NDArray]
    ) -> None:
        """A backward pass is about to write these gradients. `reopen` comes first."""
        state = self._state
        accumulating = [each for each in written if each.accumulates]
        if not state.written:
            self.save_statistics()
        elif not accumulating and state.written <= written:
            state.losses = Losses()  # of a batch that was dropped without a step
        state.losses.add(losses, accumulating)
        state.written |= written
        state.scale = None
        if group is not None and group is not state.group:
            state.inherited = group

    def note_outside_scale(self, scale: float, is_beyond_help: bool = False) -> None:
        """`is_beyond_help`: the pass overflowed at every scale, so the scaler need not back off."""
        self._state.outside_scale = scale
        self._state.is_beyond_help |= is_beyond_help

    # Sealing.

    def reduce(self, caller: str) -> None:
        """Sum the gradients over devices and workers, exactly once in a step."""
        state = self._settled()
        if state is None or state.is_reduced or (summing := self._target.reduction()) is None:
            return
        gradients = self.gradients()
        # A leftover from an earlier step must not enter the sum.
        is_summed = numpy.array([entry.is_summed for entry in gradients.entries], bool)
        is_leftover = ~(gradients.fresh() | gradients.accumulating | is_summed)
        leftover = partial(gradients.zero, is_leftover)
        scale = _stored_scale(state)
        agenda = Agenda([leftover, *summing, partial(_note_summed, gradients.all, scale)])
        state.is_reduced, state.sealed_by, state.agenda = True, caller, agenda
        self._run(agenda)

    def unscale(self) -> float:
        """Returns the scale that the gradients had."""
        state = self._with_new_gradients("unscale()")
        if state.is_unscaled:
            raise AmpError("unscale() was already called since the last step()")
        gradients = self.gradients()
        active = gradients.fresh().any(axis=0)
        if self.scaler.enabled and not gradients.all_finite(active):
            state.overflowed = set(compress(gradients.names, gradients.non_finite(active)))
        # A sum over workers may have filled arrays that no backward pass here wrote.
        agenda = Agenda(_rescaling(gradients.chosen(active | state.is_reduced), 1.0))
        state.is_unscaled, state.sealed_by, state.agenda = True, "unscale()", agenda
        self._run(agenda)
        return state.scale or 1.0

    def squared_norm(self) -> float:
        """Of the true, reduced gradients, as clipped so far."""
        state = self._with_new_gradients("clip_grad_norm()")
        self.reduce("clip_grad_norm()")
        gradients = self.gradients()
        active = gradients.fresh().any(axis=0)
        agreed = self._target.any_worker(active)
        squares = gradients.sum_of_squares(active if agreed is None else agreed)
        return squares * _gradient_factor(state) ** 2

    def clip(self, factor: float) -> None:
        state = self._state
        state.clip_factor, state.sealed_by = state.clip_factor * factor, "clip_grad_norm()"

    # Stepping.

    def step(self, ignore_stale: bool = False) -> None:
        """Check, and then update or skip; or finish doing so. `take_result` comes next."""
        state, gradients = self._state, self.gradients()
        if not state.is_updating:
            if self._settled() is None:
                return
            state = self._state
            group = state.group or self._implied_group()
            if not ignore_stale and (group.result is None or group.result.applied):
                _refuse_stale(gradients)
            if group.result is None:
                self._decide(group)
            self._run(group.agenda)
            assert group.result and state.finding
            actions: list[Action] = [partial(self._finish, state, group.result)]
            if group.result.applied:
                update = partial(self._update, state, state.finding.active, ignore_stale)
                actions = [update, partial(self._saturate, state), *actions]
            state.is_updating, state.agenda = True, Agenda(actions)
        self._run(state.agenda)
        self._report(state)

    def take_result(self) -> StepResult | None:
        return self._undelivered.pop() if self._undelivered else None

    def any_worker(self, flag: bool) -> bool:
        agreed = self._target.any_worker(numpy.array([flag]))
        return flag if agreed is None else bool(agreed[0])

    def examine(self) -> Finding:
        self.reduce("step()")
        state, gradients = self._state, self.gradients()
        if state.finding is not None:
            return state.finding
        active = gradients.fresh().any(axis=0)
        bad = numpy.array([name in state.overflowed for name in gradients.names], bool)
        if state.outside_scale is not None and self.scaler.enabled:
            bad |= gradients.flagged() & active
        if not state.written and state.group is not None:
            state.losses.add(state.group.last_losses, [])
        is_checked, loss_is_bad, losses = self.scaler.enabled, False, state.losses.all()
        if self._target.any_worker(active[:0]) is not None:
            # Summed gradients are the same everywhere; these are what a worker alone knows.
            loss_is_bad = is_checked and bool(state.losses.non_finite(zeroed_too=False))
            flags = self._target.any_worker(numpy.concatenate([active, bad, [loss_is_bad]]))
            assert flags is not None
            (active, bad), loss_is_bad, losses = numpy.split(flags[:-1], 2), bool(flags[-1]), []
        if is_checked and not gradients.all_finite(active, losses):
            bad = bad | gradients.non_finite(active)
            loss_is_bad = loss_is_bad or bool(losses and state.losses.non_finite(bad.any()))
        state.finding = Finding(active, loss_is_bad, list(compress(gradients.names, bad.tolist())))
        return state.finding

    def discard(self) -> None:
        gradients = self.gradients()
        gradients.zero(gradients.accumulating)
        gradients.forget()

    def restore_statistics(self) -> None:
        self.statistics.restore_if_spoilt(self.gradients().statistics)

    def _run(self, agenda: Agenda) -> None:
        if agenda:
            with mx.autograd.pause():
                agenda.run()

    def _settled(self) -> StepState | None:
        """The state, with all gradients at one scale; None if the step is past using them."""
        state = self._state
        if state.is_updating:
            return None
        self._run(state.agenda)
        if state.finding is not None:
            return state
        gradients = self.gradients()
        fresh = gradients.fresh()
        if self._undelivered and not fresh.any():
            return None
        self._undelivered = []
        if state.scale is None:
            state.scale = self._common_scale(gradients.chosen(fresh))
        # Checked each time, since another Trainer may have unscaled an array that both have.
        in_use = gradients.chosen(fresh.any(axis=0) | gradients.accumulating)
        state.agenda = Agenda(_rescaling(in_use, _stored_scale(state)))
        self._run(state.agenda)
        return state

    def _common_scale(self, fresh: list[Gradient]) -> float:
        state, group = self._state, self._state.group
        if unseen := [each for each in fresh if not each.is_current]:
            # Written by hand, or before the Trainer was wrapped: an open `scale_loss` claims those.
            _set_scale(unseen, group.scale if group and not state.written else 1.0)
            if group and group.has_run:
                self._target.gradients(reread=True)
        scales = {each.scale for each in fresh}
        return (
            group.scale if group and (group.scale in scales or not scales) else max(scales or [1.0])
        )

    def _with_new_gradients(self, caller: str) -> StepState:
        gradients = self.gradients()
        self.refuse_callers_scale(caller)
        is_new = self._state.group or gradients.fresh().any() or not gradients.entries
        if not is_new or (state := self._settled()) is None:
            raise AmpError(f"{caller} was called before backward(): there are no new gradients")
        return state

    def refuse_callers_scale(self, caller: str) -> None:
        if self.callers_scale() is not None:
            raise AmpError(
                f"{caller} was called in a step that uses the scale_loss of mxnet.contrib.amp. "
                "Use mxamp.scale_loss, or run the script with `mxamp run`."
            )

    def _implied_group(self) -> StepGroup:
        """For a Stepper that was not named to `scale_loss`."""
        scale, other = self._state.scale or 1.0, self._state.inherited
        if self._state.outside_scale is not None and scale == 1:
            group = StepGroup(self._state.outside_scale, self.scaler, is_outside=True)
        elif other is not None and other.scale == scale:
            group = StepGroup(scale, other.scaler, is_inherited=True)
        else:
            group = StepGroup(scale, self.scaler, is_scaled=False)
        self.join(group)
        return group

    def _decide(self, group: StepGroup) -> None:
        members = [each for ref in group.members if (each := ref()) and each.group is group]
        findings = [member.examine() for member in dict.fromkeys(members)]
        names = tuple(name for finding in findings for name in finding.non_finite)
        scale = group.scale if group.is_outside else self._state.scale or 1.0
        result = outcome.verdict(scale, any(each.loss_is_bad for each in findings), names)
        actions: list[Action] = []
        if not result.applied:
            nearby = dict.fromkeys(
                [*members, *filter(None, (ref() for ref in all_steppers.recent))]
            )
            actions += [member.discard for member in members]
            actions += [each.restore_statistics for each in nearby]
        scaler = group.scaler
        # An inherited scale's own Trainer counts the step, and only needs to hear of an overflow
        # that it has missed.
        if scaler and not (group.is_inherited and (result.applied or scaler.consecutive_skips)):
            is_scaled = group.is_scaled and scale == group.scale and not self._state.is_beyond_help
            actions.append(outcome.counting(scaler, result, is_scaled, group.is_retried))
        group.result, group.agenda, group.last_losses = result, Agenda(actions), []

    def _update(self, state: StepState, active: Mask, ignore_stale: bool) -> list[Action]:
        return self._target.update(active, _gradient_factor(state), ignore_stale)

    def _saturate(self, state: StepState) -> None:
        """Infinite weights would make every later step fail, so they stop at the largest value."""
        for position in self._target.overflowed_weights():
            entry = self.gradients().entries[position]
            state.saturated.append(entry.name)
            for weight in entry.weights:
                call("clip", weight, a_min=-_LARGEST_FLOAT16, a_max=_LARGEST_FLOAT16, out=weight)

    def _finish(self, state: StepState, result: StepResult) -> None:
        self.gradients().forget()
        follower.end_step()
        if result.applied and not state.written:
            self.save_statistics()
        if weakref.ref(self) not in all_steppers.recent:
            all_steppers.recent.append(weakref.ref(self))
        self._state, self._undelivered = StepState(), [result]

    def _report(self, state: StepState) -> None:
        group = state.group
        assert group and group.result
        if state.saturated:
            warnings.warn(
                f"{some(dict.fromkeys(state.saturated))} grew past {_LARGEST_FLOAT16:,.0f}, the "
                "largest float16, and was held there. Lower the learning rate, or use bfloat16 or "
                "mxamp.init, whose weights have float32's range.",
                RuntimeWarning,
                stacklevel=2,
            )
        if not group.is_retried:
            self.skips.note(group.result)
        for observer in (*self.observers, *all_steppers.observers):
            observer(self, group.result)
        if (
            group.scaler
            and not group.is_retried
            and outcome.has_diverged(group.scaler, group.result)
        ):
            self._undelivered = []
            raise outcome.divergence(group.scaler, group.result)


def open_group(steppers: Sequence[Stepper], caller: str) -> StepGroup:
    """The group for another backward pass: one that a Stepper has open, or a new one."""
    for stepper in steppers:
        stepper.refuse_callers_scale(caller)
        stepper.reopen(caller)
    scaler = steppers[0].scaler
    groups = (each.group for each in steppers if each.group and each.group.is_scaled)
    group = next(groups, None) or StepGroup(scaler.loss_scale, scaler)
    for stepper in steppers:
        stepper.join(group)
    return group


def _stored_scale(state: StepState) -> float:
    return 1.0 if state.is_unscaled else state.scale or 1.0


def _gradient_factor(state: StepState) -> float:
    """What turns the stored gradients into those that the optimizer is to see."""
    return state.clip_factor / _stored_scale(state)


def _rescaling(gradients: list[Gradient], scale: float) -> list[Action]:
    return [partial(each.rescaling, scale) for each in gradients if each.scale != scale]


def _set_scale(gradients: list[Gradient], scale: float) -> None:
    for each in gradients:
        each.scale = scale


def _note_summed(gradients: list[Gradient], scale: float) -> None:
    for each in gradients:
        each.scale, each.is_summed = scale, True


def _refuse_stale(gradients: Gradients) -> None:
    fresh = gradients.fresh()
    if not fresh.all():
        device, position = numpy.argwhere(~fresh)[0]
        raise UserWarning(
            f"Gradient of Parameter `{gradients.names[position]}` on context "
            f"{gradients.weights[device][position].context} has not been updated by backward since "
            "the last step. If the model leaves it out on purpose, call step() with "
            "ignore_stale_grad=True."
        )
