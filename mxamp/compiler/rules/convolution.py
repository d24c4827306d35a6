"""Convolution on a CPU, by mxamp's kernels or by MXNet's.

Much of the gain comes from values that stay in the kernels' dtype and layout from one layer to the
next. For MXNet's that is blocks of 16 channels, and for mxamp's it is channels last.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler import table
from mxamp.compiler.backends.interface import Platform
from mxamp.compiler.lowering import Apply, Lowering
from mxamp.compiler.policy import Role
from mxamp.compiler.rules.defaults import PRODUCT
from mxamp.compiler.rules.registry import Match, pattern, rule
from mxamp.compiler.rules.site import (
    BFLOAT16,
    FASTER_IN_FLOAT32,
    LARGER_BATCH,
    NEGLIGIBLE_WORK,
    NO_BFLOAT16,
    REAL,
    SLOWER_WITH_AMX,
    TOO_SMALL,
    WIDE,
    Site,
)
from mxamp.graph.analyses import after, before
from mxamp.graph.ir import Graph, Node, integers
from mxamp.graph.patterns import Found, op

BLOCK = 16  # channels
_FLOAT32_BLOCK = 8
# A layer that is called by itself casts its input and output, which so many multiplications for
# each of their values pay for.
_MIN_WORK_FOR_EACH_CAST = 256
_ON_BLOCKS = table.names("BatchNorm Activation LeakyReLU elemwise_add Pooling Concat")
RECTIFIERS = ("Activation", "relu", "_npx_relu", "clip")
# Added by a pattern, for the rectifier that it has absorbed. MXNet passes over keys of this form.
CLIPPING = "__clipping__"


def keeps_blocks(graph: Graph) -> bool:
    """Whether MXNet's bfloat16 kernels can do all from the first convolution to the last.

    Without AMX they are then the faster ones. Any other layer would break their layout.
    """

    def is_convolution(node: Node) -> bool:
        return node.op in ("Convolution", "Deconvolution")

    def fits(node: Node) -> bool:
        if node.op == "Convolution":
            is_dense = int(node.attrs.get("num_group", 1)) == 1
            is_planar = len(integers(node.attrs["kernel"])) == 2
            return is_dense and is_planar and int(node.attrs["num_filter"]) % BLOCK == 0
        return node.op in _ON_BLOCKS and node.attrs.get("act_type", "relu") in ("relu", "leaky")

    between = after(graph, is_convolution, lambda _: True)
    return all(map(fits, between & before(graph, is_convolution, lambda _: True)))


@rule("Convolution")
def _in_float32(site: Site) -> Lowering | None:
    if not can_convolve_in_float32(site):
        return None
    call, is_planar = site.call, len(site.shapes[0]) == 4
    # A Module that is bound for inference folds BatchNorm into MXNet's 2-D convolutions.
    is_folded = is_planar and not call.training and call.train_mode is None
    # A layer by itself has to move its channels last and back, which only fewer products pay for.
    is_alone = not (call.feeds_layers or _saves_products(site))
    gains = _work(site) >= NEGLIGIBLE_WORK and not ((is_folded or is_alone) and _suits_mxnet(site))
    return _with_clipping(site) if gains or site.operands[0].is_channels_last else None


def _suits_mxnet(site: Site) -> bool:
    """Whether its channels fill the blocks of MXNet's float32 kernels, or are a first layer's."""
    groups, (all_filters, channels) = int(site.attrs.get("num_group", 1)), site.shapes[1][:2]
    filters = all_filters // groups
    if filters == channels == 1:
        return groups % _FLOAT32_BLOCK == 0 and len(site.shapes[1]) < 5
    is_first = groups == 1 and channels <= 3
    return filters % _FLOAT32_BLOCK == 0 and (is_first or channels % _FLOAT32_BLOCK == 0)


def _saves_products(site: Site) -> bool:
    """Whether Winograd's method (csrc/operators/support/winograd.h) about halves its time."""
    data, (filters, channels, *kernel) = site.shapes[:2]
    is_dense = channels == data[1] and {*site.numbers("stride"), *site.numbers("dilate")} <= {1}
    is_large = min(filters, channels) >= 64 and math.prod(data) // channels >= 256
    return kernel[-2:] == [3, 3] and is_dense and is_large


def can_convolve_in_float32(site: Site) -> bool:
    """MXNet's fused inference keeps its weights reordered, and is left as it is."""
    is_wanted = site.backend.convolves_in_float32 and not site.backend.fuses
    is_fit = site.is_product and site.is_channels_first and site.can_be_native(multiplies=True)
    return is_wanted and is_fit


def _work(site: Site) -> int:
    data, weight = site.shapes[:2]
    positions = data[0] * math.prod(data[2:]) // math.prod(site.numbers("stride"))
    return positions * math.prod(weight)


@rule("Convolution")
def _convolution(site: Site) -> Lowering | None:
    if not (site.is_product and site.backend.has_bfloat16):
        return None
    data, weight = site.shapes[:2]
    groups, strides = int(site.attrs.get("num_group", 1)), site.numbers("stride") or [1]
    filters, channels = weight[0] // groups, weight[1]
    work = _work(site)
    if not site.is_channels_first:
        return site.faster_in_float32(work, "its channels do not come first", "use layout NCHW")
    if site.backend.convolves_in_bfloat16 and site.can_be_native(multiplies=True):
        return _own_in_bfloat16(site, work)
    if site.backend.has_amx and not site.backend.rounds:
        return site.run_in(WIDE, SLOWER_WITH_AMX)
    # oneDNN 2.4 gives wrong weight gradients, and no error, for many 3-D shapes and wherever the
    # input is narrower than the stride.
    if site.call.training and (len(data) == 5 or data[-1] <= strides[-1] > 1):
        return site.faster_in_float32(work, "oneDNN's bfloat16 gradient is wrong for this shape")
    if not (site.backend.rounds or site.reads_bfloat16):
        if work < NEGLIGIBLE_WORK:
            return site.run_in(WIDE, TOO_SMALL, LARGER_BATCH)
        casts = math.prod(data) + work // math.prod(weight[1:]) + math.prod(weight)
        if not site.call.in_graph and work < _MIN_WORK_FOR_EACH_CAST * casts:
            return site.run_in(WIDE, "casts around it would cost more than it gains", "hybridize")
    real = in_bfloat16(site)._replace(is_blocked=True)
    is_depthwise = filters == channels == 1
    if groups % BLOCK == 0 if is_depthwise else filters % BLOCK == channels % BLOCK == 0:
        return real
    # What makes other channel counts slow is the BatchNorm after them, which fusion folds away.
    if site.backend.fuses and len(data) == 4 and (channels > 4 if groups == 1 else is_depthwise):
        return real
    # A first layer has a kernel of its own, which takes the channels in pairs.
    if len(data) == 4 and groups == 1 and filters % BLOCK == 0 and channels <= 4:
        inputs = [WIDE, WIDE, *real.inputs[2:]]
        return (
            real._replace(inputs=inputs, substitute=_with_even_channels) if channels % 2 else real
        )
    reason = f"its channels do not fill oneDNN's blocks of {BLOCK}"
    return site.faster_in_float32(work, reason, f"use channels in multiples of {BLOCK}")


def _own_in_bfloat16(site: Site, work: int) -> Lowering:
    if not (site.backend.rounds or site.operands[0].is_channels_last):
        if work < NEGLIGIBLE_WORK:
            return site.run_in(WIDE, TOO_SMALL, LARGER_BATCH)
        channels, filters = site.shapes[0][1], site.shapes[1][0]
        # A first layer takes the channels last for those after it.
        if channels * filters < BLOCK**2 and not (channels <= 4 and filters >= BLOCK):
            return site.run_in(WIDE, "it has too few channels to gain")
    return _with_clipping(site)


def _with_clipping(site: Site) -> Lowering:
    clipping = site.attrs.get(CLIPPING, {})
    if clipping and site.call.training and "rectifies" not in clipping:
        return site.run_in(WIDE, "the result alone does not tell where a clip has a slope")
    return own_convolution(site, "convolution", **clipping)


def own_convolution(site: Site, name: str, **settings: object) -> Lowering:
    """Where mxamp runs every convolution, the channels stay last from one layer to the next."""
    call = site.call
    window = {key: tuple(site.numbers(key)) for key in ("stride", "dilate", "pad")}
    settings = {"num_group": int(site.attrs.get("num_group", 1)), **window, **settings}
    if not site.backend.has_bfloat16:
        return on_own_convolution(site, name, FLOAT32, call.feeds_layers, **settings)
    gives_last = call.feeds_layers and site.backend.convolves_in_bfloat16
    return on_own_convolution(site, name, BFLOAT16, gives_last, **settings)


def on_own_convolution(
    site: Site, name: str, dtype: str, gives_last: bool, **settings: object
) -> Lowering:
    call, takes_last, is_low = site.call, site.operands[0].is_channels_last, dtype == BFLOAT16
    # Inference in a graph casts each weight once, and moves its channels last.
    infers = call.in_graph and not call.training
    keeps_weight = is_low and infers and site.operands[1].has_fixed_shape
    why_wide = FASTER_IN_FLOAT32 if site.backend.has_bfloat16 else NO_BFLOAT16
    lowering = site.native(
        name,
        REAL if is_low and call.feeds_images else WIDE,
        "it sums bfloat16 products in float32" if is_low else why_wide,
        (),
        product_type=dtype,
        takes_channels_last=takes_last,
        gives_channels_last=gives_last,
        weight_is_channels_last=keeps_weight,
        **settings,
    )
    if keeps_weight:
        lowering.inputs[1] = REAL
    moved = (0,) * takes_last + (1,) * keeps_weight
    return lowering._replace(takes_channels_last=moved, is_channels_last=gives_last)


def clipping_of(node: Node) -> dict[str, object]:
    """The settings by which one of mxamp's operators does this node's work too, if it can."""
    if node.op != "clip":
        return (
            {"low": 0.0, "rectifies": True} if node.attrs.get("act_type", "relu") == "relu" else {}
        )
    bounds = {"low": float(node.attrs["a_min"]), "high": float(node.attrs["a_max"])}
    return (
        {**bounds} if table.has_exact_bounds(node.attrs) and bounds["low"] < bounds["high"] else {}
    )


@pattern(op(RECTIFIERS, op("Convolution", ..., name="layer")))
def _with_rectifier(found: Found) -> Match | None:
    layer, clipping = found.node("layer"), clipping_of(found.last)
    return Match(layer.op, {**layer.attrs, CLIPPING: clipping}, layer.inputs) if clipping else None


@rule("Convolution", "FullyConnected", on=Platform.SAVED)
def _saved(site: Site) -> Lowering | None:
    return site.run_in(REAL, PRODUCT) if site.role is Role.LOW and site.is_channels_first else None


def in_bfloat16(site: Site) -> Lowering:
    """For MXNet's Convolution and FullyConnected."""
    lowering = site.run_in(REAL, PRODUCT)
    weight = site.operands[1]
    infers = site.call.train_mode is False or not site.call.training
    if weight.dtype == BFLOAT16 and not weight.is_computed and infers:
        return lowering._replace(substitute=_OnCopyOfWeight(site.call.op))
    return lowering


@dataclass(frozen=True)
class _OnCopyOfWeight:
    """Inference leaves a weight in oneDNN's layout, where MXNet cannot copy to or from float32."""

    op: str

    def __call__(self, apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        data, weight, *bias = inputs
        return apply(self.op, data, apply("Cast", weight, dtype=BFLOAT16), *bias, **attrs)


def _with_even_channels(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """The spare channel repeats the first, which needs no shape, and has weights of zero."""
    data, weight = inputs[:2]
    shape = (int(attrs["num_filter"]), 1, *integers(str(attrs["kernel"])))
    pairs = [
        (data, apply("slice_axis", data, axis=1, begin=0, end=1)),
        (weight, apply("_zeros", shape=shape, dtype=FLOAT32)),
    ]
    padded = [narrowed(apply, apply("Concat", *pair, dim=1, num_args=2)) for pair in pairs]
    return apply("Convolution", *padded, *inputs[2:], **attrs)


def narrowed(apply: Apply, value: Any) -> Any:
    return apply("amp_cast", value, dtype=BFLOAT16)
