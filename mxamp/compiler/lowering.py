"""The question that is put to the lowering rules, and their answer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Callable, NamedTuple

from mxamp._mxnet.dtypes import FLOAT32, LOW
from mxamp.graph.shapes import Shape
from mxamp.kernels.operators import NATIVE_PREFIX, attribute_text


class ValueType(NamedTuple):
    """How a value is held."""

    dtype: str  # on the device that was planned for
    precision: str  # what it has been rounded to
    emulated: bool = False  # its array is float32, whatever the device's would be

    @property
    def storage(self) -> str:
        """The dtype of its array."""
        return FLOAT32 if self.emulated else self.dtype


def stored(dtype: str) -> ValueType:
    return ValueType(dtype, dtype)


def rounded(dtype: str) -> ValueType:
    return ValueType(FLOAT32, dtype)


class Kept(IntEnum):
    """What stays float32 because of the values that were measured."""

    NOTHING = 0
    RESULT = 1
    LAYER = 2


class Operand(NamedTuple):
    dtype: str
    shape: Shape | None = None  # None if it is not known, or holds no values
    has_fixed_shape: bool = False  # in a graph, only what is made of parameters alone
    is_weight: bool = False  # it is a parameter, or is computed from parameters and constants
    is_sparse: bool = False  # its value or its gradient is
    is_computed: bool = True  # False for a variable of a graph
    is_blocked: bool = False  # it may be in one of oneDNN's layouts for convolutions
    is_channels_last: bool = False  # its array is so; `shape` still has the channels first
    may_need_gradient: bool = True
    may_be_frozen: bool = False
    awaits_shape: bool = False  # MXNet may infer its shape only from later nodes
    is_first_state: bool = False  # only its batch size is left to be inferred

    @property
    def size(self) -> int:
        return math.prod(self.shape or (0,))


class Call(NamedTuple):
    """One use of an operator, in a graph or by itself."""

    op: str
    attrs: Mapping[str, Any]
    operands: Sequence[Operand]
    training: bool = True  # a backward pass may follow
    in_graph: bool = True
    train_mode: bool | None = None  # whether Dropout drops; None if that can differ between runs
    feeds_products: bool = False  # its result is only read by matrix products
    feeds_normalization: bool = False  # or only by a softmax or a LayerNorm
    feeds_images: bool = False  # it reaches an operator that can take its channels last
    feeds_layers: bool = False  # something reads it before it is flattened or leaves the graph
    has_other_ranks_convolved: bool = False  # its graph has a 1-D or 3-D convolution
    may_need_second_derivative: bool = False
    declares_states: bool = False  # its auxiliary states must still be known as such
    is_attention: bool = False  # it makes the scores or their softmax, or takes that
    kept: Kept = Kept.NOTHING


# apply(op, *inputs, **attrs) runs an operator, or makes its graph node.
Apply = Callable[..., Any]
# (apply, the converted inputs, the attributes) -> the operator's result, by other operators.
# Two substitutes that do the same must be equal, so that a plan can be checked for other shapes.
Substitute = Callable[[Apply, Sequence[Any], Mapping[str, Any]], Any]


@dataclass(frozen=True)
class Native:
    """A substitute that is one of mxamp's own operators."""

    name: str
    settings: tuple[tuple[str, object], ...]
    order: tuple[int, ...]  # of the operands

    @cached_property
    def texts(self) -> dict[str, str]:
        return {key: attribute_text(value) for key, value in self.settings}

    def __call__(self, apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        operands = [inputs[position] for position in self.order]
        return apply(NATIVE_PREFIX + self.name, *operands, num_args=len(operands), **self.texts)


class Lowering(NamedTuple):
    inputs: list[ValueType | None]  # None leaves an input alone
    output: ValueType  # of the first output, and of the others unless `widens_the_rest`
    reason: str = ""  # in a user's words
    advice: str = ""  # what the user could change for it to be faster
    substitute: Substitute | None = None
    widens_the_rest: bool = False
    is_blocked: bool = False
    takes_channels_last: tuple[int, ...] = ()  # positions; the other inputs get MXNet's order
    is_channels_last: bool = False

    @property
    def is_native(self) -> bool:
        """Such an operator converts for itself, and cannot add to a gradient."""
        return isinstance(self.substitute, Native)

    @property
    def precision(self) -> str:
        """What its arithmetic is rounded to."""
        settings = dict(self.substitute.settings) if isinstance(self.substitute, Native) else {}
        return str(settings.get("product_type", self.output.precision))

    @property
    def is_low(self) -> bool:
        return self.precision in LOW or self.output.precision in LOW

    def output_type(self, output: int) -> ValueType:
        return stored(FLOAT32) if output and self.widens_the_rest else self.output
