"""What models.py builds with, in PyTorch, and its fastest plain training step on a CPU."""

from collections.abc import Callable
from typing import Optional

import torch
from models import MODELS, Array, Layer
from timing import Step
from torch import nn
from torch.nn import functional


class Lambda(nn.Module):
    def __init__(self, forward: Callable[..., Array], *parts: Layer) -> None:
        super().__init__()
        self.function, self.parts = forward, nn.ModuleList(parts)

    def forward(self, x: Array) -> Array:
        return self.function(x, *self.parts)


class Kit:
    layer, chain, dense, relu, gelu = Lambda, nn.Sequential, nn.Linear, nn.ReLU, nn.GELU
    dropout, embedding = nn.Dropout, nn.Embedding
    concat, permute, times, softplus = torch.cat, torch.permute, torch.mul, functional.softplus

    def conv(
        self,
        ins: int,
        outs: int,
        size: int,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        pad: Optional[int] = None,
        rank: int = 2,
        bias: bool = False,
    ) -> Layer:
        pad = size // 2 * dilation if pad is None else pad
        return getattr(nn, f"Conv{rank}d")(ins, outs, size, stride, pad, dilation, groups, bias)

    def norm(self, kind: str, width: int) -> Layer:
        if kind == "group":
            return nn.GroupNorm(8, width)
        if kind == "instance":
            return nn.InstanceNorm2d(width, affine=True)
        kinds = {"batch": nn.BatchNorm2d, "layer": nn.LayerNorm}
        return kinds[kind](width)

    def global_pool(self, rank: int) -> Layer:
        return self.chain(getattr(nn, f"AdaptiveAvgPool{rank}d")(1), nn.Flatten())

    def lstm(self, ins: int, outs: int, dropout: float = 0) -> Layer:
        return Lambda(lambda x, lstm: lstm(x)[0], nn.LSTM(ins, outs, 2, dropout=dropout))

    def cross_entropy(self, scores: Array, labels: Array) -> Array:
        return functional.cross_entropy(scores, labels, reduction="none")

    def first_token(self, x: Array) -> Array:
        return x[:, 0]

    def halves(self, x: Array, axis: int) -> list[Array]:
        return x.chunk(2, axis)

    def mean(self, x: Array, axes: tuple[int, ...]) -> Array:
        return x.mean(axes, keepdim=True)

    def product(self, a: Array, b: Array, transposed: bool = False) -> Array:
        return a @ (b.mT if transposed else b)

    def reflect(self, x: Array) -> Array:
        return functional.pad(x, (1, 1, 1, 1), "reflect")

    def resize(self, x: Array, side: int) -> Array:
        return functional.interpolate(x, side, mode="bilinear", align_corners=True)

    def softmax(self, x: Array) -> Array:
        return x.softmax(-1)

    def upsample(self, x: Array) -> Array:
        return functional.interpolate(x, scale_factor=2)


def make_step(name: str, form: str, in_bfloat16: bool, is_compiled: bool) -> Step:
    model, k, trains = MODELS[name], Kit(), form != "infer"
    net, x, y = model.build(k), torch.from_numpy(model.x.draw()), torch.from_numpy(model.y.draw())
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim):
        net, x = net.to(memory_format=layout), x.to(memory_format=layout)
    net.train(trains)
    optimizer = torch.optim.SGD(net.parameters(), 1e-4, 0.9, fused=True)
    forward = (lambda x: model.loss(k, net(x), y).mean()) if trains else net
    forward = torch.compile(forward) if is_compiled else forward

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, in_bfloat16), torch.set_grad_enabled(trains):
            result = forward(x)
        if trains:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()

    return step
