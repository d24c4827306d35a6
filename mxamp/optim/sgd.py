"""MXNet's SGD, with and without momentum."""

from __future__ import annotations

from collections.abc import Sequence

from mxamp._mxnet import mx
from mxamp._util.agenda import Action
from mxamp.kernels.rule import Hyperparameters, Numbers, Tensor, deferred, gradient_attributes
from mxamp.optim.rules import OptimizerRule


class Sgd(OptimizerRule):
    name, states = "sgd", 0
    takes_float16, group_size = True, 60  # the length of the tables in MultiSGDKernelParam

    def applies_to(self, optimizer: mx.optimizer.Optimizer) -> bool:
        return type(optimizer) in (mx.optimizer.SGD, mx.optimizer.NAG) and optimizer.momentum == 0

    def hyperparameters(
        self, optimizer: mx.optimizer.SGD, lrs: list[float], wds: list[float], ts: list[int]
    ) -> Hyperparameters:
        return {"momentum": optimizer.momentum}

    def operators(self, tensor: Tensor, k: Numbers) -> list[Action]:
        return [self._operator("", [tensor], k, lr=k["lr"], wd=k["wd"])]

    def grouped_operators(self, tensors: Sequence[Tensor], ks: Sequence[Numbers]) -> list[Action]:
        lrs, wds = ([float(k[name]) for k in ks] for name in ("lr", "wd"))
        return [self._operator("multi_", tensors, ks[0], lrs=lrs, wds=wds, num_weights=len(ks))]

    def _operator(
        self, prefix: str, tensors: Sequence[Tensor], k: Numbers, **attrs: object
    ) -> Action:
        precision = "" if tensors[0].master is None else "mp_"
        op = f"{prefix}{precision}{'sgd_mom' if self.states else 'sgd'}_update"
        inputs = [
            x for t in tensors for x in (t.weight, t.grad, *t.states, t.master) if x is not None
        ]
        attrs |= gradient_attributes(k) | ({"momentum": k["momentum"]} if self.states else {})
        return deferred(op, *inputs, out=tuple(t.weight for t in tensors), **attrs)


class MomentumSgd(Sgd):
    name, states = "momentum_sgd", 1

    def applies_to(self, optimizer: mx.optimizer.Optimizer) -> bool:
        return type(optimizer) is mx.optimizer.SGD and optimizer.momentum > 0


RULES = [Sgd(), MomentumSgd()]
