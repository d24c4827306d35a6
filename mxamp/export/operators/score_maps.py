"""Position-sensitive pooling over regions, as in R-FCN: each bin reads a channel of its own.

Values here have the axes (region, output channel, bin row, bin column).
"""

from __future__ import annotations

from mxamp.export.operation import Operation
from mxamp.export.operators.elementwise import round_half_away
from mxamp.export.registry import translates

import numpy


def _bins(op: Operation, shift: float) -> list[tuple[str, str, str]]:
    """For rows and then for columns: the region's start and size, and the size of one bin."""
    corners = round_half_away(op, op.part(op.inputs[1], 1, 1))
    corners = op("Mul", op("Add", corners, op.typed([0, 0, 1, 1])), op.number("spatial_scale"))
    parts = op.several(4, "Split", op.reshape(op("Sub", corners, shift), -1, 4, 1, 1), axis=1)
    sizes = [op("Max", op("Sub", parts[i + 2], parts[i]), 0.1) for i in (1, 0)]
    count = float(op.integer("pooled_size"))
    return [(start, size, op("Div", size, count)) for start, size in zip(parts[1::-1], sizes)]


def _numbers(op: Operation, axis: int) -> numpy.ndarray:
    """The numbers of the bins along the rows (0) or the columns (1)."""
    return op.typed(range(op.integer("pooled_size"))).reshape((1, -1) if axis else (-1, 1))


def _planes(op: Operation) -> str:
    """Which of all the pictures' channels each bin reads."""
    count, outputs = op.integer("pooled_size"), op.integer("output_dim")
    groups = op.integer("group_size") or count
    cells = numpy.arange(count, dtype=numpy.int64) * groups // count
    channels = (numpy.arange(outputs)[:, None, None] * groups + cells[:, None]) * groups + cells
    pictures = op.reshape(op.cast(op.part(op.inputs[1], 1, 0, 1), "int64"), -1, 1, 1, 1)
    return op("Add", op("Mul", pictures, op.extent(1)), channels)


def _read(op: Operation, maps: str, planes: str, row: str, column: str) -> str:
    height, width = (op("Shape", maps, start=axis, end=axis + 1) for axis in (2, 3))
    rows = op("Add", op("Mul", planes, height), op.cast(row, "int64"))
    return op(
        "Gather", op.reshape(maps, -1), op("Add", op("Mul", rows, width), op.cast(column, "int64"))
    )


@translates("_contrib_PSROIPooling")
def mean_of_bins(op: Operation) -> str:
    """Four corners of a table of running sums give the sum over any rectangle."""
    sums = op("Pad", op.cast(op.x, "float64"), [0, 0, 1, 1, 0, 0, 0, 0])
    sums, planes, edges = op("CumSum", op("CumSum", sums, 2), 3), _planes(op), []
    for axis, (start, _, size) in enumerate(_bins(op, 0.0)):
        limit = op.cast(op.extent(2 + axis))
        for step, rounding in enumerate(("Floor", "Ceil")):
            edge = op(rounding, op("Add", op("Mul", _numbers(op, axis) + step, size), start))
            edges.append(op("Min", op("Max", edge, 0.0), limit))
    top, bottom, left, right = edges
    upper, lower = (
        op("Sub", _read(op, sums, planes, row, right), _read(op, sums, planes, row, left))
        for row in (top, bottom)
    )
    area = op("Mul", op("Sub", bottom, top), op("Sub", right, left))
    return op("Div", op.cast(op("Sub", lower, upper)), op("Max", area, 1.0))


def _learned_shift(op: Operation, axis: int) -> str:
    """As a share of the region's size. Each class has its own, for a grid of parts."""
    count, outputs = op.integer("pooled_size"), op.integer("output_dim")
    scaled = numpy.arange(count, dtype=numpy.float32) / numpy.float32(count)
    parts = (scaled * numpy.float32(op.integer("part_size") or count)).astype(numpy.int64)
    classes = numpy.arange(outputs, dtype=numpy.int64) // (outputs // (op.pinned(1, 2) // 2))
    op.pinned(2, 2), op.pinned(3, 2)  # MXNet takes them to be `part_size`, and does not check
    shifts = op("Gather", op.inputs[2], 2 * classes + 1 - axis, axis=1)
    shifts = op("Gather", op("Gather", shifts, parts, axis=2), parts, axis=3)
    return op("Mul", shifts, op.number("trans_std"))


@translates("_contrib_DeformablePSROIPooling")
def mean_of_moved_samples(op: Operation) -> str:
    """The samples of a bin lie on two further axes. Those outside the picture do not count."""
    op.without_effect("part_size", "trans_std")  # but with a learned shift, which reads them
    samples, neighbours, inside = op.integer("sample_per_part"), [], []
    for axis, (start, size, step) in enumerate(_bins(op, 0.5)):
        first = op("Add", op("Mul", _numbers(op, axis), step), start)
        if not op.flag("no_trans"):
            first = op("Add", first, op("Mul", _learned_shift(op, axis), size))
        numbers = op.typed(range(samples)).reshape((1, -1) if axis else (-1, 1))
        offsets = op("Mul", numbers, op.unsqueezed(op("Div", step, float(samples)), 4, 5))
        place = op("Add", op.unsqueezed(first, 4, 5), offsets)
        last = op("Sub", op.cast(op.extent(2 + axis)), 1.0)
        clipped = op("Min", op("Max", place, 0.0), last)
        inside.append(op.cast(op("LessOrEqual", op("Abs", op("Sub", place, clipped)), 0.5)))
        share = op("Sub", clipped, op("Floor", clipped))
        neighbours.append(
            [(op("Floor", clipped), op("Sub", 1.0, share)), (op("Ceil", clipped), share)]
        )
    planes, counted = op.unsqueezed(_planes(op), 4, 5), op("Mul", *inside)
    terms = [
        op("Mul", _read(op, op.x, planes, row, column), op("Mul", a, b))
        for row, a in neighbours[0]
        for column, b in neighbours[1]
    ]
    total, count = (
        op("ReduceSum", x, [4, 5], keepdims=0)
        for x in (op("Mul", op("Sum", *terms), counted), counted)
    )
    return op("Div", total, op("Max", count, 1.0))
