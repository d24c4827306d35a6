"""The two kinds of LeakyReLU whose gradients MXNet gets wrong.

With learnt slopes in a graph, it writes the data's gradient over the one that arrives, and then
takes the slopes' from that. A oneDNN layout hides this fault, and a cast uncovers it.
SELU's slope below 0 has its scale twice in one term (mshadow_op.h), and is negative below -3.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mxamp.compiler.decompositions.activations import SELU_ALPHA, SELU_SCALE
from mxamp.compiler.lowering import Apply, Lowering
from mxamp.compiler.rules.registry import repair
from mxamp.compiler.rules.site import Site


@repair("LeakyReLU", on_gpu_too=True, alone=True)
def _gradients(site: Site, lowering: Lowering) -> Lowering | None:
    is_learnt = site.call.training and all(x.may_need_gradient for x in site.operands)
    if site.attrs.get("act_type") == "selu" and is_learnt:
        return lowering._replace(substitute=as_scaled_elu)
    if _is_prelu_in_graph(site) and is_learnt:
        return lowering._replace(substitute=_as_residual)
    return None


def as_scaled_elu(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    elu = apply("LeakyReLU", *inputs, act_type="elu", slope=SELU_ALPHA)
    return apply("_mul_scalar", elu, scalar=SELU_SCALE)


def _is_prelu_in_graph(site: Site) -> bool:
    return site.call.in_graph and site.attrs.get("act_type") == "prelu"


def _as_residual(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """x + (slopes - 1) * min(x, 0). The sum needs the gradient last, so it is not overwritten."""
    data = apply("_copy", inputs[0])  # other users' gradients could change the order of that sum
    negative = apply("_minimum_scalar", data, scalar=0)
    slopes = apply("_minus_scalar", inputs[1], scalar=1)
    return apply("elemwise_add", data, apply("LeakyReLU", negative, slopes, act_type="prelu"))
