"""Random operators. As in MXNet, no gradient flows through a draw to its parameters."""

from __future__ import annotations

from mxamp.export.operation import Operation
from mxamp.export.torch.operators import rule
from mxamp.export.torch.program import DEVICE, as_tuple, literal, short_float
from mxamp.export.torch.steps import Step
from mxamp.graph.attributes import Unsupported

# For each distribution: the attributes that hold its parameters, and a draw of some size.
_SAMPLERS = {
    "uniform": ("low high", "(torch.rand({size}) * ({1} - {0}) + {0})"),
    "normal": ("loc scale", "(torch.randn({size}) * {1} + {0})"),
    "exponential": ("lam", "(torch.empty({size}).exponential_() / {0})"),
    "poisson": ("lam", "torch.poisson(torch.zeros({size}) + {0})"),
    "gamma": (
        "alpha beta",
        "(torch.distributions.Gamma(torch.zeros({size}) + {0}, 1.0).sample() * {1})",
    ),
}
_FORMS = ("_random_{}", "_random_{}_like", "_sample_{}")
DISTRIBUTIONS = {form.format(name): name for name in _SAMPLERS for form in _FORMS}


@rule(*DISTRIBUTIONS)
def draw(op: Operation, step: Step) -> str:
    keys, text = _SAMPLERS[DISTRIBUTIONS[op.node.op]]
    if op.dtype != "float32":
        raise Unsupported(op.dtype)
    op.without_effect("dtype")
    sizes: list[object] = [*op.integers("shape")]
    if op.node.op.startswith("_sample_"):  # each set of parameters gets draws on further axes
        axes = f"[..., {', '.join(['None'] * len(sizes))}]" * bool(sizes)
        parameters = [f"{step.named(i)}.detach(){axes}" for i in range(len(step.inputs))]
    else:
        parameters = [literal(short_float(op.number(key))) for key in keys.split()]
    if not step.inputs and min(op.integers("shape"), default=0) < 1:
        raise Unsupported("a shape that is left open")
    size = as_tuple(sizes)
    if step.inputs:
        size = as_tuple([f"*{step.named()}.shape", *sizes]) if sizes else f"{step.named()}.shape"
    return text.format(*parameters, size=f"{size}, device={DEVICE}")
