"""Anchors, box decoding and non-maximum suppression, with MXNet's fixed-size results."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mxamp.export.operation import Operation
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported

import numpy


def to_corners(op: Operation, centres: str, sizes: str) -> str:
    half = op("Mul", sizes, 0.5)
    return op("Concat", op("Sub", centres, half), op("Add", centres, half), axis=-1)


def halves(op: Operation, boxes: str) -> list[str]:
    return op.several(2, "Split", boxes, axis=-1)


def _to_centres(op: Operation, boxes: str) -> list[str]:
    low, high = halves(op, boxes)
    return [op("Mul", op("Add", low, high), 0.5), op("Sub", high, low)]


def _rows(op: Operation, table: str, order: str) -> str:
    """From (batch, rows, ...), the rows that `order` names for each picture."""
    return op("GatherND", table, op("Unsqueeze", order, [2]), batch_dims=1)


def _flagged_first(op: Operation, flags: str) -> tuple[str, str]:
    """The stable order that puts the flagged rows first, and the flags in that order."""
    count = op("Shape", flags, start=1)
    ordered, order = op.several(2, "TopK", op.cast(flags, "float32"), count, axis=1)
    return order, op.cast(ordered, "bool")


def _best(op: Operation, scores: str, is_valid: str, limit: int) -> tuple[str, str]:
    """The order of at most `limit` rows by score, and which of those are valid."""
    count = op("Shape", scores, start=1)
    count = op("Min", count, [limit]) if limit > 0 else count
    _, order = op.several(2, "TopK", op("Where", is_valid, scores, -math.inf), count, axis=1)
    return order, op("GatherElements", is_valid, order, axis=1)


def _survivors(op: Operation, boxes: str, is_valid: str, ids: str | None, overlap: float) -> str:
    """For corner boxes of shape (batch, rows, 4), best first: which are not suppressed."""
    low, high = halves(op, boxes)
    # ONNX turns an inverted box the right way round; in MXNet it overlaps nothing.
    boxes = op.cast(op("Concat", low, op("Max", low, high), axis=-1), "float32")
    count = op("Shape", boxes, start=1, end=2)
    # Ranks take the place of scores, so that ties keep their order.
    ranks = op.cast(op("Sub", count, op.count_to(count)), "float32")
    takes_part = op("Unsqueeze", is_valid, [1])
    if ids is not None:
        ids = op.cast(ids, "int64")
        classes = op.reshape(op("Unique", op.reshape(ids, -1)), -1, 1)
        takes_part = op("And", takes_part, op("Equal", op("Unsqueeze", ids, [1]), classes))
    scores = op("Mul", op.cast(takes_part, "float32"), ranks)
    limits = (op.typed([value], "float32") for value in (min(overlap, 1), 0.5))
    chosen = op("NonMaxSuppression", boxes, scores, count, *limits)
    places = op("Gather", chosen, [0, 2], axis=1)
    ones = op("Expand", 1, op("Shape", places, end=1))
    return op.cast(op("ScatterND", op("Expand", 0, op("Shape", is_valid)), places, ones), "bool")


def _where_rows(op: Operation, flags: str, rows: str) -> str:
    return op("Where", op("Unsqueeze", flags, [2]), rows, -1.0)


@translates("_contrib_box_nms")
def box_nms(op: Operation) -> str:
    start, id_index, limit = map(op.integer, ("coord_start", "id_index", "topk"))
    overlap, floor = op.number("overlap_thresh"), op.number("valid_thresh")
    score_index, background = op.integer("score_index"), op.integer("background_id")
    is_forced, source, target = (
        op.flag("force_suppress"),
        op.text("in_format"),
        op.text("out_format"),
    )
    if limit == 0:
        return op.x
    if overlap < 0:
        raise Unsupported(f"overlap_thresh={overlap}")
    table = op.reshape(op.x, -1, op.extents(op.rank() - 2))
    scores = op("Gather", table, score_index, axis=2)
    is_valid = op("Greater", scores, floor)
    if id_index >= 0:
        is_background = op("Equal", op("Gather", table, id_index, axis=2), float(background))
        is_valid = op("And", is_valid, op("Not", is_background))
    order, is_valid = _best(op, scores, is_valid, limit)
    rows = _rows(op, table, order)
    boxes = op.part(rows, 2, start, start + 4)
    corners = to_corners(op, *halves(op, boxes)) if source == "center" else boxes
    ids = None if is_forced or id_index < 0 else op("Gather", rows, id_index, axis=2)
    order, is_kept = _flagged_first(op, _survivors(op, corners, is_valid, ids, overlap))
    if source != target:
        moved = corners if source == "center" else op("Concat", *_to_centres(op, boxes), axis=2)
        # MXNet takes a box that starts below zero for an empty row, and leaves it.
        moved = op("Where", op("Less", op.part(boxes, 2, 0, 1), 0.0), boxes, moved)
        rows = op("Concat", op.part(rows, 2, 0, start), moved, op.part(rows, 2, start + 4), axis=2)
    rows = _where_rows(op, is_kept, _rows(op, rows, order))
    missing = op("Sub", op.extent(-2), op("Shape", rows, start=1, end=2))
    return op("Reshape", op("Pad", rows, op.vector(0, 0, 0, 0, missing, 0), -1.0), op.extents())


def _decoded(op: Operation, offsets: str, anchors: Sequence[str], limit: float = 0) -> str:
    """Corner boxes, from scaled offsets and the anchors' centres and sizes."""
    (shift, growth), (centres, sizes) = halves(op, offsets), anchors
    growth = op("Min", growth, limit) if limit > 0 else growth
    centres = op("Add", op("Mul", shift, sizes), centres)
    return to_corners(op, centres, op("Mul", op("Exp", growth), sizes))


@translates("_contrib_box_decode")
def box_decode(op: Operation) -> str:
    offsets = op("Mul", op.x, op.typed([op.number(f"std{i}") for i in range(4)]))
    split = _to_centres if op.text("format") == "corner" else halves
    return _decoded(op, offsets, split(op, op.inputs[1]), op.number("clip"))


@translates("_contrib_MultiBoxDetection", background_id=("0",))
def multibox_detection(op: Operation) -> str:
    """Rows of class, score and box. A suppressed row keeps all but its class."""
    overlap, limit = op.number("nms_threshold"), op.integer("nms_topk")
    is_forced = op.flag("force_suppress")
    offsets = op("Mul", op.reshape(op.inputs[1], 0, -1, 4), op.typed(op.numbers("variances")))
    boxes = _decoded(op, offsets, _to_centres(op, op.inputs[2]))
    boxes = op("Clip", boxes, 0.0, 1.0) if op.flag("clip") else boxes
    foreground = op("Transpose", op.part(op.x, 1, 1), perm=[0, 2, 1])
    scores, ids = op("ReduceMax", foreground, axes=[2]), op.cast(op("ArgMax", foreground, axis=2))
    table, scores = op("Concat", ids, scores, boxes, axis=2), op("Squeeze", scores, [2])
    is_valid = op("GreaterOrEqual", scores, op.number("threshold"))
    order, is_filled = _flagged_first(op, is_valid)
    unsorted = _where_rows(op, is_filled, _rows(op, table, order))
    if not 0 < overlap <= 1:
        return unsorted
    order, is_valid = _best(op, scores, is_valid, limit)
    rows = _where_rows(op, is_valid, _rows(op, table, order))
    classes = None if is_forced else op("Gather", rows, 0, axis=2)
    below = float(numpy.nextafter(numpy.float32(overlap), numpy.float32(0)))  # equal suppresses
    is_kept = _survivors(op, op.part(rows, 2, 2), is_valid, classes, below)
    # Past `nms_topk`, MXNet leaves the rows as they were before it sorted.
    rest = op.part(unsorted, 1, op("Shape", rows, start=1, end=2))
    ids = _where_rows(op, is_kept, op.part(rows, 2, 0, 1))
    ids = op("Pad", ids, op.vector(0, 0, 0, 0, op("Shape", rest, start=1, end=2), 0), -1.0)
    return op("Concat", ids, op.part(op("Concat", rows, rest, axis=1), 2, 1), axis=2)


@translates("_contrib_box_iou")
def box_iou(op: Operation) -> str:
    """Of each box of the first input with each of the second."""
    boxes = [op.unsqueezed(op.x, *range(-op.rank(1), -1)), op.inputs[1]]
    if op.text("format") == "center":
        boxes = [to_corners(op, *halves(op, each)) for each in boxes]

    def area(low: str, high: str) -> str:
        return op("ReduceProd", op("Max", op("Sub", high, low), 0.0), axes=[-1], keepdims=0)

    first, second = (halves(op, each) for each in boxes)
    shared = area(op("Max", first[0], second[0]), op("Min", first[1], second[1]))
    union = op("Sub", op("Add", area(*first), area(*second)), shared)
    return op("Where", op("Greater", shared, 0.0), op("Div", shared, union), 0.0)


def grid(op: Operation, operand: int = 0, dtype: str | None = None) -> str:
    """The (x, y) of each place in an input's map, row by row: shape (places, 1, 2)."""
    axes = (op.count_to(op.extent(axis, operand), axis - 2, 3) for axis in (3, 2))
    planes = (op("Expand", each, op.vector(op.extents(2, 4, operand), 1)) for each in axes)
    return op.cast(op.reshape(op("Concat", *planes, axis=2), -1, 1, 2), dtype)


@translates("_contrib_MultiBoxPrior")
def multibox_prior(op: Operation) -> str:
    sizes, roots = op.numbers("sizes"), [math.sqrt(ratio) for ratio in op.numbers("ratios")]
    pairs = [(size, roots[0]) for size in sizes] + [(sizes[0], root) for root in roots[1:]]
    extents = op.cast(op.vector(op.extent(3), op.extent(2)))
    steps = op.numbers("steps")[::-1]
    step = op.value(op.typed(steps)) if min(steps) > 0 else op("Reciprocal", extents)
    centres = op("Mul", op("Add", grid(op), op.typed(op.numbers("offsets")[::-1])), step)
    aspect = op("Div", op.cast(op.extent(2)), extents)  # of widths alone, since it is (h / w, 1)
    sides = op("Mul", op.typed([(size * root, size / root) for size, root in pairs]), aspect)
    boxes = op.reshape(to_corners(op, centres, sides), 1, -1, 4)
    return op("Clip", boxes, 0.0, 1.0) if op.flag("clip") else boxes
