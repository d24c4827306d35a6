"""A backward pass that is scaled without its caller's knowledge, and leaves true gradients.

    repeat:
        run the pass at the scale, keeping its graph
        if the gradients are finite, or no scale can help: stop
        lower the scale; the first time, to what a pass at a very low scale shows to fit
    divide the gradients by the scale; a float16 one into a float32 copy, which the update gets

A script may run one pass for each device, and waiting for one would leave the others idle. So once
a scale has fitted, such a pass is not waited for, and an overflow in it skips the step.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Callable

from mxamp._mxnet import NDArray
from mxamp._mxnet.arrays import (
    as_nd,
    assign,
    at_least_float32,
    is_sparse,
    scaled,
    stored_values,
    value_count,
)
from mxamp._mxnet.dtypes import LOW, dtype_of
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.autograd import unrecorded
from mxamp._util.runtime import runtime
from mxamp.casting import scope
from mxamp.kernels import scan
from mxamp.scaling.scaler import LossScaler
from mxamp.scaling.search import probe_scale, scales_to_try
from mxamp.training.step.carried import follower
from mxamp.training.step.gradients import Gradient
from mxamp.training.step.measuring import largest_magnitude
from mxamp.training.step.statistics import Saved
from mxamp.training.step.stepper import Stepper, statistics_in_use

# (the scale, whether the pass may be repeated) -> the gradients that it returns to its caller
Attempt = Callable[[float, bool], Sequence[NDArray]]


@dataclass
class _WithoutTrainer:
    """For passes that write no Trainer's gradients."""

    scaler: LossScaler = field(default_factory=LossScaler)

    def close(self) -> None:
        self.scaler = LossScaler()


_without_trainer = runtime.process_state(_WithoutTrainer)


class UnseenPass:
    def __init__(
        self,
        steppers: Collection[Stepper],
        owned: Sequence[Gradient],
        others: Sequence[NDArray] | None,
        losses: Sequence[NDArray],
    ) -> None:
        """`others` are the gradients that no Stepper has; None for a pass of `autograd.grad`."""
        self._steppers, self._owned, self._others = steppers, owned, others
        self._losses, self._arrays = losses, [*(each.array for each in owned), *(others or ())]
        # An array that the pass adds to must first be brought to its scale.
        self._added_to = [*(each.array for each in owned if each.accumulates), *(others or ())]
        self._before: list[NDArray] = []
        self._statistics: list[Saved] = []
        self._is_beyond_help = False
        scalers = [each.scaler for each in steppers] or [_scaler_without_trainer()]
        self._scaler = min(scalers, key=lambda each: each.loss_scale)
        self.is_repeatable = self._scaler.enabled and self._scaler.dynamic and self._may_wait()

    def run(self, attempt: Attempt) -> None:
        with unrecorded():
            self._run(attempt)

    def _run(self, attempt: Attempt) -> None:
        scale = self._scaler.loss_scale
        if self.is_repeatable:
            scale, returned = self._fitted(attempt)
        else:
            _multiply(self._added_to, scale)
            returned = attempt(scale, False)
            self._flag(self._owned if scale != 1 else ())
        unscaled = [*(self._others or ()), *returned]
        for gradient in self._owned if scale != 1 else ():
            if dtype_of(gradient.array) == "float16" and value_count(gradient.array):
                follower.keep_precise(gradient, gradient.divided(scale))
            else:
                unscaled.append(gradient.array)
        _multiply(unscaled, 1 / scale)
        for stepper in self._steppers:
            stepper.note_outside_scale(scale, self._is_beyond_help)
        if not self._steppers:
            self._scaler.update_scale(overflow=False)

    def _may_wait(self) -> bool:
        devices = max((len(each.gradients().arrays) for each in self._steppers), default=1)
        is_partial = devices > 1 and devices > len({each.array.context for each in self._owned})
        has_fitted = all(each.fitted_scale == self._scaler.loss_scale for each in self._owned)
        return not (is_partial and has_fitted and self._others == [])

    def _fitted(self, attempt: Attempt) -> tuple[float, Sequence[NDArray]]:
        scaler, first = self._scaler, self._scaler.loss_scale
        self._before = [array.copy() for array in self._added_to]
        self._statistics = statistics_in_use(self._steppers)
        for saved in self._statistics:
            saved.before_pass.take(saved.statistics)
        _multiply(self._added_to, first)
        scale, returned = first, attempt(first, True)
        bad = self._non_finite(returned)

        def largest_at(probe: float) -> float:
            arrays = [*self._arrays, *self._again(attempt, probe)]
            return largest_magnitude(arrays[i] for i in bad)

        if bad and first > scaler.min_scale and scan(self._losses).all_finite():
            for scale in scales_to_try(scaler, first, largest_at):
                bad = self._non_finite(returned := self._again(attempt, scale))
                if not bad or scale <= probe_scale(scaler):
                    break
            if bad:  # the scale is not the cause, so the script gets what it would without one
                scale, returned = 1.0, self._again(attempt, 1.0)
                bad = self._non_finite(returned)
        self._is_beyond_help = bool(bad)
        if not bad and scale < first:
            scaler.loss_scale = scale
        self._flag([self._owned[i] for i in bad if i < len(self._owned)])
        for gradient in self._owned:
            gradient.fitted_scale = None if bad else scale
        return scale, returned

    def _again(self, attempt: Attempt, scale: float) -> Sequence[NDArray]:
        for saved in self._statistics:  # a CPU updates them in the backward pass
            saved.before_pass.restore(saved.statistics)
        for array, before in zip(self._added_to, self._before):
            assign(array, scaled(before, scale, dtype_of(array)))
        return attempt(scale, True)

    def _non_finite(self, returned: Sequence[NDArray]) -> list[int]:
        check = scan([*self._arrays, *returned])
        return [] if check.all_finite() else check.non_finite()

    def _flag(self, gradients: Sequence[Gradient]) -> None:
        """Note whether each is finite, since the script may clip an infinity before the step."""
        for gradient in gradients:
            if (values := stored_values(gradient.array)).size:
                wide = at_least_float32(values) if dtype_of(values) == "bfloat16" else values
                gradient.finite_flag = call("all_finite", wide)


def _scaler_without_trainer() -> LossScaler:
    needs_no_scale = scope.low_dtype_in_use() == "bfloat16"
    return LossScaler(enabled=False) if needs_no_scale else _without_trainer.scaler


def _multiply(arrays: Sequence[NDArray], factor: float) -> None:
    for array in map(as_nd, arrays if factor != 1 else ()):
        dtype = dtype_of(array)
        if is_sparse(array) or dtype in LOW:
            assign(array, scaled(array, factor, dtype))
        elif array.size and "float" in dtype:
            call("_mul_scalar", array, scalar=factor, out=array)
