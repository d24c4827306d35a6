"""How far an output is from the original's, in a way that no large value can hide.

One norm over all samples is dominated by the largest: a sample with a missing-value code, an offset
that all scores share, a mask of 1e9. So each sample is judged alone, against the part that varies.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy

# The original's values and the other model's, for one batch.
Pair = tuple[numpy.ndarray, numpy.ndarray]

_FLOAT32_NOISE = 2.0**-20  # the relative difference that another order of summing can make
_SAME_ANSWER = 2.0**-16  # the relative difference that it can make between two copies of a sample
_SMALLEST_MASK = 50.0
_MASK_GAP = 10.0  # a mask is at least this many times as large as the values beside it
_FEW_VALUES = 4  # in a shorter row, all values can be close to each other by chance
# A network whose outputs hardly depend on its input would otherwise fail for ordinary rounding.
_WEIGHT_OF_RESPONSE = 0.1


class _Rows(NamedTuple):
    """One batch with a row for each sample. Only the places in `counted` take part."""

    values: numpy.ndarray
    differences: numpy.ndarray
    counted: numpy.ndarray

    def mean(self, values: numpy.ndarray) -> numpy.ndarray:
        return values.sum(axis=1, where=self.counted) / self.counted.sum(axis=1).clip(1)

    def size(self, values: numpy.ndarray) -> numpy.ndarray:
        return numpy.sqrt(self.mean(values**2))


def relative_l2(pairs: Iterable[Pair]) -> float:
    """The plain distance over all samples. Beside an original of all zeros it is absolute."""
    error = norm = 0.0
    for pair in pairs:
        if not _is_comparable(*pair):
            return math.inf
        original, other = _finite_parts(*pair)
        error, norm = error + ((original - other) ** 2).sum(), norm + (original**2).sum()
    return math.sqrt(error / (norm or 1))


def worst_sample_error(
    pairs: Sequence[Pair], sample_axis: int = 0, are_copies: bool = False
) -> float:
    """The largest error of any sample. A new NaN or infinity, or another shape, is infinite.

    If the samples `are_copies` of one, what varies between them is noise, and is no yardstick.
    """
    if not all(_is_comparable(*pair) for pair in pairs):
        return math.inf
    batches = [_rows(*pair, sample_axis) for pair in pairs if pair[0].size]
    if not batches:
        return 0.0
    errors = (_against_spread(each, are_copies) for each in _with_fewer_masks(batches))
    return max(*errors, 0.0 if are_copies else _WEIGHT_OF_RESPONSE * _response_error(batches))


def changed_pick_error(pairs: Sequence[Pair], class_axis: int) -> float:
    """The largest lead that the original's pick had where it was lost, over the scores' range."""
    if not all(_is_comparable(*pair) for pair in pairs):
        return math.inf
    leads, ranges = [], []
    for pair in (pair for pair in pairs if pair[0].size):
        classes = pair[0].shape[class_axis]
        original, other = (numpy.moveaxis(x, class_axis, -1).reshape(-1, classes) for x in pair)
        picks = numpy.stack([original.argmax(axis=1), other.argmax(axis=1)], axis=1)
        *_, (rows,) = _with_fewer_masks([_rows(original, other, 0)])
        first, second = numpy.take_along_axis(rows.values, picks, axis=1).T
        leads.append((first - second - _FLOAT32_NOISE * abs(first)).clip(0))
        highest = rows.values.max(axis=1, where=rows.counted, initial=-math.inf)
        ranges.append(highest - rows.values.min(axis=1, where=rows.counted, initial=math.inf))
    if not leads:
        return 0.0
    return _worst_ratio(
        numpy.concatenate(leads), numpy.concatenate(ranges).clip(0), _usual_share(classes)
    )


def _is_comparable(original: numpy.ndarray, other: numpy.ndarray) -> bool:
    if original.shape != other.shape:
        return False
    is_finite = numpy.isfinite(original)
    return numpy.array_equal(is_finite, numpy.isfinite(other)) and numpy.array_equal(
        original[~is_finite], other[~is_finite], equal_nan=original.dtype.kind == "f"
    )


def _finite_parts(original: numpy.ndarray, other: numpy.ndarray) -> Pair:
    is_finite = numpy.isfinite(original)
    first, second = (numpy.where(is_finite, x, 0).astype(float) for x in (original, other))
    return first, second


def _rows(original: numpy.ndarray, other: numpy.ndarray, sample_axis: int) -> _Rows:
    noise = _FLOAT32_NOISE * (original.dtype.kind == "f")
    original, other = (numpy.atleast_1d(x).swapaxes(0, sample_axis) for x in (original, other))
    original, other = (x.reshape(len(x), -1) for x in (original, other))
    values, others = _finite_parts(original, other)
    slack = noise * abs(values)
    differences = others - values
    return _Rows(values, differences - differences.clip(-slack, slack), numpy.isfinite(original))


def _with_fewer_masks(batches: list[_Rows]) -> Iterator[list[_Rows]]:
    """The batches, and then again without the values that dwarf the rest of their row."""
    while True:
        yield batches
        masks = list(map(_masks, batches))
        if not any(each.any() for each in masks):
            return
        batches = [rows._replace(counted=rows.counted & ~x) for rows, x in zip(batches, masks)]


def _masks(rows: _Rows) -> numpy.ndarray:
    sizes = abs(rows.values) * rows.counted
    largest = sizes.max(axis=1, keepdims=True)
    is_huge = sizes > largest / 4  # two or three masks may have been added up
    smallest = sizes.min(axis=1, keepdims=True, where=is_huge, initial=math.inf)
    rest = sizes.max(axis=1, keepdims=True, where=~is_huge, initial=0)
    return is_huge & (smallest >= _SMALLEST_MASK) & (rest > 0) & (rest * _MASK_GAP < smallest)


def _against_spread(batches: Sequence[_Rows], are_copies: bool) -> float:
    """Each row's error over its spread. Rows of one value are held against each other."""
    errors = numpy.concatenate([rows.size(rows.differences) for rows in batches])
    levels = numpy.concatenate([rows.mean(rows.values) for rows in batches])
    spreads = numpy.concatenate([x.size(x.values - x.mean(x.values)[:, None]) for x in batches])
    width = int(numpy.median(numpy.concatenate([rows.counted.sum(axis=1) for rows in batches])))
    spreads *= spreads > _FLOAT32_NOISE * abs(levels)
    if spreads.any():
        return _worst_ratio(errors, spreads, _usual_share(width))
    distances = abs(levels - numpy.median(levels))
    distances *= (distances > _SAME_ANSWER * abs(levels)) & (not are_copies)
    return _worst_ratio(errors, distances if distances.any() else abs(levels), _usual_share(1))


def _response_error(batches: Sequence[_Rows]) -> float:
    """The error in what differs from sample to sample, which an offset for each place can hide."""
    alike = [rows for rows in batches if rows.values.shape[1] == batches[0].values.shape[1]]
    rows = _Rows(*map(numpy.concatenate, zip(*alike)))
    responses, errors = (rows.size(x - numpy.median(x, axis=0)) for x in rows[:2])
    responses *= responses > _SAME_ANSWER * rows.size(rows.values)
    # The upper quartile, since samples that are nearly alike say little about the response.
    return _worst_ratio(errors, responses, 0.75) if responses.any() else 0.0


def _usual_share(width: int) -> float:
    return 0.25 if width >= _FEW_VALUES else 0.5


def _worst_ratio(errors: numpy.ndarray, scales: numpy.ndarray, quantile: float) -> float:
    """A scale that is unusually small, as that of an empty picture, is raised to this quantile."""
    if not scales.any():
        return float(errors.max())
    usual = numpy.quantile(scales[scales > 0], quantile)
    return float((errors / numpy.maximum(scales, usual)).max())
