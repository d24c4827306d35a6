"""Running Gluon's own layers as a graph where a model is not hybridized.

Between single calls a value has to be float32, since Python may look at it. Inside a block that is
made of stock layers alone, and has no hooks, nobody can look, so its values may stay low. Such a
block is traced, and traced again whenever anything about it changes. The block is never altered.
Wherever a graph might not do what Python does, the block is called in the ordinary way.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from mxamp._mxnet import Block, Parameter, mx
from mxamp._mxnet.arrays import in_own_memory
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.gluon import (
    TracedBlock,
    TracedCell,
    attributes_of,
    children,
    descendants,
    is_hybridized_or_hooked,
    own_parameters,
    stored_arrays,
)
from mxamp._mxnet.stock_code import has_stock_operators, is_stock_function, without_hooks
from mxamp._util.runtime import runtime
from mxamp.casting import scope
from mxamp.compiler.backends import backends_for

import numpy

_nn = mx.gluon.nn
_STOCK_MODULES = ("mxnet.gluon.nn.", "mxnet.gluon.model_zoo.", "mxnet.gluon.rnn.rnn_cell")
# The first two run a user's function. In a graph, the others' gradient is wrong for 1x1 maps.
_UNFIT = (
    _nn.Lambda,
    _nn.HybridLambda,
    _nn.GlobalMaxPool1D,
    _nn.GlobalMaxPool2D,
    _nn.GlobalMaxPool3D,
)
# A graph cannot be differentiated twice. Neither can these, so with one nothing is lost.
_CONVOLUTION, _GATED_CELLS = _nn.Conv2D.__base__, (mx.gluon.rnn.LSTMCell, mx.gluon.rnn.GRUCell)
_DATA = ("data", "data0", "data1", "data2")  # Gluon's names for the inputs of a graph
_METHODS = ("__call__", "forward", "hybrid_forward")
_SCALARS = frozenset({type(None), bool, int, float, str})


class _NotTraceable(Exception):
    """A block holds something whose effect on its call cannot be told, such as a function."""


class _Traces(weakref.WeakKeyDictionary[Block, tuple[object, TracedBlock]]):
    """Each with a description of all that tracing could have read."""

    def __init__(self) -> None:
        super().__init__()
        self.lock = threading.Lock()  # two threads cannot be inside one block's name scope

    def close(self) -> None:
        self.clear()


_traces = runtime.process_state(_Traces)


def run_as_graph(block: Block, args: Sequence[Any]) -> Any:
    """The block's result, or None if it has to be called in the ordinary way."""
    is_cell = type(block) in _GATED_CELLS
    if not (is_cell or isinstance(block, _CONVOLUTION) or children(block)):
        return None
    if not _is_stock(block) or is_hybridized_or_hooked(block) or len(args) != 1 + is_cell:
        return None
    if is_cell and type(args[1]) is not list:
        return None
    arrays = [args[0], *(args[1] if is_cell else ())]
    if not ((is_cell or _convolutions(block)) and _is_wanted(block, arrays)):
        return None
    blocks = list(descendants(block))
    kinds = list(map(type, blocks))
    methods = [
        without_hooks(getattr(x, name, None)) for x in dict.fromkeys(kinds) for name in _METHODS
    ]
    try:
        known_ids = set(map(id, blocks))
        attributes = _snapshot(list(map(attributes_of, blocks)), known_ids)
    except _NotTraceable:
        return None
    data, *states = map(in_own_memory, arrays)
    inputs = (data, states) if is_cell else (data,)
    description = mx.is_np_array(), len(arrays), kinds, methods, attributes
    if (known := _traces.get(block)) is not None and known[0] == description:
        return known[1].forward(*inputs)
    if not (all(map(is_stock_function, filter(None, methods))) and _can_be_traced(blocks)):
        return None
    with _traces.lock:
        traced = (TracedCell if is_cell else TracedBlock)(block)
        result = traced.trace_and_run(*inputs)
        _traces[block] = description, traced
    return result


def _snapshot(value: object, block_ids: Collection[int]) -> object:
    """A copy that compares equal while `value` is unchanged, and keeps no block alive."""
    if isinstance(value, dict):
        return [*value, _snapshot(list(value.values()), block_ids)] if value else None
    if isinstance(value, (list, tuple)):
        return [x if type(x) in _SCALARS else _snapshot(x, block_ids) for x in value]
    if id(value) in block_ids:
        return id(value)
    if isinstance(value, (mx.gluon.Parameter, mx.gluon.ParameterDict, numpy.generic)):
        return value
    raise _NotTraceable


def _can_be_traced(blocks: Sequence[Block]) -> bool:
    params: set[Parameter] = {param for each in blocks for param in own_parameters(each)}
    # A graph tells its inputs apart by name, and copies of a layer have the same names.
    has_distinct_names = len({*_DATA, *(x.name for x in params)}) == len(_DATA) + len(params)
    # Layers draw their deferred first values in turn with Dropout's masks, and a graph does not.
    are_initialized = all(map(stored_arrays, params))
    are_stock = all(_is_stock(each) and not is_hybridized_or_hooked(each) for each in blocks)
    return has_distinct_names and are_initialized and are_stock


def _convolutions(block: Block) -> int:
    return isinstance(block, _CONVOLUTION) + sum(map(_convolutions, children(block)))


def _is_wanted(block: Block, arrays: Sequence[Any]) -> bool:
    policy = scope.policy_for_owner()
    # Exclusions and `diagnose` go by the names that single calls have.
    if policy is None or policy.dtype == FLOAT32 or scope.thread.tap or scope.current_exclusions():
        return False
    if not all(
        type(x) in (mx.nd.NDArray, mx.np.ndarray) and dtype_of(x) == FLOAT32 for x in arrays
    ):
        return False
    backend = backends_for(arrays[0].context).of(policy.dtype)
    if backend.convolves_in_float32 and _convolutions(block) == 1:
        return False  # moving the channels last and back costs more than one layer gains
    return backend.runs_on_cpu and not backend.is_emulation and has_stock_operators()


def _is_stock(block: Block) -> bool:
    return type(block).__module__.startswith(_STOCK_MODULES) and not isinstance(block, _UNFIT)
