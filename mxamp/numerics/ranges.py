"""How the magnitudes of some values sit in a low-precision format."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TypedDict

from mxamp.numerics.formats import FORMATS

import numpy

_BIAS = 127  # of float32's exponent field
_BLOCK = 2**18  # values at a time, which stay in the cache


class RangeSummary(TypedDict):
    """A `Range` as it stands in a report. Shares are of `count`, zeros included."""

    count: int
    min_abs: float
    max_abs: float
    overflow_share: float
    flush_share: float
    non_finite_share: float
    histogram: dict[str, int]  # the number of values from 2**key up to 2**(key + 1)


class Range:
    """A running summary of float32 values."""

    def __init__(self, dtype: str, arrays: Iterable[numpy.ndarray] = ()) -> None:
        self.format = FORMATS[dtype]
        self.count = self.overflowing = self.flushed = self.non_finite = 0
        self.smallest, self.largest = math.inf, 0.0  # of the finite magnitudes above zero
        self.exponent_counts = numpy.zeros(256, numpy.int64)
        for array in arrays:
            self.add(array)

    def add(self, array: numpy.ndarray) -> None:
        flat = array.reshape(-1)
        self.count += flat.size
        for start in range(0, flat.size, _BLOCK):
            with numpy.errstate(over="ignore"):
                values = numpy.abs(flat[start : start + _BLOCK].astype(numpy.float32, copy=False))
            finite = numpy.isfinite(values)
            self.non_finite += values.size - int(numpy.count_nonzero(finite))
            values = values[finite & (values > 0)]
            if values.size:
                self.smallest = min(self.smallest, float(values.min()))
                self.largest = max(self.largest, float(values.max()))
                self.overflowing += int(numpy.count_nonzero(values >= self.format.overflow))
                self.flushed += int(numpy.count_nonzero(values <= self.format.flush))
                self.exponent_counts += numpy.bincount(
                    values.view(numpy.int32) >> 23, minlength=256
                )

    @classmethod
    def merged(cls, dtype: str, parts: Iterable[Range]) -> Range:
        total = cls(dtype)
        for part in parts:
            total.count += part.count
            total.overflowing += part.overflowing
            total.flushed += part.flushed
            total.non_finite += part.non_finite
            total.smallest = min(total.smallest, part.smallest)
            total.largest = max(total.largest, part.largest)
            total.exponent_counts += part.exponent_counts
        return total

    def rounding_error(self) -> float:
        """The relative L2 error that rounding is expected to cause."""
        if self.overflowing or not self.largest:
            return math.inf if self.overflowing else 0.0
        exponents = numpy.arange(256.0) - _BIAS
        typical = 1.5 * 2**exponents
        spacing = 2 ** (numpy.maximum(exponents, self.format.min_exponent) + 1 - self.format.bits)
        error = numpy.minimum(typical, spacing / math.sqrt(12))
        return math.sqrt((self.exponent_counts @ error**2) / (self.exponent_counts @ typical**2))

    def share_flushed_at(self, scale: float) -> float:
        """The share that would flush to zero after multiplying by a power of two."""
        below = round(math.log2(self.format.flush / scale)) + _BIAS
        return float(self.exponent_counts[: max(below, 0)].sum() / max(self.count, 1))

    def summary(self) -> RangeSummary | None:
        """None if there were no values."""
        if not self.count:
            return None
        return {
            "count": self.count,
            "min_abs": self.smallest if self.largest else 0.0,
            "max_abs": self.largest,
            "overflow_share": self.overflowing / self.count,
            "flush_share": self.flushed / self.count,
            "non_finite_share": self.non_finite / self.count,
            "histogram": {str(i - _BIAS): int(n) for i, n in enumerate(self.exponent_counts) if n},
        }
