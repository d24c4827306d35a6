"""LayerNorm on a CPU."""

from __future__ import annotations

from mxamp.compiler import table
from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.elementwise import dropout_rate
from mxamp.compiler.rules.registry import Match, pattern, rule
from mxamp.compiler.rules.site import (
    BFLOAT16,
    FASTER_IN_FLOAT32,
    MIN_VALUES,
    MIN_VALUES_ALONE,
    WIDE,
    Site,
)
from mxamp.graph.patterns import Found, either, op


@rule("LayerNorm", alone=True)
def _layer_norm(site: Site) -> Lowering | None:
    if not site.can_be_native() or not site.is_last_axis("axis") or site.flag("output_mean_var"):
        return None
    rate = dropout_rate(site, site.attrs["dropout"]) if "dropout" in site.attrs else 0.0
    fits = all(shape == site.shapes[0] for shape in site.shapes[3:])
    # MXNet's backward pass is slow. Forward, ours gains only by sparing casts, or on much data.
    if site.call.training or any(operand.dtype == BFLOAT16 for operand in site.operands):
        is_large = site.has_values_for_native(MIN_VALUES // 8)
    else:
        is_large = site.has_values_for_native(MIN_VALUES_ALONE, 16 * MIN_VALUES_ALONE)
    if rate is None or not (fits and is_large):
        return None
    eps = float(site.attrs.get("eps", 1e-5))
    return site.native("layer_norm", WIDE, FASTER_IN_FLOAT32, eps=eps, p=rate)


_DROPPED = op(table.SUMS, "data", op("Dropout", "branch", name="dropout"), commutes=True)


@pattern(op("LayerNorm", either(_DROPPED, op(table.SUMS, "data", "branch")), ...))
def _after_residual(found: Found) -> Match:
    """The end of each half of a transformer's layer."""
    norm, values = found.last, found.values
    more = {"dropout": found.node("dropout").attrs} if "dropout" in values else {}
    inputs = [values["data"], *norm.inputs[1:], values["branch"]]
    return Match(norm.op, {**norm.attrs, **more}, inputs)
