"""Other frameworks' scaler interfaces, as thin faces on `mxamp.LossScaler`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Callable

from mxamp._mxnet import NDArray, Trainer, mx
from mxamp.casting.control import keep_hooks
from mxamp.errors import AmpError
from mxamp.scaling import scaler as core
from mxamp.scaling.state_dicts import PADDLE_KEYS
from mxamp.training.loop import steppers_of, unscale
from mxamp.training.step.backward import Mark, marked, watch_while_alive
from mxamp.training.step.outcome import StepResult
from mxamp.training.step.step_state import StepGroup
from mxamp.training.wrapping import init_trainer

import numpy

__all__ = ["DynamicLossScaler", "GradScaler", "LossScaler"]

_UNLIMITED: dict[str, Any] = {"max_scale": math.inf, "max_consecutive_skips": None}


class GradScaler:
    """PaddlePaddle's GradScaler, with a Gluon Trainer in the optimizer's place.

    >>> net = mx.gluon.nn.Dense(1, in_units=1, use_bias=False)
    >>> net.initialize(mx.init.One())
    >>> trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5})
    >>> scaler = GradScaler(init_loss_scaling=1024)
    >>> with mx.autograd.record():
    ...     loss = net(mx.nd.ones((1, 1)))
    >>> scaler.scale(loss).backward()
    >>> scaler.step(trainer).applied
    True
    >>> scaler.update()
    >>> net.weight.data().asnumpy().item()
    0.5
    """

    def __init__(
        self,
        enable: bool = True,
        init_loss_scaling: float = 2**16,
        incr_ratio: float = 2.0,
        decr_ratio: float = 0.5,
        incr_every_n_steps: int = 2000,
        decr_every_n_nan_or_inf: int = 1,
        use_dynamic_loss_scaling: bool = True,
    ) -> None:
        self._scaler = core.LossScaler(
            init_scale=init_loss_scaling,
            scale_seq_len=incr_every_n_steps,
            growth_factor=incr_ratio,
            backoff_factor=decr_ratio,
            hysteresis=decr_every_n_nan_or_inf,
            min_scale=sys.float_info.min,
            dynamic=use_dynamic_loss_scaling,
            enabled=enable,
            **_UNLIMITED,
        )
        self._stepped: list[Any] = []
        self._found_overflow = False
        self._stop_watching: Callable[[], object] | None = None
        keep_hooks()

    def scale(self, var: Any) -> Any:
        """Returns the loss, or each of a list, times the scale; the loss itself when disabled.

        >>> float(GradScaler(init_loss_scaling=8).scale(mx.nd.ones(1)).asscalar())
        8.0
        """
        if isinstance(var, (list, tuple)):
            return [self.scale(each) for each in var]
        if not isinstance(var, mx.nd.NDArray):
            raise TypeError(f"scale() takes an NDArray, got {type(var).__name__}")
        self._stop_watching = self._stop_watching or watch_while_alive(self)
        scale = self._scaler.loss_scale
        return marked(var, Mark(StepGroup(scale, None), []), scale) if self._scaler.enabled else var

    def unscale_(self, optimizer: Trainer) -> None:
        """Divides the Trainer's gradients by the scale, once a step. Returns None.

        >>> scaler, weight = GradScaler(init_loss_scaling=8), mx.gluon.Parameter("w", shape=1)
        >>> weight.initialize("ones")
        >>> trainer = mx.gluon.Trainer([weight], "sgd")
        >>> with mx.autograd.record():
        ...     scaler.scale(weight.data()).backward()
        >>> scaler.unscale_(trainer)
        >>> float(weight.grad().asscalar())
        1.0
        """
        self._join(optimizer, "unscale_")
        unscale(optimizer)

    def step(
        self, optimizer: Trainer, batch_size: int = 1, ignore_stale_grad: bool = False
    ) -> StepResult:
        """Steps the Trainer unless a gradient is not finite. Returns the `StepResult`.

        >>> scaler, weight = GradScaler(init_loss_scaling=8), mx.gluon.Parameter("w", shape=1)
        >>> weight.initialize("ones")
        >>> trainer = mx.gluon.Trainer([weight], "sgd")
        >>> with mx.autograd.record():
        ...     scaler.scale(weight.data()).backward()
        >>> scaler.step(trainer).applied
        True
        """
        self._join(optimizer, "step")
        result: StepResult = optimizer.step(batch_size, ignore_stale_grad=ignore_stale_grad)
        if self._scaler.enabled and self._scaler.dynamic:
            self._stepped.append(optimizer)
            self._found_overflow |= not result.applied
        return result

    def update(self) -> None:
        """Adjusts the scale after all of an iteration's `step` calls. Returns None.

        >>> scaler, weight = GradScaler(init_loss_scaling=8), mx.gluon.Parameter("w", shape=1)
        >>> weight.initialize("ones")
        >>> trainer = mx.gluon.Trainer([weight], "sgd")
        >>> with mx.autograd.record():
        ...     scaler.scale(weight.data()).backward()
        >>> scaler.set_incr_every_n_steps(1)
        >>> _ = scaler.step(trainer)
        >>> scaler.update()
        >>> scaler.state_dict()["scale"].item()
        16.0
        """
        if self._scaler.enabled and self._scaler.dynamic and not self._stepped:
            raise AmpError("update() was called before step()")
        self._scaler.update_scale(self._found_overflow)
        if self._stop_watching:
            self._stop_watching()
        self._stepped, self._found_overflow, self._stop_watching = [], False, None

    def minimize(
        self, optimizer: Trainer, loss: NDArray | int | None = None, batch_size: int = 1
    ) -> StepResult:
        """`step`, then `update`, after the backward pass. Returns the `StepResult`.

        As in PaddlePaddle, the scaled loss may be passed and is not needed. A number in its
        place is the batch size.

        >>> scaler, weight = GradScaler(init_loss_scaling=8), mx.gluon.Parameter("w", shape=1)
        >>> weight.initialize("ones")
        >>> trainer = mx.gluon.Trainer([weight], "sgd")
        >>> with mx.autograd.record():
        ...     scaler.scale(weight.data()).backward()
        >>> scaler.minimize(trainer).loss_scale
        8.0
        """
        result = self.step(optimizer, loss if isinstance(loss, int) else batch_size)
        self.update()
        return result

    def state_dict(self) -> dict[str, Any]:
        """Returns the state under PaddlePaddle's keys; an empty dict when disabled.

        >>> GradScaler().state_dict()["incr_every_n_steps"]
        2000
        """
        if not self._scaler.enabled:
            return {}
        ours = self._scaler.state_dict()
        state = {theirs: ours[name] for theirs, name in PADDLE_KEYS.items()}
        return {**state, "scale": numpy.array([state["scale"]])}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores a `state_dict`, unless disabled. Returns None.

        >>> scaler = GradScaler()
        >>> scaler.load_state_dict(GradScaler(init_loss_scaling=8).state_dict())
        >>> scaler.get_init_loss_scaling()
        8.0
        """
        if self._scaler.enabled:
            loaded = core.LossScaler(min_scale=sys.float_info.min, **_UNLIMITED)
            loaded.load_state_dict(state_dict)
            self._scaler.load_state_dict({**loaded.state_dict(), "init_scale": loaded.loss_scale})

    def is_enable(self) -> bool:
        """Returns whether loss scaling is on.

        >>> GradScaler(enable=False).is_enable()
        False
        """
        return self._scaler.enabled

    def is_use_dynamic_loss_scaling(self) -> bool:
        """Returns whether the scale adapts.

        >>> GradScaler().is_use_dynamic_loss_scaling()
        True
        """
        return self._scaler.dynamic

    get_enable = is_enable
    get_use_dynamic_loss_scaling = is_use_dynamic_loss_scaling

    def get_init_loss_scaling(self) -> float:
        """Returns the initial scale.

        >>> GradScaler().get_init_loss_scaling()
        65536.0
        """
        return self._scaler.init_scale

    def set_init_loss_scaling(self, new_init_loss_scaling: float) -> None:
        """Sets the initial scale and the live one. Returns None.

        >>> scaler = GradScaler()
        >>> scaler.set_init_loss_scaling(8.0)
        >>> scaler.get_init_loss_scaling()
        8.0
        """
        self._scaler.init_scale = new_init_loss_scaling

    def get_incr_ratio(self) -> float:
        """Returns the factor that grows the scale.

        >>> GradScaler().get_incr_ratio()
        2.0
        """
        return self._scaler.growth_factor

    def set_incr_ratio(self, new_incr_ratio: float) -> None:
        """Sets the factor that grows the scale. Returns None.

        >>> scaler = GradScaler()
        >>> scaler.set_incr_ratio(4.0)
        >>> scaler.get_incr_ratio()
        4.0
        """
        self._scaler.growth_factor = new_incr_ratio

    def get_decr_ratio(self) -> float:
        """Returns the factor that lowers the scale.

        >>> GradScaler().get_decr_ratio()
        0.5
        """
        return self._scaler.backoff_factor

    def set_decr_ratio(self, new_decr_ratio: float) -> None:
        """Sets the factor that lowers the scale. Returns None.

        >>> scaler = GradScaler()
        >>> scaler.set_decr_ratio(0.25)
        >>> scaler.get_decr_ratio()
        0.25
        """
        self._scaler.backoff_factor = new_decr_ratio

    def get_incr_every_n_steps(self) -> int:
        """Returns how many clean steps in a row grow the scale.

        >>> GradScaler().get_incr_every_n_steps()
        2000
        """
        return self._scaler.scale_seq_len

    def set_incr_every_n_steps(self, new_incr_every_n_steps: int) -> None:
        """Sets how many clean steps in a row grow the scale. Returns None.

        >>> scaler = GradScaler()
        >>> scaler.set_incr_every_n_steps(500)
        >>> scaler.get_incr_every_n_steps()
        500
        """
        self._scaler.scale_seq_len = new_incr_every_n_steps

    def get_decr_every_n_nan_or_inf(self) -> int:
        """Returns how many overflows in a row lower the scale.

        >>> GradScaler().get_decr_every_n_nan_or_inf()
        1
        """
        return self._scaler.hysteresis

    def set_decr_every_n_nan_or_inf(self, new_decr_every_n_nan_or_inf: int) -> None:
        """Sets how many overflows in a row lower the scale. Returns None.

        >>> scaler = GradScaler()
        >>> scaler.set_decr_every_n_nan_or_inf(2)
        >>> scaler.get_decr_every_n_nan_or_inf()
        2
        """
        self._scaler.hysteresis = new_decr_every_n_nan_or_inf

    def _join(self, trainer: Trainer, caller: str) -> None:
        if any(trainer is each for each in self._stepped):
            raise AmpError(f"{caller}() was called after step() for this Trainer; update() is next")
        (stepper,) = steppers_of(init_trainer(trainer, self._scaler), caller)
        if stepper.group is None:  # this one has no scaler, since `update` advances the schedule
            stepper.join(StepGroup(self._scaler.loss_scale, None))


class LossScaler:
    """The classic static scaler. It never reports an overflow.

    As in the scripts that it comes from, the caller divides the gradients by `loss_scale`.

    >>> float(LossScaler(128).scale_gradient(None, [mx.nd.ones(1)], None)[0].asscalar())
    128.0
    """

    def __init__(self, scale: float = 1) -> None:
        self._scaler = core.LossScaler(
            scale, min_scale=sys.float_info.min, dynamic=False, **_UNLIMITED
        )

    @property
    def loss_scale(self) -> float:
        return self._scaler.loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self._scaler.loss_scale = value

    cur_scale = loss_scale

    def has_overflow(self, params: core.Parameters) -> bool:
        """Returns False."""
        return False

    def update_scale(self, overflow: bool) -> None:
        """Advances the schedule by one step."""
        self._scaler.update_scale(overflow)

    def scale_gradient(
        self, module: object, grad_in: Iterable[Any], grad_out: object
    ) -> tuple[Any, ...]:
        """Returns each of `grad_in` times the scale."""
        return tuple(None if grad is None else grad * self.loss_scale for grad in grad_in)

    def backward(self, loss: NDArray, retain_graph: bool = False) -> None:
        """Runs the backward pass of `loss` times the scale."""
        mark = Mark(StepGroup(self.loss_scale, None), [], is_unscaled_by_caller=True)
        scaled = marked(loss, mark, 1.0)
        watch_while_alive(mark.group)
        scaled.backward(retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    """The classic dynamic scaler: down on overflow to a floor of 1, up after a clean window.

    >>> scaler = DynamicLossScaler(init_scale=8)
    >>> scaler.update_scale(scaler.has_overflow([mx.nd.array([float("inf")])]))
    >>> scaler.cur_scale
    4.0
    """

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        self._scaler = core.LossScaler(
            init_scale, scale_window, scale_factor, min_scale=1, **_UNLIMITED
        )
        self._scaler.backoff_factor = 1 / scale_factor

    def has_overflow(self, params: core.Parameters) -> bool:
        """Returns whether any gradient of `params` is not finite."""
        return self._scaler.has_overflow(params)
