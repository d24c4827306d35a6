"""Deconvolution on a CPU.

MXNet's oneDNN kernel crashes in bfloat16, and in any dtype it writes the weight's gradient through
a null pointer unless it goes straight to a parameter's own array. mxamp's own
operator takes its place. Without oneDNN 3 the same sums are formed in two steps: a 1x1 convolution
makes each kernel position's products, and a deconvolution whose constant kernel is an identity,
and needs no gradient, adds them into place.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mxamp.compiler.lowering import Apply, Lowering
from mxamp.compiler.rules.convolution import can_convolve_in_float32, own_convolution
from mxamp.compiler.rules.registry import repair, rule
from mxamp.compiler.rules.site import NEGLIGIBLE_WORK, Site
from mxamp.graph.ir import integers


@rule("Deconvolution")
def _deconvolution(site: Site) -> Lowering | None:
    is_fit = site.is_product and site.can_be_native(multiplies=True) and site.is_channels_first
    if not ((is_fit and site.backend.has_bfloat16) or can_convolve_in_float32(site)):
        return None
    data, weight = site.shapes[:2]
    work = math.prod(data) * math.prod(weight[1:])
    # In float32, MXNet's kernel keeps oneDNN's layout for the convolutions around it.
    gains = site.backend.rounds or work >= NEGLIGIBLE_WORK or site.operands[0].is_channels_last
    is_learnt = site.call.training and site.operands[1].may_need_gradient
    if not (gains or is_learnt) or any(site.numbers("target_shape")):
        return None
    return own_convolution(site, "deconvolution", adj=tuple(site.numbers("adj")))


@repair("Deconvolution", alone=True)
def _weight_gradient(site: Site, lowering: Lowering) -> Lowering | None:
    """Nothing tells yet whether the weight will be used again, or asked for by `autograd.grad`."""
    weight = site.operands[1]
    if site.call.training and weight.may_need_gradient and weight.dtype != "float64":
        return lowering._replace(substitute=_in_two_steps)
    return None


def _in_two_steps(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    data, weight, *bias = inputs
    kernel = integers(str(attrs["kernel"]))
    filters, groups = int(attrs["num_filter"]), int(attrs.get("num_group", 1))
    positions, ones = math.prod(kernel), (1,) * len(kernel)
    # The backward of a one-filter deconvolution fails when its channels fill MKLDNN's blocks of 8
    # or 16. An odd number never does, so an even kernel gets a spare position of zeros.
    slots = positions | 1
    channels = filters * slots

    if slots > positions:
        weight = apply("Reshape", weight, shape=(1, 1, -1, positions))
        weight = apply("Pad", weight, mode="constant", pad_width=(0, 0, 0, 0, 0, 0, 0, 1))
    weight = apply("Reshape", weight, shape=(groups, -1, channels // groups))
    weight = apply(
        "Reshape", apply("SwapAxis", weight, dim1=1, dim2=2), shape=(channels, -1, *ones)
    )
    pointwise = {"kernel": ones, "num_filter": channels, "num_group": groups, "no_bias": True}
    # A Concat of narrow maps dies of SIGFPE if it gets its gradient in this convolution's layout.
    data = apply("slice_axis", data, axis=0, begin=0, end=None)
    products = apply("Convolution", data, weight, **pointwise)

    # Each filter is placed on its own, so the filters join the batch for this step.
    same_extent = (0,) * len(kernel)
    products = apply("Reshape", products, shape=(-1, slots, *same_extent))
    identity = apply("_eye", N=slots, M=positions, dtype="float32")
    identity = apply("Reshape", identity, shape=(slots, 1, *kernel))
    placing = {**attrs, "num_filter": 1, "num_group": 1, "no_bias": True}
    result = apply("Deconvolution", products, identity, **placing)
    result = apply("Reshape", result, shape=(-1, filters, *same_extent))
    if bias:
        result = apply("broadcast_add", result, apply("Reshape", bias[0], shape=(-1, *ones)))
    return result
