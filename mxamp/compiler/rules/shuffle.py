"""ShuffleNet's reshape, transpose and reshape, on images that have their channels last."""

from __future__ import annotations

from collections.abc import Mapping

from mxamp._mxnet import mx
from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.layouts import SPLITTING, on_channels_last
from mxamp.compiler.rules.registry import Match, pattern, rule
from mxamp.compiler.rules.site import Site
from mxamp.graph.ir import Node, integers
from mxamp.graph.patterns import Found, op
from mxamp.graph.shapes import Shape


def _swaps_groups(swap: Node) -> bool:
    if swap.op == "SwapAxis":
        return {int(swap.attrs.get(key, 0)) for key in ("dim1", "dim2")} == {1, 2}
    axes = integers(swap.attrs.get("axes", ""))
    return axes == [0, 2, 1, *range(3, len(axes))]


_SPLIT = op("Reshape", "data", name="split")


@pattern(op("Reshape", op(("transpose", "SwapAxis"), _SPLIT, having=_swaps_groups)))
def _as_one_call(found: Found) -> Match:
    attrs = {**found.last.attrs, SPLITTING: found.node("split").attrs}
    return Match("Reshape", attrs, [found.values["data"]])


@rule("Reshape")
def _shuffle(site: Site) -> Lowering | None:
    is_fit = SPLITTING in site.attrs and site.operands[0].is_channels_last
    if not (is_fit and site.can_be_native()):
        return None
    data = site.shapes[0]
    split = _reshaped(data, site.attrs[SPLITTING])
    if len(split) < 4 or split[0] != data[0] or split[1] * split[2] != data[1]:
        return None
    joined = _reshaped((split[0], split[2], split[1], *split[3:]), site.attrs)
    return on_channels_last(site, "shuffle", (0,), groups=split[1]) if joined == data else None


def _reshaped(shape: Shape, attrs: Mapping[str, str]) -> Shape:
    own = {key: value for key, value in attrs.items() if not key.startswith("__")}
    reshape = mx.sym.Reshape(mx.sym.var("data"), name="reshape", **own)
    return tuple(reshape.infer_shape(data=shape)[1][0])
