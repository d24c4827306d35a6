"""ShuffleNet's reshape, transpose and reshape, on images that have their channels last."""

from __future__ import annotations

from collections.abc import Mapping

from mxamp._mxnet import mx
from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.layouts import SPLITTING, on_channels_last
from mxamp.compiler.rules.registry import Match, Surroundings, pattern, rule
from mxamp.compiler.rules.site import Site
from mxamp.graph.ir import Node, integers
from mxamp.graph.shapes import Shape


@pattern("Reshape")
def _as_one_call(node: Node, absorb: Surroundings) -> Match | None:
    swap = absorb(node.inputs[0], "transpose", "SwapAxis")
    split = swap and absorb(swap.inputs[0], "Reshape")
    if not (swap and split):
        return None
    if swap.op == "SwapAxis":
        swaps = {int(swap.attrs.get(key, 0)) for key in ("dim1", "dim2")} == {1, 2}
    else:
        axes = integers(swap.attrs.get("axes", ""))
        swaps = axes == [0, 2, 1, *range(3, len(axes))]
    attrs = {**node.attrs, SPLITTING: split.attrs}
    return Match(node.op, attrs, split.inputs, [swap, split]) if swaps else None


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
