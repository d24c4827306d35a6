"""softmax on a CPU, with the scale, mask and dropout that attention puts around it.

As one operator these keep only the scores and a byte of mask for the backward pass.
"""

from __future__ import annotations

from mxamp.compiler import table
from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.elementwise import SCALINGS, dropout_rate, scale_of
from mxamp.compiler.rules.registry import Match, pattern, rule
from mxamp.compiler.rules.site import NEGLIGIBLE_WORK, REAL, WIDE, Site
from mxamp.graph.patterns import Found, either, op

_PRODUCTS = ("broadcast_mul", "elemwise_mul", "_npi_multiply")
# Shorter rows leave most of each vector unused.
_MIN_WIDTH = 8
# From this many keys on, computing attention's scores again takes less time than storing them.
_LONG = 256


@rule("softmax", "log_softmax", alone=True)
def _softmax(site: Site) -> Lowering | None:
    attrs, has_lengths = site.attrs, site.flag("use_length")
    if not site.can_be_native(indices=[1] * has_lengths) or not site.is_last_axis("axis"):
        return None
    if site.call.op == "log_softmax" and not has_lengths:
        return None  # the compiler joins it with the loss that reads it
    scores, masking = site.shapes[0], "length" if has_lengths else attrs.get("masking", "")
    rate = dropout_rate(site, attrs["dropout"]) if "dropout" in attrs else 0.0
    temperature = float(attrs["temperature"]) if site.has("temperature") else 1.0
    is_large = site.has_values_for_native() and scores[-1] >= _MIN_WIDTH
    is_usual = not site.has("dtype") and rate is not None and temperature > 0
    if not (is_usual and (is_large or site.reads_bfloat16) and _takes_mask(site, masking)):
        return None
    is_low = site.call.feeds_products and (site.reads_bfloat16 or _is_for_bfloat16(site))
    # For the plainest form in float32, MXNet has a oneDNN kernel that is faster than ours.
    has_extras = masking or rate or "scale" in attrs or site.has("temperature") or len(scores) > 4
    is_long = site.call.is_attention and scores[-1] >= _LONG
    if not (has_extras or is_low or is_long or site.reads_bfloat16):
        return None
    reason = "mxamp's kernel is faster than MXNet's"
    reason += "; it computes in float32, and only matrix products read it" * is_low
    return site.native(
        "softmax",
        REAL if is_low else WIDE,
        reason,
        log=site.call.op == "log_softmax",
        masking=masking,
        scale=float(attrs.get("scale", 1)),
        temperature=temperature,
        fill=float(attrs.get("fill", 0)),
        p=rate,
        is_long=is_long,
    )


def _is_for_bfloat16(site: Site) -> bool:
    """Whether the product that reads these weights is sure to round them."""
    is_large = site.operands[0].size >= NEGLIGIBLE_WORK // 16  # and a head has 16 values or more
    has_products = not site.backend.kernels.operators.missing_products
    return site.backend.has_bfloat16 and has_products and (site.backend.rounds or is_large)


def _takes_mask(site: Site, masking: str) -> bool:
    if len(site.operands) != 1 + bool(masking):
        return False
    if masking == "length":
        return site.operands[1].dtype in ("int32", "int64")
    if not masking:
        return True
    scores, mask = site.shapes
    fits = all(m in (1, s) for m, s in zip(reversed(mask), reversed(scores)))
    # `where` alone gives its condition no gradient, and reads a vector as one flag for each row.
    needs_gradient = (
        masking != "where" and site.call.training and site.operands[1].may_need_gradient
    )
    is_aligned = mask == scores or (masking == "add" and len(mask) <= len(scores))
    return fits and is_aligned and mask[-1] == scores[-1] and not needs_gradient


_SCALED = either(op(SCALINGS, "scores", name="scaling"), "scores", name="scaled")
_FILL = op("_mul_scalar", op("ones_like", _SCALED), name="fill")
_CHOSEN = op("softmax", op("where", "mask", _SCALED, _FILL), name="softmax")
_WEIGHTS = either(
    op(_PRODUCTS, _CHOSEN, "mask", name="zeroing"),
    _CHOSEN,
    op("softmax", op(table.SUMS, _SCALED, "mask"), name="softmax"),
    # A learnt bias has to stay apart, and lengths are the softmax's own second input.
    op("softmax", _SCALED, ..., name="softmax"),
)


@pattern(either(op("Dropout", _WEIGHTS, name="dropout"), _WEIGHTS))
def _attention_weights(found: Found) -> Match:
    values, softmax = found.values, found.node("softmax")
    attrs: dict[str, object] = dict(softmax.attrs)
    if "dropout" in values:
        attrs["dropout"] = found.node("dropout").attrs
    if "scaling" in values:
        attrs["scale"] = scale_of(found.node("scaling").op, found.node("scaling").attrs)
    if "fill" in values:
        masking = "zero" if "zeroing" in values else "where"
        attrs.update(masking=masking, fill=found.node("fill").attrs["scalar"])
    elif "mask" in values:
        attrs["masking"] = "add"
    masks = [values["mask"]] if "mask" in values else softmax.inputs[1:]
    return Match("softmax", attrs, [values["scores"], *masks])
