"""MXNet's NAG, which is SGD with Nesterov momentum."""

from __future__ import annotations

from mxamp._mxnet import mx
from mxamp._util.agenda import Action
from mxamp.kernels.rule import Hyperparameters, Numbers, Tensor, deferred, gradient_attributes
from mxamp.optim.rules import OptimizerRule


class Nag(OptimizerRule):
    name, states, takes_float16 = "nag", 1, True

    def applies_to(self, optimizer: mx.optimizer.Optimizer) -> bool:
        return type(optimizer) is mx.optimizer.NAG and optimizer.momentum > 0

    def hyperparameters(
        self, optimizer: mx.optimizer.NAG, lrs: list[float], wds: list[float], ts: list[int]
    ) -> Hyperparameters:
        return {"momentum": optimizer.momentum}

    def operators(self, tensor: Tensor, k: Numbers) -> list[Action]:
        weight, grad, master, states = tensor
        attrs = {name: k[name] for name in ("lr", "wd", "momentum")} | gradient_attributes(k)
        if master is None:
            return [deferred("nag_mom_update", weight, grad, *states, out=weight, **attrs)]
        return [deferred("mp_nag_mom_update", weight, grad, *states, master, out=weight, **attrs)]


RULES = [Nag()]
