"""Walking a directed graph without recursion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Callable, TypeVar

Item = TypeVar("Item")


def depth_first(roots: Iterable[Item], sources: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """All that the roots reach, each after its sources."""
    order: list[Item] = []
    seen: set[Item] = set()
    stack: list[tuple[Item | None, Iterator[Item]]] = [(None, iter(roots))]
    while stack:
        item, pending = stack[-1]
        source = next((each for each in pending if each not in seen), None)
        if source is not None:
            seen.add(source)
            stack.append((source, iter(sources(source))))
        else:
            stack.pop()
            if item is not None:
                order.append(item)
    return order
