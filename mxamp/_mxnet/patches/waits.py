"""Hooks on the calls that wait for MXNet's engine, since they raise its operators' errors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Optional

from mxamp._mxnet import mx
from mxamp._util.runtime import Patch, Replacement, runtime

Handles = Optional[Sequence[int]]  # the arrays that are waited for; None stands for all
Wait = Callable[[], int]  # a call of MXNet's C API, which returns its status


@dataclass
class _Hook:
    handler: Callable[[Handles, Wait], None] | None = None


_hook = runtime.process_state(_Hook)


def set_handler(handler: Callable[[Handles, Wait], None]) -> None:
    _hook.handler = handler


def wait_for(handles: Handles, wait: Wait) -> None:
    """Call `wait` through the handler, and raise its error if it has one."""
    if _hook.handler is None:
        mx.base.check_call(wait())
    else:
        _hook.handler(handles, wait)


def _hooked(name: str, handles_in: Callable[..., Handles]) -> Replacement:
    plain = getattr(mx.base._LIB, name)

    def function(*arguments: Any) -> int:
        wait_for(handles_in(*arguments), partial(plain, *arguments))
        return 0

    return mx.base._LIB, name, function


def _replacements() -> list[Replacement]:
    of_one_array = ("SyncCopyToCPU", "WaitToRead", "WaitToWrite", "SaveRawBytes")
    return [
        *(_hooked(f"MXNDArray{x}", lambda handle, *_: [handle.value]) for x in of_one_array),
        _hooked("MXNDArraySave", lambda path, count, handles, keys: list(handles)),
        _hooked("MXNDArrayWaitAll", lambda: None),
    ]


PATCH = Patch(_replacements)
