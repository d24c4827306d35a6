"""Running Gluon's own layers as a graph where a model is not hybridized.

Between single calls a value has to be float32, since Python may look at it. Inside a block that is
made of stock layers alone, and has no hooks, nobody can look, so its values may stay low. Such a
block is traced, and traced again whenever anything about it changes. The block is never altered.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Sequence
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

    def close(self) -> None:
        self.clear()


_traces = runtime.process_state(_Traces)


def run_as_graph(block: Block, args: Sequence[Any]) -> NDArray | None:
    """The block's result, or None if it has to be called in the ordinary way."""
    if not (children(block) or isinstance(block, _CONVOLUTION)):
        return None
    if not _is_stock(block) or is_hybridized_or_hooked(block) or not _convolves(block):
        return None
    if len(args) != 1 or type(args[0]) not in (mx.nd.NDArray, mx.np.ndarray):
        return None
    if not _is_wanted(args[0]):
        return None
    blocks = list(descendants(block))
    description, known = _Description.of(blocks), _traces.get(block)
    if known is None or not description.matches(known[0]):
        if not all(
            _is_stock(x) and has_stock_code(x) and not is_hybridized_or_hooked(x) for x in blocks
        ):
            return None
        with _traces.lock:
            traced = TracedBlock(block)
            result = traced.trace_and_run(args[0])
            _traces[block] = description, traced
        return result
    return known[1].forward(args[0])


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
