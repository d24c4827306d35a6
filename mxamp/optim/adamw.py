"""Adam with decoupled weight decay, as PyTorch computes it."""

from __future__ import annotations

import math
from collections.abc import Hashable

from mxamp._mxnet import NDArray, mx
from mxamp._util.agenda import Action
from mxamp.kernels.rule import Hyperparameters, Numbers, Tensor, deferred, gradient_attributes
from mxamp.optim.fused import FusedOptimizer, filled_like
from mxamp.optim.rules import OptimizerRule
from mxamp.scaling.schedule import NOT_NEGATIVE, Default, checked

import numpy

_DEFAULT_RATE = Default(0.001)
_BETA = (
    float,
    lambda x: x >= 0 and float(numpy.float32(x)) < 1,
    "a number of at least 0 and below 1",
)


class AdamWRule(OptimizerRule):
    name, states = "adamw", 2

    def applies_to(self, optimizer: mx.optimizer.Optimizer) -> bool:
        return type(optimizer) is AdamW

    def hyperparameters(
        self, optimizer: AdamW, lrs: list[float], wds: list[float], ts: list[int]
    ) -> Hyperparameters:
        # The kernels average with float32 betas. Correcting for the exact ones would leave the
        # variance off by 1e-5, since 1 - 0.999 magnifies the rounding.
        beta1, beta2 = numpy.array([optimizer.beta1, optimizer.beta2], "float32").tolist()
        roots = [math.sqrt(1 - beta2**t) for t in ts]
        return {
            "lr": [lr * root / (1 - beta1**t) for lr, root, t in zip(lrs, roots, ts)],
            "epsilon": [optimizer.epsilon * root for root in roots],
            "retained": [1 - lr * wd for lr, wd in zip(lrs, wds)],
            "beta1": optimizer.beta1,
            "beta2": optimizer.beta2,
        }

    def operators(self, tensor: Tensor, k: Numbers) -> list[Action]:
        # MXNet's _adamw_update would read its rescale_grad back from the device for each tensor.
        weight, grad, _, states = tensor
        attrs = {name: k[name] for name in ("lr", "beta1", "beta2", "epsilon")}
        attrs |= gradient_attributes(k)
        decay = deferred("_mul_scalar", weight, scalar=k["retained"], out=weight)
        step = deferred("adam_update", weight, grad, *states, out=weight, **attrs)
        return [step] if k["retained"] == 1 else [decay, step]


class AdamW(FusedOptimizer):
    """Adam with decoupled weight decay, with the numbers and defaults of `torch.optim.AdamW`.

    With g = clip(grad * rescale_grad), step t of a parameter does::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        w *= 1 - lr * wd
        w -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + epsilon)

    m and v are float32, and a low-precision weight has a float32 master. A sparse gradient is
    treated as a dense one, so every row decays.

    Args:
        learning_rate: If it is not given, an `lr_scheduler` keeps its own `base_lr`.
        beta1: The decay of the gradient's average.
        beta2: The decay of the squared gradient's average.
        epsilon: Keeps the denominator from zero.
        wd: The weight decay, which each parameter's `wd_mult` multiplies.
        multi_precision: Whether to keep master weights in a plain Trainer. A wrapped one always
            does.
        **optimizer_args: Those of `mx.optimizer.Optimizer`, such as `clip_gradient`.

    Returns:
        An `mx.optimizer.Optimizer`, for a Trainer or Module that is wrapped or plain.

    Raises:
        TypeError: A setting is not a number.
        ValueError: A setting is negative or not finite, or a beta is 1 or more.

    Example:
        >>> weight, optimizer = mx.nd.ones(1, dtype="float16"), mxamp.AdamW(0.25, wd=1.0)
        >>> mx.optimizer.get_updater(optimizer)(0, mx.nd.ones(1, dtype="float16"), weight)
        >>> float(weight.asscalar())
        0.5
    """

    __module__ = "mxamp"  # saved states name the class, and this name will not move
    rule = AdamWRule()

    def __init__(
        self,
        learning_rate: float | None = _DEFAULT_RATE,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        wd: float = 0.01,
        multi_precision: bool = True,
        **optimizer_args: object,
    ) -> None:
        if learning_rate is None:
            learning_rate = _DEFAULT_RATE
        wd = checked("wd", wd, *NOT_NEGATIVE)
        super().__init__(learning_rate, wd=wd, multi_precision=multi_precision, **optimizer_args)
        self.beta1 = checked("beta1", beta1, *_BETA)
        self.beta2 = checked("beta2", beta2, *_BETA)
        self.epsilon = checked("epsilon", epsilon, *NOT_NEGATIVE)

    def create_state(self, index: Hashable, weight: NDArray) -> tuple[NDArray, NDArray]:
        return filled_like(weight, 0), filled_like(weight, 0)


RULES = [AdamW.rule]
