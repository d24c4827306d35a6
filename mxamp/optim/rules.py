"""Finding the fused rule of an optimizer, among the `RULES` that this package's modules list."""

from __future__ import annotations

import importlib
import math
import pkgutil
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Callable

from mxamp._mxnet import mx
from mxamp._mxnet.optimizers import next_update
from mxamp._util.agenda import Action
from mxamp.kernels.rule import Hyperparameters, Rule


class OptimizerRule(Rule):
    """A rule that knows which optimizer it stands in for, and how to read its settings."""

    @abstractmethod
    def applies_to(self, optimizer: mx.optimizer.Optimizer) -> bool:
        """True for exact classes only: a subclass may have changed the update."""

    @abstractmethod
    def hyperparameters(
        self, optimizer: mx.optimizer.Optimizer, lrs: list[float], wds: list[float], ts: list[int]
    ) -> Hyperparameters:
        """What to add to, or replace among, `lr`, `wd`, `rescale` and `clip`.

        The lists hold each tensor's learning rate, weight decay and update count, from 1.
        """

    def actions(
        self,
        update: Callable[[Hyperparameters], list[Action]],
        optimizer: mx.optimizer.Optimizer,
        indices: Sequence[Hashable],
        gradient_factor: float = 1.0,
    ) -> list[Action]:
        """One step of `update`, whose tensors are `indices`, counted as the optimizer would."""
        lrs, wds, ts, count = next_update(optimizer, indices)
        common: Hyperparameters = {
            "lr": lrs,
            "wd": wds,
            "rescale": optimizer.rescale_grad * gradient_factor,
            "clip": bound(optimizer.clip_gradient),
        }
        own = self.hyperparameters(optimizer, lrs, wds, ts)
        return [*update({**common, **own}), count]


def bound(setting: float | None) -> float:
    """To MXNet's optimizers, None, zero and a negative number all mean no bound."""
    return setting if setting and setting > 0 else math.inf


def rule_of(optimizer: mx.optimizer.Optimizer) -> OptimizerRule | None:
    return next((rule for rule in all_rules() if rule.applies_to(optimizer)), None)


@cache
def all_rules() -> tuple[OptimizerRule, ...]:
    found = pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}.")
    modules = [importlib.import_module(module.name) for module in found]
    return tuple(rule for module in modules for rule in getattr(module, "RULES", ()))
