"""The table of primitives. The ONNX translators decompose an operator into these steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, Union

from mxamp.export.torch.program import Code, Program, Value, Weight


class Step:
    """One node of a decomposition. An input that is left out is None."""

    def __init__(
        self,
        program: Program,
        op: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any],
        output_count: int = 1,
    ) -> None:
        self.program, self.op, self.attrs, self.output_count = program, op, attrs, output_count
        self.inputs = [each for each in inputs if each is not None]

    @property
    def rank(self) -> int:
        return self.inputs[0].rank

    @property
    def dtype(self) -> str:
        return self.inputs[0].dtype

    @property
    def x(self) -> Code:
        return self.code(0)

    def code(self, place: int) -> Code:
        return self.program.code(self.inputs[place])

    def named(self, place: int = 0) -> Code:
        self.inputs[place] = code = self.program.named(self.inputs[place])
        return code

    def codes(self, start: int = 0) -> list[Code]:
        return [self.code(place) for place in range(start, len(self.inputs))]

    @property
    def has_weights(self) -> bool:
        """Whether a layer can own all inputs but the first."""
        return all(
            isinstance(each, Weight) and not self.program.held(each).is_buffer
            for each in self.inputs[1:]
        )

    def call(self, kind: str, x: Code | None = None, **arguments: object) -> str:
        """A layer that owns the inputs after the first, as its weight and bias."""
        tensors = dict(zip(("weight", "bias"), map(self.program.held, self.inputs[1:])))
        return f"{self.program.layer(kind, tensors, **arguments)}({x or self.x})"

    def shape(self, place: int) -> tuple[int, ...]:
        return self.program.held(self.inputs[place]).values.shape

    def result(self, text: str, rank: int | None = None, dtype: str | None = None) -> Code:
        return Code(text, self.rank if rank is None else rank, dtype or self.dtype)


# Text stands for a tensor of the first input's rank and dtype.
Write = Callable[[Step], Union[str, Value, list[Value]]]
PRIMITIVES: dict[str, Write] = {}


def writes(*ops: str) -> Callable[[Write], Write]:
    def register(function: Write) -> Write:
        PRIMITIVES.update(dict.fromkeys(ops, function))
        return function

    return register
