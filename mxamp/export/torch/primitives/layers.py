"""The steps that PyTorch has a layer or a window function for."""

from __future__ import annotations

from mxamp.export.torch.primitives.shapes import padded
from mxamp.export.torch.program import listed, numbers, per_axis, short_float
from mxamp.export.torch.steps import Step, writes
from mxamp.graph.attributes import Unsupported


@writes("Conv", "ConvTranspose")
def convolution(step: Step) -> str:
    attrs, count = step.attrs, step.rank - 2
    pads, groups = attrs.get("pads", [0] * 2 * count), attrs.get("group", 1)
    window = {
        "stride": per_axis(attrs.get("strides", [1])),
        "padding": per_axis(pads[:count]),
        "dilation": per_axis(attrs.get("dilations", [1])),
        "groups": str(groups),
    }
    if is_transposed := step.op == "ConvTranspose":
        extra = zip(pads, pads[count:], attrs.get("output_padding", [0] * count))
        window["output_padding"] = per_axis([start - end + more for start, end, more in extra])
    if not step.has_weights:
        options = [f"{key}={value}" for key, value in window.items()]
        name = "conv_transpose" if is_transposed else "conv"
        return f"F.{name}{count}d({listed([*step.codes(), *options])})"
    first, second, *kernel = step.shape(1)
    inputs, outputs = (first, second * groups) if is_transposed else (second * groups, first)
    sizes = {"in_channels": inputs, "out_channels": outputs, "kernel_size": per_axis(kernel)}
    return step.call(f"nn.{step.op}{count}d", None, **sizes, **window, bias=len(step.inputs) > 2)


@writes("LayerNormalization")
def layer_norm(step: Step) -> str:
    eps = short_float(step.attrs["epsilon"])
    if step.has_weights:
        return step.call("nn.LayerNorm", normalized_shape=step.shape(1)[0], eps=eps)
    x = step.named()
    return f"F.layer_norm({x}, {x}.shape[-1:], {listed(step.codes(1))}, {eps})"


@writes("InstanceNormalization")
def instance_norm(step: Step) -> str:
    eps = short_float(step.attrs["epsilon"])
    if step.has_weights and 3 <= step.rank <= 5:
        kind = f"nn.InstanceNorm{step.rank - 2}d"
        return step.call(kind, num_features=step.shape(1)[0], eps=eps, affine=True)
    return f"F.instance_norm({step.x}, weight={step.code(1)}, bias={step.code(2)}, eps={eps})"


@writes("PRelu")
def prelu(step: Step) -> str:
    x = step.named()
    return f"torch.where({x} > 0, {x}, {x} * {step.code(1)})"


@writes("GlobalMaxPool")
def global_max(step: Step) -> str:
    return f"F.adaptive_max_pool{step.rank - 2}d({step.x}, 1)"


@writes("MaxPool", "AveragePool")
def pooling(step: Step) -> str:
    """With any padding. The windows that PyTorch can pad itself never get here."""
    kernel, pads = step.attrs["kernel_shape"], step.attrs.get("pads", [])
    window = f"{per_axis(kernel)}, {per_axis(step.attrs['strides'])}"
    if step.op == "MaxPool":
        x = padded(step.x, pads, ", value=-torch.inf")
        return f"F.max_pool{len(kernel)}d({x}, {window})"

    def mean(x: object) -> str:
        return f"F.avg_pool{len(kernel)}d({padded(x, pads, '')}, {window})"

    if step.attrs.get("count_include_pad") or not any(pads):
        return mean(step.x)
    return f"({mean(step.named())} / {mean(f'torch.ones_like({step.x}[:1, :1])')})"


@writes("GridSample")
def sample(step: Step) -> str:
    """The decompositions interpolate linearly, with zeros around."""
    is_aligned = bool(step.attrs.get("align_corners"))
    return f"F.grid_sample({listed(step.codes())}, align_corners={is_aligned})"


@writes("Resize")
def resize(step: Step) -> str:
    grid = (step.attrs["mode"], step.attrs["coordinate_transformation_mode"])
    modes = {
        ("nearest", "asymmetric"): "mode='nearest'",
        ("linear", "align_corners"): "mode='bilinear', align_corners=True",
        ("linear", "pytorch_half_pixel"): "mode='bilinear'",
    }
    if grid not in modes:
        raise Unsupported("this interpolation")
    key = "scale_factor" if "float" in step.inputs[1].dtype else "size"
    return f"F.interpolate({step.x}, {key}={per_axis(numbers(step.inputs[1])[2:])}, {modes[grid]})"
