"""BatchNorm on a CPU, alone or with the residual and the rectifier that follow it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler import table
from mxamp.compiler.backends.interface import Platform
from mxamp.compiler.lowering import Apply, Lowering, Native
from mxamp.compiler.rules.convolution import CLIPPING, RECTIFIERS, clipping_of
from mxamp.compiler.rules.elementwise import followed
from mxamp.compiler.rules.layouts import fills_blocks, on_channels_last
from mxamp.compiler.rules.registry import Match, pattern, rule
from mxamp.compiler.rules.site import WIDE, Site
from mxamp.graph.patterns import Found, either, op

_GAMMA, _BETA, _MEAN, _VARIANCE, _RESIDUAL = range(1, 6)


@rule("BatchNorm")
def _after_own_convolution(site: Site) -> Lowering | None:
    attrs, call = site.attrs, site.call
    if not site.operands[0].is_channels_last or not site.can_be_native():
        return None
    fits = all(shape == site.shapes[0] for shape in site.shapes[_RESIDUAL:])
    if int(attrs.get("axis", 1)) != 1 or site.flag("output_mean_var") or not fits:
        return None
    mode = False if site.flag("use_global_stats") else call.train_mode
    lowering = on_channels_last(
        site,
        "batch_norm",
        (0, *range(_RESIDUAL, len(site.operands))),
        eps=float(attrs.get("eps", 1e-3)),
        momentum=float(attrs.get("momentum", 0.9)),
        fix_gamma="fix_gamma" not in attrs or site.flag("fix_gamma"),
        writes=(_MEAN, _VARIANCE),
        has_residual=len(site.operands) > _RESIDUAL,
        statistics={True: "batch", False: "running", None: ""}[mode],
        **attrs.get(CLIPPING, {}),
    )
    lowering.inputs[_GAMMA:_RESIDUAL] = [WIDE] * 4
    trained = [i for i in (_BETA, _GAMMA) if site.operands[i].may_need_gradient]
    updates = call.training and mode is not False
    if updates and not trained and not call.declares_states:
        return None  # nothing would tell the engine that the statistics are written
    assert isinstance(lowering.substitute, Native)
    # A Module knows its auxiliary states by an operator that declares to write them.
    fenced = (*trained, _BETA)[0] if updates or call.declares_states else None
    plain, channels = lowering.substitute, site.shapes[0][1]
    substitute = _OwnBatchNorm(
        plain.name, plain.settings, plain.order, fenced, mode is None, channels
    )
    return lowering._replace(substitute=substitute)


@dataclass(frozen=True)
class _OwnBatchNorm(Native):
    """An extension can neither declare that its backward pass writes an input, nor learn the mode.

    Tiny BatchNorms of MXNet's do both for it. Float16 avoids oneDNN, which is slow for one row.
    """

    fenced: int | None  # a parameter whose gradient makes the backward pass of the fence run
    asks_mode: bool
    channels: int

    def __call__(self, apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        more = []
        if self.fenced is not None:
            # Its backward pass comes after ours, so whoever reads the statistics waits for both.
            row = apply("_zeros", shape=(1, self.channels), dtype="float16")
            scale = apply("_zeros", shape=(self.channels,), dtype=FLOAT32)
            operands = row, scale, inputs[self.fenced], inputs[_MEAN], inputs[_VARIANCE]
            more.append(apply("BatchNorm", *operands, use_global_stats=True, fix_gamma=False))
        if self.asks_mode:
            more.append(zero_in_train_mode(apply))
        whole = Native(self.name, self.settings, tuple(range(len(inputs) + len(more))))
        return whole(apply, [*inputs, *more], attrs)


def zero_in_train_mode(apply: Apply) -> Any:
    """A value from which an extension's operator can learn the mode."""
    zeros = [apply("_zeros", shape=(1,), dtype=FLOAT32) for _ in range(4)]
    return apply("BatchNorm", apply("_ones", shape=(1, 1), dtype=FLOAT32), *zeros)


@rule("BatchNorm")
@rule("BatchNorm", on=Platform.SAVED)
def _on_onednn(site: Site) -> Lowering | None:
    return followed(site) if int(site.attrs.get("axis", 1)) == 1 and fills_blocks(site) else None


_NORM = op("BatchNorm", ..., name="norm")


@pattern(op(RECTIFIERS, either(_NORM, op(table.SUMS, _NORM, "residual", commutes=True))))
def _with_rectifier(found: Found) -> Match | None:
    """The two halves of a ResNet's block."""
    norm, clipping = found.node("norm"), clipping_of(found.last)
    inputs = [*norm.inputs, *filter(None, [found.values.get("residual")])]
    return Match(norm.op, {**norm.attrs, CLIPPING: clipping}, inputs) if clipping else None
