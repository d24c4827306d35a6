"""Keeping BatchNorm's running statistics out of reach of a skipped step.

A GPU writes them in the forward pass, and a CPU in the backward pass. So they are saved before a
model is run, whether or not a Trainer has them. A Trainer saves any others before its first pass.
"""

from __future__ import annotations

import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Callable, NamedTuple
from weakref import WeakKeyDictionary

from mxamp._mxnet import Block, Context, NDArray, Parameter, mx
from mxamp._mxnet.arrays import as_nd, assign
from mxamp._mxnet.dtypes import dtype_of
from mxamp._mxnet.gluon import descendants, own_parameters, stored_arrays
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.autograd import recording_notes, unrecorded
from mxamp._util.runtime import runtime
from mxamp.kernels import scan
from mxamp.kernels.interface import Backup
from mxamp.training.step.block_calls import block_calls, is_for_training

_SUFFIXES = ("running_mean", "running_var", "moving_mean", "moving_var")
_Key = tuple[Context, str]  # a device and a dtype
_Layout = list[tuple[str, int]]  # each array's name and size


def is_statistic(name: str) -> bool:
    return name.endswith(_SUFFIXES)


def statistics_among(params: Iterable[Parameter]) -> list[Parameter]:
    return [param for param in params if is_statistic(param.name) and param.grad_req == "null"]


class _Group(NamedTuple):
    layout: _Layout
    arrays: list[NDArray]


class Statistics:
    """A fixed list of arrays, grouped so that one operator can read many."""

    def __init__(self, named: Iterable[tuple[str, NDArray]]) -> None:
        self.arrays: list[NDArray] = []
        self.groups: dict[_Key, _Group] = defaultdict(lambda: _Group([], []))
        for name, array in named:
            self.arrays.append(array)
            if array.ndim == 1:
                group = self.groups[array.context, dtype_of(array)]
                group.layout.append((name, array.size))
                group.arrays.append(as_nd(array))

    @classmethod
    def of(cls, params: Iterable[Parameter]) -> Statistics:
        return cls((p.name, x) for p in statistics_among(params) for x in stored_arrays(p))


class Snapshot:
    """The last values seen at which all the statistics of a device were finite."""

    def __init__(self) -> None:
        self._good: dict[_Key, tuple[_Layout, NDArray]] = {}

    def take(self, statistics: Statistics) -> None:
        """Three operators for each device, and no wait."""
        for key, (layout, arrays) in statistics.groups.items():
            with unrecorded():
                now = call("Concat", *arrays, dim=0, num_args=len(arrays)).reshape(1, -1)
                good = self._values(key, layout)
                call("where", call("all_finite", now), now, good, out=good)

    def restore(self, statistics: Statistics) -> None:
        for key, (layout, arrays) in statistics.groups.items():
            with unrecorded():
                good, start = self._values(key, layout), 0
                for array in arrays:
                    assign(array, good[0, start : start + array.size])
                    start += array.size

    def restore_if_spoilt(self, statistics: Statistics) -> None:
        if statistics.arrays and not scan(statistics.arrays).all_finite():
            self.restore(statistics)

    def backups(self, statistics: Statistics) -> list[Backup]:
        return [
            Backup(arrays, [size for _, size in layout], self._values(key, layout))
            for key, (layout, arrays) in statistics.groups.items()
        ]

    def _values(self, key: _Key, layout: _Layout) -> NDArray:
        if key not in self._good or self._good[key][0] != layout:
            # Layers whose first pass this is fall back on a mean of 0 and a variance of 1.
            initial = [float(name.endswith("var")) for name, size in layout for _ in range(size)]
            self._good[key] = layout, mx.nd.array([initial], *key)
        return self._good[key][1]


class Saved:
    """The statistics of one model or Trainer, and their values at two earlier times."""

    def __init__(self) -> None:
        self.statistics = Statistics(())
        self.before_batch = Snapshot()
        self.before_pass = Snapshot()  # for repeating a backward pass
        self.time = 0  # of the last saving, by the clock of `_Models`


class _Models:
    """The statistics of every block that has been run for training."""

    def __init__(self) -> None:
        self._saved: WeakKeyDictionary[Block, Saved] = WeakKeyDictionary()
        self._in_this_step: WeakKeyDictionary[Block, Saved] = WeakKeyDictionary()
        self._found: WeakKeyDictionary[Block, tuple[int, list[weakref.ref[Parameter]]]] = (
            WeakKeyDictionary()
        )
        self.clock = 0  # counts the savings

    def start(self) -> None:
        if self._save not in block_calls.observers:
            block_calls.observers.append(self._save)

    def close(self) -> None:
        if self._save in block_calls.observers:
            block_calls.observers.remove(self._save)
        self._saved.clear()
        self._found.clear()
        self.end_step()

    def end_step(self) -> None:
        if self._in_this_step:
            self._in_this_step.clear()

    def in_this_step(self) -> list[Saved]:
        return list(self._in_this_step.values()) if self._in_this_step else []

    def cover(self, statistics: Statistics) -> bool:
        """Whether all of these have been saved with a model since the last step."""
        saved = {id(array) for each in self.in_this_step() for array in each.statistics.arrays}
        return saved.issuperset(map(id, statistics.arrays))

    def restore_if_spoilt(self) -> None:
        for each in self._when_written(0):
            each.before_batch.restore_if_spoilt(each.statistics)

    def restore_since(self, time: int) -> None:
        """Undo the batch of every model that has been run since the clock showed `time`."""
        for each in self._when_written(time):
            each.before_batch.restore(each.statistics)

    def latest_first(self, since: int = 0) -> list[Saved]:
        everything = list(self._saved.values()) if self._saved else []
        return sorted((x for x in everything if x.time > since), key=lambda each: -each.time)

    def _when_written(self, since: int) -> list[Saved]:
        if found := self.latest_first(since):
            mx.nd.waitall()  # the engine does not know that a backward pass writes them
        return found

    def _save(self, block: Block, _: Sequence[object] = ()) -> Callable[[], None] | None:
        if not ((params := self._statistics_in(block)) and is_for_training()):
            return None
        arrays = [array for param in params for array in stored_arrays(param)]
        saved = self._saved.get(block) or self._saved.setdefault(block, Saved())
        known = saved.statistics.arrays
        if len(known) != len(arrays) or not all(map(operator.is_, known, arrays)):
            saved.statistics = Statistics.of(params)
        elif saved in (recording_notes() or ()):  # a block that is called again, such as a cell
            return None
        self.clock += 1
        saved.before_batch.take(saved.statistics)
        saved.time, self._in_this_step[block] = self.clock, saved
        if (notes := recording_notes()) is not None:
            notes[saved] = True
        is_deferred = not all(map(stored_arrays, params))
        return partial(self._save_again, block) if is_deferred else None

    def _statistics_in(self, block: Block) -> list[Parameter]:
        """A block is searched again only after some block has been given a child."""
        found = self._found.get(block)
        if found is None or found[0] != block_calls.children_registered:
            own = (param for each in descendants(block) for param in own_parameters(each))
            # Weakly, since a parameter may lead back to its block, which could then never be freed.
            named = [weakref.ref(param) for param in dict.fromkeys(own) if is_statistic(param.name)]
            found = self._found[block] = block_calls.children_registered, named
        return statistics_among(filter(None, (ref() for ref in found[1]))) if found[1] else []

    def _save_again(self, block: Block) -> None:
        """Its first call has made the arrays."""
        self._save(block)


models = runtime.process_state(_Models)
