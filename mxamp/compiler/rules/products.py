"""Products of two computed matrices on a CPU. MXNet has none of them in bfloat16."""

from __future__ import annotations

import math
from typing import Any

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.dense import as_dense_layer
from mxamp.compiler.rules.registry import Match, pattern, rule
from mxamp.compiler.rules.site import LARGER_BATCH, MIN_VALUES, TOO_SMALL, Site
from mxamp.graph.ir import Node, integers, is_set
from mxamp.graph.patterns import Found, Pattern, either, op

_BATCHED = ("batch_dot", "_npi_matmul", "_linalg_gemm2")
_INTERLEAVED = "_contrib_interleaved_matmul_"
# Added by the pattern: the number of axes that the transposes which it has folded assume.
_RANK = "folded_rank"
# Multiplications that one call of oneDNN is worth.
_MIN_WORK = 32 * MIN_VALUES


@rule(*_BATCHED, "dot", "_np_dot")
def _matmul(site: Site) -> Lowering | None:
    if not site.is_product or site.has("forward_stype"):
        return None
    is_dot = site.call.op not in _BATCHED
    # Inference in a graph casts and reorders a weight once, if it is a dense layer's.
    keeps_weight = site.call.in_graph and not site.call.training
    is_native = site.can_be_native(multiplies=True)
    if site.call.op == "dot" and (keeps_weight or not is_native):
        lowering = as_dense_layer(site)
        if lowering or not is_native:
            return lowering
    a, b = site.shapes
    flags = {key: site.flag(key) for key in ("transpose_a", "transpose_b")}
    shares_b = len(b) == 2 and not flags["transpose_a"]
    is_plain = shares_b or (a[:-2] == b[:-2] and not (is_dot and len(a) > 2))
    has_rank = int(site.attrs.get(_RANK, len(a))) == len(a) and (
        _RANK not in site.attrs or len(a) == len(b)
    )
    is_matrix_axis = int(site.attrs.get("axis", -2)) in (-2, len(a) - 2)
    if not (is_native and min(len(a), len(b)) >= 2 and is_plain and has_rank and is_matrix_axis):
        return None
    work = math.prod(a) * b[-2 if flags["transpose_b"] else -1]
    settings = {"scale": float(site.attrs.get("alpha", 1)), "is_batched": len(a) == len(b), **flags}
    lowering = site.native_product("matmul", work, "it", **settings)
    if is_dot and not lowering.is_low and all(x.dtype == FLOAT32 for x in site.operands):
        return None  # MXNet's OpenBLAS is at least as fast on one pair of matrices
    return _if_faster(site, lowering, work)


@rule(*(f"{_INTERLEAVED}{x}_{y}" for x in ("selfatt", "encdec") for y in ("qk", "valatt")))
def _interleaved(site: Site) -> Lowering | None:
    if not (site.is_product and site.can_be_native(multiplies=True)):
        return None
    settings = _interleaved_settings(site)
    keys, queries = (
        (-1, site.shapes[0][0]) if site.call.op.endswith("qk") else (0, site.shapes[1][1])
    )
    work = site.operands[keys].size // settings["parts"] * queries
    return _if_faster(site, site.native_product("interleaved", work, "it", **settings), work)


def _interleaved_settings(site: Site) -> dict[str, Any]:
    kind, product = site.call.op.removeprefix(_INTERLEAVED).split("_")
    parts, result = 3 if kind == "selfatt" else 2, "scores" if product == "qk" else "context"
    return {"heads": int(site.attrs["heads"]), "parts": parts, "result": result}


def _if_faster(site: Site, lowering: Lowering, work: int) -> Lowering | None:
    if work < _MIN_WORK and not any(x.dtype == "bfloat16" for x in site.operands):
        return site.without_kernel(TOO_SMALL, LARGER_BATCH)
    # MXNet's own product, called by itself, can be differentiated twice, and ours cannot.
    return lowering if site.call.in_graph or lowering.precision == "bfloat16" else None


def _maybe_swapped(name: str) -> Pattern:
    swap = op(("transpose", "_np_transpose", "SwapAxis"), name, name=f"transpose_{name}")
    return either(swap, name)


@pattern(op(_BATCHED, _maybe_swapped("a"), _maybe_swapped("b")))
def _with_transposes(found: Found) -> Match | None:
    """A swap of an operand's last two axes becomes a flag of the product."""
    attrs: dict[str, object] = dict(found.last.attrs)
    for flag in (x for x in ("transpose_a", "transpose_b") if x in found.values):
        rank = _rank_if_last_two_swapped(found.node(flag))
        if rank is None or (rank and attrs.setdefault(_RANK, rank) != rank):
            return None
        attrs[flag] = not is_set(attrs, flag)
    return Match(found.last.op, attrs, [found.values["a"], found.values["b"]])


def _rank_if_last_two_swapped(swap: Node) -> int | None:
    """0 stands for any rank."""
    if swap.op == "SwapAxis":
        low, high = sorted(int(swap.attrs.get(key, 0)) for key in ("dim1", "dim2"))
        return None if high != low + 1 or high < -1 or low == -1 else high + 1
    axes = integers(swap.attrs.get("axes", ""))
    rank = len(axes)
    return rank if rank >= 2 and axes == [*range(rank - 2), rank - 1, rank - 2] else None
