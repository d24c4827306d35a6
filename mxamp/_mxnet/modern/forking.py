"""Python 3.14 starts workers from a server, which takes no lambda and runs the script again."""

from __future__ import annotations

import multiprocessing
import sys
from types import ModuleType
from typing import Any

from mxamp._mxnet.modern.views import view_of

WAS_THE_DEFAULT = sys.version_info >= (3, 14) and sys.platform == "linux"


def _context() -> Any:
    # Any use of multiprocessing records the default as chosen, so only "spawn" is surely a choice.
    spawns = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return multiprocessing.get_context("spawn" if spawns else "fork")


def use_in(module: ModuleType) -> None:
    vars(module)["multiprocessing"] = view_of(
        multiprocessing,
        get_context=_context,
        Pool=lambda *args, **options: _context().Pool(*args, **options),
        Process=lambda **options: _context().Process(**options),
    )


def make_the_default() -> None:
    """For a whole script. After `set_start_method`, the script's own call of it would raise."""
    if WAS_THE_DEFAULT:
        default = vars(multiprocessing.context)["_default_context"]
        default._default_context = multiprocessing.get_context("fork")
