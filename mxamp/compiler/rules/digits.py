"""Where "fastest" keeps float32 although low precision would be faster.

A network learns around the rounding of its own layers. Other products, such as distances, angles
and covariances, need their digits, and so does a layer whose values are large beside their spread.
"""

from __future__ import annotations

from dataclasses import replace

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler import table
from mxamp.compiler.lowering import Call, Kept, Lowering, Native
from mxamp.compiler.policy import Policy
from mxamp.compiler.rules.site import WIDE
from mxamp.graph.ir import is_set

NO_LAYER = "it is neither a layer with a weight nor attention, and may need all its digits"
FEW_TERMS = "it sums too few terms to gain, or to even out their rounding"
HIGH_INPUT = "its input varies so little about its level that rounding would hide the variation"
HIGH_RESULT = "its result varies so little about its level that rounding would hide the variation"
CENTRE_IT = "subtract the mean from the data"

_MIN_TERMS = 8
_WITH_WEIGHT_INPUT = ("FullyConnected", "Convolution", "Convolution_v1", "Deconvolution", "RNN")
_OF_MATRICES = ("dot", "batch_dot", "_linalg_gemm2", "_np_dot", "_npi_matmul")


def why_float32(policy: Policy, call: Call) -> str | None:
    """The reason why the arithmetic of this call must not be low, if there is one."""
    if call.kept is Kept.LAYER:
        return HIGH_INPUT
    if call.op not in table.PRODUCTS or call.op in policy.low:
        return None
    if call.is_attention or "interleaved" in call.op:
        return None
    weights = sum(operand.is_weight for operand in call.operands[:2])
    # A product of two weights is a penalty or a distance, unless a layer's input is learnt.
    if not (weights == 1 or (weights and call.op in _WITH_WEIGHT_INPUT)):
        return NO_LAYER
    return FEW_TERMS if _terms(call) < _MIN_TERMS else None


def _terms(call: Call) -> int:
    """How many products make one value of the result, where they can be few."""
    first, second = (operand.shape for operand in call.operands[:2])
    if second and call.op == "FullyConnected":
        return second[-1]
    if first and call.op in _OF_MATRICES:
        return first[-2 if is_set(call.attrs, "transpose_a") and len(first) > 1 else -1]
    return _MIN_TERMS


def with_wide_result(lowering: Lowering) -> Lowering:
    """One of mxamp's operators can write float32 whatever it computes in. Others are unchanged."""
    native = lowering.substitute
    if not isinstance(native, Native):
        return lowering
    settings = {**dict(native.settings), "out_type": FLOAT32, "rounds": False}
    return lowering._replace(output=WIDE, substitute=replace(native, settings=(*settings.items(),)))
