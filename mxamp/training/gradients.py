"""The gradients that a Trainer is responsible for, on all of its devices."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import assign, fill_zeros, scaled
from mxamp._mxnet.dtypes import dtype_of
from mxamp._mxnet.gluon import FreshFlags, gradient_arrays, storage_identity, stored_arrays
from mxamp.kernels import scan
from mxamp.kernels.interface import Scan
from mxamp.training.statistics import is_statistic

import numpy

Mask = numpy.ndarray  # one flag for each of `Gradients.params`


class Gradients:
    """Built once, and again only when a parameter is frozen, cast, moved or initialised."""

    def __init__(self, all_params: Sequence[Any]) -> None:
        self._identity = storage_identity(all_params)
        last_place = {id(param): index for index, param in enumerate(all_params)}
        self.indices = [i for i in sorted(last_place.values()) if gradient_arrays(all_params[i])]
        self.params = [all_params[i] for i in self.indices]
        self.names = [param.name for param in self.params]
        # By device, then by parameter.
        self.weights = list(zip(*map(stored_arrays, self.params)))
        self.grads = list(zip(*map(gradient_arrays, self.params)))
        self.accumulating = numpy.array([p.grad_req == "add" for p in self.params], bool)
        self.statistics = [
            (param.name, array)
            for param in all_params
            if param.grad_req == "null" and is_statistic(param.name)
            for array in stored_arrays(param)
        ]
        self._fresh = FreshFlags([weight for device in self.weights for weight in device])
        self._scan: tuple[bytes, Scan] | None = None

    def describes(self, all_params: Sequence[Any]) -> bool:
        return all(map(operator.is_, self._identity, storage_identity(all_params)))

    def fresh(self) -> numpy.ndarray:
        """By device and parameter: whether backward wrote the gradient since the last step."""
        return self._fresh.read().reshape(len(self.weights), len(self.params))

    def set_fresh(self, fresh: numpy.ndarray | bool) -> None:
        shape = (len(self.weights), len(self.params))
        self._fresh.write(numpy.broadcast_to(fresh, shape).ravel().tolist())

    def all_finite(self, mask: Mask, extra: Sequence[NDArray]) -> bool:
        return self._scan_of(mask).all_finite(extra)

    def non_finite(self, mask: Mask) -> Mask:
        found = numpy.zeros(len(self.params), bool)
        chosen = numpy.flatnonzero(mask)
        found[[chosen[i % len(chosen)] for i in self._scan_of(mask).non_finite()]] = True
        return found

    def sum_of_squares(self, mask: Mask) -> float:
        """Of reduced gradients, which are the same on each device."""
        return self._scan_of(mask).sum_of_squares() / max(len(self.grads), 1)

    def multiply(self, fresh: numpy.ndarray, factor: float) -> None:
        with mx.autograd.pause():
            for grad in self._chosen(fresh):
                assign(grad, scaled(grad, factor, dtype_of(grad)))

    def zero(self, chosen: numpy.ndarray) -> None:
        with mx.autograd.pause():
            for grad in self._chosen(chosen):
                fill_zeros(grad)

    def _chosen(self, chosen: numpy.ndarray) -> list[NDArray]:
        by_device = numpy.broadcast_to(chosen, (len(self.grads), len(self.params))).tolist()
        return [grad for pair in zip(self.grads, by_device) for grad in compress(*pair)]

    def _scan_of(self, mask: Mask) -> Scan:
        if self._scan is None or self._scan[0] != mask.tobytes():
            self._scan = mask.tobytes(), scan(self._chosen(mask))
        return self._scan[1]
