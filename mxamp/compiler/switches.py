"""The passes that only make a plan faster. Each can be switched off, to see what it gains."""

from __future__ import annotations

import os
from functools import cache

from mxamp.errors import AmpError

OPTIONAL_PASSES = (
    "cells",
    "patterns",
    "channels-last",
    "programs",
    "fusion",
    "attention",
    "regions",
)


def passes_off() -> frozenset[str]:
    return _named(os.environ.get("MXAMP_PASSES_OFF", ""))


@cache
def _named(setting: str) -> frozenset[str]:
    names = frozenset(setting.replace(",", " ").split())
    if unknown := sorted(names.difference(OPTIONAL_PASSES)):
        known = ", ".join(OPTIONAL_PASSES)
        raise AmpError(f"MXAMP_PASSES_OFF names {unknown[0]!r}, but the passes are {known}")
    return names
