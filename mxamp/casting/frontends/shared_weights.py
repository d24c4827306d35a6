"""A low-precision weight that is used many times in one recording, as in an unrolled RNN.

MXNet sums the gradients of its uses in its own dtype, where a long sum stalls. So from the fifth
use on they all read one float32 copy, and are summed there.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

from mxamp._mxnet import NDArray
from mxamp._mxnet.patches.autograd import recording_notes

_DIRECT_USES = 4


@dataclass
class _Uses:
    weight: NDArray  # keeps its id taken
    count: int = 0
    wide: NDArray | None = None


def for_this_use(weight: NDArray, widen: Callable[[NDArray], NDArray]) -> NDArray:
    notes = recording_notes()
    if notes is None:
        return weight
    uses = notes.setdefault(id(weight), _Uses(weight))
    uses.count += 1
    if uses.count > _DIRECT_USES and uses.wide is None:
        uses.wide = widen(weight)
    return weight if uses.wide is None else uses.wide
