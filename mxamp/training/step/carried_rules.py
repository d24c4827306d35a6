"""How much of a loss scale the result of an operator carries, given how much its inputs do."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, Optional

from mxamp.training.step.step_state import StepGroup


class Doubt(Enum):
    """Why the factor of an array is a guess. The value completes a warning."""

    ALTERED = (
        "that has been clipped, added to unscaled values, or put through a hybridized block or "
        "another function whose effect on the scale is unknown. It is taken to be still scaled. "
        "Divide it by trainer.loss_scaler.loss_scale first"
    )
    EXPORTED = (
        "that seems to have been changed on its way through numpy or a file, where its scale "
        "cannot be followed. It is taken to be still scaled. Keep it an NDArray, or divide it by "
        "trainer.loss_scaler.loss_scale before it leaves MXNet"
    )
    RETURNED = (
        "of a finished step, or from data of the same shape: it came through numpy or a file with "
        "other values. It is taken to be unscaled. If it is the gradient, keep it an NDArray"
    )
    DIVIDED = (
        "that has been divided by a number equal to the loss scale. It is taken to be unscaled. "
        "If that number is something else, such as the batch size, use a scale of 1,024 or more"
    )


class Carried(NamedTuple):
    """An array, and any derivative that is taken of it, is `factor` times the true one."""

    factor: float
    group: StepGroup  # of the backward pass that it comes from
    doubt: Doubt | None = None
    is_of_parameters: bool = False  # it comes from the gradients of a Trainer alone

    @property
    def is_likely(self) -> bool:
        """False if the array may well be ordinary data that only looks like a gradient."""
        return self.doubt in (None, Doubt.ALTERED)


Operands = Sequence[Optional[Carried]]


class Kind(Enum):
    PROPORTIONAL = auto()  # to its first input; any others give shapes or indices
    INDIFFERENT = auto()  # to a positive factor in its inputs
    POWER = auto()
    PRODUCT = auto()
    QUOTIENT = auto()
    SUM = auto()  # or another way of joining inputs that must be at one scale
    OFFSET = auto()  # joins its input and a number
    ASSIGNMENT = auto()  # of its second input to a part of its first
    UNKNOWN = auto()


_EXPONENTS = {
    **{"square": 2.0, "var": 2.0, "square_sum": 2.0, "sqrt": 0.5, "rsqrt": -0.5},
    **{"reciprocal": -1.0, "rdiv_scalar": -1.0, "rtrue_divide_scalar": -1.0},
}
# By the names that `stem` gives.
_KINDS = {
    Kind.PROPORTIONAL: """
        copy copyto crossdevicecopy identity blockgrad make_loss makeloss cast amp_cast cast_storage
        reshape reshape_like flatten transpose swapaxis moveaxis expand_dims squeeze to like axis
        slice slice_axis slice_like slicechannel split split_v2 take pick gather_nd scatter_nd
        boolean_mask sparse_retain tile repeat reverse flip roll diag sort sequencereverse
        sequencelast sequencemask pad pooling upsampling dropout slice_assign_scalar
        sum nansum mean cumsum max min norm std abs absolute negative relu
        mul_scalar multiply_scalar div_scalar true_divide_scalar""",
    Kind.INDIFFERENT: """
        sign zeros_like ones_like full_like shape_array size_array argmax argmin argsort
        equal not_equal greater greater_equal lesser lesser_equal less less_equal
        equal_scalar not_equal_scalar greater_scalar greater_equal_scalar lesser_scalar
        lesser_equal_scalar less_scalar less_equal_scalar isnan isinf isfinite all_finite
        multi_all_finite l2normalization layernorm instancenorm""",
    Kind.POWER: " ".join([*_EXPONENTS, "power_scalar"]),
    Kind.PRODUCT: """
        mul multiply dot batch_dot matmul tensordot einsum linalg_gemm2 fullyconnected convolution
        deconvolution""",
    Kind.QUOTIENT: "div true_divide",
    Kind.SUM: "add sub subtract add_n concat concatenate stack vstack hstack maximum minimum where",
    Kind.OFFSET: """
        plus_scalar add_scalar minus_scalar subtract_scalar rminus_scalar rsubtract_scalar
        maximum_scalar minimum_scalar""",
    Kind.ASSIGNMENT: "slice_assign scatter_set_nd",
}
_KIND_OF_STEM = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_WITH_BIAS = ("fullyconnected", "convolution", "deconvolution")
_LARGEST_EPSILON = 1e-5  # as is added to a norm before dividing by it


@cache
def stem(op: str) -> str:
    """One name for the forms that an operator has in `mx.nd` and `mx.np`."""
    return re.sub(r"^_?(np[ix]?_|contrib_)?(broadcast_|elemwise_)?", "", op.lower())


def kind_of(op: str, input_count: int, attrs: Mapping[str, Any]) -> Kind:
    name = stem(op)
    kind = _KIND_OF_STEM.get(name, Kind.UNKNOWN)
    if kind is Kind.OFFSET:
        is_epsilon = abs(float(attrs["scalar"])) <= _LARGEST_EPSILON
        return Kind.PROPORTIONAL if is_epsilon else Kind.UNKNOWN
    if name == "activation" and attrs.get("act_type") == "relu":
        return Kind.PROPORTIONAL
    if name == "topk":
        is_values = attrs.get("ret_typ") in ("value", "both")
        return Kind.UNKNOWN if is_values else Kind.INDIFFERENT
    return Kind.UNKNOWN if name in _WITH_BIAS and input_count > 2 else kind


def carried_by_result(
    kind: Kind, op: str, operands: Operands, attrs: Mapping[str, Any]
) -> Carried | None:
    """For a sum, `operands` leaves out the inputs that are zero, which fit any scale."""
    if kind is Kind.INDIFFERENT or not any(operands):
        return None
    if kind is Kind.PROPORTIONAL:
        return operands[0]
    if kind is Kind.ASSIGNMENT:
        return operands[1] or operands[0]
    if kind is Kind.POWER:
        return product(operands, [_EXPONENTS.get(stem(op)) or float(attrs["scalar"])])
    if kind is Kind.PRODUCT:
        return product(operands, [1] * len(operands))
    if kind is Kind.QUOTIENT:
        return product(operands, [1, -1])
    if kind is Kind.SUM and len({each.factor if each else 1.0 for each in operands}) == 1:
        return merged(operands, largest_factor(operands))
    likely = [each for each in operands if each and each.is_likely]
    return merged(likely, largest_factor(likely))._replace(doubt=Doubt.ALTERED) if likely else None


def product(operands: Operands, exponents: Sequence[float]) -> Carried | None:
    if not any(operands):
        return None
    factor = math.prod(each.factor**power for each, power in zip(operands, exponents) if each)
    result = merged(operands, factor)
    if result.doubt is Doubt.ALTERED:  # as in a division by a clipped norm, nothing cancels
        return result._replace(factor=result.group.scale)
    return None if math.isclose(factor, 1) and result.doubt is not Doubt.DIVIDED else result


def largest_factor(operands: Operands) -> float:
    return max(each.factor for each in operands if each)


def merged(operands: Operands, factor: float) -> Carried:
    present = [each for each in operands if each]
    doubts = {each.doubt for each in present}
    doubt = next((each for each in Doubt if each in doubts), None)
    return Carried(factor, present[0].group, doubt, all(x.is_of_parameters for x in present))
