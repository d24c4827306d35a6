"""Cases for anchors, suppression and regions."""

import numpy as np
from export.draws import case


def corners(r, *shape, scale=1):
    low = r.uniform(-0.1, 0.5, *shape, 2)
    return scale * np.concatenate([low, low + r.uniform(0.1, 0.6, *shape, 2)], axis=-1)


@case("_contrib_box_nms")
def box_nms(r, op):
    shape = (*r.shape(0, 2), r.int(1, 30))
    ids, boxes = r.whole(-1, 2, *shape, 1), corners(r, *shape)
    scores = r.pick(r.uniform(-0.2, 1, *shape, 1), r.whole(0, 4, *shape, 1) / 4)
    if r.flag():  # some are inverted, as an untrained network gives them
        boxes[..., 2:] -= 0.25
    attrs = {
        "overlap_thresh": r.maybe(0.1, 0.3),
        "valid_thresh": r.maybe(0.25, -1),
        "topk": r.maybe(0, 5, 100),
        "background_id": r.maybe(0),
        "force_suppress": r.flag(),
        "in_format": r.maybe("corner", "center"),
        "out_format": r.maybe("corner", "center"),
    }
    if r.flag():
        attrs.update(coord_start=0, score_index=4, id_index=r.maybe(5))
        return [np.concatenate([boxes, scores, ids, ids + 7], axis=-1)], attrs
    return [np.concatenate([ids, scores, boxes], axis=-1)], {**attrs, "id_index": r.maybe(0, 0)}


@case("_contrib_box_decode")
def box_decode(r, op):
    attrs = {f"std{i}": r.maybe(r.real(0.1, 0.5)) for i in range(4)}
    attrs.update(clip=r.maybe(0.2), format=r.maybe("corner", "center"))
    return [r.normal(2, 7, 4), corners(r, 1, 7)], attrs


@case("_contrib_MultiBoxPrior")
def multibox_prior(r, op):
    attrs = {
        "sizes": r.maybe((0.3,), (0.2, 0.6)),
        "ratios": r.maybe((1, 2), (0.5, 1, 3)),
        "clip": r.flag(),
        "steps": r.maybe((0.1, 0.2)),
        "offsets": r.maybe((0.25, 0.75)),
    }
    return [r.normal(2, 3, *r.ints(2, 1, 5))], attrs


@case("_contrib_MultiBoxDetection")
def multibox_detection(r, op):
    anchors = r.int(1, 30)
    attrs = {
        "clip": r.flag(),
        "threshold": r.maybe(0.6),
        "background_id": r.maybe(0),
        "nms_threshold": r.maybe(0.2, 0),
        "force_suppress": r.flag(),
        "variances": r.maybe((0.2, 0.3, 0.1, 0.4)),
        "nms_topk": r.maybe(5, 100),
    }
    scores = r.uniform(0, 1, 2, r.int(2, 4), anchors)
    return [scores, r.normal(2, 4 * anchors), corners(r, 1, anchors)], attrs


@case("_contrib_Proposal")
def proposal(r, op):
    attrs = {
        "rpn_pre_nms_top_n": r.maybe(20, -1),
        "rpn_post_nms_top_n": r.maybe(5, 15),
        "threshold": r.maybe(0.3),
        "rpn_min_size": r.maybe(2),
        "scales": r.maybe((4, 6)),
        "ratios": r.maybe((0.7, 1.5)),
        "feature_stride": r.maybe(8),
        "output_score": r.flag(),
        "iou_loss": r.flag(),
    }
    count = len(attrs["scales"] or "1234") * len(attrs["ratios"] or "123")
    size, stride = r.ints(2, 6, 8), attrs["feature_stride"] or 16
    # No box is void: those all score -1, and MXNet's sort leaves their order open.
    info = np.array([[size[0] * stride, size[1] * stride, r.real(0.1, 0.3)]], "float32")
    scores = r.generator.permutation(2 * count * size[0] * size[1]).astype("float32") / 1000
    return [scores.reshape(1, -1, *size), r.normal(1, 4 * count, *size) / 20, info], attrs


@case("ROIPooling _contrib_ROIAlign")
def regions(r, op):
    size, count, channels = r.ints(2, 1, 3), r.int(1, 5), 2
    attrs = {"pooled_size": size, "spatial_scale": r.pick(1, 0.5, 0.25)}
    if op != "ROIPooling":
        attrs.update(sample_ratio=r.maybe(1, 2), position_sensitive=r.flag(), aligned=r.flag())
        channels *= size[0] * size[1] if attrs["position_sensitive"] else 1
    boxes = corners(r, count, scale=10 / attrs["spatial_scale"])
    rois = np.concatenate([r.whole(-1, 1, count, 1), boxes], axis=1)
    return [r.normal(2, channels, 9, 10), rois], attrs
