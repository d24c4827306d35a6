"""The state machine of a training step: accumulate, reduce, check, then update or skip.

Trainers, Modules and the other front ends reach it through a `Target`. Whatever changes an array
or a counter is an action on an `Agenda`, so that a step that was interrupted can be finished.
"""

from __future__ import annotations

import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Callable
from weakref import WeakKeyDictionary

from mxamp._mxnet import NDArray
from mxamp._mxnet.dtypes import FASTEST, LOW, dtype_of
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches import waits
from mxamp._mxnet.patches.autograd import unrecorded
from mxamp._util.agenda import Action, Agenda
from mxamp._util.messages import some
from mxamp._util.runtime import runtime
from mxamp.casting import scope
from mxamp.errors import AmpError
from mxamp.kernels.interface import StepChecks
from mxamp.scaling.scaler import LossScaler
from mxamp.training.step import outcome
from mxamp.training.step.carried import follower
from mxamp.training.step.gradients import Gradient, Gradients
from mxamp.training.step.late import LateStep, Waits, results
from mxamp.training.step.outcome import StepResult
from mxamp.training.step.stages import (
    Accumulating,
    Checked,
    Idle,
    Inspection,
    OutsideScale,
    Passes,
    Seal,
    Sealed,
    Settled,
    Stage,
    Updating,
    gradient_factor,
    passes_of,
    seal_of,
    stored_scale,
)
from mxamp.training.step.statistics import Saved, Snapshot, models
from mxamp.training.step.step_state import Losses, StepGroup
from mxamp.training.step.target import Target, inspection

import numpy

_LARGEST_FLOAT16 = float(numpy.finfo(numpy.float16).max)
_TRUE = OutsideScale(1.0, is_beyond_help=False)
Observer = Callable[["Stepper", StepResult], None]  # called after each step


@dataclass
class _AllSteppers:
    observers: list[Observer] = field(default_factory=list)
    # Those that stepped most recently. One Stepper's bad batch may spoil the running statistics of
    # another, as when a GAN's generator is trained through its critic.
    recent: deque[weakref.ref[Stepper]] = field(default_factory=partial(deque, maxlen=16))
    # Includes all that have a step open or queued, so that a wait need not look at any others.
    active: WeakKeyDictionary[Stepper, None] = field(default_factory=WeakKeyDictionary)


all_steppers = runtime.process_state(_AllSteppers)


class Stepper:
    def __init__(self, target: Target, scaler: LossScaler) -> None:
        self.scaler, self.scaler_is_default = scaler, True
        self.has_warned_of_underflow = False
        self.observers: list[Observer] = []
        self.is_implicit = False  # nobody called `init_trainer` for it
        self.is_result_dropped = False  # the caller of the present step ignores its result
        self.repaired: list[str] = []  # the layers that `run_step` has moved to float32
        self.skips = outcome.RecentSkips()
        # Each change is one assignment, so an exception leaves either the old stage or the new one.
        self.stage: Stage = Idle([])
        self._target, self._saved = target, Saved()
        self._late: LateStep | None = None  # the last step, until its verdict has been read
        self._must_keep_up, self._waits = False, Waits()
        runtime.hold(waits.PATCH)

    @property
    def group(self) -> StepGroup | None:
        return passes.group if (passes := passes_of(self.stage)) else None

    @property
    def is_reduced(self) -> bool:
        return (seal := seal_of(self.stage)) is not None and seal.is_reduced

    @property
    def has_undelivered_result(self) -> bool:
        """The last step was done, but an exception kept its result from reaching the caller."""
        return isinstance(self.stage, Idle) and bool(self.stage.undelivered)

    @property
    def needs_to_see_passes(self) -> bool:
        """Whether a backward pass that it was not told of could make its next step wrong."""
        if not isinstance(self.stage, Idle):
            return True
        sums = (each for each in self.gradients().all if each.accumulates)
        return any(each.scale != 1 or dtype_of(each.array) in LOW for each in sums)

    @property
    def is_busy(self) -> bool:
        """Whether a step is open, or MXNet's engine has yet to run a late one."""
        late = self._late
        return not isinstance(self.stage, Idle) or not (late is None or late.verdict.has_begun())

    def arrays_of_step(self) -> list[NDArray]:
        losses = passes.losses.all() if (passes := passes_of(self.stage)) else []
        return [*(each.array for each in self.gradients().all), *losses]

    def note_failure(self) -> bool:
        """An operator has failed that the gradients depend on. True if a step is open."""
        if passes := passes_of(self.stage):
            passes.losses.add_nan(is_failure=True)
            self.gradients().spoil_sums()
        else:  # the engine left out a late step, which would have zeroed the sums on a skip
            self.discard()
        return passes is not None

    def catch_up(self) -> None:
        """Wait for a late step, so that the counts of the scaler and the optimizer are right."""
        if self._late is not None:
            self._late.read()
            self._late = None

    def keep_up(self) -> None:
        """From now on no step is late: the program has the scaler, and may read it at any time."""
        self.catch_up()
        self._must_keep_up = True

    def gradients(self) -> Gradients:
        return self._target.gradients()

    def weight_dtypes(self) -> list[str]:
        return self._target.weight_dtypes()

    def callers_scale(self) -> float | None:
        return self._target.callers_scale()

    def saved_statistics(self) -> Saved:
        self._saved.statistics = self.gradients().statistics
        return self._saved

    def adopt_statistics(self, last_good: Snapshot) -> None:
        self._saved.before_batch = last_good

    def save_statistics(self) -> None:
        saved = self.saved_statistics()
        if saved.statistics.arrays and not models.cover(saved.statistics):
            saved.before_batch.take(saved.statistics)

    # Accumulating.

    def reopen(self, caller: str) -> None:
        """Get ready for a backward pass. A step that was sealed but not taken is dropped."""
        stage = self.stage
        if isinstance(stage, Updating) and stage.agenda.has_begun:
            self._run(stage.agenda)
            warnings.warn(
                "the last step was interrupted and not repeated; it has now been finished, after "
                "this batch's forward pass. Call step() again after an error in it.",
                RuntimeWarning,
                stacklevel=2,
            )
        elif seal := seal_of(stage):
            gradients = self.gradients()
            if gradients.holds_sums():
                raise AmpError(
                    f"{caller} was called after {seal.caller} and before step(). With "
                    f"grad_req='add', call {seal.caller} once, after the last micro-batch, "
                    "and then step(); or drop the batch with zero_grad()."
                )
            gradients.forget()
        elif isinstance(stage, Settled):
            self._run(stage.agenda)
        is_open = isinstance(stage, (Accumulating, Settled))
        self.stage = Accumulating(self._passes()) if is_open else Idle([])

    def abandon(self, caller: str) -> None:
        """Start afresh, at the scaler's present scale."""
        self.reopen(caller)
        self.stage = Idle([])

    def join(self, group: StepGroup) -> None:
        if self.has_undelivered_result and not self.gradients().fresh().any():
            return  # the step is being called again only for its result
        if (passes := self._passes()).group is not group:
            group.members.append(weakref.ref(self))
            passes.group = group

    def note_pass(
        self, written: set[Gradient], group: StepGroup | None, losses: list[NDArray]
    ) -> None:
        """A backward pass is about to write these gradients. `reopen` comes first."""
        passes = self._passes()
        accumulating = [each for each in written if each.accumulates]
        if not passes.written:
            self.save_statistics()
        elif not accumulating and passes.written <= written:
            passes.losses = Losses()  # the old ones are of a batch that was dropped without a step
        passes.losses.add(losses, accumulating)
        passes.written |= written
        if group is not None and group is not passes.group:
            passes.inherited = group

    def note_plain_pass(self, losses: list[NDArray] | None) -> None:
        """A short `note_pass` for a step's first pass, if it overwrites every gradient unscaled.

        `losses` is None unless the switch is on.
        """
        gradients = self.gradients()
        if gradients.statistics.arrays:
            self.save_statistics()
        passes = Passes(written=set(gradients.all), outside=None if losses is None else _TRUE)
        passes.losses.add(losses or [], [])
        all_steppers.active[self], self.stage = None, Accumulating(passes)
        for each in gradients.all:
            each.begin_pass(1.0)

    def reuse_gradients(self) -> None:
        """Open a step on the gradients that the last one left, as if a pass had written them."""
        self.catch_up()
        passes = self._passes()
        for each in self.gradients().all:
            passes.written.add(each)
            each.reuse()
        if self.skips.last_reason in ("loss", "error"):  # they may look finite, but are unfit
            passes.losses.add_nan(is_failure=self.skips.last_reason == "error")

    def note_outside_scale(self, scale: float, is_beyond_help: bool = False) -> None:
        passes = self._passes()
        was_beyond_help = passes.outside is not None and passes.outside.is_beyond_help
        passes.outside = OutsideScale(scale, is_beyond_help or was_beyond_help)

    # Sealing.

    def reduce(self, caller: str) -> None:
        """Sum the gradients over devices and workers, exactly once in a step."""
        if isinstance(self.stage, (Idle, Accumulating)) and not self._target.sums_gradients():
            return
        if isinstance(stage := self._settled(), (Settled, Sealed)):
            self._reduced(stage, caller)

    def unscale(self) -> float:
        """Returns the scale that the gradients had."""
        stage = self._with_new_gradients("unscale()")
        seal = _sealed_by(stage, "unscale()")
        if seal.is_unscaled:
            raise AmpError("unscale() was already called since the last step()")
        gradients = self.gradients()
        active = gradients.active()
        if self.scaler.enabled and not gradients.all_finite(active):
            names = compress(gradients.names, gradients.non_finite(active))
            seal = seal._replace(overflowed=frozenset(names))
        # A sum over workers may have filled arrays that no backward pass here wrote.
        agenda = Agenda(_rescaling(gradients.chosen(active | seal.is_reduced), 1.0))
        self._seal(stage, seal._replace(is_unscaled=True), agenda)
        return stage.scale

    def squared_norm(self) -> float:
        """The squared norm of the true, reduced gradients, as clipped so far."""
        stage = self._with_new_gradients("clip_grad_norm()")
        if not isinstance(stage, Checked):
            stage = self._reduced(stage, "clip_grad_norm()")
        gradients = self.gradients()
        active = gradients.active()
        agreed = self._target.any_worker(active)
        squares = gradients.sum_of_squares(active if agreed is None else agreed)
        return squares * gradient_factor(stage) ** 2

    def clip(self, factor: float) -> None:
        stage = self._with_new_gradients("clip_grad_norm()")
        seal = _sealed_by(stage, "clip_grad_norm()")
        self._seal(stage, seal._replace(clip_factor=seal.clip_factor * factor), Agenda())

    # Stepping.

    def step(self, ignore_stale: bool = False) -> None:
        """Check, and then update or skip; or finish doing so. `take_result` comes next."""
        if not isinstance(stage := self.stage, Updating):
            self.catch_up()
            if (settled := self._settled()) is None:
                return
            stage = self.stage = self._updating(settled, ignore_stale)
        self._run(stage.agenda)
        if stage.result is not None:
            self._report(stage, stage.result)

    def take_result(self) -> StepResult | None:
        undelivered = self.stage.undelivered if isinstance(self.stage, Idle) else []
        return undelivered.pop() if undelivered else None

    def any_worker(self, flag: bool) -> bool:
        agreed = self._target.any_worker(numpy.array([flag]))
        return flag if agreed is None else bool(agreed[0])

    def inspect(self) -> Inspection:
        """Check the gradients for another Stepper of the group, which decides for all members."""
        stage = self._settled()
        assert stage is not None
        return self._checked(stage).inspection

    def discard(self) -> None:
        gradients = self.gradients()
        gradients.zero(gradients.accumulating)
        gradients.forget()

    def restore_statistics(self) -> None:
        saved = self.saved_statistics()
        saved.before_batch.restore_if_spoilt(saved.statistics)

    def _run(self, agenda: Agenda) -> None:
        if agenda:
            with unrecorded():
                agenda.run()

    def _passes(self) -> Passes:
        """The record of the present step's backward passes. It begins a step if none is open."""
        if (passes := passes_of(self.stage)) is None:
            all_steppers.active[self], self.stage = None, Accumulating(passes := Passes())
        return passes

    def _settled(self) -> Settled | Sealed | Checked | None:
        """Bring the gradients to one scale. None if the step has used them already."""
        stage = self.stage
        if isinstance(stage, (Checked, Updating)):
            return stage if isinstance(stage, Checked) else None
        if isinstance(stage, (Settled, Sealed)):
            self._run(stage.agenda)
        gradients = self.gradients()
        if self.has_undelivered_result and not gradients.fresh().any():
            return None
        if isinstance(stage, (Idle, Accumulating)):
            passes = self._passes()
            self.stage = stage = Settled(passes, self._common_scale(passes, gradients), Agenda())
        # Checked each time, since another Trainer may have unscaled an array that both have.
        scale = stored_scale(stage)
        if any(each.scale != scale for each in gradients.all):
            in_use = gradients.chosen(gradients.active() | gradients.accumulating)
            self.stage = stage = stage._replace(agenda=Agenda(_rescaling(in_use, scale)))
            self._run(stage.agenda)
        return stage

    def _common_scale(self, passes: Passes, gradients: Gradients) -> float:
        group, fresh = passes.group, gradients.chosen(gradients.fresh())
        if unseen := [each for each in fresh if not each.is_current]:
            # These were written by hand, or before the Trainer was wrapped. If `scale_loss` has
            # been called and none of its passes was seen, they are taken to be that pass's.
            _set_scale(unseen, group.scale if group and not passes.written else 1.0)
            if group and group.has_run:
                self._target.gradients(reread=True)
        scales = {each.scale for each in fresh}
        return (
            group.scale if group and (group.scale in scales or not scales) else max(scales or [1.0])
        )

    def _seal(self, stage: Settled | Sealed | Checked, seal: Seal, agenda: Agenda) -> None:
        if isinstance(stage, Checked):  # another member of its group has stepped already
            self._run(agenda)
            self.stage = stage._replace(seal=seal)
        else:
            self.stage = Sealed(stage.passes, stage.scale, agenda, seal)
            self._run(agenda)

    def _reduced(self, stage: Settled | Sealed, caller: str) -> Settled | Sealed:
        if self.is_reduced or not self._target.sums_gradients():
            return stage
        gradients = self.gradients()
        # A leftover from an earlier step must not enter the sum.
        is_summed = numpy.array([entry.is_summed for entry in gradients.entries], bool)
        is_leftover = ~(gradients.fresh() | gradients.accumulating | is_summed)
        note_summed = partial(_note_summed, gradients.all, stored_scale(stage))
        actions: list[Action] = [
            partial(gradients.zero, is_leftover),
            *self._target.reduction(),
            note_summed,
        ]
        seal = _sealed_by(stage, caller)._replace(is_reduced=True)
        self.stage = sealed = Sealed(stage.passes, stage.scale, Agenda(actions), seal)
        self._run(sealed.agenda)
        return sealed

    def _with_new_gradients(self, caller: str) -> Settled | Sealed | Checked:
        gradients = self.gradients()
        self.refuse_callers_scale(caller)
        is_new = self.group or gradients.fresh().any() or not gradients.entries
        if not is_new or (stage := self._settled()) is None:
            raise AmpError(f"{caller} was called before backward(): there are no new gradients")
        return stage

    def refuse_callers_scale(self, caller: str) -> None:
        if self.callers_scale() is not None:
            raise AmpError(
                f"{caller} was called in a step that uses the scale_loss of mxnet.contrib.amp. "
                "Use mxamp.scale_loss, or run the script with `mxamp run`."
            )

    def _implied_group(self, stage: Settled | Sealed | Checked) -> StepGroup:
        """Make a group for a step whose Trainer was not passed to `scale_loss`."""
        outside, other = stage.passes.outside, stage.passes.inherited
        if outside is not None and stage.scale == 1:
            group = StepGroup(outside.scale, self.scaler, is_outside=True)
        elif other is not None and other.scale == stage.scale:
            group = StepGroup(stage.scale, other.scaler, is_inherited=True)
        else:
            group = StepGroup(stage.scale, self.scaler, is_scaled=False)
        self.join(group)
        return group

    def _checked(self, stage: Settled | Sealed | Checked) -> Checked:
        if isinstance(stage, Checked):
            return stage
        stage = self._reduced(stage, "step()")
        seal, started = seal_of(stage), time.perf_counter()
        found = inspection(self._target, stage.passes, seal, self.scaler.enabled)
        self._waits.note(time.perf_counter() - started)
        self.stage = checked = Checked(stage.passes, stage.scale, seal, found)
        return checked

    def _updating(self, stage: Settled | Sealed | Checked, ignore_stale: bool) -> Updating:
        """Plan the update. Python checks the gradients first, unless the update can do that."""
        group = stage.passes.group or self._implied_group(stage)
        if not ignore_stale and (group.result is None or group.result.applied):
            self.gradients().refuse_stale()
        result, saturated = None, list[str]()
        actions = self._late_update() if self._may_be_late(stage, group) else []
        if not actions:
            stage = self._checked(stage)
            result = group.result or self._decide(group, stage)
            self._run(group.agenda)
            if result.applied:
                active, factor = stage.inspection.active, gradient_factor(stage)
                update = partial(self._target.update, active, factor, ignore_stale)
                actions = [update, partial(self._saturate, saturated)]
        agenda = Agenda([*actions, partial(self._finish, stage.passes, result)])
        return Updating(stage.passes, seal_of(stage), group, result, agenda, saturated)

    def _may_be_late(self, stage: Stage, group: StepGroup) -> bool:
        """Only if waiting is costly, and nothing before the next step depends on the verdict."""
        if not isinstance(stage, Settled) or stage.passes.losses.has_failure:
            return False
        if not (self._waits.are_long and self.skips.is_calm):
            return False
        policy = scope.process.policy
        is_unedited = self.is_implicit and policy is not None and policy.dtype == FASTEST
        is_watched = self._must_keep_up or self.observers or all_steppers.observers
        is_unscaled = group.is_outside and stage.passes.outside == _TRUE and not self.scaler.dynamic
        is_whole = not self._target.sums_gradients() and bool(self.gradients().fresh().all())
        return (
            is_unedited and is_unscaled and is_whole and self.is_result_dropped and not is_watched
        )

    def _late_update(self) -> list[Action]:
        """The actions of a late step (see late.py). There are none if the update is not fused."""
        gradients, batches = self.gradients(), self._passes().losses.batches
        saved = [*models.latest_first(), *(x.saved_statistics() for x in _with_recent([self]))]
        backups = [each for x in saved for each in x.before_batch.backups(x.statistics)]
        checks = StepChecks(batches, backups, gradients.accumulating.tolist())
        with unrecorded():
            update = self._target.guarded_update(checks)
        if update is None:
            return []
        self._waits.note_late_step()
        late = LateStep(update, gradients.names, self.scaler, self.skips)
        return [*update.actions, late.register, partial(setattr, self, "_late", late)]

    def _decide(self, group: StepGroup, own: Checked) -> StepResult:
        joined = (each for ref in group.members if (each := ref()) and each.group is group)
        members = list(dict.fromkeys(joined))
        inspections = [own.inspection if x is self else x.inspect() for x in members]
        names = tuple(name for each in inspections for name in each.non_finite)
        scale = group.scale if group.is_outside else own.scale
        cause = next((each.cause for each in inspections if each.cause), None)
        result = outcome.verdict(scale, cause, names)
        actions: list[Action] = []
        if not result.applied:
            actions += [*(member.discard for member in members), models.restore_if_spoilt]
            actions += [each.restore_statistics for each in _with_recent(members)]
        scaler, outside = group.scaler, own.passes.outside
        # An inherited scaler belongs to another Trainer, which counts the step. It is told only of
        # an overflow that the other Trainer has not had.
        if scaler and not (group.is_inherited and (result.applied or scaler.consecutive_skips)):
            is_beyond_help = outside is not None and outside.is_beyond_help
            is_scaled = group.is_scaled and scale == group.scale and not is_beyond_help
            actions.append(outcome.counting(scaler, result, is_scaled, group.is_retried))
        group.result, group.agenda, group.last_losses = result, Agenda(actions), []
        return result

    def _saturate(self, saturated: list[str]) -> None:
        """Infinite weights would make every later step fail, so they stop at the largest value."""
        for position in self._target.overflowed_weights():
            entry = self.gradients().entries[position]
            saturated.append(entry.name)
            for weight in entry.weights:
                call("clip", weight, a_min=-_LARGEST_FLOAT16, a_max=_LARGEST_FLOAT16, out=weight)

    def _finish(self, passes: Passes, result: StepResult | None) -> None:
        self.gradients().forget()
        if not passes.written and result and result.applied:
            self.save_statistics()
        follower.end_step()
        models.end_step()
        if weakref.ref(self) not in all_steppers.recent:
            all_steppers.recent.append(weakref.ref(self))
        if result:
            all_steppers.active.pop(self, None)
        self.stage = Idle([result])

    def _report(self, done: Updating, result: StepResult) -> None:
        group = done.group
        if done.saturated:
            warnings.warn(
                f"{some(dict.fromkeys(done.saturated))} grew past {_LARGEST_FLOAT16:,.0f}, the "
                "largest float16, and was held there. Lower the learning rate, or use bfloat16 or "
                "mxamp.init, whose weights have float32's range.",
                RuntimeWarning,
                stacklevel=2,
            )
        if result.reason == "error":
            message = (
                "this step was skipped, since an operator failed before it, in MXNet's engine."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if not group.is_retried:
            self.skips.note(result)
        for observer in (*self.observers, *all_steppers.observers):
            observer(self, result)
        results.announce(result)
        if group.scaler and not group.is_retried and outcome.has_diverged(group.scaler, result):
            self.stage = Idle([])
            raise outcome.divergence(group.scaler, result)


def open_group(steppers: Sequence[Stepper], caller: str) -> StepGroup:
    """The group for another backward pass: one that a Stepper has open, or a new one."""
    for stepper in steppers:
        stepper.catch_up()
        stepper.refuse_callers_scale(caller)
        stepper.reopen(caller)
    scaler = steppers[0].scaler
    groups = (each.group for each in steppers if each.group and each.group.is_scaled)
    group = next(groups, None) or StepGroup(scaler.loss_scale, scaler)
    for stepper in steppers:
        stepper.join(group)
    return group


def statistics_in_use(steppers: Iterable[Stepper]) -> list[Saved]:
    """The running statistics that a backward pass of this step may write."""
    own = (each.saved_statistics() for each in steppers)
    return [*models.in_this_step(), *(each for each in own if not models.cover(each.statistics))]


def _with_recent(steppers: Iterable[Stepper]) -> Iterable[Stepper]:
    return dict.fromkeys([*steppers, *filter(None, (ref() for ref in all_steppers.recent))])


def _sealed_by(stage: Stage, caller: str) -> Seal:
    return seal._replace(caller=caller) if (seal := seal_of(stage)) else Seal(caller)


def _rescaling(gradients: list[Gradient], scale: float) -> list[Action]:
    return [partial(each.rescaling, scale) for each in gradients if each.scale != scale]


def _set_scale(gradients: list[Gradient], scale: float) -> None:
    for each in gradients:
        each.scale = scale


def _note_summed(gradients: list[Gradient], scale: float) -> None:
    for each in gradients:
        each.scale, each.is_summed = scale, True
