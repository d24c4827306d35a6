"""The wrapped Trainers in use: one may get gradients from another's backward pass."""

from __future__ import annotations

import weakref
from typing import Any

# Looking at a Trainer costs time in every step, and an abandoned one may never be collected.
MAX_IDLE_PASSES = 1000

_idle_passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def mark_in_use(trainer: Any) -> None:
    _idle_passes[trainer] = 0


def is_watched(trainer: Any) -> bool:
    return trainer in _idle_passes


def watched() -> list[Any]:
    return list(_idle_passes)


def count_pass() -> None:
    for trainer, passes in list(_idle_passes.items()):
        if passes < MAX_IDLE_PASSES:
            _idle_passes[trainer] = passes + 1
        else:
            _idle_passes.pop(trainer, None)
