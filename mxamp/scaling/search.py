"""Going straight to a loss scale that fits, by reading the gradients' range at a low one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable

from mxamp.numerics.formats import FORMATS
from mxamp.scaling.scaler import LossScaler

_PROBE_SCALE = 2.0**-14  # float16 then holds gradients of up to 1e9


def probe_scale(scaler: LossScaler) -> float:
    return min(max(scaler.min_scale, _PROBE_SCALE), scaler.loss_scale)


def scales_to_try(
    scaler: LossScaler,
    overflowed_at: float,
    largest_at: Callable[[float], float],
    any_worker: Callable[[bool], bool] = bool,
) -> Iterator[float]:
    """The scales that the scaler would back off through, without those that cannot fit.

    `largest_at(scale)` runs a pass and returns its largest scaled gradient. It is called once. A
    gradient inside the model may be larger still, so the caller tries one scale after another.
    """
    probe = probe_scale(scaler)
    scale, largest = overflowed_at, largest_at(probe) / probe
    while scale > scaler.min_scale:
        scale = max(scale * scaler.backoff_factor, scaler.min_scale)
        if scale <= probe or not any_worker(largest * scale >= FORMATS["float16"].overflow):
            yield scale
