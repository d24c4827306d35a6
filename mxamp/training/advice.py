"""Warnings about a run that cannot be right, given at its first step."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from mxamp._util.runtime import runtime
from mxamp.casting import scope


@dataclass
class _Advice:
    is_scale_settled: bool = False  # a loss scale has been used, or its absence reported

    def close(self) -> None:
        self.is_scale_settled = False


_advice = runtime.process_state(_Advice)


def note_loss_scale() -> None:
    _advice.is_scale_settled = True


def before_step() -> None:
    report_unmatched_exclusions()
    if scope.process.has_recorded_float16 and not _advice.is_scale_settled:
        note_loss_scale()
        warnings.warn(
            "this step follows a float16 pass with no loss scale, so small gradients have become "
            "zero and the model may not learn. Use mxamp.init(auto=True), or init_trainer and "
            "scale_loss, or init_module, or bfloat16.",
            RuntimeWarning,
            stacklevel=2,
        )


def report_unmatched_exclusions() -> None:
    for exclusion in scope.process.exclusions:
        exclusion.warn_of_unmatched()
