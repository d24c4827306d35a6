"""MXNet's RMSProp, plain and centered."""

from __future__ import annotations

from mxamp._mxnet import mx
from mxamp._util.agenda import Action
from mxamp.kernels.rule import (
    Hyperparameters,
    Numbers,
    Tensor,
    deferred,
    gradient_attributes,
    limit,
)
from mxamp.optim.rules import OptimizerRule, bound


class RmsProp(OptimizerRule):
    def __init__(self, centered: bool) -> None:
        self._centered = centered
        self.name, self.states = ("centered_rmsprop", 3) if centered else ("rmsprop", 1)

    def applies_to(self, optimizer: mx.optimizer.Optimizer) -> bool:
        is_ours = type(optimizer) is mx.optimizer.RMSProp
        return is_ours and bool(optimizer.centered) == self._centered

    def hyperparameters(
        self, optimizer: mx.optimizer.RMSProp, lrs: list[float], wds: list[float], ts: list[int]
    ) -> Hyperparameters:
        return {
            "gamma1": optimizer.gamma1,
            "gamma2": optimizer.gamma2,
            "epsilon": optimizer.epsilon,
            "clip_weights": bound(optimizer.clip_weights),
        }

    def operators(self, tensor: Tensor, k: Numbers) -> list[Action]:
        weight, grad, _, states = tensor
        op, extra = ("rmspropalex_update", ["gamma2"]) if self._centered else ("rmsprop_update", [])
        attrs = {name: k[name] for name in ("lr", "wd", "gamma1", "epsilon", *extra)}
        attrs |= gradient_attributes(k) | {"clip_weights": limit(k["clip_weights"])}
        return [deferred(op, weight, grad, *states, out=weight, **attrs)]


RULES = [RmsProp(centered=False), RmsProp(centered=True)]
