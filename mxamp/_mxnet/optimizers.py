"""The private side of MXNet's optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Callable, NamedTuple

from mxamp._mxnet import Context, mx


def select_device(optimizer: mx.optimizer.Optimizer, ctx: Context) -> None:
    """Each device has update counts of its own."""
    optimizer._set_current_context(ctx.device_id)


class NextUpdate(NamedTuple):
    lrs: list[float]
    wds: list[float]
    ts: list[int]  # each index's update count, with this one
    record: Callable[[], None]  # counts the update in the optimizer; it may be repeated


def next_update(optimizer: mx.optimizer.Optimizer, indices: Sequence[Hashable]) -> NextUpdate:
    """The numbers of one more update of each index on the selected device. Nothing is counted."""
    counts, first = optimizer._index_update_count, optimizer.begin_num_update
    ts = [counts.get(index, first) + 1 for index in indices]
    latest = max(optimizer.num_update, *ts)
    ahead = object.__new__(type(optimizer))  # copy.copy would drop `param_dict`
    vars(ahead).update(vars(optimizer), num_update=latest)

    def count() -> None:
        counts.update(zip(indices, ts))
        optimizer.num_update = latest

    return NextUpdate(ahead._get_lrs(indices), ahead._get_wds(indices), ts, count)


def count_restorer(
    optimizer: mx.optimizer.Optimizer, indices: Sequence[Hashable]
) -> Callable[[], None]:
    """A function that puts the selected device's update counts back to what they are now."""
    counts, latest = optimizer._index_update_count, optimizer.num_update
    before = {index: counts.get(index, optimizer.begin_num_update) for index in indices}
    reference = weakref.ref(optimizer)  # a strong one would keep the parameters alive

    def restore() -> None:
        counts.update(before)
        if (alive := reference()) is not None:
            alive.num_update = latest

    return restore


def move_counts(
    optimizer: mx.optimizer.Optimizer, new_index: Mapping[int, int], contexts: Sequence[Context]
) -> None:
    """Renumber a loaded optimizer's update counts, and give them to each of `contexts`."""
    saved: dict[int, int] = max(optimizer._all_index_update_counts.values(), key=len)
    counts = {new_index.get(index, index): count for index, count in saved.items()}
    optimizer._all_index_update_counts = {ctx.device_id: dict(counts) for ctx in contexts}
    select_device(optimizer, contexts[0])
