"""LayerNorm on a CPU."""

from __future__ import annotations

from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.elementwise import dropout_rate
from mxamp.compiler.rules.registry import Match, Surroundings, pattern, rule
from mxamp.compiler.rules.site import (
    BFLOAT16,
    FASTER_IN_FLOAT32,
    MIN_VALUES,
    MIN_VALUES_ALONE,
    WIDE,
    Site,
)
from mxamp.graph.ir import Node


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


@pattern("LayerNorm")
def _after_residual(node: Node, absorb: Surroundings) -> Match | None:
    """LayerNorm(x + dropout(branch)), the end of each half of a transformer's layer."""
    total = absorb(node.inputs[0], "elemwise_add", "broadcast_add", "_npi_add")
    if total is None:
        return None
    for data, branch in (total.inputs, total.inputs[::-1]):
        if dropout := absorb(branch, "Dropout"):
            inputs = [data, *node.inputs[1:], dropout.inputs[0]]
            attrs = {**node.attrs, "dropout": dropout.attrs}
            return Match(node.op, attrs, inputs, [total, dropout])
    data, branch = total.inputs
    return Match(node.op, node.attrs, [data, *node.inputs[1:], branch], [total])
