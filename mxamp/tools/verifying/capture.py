"""Keeping the first training calls of each model. Only copies are made while the script runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable

from mxamp._mxnet import Block, NDArray, mx
from mxamp._mxnet.dtypes import LOW, dtype_of
from mxamp._mxnet.gluon import stored_arrays
from mxamp._mxnet.patches.autograd import unrecorded
from mxamp._mxnet.patches.hooks import around
from mxamp._mxnet.trainers import ModuleParts
from mxamp._util.runtime import Patch, runtime
from mxamp.casting import scope
from mxamp.casting.exclusion import Exclusion
from mxamp.compiler.policy import Policy
from mxamp.tools.skip_advice import copied
from mxamp.tools.verifying.replay import BlockReplay, ModuleReplay, Replay
from mxamp.training.step.block_calls import block_calls, is_for_training

_CALLS_KEPT = 3  # of each model; each holds a copy of the weights
MAX_MODELS = 16  # a script may make a block in each step, or have many buckets


@dataclass
class Model:
    name: str
    policy: Policy | None = field(default_factory=scope.current_policy)
    exclusions: tuple[Exclusion, ...] = field(default_factory=scope.current_exclusions)
    calls: list[Replay] = field(default_factory=list)
    obstacle: str = ""  # why it cannot be verified

    @property
    def wants_calls(self) -> bool:
        return len(self.calls) < _CALLS_KEPT and not self.obstacle

    def admits(self, weights: Iterable[NDArray], devices: int) -> bool:
        if self.policy is None:
            self.obstacle = "it ran with casting off"
        elif devices > 1:
            self.obstacle = "it is on several devices"
        elif any(dtype_of(each) in LOW for each in weights):
            self.obstacle = "its weights are not float32"
        return not self.obstacle


class Capture:
    def __init__(self) -> None:
        self.models: dict[object, Model] = {}
        self.has_more_models = False

    def start(self, stack: ExitStack) -> None:
        """It watches until `stack` is closed."""
        # MXNet would log each of the many bindings to come, and reads this only at its first.
        os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")
        block_calls.observers.append(self._before_block)
        stack.callback(block_calls.observers.remove, self._before_block)
        patch = Patch(lambda: [around(mx.mod.Module, "backward", self._backward)])
        stack.enter_context(runtime.holding(patch))

    def _wanting(self, owner: Any, name: str) -> Model | None:
        if owner not in self.models:
            if len(self.models) == MAX_MODELS:
                self.has_more_models = True
                return None
            has_own_settings = hasattr(owner, "mxamp_stepper")  # as a wrapped Module has
            with owner.casting() if has_own_settings else nullcontext():
                self.models[owner] = Model(name)
        return self.models[owner] if self.models[owner].wants_calls else None

    def _before_block(self, block: Block, args: Sequence[object]) -> Callable[[], None] | None:
        if not is_for_training() or (model := self._wanting(block, block.name)) is None:
            return None
        with unrecorded():
            arguments = copied(args)

        def keep() -> None:
            # This is after the call, which may have given the weights their first values.
            arrays = list(map(stored_arrays, block.collect_params().values()))
            if model.admits((x for each in arrays for x in each), max(map(len, arrays), default=1)):
                with unrecorded():
                    model.calls.append(BlockReplay(block, arguments))

        return keep

    def _backward(self, plain: Callable[..., None], module: Any, out_grads: object = None) -> None:
        if module.binded and (model := self._wanting(module, _name_of(module))):
            group = ModuleParts(module).executor_group
            if model.admits((each[0] for each in group.param_arrays), len(group.execs)):
                with unrecorded():
                    model.calls.append(ModuleReplay(module, out_grads is not None))
        plain(module, out_grads)


def _name_of(module: Any) -> str:
    return f"the Module of {module.output_names[0]}"
