"""Adagrad with float32 master weights. MXNet's own AdaGrad shares its rule."""

from __future__ import annotations

import math
from collections.abc import Hashable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.operators import call
from mxamp._util.agenda import Action
from mxamp.kernels.rule import Hyperparameters, Numbers, Tensor, deferred
from mxamp.optim.fused import FusedOptimizer, filled_like
from mxamp.optim.rules import OptimizerRule
from mxamp.scaling.schedule import NOT_NEGATIVE, Default, checked

_DEFAULT_RATE = Default(0.01)


class AdagradRule(OptimizerRule):
    name, states, lazy_rows = "adagrad", 1, True

    def applies_to(self, optimizer: mx.optimizer.Optimizer) -> bool:
        return type(optimizer) in (AdaGrad, mx.optimizer.AdaGrad)

    def hyperparameters(
        self, optimizer: mx.optimizer.Optimizer, lrs: list[float], wds: list[float], ts: list[int]
    ) -> Hyperparameters:
        if not isinstance(optimizer, AdaGrad):
            inside, outside = optimizer.float_stable_eps, 0.0
        else:
            eps = optimizer.eps
            inside, outside = (eps, 0.0) if optimizer.eps_inside_sqrt else (0.0, eps)
        clip = optimizer.clip_gradient  # unlike MXNet's other optimizers, this one honours a 0
        clip = math.inf if clip is None or clip < 0 else clip
        return {"clip": clip, "eps_inside": inside, "eps_outside": outside}

    def operators(self, tensor: Tensor, k: Numbers) -> list[Action]:
        weight, grad, _, (history,) = tensor
        grad = call("_mul_scalar", grad, scalar=k["rescale"])
        if math.isfinite(k["clip"]):
            call("clip", grad, a_min=-k["clip"], a_max=k["clip"], out=grad)
        work = call("square", grad)
        actions = [
            deferred("elemwise_add", history, work, out=history),
            deferred("_plus_scalar", history, scalar=k["eps_inside"], out=work),
            deferred("sqrt", work, out=work),
        ]
        if k["eps_outside"]:
            actions.append(deferred("_plus_scalar", work, scalar=k["eps_outside"], out=work))
        return [
            *actions,
            deferred("elemwise_div", grad, work, out=grad),
            deferred("sgd_update", weight, grad, lr=k["lr"], wd=k["wd"], out=weight),
        ]


class AdaGrad(FusedOptimizer):
    """Adagrad with a float32 accumulator and, for low-precision weights, a float32 master.

    With g = clip(grad * rescale_grad), each step does::

        h += g * g
        w -= lr * (g / sqrt(h + eps) + wd * w)      # eps_inside_sqrt=True: MXNet 1.9
        w -= lr * (g / (sqrt(h) + eps) + wd * w)    # False: PyTorch's and Paddle's denominator

    A row_sparse gradient updates its own rows only.

    Args:
        learning_rate: If it is not given, an `lr_scheduler` keeps its own `base_lr`.
        eps: Keeps the denominator from zero.
        initial_accumulator_value: What h starts at.
        eps_inside_sqrt: Which of the two denominators to use.
        multi_precision: Whether to keep master weights in a plain Trainer. A wrapped one always
            does.
        **optimizer_args: Those of `mx.optimizer.Optimizer`, such as `wd` and `clip_gradient`.

    Returns:
        An `mx.optimizer.Optimizer`, for a Trainer or Module that is wrapped or plain.

    Raises:
        TypeError: A setting is not a number.
        ValueError: A setting is negative or not finite.

    Example:
        >>> weight, optimizer = mx.nd.ones(1, dtype="float16"), mxamp.AdaGrad(learning_rate=0.25)
        >>> mx.optimizer.get_updater(optimizer)(0, mx.nd.ones(1, dtype="float16"), weight)
        >>> float(weight.asscalar())
        0.75
    """

    __module__ = "mxamp"  # saved states name the class, and this name will not move
    rule = AdagradRule()

    def __init__(
        self,
        learning_rate: float | None = _DEFAULT_RATE,
        eps: float = 1e-7,
        initial_accumulator_value: float = 0.0,
        eps_inside_sqrt: bool = True,
        multi_precision: bool = True,
        **optimizer_args: object,
    ) -> None:
        super().__init__(learning_rate, multi_precision=multi_precision, **optimizer_args)
        self.eps = checked("eps", eps, *NOT_NEGATIVE)
        self.initial_accumulator_value = checked(
            "initial_accumulator_value", initial_accumulator_value, *NOT_NEGATIVE
        )
        self.eps_inside_sqrt = bool(eps_inside_sqrt)

    def create_state(self, index: Hashable, weight: NDArray) -> NDArray:
        return filled_like(weight, self.initial_accumulator_value)


RULES = [AdaGrad.rule]
