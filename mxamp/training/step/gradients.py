"""The gradient arrays of a Trainer or Module on all of its devices, each with its loss scale."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from mxamp._mxnet import Context, NDArray, mx
from mxamp._mxnet.arrays import (
    as_nd,
    assign,
    converted,
    fill_zeros,
    is_sparse,
    scaled,
    stored_values,
)
from mxamp._mxnet.dtypes import FLOAT32, LOW, dtype_of
from mxamp._mxnet.operators import call
from mxamp._util.agenda import Action
from mxamp.kernels import kernels_for, scan
from mxamp.kernels.grouping import joined
from mxamp.kernels.interface import Scan
from mxamp.training.step.statistics import Statistics

import numpy

Mask = numpy.ndarray  # one flag for each parameter


class Gradient:
    """One gradient array and the scale that it holds. Trainers that share the array share this."""

    def __init__(self, array: NDArray, accumulates: bool, recorded_name: str | None = None) -> None:
        self.array, self.accumulates = array, accumulates
        self.recorded_name = recorded_name  # of its weight
        self.scale = 1.0
        self.is_current = False  # a backward pass was seen to write it since the last step
        self.is_summed = False  # over devices and workers, perhaps by another Trainer
        self.owners: list[weakref.ref[Any]] = []  # Steppers
        # Under the switch: the last scale at which a pass did not overflow it, and a flag on the
        # device that tells whether the last pass left it finite.
        self.fitted_scale: float | None = None
        self.finite_flag: NDArray | None = None
        self._total: NDArray | None = None  # the float32 sum that a low array is the rounding of
        self._is_adding = False  # the array was zeroed for a pass, and `_total` has the sum so far
        # Under the switch, a float16 array's true values in float32, where they cannot underflow.
        self._copy: NDArray | None = None
        self.is_precise = self._was_precise = False  # the copy is in use; it was in the last step

    def values(self) -> NDArray:
        """What the update is to get. Where the array has been changed, it wins over the copy."""
        if not self.is_precise or self._copy is None:
            return self.array
        if not is_sparse(self._copy):
            kernels_for(self.array.context).adopt_weight(self._copy, as_nd(self.array))
            return self._copy
        rounded = converted(stored_values(self._copy), "float16")
        is_same = numpy.array_equal(rounded.asnumpy(), stored_values(self.array).asnumpy())
        return self._copy if is_same else self.array

    def divided(self, scale: float) -> NDArray:
        """The array over `scale` in float32, plus the sum so far if a pass is adding to one."""
        values = scaled(self.array, 1 / scale, FLOAT32)
        if self._is_adding and self._total is not None:
            call("elemwise_add", values, self._total, out=values)
        return values

    def keep_copy(self, values: NDArray) -> None:
        """Hold these float32 values for the update, and round them into the float16 array."""
        if self._copy is None or is_sparse(values):
            self._copy = values
        else:  # the same array in each step, so that the updater can keep its plan
            assign(self._copy, values)
        assign(self.array, scaled(values, 1.0, "float16"))
        self._total, self._is_adding, self.is_precise = self._copy, False, True

    def drop_copy(self) -> None:
        self._total, self.is_precise, self._was_precise = None, False, False

    def prepare_to_add(self, scale: float) -> bool:
        """Get ready for a backward pass that adds at `scale`. True asks for `finish_adding`."""
        array, dtype = as_nd(self.array), dtype_of(self.array)
        is_low = dtype in LOW and not is_sparse(array) and array.size > 0
        if not (is_low and (self.is_current or scale != self.scale)):
            if scale != self.scale:
                self._hold(scaled(array, scale / self.scale, dtype), scale)
            return False
        if self._total is None:
            self._total = converted(array, FLOAT32)
        else:  # the user may have changed the array since, as with `zero_grad`
            kernels_for(array.context).adopt_weight(self._total, array)
        if scale != self.scale:
            call("_mul_scalar", self._total, scalar=scale / self.scale, out=self._total)
        fill_zeros(array)
        self._is_adding = True
        return True

    def finish_adding(self) -> None:
        if not self._is_adding or self._total is None:
            return
        self._is_adding = False
        array, dtype = as_nd(self.array), dtype_of(self.array)
        kernels = kernels_for(array.context)
        call("elemwise_add", self._total, kernels.convert(array, dtype, FLOAT32), out=self._total)
        kernels.convert(self._total, dtype, dtype, out=array)

    def rescaling(self, scale: float) -> list[Action]:
        if scale == self.scale:
            return []
        values = scaled(self.values(), scale / self.scale, dtype_of(self.array))
        return [partial(self._hold, values, scale)]

    def begin_pass(self, scale: float) -> None:
        self.scale, self.is_current, self.is_summed, self.finite_flag = scale, True, False, None
        if not self._is_adding:
            self.drop_copy()

    def reuse(self) -> None:
        """Make it current again, with the float32 copy that the last step had."""
        self.is_current, self.is_precise = True, self._was_precise

    def forget(self) -> None:
        self.is_current, self.is_summed, self.finite_flag = False, False, None
        self._was_precise |= self.is_precise
        self._total, self.is_precise = None, False

    def _hold(self, values: NDArray, scale: float) -> None:
        assign(self.array, values)
        self.scale = scale
        self.drop_copy()


class Flags(Protocol):
    """For each gradient array, whether it has been written since the last step."""

    def read(self) -> numpy.ndarray: ...
    def write(self, fresh: Iterable[int]) -> None: ...


class Trainable(NamedTuple):
    """One trained parameter. The lists have one item for each device."""

    name: str
    index: int  # type: ignore[assignment]
    weights: Sequence[NDArray]
    gradients: Sequence[Gradient]

    @property
    def is_summed(self) -> bool:
        return all(each.is_summed for each in self.gradients)


class Gradients:
    """Built once, and again only when a parameter is frozen, cast, moved or initialised."""

    def __init__(self, entries: Sequence[Trainable], flags: Flags, statistics: Statistics) -> None:
        """`flags` go by device, then by parameter."""
        self.entries, self.statistics = list(entries), statistics
        self.names = [entry.name for entry in entries]
        self.indices = [entry.index for entry in entries]
        self.weights = list(zip(*(entry.weights for entry in entries)))
        by_device = list(zip(*(entry.gradients for entry in entries)))
        self.all: list[Gradient] = list(chain(*by_device))
        self.arrays = [[gradient.array for gradient in device] for device in by_device]
        self.float16 = [x for x in self.all if dtype_of(x.array) == "float16"]
        self._by_device = by_device
        self.accumulating = numpy.array([x.gradients[0].accumulates for x in entries], bool)
        self.has_sums = bool(self.accumulating.any())
        self.every: Mask = numpy.ones(len(entries), bool)
        self._flags, self._shape = flags, (len(by_device), len(entries))
        self._overwritten = {each.recorded_name for each in self.all if not each.accumulates}
        self._scan: tuple[bytes, Scan] | None = None

    def are_only_overwritten_by(self, recorded_names: set[str]) -> bool:
        """Whether a pass to these weights overwrites them all, and concerns no other Trainer."""
        is_all = len(recorded_names) == len(self.all) and recorded_names == self._overwritten
        return is_all and sum(map(len, map(attrgetter("owners"), self.all))) == len(self.all)

    def for_update(self) -> list[list[NDArray]]:
        """`arrays`, with a float32 copy in place of each float16 array that has one."""
        if not self.float16:
            return self.arrays
        return [[each.values() for each in device] for device in self._by_device]

    def fresh(self) -> numpy.ndarray:
        """Whether each gradient has been written since the last step, by device and parameter."""
        return self._flags.read().reshape(self._shape)

    def active(self) -> Mask:
        """The parameters that have a fresh gradient on any device."""
        fresh = self.fresh()
        return fresh[0] if len(fresh) == 1 else numpy.asarray(fresh.any(axis=0))

    def refuse_stale(self) -> None:
        if not (fresh := self.fresh()).all():
            device, position = numpy.argwhere(~fresh)[0]
            raise UserWarning(
                f"Gradient of Parameter `{self.names[position]}` on context "
                f"{self.weights[device][position].context} has not been updated by backward since "
                "the last step. If the model leaves it out on purpose, call step() with "
                "ignore_stale_grad=True."
            )

    def holds_sums(self) -> bool:
        """Whether any accumulating gradient is not zero. It waits."""
        return bool(self.has_sums and self.sum_of_squares(self.accumulating))

    def set_fresh(self, fresh: numpy.ndarray | bool) -> None:
        self._flags.write(self._spread(fresh))

    def forget(self) -> None:
        """End the step: no gradient is fresh after this."""
        self.set_fresh(False)
        for gradient in self.all:
            gradient.forget()

    def chosen(self, mask: numpy.ndarray) -> list[Gradient]:
        return list(compress(self.all, self._spread(mask)))

    def all_finite(self, mask: Mask, extra: Sequence[NDArray] = ()) -> bool:
        return self._scan_of(mask).all_finite(extra)

    def non_finite(self, mask: Mask) -> Mask:
        found = numpy.zeros(len(self.entries), bool)
        chosen = numpy.flatnonzero(mask)
        found[[chosen[i % len(chosen)] for i in self._scan_of(mask).non_finite()]] = True
        return found

    def flagged(self) -> Mask:
        """The parameters whose gradient a pass left not finite, whatever it holds now."""
        found = numpy.zeros(len(self.entries), bool)
        by_device: dict[Context, list[tuple[int, NDArray]]] = defaultdict(list)
        for i, gradient in enumerate(self.all):
            if (flag := gradient.finite_flag) is not None:
                by_device[flag.context].append((i % len(found), flag))
        for positions, flags in (zip(*pairs) for pairs in by_device.values()):
            found[list(compress(positions, joined(flags).asnumpy() == 0))] = True
        return found

    def sum_of_squares(self, mask: Mask) -> float:
        """For one device, since reduced gradients are the same on each."""
        with mx.autograd.pause():
            has_copies = any(each.is_precise for each in self.float16)
            found = (
                scan([x.values() for x in self.chosen(mask)]) if has_copies else self._scan_of(mask)
            )
            return found.sum_of_squares() / max(len(self.arrays), 1)

    def zero(self, mask: numpy.ndarray) -> None:
        with mx.autograd.pause():
            for gradient in self.chosen(mask):
                fill_zeros(gradient.array)

    def spoil_sums(self) -> None:
        """Make them NaN, so that they cannot be applied until the script or a skip zeroes them."""
        with mx.autograd.pause():
            for gradient in self.chosen(self.accumulating):
                assign(gradient.array, scaled(gradient.array, math.nan, dtype_of(gradient.array)))

    def _spread(self, mask: numpy.ndarray | bool) -> list[bool]:
        """Repeat a single flag, or one for each parameter, until each gradient has one."""
        flags = [mask] if isinstance(mask, bool) else mask.ravel().tolist()
        return flags * (len(self.all) // len(flags)) if flags else []

    def _scan_of(self, mask: Mask) -> Scan:
        if self._scan is None or self._scan[0] != mask.tobytes():
            self._scan = mask.tobytes(), scan([each.array for each in self.chosen(mask)])
        return self._scan[1]
