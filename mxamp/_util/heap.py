"""Keeping the pages of one step's arrays for the next step.

MXNet has no memory pool on a CPU. glibc hands freed pages back to the system, so a model of
middling size faults thousands of them in again in every step, which can take a quarter of its time.
"""

from __future__ import annotations

from functools import cache

import numpy

_BLOCK_BYTES = 2**24


@cache
def keep_freed_pages() -> None:
    """Once glibc has freed a block, it keeps up to twice that size in reserve; see mallopt(3).

    This block is never touched, so it takes no memory. A user's `MALLOC_` settings still hold.
    """
    numpy.empty(_BLOCK_BYTES, "uint8")
