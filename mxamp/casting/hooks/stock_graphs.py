"""Running Gluon's own layers as a graph where a model is not hybridized.

Between single calls a value has to be float32, since Python may look at it. Inside a block that is
made of stock layers alone, and has no hooks, nobody can look, so its values may stay low. Such a
block is traced, and traced again whenever anything about it changes. The block is never altered.

Under "fastest", a small chain of dense layers is traced too, only to save Python's time. It runs
the very operators that single calls would.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from mxamp._mxnet import Block, NDArray, mx
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.gluon import (
    TracedBlock,
    attributes_of,
    children,
    descendants,
    has_stock_code,
    is_hybridized_or_hooked,
)
from mxamp._util.runtime import runtime
from mxamp.casting import scope
from mxamp.casting.backends import backends_for
from mxamp.casting.hooks import shortcut
from mxamp.casting.rules.site import MIN_VALUES_ALONE

_nn = mx.gluon.nn
_STOCK_MODULES = ("mxnet.gluon.nn.", "mxnet.gluon.model_zoo.")
# The first two run a user's function. In a graph, the others' gradient is wrong for 1x1 maps.
_UNFIT = (
    _nn.Lambda,
    _nn.HybridLambda,
    _nn.GlobalMaxPool1D,
    _nn.GlobalMaxPool2D,
    _nn.GlobalMaxPool3D,
)
# A graph cannot be differentiated twice. Neither can a convolution, so with one nothing is lost.
_CONVOLUTION = _nn.Conv2D.__base__
_CHAINS = (_nn.Sequential, _nn.HybridSequential)
_LINKS = frozenset({*_CHAINS, _nn.Dense, _nn.Activation, _nn.Dropout, _nn.Flatten})
CALLS_BEFORE_TRACING = 10


class NeedsSingleCalls(Exception):
    """A rule would change a chain's graph, but might answer otherwise for single calls."""


class _Description(NamedTuple):
    """All that tracing could have read. Blocks are held weakly, as each refers to its parent."""

    objects: list[object]  # compared by identity
    contents: list[object]  # of the attributes that are dicts

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> _Description:
        owners = (*dict.fromkeys(map(type, blocks)), *blocks)
        values = [mx.is_np_array(), *chain.from_iterable(map(attributes_of, owners))]
        objects = [_weak(value) for value in values if not isinstance(value, dict)]
        dicts = (value for value in values if isinstance(value, dict))
        return cls(
            objects, [[*each, *map(_weak, each.values())] if each else None for each in dicts]
        )

    def matches(self, other: _Description) -> bool:
        is_same = len(self.objects) == len(other.objects) and all(
            map(operator.is_, self.objects, other.objects)
        )
        return is_same and self.contents == other.contents


class _Traces(weakref.WeakKeyDictionary[Block, tuple[_Description, TracedBlock]]):
    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()  # two threads cannot be inside one block's name scope
        # None for a chain that is left to single calls from now on.
        self.chain_calls: weakref.WeakKeyDictionary[Block, int | None] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        self.clear()
        self.chain_calls.clear()


_traces = runtime.process_state(_Traces)


def run_as_graph(block: Block, args: Sequence[Any]) -> NDArray | None:
    """The block's result, or None if it has to be called in the ordinary way."""
    if not (children(block) or isinstance(block, _CONVOLUTION)):
        return None
    if not _is_stock(block) or is_hybridized_or_hooked(block):
        return None
    if len(args) != 1 or type(args[0]) not in (mx.nd.NDArray, mx.np.ndarray):
        return None
    if _convolves(block):
        return _run_traced(block, args[0]) if _is_wanted(args[0]) else None
    return _run_chain(block, args[0]) if type(block) in _CHAINS else None


def _run_chain(block: Block, data: NDArray) -> NDArray | None:
    """Tracing takes as long as many calls, so it is done only once, and not at first."""
    calls = _traces.chain_calls.get(block, 0)
    if calls is None or not _is_small(data):
        return None
    if calls < CALLS_BEFORE_TRACING:
        _traces.chain_calls[block] = calls + 1
        return None
    with suppress(NeedsSingleCalls, mx.MXNetError):  # single calls name a fault as Gluon does
        if (result := _run_traced(block, data, is_chain=True)) is not None:
            return result
    _traces.chain_calls[block] = None
    _traces.pop(block, None)
    return None


def _run_traced(block: Block, data: NDArray, is_chain: bool = False) -> NDArray | None:
    blocks = list(descendants(block))
    description, known = _Description.of(blocks), _traces.get(block)
    if known is not None and description.matches(known[0]):
        return known[1].forward(data)
    if is_chain and (known is not None or not _is_chain(blocks)):
        return None
    if not all(
        _is_stock(x) and has_stock_code(x) and not is_hybridized_or_hooked(x) for x in blocks
    ):
        return None
    with _traces.lock:
        traced = TracedBlock(block, is_inlined=is_chain)
        result = traced.trace_and_run(data)
        _traces[block] = description, traced
    return result


def _is_chain(blocks: Sequence[Block]) -> bool:
    """With fewer than two dense layers, a graph saves nothing."""
    kinds = list(map(type, blocks))
    return _LINKS.issuperset(kinds) and kinds.count(_nn.Dense) >= 2


def _is_small(data: NDArray) -> bool:
    """And is no start of a gradient penalty, which only a single call would take note of."""
    return shortcut.is_open() and 0 < data.size < MIN_VALUES_ALONE and data.grad is None


def _convolves(block: Block) -> bool:
    return isinstance(block, _CONVOLUTION) or any(map(_convolves, children(block)))


def _weak(value: object) -> object:
    return weakref.ref(value) if isinstance(value, mx.gluon.Block) else value


def _is_wanted(data: NDArray) -> bool:
    policy = scope.policy_for_owner()
    # Exclusions and `diagnose` go by the names that single calls have.
    if policy is None or policy.dtype == FLOAT32 or scope.thread.tap or scope.current_exclusions():
        return False
    backend = backends_for(data.context).of(policy.dtype)
    return backend.runs_on_cpu and not backend.is_emulation and dtype_of(data) == FLOAT32


def _is_stock(block: Block) -> bool:
    return type(block).__module__.startswith(_STOCK_MODULES) and not isinstance(block, _UNFIT)
