"""FullyConnected, and `dot` with a weight, on a CPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler.lowering import Apply, Lowering
from mxamp.compiler.rules.convolution import in_bfloat16, narrowed
from mxamp.compiler.rules.defaults import PRODUCT
from mxamp.compiler.rules.registry import repair, rule
from mxamp.compiler.rules.site import (
    BFLOAT16,
    LARGER_BATCH,
    NEGLIGIBLE_WORK,
    REAL,
    ROUNDED,
    SLOWER_WITH_AMX,
    TOO_SMALL,
    WIDE,
    Site,
)

# With fewer rows float32 is faster, unless the weights would have to be widened for it.
_MIN_ROWS = 16
# In training a layer's bfloat16 weight is allocated in every step. From this size on that means
# fresh pages from the system, which take more rows to pay for.
_HUGE_WEIGHT, _MIN_ROWS_IF_HUGE = 2**23, 256
_MANY_ROWS = 128
# So many multiplications pay for leaving MXNet's float32 kernel.
_MIN_WORK_TO_CAST = 2**24
_FEW_ROWS = "casting its weight would take longer than so few rows gain"


@rule("FullyConnected")
def _fully_connected(site: Site) -> Lowering | None:
    if not (site.is_product and site.backend.has_bfloat16):
        return None
    data, weight = site.shapes[:2]
    rows = math.prod(data) // weight[-1]
    work, has_low_weight = rows * math.prod(weight), site.operands[1].dtype == BFLOAT16
    is_huge = site.call.training and math.prod(weight) > _HUGE_WEIGHT
    if rows < (_MIN_ROWS_IF_HUGE if is_huge else _MIN_ROWS) and not has_low_weight:
        return site.faster_in_float32(work, _FEW_ROWS, LARGER_BATCH)
    least = NEGLIGIBLE_WORK if site.reads_bfloat16 else _MIN_WORK_TO_CAST
    if work < least and not (site.backend.rounds or has_low_weight):
        return site.run_in(WIDE, TOO_SMALL, LARGER_BATCH)
    if site.call.may_need_second_derivative and not (has_low_weight or site.call.in_graph):
        reason = "its input has a gradient, and a gradient penalty could not pass through bfloat16"
        return site.run_in(WIDE, reason, "hybridize, if there is no such penalty")
    # Inference in a graph casts each weight once. MXNet's kernel also keeps it reordered, which
    # counts while the rows are few.
    keeps_weight = site.call.in_graph and not site.call.training
    is_few = rows < (_MIN_ROWS if site.backend.has_amx else _MANY_ROWS)
    prefers_mxnet = keeps_weight and is_few and len(data) <= 4
    if not prefers_mxnet and site.can_be_native(multiplies=True):
        lowering = site.native_product("dense", work, "it", flatten=_flattens(site))
        if keeps_weight and site.operands[1].has_fixed_shape:
            lowering.inputs[1] = REAL
        return lowering
    if site.backend.has_amx and not (site.backend.rounds or has_low_weight):
        return site.run_in(WIDE, SLOWER_WITH_AMX)
    return in_bfloat16(site) if len(data) <= 4 else None


@rule("FullyConnected")
def _in_a_region(site: Site) -> Lowering | None:
    """Ours is as fast as MXNet's float32 kernel, and lets its neighbours keep less in memory."""
    call = site.call
    if site.backend.has_bfloat16 or not (call.in_graph and call.training and site.is_product):
        return None
    data, weight = site.shapes[:2]
    work = math.prod(data) * weight[0]
    is_wanted = work >= _MIN_WORK_TO_CAST and "regions" not in site.backend.passes_off
    if not is_wanted or call.may_need_second_derivative or not site.can_be_native(multiplies=True):
        return None
    return site.native_product("dense", work, "it", flatten=_flattens(site))


def _flattens(site: Site) -> bool:
    return "flatten" not in site.attrs or site.flag("flatten")


@repair("FullyConnected")
def _frozen_weight(site: Site, lowering: Lowering) -> Lowering | None:
    """MXNet's oneDNN kernel computes the bias's gradient only together with the weight's.

    Otherwise the array is left as it was: zeros for a parameter, and any bytes at all for a cast
    copy of one. So the bias of a frozen weight is added by an operator of its own.
    """
    if not site.call.training or [x.may_be_frozen for x in site.operands[1:]] != [True, False]:
        return None
    if lowering.output != REAL:
        return lowering._replace(substitute=_BiasApart(widens=False))
    inputs = [*lowering.inputs[:2], ROUNDED]
    return lowering._replace(inputs=inputs, output=ROUNDED, substitute=_BiasApart(widens=True))


@dataclass(frozen=True)
class _BiasApart:
    widens: bool

    def __call__(self, apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        data, weight, bias = inputs
        product = apply("FullyConnected", data, weight, **{**attrs, "no_bias": True})
        product = apply("amp_cast", product, dtype=FLOAT32) if self.widens else product
        return apply("broadcast_add", product, bias)


def as_dense_layer(site: Site) -> Lowering | None:
    """`dot` refuses bfloat16, but with a matrix of fixed shape it is a FullyConnected."""
    a, b = site.shapes
    is_dense = 2 <= len(a) <= 4 and len(b) == 2 and not site.flag("transpose_a")
    if not (is_dense and site.operands[1].has_fixed_shape and site.backend.has_bfloat16):
        return None
    if site.backend.has_amx and (site.can_be_native(multiplies=True) or not site.backend.rounds):
        return None
    rows, is_transposed = math.prod(a[:-1]), site.flag("transpose_b")
    if rows < _MIN_ROWS or rows * math.prod(b) < NEGLIGIBLE_WORK:
        return site.without_kernel(TOO_SMALL, LARGER_BATCH)
    substitute = _DotAsDense(b[0 if is_transposed else 1], is_transposed)
    return Lowering([REAL, REAL if is_transposed else WIDE], REAL, PRODUCT, substitute=substitute)


@dataclass(frozen=True)
class _DotAsDense:
    units: int
    is_transposed: bool

    def __call__(self, apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        data, weight = inputs
        weight = weight if self.is_transposed else narrowed(apply, apply("transpose", weight))
        settings = {"num_hidden": self.units, "no_bias": True, "flatten": False}
        return apply("FullyConnected", data, weight, **settings)
