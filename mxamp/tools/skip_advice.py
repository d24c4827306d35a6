"""Finding the layers to exclude for a script that cannot be edited to call `diagnose`.

After a skip, the inputs of each model are kept until its step. Those of the latest skipped step
are run again when the script has ended, so the training itself is never disturbed.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from mxamp._mxnet import Block, NDArray, mx
from mxamp._mxnet.gluon import stored_arrays
from mxamp._mxnet.patches.autograd import unrecorded
from mxamp.scaling.scaler import LossScaler
from mxamp.training.diagnosing import diagnose_parameters
from mxamp.training.step.block_calls import block_calls, is_for_training
from mxamp.training.step.late import results
from mxamp.training.step.outcome import StepResult

_log = logging.getLogger("mxamp")
_STEPS_WATCHED = 50  # after each skip
_CALLS_KEPT = 64  # of one step, in which a recurrent cell may be called thousands of times


class _Call(NamedTuple):
    block: Block
    arguments: Sequence[object]


class SkipAdvice:
    def __init__(self, stack: ExitStack) -> None:
        """It watches every step until `stack` is closed."""
        self._steps_to_watch = 0
        self._calls: list[_Call] = []
        self._skipped: list[_Call] = []
        block_calls.observers.append(self._keep)
        stack.callback(block_calls.observers.remove, self._keep)
        results.listeners.append(self._observe)
        stack.callback(results.listeners.remove, self._observe)

    def layers_to_exclude(self) -> list[str]:
        """Empty if skips were rare, or if no layer's precision is their cause."""
        for block, arguments in self._skipped:
            params = [each for each in block.collect_params().values() if stored_arrays(each)]
            outputs = partial(_outputs, block, arguments)
            try:
                found = diagnose_parameters(params, LossScaler(), outputs) if params else None
            except Exception:  # a script's own model may not bear being called again
                _log.info("%s could not be diagnosed", block.name, exc_info=True)
                continue
            if found and found["exclude"]:
                return list(found["exclude"])
        return []

    def _keep(self, block: Block, arguments: Sequence[object]) -> None:
        if self._steps_to_watch and len(self._calls) < _CALLS_KEPT and is_for_training():
            with unrecorded():  # copies, since a data iterator may use its arrays again
                self._calls.append(_Call(block, copied(arguments)))

    def _observe(self, result: StepResult) -> None:
        if result.applied:
            self._steps_to_watch = max(self._steps_to_watch - 1, 0)
        else:
            self._steps_to_watch, self._skipped = _STEPS_WATCHED, self._calls or self._skipped
        self._calls = []


def copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return value.copy() if isinstance(value, mx.nd.NDArray) else value


def _outputs(block: Block, arguments: Sequence[object]) -> list[NDArray]:
    return arrays_in(block(*copied(arguments)))


def arrays_in(value: object) -> list[NDArray]:
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [array for each in items for array in arrays_in(each)]
    return [value] if isinstance(value, mx.nd.NDArray) else []
