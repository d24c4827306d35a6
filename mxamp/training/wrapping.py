"""`init_trainer`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar, cast

from mxamp._mxnet import Trainer, mx
from mxamp._mxnet.gluon import is_row_sparse, stored_arrays, whole_value
from mxamp._mxnet.trainers import TrainerParts
from mxamp._util.mixins import mix_in
from mxamp.casting import scope
from mxamp.casting.control import keep_hooks
from mxamp.errors import AmpError
from mxamp.scaling.scaler import LossScaler
from mxamp.training import reduction
from mxamp.training.states import saving
from mxamp.training.step.stepper import Stepper
from mxamp.training.trainer import AmpTrainer

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def init_trainer(trainer: AnyTrainer, scaler: LossScaler | None = None) -> AnyTrainer:
    """Make a Trainer check its gradients, skip bad steps and keep master weights.

    Args:
        trainer: A `gluon.Trainer` or a subclass. It is changed in place: it gains `loss_scaler`,
            and its `step` and `update` return a `StepResult`.
        scaler: By default `LossScaler()`, or a fixed scale of 1 under bfloat16. A second call
            only replaces the scaler, if one is given.

    Returns:
        `trainer`.

    Raises:
        AmpError: Its kvstore settings cannot be made safe, or `mxnet.contrib.amp` has it already.
        TypeError: An argument is of another type.

    Example:
        >>> net = mx.gluon.nn.Dense(1, in_units=1)
        >>> net.initialize()
        >>> trainer = mxamp.init_trainer(mx.gluon.Trainer(net.collect_params(), "adam"))
        >>> trainer.loss_scaler.loss_scale
        65536.0
    """
    if not isinstance(trainer, mx.gluon.Trainer):
        raise TypeError(f"init_trainer takes a gluon.Trainer, got {type(trainer).__name__}")
    check_scaler(scaler)
    if not isinstance(trainer, AmpTrainer):
        wrap(trainer)
    cast(AmpTrainer, trainer).mxamp_stepper.keep_up()
    if scaler is not None:
        cast(AmpTrainer, trainer).loss_scaler = scaler
    keep_hooks()
    return trainer


def check_scaler(scaler: object) -> None:
    if scaler is not None and not isinstance(scaler, LossScaler):
        raise TypeError(f"scaler must be an mxamp.LossScaler, got {type(scaler).__name__}")


def fit_to_precision(scaler: LossScaler, dtypes: Iterable[str]) -> None:
    """Fix an untouched default scaler at 1 if all is bfloat16, which has float32's range."""
    in_use = {*dtypes, scope.low_dtype_in_use()}
    is_untouched = scaler.state_dict() == LossScaler().state_dict()
    if "bfloat16" in in_use and "float16" not in in_use and is_untouched:
        scaler.init_scale, scaler.dynamic = 1.0, False


def fit_default_scaler(stepper: Stepper) -> None:
    if stepper.scaler_is_default and stepper.scaler.steps == 0:
        fit_to_precision(stepper.scaler, stepper.weight_dtypes())


def wrap(trainer: Trainer) -> Stepper:
    if "_amp_loss_scaler" in vars(trainer):
        raise AmpError("this Trainer was given to mxnet.contrib.amp already; use one or the other")
    parts = TrainerParts(trainer)
    reduction.refuse_unsafe(*parts.kvstore_settings, trainer.optimizer)
    states = parts.updaters[0].states if parts.updaters else {}
    if parts.updates_on_kvstore:
        states = _leave_kvstore(parts)
    saving.adopt_stock_states(parts, trainer.optimizer, states)
    mix_in(trainer, AmpTrainer)
    stepper = cast(AmpTrainer, trainer).start_stepper(LossScaler())
    stepper.save_statistics()
    fit_default_scaler(stepper)
    return stepper


def _leave_kvstore(parts: TrainerParts) -> dict[int, object]:
    """Take weights and optimizer states back from a kvstore that has been doing the updates."""
    if parts.is_distributed or not isinstance(parts.kvstore_settings[0], str):
        raise AmpError(
            "this Trainer's kvstore already holds its optimizer. Call init_trainer before the "
            "first step, forward pass of a sparse parameter, save_states or load_states."
        )
    for param in parts.params:
        if is_row_sparse(param) and stored_arrays(param):
            whole = whole_value(param)
            for weight in stored_arrays(param):
                whole.copyto(weight)
    return parts.leave_kvstore()
