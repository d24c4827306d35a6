"""A Gluon MLP, ResNet, LSTM or encoder layer as a PyTorch module with the same weights."""

from typing import Any

import torch
from models import EncoderLayer
from mxnet.gluon import nn, rnn
from mxnet.gluon.model_zoo import vision


class Residual(torch.nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.body = twin(block.body)
        self.shortcut = twin(block.downsample) if block.downsample else torch.nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.body(x) + self.shortcut(x))


class Lstm(torch.nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.layers = torch.nn.LSTM(
            block._input_size, block._hidden_size, block._num_layers, batch_first=True
        )
        for name, param in self.layers.named_parameters():
            kind, source, layer = name.split("_")
            theirs = getattr(block, f"{layer}_{source[0]}2h_{kind}")
            param.data = torch.from_numpy(theirs.data().asnumpy())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)[0]


class Encoder(torch.nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        for name in ("query", "key", "value", "merge", "expand", "shrink", "classify"):
            self.add_module(name, twin(getattr(block, name)))
        self.norm1, self.norm2 = (torch.nn.LayerNorm(block.norm1.gamma.shape) for _ in range(2))
        self.heads, self.dropout = block.heads, torch.nn.Dropout(0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projections = (layer(x) for layer in (self.query, self.key, self.value))
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projections)
        context = torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1)
        x = self.norm1(x + self.dropout(self.merge(context.transpose(1, 2).flatten(2))))
        x = self.norm2(x + self.dropout(self.shrink(torch.nn.functional.gelu(self.expand(x)))))
        return self.classify(x[:, :1])


def twin(block: Any) -> torch.nn.Module:
    settings = getattr(block, "_kwargs", {})
    if isinstance(block, (rnn.LSTM, EncoderLayer)):
        return (Lstm if isinstance(block, rnn.LSTM) else Encoder)(block)
    if isinstance(block, nn.HybridSequential):
        return torch.nn.Sequential(*map(twin, block))
    if isinstance(block, vision.ResNetV1):
        return torch.nn.Sequential(twin(block.features), twin(block.output))
    if isinstance(block, (vision.BasicBlockV1, vision.BottleneckV1)):
        return Residual(block)
    if isinstance(block, nn.Activation):
        return torch.nn.ReLU(inplace=True)
    if isinstance(block, nn.BatchNorm):
        norm = torch.nn.BatchNorm2d(block.gamma.shape[0])
        norm.weight.data = torch.from_numpy(block.gamma.data().asnumpy())
        return norm
    if isinstance(block, nn.GlobalAvgPool2D):
        return torch.nn.AdaptiveAvgPool2d(1)
    if isinstance(block, nn.MaxPool2D):
        return torch.nn.MaxPool2d(settings["kernel"], settings["stride"], settings["pad"])
    (outputs, inputs, *kernel), has_bias = block.weight.shape, block.bias is not None
    if kernel:
        geometry = kernel, settings["stride"], settings["pad"]
        layer = torch.nn.Conv2d(inputs, outputs, *geometry, bias=has_bias)
    else:
        layer = torch.nn.Linear(inputs, outputs, bias=has_bias)
    for name, param in layer.named_parameters():
        param.data = torch.from_numpy(getattr(block, name).data().asnumpy())
    if kernel or not block._flatten:
        return layer
    return torch.nn.Sequential(torch.nn.Flatten(), layer, *([twin(block.act)] if block.act else []))
