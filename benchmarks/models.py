"""The models of the whole-step benchmark, each with a batch, and their twins in PyTorch."""

from typing import Any, Callable, NamedTuple

import mxamp  # noqa: F401

from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision


class Model(NamedTuple):
    build: Callable[[], Any]
    shape: tuple[int, ...]


def mlp() -> Any:
    net = nn.HybridSequential()
    net.add(*(nn.Dense(2048, "relu") for _ in range(3)), nn.Dense(10))
    return net


class EncoderLayer(gluon.HybridBlock):
    """One layer of BERT-base, with batch_dot attention, and a classifier on the first token."""

    def __init__(self, width: int = 768, heads: int = 12, causal_length: int = 0) -> None:
        super().__init__()
        self.heads, self.causal_length = heads, causal_length
        self.query, self.key, self.value, self.merge, self.shrink = (
            nn.Dense(width, flatten=False) for _ in range(5)
        )
        self.expand, self.gelu = nn.Dense(4 * width, flatten=False), nn.GELU()
        self.norm1, self.norm2 = nn.LayerNorm(), nn.LayerNorm()
        self.dropout, self.classify = nn.Dropout(0.1), nn.Dense(10)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        q, k, v = (
            layer(x).reshape((0, 0, self.heads, -1)).transpose((0, 2, 1, 3)).reshape((-3, 0, 0))
            for layer in (self.query, self.key, self.value)
        )
        scores = F.batch_dot(F.contrib.div_sqrt_dim(q), k, transpose_b=True)
        if self.causal_length:
            places = F.arange(self.causal_length)
            is_later = F.broadcast_lesser(places.reshape((1, -1, 1)), places.reshape((1, 1, -1)))
            scores = F.broadcast_add(scores, is_later * -1e9)
        context = F.batch_dot(self.dropout(F.softmax(scores)), v)
        context = context.reshape((-4, -1, self.heads, 0, 0)).transpose((0, 2, 1, 3))
        x = self.norm1(x + self.dropout(self.merge(context.reshape((0, 0, -1)))))
        x = self.norm2(x + self.dropout(self.shrink(self.gelu(self.expand(x)))))
        return self.classify(F.slice_axis(x, axis=1, begin=0, end=1))


def chain(*layers: Any) -> Any:
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def recurrent(kind: Any, units: int, layers: int, shape: tuple[int, ...], **more: Any) -> Model:
    settings = {"layout": "NTC", "input_size": shape[-1], **more}
    return Model(lambda: chain(kind(units, layers, **settings), nn.Dense(10)), shape)


class Unrolled(gluon.HybridBlock):
    """Two layers of LSTM cells, as DeepAR has them."""

    def __init__(self, units: int, steps: int) -> None:
        super().__init__()
        self.steps, self.classify = steps, nn.Dense(10)
        self.cells = gluon.rnn.HybridSequentialRNNCell()
        for _ in range(2):
            self.cells.add(gluon.rnn.LSTMCell(units, input_size=units))

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.classify(self.cells.unroll(self.steps, x, merge_outputs=True)[0])


class UNet(gluon.HybridBlock):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()

        def pair(width: int) -> Any:
            layers = [
                (nn.Conv2D(width, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))
                for _ in "12"
            ]
            return chain(*layers[0], *layers[1])

        self.down, self.up = chain(*map(pair, widths)), chain(*map(pair, widths[-2::-1]))
        self.grow = chain(*(nn.Conv2DTranspose(width, 2, 2) for width in widths[-2::-1]))
        self.pool, self.classify = nn.MaxPool2D(), chain(nn.Conv2D(10, 1), nn.GlobalAvgPool2D())

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        skips = [self.down[0](x)]
        for layers in self.down[1:]:
            skips.append(layers(self.pool(skips[-1])))
        x = skips.pop()
        for grow, layers in zip(self.grow, self.up):
            x = layers(F.concat(grow(x), skips.pop()))
        return F.flatten(self.classify(x))


def narrow_convolutions() -> Any:
    layers = (nn.Conv1D(30, 3, dilation=2**i, padding=2**i, activation="relu") for i in range(4))
    return chain(*layers, nn.Dense(10))


def with_prelu() -> Any:
    """The layers of face recognition networks."""
    stages = ((nn.Conv2D(64, 3, padding=1), nn.BatchNorm(), nn.PReLU()) for _ in range(4))
    return chain(
        *(layer for stage in stages for layer in stage), nn.GlobalAvgPool2D(), nn.Dense(10)
    )


def zoo(name: str, batch: int, size: int) -> Model:
    return Model(lambda: vision.get_model(name, classes=10), (batch, 3, size, size))


MODELS = {
    "mlp": Model(mlp, (512, 784)),
    "resnet18": zoo("resnet18_v1", 16, 112),
    "resnet50": zoo("resnet50_v1", 16, 112),
    "alexnet": zoo("alexnet", 32, 224),
    "vgg11": zoo("vgg11", 16, 112),
    "densenet121": zoo("densenet121", 4, 224),
    "inceptionv3": zoo("inceptionv3", 4, 299),
    "squeezenet": zoo("squeezenet1.1", 16, 224),
    "mobilenet": zoo("mobilenet1.0", 16, 112),
    "mobilenetv2": zoo("mobilenetv2_1.0", 16, 112),
    "prelu": Model(with_prelu, (8, 3, 56, 56)),
    "bert-layer": Model(EncoderLayer, (8, 128, 768)),
    "decoder": Model(lambda: EncoderLayer(256, 8, causal_length=512), (4, 512, 256)),
    "lstm": recurrent(gluon.rnn.LSTM, 512, 2, (32, 35, 512)),
    "gru": recurrent(gluon.rnn.GRU, 384, 2, (48, 50, 256)),
    "bilstm": recurrent(gluon.rnn.LSTM, 256, 2, (32, 60, 300), bidirectional=True),
    "cells": Model(lambda: Unrolled(320, 30), (32, 30, 320)),
    "unet": Model(UNet, (4, 3, 96, 96)),
}
# These are too small to gain from bfloat16. "fastest" must not slow them.
SMALL_MODELS = {
    "small-mlp": Model(
        lambda: chain(nn.Dense(64, "relu"), nn.Dense(64, "relu"), nn.Dense(10)), (32, 20)
    ),
    "small-cells": Model(lambda: Unrolled(40, 24), (32, 24, 40)),
    "small-conv1d": Model(narrow_convolutions, (32, 8, 96)),
    "small-attention": Model(lambda: EncoderLayer(32, 4), (16, 20, 32)),
}
