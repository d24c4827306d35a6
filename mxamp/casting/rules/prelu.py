"""LeakyReLU with learnt slopes, in a graph.

There MXNet writes the data's gradient over the one that arrives, and then takes the slopes' from
that, which multiplies it by the slopes. A oneDNN layout hides this fault, and a cast uncovers it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mxamp.casting.lowering import Apply, Lowering
from mxamp.casting.rules.registry import repair
from mxamp.casting.rules.site import Site


@repair("LeakyReLU", on_gpu_too=True)
def _gradient_of_slopes(site: Site, lowering: Lowering) -> Lowering | None:
    is_learnt = site.call.training and all(x.may_need_gradient for x in site.operands)
    if _is_prelu_in_graph(site) and is_learnt:
        return lowering._replace(substitute=_as_residual)
    return None


def _is_prelu_in_graph(site: Site) -> bool:
    return site.call.in_graph and site.attrs.get("act_type") == "prelu"


def _as_residual(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    """x + (slopes - 1) * min(x, 0). The sum needs the gradient last, so it is not overwritten."""
    data = apply("_copy", inputs[0])  # other users' gradients could change the order of that sum
    negative = apply("_minimum_scalar", data, scalar=0)
    slopes = apply("_minus_scalar", inputs[1], scalar=1)
    return apply("elemwise_add", data, apply("LeakyReLU", negative, slopes, act_type="prelu"))
