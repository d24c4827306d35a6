"""Changing what one of MXNet's modules sees of a library, and nobody else."""

from __future__ import annotations

from types import ModuleType


def view_of(module: ModuleType, **changes: object) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(vars(module), **changes)
    return view
