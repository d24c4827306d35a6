"""Adding up how a model's layers ran, and what kept them from low precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mxamp._util.messages import some
from mxamp.compiler.decisions import Form, Layer
from mxamp.compiler.rules.digits import CENTRE_IT

_MAX_LAYERS = 5000  # a script that makes a block in each step makes new names without end
_MAX_WAITING = 256
_TRIFLE = 0.005  # a share that would print as 0%


class Obstacle(NamedTuple):
    share: float  # of all multiplications
    reason: str
    advice: str

    def __str__(self) -> str:
        advice = f"; {self.advice}" if self.advice else ""
        return f"{self.share:.0%} of the work: {self.reason}{advice}"


class Usage:
    """An observer of layers. Work is counted in the multiplications of forward passes."""

    def __init__(self) -> None:
        self._layers: dict[str, Layer] = {}
        self._tally: Counter[tuple[str, str, str, Form]] = Counter()
        # A graph reports the same list on every call, so calls are counted by the list's identity.
        self._waiting: dict[int, tuple[Sequence[Layer], int]] = {}

    def __call__(self, layers: Sequence[Layer]) -> None:
        _, calls = self._waiting.pop(id(layers), (layers, 0))
        self._waiting[id(layers)] = layers, calls + 1
        if len(self._waiting) > _MAX_WAITING:
            self._add_up()

    def _add_up(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for layers, calls in list(waiting.values()):
            for layer in layers:
                if len(self._layers) < _MAX_LAYERS:
                    self._layers[layer.name] = layer
                if layer.multiplications:
                    kind = layer.dtype, layer.reason, layer.advice, layer.form
                    self._tally[kind] += calls * layer.multiplications

    @property
    def layers(self) -> dict[str, Layer]:
        """As each last ran."""
        self._add_up()
        return self._layers

    @property
    def _work(self) -> Counter[tuple[str, str, str, Form]]:
        self._add_up()
        return self._tally

    @property
    def total(self) -> int:
        return sum(self._work.values())

    @property
    def low_share(self) -> float:
        low = sum(work for (dtype, *_), work in self._work.items() if dtype != "float32")
        return low / (self.total or 1)

    def obstacles(self) -> list[Obstacle]:
        """The rules' reasons for float32, the largest first. Trifles are left out."""
        found: Counter[tuple[str, str]] = Counter()
        for (dtype, reason, advice, _), work in self._work.items():
            if dtype == "float32":
                found[f"float32, because {reason}", advice] += work
        obstacles = (Obstacle(work / self.total, *kind) for kind, work in found.most_common())
        return [each for each in obstacles if each.share > _TRIFLE]

    def kept(self) -> str | None:
        """A sentence on the layers that their values keep in float32."""
        names = [name for name, layer in self.layers.items() if layer.is_kept]
        why = "rounding would hide how little their values vary"
        return f"kept in float32, because {why}: {some(names)}; {CENTRE_IT}" if names else None

    def not_hybridized(self) -> Obstacle | None:
        found: Counter[Form] = Counter()
        for (*_, form), work in self._work.items():
            found[form] += work
        if not (work := found[Form.SINGLE] + found[Form.TRACED]):
            return None
        traced = ", though mxamp ran Gluon's own layers as graphs" if found[Form.TRACED] else ""
        advice = "call hybridize(), so that mxamp can join layers and cast less often"
        return Obstacle(work / self.total, f"not hybridized{traced}", advice)
