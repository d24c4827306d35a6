"""The operators that are not decomposed: they train in a way of their own, or have a plain name.

A rule that returns None leaves its node to the decomposition.
"""

from __future__ import annotations

from typing import Callable, Optional, Union

from mxamp.checkpoint.deployment import stops_gradient
from mxamp.export.operation import Operation
from mxamp.export.torch.program import (
    DEVICE,
    Held,
    as_tuple,
    listed,
    literal,
    per_axis,
    short_float,
)
from mxamp.export.torch.steps import Step
from mxamp.graph.attributes import Unsupported

import numpy

Rule = Callable[[Operation, Step], Optional[Union[str, list[str]]]]
RULES: dict[str, Rule] = {}

_FUNCTIONS = {
    **{name: f"torch.{name}({{}})" for name in ("log1p", "log2", "log10", "expm1", "rsqrt")},
    **{name: f"torch.{name}({{}})" for name in ("square", "trunc", "erfinv")},
    **{name: f"torch.{name}({{}})" for name in ("zeros_like", "ones_like")},
    "gammaln": "torch.lgamma({})",
}


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


@rule(*_FUNCTIONS)
def function(op: Operation, step: Step) -> str | None:
    return _FUNCTIONS[op.node.op].format(step.x) if "float" in op.dtype else None


@rule("FullyConnected")
def dense(op: Operation, step: Step) -> str:
    op.without_effect("num_hidden", "no_bias")  # the inputs show them
    x = step.x
    if op.flag("flatten") and step.rank != 2:
        x = step.result(f"{x}.flatten(1)" if step.rank > 2 else f"{x}.unsqueeze(1)")
    if not step.has_weights:
        return f"F.linear({listed([x, *step.codes(1)])})"
    outputs, inputs = step.shape(1)
    has_bias = len(step.inputs) > 2
    return step.call("nn.Linear", x, in_features=inputs, out_features=outputs, bias=has_bias)


@rule("Embedding", "_contrib_SparseEmbedding")
def embedding(op: Operation, step: Step) -> str | None:
    """MXNet clips an id that is out of range."""
    if not step.has_weights:
        return None
    op.without_effect("input_dim", "output_dim", "dtype", "deterministic")
    count, width = step.shape(1)
    ids = step.result(f"{step.x}.long().clamp(0, {count - 1})")
    return step.call("nn.Embedding", ids, num_embeddings=count, embedding_dim=width)


@rule("BatchNorm", "BatchNorm_v1", "_contrib_BatchNormWithReLU", "_contrib_SyncBatchNorm")
def batch_norm(op: Operation, step: Step) -> str:
    op.without_effect("output_mean_var", "ndev", "key")
    if not 2 <= step.rank <= 5:
        raise Unsupported(f"{step.rank} axes")
    held, (gamma, beta, mean, variance) = step.program.held, step.inputs[1:]
    size = held(mean).values.size
    tensors = {
        "weight": Held(numpy.ones(size, "float32")) if op.flag("fix_gamma") else held(gamma),
        "bias": held(beta),
        "running_mean": held(mean, is_buffer=True),
        "running_var": held(variance, is_buffer=True),
        "num_batches_tracked": Held(numpy.zeros((), "int64"), is_buffer=True),
    }
    prefix = "Frozen" if op.flag("use_global_stats") else "nn."
    layer = step.program.layer(
        f"{prefix}BatchNorm{max(step.rank - 2, 1)}d",
        tensors,
        num_features=size,
        eps=short_float(op.number("eps")),
        momentum=round(1 - short_float(op.number("momentum")), 9),
    )
    axis = op.axis() if op.text("axis") else 1
    y = f"{layer}({step.x})"
    if axis != 1:
        y = f"{layer}({step.x}.movedim({axis}, 1)).movedim(1, {axis})"
    return f"F.relu({y})" if op.node.op.endswith("ReLU") else y


@rule("LeakyReLU")
def leaky_relu(op: Operation, step: Step) -> str | None:
    kind, _ = op.text("act_type"), op.text("slope")
    lower, upper = (short_float(op.number(f"{side}_bound")) for side in ("lower", "upper"))
    if kind == "rrelu":
        return step.call("nn.RReLU", lower=lower, upper=upper)
    if kind == "prelu" and step.has_weights and len(step.shape(1)) == 1 < step.rank:
        return step.call("nn.PReLU", num_parameters=step.shape(1)[0])
    return f"F.gelu({step.x})" if kind == "gelu" else None


@rule("Dropout")
def dropout(op: Operation, step: Step) -> str:
    op.without_effect("mode")  # "always" is a random operator, and refused as one
    rate, shared = short_float(op.number("p")), op.integers("axes")
    if not shared:
        return step.call("nn.Dropout", p=rate)
    x = step.named()
    shape = as_tuple(1 if axis in shared else f"{x}.shape[{axis}]" for axis in range(step.rank))
    return f"({x} * {step.call('nn.Dropout', step.result(f'{x}.new_ones({shape})'), p=rate)})"


@rule("Pooling")
def pooling(op: Operation, step: Step) -> str | None:
    kind, convention = op.text("pool_type"), op.text("pooling_convention")
    if op.flag("global_pool") or kind not in ("max", "avg") or convention == "same":
        return None
    kernel = op.integers("kernel")
    strides = op.integers("stride") or [1] * len(kernel)
    pad = op.integers("pad")[: len(kernel)] or [0] * len(kernel)
    is_full = convention == "full"
    # PyTorch pads by at most half a window, and drops a last window that starts in the padding.
    fits = all(2 * p <= k and (s + p <= k or not is_full) for k, s, p in zip(kernel, strides, pad))
    if not fits or (op.text("layout") or "").endswith("C"):
        return None
    op.without_effect("p_value")
    skips_pad = op.text("count_include_pad") == "0" and kind == "avg"
    options = [per_axis(kernel), per_axis(strides), *[f"padding={per_axis(pad)}"] * any(pad)]
    options += ["ceil_mode=True"] * is_full + ["count_include_pad=False"] * skips_pad
    return f"F.{kind}_pool{len(kernel)}d({step.x}, {listed(options)})"


@rule("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(op: Operation, step: Step) -> str:
    return f"F.adaptive_avg_pool2d({step.x}, {per_axis(op.integers('output_size') or [1])})"


@rule("BlockGrad", "_copy")
def stop_gradient(op: Operation, step: Step) -> str | None:
    return f"{step.x}.detach()" if stops_gradient(op.node) else None


@rule("_contrib_gradientmultiplier")
def scale_gradient(op: Operation, step: Step) -> str | None:
    if "float" not in op.dtype:
        return None
    op.without_effect("is_int")
    x = step.named()
    return f"({x}.detach() + ({x} - {x}.detach()) * {literal(short_float(op.number('scalar')))})"


@rule("_contrib_round_ste", "_contrib_sign_ste")
def straight_through(op: Operation, step: Step) -> str:
    x = step.named()
    size = f" * torch.floor({x}.abs() + 0.5)" * (op.node.op == "_contrib_round_ste")
    return f"((torch.sign({x}){size}).detach() + ({x} - {x}.detach()))"


@rule("_contrib_div_sqrt_dim")
def div_sqrt_dim(op: Operation, step: Step) -> str:
    return f"({step.named()} / {step.x}.shape[-1] ** 0.5)"


@rule("_contrib_arange_like")
def arange_like(op: Operation, step: Step) -> str | None:
    is_plain = (op.number("start"), op.number("step"), op.integer("repeat")) == (0, 1, 1)
    if not is_plain or op.text("axis") is None:
        return None
    extent = f"{step.x}.shape[{op.axis()}]"
    return f"torch.arange({extent}, dtype=torch.{op.dtype}, device={DEVICE})"


@rule("stack", "_npi_stack")
def stack(op: Operation, step: Step) -> str:
    op.without_effect("num_args")
    return f"torch.stack([{listed(step.codes())}], dim={op.integer('axis')})"


@rule("SliceChannel")
def unbind(op: Operation, step: Step) -> list[str] | None:
    if not op.flag("squeeze_axis") or op.integer("num_outputs") == 1:
        return None
    tokens = [step.program.token() for _ in range(op.integer("num_outputs"))]
    step.program.assign(listed(tokens), f"{step.x}.unbind({op.axis()})")
    return tokens
