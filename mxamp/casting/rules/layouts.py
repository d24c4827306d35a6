"""Operators that move values on a CPU: pooling, concatenation, reshapes, transposes and splits."""

from __future__ import annotations

from mxamp.casting import table
from mxamp.casting.backends.interface import Platform
from mxamp.casting.lowering import Lowering
from mxamp.casting.policy import Role
from mxamp.casting.rules.convolution import BLOCK
from mxamp.casting.rules.defaults import FOLLOWS
from mxamp.casting.rules.elementwise import followed
from mxamp.casting.rules.registry import rule
from mxamp.casting.rules.site import MIN_VALUES, REAL, WIDE, Site


def fills_blocks(site: Site, maps: int = 1) -> bool:
    """Whether the first operands are images whose channels fill oneDNN's blocks."""
    shapes = site.shapes[:maps]
    return all(len(shape) == 4 and shape[1] % BLOCK == 0 for shape in shapes)


@rule("Pooling")
@rule("Pooling", on=Platform.SAVED)
def _pooling(site: Site) -> Lowering | None:
    kind = site.attrs.get("pool_type", "max")
    is_valid = site.attrs.get("pooling_convention", "valid") == "valid"
    has_kernel = (kind == "max" or (kind == "avg" and is_valid)) and site.numbers("kernel")
    return followed(site) if has_kernel and site.is_channels_first and fills_blocks(site) else None


@rule("Concat")
@rule("Concat", on=Platform.SAVED)
def _concat(site: Site) -> Lowering | None:
    joins_channels = int(site.attrs.get("dim", 1)) == 1
    return followed(site) if joins_channels and fills_blocks(site, len(site.operands)) else None


@rule("Flatten")
@rule("Flatten", on=Platform.SAVED)
def _flatten(site: Site) -> Lowering | None:
    return followed(site)


@rule(*table.RESHAPES)
def _reshape(site: Site) -> Lowering | None:
    """Only between mxamp's operators: a view of one of oneDNN's layouts trips MXNet's kernels."""
    if _stays_low(site) and not site.operands[0].is_blocked and site.can_be_native():
        return site.run_in(REAL, FOLLOWS)
    return None


@rule("transpose", "_np_transpose", "SwapAxis")
def _transpose(site: Site) -> Lowering | None:
    if not site.call.in_graph or not site.can_be_native():
        return None
    axes = list(range(len(site.shapes[0])))
    if site.call.op == "SwapAxis":
        first, second = (int(site.attrs.get(key, 0)) for key in ("dim1", "dim2"))
        axes[first], axes[second] = axes[second], axes[first]
    else:
        axes = [axes[axis] for axis in site.numbers("axes")] or axes[::-1]
    return _moved(site, "transpose", axes=tuple(axes))


@rule("SliceChannel")
def _split(site: Site) -> Lowering | None:
    if not (_stays_low(site) and site.can_be_native()):
        return None
    axis, parts = int(site.attrs.get("axis", 1)), int(site.attrs["num_outputs"])
    squeezes = site.flag("squeeze_axis")
    if squeezes and len(site.shapes[0]) == 1:
        return None
    return _moved(
        site, "split", axis=axis % len(site.shapes[0]), num_outputs=parts, squeeze=squeezes
    )


def _stays_low(site: Site) -> bool:
    return site.role is Role.FOLLOW and site.reads_bfloat16


def _moved(site: Site, name: str, **settings: object) -> Lowering | None:
    if _stays_low(site):
        return site.native(name, REAL, FOLLOWS, (), **settings)
    data = site.operands[0]
    # Ours keeps its input for the backward pass, which only a matrix product's gain makes up for.
    if data.size >= 8 * MIN_VALUES and not data.has_fixed_shape and not site.call.training:
        return site.native(name, WIDE, "mxamp's kernel is faster than MXNet's", (), **settings)
    return None
