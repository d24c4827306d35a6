"""Telling observers of each call of a model, which is a block that no block has called."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Callable, Optional

from mxamp._mxnet import Block, mx
from mxamp._mxnet.gluon import has_parameters
from mxamp._mxnet.patches.hooks import around
from mxamp._util.runtime import Patch, Replacement, runtime
from mxamp.casting import control

# It is called before the block, with its arguments. What it returns is called after the block.
Observer = Callable[[Block, Sequence[object]], Optional[Callable[[], None]]]


@dataclass
class _Observers:
    observers: list[Observer] = field(default_factory=list)
    children_registered: int = 0  # by any block


@dataclass
class _Nesting:
    is_inside_block: bool = False


block_calls = runtime.process_state(_Observers)
_thread = runtime.thread_state(_Nesting)


def is_for_training() -> bool:
    """An observer asks this last, since it costs more than the rest of a call."""
    return bool(mx.autograd.is_recording() and mx.autograd.is_training())


def _watching_calls() -> Replacement:
    plain = mx.gluon.Block.__call__

    @wraps(plain)
    def call(block: Block, *args: object) -> object:
        # One without parameters, such as a loss or an image transform, is no model.
        if _thread.is_inside_block or not (block_calls.observers and has_parameters(block)):
            return plain(block, *args)
        afterwards = [each(block, args) for each in block_calls.observers]
        try:
            _thread.is_inside_block = True
            result = plain(block, *args)
        finally:
            _thread.is_inside_block = False
        for function in filter(None, afterwards):
            function()
        return result

    return mx.gluon.Block, "__call__", call


def _register_child(plain: Callable[..., None], *args: object, **kwargs: object) -> None:
    plain(*args, **kwargs)
    block_calls.children_registered += 1


runtime.put_beneath(
    control.HOOKS,
    Patch(
        lambda: [
            _watching_calls(),
            around(mx.gluon.Block, "register_child", _register_child),
        ]
    ),
)
