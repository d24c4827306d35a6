"""Operators that move values on a CPU: pooling, concatenation, reshapes, transposes and splits."""

from __future__ import annotations

from mxamp._mxnet.arrays import Step
from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler import table
from mxamp.compiler.backends.interface import Backend, Platform
from mxamp.compiler.lowering import Lowering, ValueType
from mxamp.compiler.policy import Role
from mxamp.compiler.rules.compiled import as_program
from mxamp.compiler.rules.convolution import BLOCK
from mxamp.compiler.rules.defaults import FOLLOWS
from mxamp.compiler.rules.elementwise import followed
from mxamp.compiler.rules.registry import rule
from mxamp.compiler.rules.site import BFLOAT16, MIN_VALUES, REAL, WIDE, Site
from mxamp.kernels.operators import NATIVE_PREFIX, attribute_text

# Added by the pattern of a channel shuffle: the attributes of its first reshape.
SPLITTING = "__splitting__"


def fills_blocks(site: Site, maps: int = 1) -> bool:
    """Whether the first operands are images whose channels fill oneDNN's blocks."""
    shapes = site.shapes[:maps]
    return all(len(shape) == 4 and shape[1] % BLOCK == 0 for shape in shapes)


def moving_channels(
    backend: Backend, have: ValueType, want: ValueType, rank: int, to_last: bool
) -> list[Step]:
    """`backend.steps`, with the channels moved last or back. The move converts where it can."""
    first = backend.steps(have, WIDE) if have.storage == "float16" else []
    moved = REAL if want == REAL else ValueType(FLOAT32, have.precision)
    axes = (0, *range(2, rank), 1) if to_last else (0, rank - 1, *range(1, rank - 1))
    move = f"{NATIVE_PREFIX}transpose", {"axes": attribute_text(axes), "out_type": moved.storage}
    return [*first, move, *backend.steps(moved, want)]


def on_channels_last(
    site: Site, name: str, images: tuple[int, ...], **settings: object
) -> Lowering:
    """By an operator of mxamp's that takes the operands at `images` with their channels last."""
    is_low = site.role is not None and all(site.operands[i].dtype == BFLOAT16 for i in images)
    output, reason = (REAL, FOLLOWS) if is_low else (WIDE, "its input is not in low precision")
    lowering = site.native(name, output, reason, (), **settings)
    return lowering._replace(takes_channels_last=images, is_channels_last=True)


@rule("Pooling")
def _pooling_of_channels_last(site: Site) -> Lowering | None:
    kind, convention = site.attrs.get("pool_type", "max"), site.attrs.get("pooling_convention")
    is_fit = site.operands[0].is_channels_last and site.is_channels_first
    if not (is_fit and kind in ("max", "avg") and site.can_be_native()):
        return None
    if site.flag("global_pool"):
        return on_channels_last(site, "pooling", (0,), averages=kind == "avg")
    extents, overhangs = site.shapes[0][2:], convention == "full"
    kernel = site.numbers("kernel")
    stride = site.numbers("stride") or [1] * len(kernel)
    pad = site.numbers("pad") or [0] * len(kernel)
    # MXNet's own kernels disagree on a window that holds padding alone, and on a partial average.
    has_empty_window = any(
        p >= k or (overhangs and -((k - n - 2 * p) // s) * s >= n + p)
        for n, k, s, p in zip(extents, kernel, stride, pad)
    )
    if has_empty_window or convention == "same" or (overhangs and kind == "avg"):
        return None
    counts_padding = not site.has("count_include_pad") or site.flag("count_include_pad")
    window = {"kernel": tuple(kernel), "stride": tuple(stride), "pad": tuple(pad)}
    settings = {"averages": kind == "avg", "count_include_pad": counts_padding, **window}
    return on_channels_last(site, "pooling", (0,), overhangs=overhangs, **settings)


@rule("Pooling")
@rule("Pooling", on=Platform.SAVED)
def _pooling(site: Site) -> Lowering | None:
    kind = site.attrs.get("pool_type", "max")
    is_valid = site.attrs.get("pooling_convention", "valid") == "valid"
    has_kernel = (kind == "max" or (kind == "avg" and is_valid)) and site.numbers("kernel")
    return followed(site) if has_kernel and site.is_channels_first and fills_blocks(site) else None


@rule("Concat")
def _concat_of_channels_last(site: Site) -> Lowering | None:
    is_fit = int(site.attrs.get("dim", 1)) == 1 and any(x.is_channels_last for x in site.operands)
    if not (is_fit and site.can_be_native()):
        return None
    return on_channels_last(site, "concat", tuple(range(len(site.operands))))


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
    if SPLITTING in site.attrs:
        return None  # it ends a shuffle, which has a rule of its own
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
    return as_program(site, REAL, FOLLOWS) if site.call.in_graph and _stays_low(site) else None


def _stays_low(site: Site) -> bool:
    return site.role is Role.FOLLOW and site.reads_bfloat16


def _moved(site: Site, name: str, **settings: object) -> Lowering | None:
    if _stays_low(site):
        return site.native(name, REAL, FOLLOWS, (), **settings)
    data = site.operands[0]
    if data.size >= 8 * MIN_VALUES and not data.has_fixed_shape:
        return site.native(name, WIDE, "mxamp's kernel is faster than MXNet's", (), **settings)
    return None
