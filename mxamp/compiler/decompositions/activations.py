"""Activation functions. A slope is given where the formula's would overflow or be wrong at 0."""

from __future__ import annotations

import math
from typing import Callable

from mxamp.compiler.decompositions.arithmetic import unary
from mxamp.compiler.programs.fragments import Operation, decomposes
from mxamp.compiler.programs.values import (
    Value,
    erf,
    exp,
    expm1,
    log1p,
    maximum,
    minimum,
    sigmoid,
    sign,
    tanh,
    where,
)
from mxamp.graph.attributes import Unsupported

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def relu(x: Value) -> Value:
    """Unlike oneDNN's, it lets a NaN through."""
    return maximum(0, x)


def softplus(x: Value) -> Value:
    return (relu(x) + log1p(exp(-abs(x)))).with_slope(x, sigmoid(x))


def softsign(x: Value) -> Value:
    divisor = 1 + abs(x)
    return (x / divisor).with_slope(x, 1 / (divisor * divisor))


def elu(x: Value, alpha: float) -> Value:
    y = where(x > 0, x, alpha * expm1(x))
    return y.with_slope(x, where(x > 0, 1, y + alpha))


def gelu(x: Value) -> Value:
    z = x * math.sqrt(0.5)
    below = 0.5 + 0.5 * erf(z)
    return (x * below).with_slope(x, below + z * exp(-(z * z)) * math.pi**-0.5)


_ACTIVATIONS: dict[str | None, Callable[[Value], Value]] = {
    "relu": relu,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "softrelu": softplus,
    "softsign": softsign,
}
unary("relu _npx_relu", relu)
unary("sigmoid _npx_sigmoid", sigmoid)
unary("tanh _npi_tanh", tanh)
unary("softsign", softsign)


@decomposes("Activation")
def activation(op: Operation) -> Value:
    return _ACTIVATIONS[op.text("act_type")](op.input(0))


@decomposes("LeakyReLU")
def leaky_relu(op: Operation) -> Value:
    op.take_dims_of(0)
    x, kind, slope = op.input(0), op.text("act_type"), op.number("slope")
    if kind == "leaky":
        return where(x > 0, x, x * slope)
    if kind == "prelu" and op.rank > 1:
        return where(x > 0, x, x * op.input(1, op.dims[1:2]))
    if kind == "elu":
        return elu(x, slope)
    if kind == "selu":
        return SELU_SCALE * elu(x, SELU_ALPHA)
    if kind == "gelu":
        return gelu(x)
    raise Unsupported(f"act_type={kind}")


@decomposes("hard_sigmoid")
def hard_sigmoid(op: Operation) -> Value:
    x, alpha = op.input(0), op.number("alpha")
    line = alpha * x + op.number("beta")
    return minimum(maximum(line, 0), 1).with_slope(x, (line > 0) * (line < 1) * alpha)


@decomposes("smooth_l1")
def smooth_l1(op: Operation) -> Value:
    x, sharpness = op.input(0), op.number("scalar") ** 2
    if not sharpness:
        raise Unsupported("scalar=0")
    is_far = abs(x) > 1 / sharpness
    y = where(is_far, abs(x) - 0.5 / sharpness, 0.5 * sharpness * x * x)
    return y.with_slope(x, where(is_far, sign(x), sharpness * x))
