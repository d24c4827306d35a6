"""Finding a small set of layers to keep in float32, in few runs.

Ranges come first: a layer that overflows needs no experiment. The rest are ranked by how much
rounding disturbs them, and each culprit among them costs one binary search.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Callable, Literal, NamedTuple

from mxamp.convert.converter import Converter
from mxamp.numerics.formats import FORMATS
from mxamp.numerics.ranges import Range
from mxamp.verify.layer_ranges import LayerRanges

Cause = Literal["excluded", "weight_overflow", "activation_overflow", "underflow", "sensitive"]


class Reason(NamedTuple):
    cause: Cause
    text: str


_ALONE = Reason("sensitive", "the outputs are sensitive to its rounding")
_IN_A_GROUP = Reason(
    "sensitive", "one of a group whose rounding adds up to more than the tolerance"
)


class Bisection:
    """`error_of` runs the model with the given layers in float32."""

    def __init__(self, error_of: Callable[[Collection[str]], float], tolerance: float) -> None:
        self._error_of, self._tolerance = error_of, tolerance
        self.errors: dict[frozenset[str], float] = {}  # of each run
        self.kept: dict[str, Reason] = {}
        self.budget = 0

    def passes(self, more: Collection[str] = ()) -> bool:
        key = frozenset((*self.kept, *more))
        if key not in self.errors:
            self.errors[key] = self._error_of(key)
        return self.errors[key] <= self._tolerance

    def closest_with(self, layers: Collection[str]) -> Collection[str]:
        """The layers kept in the best run that converted any of these."""
        runs = [kept for kept in self.errors if not kept.issuperset(layers)]
        return min(runs, key=self.errors.__getitem__, default=self.kept)

    def keep_culprits(
        self,
        suspects: Sequence[str],
        guess: int = 0,
        reason: Callable[[str], Reason | None] = lambda _: None,
    ) -> None:
        """The likeliest come first. `guess` is how many of them are probably enough."""
        # Keeping all of `suspects` is known to be enough, and keeping none is not.
        while suspects:
            low, high = 0, len(suspects)
            while high - low > 1 and len(self.errors) < self.budget:
                middle = guess if low < guess < high else (low + high) // 2
                low, high = (low, middle) if self.passes(suspects[:middle]) else (middle, high)
            if high - low > 1:
                suspects = suspects[:high]
                break
            self.kept[suspects[low]] = reason(suspects[low]) or _ALONE
            suspects = suspects[:low]
            if len(self.errors) >= self.budget:
                break
            if self.passes():
                return
        for name in suspects:
            self.kept[name] = reason(name) or _IN_A_GROUP


class Search(Bisection):
    """The search for float16 and bfloat16."""

    def __init__(
        self,
        converter: Converter,
        error_of: Callable[[Collection[str]], float],
        measure: Callable[[], dict[str, LayerRanges]],
        tolerance: float,
    ) -> None:
        super().__init__(error_of, tolerance)
        self._converter, self._measure, self._dtype = converter, measure, converter.policy.dtype

    def run(self, excluded: Collection[str]) -> bool:
        """Fill `kept`. False if the tolerance leaves no layer to convert."""
        converter = self._converter
        self.kept = dict.fromkeys(sorted(excluded), Reason("excluded", "excluded on request"))
        for name in sorted(converter.already_kept()):
            self.kept.setdefault(name, Reason("excluded", "marked as float32 in the graph"))
        candidates = [name for name in converter.convertible() if name not in self.kept]
        self.budget = run_budget(len(candidates))
        for name, weight in converter.overflowing().items():
            text = self._too_large(f"its parameter {weight}", converter.storage.too_large[weight])
            self.kept.setdefault(name, Reason("weight_overflow", text))
        if not self.passes():
            ranges = self._measure()
            if converter.compute_low:
                self._keep_overflowing(candidates, ranges)
            if not self.passes():
                self._keep_sensitive([name for name in candidates if name not in self.kept], ranges)
        is_all_kept = all(name in self.kept for name in candidates)
        return not is_all_kept and self.passes()

    def closest(self) -> Collection[str]:
        """The layers kept in the best run that converted anything."""
        return self.closest_with(self._converter.convertible())

    def _keep_overflowing(self, names: Sequence[str], ranges: dict[str, LayerRanges]) -> None:
        for name in names:
            _, inputs, outputs = ranges[name]
            for side, values in (("output", outputs), ("input", inputs)):
                if values.overflowing and self._converter.layers[name].computes_low:
                    text = self._too_large(f"its {side}", values.largest)
                    self.kept.setdefault(name, Reason("activation_overflow", text))

    def _keep_sensitive(self, names: Sequence[str], ranges: dict[str, LayerRanges]) -> None:
        worst = {name: self._most_disturbed(name, ranges[name]) for name in names}
        errors = {name: values.rounding_error() for name, (_, values) in worst.items()}
        unusual = 2.0 ** (1 - FORMATS[self._dtype].bits)
        # Ordinary rounding says nothing about a layer, so those stay in the graph's order.
        suspects = sorted(names, key=lambda name: -errors[name] if errors[name] > unusual else 0)
        guess = sum(errors[name] > unusual for name in names)

        def reason(name: str) -> Reason | None:
            what, values = worst[name]
            if errors[name] <= unusual:
                return None
            text = (
                f"its {what} is too small for {self._dtype}: at most {values.largest:.3g}, "
                f"and {values.flushed / values.count:.0%} of it flushes to zero"
            )
            return Reason("underflow", text)

        self.keep_culprits(suspects, guess, reason)

    def _most_disturbed(self, name: str, ranges: LayerRanges) -> tuple[str, Range]:
        layer = self._converter.layers[name]
        parts = [(f"parameter {k}", v) for k, v in ranges.weights.items() if k not in layer.exact]
        # A bias near zero loses all its digits, and that harms nothing.
        parts = sorted(parts, key=lambda part: part[1].count)[-1:]
        if self._converter.compute_low and layer.computes_low:
            parts += [("input", ranges.inputs), ("output", ranges.outputs)]
        return max(parts, key=lambda p: p[1].rounding_error(), default=("input", ranges.inputs))

    def _too_large(self, what: str, largest: float) -> str:
        limit = FORMATS[self._dtype].largest
        return f"{what} reaches {largest:.6g} and overflows {self._dtype} (largest {limit:.6g})"


def run_budget(layers: int) -> int:
    """Enough for one culprit in any model, and for about five in a large one."""
    one_culprit = math.ceil(math.log2(max(layers, 2))) + 1
    return max(one_culprit + 2, min(layers // 2, 5 * one_culprit))
