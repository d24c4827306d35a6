"""Finding the layers that rounding would rob of their signal, from the values that they meet.

Rounding errs in proportion to a value's size, and a layer learns from the part that varies. Air
pressure of 1013 +- 1 keeps no variation at all in bfloat16. So under "fastest" the values of each
low layer are measured at its first call, and then ever more rarely. A verdict is never taken back.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from mxamp._mxnet import NDArray
from mxamp._util.runtime import runtime
from mxamp.compiler.lowering import Kept
from mxamp.graph.running import to_numpy

import numpy

# The size of all values over their variation at which rounding errs by 3% of that variation.
_MAX_LEVEL = {"bfloat16": 16, "float16": 128}
# One feature or sample alone may go this much higher, as some do in any deep network.
_ALLOWANCE_FOR_ONE = 4
_FLOAT32_NOISE = 2**-21  # a smaller variation, relative to the size, is none
_SAMPLE_SIZE = 256
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples fall in step with no axis

Verdicts = frozenset[tuple[Hashable, Kept]]
SavedWatches = dict[int, dict[Hashable, dict[str, Any]]]  # by the position of their owner


def loses_signal(array: NDArray, dtype: str) -> bool:
    """Whether rounding to `dtype` would drown the variation within its features or its samples."""
    values = numpy.atleast_2d(to_numpy(array))
    for axis in {0, 1, values.ndim - 1} if values.size else ():
        slices = numpy.moveaxis(values, axis, 0)
        size = values.size // len(slices)
        places = numpy.arange(min(size, _SAMPLE_SIZE))
        if size > _SAMPLE_SIZE:
            places = (places * _GOLDEN_RATIO % 1 * size).astype(int)
        sample = slices[(..., *numpy.unravel_index(places, slices.shape[1:]))].astype(float)
        with numpy.errstate(all="ignore"):
            spread = sample.std(axis=1)
            level = numpy.hypot(sample.mean(axis=1), spread)
            varies = spread > _FLOAT32_NOISE * level  # and is finite
        if varies.any():
            level, spread = level[varies], spread[varies]
            # A saturated unit hardly varies, but nothing is lost if its error is small for others.
            worst = (level / numpy.maximum(spread, numpy.median(spread))).max()
            overall = numpy.linalg.norm(level) / numpy.linalg.norm(spread)
            if max(overall, worst / _ALLOWANCE_FOR_ONE) > _MAX_LEVEL[dtype]:
                return True
    return False


@dataclass
class Watch:
    """What has been measured of one graph, or of one layer that is called by itself."""

    calls: int = 0
    found: dict[Hashable, int] = field(default_factory=dict)  # a `Kept` for each measured layer

    @property
    def verdicts(self) -> Verdicts:
        return frozenset((layer, Kept(kept)) for layer, kept in list(self.found.items()) if kept)

    def is_due(self, layers: Iterable[Hashable], data: Iterable[NDArray]) -> bool:
        """Count a call of these low layers. Those at 0, 1, 4, 16 and so on are to be measured."""
        is_power_of_four = self.calls & (self.calls - 1) == 0 and self.calls % 3 != 2
        is_due = is_power_of_four or not all(map(self.found.__contains__, layers))
        # A warm-up call with zeros or ones tells nothing, so the next call takes its place.
        if is_due and all(map(_is_constant, data)):
            return False
        self.calls += 1
        return is_due

    def note(self, found: Mapping[Any, Kept]) -> None:
        for layer, kept in found.items():
            self.found[layer] = max(int(kept), self.found.get(layer, 0))


def _is_constant(array: NDArray) -> bool:
    values = to_numpy(array)
    return bool((values == values.flat[:1]).all())


class Owner:
    """Owns watches where no Parameter can."""


class _Watches(WeakKeyDictionary[object, dict[Hashable, Watch]]):
    """By their owners, such as Parameters, through which a Trainer finds those that it saves."""


@dataclass
class _Trial:
    trial_watches: dict[int, Watch] | None = None


_watches = runtime.process_state(_Watches)
_thread = runtime.thread_state(_Trial)


def watch_of(owners: Sequence[object], key: Hashable) -> Watch:
    """The one that any of `owners` has for `key`. It is then that of all of them."""
    known = (_watches[each].get(key) for each in owners if each in _watches)
    watch = next(filter(None, known), None) or Watch()
    if key not in _watches.get(owners[0], ()):
        for each in owners:
            _watches.setdefault(each, {})[key] = watch
    if _thread.trial_watches is None:
        return watch
    return _thread.trial_watches.setdefault(id(watch), Watch(2, dict(watch.found)))


def is_trial() -> bool:
    return _thread.trial_watches is not None


@contextmanager
def trial() -> Iterator[None]:
    """Calls in this block are measured, but leave no trace in the run."""
    before, _thread.trial_watches = _thread.trial_watches, {}
    try:
        yield
    finally:
        _thread.trial_watches = before


def saved_watches(owners: Sequence[object]) -> SavedWatches:
    """As plain data. A resumed run needs them to round the same layers at the same steps."""
    saved: SavedWatches = {}
    met: set[int] = set()
    for position, owner in enumerate(owners):
        for key, watch in _watches.get(owner, {}).items():
            if id(watch) not in met:
                met.add(id(watch))
                saved.setdefault(position, {})[key] = asdict(watch)
    return saved


def restore_watches(owners: Sequence[object], saved: SavedWatches) -> None:
    for owner in owners:
        for watch in _watches.get(owner, {}).values():
            vars(watch).update(asdict(Watch()))
    for position, states in saved.items():
        for key, state in states.items():
            vars(watch_of([owners[position]], key)).update(state)
