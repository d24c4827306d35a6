"""What models.py builds with, in Gluon, and an unedited loop's step in each form."""

from collections.abc import Callable
from functools import partial
from typing import Any, Optional

import mxamp  # noqa: F401

import models
import mxnet as mx
from models import MODELS, Array, Layer, classifying
from mxnet import autograd, gluon
from mxnet.gluon import nn
from timing import Step

SGD = {"learning_rate": 1e-4, "momentum": 0.9}


class Lambda(gluon.HybridBlock):
    def __init__(self, forward: Callable[..., Array], *parts: Layer) -> None:
        super().__init__()
        self.function, self.parts = forward, Kit.chain(*parts)

    def hybrid_forward(self, F: Any, *inputs: Array) -> Array:
        return self.function(*inputs, *self.parts)


def ops(x: Array) -> Any:
    return mx.sym if isinstance(x, mx.sym.Symbol) else mx.nd


class Kit:
    layer, dropout, embedding, gelu = Lambda, nn.Dropout, nn.Embedding, nn.GELU
    relu = partial(nn.Activation, "relu")

    @staticmethod
    def chain(*layers: Layer) -> Layer:
        net = nn.HybridSequential()
        net.add(*layers)
        return net

    def dense(self, ins: int, outs: int) -> Layer:
        return nn.Dense(outs, flatten=False, in_units=ins)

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
        kind = getattr(nn, f"Conv{rank}D")
        return kind(outs, size, stride, pad, dilation, groups, use_bias=bias, in_channels=ins)

    def norm(self, kind: str, width: int) -> Layer:
        if kind == "group":
            return nn.GroupNorm(8)
        others = {"instance": nn.InstanceNorm, "layer": nn.LayerNorm}
        return others.get(kind, nn.BatchNorm)(scale=True, in_channels=width)

    def global_pool(self, rank: int) -> Layer:
        return self.chain(getattr(nn, f"GlobalAvgPool{rank}D")(), nn.Flatten())

    def lstm(self, ins: int, outs: int, dropout: float = 0) -> Layer:
        return gluon.rnn.LSTM(outs, 2, dropout=dropout, input_size=ins)

    def concat(self, parts: list[Array], axis: int) -> Array:
        return ops(parts[0]).concat(*parts, dim=axis)

    def cross_entropy(self, scores: Array, labels: Array) -> Array:
        return -scores.log_softmax(axis=1).pick(labels, axis=1)

    def first_token(self, x: Array) -> Array:
        return x.slice_axis(axis=1, begin=0, end=1).flatten()

    def halves(self, x: Array, axis: int) -> list[Array]:
        return list(x.split(2, axis=axis))

    def mean(self, x: Array, axes: tuple[int, ...]) -> Array:
        return x.mean(axis=axes, keepdims=True)

    def permute(self, x: Array, axes: tuple[int, ...]) -> Array:
        return x.transpose(axes)

    def product(self, a: Array, b: Array, transposed: bool = False) -> Array:
        return ops(a).batch_dot(a, b, transpose_b=transposed)

    def reflect(self, x: Array) -> Array:
        return x.pad(mode="reflect", pad_width=(0, 0, 0, 0, 1, 1, 1, 1))

    def resize(self, x: Array, side: int) -> Array:
        return ops(x).contrib.BilinearResize2D(x, height=side, width=side)

    def softmax(self, x: Array) -> Array:
        return x.softmax()

    def softplus(self, x: Array) -> Array:
        return ops(x).Activation(x, act_type="softrelu")

    def times(self, a: Array, b: Array) -> Array:
        return ops(a).broadcast_mul(a, b)

    def upsample(self, x: Array) -> Array:
        return ops(x).UpSampling(x, scale=2, sample_type="nearest")


def unrolled(k: Kit, units: int, steps: int) -> Layer:
    """Two layers of LSTM cells, as DeepAR has them."""
    cells = gluon.rnn.HybridSequentialRNNCell()
    for _ in range(2):
        cells.add(gluon.rnn.LSTMCell(units, input_size=units))
    body = k.layer(lambda x, cells: cells.unroll(steps, x, merge_outputs=True)[0], cells)
    return k.chain(body, nn.Dense(10))


def narrow_convolutions(k: Kit) -> Layer:
    layers = (nn.Conv1D(30, 3, dilation=2**i, padding=2**i, activation="relu") for i in range(4))
    return k.chain(*layers, nn.Dense(10))


def from_zoo(name: str, _: Kit) -> Layer:
    return gluon.model_zoo.vision.get_model(name, classes=10)


# These are too small to gain from bfloat16. "fastest" must not slow them.
SMALL_MODELS = {
    "small-mlp": classifying(partial(models.mlp, widths=(20, 64, 64)), 32, 20),
    "small-cells": classifying(partial(unrolled, units=40, steps=24), 32, 24, 40),
    "small-conv1d": classifying(narrow_convolutions, 32, 8, 96),
    "small-attention": classifying(lambda k: models.bert_layer(k, 32, 4, 20), 16, 20, 32),
}
ZOO = ["resnet18_v1", "resnet50_v1", "vgg11", "densenet121", "squeezenet1.1", "mobilenetv2_1.0"]
# They have no twin in PyTorch, and run only when they are named.
GLUON_ONLY = {
    **SMALL_MODELS,
    "cells": classifying(partial(unrolled, units=320, steps=30), 32, 30, 320),
    **{name: classifying(partial(from_zoo, name), 4, 3, 224, 224) for name in ZOO},
}


def make_step(name: str, form: str) -> Step:
    """The step returns the loss, or in inference the norm of the first outputs."""
    model, k = (MODELS | GLUON_ONLY)[name], Kit()
    mx.random.seed(0)
    x, y = (mx.nd.array(data.draw(), dtype="float32") for data in (model.x, model.y))
    net = model.build(k)
    whole = Lambda(lambda x, y, net: model.loss(k, net(x), y).mean(), net)
    whole.initialize(mx.init.Xavier())
    if form == "module":
        return module_step(whole, x, y)
    whole.hybridize(form != "eager")
    trainer = gluon.Trainer(whole.collect_params(), "sgd", SGD)

    def train() -> float:
        with autograd.record():
            loss = whole(x, y)
        loss.backward()
        trainer.step(1)
        mx.nd.waitall()
        return float(loss.asscalar())

    def infer() -> float:
        return float(net(x).reshape(-1)[:1000].norm().asscalar())

    return infer if form == "infer" else train


def module_step(whole: Layer, x: Array, y: Array) -> Step:
    symbol = mx.sym.MakeLoss(whole(mx.sym.var("x"), mx.sym.var("y")))
    module, batch = mx.mod.Module(symbol, ["x"], ["y"]), mx.io.DataBatch([x], [y])

    def train() -> float:
        if not module.binded:  # binding is part of the first step, as tracing is for a block
            module.bind([("x", x.shape)], [mx.io.DataDesc("y", y.shape, layout="")])
            module.init_params(mx.init.Xavier())
            module.init_optimizer(optimizer_params={**SGD, "rescale_grad": 1})
        module.forward_backward(batch)
        module.update()
        mx.nd.waitall()
        return float(module.get_outputs()[0].asscalar())

    return train
