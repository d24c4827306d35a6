"""Padding, upsampling and bilinear resizing on a CPU, where MXNet's kernels are scalar loops."""

from __future__ import annotations

import math

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.convolution import on_own_convolution
from mxamp.compiler.rules.defaults import FOLLOWS
from mxamp.compiler.rules.registry import rule
from mxamp.compiler.rules.site import FASTER_IN_FLOAT32, REAL, WIDE, Site

# A result this much larger than its data takes long even if the data is small.
_MIN_VALUES_TO_ENLARGE = 2**8


@rule("Pad", alone=True)
def _pad(site: Site) -> Lowering | None:
    widths, method = site.numbers("pad_width"), site.attrs["mode"]
    if not _gains(site, ranks=(4, 5)) or len(widths) != 2 * len(site.shapes[0]):
        return None
    before, after = widths[4::2], widths[5::2]
    reflects_too_far = method == "reflect" and any(
        max(pair) >= extent for extent, *pair in zip(site.shapes[0][2:], before, after)
    )
    if any(widths[:4]) or min(widths) < 0 or reflects_too_far:
        return None
    constant = float(site.attrs["constant_value"]) if site.has("constant_value") else 0.0
    settings = {"before": tuple(before), "after": tuple(after), "constant": constant}
    return _resampled(site, method, is_exact=constant == 0, **settings)


@rule("UpSampling", alone=True)
def _upsampling(site: Site) -> Lowering | None:
    scale = int(site.attrs["scale"])
    if site.attrs["sample_type"] == "nearest":
        is_fit = len(site.operands) == 1 and _gains(site)
        return _resampled(site, "nearest", is_exact=True, factor=(scale, scale)) if is_fit else None
    # The bilinear kind is a transposed convolution of each channel, by a weight that it is given.
    if not (_gains(site, least=_MIN_VALUES_TO_ENLARGE) and site.can_be_native(multiplies=True)):
        return None
    channels, kernel = site.shapes[0][1], 2 * scale - scale % 2
    if site.numbers("num_filter") != [channels] or site.shapes[1] != (channels, 1, kernel, kernel):
        return None
    window = {"stride": (scale, scale), "pad": (math.ceil((scale - 1) / 2),) * 2}
    gives_last = site.operands[0].is_channels_last
    return on_own_convolution(
        site, "deconvolution", FLOAT32, gives_last, num_group=channels, **window
    )


@rule("_contrib_BilinearResize2D", alone=True)
def _bilinear_resize(site: Site) -> Lowering | None:
    mode, scales = site.attrs.get("mode") or "size", ("scale_height", "scale_width")
    if mode not in ("size", "like") or not _gains(site, least=_MIN_VALUES_TO_ENLARGE):
        return None
    settings: dict[str, object]
    if mode == "like":
        settings = {"like_is_channels_last": site.operands[1].is_channels_last}
    elif not site.has("scale_height"):
        settings = {"size": tuple((site.numbers(key) or [1])[0] for key in ("height", "width"))}
    elif site.has("scale_width") and float(site.attrs["scale_height"]) > 0:
        settings = {key: float(site.attrs[key]) for key in scales}
    else:
        return None
    aligns = not site.has("align_corners") or site.flag("align_corners")
    return _resampled(site, "bilinear", is_exact=False, align_corners=aligns, **settings)


def _gains(site: Site, ranks: tuple[int, ...] = (4,), least: int | None = None) -> bool:
    if not site.can_be_native() or any(len(shape) not in ranks for shape in site.shapes):
        return False
    data = site.operands[0]
    # What is computed from weights alone may be folded, and is not an image.
    if site.call.in_graph and data.has_fixed_shape:
        return False
    is_large = site.has_values_for_native(least) if least else site.has_values_for_native()
    return data.is_channels_last or is_large


def _resampled(site: Site, method: str, is_exact: bool, **settings: object) -> Lowering:
    """Values that are only copied stay in bfloat16 between mxamp's operators on images."""
    is_last = site.operands[0].is_channels_last
    stays_low = is_exact and is_last and site.reads_bfloat16
    output, reason = (REAL, FOLLOWS) if stays_low else (WIDE, FASTER_IN_FLOAT32)
    lowering = site.native(
        "resample", output, reason, (), method=method, channels_last=is_last, **settings
    )
    kept = tuple(i for i, operand in enumerate(site.operands) if operand.is_channels_last)
    return lowering._replace(takes_channels_last=kept, is_channels_last=is_last)
