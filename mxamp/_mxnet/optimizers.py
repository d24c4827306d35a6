"""The private side of MXNet's optimizers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mxamp._mxnet import Context


def select_device(optimizer: Any, ctx: Context) -> None:
    """Each device has update counts of its own."""
    optimizer._set_current_context(ctx.device_id)


def count_updates(
    optimizer: Any, indices: Sequence[Any]
) -> tuple[list[float], list[float], list[int]]:
    """Count one update for each index; return their learning rates, decays and counts."""
    counts, first = optimizer._index_update_count, optimizer.begin_num_update
    new = [counts.get(index, first) + 1 for index in indices]
    counts.update(zip(indices, new))
    optimizer.num_update = max(optimizer.num_update, *new)
    return optimizer._get_lrs(indices), optimizer._get_wds(indices), new


def move_counts(optimizer: Any, new_index: Mapping[Any, Any], contexts: Sequence[Context]) -> None:
    """Renumber a loaded optimizer's update counts, and give them to each of `contexts`."""
    saved: dict[Any, int] = max(optimizer._all_index_update_counts.values(), key=len)
    counts = {new_index.get(index, index): count for index, count in saved.items()}
    optimizer._all_index_update_counts = {ctx.device_id: dict(counts) for ctx in contexts}
    select_device(optimizer, contexts[0])
