"""Whether a function's caller will look at what it returns."""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from types import CodeType


def is_result_dropped() -> bool:
    """Whether the function that asks was called as a statement of its own."""
    caller = sys._getframe(1).f_back  # noqa: SLF001 (it is documented)
    return caller is not None and _drops_value(caller.f_code, caller.f_lasti)


@lru_cache(maxsize=64)
def _drops_value(code: CodeType, call_offset: int) -> bool:
    later = (each.opname for each in dis.get_instructions(code) if each.offset > call_offset)
    return next(later, None) == "POP_TOP"
