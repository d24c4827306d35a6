"""Cases for warping, Gluon's transforms, patches and position-sensitive pooling."""

import math

import numpy as np
from export.detection_cases import corners, proposal
from export.draws import case


def windows(r, size):
    """A geometry, and the size of the map that it makes."""
    kernel, stride, dilate, pad = r.ints(2, 1, 3), r.ints(2, 1, 2), r.ints(2, 1, 2), r.ints(2, 0, 2)
    spans = zip(size, kernel, stride, dilate, pad)
    out = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, d, p in spans]
    return {"kernel": kernel, "stride": stride, "dilate": dilate, "pad": pad}, out


@case("_contrib_DeformableConvolution _contrib_ModulatedDeformableConvolution")
def deformable(r, op):
    size, batch, groups, parts = r.ints(2, 5, 8), r.int(1, 2), r.maybe(2), r.maybe(2)
    attrs, out = windows(r, size)
    attrs.update(num_filter=6, num_group=groups, num_deformable_group=parts, no_bias=r.flag())
    taps = math.prod(attrs["kernel"]) * (parts or 1)
    inputs = [r.normal(batch, 4, *size), r.normal(batch, 2 * taps, *out) * 2]
    if "Modulated" in op:
        inputs.append(r.uniform(0, 1, batch, taps, *out))
        attrs["im2col_step"] = r.maybe(1)
    weights = [r.weight(6, 4 // (groups or 1), *attrs["kernel"]), r.weight(6)]
    return inputs + weights[: 1 if attrs["no_bias"] else 2], attrs


@case("BilinearSampler")
def sampler(r, op):
    return [r.normal(2, 3, *r.ints(2, 1, 6)), r.normal(2, 2, *r.ints(2, 1, 5))], {}


@case("GridGenerator SpatialTransformer")
def transformer(r, op):
    attrs = {"transform_type": "affine", "target_shape": r.ints(2, 2, 6)}
    if op == "SpatialTransformer":
        return [r.normal(2, 3, 5, 6), r.normal(2, 6)], {**attrs, "sampler_type": "bilinear"}
    flow = [r.normal(3, 2, *r.ints(2, 2, 5))], {"transform_type": "warp"}
    return r.pick(flow, ([r.normal(3, 6)], attrs))


@case("Correlation")
def correlation(r, op):
    attrs = {"kernel_size": r.maybe(3), "max_displacement": r.maybe(2, 3), "pad_size": r.maybe(2)}
    attrs.update(stride1=r.maybe(2), stride2=r.maybe(2), is_multiply=r.flag())
    shape = (2, 3, *r.ints(2, 9, 11))
    return [r.normal(*shape), r.normal(*shape)], attrs


@case("im2col col2im")
def patches(r, op):
    size = r.ints(2, 5, 8)
    attrs, out = windows(r, size)
    if op == "im2col":
        return [r.normal(2, 3, *size)], attrs
    columns = r.normal(2, 3 * math.prod(attrs["kernel"]), math.prod(out))
    return [columns], {**attrs, "output_size": size}


def pictures(r):
    return r.whole(0, 255, *r.pick((), (2,)), *r.ints(2, 5, 9), r.pick(1, 3))


@case("_image_to_tensor")
def to_tensor(r, op):
    return [pictures(r).astype(r.pick("uint8", "float32"))], {}


@case("_image_normalize")
def normalize(r, op):
    attrs = {"mean": r.pick((0.4,), (0.1, 0.5, 0.7)), "std": r.pick((2,), (0.2, 0.3, 0.4))}
    return [r.normal(*r.pick((), (2,)), 3, 4, 5)], attrs


@case("_image_resize")
def resize(r, op):
    attrs = {"size": r.ints(r.int(1, 2), 3, 12), "keep_ratio": r.flag(), "interp": r.maybe(0, 2)}
    return [pictures(r)], attrs


@case("_image_crop")
def crop(r, op):
    return [pictures(r)], {"x": r.int(0, 2), "y": r.int(0, 2), "width": 3, "height": 2}


@case("_image_flip_left_right _image_flip_top_bottom")
def flip(r, op):
    return [r.normal(4, 5, 3)], {}


@case("_contrib_box_iou")
def box_iou(r, op):
    return [corners(r, *r.shape(1, 2)), corners(r, *r.shape(1, 2))], {"format": r.maybe("center")}


@case("_contrib_MultiProposal")
def proposals(r, op):
    (scores, deltas, info), attrs = proposal(r, op)
    pairs = (scores, scores[..., ::-1]), (deltas, -deltas), (info, info)
    return [np.concatenate(pair) for pair in pairs], attrs


@case("_contrib_PSROIPooling _contrib_DeformablePSROIPooling")
def score_maps(r, op):
    bins, groups, count, scale = r.int(1, 4), r.int(1, 3), r.int(1, 4), r.pick(1, 0.37)
    attrs = {"spatial_scale": scale, "output_dim": 4, "pooled_size": bins, "group_size": groups}
    rois = np.concatenate([r.whole(0, 1, count, 1), corners(r, count, scale=10 / scale)], axis=1)
    inputs = [r.normal(2, 4 * groups**2, 9, 10), rois]
    if "Deformable" in op:
        attrs.update(part_size=r.maybe(2), sample_per_part=r.maybe(3), trans_std=r.maybe(0.1))
        attrs["no_trans"], parts = r.flag(), attrs["part_size"] or bins
        inputs += [] if attrs["no_trans"] else [r.normal(count, r.pick(2, 4), parts, parts)]
    return inputs, attrs
