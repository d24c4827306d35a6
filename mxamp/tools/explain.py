"""`explain`: how each layer of a block runs under the present scope, why, and what that gains."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from mxamp._mxnet import Block, containers, mx
from mxamp._mxnet.dtypes import FLOAT32
from mxamp._mxnet.gluon import gradient_arrays, stored_arrays
from mxamp._mxnet.patches.autograd import has_derivative
from mxamp.casting import scope
from mxamp.casting.control import precision
from mxamp.casting.decisions import Layer
from mxamp.casting.usage import Usage
from mxamp.errors import AmpError
from mxamp.report.text import table_lines
from mxamp.training.diagnosing import nothing_changed
from mxamp.training.step.measuring import gradients_aside

_SECONDS, _MIN_ROUNDS, _MAX_ROUNDS = 1.0, 3, 50


class Explanation(dict[str, Any]):
    """A dict that prints as a table."""

    def __repr__(self) -> str:
        keys = ("name", "op", "dtype", "kernel")
        rows = [
            [*(row[key] for key in keys), f"{row['share']:.0%}" * bool(row["share"]), row["reason"]]
            for row in self["layers"]
        ]
        lines = [
            *table_lines(("Layer", "Operator", "Dtype", "Kernel", "Work", "Reason"), rows),
            "",
            f"{self['low_share']:.0%} of the work runs in low precision. "
            f"Measured speed over float32: {self['speedup']:.2f}x.",
            *self["advice"],
        ]
        return "\n".join(lines)


def explain(block: Block, *inputs: object) -> dict[str, Any]:
    """List each layer's precision under the present scope, with the reason, and time the block.

    Inside `autograd.record()` the backward pass is timed too. The block runs in predict mode, so
    no weight, gradient or running statistic changes, and Dropout draws nothing.

    Args:
        block: An initialised Gluon block, hybridized or not.
        *inputs: One batch, as the block is called with it.

    Returns:
        A dict that prints as a table. "layers" is a list of dicts with `name`, `op`, `dtype`,
        `reason`, `kernel`, `advice`, and `share` of the multiplications. "speedup" is measured
        against float32. "low_share" is the share of the multiplications in low precision, and
        "advice" lists what keeps the rest in float32.

    Raises:
        TypeError: `block` is no Gluon block, or no input is given.
        AmpError: The block runs no operator that mxamp chooses a precision for.

    Example:
        >>> net = mx.gluon.nn.Dense(4, in_units=4, prefix="small_")
        >>> net.initialize()
        >>> with mxamp.autocast("fastest"):
        ...     (layer,) = mxamp.explain(net, mx.nd.ones((2, 4)))["layers"]
        >>> layer["name"], layer["op"], layer["dtype"]
        ('small_fwd', 'FullyConnected', 'float32')
    """
    if not isinstance(block, mx.gluon.Block) or not inputs:
        raise TypeError("explain takes a Gluon Block and a batch, as in explain(net, x)")
    trains, recorded_float16 = mx.autograd.is_recording(), scope.process.has_recorded_float16
    try:
        with mx.autograd.pause(), nothing_changed(list(block.collect_params().values())):
            layers = _layers(block, inputs, trains)
            speedup = _speedup(block, inputs, trains)
    finally:
        scope.process.has_recorded_float16 = recorded_float16
    usage = Usage()
    usage(layers)
    keys = ("name", "op", "dtype", "reason", "kernel", "advice")
    rows = [
        {**{key: getattr(x, key) for key in keys}, "share": x.multiplications / (usage.total or 1)}
        for x in layers
    ]
    advice = [str(each) for each in (*usage.obstacles(), usage.not_hybridized()) if each]
    return Explanation(layers=rows, speedup=speedup, low_share=usage.low_share, advice=advice)


def _present_scope() -> AbstractContextManager[None]:
    """Opened again, so that a block without parameters counts as a model too."""
    policy = scope.current_policy()
    return precision(policy.dtype) if policy else nullcontext()


def _layers(block: Block, inputs: tuple[object, ...], trains: bool) -> list[Layer]:
    layers: list[Layer] = []
    with _present_scope():
        _run(block, inputs, trains)  # a first call may still initialise parameters
    # With casting off, and unless the block was cast, only a float32 scope sees its operators.
    for opened in (_present_scope(), precision(FLOAT32)):
        with opened, _observed_by(layers.extend):
            _run(block, inputs, trains)
        if layers:
            return layers
    raise AmpError(
        "the block ran no operator for which mxamp chooses a precision; those of a converted model "
        "are in the report of its conversion"
    )


@contextmanager
def _observed_by(observer: scope.Observer) -> Iterator[None]:
    before, scope.thread.observer = scope.thread.observer, observer
    try:
        yield
    finally:
        scope.thread.observer = before


def _speedup(block: Block, inputs: tuple[object, ...], trains: bool) -> float:
    """The two take turns, so that the machine's load hits both alike."""

    def seconds(opened: AbstractContextManager[None]) -> float:
        with opened:
            start = time.perf_counter()
            _run(block, inputs, trains)
            return time.perf_counter() - start

    ratios: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(ratios) <= _MIN_ROUNDS or (
        time.perf_counter() < deadline and len(ratios) < _MAX_ROUNDS
    ):
        ratios.append(seconds(precision(None)) / seconds(_present_scope()))
    return statistics.median(ratios[1:])


def _run(block: Block, inputs: tuple[object, ...], trains: bool) -> None:
    # An input may be part of the caller's own record, which a backward pass would free.
    with mx.autograd.record(train_mode=False) if trains else nullcontext():
        result = block(*map(_detached, inputs))
    params = block.collect_params().values()
    weights = [x for param in params if gradient_arrays(param) for x in stored_arrays(param)]
    outputs = (
        containers.flatten(list(result.values()) if isinstance(result, dict) else result)[0]
        if trains
        else ()
    )
    if heads := [y for y in outputs if has_derivative(y)]:
        gradients_aside(heads, weights, train_mode=False)
    mx.nd.waitall()


def _detached(given: object) -> object:
    if isinstance(given, (list, tuple)):
        return type(given)(map(_detached, given))
    return given.detach() if isinstance(given, mx.nd.NDArray) else given
