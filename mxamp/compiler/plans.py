"""The cache of plans."""

from __future__ import annotations

import json
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Callable, Generic, TypeVar

from mxamp.compiler.decisions import CastGraph, Decision, Layer
from mxamp.compiler.passes.regions import REGION
from mxamp.graph.ir import Graph
from mxamp.graph.shapes import Shapes
from mxamp.kernels.native import release_memory

Runnable = TypeVar("Runnable")
Key = TypeVar("Key")
Value = TypeVar("Value")
_MAX_ENTRIES = 4096


class Recent(dict[Key, Value]):
    """A cache that starts again when it is full, as it may be after many shapes."""

    def add(self, key: Key, value: Value) -> Value:
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        self[key] = value
        return value


@dataclass(frozen=True)
class Plan(Generic[Runnable]):
    runnable: Runnable  # the same object for all plans that compute alike
    cast: CastGraph
    layers: Sequence[Layer]  # empty unless an observer wants them


class Plans(Generic[Runnable]):
    """A `setting` is all that decides a plan, but for the shapes. `sizes` stands for those."""

    def __init__(self) -> None:
        self._by_sizes: Recent[tuple[Hashable, Hashable], Plan[Runnable]] = Recent()
        self._by_setting: dict[Hashable, list[tuple[CastGraph, Runnable]]] = {}
        self._by_graph: dict[tuple[str, Hashable], Runnable] = {}
        self._lock = threading.RLock()  # several threads may serve one model

    def known(self, setting: Hashable, sizes: Hashable) -> Plan[Runnable] | None:
        return self._by_sizes.get((setting, sizes))

    def add(
        self,
        setting: Hashable,
        sizes: Hashable,
        shapes: Shapes,
        make: Callable[[], tuple[CastGraph, Runnable]],
        describe: Callable[[Sequence[Decision]], Sequence[Layer]],
        kind: Hashable = None,
    ) -> Plan[Runnable]:
        """Asking the rules again takes far less time than to `make` a plan, so that comes first.

        `kind` is whatever else the shapes decide, and the rules do not know.
        """
        decisions: Sequence[Decision] | None
        with self._lock:
            made = self._by_setting.setdefault((setting, kind), [])
            for cast, runnable in made:  # noqa: B007 (the one that fits is used below)
                if (decisions := cast.decisions_for(shapes)) is not None:
                    break
            else:
                cast, runnable = make()
                made.insert(0, (cast, runnable))
                decisions = cast.decisions
            return self._by_sizes.add((setting, sizes), Plan(runnable, cast, describe(decisions)))

    def shared(
        self, graph: Graph, build: Callable[[], Runnable], kind: Hashable = None
    ) -> Runnable:
        """Equal graphs of one `kind` are built once, and so share their memory."""
        key = json.dumps(graph.to_json()), kind
        if key not in self._by_graph:
            self._by_graph[key] = build()
            if any(node.op == REGION for node in graph.nodes):
                weakref.finalize(self, release_memory).atexit = False
        return self._by_graph[key]
