"""The Stepper's adapter for a Gluon Trainer, which `init_trainer` puts in front of its class."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Mapping
from functools import partial
from itertools import chain, compress
from typing import TYPE_CHECKING, Any, Callable

from mxamp._mxnet import NDArray, Parameter, mx
from mxamp._mxnet.arrays import assign, store_every_row
from mxamp._mxnet.dtypes import name_of
from mxamp._mxnet.gluon import (
    gradient_arrays,
    has_sparse_grad,
    storage_identity,
    stored_arrays,
)
from mxamp._mxnet.operators import call
from mxamp._mxnet.trainers import TrainerParts
from mxamp._util.agenda import Action, Agenda
from mxamp._util.callers import is_result_dropped
from mxamp._util.files import PathLike
from mxamp._util.mixins import Mixin, original_class, overrides
from mxamp._util.signals import signals_deferred
from mxamp.errors import AmpError
from mxamp.kernels.fresh_flags import fresh_flags
from mxamp.kernels.interface import LossBatch, StepChecks
from mxamp.optim.updater import GuardedUpdate, MasterUpdater
from mxamp.scaling.scaler import LossScaler
from mxamp.training import advice, reduction
from mxamp.training.overrides import tracked_updates, unrepeatable
from mxamp.training.states import saving
from mxamp.training.step import backward
from mxamp.training.step.gradients import Gradients, Mask, Trainable
from mxamp.training.step.outcome import StepResult
from mxamp.training.step.precise import warn_of_underflow
from mxamp.training.step.statistics import Statistics
from mxamp.training.step.step_state import StepGroup
from mxamp.training.step.stepper import Stepper

import numpy

# To the type checker this is a Trainer; at run time the user's class supplies that part.
_Trainer: Any = mx.gluon.Trainer if TYPE_CHECKING else object


class AmpTrainer(Mixin, _Trainer):
    mxamp_stepper: Stepper
    _params_to_init: list[Parameter]
    _scale: float
    scale_before_stock_amp: float | None = None
    # Sends the first weights to the kvstore. After an interrupt it resumes, as no key may go twice.
    _sharing = Agenda()

    @property
    def loss_scaler(self) -> LossScaler:
        self.mxamp_stepper.keep_up()
        return self.mxamp_stepper.scaler

    @loss_scaler.setter
    def loss_scaler(self, scaler: LossScaler) -> None:
        self.mxamp_stepper.keep_up()
        self.mxamp_stepper.scaler, self.mxamp_stepper.scaler_is_default = scaler, False

    @property
    def optimizer(self) -> mx.optimizer.Optimizer:
        self.mxamp_stepper.catch_up()
        return super().optimizer

    @property
    def learning_rate(self) -> float:
        if self._optimizer.lr_scheduler is not None:  # which reads the count of updates
            self.mxamp_stepper.catch_up()
        return super().learning_rate

    def step(self, *args: Any, **kwargs: Any) -> StepResult:
        """Reduce, check, and then update or skip."""
        self.mxamp_stepper.is_result_dropped = is_result_dropped()
        with signals_deferred():
            returned = super().step(*args, **kwargs)
        return self._result(returned)

    def update(self, *args: Any, **kwargs: Any) -> StepResult:
        """Check, and then update or skip; `allreduce_grads` comes first."""
        stepper = self.mxamp_stepper
        is_ready = stepper.is_reduced or stepper.has_undelivered_result
        if self._target.sums_gradients() and not is_ready:
            raise AmpError("update() was called before allreduce_grads(); call that, or step()")
        stepper.is_result_dropped = is_result_dropped()
        with signals_deferred():
            returned = super().update(*args, **kwargs)
        return self._result(returned)

    def _result(self, returned: StepResult) -> StepResult:
        if self.scale_before_stock_amp is not None:
            self._scale, self.scale_before_stock_amp = self.scale_before_stock_amp, None
        return self.mxamp_stepper.take_result() or returned

    def allreduce_grads(self) -> None:
        self.mxamp_stepper.reduce("allreduce_grads()")

    def save_states(self, fname: PathLike) -> None:
        """Write the optimizer, its states, the master weights and the scaler, atomically."""
        saving.save_states(self, self.mxamp_stepper, fname)

    def load_states(self, fname: PathLike) -> None:
        """Load what `save_states` or stock Gluon wrote. It is a pickle: trust the file."""
        saving.load_states(self, self.mxamp_stepper, fname)

    def start_stepper(self, scaler: LossScaler) -> Stepper:
        self._target = _Target(self)
        self.mxamp_stepper = stepper = Stepper(self._target, scaler)
        backward.watch(stepper)
        return stepper

    def __getstate__(self) -> dict[str, Any]:
        state, stepper = dict(vars(self)), self.mxamp_stepper
        stepper.catch_up()
        del state["mxamp_stepper"], state["_target"]
        scales = [each.scale for each in stepper.gradients().all if each.is_current]
        return {
            **state,
            "loss_scaler": stepper.scaler,
            "_scaler_is_default": stepper.scaler_is_default,
            "_statistics": stepper.saved_statistics().before_batch,
            "_gradient_scale": max(scales, default=None),
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = dict(state)
        stepper = self.start_stepper(state.pop("loss_scaler"))
        stepper.scaler_is_default = state.pop("_scaler_is_default")
        stepper.adopt_statistics(state.pop("_statistics"))
        scale = state.pop("_gradient_scale", None)
        if (progress := state.pop("_progress", None)) and progress.round:  # from release 0.1.0
            scale = 1.0 if progress.unscaled else progress.round.scale
        if scale is not None:
            stepper.join(StepGroup(scale, stepper.scaler))
        self.__dict__.update(state)

    @property
    def _amp_loss_scaler(self) -> LossScaler | None:
        """For scripts written for mxnet.contrib.amp. Gluon's `_update` must not check again."""
        return None if self._target.is_in_override else self.loss_scaler

    @_amp_loss_scaler.setter
    def _amp_loss_scaler(self, _: object) -> None:
        """Stock's `init_trainer` assigns its own scaler here, which is ignored."""

    @property
    def _amp_original_scale(self) -> float:
        """Stock's `scale_loss` reads this, and sets `_scale` to it over the loss scale."""
        if self.scale_before_stock_amp is None:
            self.scale_before_stock_amp = self._scale
        advice.note_loss_scale()
        backward.watch(self.mxamp_stepper)
        return self.scale_before_stock_amp

    @_amp_original_scale.setter
    def _amp_original_scale(self, _: float) -> None:
        """Stock's `init_trainer` assigns this, but the getter already knows the value."""

    def _check_and_rescale_grad(self, scale: float | NDArray) -> None:
        number = scale.asnumpy().item() if hasattr(scale, "asnumpy") else scale
        if not math.isfinite(number):
            raise ValueError(f"rescale_grad / batch_size must be finite, got {number}")
        super()._check_and_rescale_grad(number)

    def _allreduce_grads(self) -> None:
        self.mxamp_stepper.reduce("step()")

    def _update(self, ignore_stale_grad: bool = False) -> None:
        self.mxamp_stepper.step(ignore_stale_grad)

    # The kvstore only ever sums: weights and optimizer stay with the worker.

    def _init_kvstore(self) -> None:
        given, devices = self._kvstore_params["kvstore"], len(self._contexts or ())
        kvstore = reduction.create_kvstore(given, devices)
        self._distributed = reduction.is_distributed(kvstore)
        self._kvstore, self._update_on_kvstore, self._kv_initialized = kvstore, False, True

    def _init_params(self) -> None:
        if overrides(self, mx.gluon.Trainer, "_init_params"):
            super()._init_params()
            return
        if not self._sharing:
            ready = [param for param in self._params_to_init if stored_arrays(param)]
            items = [(self._param2idx[p.name], stored_arrays(p), has_sparse_grad(p)) for p in ready]
            waiting = [param for param in self._params_to_init if not stored_arrays(param)]
            done = partial(setattr, self, "_params_to_init", waiting)
            actions = [] if self._kvstore is None else reduction.sharing(self._kvstore, items)
            self._sharing = Agenda([*actions, done])
        self._sharing.run()

    def _row_sparse_pull(
        self, parameter: Parameter, out: Any, row_id: NDArray, full_idx: bool = False
    ) -> None:
        """Every device holds all the rows, so there is nothing to fetch."""
        weights = stored_arrays(parameter)
        for weight in weights:
            store_every_row(weight)
        for target in out if isinstance(out, list) else [out]:
            if not any(target is weight for weight in weights):
                assign(target, weights[0])


class _Target:
    def __init__(self, trainer: AmpTrainer) -> None:
        self._reference = weakref.ref(trainer)  # no cycle, so that its memory is freed at once
        self._cached: tuple[list[object], Gradients] | None = None
        self._flags: reduction.FlagAllReduce | None = None
        self.is_in_override = False

    @property
    def _trainer(self) -> Any:
        return self._reference()

    def gradients(self, reread: bool = False) -> Gradients:
        # While a Trainer is being unpickled or collected, it has no parameters.
        params = getattr(self._reference(), "_params", [])
        identity = storage_identity(params)
        known = self._cached[0] if self._cached else None
        if (
            reread
            or known is None
            or len(known) != len(identity)
            or not all(map(operator.is_, known, identity))
        ):
            self._cached = identity, self._collect(params)
        assert self._cached
        return self._cached[1]

    def _collect(self, params: list[Parameter]) -> Gradients:
        entries = []
        for index in sorted({id(param): i for i, param in enumerate(params)}.values()):
            param = params[index]
            pairs = zip(stored_arrays(param), gradient_arrays(param))
            adds, stepper = param.grad_req == "add", self._trainer.mxamp_stepper
            if gradients := [backward.gradient_of(*pair, adds, stepper) for pair in pairs]:
                entries.append(Trainable(param.name, index, stored_arrays(param), gradients))
        flags = fresh_flags(list(chain(*zip(*(entry.weights for entry in entries)))))
        return Gradients(entries, flags, Statistics.of(params))

    def weight_dtypes(self) -> list[str]:
        return [name_of(param.dtype) for param in TrainerParts(self._trainer).params]

    def callers_scale(self) -> float | None:
        original = getattr(self._trainer, "scale_before_stock_amp", None)
        return None if original is None else original / TrainerParts(self._trainer).scale

    def sums_gradients(self) -> bool:
        parts = TrainerParts(trainer := self._trainer)
        parts.prepare_kvstore()
        return parts.kvstore is not None or overrides(trainer, mx.gluon.Trainer, "_allreduce_grads")

    def reduction(self) -> list[Action]:
        trainer, gradients = self._trainer, self.gradients()
        kvstore = TrainerParts(trainer).kvstore
        sums: list[Action] = [
            partial(reduction.summing, kvstore, x.index, [g.array for g in x.gradients], -x.index)
            for x in gradients.entries
            if not x.is_summed
        ]
        if own := self._override("_allreduce_grads"):
            sums = [unrepeatable(own, "summing the gradients")]
            # Unknown code must be shown true values, and may sum them where no hook can see it.
            if not self._uses_horovod():
                if precise := [each for each in gradients.float16 if each.is_precise]:
                    warn_of_underflow(
                        "a Trainer's own _allreduce_grads is given a float16 gradient"
                    )
                return [*(each.drop_copy for each in precise), *sums]
        return reduction.without_underflow(gradients, trainer.mxamp_stepper.any_worker, sums)

    def _uses_horovod(self) -> bool:
        horovod = reduction.horovod()
        return horovod is not None and isinstance(self._trainer, horovod.DistributedTrainer)

    def any_worker(self, flags: numpy.ndarray) -> numpy.ndarray | None:
        trainer, uses_horovod = self._trainer, self._uses_horovod()
        parts = TrainerParts(trainer)
        if not (parts.is_distributed or uses_horovod):
            return None
        if self._flags is None:
            key = "mxamp.flags" if uses_horovod else len(parts.params)
            process_set = getattr(trainer, "_process_set", None)
            self._flags = reduction.FlagAllReduce(
                parts.kvstore, key, len(parts.params), process_set
            )
        return self._flags.any(flags)

    def update(self, active: Mask, factor: float, ignore_stale: bool) -> list[Action]:
        actions = self._updates(active, factor, ignore_stale)
        if TrainerParts(self._trainer).kvstore is not None and not self._override(
            "_allreduce_grads"
        ):
            actions += reduction.equalising(self._trainer.optimizer, self.gradients().entries)
        return actions

    def _updates(self, active: Mask, factor: float, ignore_stale: bool) -> list[Action]:
        gradients, updaters = self.gradients(), self._updaters()
        for updater in updaters:
            updater.gradient_factor = factor
        if own := self._override("_update"):
            return tracked_updates(updaters, partial(self._run_override, own, active, ignore_stale))
        chosen = active.tolist()
        indices = list(compress(gradients.indices, chosen))
        return [
            partial(
                updater.actions,
                indices,
                list(compress(grads, chosen)),
                list(compress(weights, chosen)),
            )
            for updater, grads, weights in zip(updaters, gradients.for_update(), gradients.weights)
        ]

    def guarded_update(self, checks: StepChecks) -> GuardedUpdate | None:
        gradients, updaters = self.gradients(), self._updaters()
        if len(updaters) != 1 or len(gradients.arrays) != 1 or self._override("_update"):
            return None
        # A reader of an array that the guard holds waits for the guard, so it is given copies.
        copies = [
            LossBatch([call("_copy", loss) for loss in losses], witness)
            for losses, witness in checks.batches
        ]
        checks = checks._replace(batches=copies)
        return updaters[0].guarded_update(
            gradients.indices, gradients.arrays[0], gradients.weights[0], checks
        )

    def overflowed_weights(self) -> list[int]:
        found = {index for updater in self._updaters() for index in updater.overflowed()}
        return (
            [i for i, index in enumerate(self.gradients().indices) if index in found]
            if found
            else []
        )

    def _updaters(self) -> list[MasterUpdater]:
        updaters = TrainerParts(self._trainer).updaters
        return [each for each in updaters if isinstance(each, MasterUpdater)]

    def _override(self, name: str) -> Callable[..., None] | None:
        """A subclass's own version of one of the Trainer's methods."""
        trainer = self._trainer
        if overrides(trainer, mx.gluon.Trainer, name):
            return partial(getattr(original_class(trainer), name), trainer)
        return None

    def _run_override(self, update: Callable[..., None], active: Mask, ignore_stale: bool) -> None:
        self.gradients().set_fresh(active)
        try:
            self.is_in_override = True
            update(ignore_stale)
        finally:
            self.is_in_override = False
