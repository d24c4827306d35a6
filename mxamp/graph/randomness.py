"""Which operators draw from MXNet's random generator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mxamp.graph.ir import Graph

_NUMPY_SAMPLERS = (
    "bernoulli choice exponential gamma gumbel laplace logistic multinomial normal normal_n pareto "
    "powerd rayleigh uniform uniform_n weibull"
)
_SAMPLERS = frozenset(
    ("_shuffle", *(f"_npi_{name}" for name in _NUMPY_SAMPLERS.split())),
)
_SAMPLER_PREFIXES = ("_random_", "_sample_", "_image_random_", "_contrib_dgl_csr_neighbor_")


def is_random(op: str, attrs: Mapping[str, Any], training: bool = False) -> bool:
    """Whether two calls with the same inputs can differ, in train mode or outside it."""
    if op == "Dropout":
        return float(attrs.get("p", 0.5)) > 0 and (training or attrs.get("mode") == "always")
    if op == "RNN":
        return training and float(attrs.get("p", 0)) > 0
    if op == "LeakyReLU":
        return training and attrs.get("act_type") == "rrelu"
    is_density = op.startswith("_random_pdf_")
    return op in _SAMPLERS or (op.startswith(_SAMPLER_PREFIXES) and not is_density)


def has_draws(graph: Graph, training: bool = False) -> bool:
    return any(is_random(node.op, node.attrs, training) for node in graph.all_nodes())
