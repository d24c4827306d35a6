"""The calls of a training loop: `scale_loss`, `unscale`, `clip_grad_norm` and `run_step`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Callable, TypeVar, Union, cast

from mxamp._mxnet import Module, NDArray, Trainer, mx
from mxamp._mxnet.arrays import as_nd
from mxamp._mxnet.dtypes import dtype_of
from mxamp._mxnet.trainers import TrainerParts
from mxamp.casting.control import excluding
from mxamp.errors import AmpError
from mxamp.scaling.schedule import checked
from mxamp.scaling.search import scales_to_try
from mxamp.training import advice, diagnosing
from mxamp.training.diagnosing import Losses, Trainers
from mxamp.training.step import outcome
from mxamp.training.step.backward import Mark, marked
from mxamp.training.step.measuring import largest_magnitude
from mxamp.training.step.outcome import StepResult
from mxamp.training.step.stages import Accumulating, Settled
from mxamp.training.step.statistics import Snapshot, models
from mxamp.training.step.step_state import StepGroup
from mxamp.training.step.stepper import Stepper, open_group
from mxamp.training.wrapping import fit_default_scaler

Trained = Union[Trainer, Module, Sequence[Union[Trainer, Module]]]
Loss = TypeVar("Loss", bound=Losses)


@contextmanager
def scale_loss(loss: Loss, trainer: Trainers) -> Iterator[Loss]:
    """Yield `loss` times the loss scale, in float32, to run the backward pass on.

    All calls between two steps use the same scale. The backward pass may also run after the
    `with` block, and start from anything that is linear in the scaled loss, such as its mean.

    Args:
        loss: An array, or a list of them.
        trainer: A wrapped Trainer, or a list of Trainers that share one scaler and then skip
            together.

    Returns:
        A context manager that yields the scaled array, or a list of them.

    Raises:
        AmpError: A Trainer is not wrapped, or has accumulated gradients that were already
            reduced, unscaled or clipped.
        TypeError: `loss` or `trainer` is something else.
        ValueError: The Trainers have different scalers.

    Example:
        >>> weight = mx.gluon.Parameter("w", shape=1)
        >>> weight.initialize("ones")
        >>> trainer = mxamp.init_trainer(mx.gluon.Trainer([weight], "sgd"), mxamp.LossScaler(8))
        >>> with mx.autograd.record(), mxamp.scale_loss(weight.data() * 3, trainer) as scaled:
        ...     scaled.backward()
        >>> float(weight.grad().asscalar())
        24.0
        >>> trainer.step(1).applied
        True
    """
    steppers = steppers_of(trainer, "scale_loss")
    losses: list[NDArray] = list(loss) if isinstance(loss, (list, tuple)) else [cast(NDArray, loss)]
    if not losses or not all(isinstance(each, mx.nd.NDArray) for each in losses):
        raise TypeError(f"loss must be an NDArray or a list of them, got {type(loss).__name__}")
    group = group_for_loss(steppers)
    if steppers[0].scaler.enabled or group.scale != 1:
        losses = marked_losses(losses, group, group.scale)
    yield cast(Loss, losses if isinstance(loss, (list, tuple)) else losses[0])


def group_for_loss(steppers: Sequence[Stepper]) -> StepGroup:
    advice.note_loss_scale()
    for stepper in steppers:
        fit_default_scaler(stepper)
    return open_group(steppers, "scale_loss()")


def marked_losses(losses: Sequence[NDArray], group: StepGroup, factor: float) -> list[NDArray]:
    # Detached, so that holding a loss does not hold its graph.
    group.last_losses = [as_nd(each).detach() for each in losses]
    return [marked(x, Mark(group, [held]), factor) for x, held in zip(losses, group.last_losses)]


def unscale(trainer: Trained) -> None:
    """Divide the gradients by the loss scale, so that `param.grad()` shows the true ones.

    Call it once, after the last backward pass of a step. It waits for the gradients.

    Args:
        trainer: A wrapped Trainer or Module, or a list of them that share one scaler.

    Returns:
        None.

    Raises:
        AmpError: There are no new gradients, or they have been unscaled already.

    Example:
        >>> weight = mx.gluon.Parameter("w", shape=1)
        >>> weight.initialize("ones")
        >>> trainer = mxamp.init_trainer(mx.gluon.Trainer([weight], "sgd"))
        >>> with mx.autograd.record(), mxamp.scale_loss(weight.data() * 3, trainer) as scaled:
        ...     scaled.backward()
        >>> mxamp.unscale(trainer)
        >>> float(weight.grad().asscalar())
        3.0
    """
    for stepper in steppers_of(trainer, "unscale", takes_modules=True):
        if stepper.unscale() == 1 or stepper.has_warned_of_underflow:
            continue
        if any(dtype_of(each.array) == "float16" for each in stepper.gradients().all):
            stepper.has_warned_of_underflow = True
            warnings.warn(
                "unscale() writes the true gradients back into float16, where small ones become "
                "zero. To clip, use mxamp.clip_grad_norm, which keeps them.",
                stacklevel=2,
            )


def clip_grad_norm(trainer: Trained, max_norm: float) -> float:
    """Have the next step clip by the global norm of the true, reduced gradients.

    The gradient arrays stay as they are: the factor goes into the update, where small float16
    gradients cannot underflow. It waits for the gradients.

    Args:
        trainer: A wrapped Trainer or Module, or a list of them.
        max_norm: The largest norm to let through, before the division by the batch size.

    Returns:
        The norm before clipping. If it is not finite, the step will be skipped.

    Raises:
        AmpError: There are no new gradients.
        ValueError: `max_norm` is not positive.

    Example:
        >>> weight = mx.gluon.Parameter("w", shape=4)
        >>> weight.initialize("ones")
        >>> trainer = mxamp.init_trainer(mx.gluon.Trainer([weight], "sgd"))
        >>> with mx.autograd.record(), mxamp.scale_loss(weight.data() * 3, trainer) as scaled:
        ...     scaled.backward()
        >>> mxamp.clip_grad_norm(trainer, max_norm=1.0)
        6.0
    """
    max_norm = checked("max_norm", max_norm, float, lambda x: x > 0, "a positive number")
    steppers = steppers_of(trainer, "clip_grad_norm", takes_modules=True, share_scaler=False)
    norm = math.sqrt(sum(stepper.squared_norm() for stepper in steppers))
    for stepper in steppers:
        stepper.clip(max_norm / norm if max_norm < norm < math.inf else 1.0)
    return norm


def run_step(
    trainer: Trainers, compute_loss: Callable[[], Losses], batch_size: int, repair: bool = False
) -> StepResult:
    """Record `compute_loss()`, run the backward pass and step, losing no batch to an overflow.

    After an overflow the batch is repeated at a scale that fits. If even `min_scale` overflows,
    the scale was not the cause: it returns to where it was, and the batch is skipped.

    Args:
        trainer: A wrapped Trainer, or a list of Trainers that share one scaler.
        compute_loss: Runs the forward pass, and returns the loss or a list of losses.
        batch_size: As for `Trainer.step`.
        repair: If no scale helps, `diagnose` the batch, keep the layers that it finds in float32
            from then on, log that, and repeat the batch. `save_states` keeps the choice.

    Returns:
        The result of the last attempt.

    Raises:
        AmpError: Micro-batches were accumulated before the call, which it could not repeat.
        DivergenceError: Too many steps in a row were skipped.

    Example:
        >>> net = mxamp.cast_model(mx.gluon.nn.Dense(1, in_units=1))
        >>> net.initialize()
        >>> trainer = mxamp.init_trainer(mx.gluon.Trainer(net.collect_params(), "sgd"))
        >>> mxamp.run_step(trainer, lambda: net(mx.nd.array([[3]])), batch_size=1)
        StepResult(applied=True, loss_scale=16384.0, reason=None, non_finite=())
    """
    steppers = steppers_of(trainer, "run_step")
    trainers = list(dict.fromkeys(trainer)) if isinstance(trainer, Sequence) else [trainer]
    diagnosing.check_closure(compute_loss)
    for stepper in steppers:
        _refuse_earlier_micro_batches(stepper)
        stepper.abandon("run_step()")
        fit_default_scaler(stepper)
    scaler, started = steppers[0].scaler, models.clock
    first_scale = scaler.loss_scale
    lower_scales: Iterator[float] | None = None
    snapshots = [Snapshot() for _ in steppers]
    for stepper, snapshot in zip(steppers, snapshots):
        snapshot.take(stepper.gradients().statistics)

    def restore_statistics() -> None:
        models.restore_since(started)
        for stepper, snapshot in zip(steppers, snapshots):
            snapshot.restore(stepper.gradients().statistics)

    def repaired_loss() -> Losses:
        with excluding(diagnosing.repairs_of(trainers)):
            return compute_loss()

    while True:
        with mx.autograd.record():
            loss = repaired_loss()
        with scale_loss(loss, trainers) as scaled:
            group_for_loss(steppers).is_retried = True
            mx.autograd.backward(scaled)
        result: StepResult = [each.step(batch_size) for each in trainers][-1]
        if result.applied:
            return result
        restore_statistics()
        if result.reason == "gradient" and scaler.loss_scale < result.loss_scale:
            if lower_scales is None:
                largest_at = partial(_largest_gradient, trainers, repaired_loss, result.non_finite)
                lower_scales = scales_to_try(
                    scaler, first_scale, largest_at, steppers[0].any_worker
                )
            scaler.loss_scale = next(lower_scales, scaler.loss_scale)
            restore_statistics()
            continue
        if scaler.loss_scale != first_scale:
            scaler.loss_scale, lower_scales = first_scale, None
        if not (repair and steppers[0].any_worker(diagnosing.repair(trainers, compute_loss))):
            break
        repair = False
    for stepper in steppers:
        stepper.skips.note(result)
    if outcome.has_diverged(scaler, result):
        raise outcome.divergence(scaler, result)
    return result


def _largest_gradient(
    trainers: Sequence[Trainer],
    compute_loss: Callable[[], Losses],
    names: Collection[str],
    scale: float,
) -> float:
    # All are asked for, since on a CPU a dense layer's bias gets no gradient without its weight.
    params = [p for each in trainers for p in TrainerParts(each).params]
    _, gradients = diagnosing.scaled_gradients(compute_loss, params, scale)
    return largest_magnitude(x for name in names for x in gradients.get(name, ()))


def _refuse_earlier_micro_batches(stepper: Stepper) -> None:
    is_open = isinstance(stepper.stage, (Accumulating, Settled)) and stepper.group is not None
    if is_open and stepper.gradients().holds_sums():
        raise AmpError(
            "run_step() cannot repeat micro-batches that were accumulated before it. "
            "Call step() for those, or compute all of their losses in compute_loss."
        )


def steppers_of(
    trained: Trained, caller: str, takes_modules: bool = False, share_scaler: bool = True
) -> list[Stepper]:
    items = list(dict.fromkeys(trained)) if isinstance(trained, (list, tuple)) else [trained]
    kinds = (mx.gluon.Trainer, mx.mod.BaseModule) if takes_modules else (mx.gluon.Trainer,)
    if not items or not all(isinstance(each, kinds) for each in items):
        what = "a gluon.Trainer, a Module" if takes_modules else "a gluon.Trainer"
        raise TypeError(f"{caller} takes {what} or a list of them, got {trained!r}")
    steppers = []
    for each in items:
        if not hasattr(each, "mxamp_stepper"):
            kind = "Trainer" if isinstance(each, mx.gluon.Trainer) else "Module"
            raise AmpError(f"{caller}() was called before init_{kind.lower()}() for this {kind}")
        steppers.append(each.mxamp_stepper)
    if share_scaler and any(each.scaler is not steppers[0].scaler for each in steppers):
        raise ValueError(
            f"the Trainers given to {caller} must share one scaler: "
            "call init_trainer(second, first.loss_scaler)"
        )
    return steppers
