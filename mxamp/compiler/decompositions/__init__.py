"""MXNet's operators in terms of primitives, a family a file. Importing a family enters it."""

from mxamp.compiler.decompositions import (
    activations,
    arithmetic,
    losses,
    norms,
    reductions,
    trigonometry,
    views,
)

__all__ = ["activations", "arithmetic", "losses", "norms", "reductions", "trigonometry", "views"]
