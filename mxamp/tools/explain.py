"""`explain`: how each layer of a block runs under the present scope, why, and what that gains."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Callable

from mxamp._mxnet import Block, NDArray, containers, mx
from mxamp._mxnet.dtypes import FLOAT32
from mxamp._mxnet.gluon import spare_gradients
from mxamp._mxnet.patches.autograd import backward_in_predict_mode, has_derivative
from mxamp.casting import levels, scope
from mxamp.casting.control import precision
from mxamp.casting.usage import Usage
from mxamp.compiler.decisions import Layer
from mxamp.errors import AmpError
from mxamp.report.text import table_lines
from mxamp.training.diagnosing import nothing_changed

_MAX_ROWS = 60  # that are all printed
_SECONDS, _MIN_ROUNDS, _MAX_ROUNDS = 1.0, 3, 50


class Explanation(dict[str, Any]):
    """A dict that prints as a table."""

    def __repr__(self) -> str:
        keys, shown = ("name", "op", "dtype", "kernel"), self["layers"]
        if len(shown) > _MAX_ROWS:
            shown = [x for x in shown if x["share"] or x["kernel"] != "MXNet"]
        others = len(self["layers"]) - len(shown)
        rows = [
            [*(row[key] for key in keys), f"{row['share']:.0%}" * bool(row["share"]), row["reason"]]
            for row in shown
        ]
        lines = [
            *table_lines(("Layer", "Operator", "Dtype", "Kernel", "Work", "Reason"), rows),
            *(
                [f'{others} more layers, with no product, run on MXNet; see ["layers"].']
                * bool(others)
            ),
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
    params = list(block.collect_params().values())
    try:
        with mx.autograd.pause(), nothing_changed(params), levels.trial():
            with _present_scope(block):
                _run(block, inputs, None)  # a first call may still initialise parameters
            # `autograd.grad` would need no spares, but it crashes on a transposed convolution.
            with spare_gradients(params) if trains else nullcontext() as weights:
                run = partial(_run, block, inputs, weights)
                layers, speedup = _layers(block, run), _speedup(block, run)
    finally:
        scope.process.has_recorded_float16 = recorded_float16
    usage = Usage()
    usage(layers)
    keys = ("name", "op", "dtype", "reason", "kernel", "advice")
    rows = [
        {**{key: getattr(x, key) for key in keys}, "share": x.multiplications / (usage.total or 1)}
        for x in layers
    ]
    advice = [str(x) for x in (*usage.obstacles(), usage.kept(), usage.not_hybridized()) if x]
    if scope.current_policy() is None and not usage.low_share:
        advice = ['casting is off; call explain under mxamp.autocast("fastest"), or after init']
    return Explanation(layers=rows, speedup=speedup, low_share=usage.low_share, advice=advice)


def _present_scope(block: Block) -> AbstractContextManager[None]:
    """Opened again for a block without parameters, which would not count as a model."""
    policy = scope.current_policy()
    return (
        precision(policy.dtype) if policy and not block.collect_params().keys() else nullcontext()
    )


def _layers(block: Block, run: Callable[[], None]) -> list[Layer]:
    layers: list[Layer] = []
    # With casting off, and unless the block was cast, only a float32 scope sees its operators.
    for opened in (_present_scope(block), precision(FLOAT32)):
        with opened, _observed_by(layers.extend):
            run()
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


def _speedup(block: Block, run: Callable[[], None]) -> float:
    """The two take turns, so that the machine's load hits both alike."""

    def seconds(opened: AbstractContextManager[None]) -> float:
        with opened:
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

    ratios: list[float] = []
    deadline = time.perf_counter() + _SECONDS
    while len(ratios) <= _MIN_ROUNDS or (
        time.perf_counter() < deadline and len(ratios) < _MAX_ROUNDS
    ):
        ratios.append(seconds(precision(None)) / seconds(_present_scope(block)))
    return statistics.median(ratios[1:])


def _run(block: Block, inputs: tuple[object, ...], weights: list[NDArray] | None) -> None:
    """With `weights`, the backward pass to them too."""
    # An input may be part of the caller's own record, which a backward pass would free.
    with nullcontext() if weights is None else mx.autograd.record(train_mode=False):
        result = block(*map(_detached, inputs))
    if weights:
        outputs = containers.flatten(list(result.values()) if isinstance(result, dict) else result)
        backward_in_predict_mode(list(filter(has_derivative, outputs[0])), weights)
    mx.nd.waitall()


def _detached(given: object) -> object:
    if isinstance(given, (list, tuple)):
        return type(given)(map(_detached, given))
    return given.detach() if isinstance(given, mx.nd.NDArray) else given
