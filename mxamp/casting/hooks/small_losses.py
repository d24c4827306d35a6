"""Under "fastest", running one of Gluon's own losses on a small batch in one call into MXNet.

Few scripts hybridize their loss, and on a small batch Python takes longer than its operators do.
The graph holds those same operators. MXNet records them one by one, so every value and every
derivative is what the separate calls would give.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Callable

from mxamp._mxnet import Block, NDArray, mx
from mxamp._mxnet.arrays import value_count
from mxamp._mxnet.gluon import has_stock_code, is_hybridized_or_hooked
from mxamp._util.runtime import runtime
from mxamp.casting.hooks import shortcut
from mxamp.casting.rules.site import MIN_VALUES_ALONE

_MAX_GRAPHS = 64  # a script may change a loss's weight in every step
_NUMBERS = frozenset({bool, int, float, type(None)})


def _settings(*names: str) -> Callable[[Block], tuple[object, ...]]:
    return attrgetter("_weight", "_batch_axis", *names)


SMALL_LOSSES = {
    mx.gluon.loss.SoftmaxCrossEntropyLoss: _settings("_axis", "_sparse_label", "_from_logits"),
    mx.gluon.loss.SigmoidBinaryCrossEntropyLoss: _settings("_from_sigmoid"),
    mx.gluon.loss.L1Loss: _settings(),
    mx.gluon.loss.L2Loss: _settings(),
    mx.gluon.loss.HuberLoss: _settings("_rho"),
}
Graph = Callable[[Sequence[NDArray]], NDArray]


@dataclass
class _Graphs:
    # By a loss's settings, since some scripts make a new block for each batch.
    loss_graphs: dict[tuple[object, ...], Graph] = field(default_factory=dict)


_thread = runtime.thread_state(_Graphs)


def run_small_loss(block: Block, args: Sequence[Any]) -> NDArray | None:
    """The result of one of the `SMALL_LOSSES`, or None if it has to be called the ordinary way."""
    if len(args) < 2 or {*map(type, args)} != {mx.nd.NDArray} or mx.is_np_array():
        return None
    if not shortcut.is_open() or is_hybridized_or_hooked(block) or not has_stock_code(block):
        return None
    settings = SMALL_LOSSES[type(block)](block)
    # On more values than this, a rule may replace one of the calls.
    is_small = 0 < value_count(args[0]) < MIN_VALUES_ALONE
    if not (is_small and _NUMBERS.issuperset(map(type, settings))):
        return None
    graphs, key = _thread.loss_graphs, (type(block), len(args), *settings)
    if key not in graphs:
        if len(graphs) >= _MAX_GRAPHS:
            return None
        graphs[key] = _graph_of(block, len(args))
    try:
        return graphs[key](args)
    except mx.MXNetError:  # separate calls may broadcast what a graph cannot, or name the fault
        del graphs[key]  # a failed inference can leave a CachedOp half changed
        return None


def _graph_of(block: Any, count: int) -> Graph:
    with mx.name.NameManager():  # so that the script's own names are not used up
        symbol = block.hybrid_forward(mx.sym, *(mx.sym.var(str(i)) for i in range(count)))
    order = [int(name) for name in symbol.list_inputs()]
    # Queued as one, the operators would let the backward pass get in front of a metric's.
    flags = [("inline_limit", len(symbol.get_internals())), ("forward_bulk_size", 0)]
    graph = mx.nd.CachedOp(symbol, flags)
    return lambda arrays: graph(*map(arrays.__getitem__, order))
