"""Holding back signal handlers, which Python runs just after a C call has changed something."""

from __future__ import annotations

# The `signal` module tries to turn each handler into an enum, which makes it many times as slow.
import _signal  # type: ignore[import-not-found]
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Callable

Handler = Callable[[int, "FrameType | None"], object]

# Ctrl-C, time-outs, and what job schedulers send before they stop a job.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
_ALREADY_DEFERRED = nullcontext()
PATIENCE = 5.0  # seconds, after which a repeated signal is let through


class _Held:
    """Stands in for one handler."""

    def __init__(self, number: int, handler: Handler) -> None:
        self.number, self.handler = number, handler
        self.is_holding = True
        self.arrived_at: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.is_holding:
            self.handler(number, frame)
        elif self.arrived_at is None:
            self.arrived_at = time.monotonic()
        elif time.monotonic() - self.arrived_at >= PATIENCE:
            self.arrived_at = None
            warnings.warn(
                "a step that did not end is being broken off. If it is repeated, a weight may be "
                "updated twice; resume from a checkpoint instead.",
                RuntimeWarning,
                stacklevel=2,
            )
            self.handler(number, frame)


def signals_deferred() -> AbstractContextManager[None]:
    """The handlers of signals that arrive in the block run at its end, or at an outer block's."""
    first = _signal.getsignal(_SIGNALS[0])
    return _ALREADY_DEFERRED if type(first) is _Held and first.is_holding else _deferral()


@contextmanager
def _deferral() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    held = [
        _Held(number, handler)
        for number, handler in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS if is_main else ()))
        if callable(handler) and not (type(handler) is _Held and handler.is_holding)
    ]
    try:
        for each in held:
            _signal.signal(each.number, each)
        yield
    finally:
        for each in held:
            each.is_holding = False  # first, since a restored handler may raise at once
        for each in held:
            is_in_place = _signal.getsignal(each.number) is each  # or the block has set another
            if is_in_place:
                _signal.signal(each.number, each.handler)
        for each in held:
            if each.arrived_at is not None:
                each.handler(each.number, None)
