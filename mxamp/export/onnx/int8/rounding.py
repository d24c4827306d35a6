"""Rounding a convolution's weights so that their errors cancel, which is the idea of SQuant.

Neighbouring pixels are alike, and after a ReLU all channels are positive. So what harms the output
most is the sum of the errors in a kernel and in a filter, and not each error alone.
"""

from __future__ import annotations

import numpy


def balanced(weight: numpy.ndarray, steps: int) -> numpy.ndarray:
    """Each filter on a grid that has `steps` up to its largest value, which a quantizer keeps."""
    kernels = weight.reshape(*weight.shape[:2], -1).astype(float)
    scales = abs(kernels).max(axis=(1, 2), keepdims=True) / steps
    exact = kernels / numpy.where(scales > 0, scales, 1)
    rounded = numpy.rint(exact)
    rounded += _corrections(exact - rounded)
    # In a kernel that has to make up for its filter, the value that is furthest off moves.
    moves = _corrections((exact - rounded).sum(axis=2))[..., None]
    places = ((exact - rounded) * moves).argmax(axis=2)[..., None]
    rounded += moves * (numpy.arange(exact.shape[2]) == places)
    return (rounded * scales).reshape(weight.shape).astype(weight.dtype)


def _corrections(errors: numpy.ndarray) -> numpy.ndarray:
    """A step for the largest errors of each row, so that the row's sum is at most half a step."""
    excess = numpy.rint(errors.sum(axis=-1, keepdims=True))
    sign = numpy.sign(excess)
    ranks = (-errors * sign).argsort(axis=-1).argsort(axis=-1)
    return sign * (ranks < abs(excess))
