"""The one owner of mxamp's patches, of the process's state, and of each thread's state.

A module declares its state as a dataclass, and keeps the handle that the runtime gives it:

    counts = runtime.process_state(_Counts)  # its `close` method, if any, is called by `deinit`
    thread = runtime.thread_state(_Nesting)  # each thread sees values of its own

So the runtime knows no package above it, and `close` still reaches them all.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, TypeVar, cast

State = TypeVar("State")
Replacement = tuple[object, str, object]  # an owner, the name of its attribute, and the new value
_ABSENT = object()
_UNTIL_CLOSED = object()  # a holder


class Patch:
    """Describes attributes to replace. The runtime replaces them while anything holds the patch."""

    def __init__(
        self,
        replacements: Callable[[], Iterable[Replacement]],
        after_removal: Callable[[], None] = lambda: None,
    ) -> None:
        self.replacements, self.after_removal = replacements, after_removal


@dataclass
class _Installed:
    holders: set[object] = field(default_factory=set)
    originals: list[Replacement] = field(default_factory=list)


class _Thread(threading.local):
    """The fields of all thread states. A thread gets their defaults when it first reads one."""

    def __init__(self, kinds_by_field: dict[str, Callable[[], object]]) -> None:
        self._kinds_by_field = kinds_by_field

    def __getattr__(self, name: str) -> Any:
        if name not in self._kinds_by_field:
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(self._kinds_by_field[name](), name))


class Runtime:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # reentrant, since a finalizer may run while it is held
        self._states: dict[object, Any] = {}
        self._kinds_by_field: dict[str, Callable[[], object]] = {}
        self._thread = _Thread(self._kinds_by_field)
        self._installed: dict[Patch, _Installed] = {}
        self._beneath: dict[Patch, list[Patch]] = {}

    # State.

    def process_state(self, kind: Callable[[], State]) -> State:
        """The one instance of `kind`."""
        with self.lock:
            if kind not in self._states:
                self._states[kind] = kind()
            return cast(State, self._states[kind])

    def thread_state(self, kind: Callable[[], State]) -> State:
        """An object with the fields of `kind`, whose values belong to the thread that uses it."""
        for name in vars(kind()):
            if self._kinds_by_field.setdefault(name, kind) is not kind:
                raise ValueError(f"two thread states have a field named {name!r}")
        return cast(State, self._thread)

    def owns(self, state: object) -> bool:
        return state is self._thread or any(state is each for each in self._states.values())

    # Patches.

    def put_beneath(self, patch: Patch, *others: Patch) -> None:
        """`others` go in before `patch` and come out after it, so `patch` may wrap their work."""
        self._beneath.setdefault(patch, []).extend(others)

    def is_installed(self, patch: Patch) -> bool:
        return patch in self._installed

    def hold(self, patch: Patch, holder: object = _UNTIL_CLOSED) -> None:
        """Keep `patch` installed until `holder` releases it; by default, until `close`."""
        with self.lock:
            if patch in self._installed:
                self._installed[patch].holders.add(holder)
                return
            self._installed[patch] = _Installed({holder})
            try:
                for other in self._beneath.get(patch, ()):
                    self.hold(other, patch)
                self.extend(patch, patch.replacements())
            except BaseException:
                self.release(patch, holder)
                raise

    def hold_while_alive(self, patch: Patch, owner: object) -> Callable[[], object]:
        """Returns a function that releases the patch sooner."""
        self.hold(patch, holder := object())
        release = weakref.finalize(owner, self.release, patch, holder)
        release.atexit = False
        return release

    @contextmanager
    def holding(self, patch: Patch) -> Iterator[None]:
        self.hold(patch, holder := object())
        try:
            yield
        finally:
            self.release(patch, holder)

    def extend(self, patch: Patch, replacements: Iterable[Replacement]) -> None:
        """If `patch` is installed, replace these too, until it comes out."""
        with self.lock:
            if (installed := self._installed.get(patch)) is not None:
                for owner, name, replacement in replacements:
                    installed.originals.append((owner, name, vars(owner).get(name, _ABSENT)))
                    setattr(owner, name, replacement)

    def release(self, patch: Patch, holder: object = _UNTIL_CLOSED) -> None:
        with self.lock:
            installed = self._installed.get(patch)
            if installed is None or holder not in installed.holders:
                return
            installed.holders.remove(holder)
            if installed.holders:
                return
            del self._installed[patch]
            for owner, name, original in reversed(installed.originals):
                if original is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
            patch.after_removal()
            for other in reversed(self._beneath.get(patch, ())):
                self.release(other, patch)

    def close(self) -> None:
        """Close every state, and release the patches that were held until now.

        What stays installed has a holder of its own, such as a scope that is still open.
        """
        with self.lock:
            for state in reversed(list(self._states.values())):
                if close := getattr(state, "close", None):
                    close()
            for patch in reversed(list(self._installed)):
                self.release(patch)


runtime = Runtime()
