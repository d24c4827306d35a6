"""Region proposals, and pooling over regions."""

from __future__ import annotations

import math

from mxamp.export.operation import Operation
from mxamp.export.operators.detection import grid, halves, to_corners
from mxamp.export.registry import translates

import numpy


def _base_anchors(op: Operation) -> numpy.ndarray:
    stride, anchors = op.integer("feature_stride"), []
    for ratio in op.numbers("ratios"):
        width = math.floor(math.sqrt(math.floor(stride * stride / ratio)) + 0.5)
        height = math.floor(width * ratio + 0.5)
        for scale in op.numbers("scales"):
            half = (numpy.array([width, height]) * scale - 1) / 2
            anchors.append(numpy.concatenate([-half, half]) + (stride - 1) / 2)
    return op.typed(anchors)


def _scored_boxes(op: Operation) -> tuple[str, str]:
    """Every anchor's box and score. Sides count pixels, so both ends belong to a box."""
    scores, deltas, info = op.inputs
    base, stride, places = _base_anchors(op), float(op.integer("feature_stride")), grid(op)
    anchors = op("Add", op("Mul", op("Tile", places, [1, 1, 2]), stride), base)
    deltas = op.reshape(op("Transpose", deltas, perm=[0, 2, 3, 1]), -1, len(base), 4)
    scores = op("Transpose", op.part(scores, 1, len(base)), perm=[0, 2, 3, 1])
    if op.flag("iou_loss"):
        boxes = op("Add", anchors, deltas)
    else:
        (low, high), (shift, growth) = halves(op, anchors), halves(op, deltas)
        sides = op("Add", op("Sub", high, low), 1.0)
        centres = op("Add", op("Mul", shift, sides), op("Mul", op("Add", low, high), 0.5))
        boxes = to_corners(op, centres, op("Sub", op("Mul", op("Exp", growth), sides), 1.0))
    info = op.reshape(info, -1)
    boxes = op("Max", op("Min", boxes, op("Sub", op("Gather", info, [1, 0, 1, 0]), 1.0)), 0.0)
    inside = op("Floor", op("Div", op("Gather", info, [1, 0]), stride))
    least = op("Mul", op("Gather", info, 2), op.number("rpn_min_size"))

    def either(flags: str) -> str:
        return op("Or", *halves(op, flags))

    low, high = halves(op, boxes)
    is_small = either(op("Less", op("Add", op("Sub", high, low), 1.0), least))
    grown = op("Add", boxes, op("Mul", least, op.typed([-0.5, -0.5, 0.5, 0.5])))
    is_void = op("Or", is_small, either(op("GreaterOrEqual", places, inside)))
    scores = op("Where", is_void, -1.0, op.reshape(scores, -1, len(base), 1))
    return op.reshape(op("Where", is_small, grown, boxes), -1, 4), op.reshape(scores, -1)


@translates("_contrib_Proposal", several_outputs=True)
def proposal(op: Operation) -> list[str]:
    op.pinned(0)  # MXNet takes one picture at a time
    return _proposals(op)


@translates("_contrib_MultiProposal", several_outputs=True)
def proposals_of_a_batch(op: Operation) -> list[str]:
    numbers = op.cast(op.count_to(op.extent(0)))

    def of_one_picture(number: str, *inputs: str) -> list[str]:
        op.inputs = [op.unsqueezed(x, 0) for x in inputs]
        regions, scores = _proposals(op)
        return [op("Add", regions, op("Mul", number, op.typed([1, 0, 0, 0, 0]))), scores]

    inputs = [numbers, *op.inputs]
    body = op.subgraph([op.dtype] * 4, [op.dtype] * 2, of_one_picture)
    regions, scores = op.several(2, "Scan", *inputs, body=body, num_scan_inputs=4)
    return [op.reshape(regions, -1, 5), op.reshape(scores, -1, 1)]


def _proposals(op: Operation) -> list[str]:
    op.without_effect("output_score")
    boxes, scores = _scored_boxes(op)
    limit, wanted = op.integer("rpn_pre_nms_top_n"), op.integer("rpn_post_nms_top_n")
    count = op("Min", op("Shape", scores), [limit if limit > 0 else 2**31 - 1])
    scores, order = op.several(2, "TopK", scores, count)
    boxes = op("Gather", boxes, order)
    areas = op.reshape(op("Add", boxes, op.typed([0, 0, 1, 1])), 1, -1, 4)
    ranks = op.reshape(op.cast(op("Sub", count, op.count_to(count))), 1, 1, -1)
    chosen = op("NonMaxSuppression", areas, ranks, [wanted], op.typed([op.number("threshold")]))
    chosen = op("Gather", chosen, 2, axis=1)
    # Too few are repeated in turn.
    chosen = op("Gather", chosen, op("Mod", op.count_to(op.vector(wanted)), op("Shape", chosen)))
    regions = op("Pad", op("Gather", boxes, chosen), [0, 1, 0, 0])
    return [op.reshape(regions, wanted, 5), op.reshape(op("Gather", scores, chosen), wanted, 1)]


def _pictures(op: Operation) -> tuple[str, str]:
    """Each region's picture, made valid, and a mask of the regions for which it was."""
    given = op.cast(op("Gather", op.inputs[1], 0, axis=1), "int64")
    valid = op("Clip", given, 0, op("Squeeze", op("Sub", op.extent(0), 1)))
    return valid, op.along(op("Equal", given, valid), 0, 4)


@translates("ROIPooling")
def roi_pooling(op: Operation) -> str:
    pictures, is_valid = _pictures(op)
    numbers = op("Unsqueeze", op.cast(pictures), [1])
    regions = op("Concat", numbers, op.part(op.inputs[1], 1, 1), axis=1)
    size, scale = op.integers("pooled_size"), op.number("spatial_scale")
    y = op("MaxRoiPool", op.x, regions, pooled_shape=size, spatial_scale=scale)
    return op("Where", is_valid, y, 0.0)


@translates("_contrib_ROIAlign")
def roi_align(op: Operation) -> str:
    (pictures, is_valid), (height, width) = _pictures(op), op.integers("pooled_size")
    y = op(
        "RoiAlign",
        op.x,
        op.part(op.inputs[1], 1, 1),
        pictures,
        output_height=height,
        output_width=width,
        spatial_scale=op.number("spatial_scale"),
        sampling_ratio=max(op.integer("sample_ratio"), 0),
        coordinate_transformation_mode="half_pixel" if op.flag("aligned") else "output_half_pixel",
    )
    if op.flag("position_sensitive"):  # each bin has channels of its own
        bins = height * width
        diagonal = op("Gather", op.reshape(y, 0, -1, bins**2), range(0, bins**2, bins + 1), axis=2)
        y = op.reshape(diagonal, 0, 0, height, width)
    return op("Where", is_valid, y, 0.0)
