"""Activations, Dropout, scalings and sums on a CPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mxamp.compiler import table
from mxamp.compiler.backends.interface import Platform
from mxamp.compiler.lowering import Apply, Lowering
from mxamp.compiler.policy import Role
from mxamp.compiler.rules.compiled import as_program
from mxamp.compiler.rules.convolution import narrowed
from mxamp.compiler.rules.defaults import FOLLOWS
from mxamp.compiler.rules.registry import rule
from mxamp.compiler.rules.site import BFLOAT16, REAL, WIDE, Site
from mxamp.graph.ir import integers

SCALINGS = ("_mul_scalar", "_div_scalar", "_npi_multiply_scalar", "_npi_true_divide_scalar")
_FASTER = "mxamp's float32 kernel is faster than MXNet's"


def followed(site: Site) -> Lowering | None:
    """In bfloat16 on MXNet's oneDNN kernel, if that is what its inputs are in."""
    if site.role is not Role.FOLLOW or not site.backend.has_bfloat16:
        return None
    # By itself an operator would be widened again at once, since Python gets float32.
    is_fit = site.call.in_graph and site.shapes and len(site.shapes[0]) <= 4
    if not (is_fit or site.backend.platform is Platform.SAVED):
        return None
    is_blocked = any(operand.is_blocked for operand in site.operands)
    return site.run_in(REAL, FOLLOWS)._replace(is_blocked=is_blocked)


@rule("Activation", *table.SUMS)
def _among_own_operators(site: Site) -> Lowering | None:
    """Only one of mxamp's operators can sum its users' gradients quickly."""
    are_fit = all(x.is_channels_last and x.dtype == BFLOAT16 for x in site.operands)
    if not (are_fit and site.can_be_native() and len(set(site.shapes)) == 1):
        return None
    is_exact = site.attrs.get("act_type", "relu") == "relu" and site.role
    return as_program(site, REAL, FOLLOWS) if is_exact else None


@rule("LeakyReLU")
def _gelu(site: Site) -> Lowering | None:
    """In float32, MXNet's oneDNN kernel is as fast as ours."""
    if site.attrs.get("act_type") != "gelu" or site.operands[0].is_blocked:
        return None
    is_fit = site.reads_bfloat16 and site.role and site.can_be_native()
    return as_program(site, REAL, FOLLOWS) if is_fit else None


@rule("Activation", "LeakyReLU", "elemwise_add")
@rule("Activation", "LeakyReLU", "elemwise_add", on=Platform.SAVED)
def _on_onednn(site: Site) -> Lowering | None:
    kinds = ("relu", "sigmoid", "tanh", "leaky", "gelu")
    return followed(site) if site.attrs.get("act_type", "leaky") in kinds else None


@rule("relu", "_npx_relu")
def _relu(site: Site) -> Lowering | None:
    """oneDNN's ReLU turns NaN into 0, which this operator does not do in float32."""
    if site.role is Role.FOLLOW and site.reads_bfloat16 and site.can_be_native():
        return as_program(site, REAL, FOLLOWS)
    lowering = followed(site) if site.call.op == "relu" else None
    return lowering and lowering._replace(inputs=[WIDE], substitute=_relu_in_float32)


def _relu_in_float32(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    return narrowed(apply, apply("relu", *inputs))


@rule(*SCALINGS, "_contrib_div_sqrt_dim")
def _scaling(site: Site) -> Lowering | None:
    """A query on its way to the scores."""
    is_fit = site.reads_bfloat16 and site.call.feeds_products
    return as_program(site, REAL, FOLLOWS) if is_fit else None


def scale_of(op: str, attrs: Mapping[str, Any]) -> float:
    scalar = float(attrs["scalar"])
    if "div" not in op:
        return scalar
    return 1 / scalar if scalar else math.copysign(math.inf, scalar)


@rule("Dropout", alone=True)
def _dropout(site: Site) -> Lowering | None:
    rate = dropout_rate(site, site.attrs)
    if rate == 0:
        return as_program(
            site, REAL if site.reads_bfloat16 and site.role else WIDE, FOLLOWS, "_copy"
        )
    # MXNet's, with its repair, can carry a gradient penalty.
    if not rate or site.call.may_need_second_derivative or not site.can_be_native():
        return None
    if site.reads_bfloat16 and site.role:
        return site.native("dropout", REAL, FOLLOWS, p=rate)
    # For a backward pass, MXNet's needs a repair that makes three operators of it.
    gains = site.has_values_for_native() or site.operands[0].may_need_gradient
    return site.native("dropout", WIDE, _FASTER, p=rate) if gains else None


def dropout_rate(site: Site, attrs: Mapping[str, Any]) -> float | None:
    """The share that a Dropout with these attributes drops, or None if ours cannot stand in."""
    rate = float(attrs.get("p", 0.5))
    # A Module may repeat any operator but MXNet's Dropout in its backward pass, to save memory.
    is_always = attrs.get("mode") == "always" and site.call.train_mode is not None
    drops = is_always or site.call.train_mode
    if rate == 0 or drops is False:
        return 0.0
    # In float32, a smaller rate keeps everything.
    return rate if drops and 1e-6 < rate < 1 and not integers(str(attrs.get("axes"))) else None
