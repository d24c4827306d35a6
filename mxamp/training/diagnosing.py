"""`diagnose`, and keeping the layers that it finds in float32."""

from __future__ import annotations

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Callable, Union, cast

from mxamp._mxnet import NDArray, Parameter, Trainer, mx
from mxamp._mxnet.arrays import assign
from mxamp._mxnet.dtypes import name_of
from mxamp._mxnet.gluon import stored_arrays
from mxamp._mxnet.trainers import TrainerParts
from mxamp.casting import control, scope
from mxamp.casting.exclusion import Exclusion
from mxamp.casting.frontends import owners
from mxamp.diagnosis.recorder import Recorder
from mxamp.diagnosis.search import Diagnosis, Run, Subject, examine
from mxamp.scaling.scaler import LossScaler
from mxamp.scaling.search import probe_scale, scales_to_try
from mxamp.training.step.backward import Mark, marked
from mxamp.training.step.measuring import gradients_aside, largest_magnitude
from mxamp.training.step.step_state import StepGroup

import numpy

Trainers = Union[Trainer, Sequence[Trainer]]
Losses = Union[NDArray, Sequence[NDArray]]
_log = logging.getLogger("mxamp")


def diagnose(trainer: Trainers, compute_loss: Callable[[], Losses]) -> Diagnosis:
    """Find the first operator that becomes non-finite, and the layers to keep in float32.

    The closure runs several times, in train mode and in the precision in force. No weight,
    statistic, gradient, scale or random state changes.

    Args:
        trainer: A Trainer, or a list of them. Its loss scale is used; 1 if it is not wrapped.
        compute_loss: Runs the forward pass on one batch, the same each time, and returns the loss
            or a list of losses.

    Returns:
        A dict, which prints as its "verdict". "phase" is "forward", "backward", or None if all is
        finite. "operator" and "layer" name the first to fail, and "range" holds the smallest and
        largest magnitude that it has in float32. "float32_fails" means that the data or the model
        is at fault. "fitting_scale" is a loss scale at which all is finite, or None. "exclude" is
        the smallest list of layers found that cures it; empty if none is needed or none helps.

    Raises:
        TypeError: An argument, or what the closure returns, is of another type.

    Example:
        >>> net = mx.gluon.nn.Dense(1, in_units=1, prefix="hot_")
        >>> net.initialize(mx.init.Constant(300))
        >>> trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
        >>> with mxamp.autocast():
        ...     found = mxamp.diagnose(trainer, lambda: net(mx.nd.array([[300]])))
        >>> found["phase"], found["operator"], found["exclude"]
        ('forward', 'FullyConnected', ['hot_fwd'])
    """
    trainers = cast(list[Trainer], trainer if isinstance(trainer, (list, tuple)) else [trainer])
    if not trainers or not all(isinstance(each, mx.gluon.Trainer) for each in trainers):
        raise TypeError(f"diagnose takes a gluon.Trainer or a list of them, got {trainer!r}")
    check_closure(compute_loss)
    params = [param for each in trainers for param in TrainerParts(each).params]
    stepper = getattr(trainers[0], "mxamp_stepper", None)
    scaler = stepper.scaler if stepper else LossScaler(enabled=False)
    with control.excluding(repairs_of(trainers)):
        return diagnose_parameters(params, scaler, compute_loss)


def diagnose_parameters(
    params: Sequence[Parameter], scaler: LossScaler, compute_loss: Callable[[], Losses]
) -> Diagnosis:
    lowest = probe_scale(scaler) if scaler.dynamic and scaler.enabled else scaler.loss_scale
    in_use, dtypes = scope.low_dtype_in_use(), {name_of(param.dtype) for param in params}
    is_bfloat16 = in_use == "bfloat16" if in_use else "bfloat16" in dtypes
    lower_scales = partial(scales_to_try, scaler, scaler.loss_scale)
    run = partial(_run, params, compute_loss)
    with control.hooks_held():
        dtype = "bfloat16" if is_bfloat16 else "float16"
        return examine(Subject(run, dtype, scaler.loss_scale, lowest, lower_scales))


def check_closure(compute_loss: object) -> None:
    if not callable(compute_loss):
        raise TypeError(f"compute_loss must be a function, got {type(compute_loss).__name__}")


def repair(trainers: Sequence[Trainer], compute_loss: Callable[[], Losses]) -> bool:
    """Returns whether any layer has been moved to float32."""
    found = diagnose(trainers, compute_loss)
    if found["exclude"]:
        _log.warning("%s kept in float32 from now on. %s", ", ".join(found["exclude"]), found)
        for trainer in trainers:
            keep_in_float32(trainer, [*_repaired(trainer), *found["exclude"]])
    return bool(found["exclude"])


def keep_in_float32(trainer: Trainer, names: Sequence[str]) -> None:
    """In every block that has a parameter of this Trainer."""
    _repaired(trainer)[:], exclusion = dict.fromkeys(names), Exclusion(names)
    for param in TrainerParts(trainer).params:
        if exclusion:
            owners.repairs[param] = exclusion
        else:
            owners.repairs.pop(param, None)


def repairs_of(trainers: Sequence[Trainer]) -> Exclusion:
    return Exclusion([name for trainer in trainers for name in _repaired(trainer)])


def scaled_gradients(
    compute_loss: Callable[[], Losses], params: Sequence[Parameter], scale: float
) -> tuple[list[NDArray], dict[str, list[NDArray]]]:
    """The losses, and each parameter's gradients by its name. No gradient array is written."""
    with mx.autograd.record():
        losses = _flattened(compute_loss())
    mark = Mark(StepGroup(scale, None), [], is_unscaled_by_caller=True)
    heads = [marked(loss, mark, 1.0) for loss in losses if "float" in name_of(loss.dtype)]
    weights = [(p.name, x) for p in params if p.grad_req != "null" for x in stored_arrays(p)]
    gradients: dict[str, list[NDArray]] = {}
    for position, gradient in gradients_aside(heads, [x for _, x in weights]).items():
        gradients.setdefault(weights[position][0], []).append(gradient)
    return losses, gradients


def _repaired(trainer: Trainer) -> list[str]:
    stepper = getattr(trainer, "mxamp_stepper", None)
    return stepper.repaired if stepper else []


def _run(
    params: Sequence[Parameter],
    compute_loss: Callable[[], Losses],
    recorder: Recorder,
    excluded: Sequence[str],
    scale: float,
) -> Run:
    def tapped() -> Losses:
        scope.thread.tap = recorder
        try:
            return compute_loss()
        finally:
            scope.thread.tap = None

    with nothing_changed(params), control.excluding(Exclusion(excluded)):
        losses, gradients = scaled_gradients(tapped, params, scale)
        largest = largest_magnitude(x for each in gradients.values() for x in each)
        return Run(largest_magnitude(losses) < float("inf"), largest)


@contextmanager
def nothing_changed(params: Sequence[Parameter]) -> Iterator[None]:
    """The `Recorder` guards BatchNorm and MXNet's generator. A layer may update more by itself."""
    states = random.getstate(), numpy.random.get_state()
    frozen = [x for param in params if param.grad_req == "null" for x in stored_arrays(param)]
    with mx.autograd.pause():
        copies = [array.copy() for array in frozen]
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        with mx.autograd.pause():
            for array, copy in zip(frozen, copies):
                assign(array, copy)


def _flattened(losses: object) -> list[NDArray]:
    if isinstance(losses, (list, tuple)):
        return [loss for each in losses for loss in _flattened(each)]
    if not isinstance(losses, mx.nd.NDArray):
        kind = type(losses).__name__
        raise TypeError(f"compute_loss must return an NDArray or a list of them, got {kind}")
    return [losses]
