"""The kinds of model, each written once for Gluon and PyTorch.

`k` is the kit of one framework: see gluon_kit.py and torch_kit.py. `k.layer(forward, *parts)` makes
a layer that calls `forward(x, *parts)`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Kit = Layer = Array = Any


class Data(NamedTuple):
    shape: tuple[int, ...]
    ids: int = 0  # above 0, the values are integers below this

    def draw(self) -> np.ndarray:
        random = np.random.default_rng(len(self.shape))
        if self.ids:
            return random.integers(self.ids, size=self.shape)
        return random.standard_normal(self.shape, "float32")


def squared_error(k: Kit, output: Array, target: Array) -> Array:
    return (output - target).square()


def cross_entropy(k: Kit, output: Array, target: Array) -> Array:
    return k.cross_entropy(output, target)


def gaussian_likelihood(k: Kit, output: Array, target: Array) -> Array:
    mean, spread = k.halves(output, 2)
    deviation = k.softplus(spread) + 1e-3
    return deviation.log() + 0.5 * ((target - mean) / deviation).square()


class Model(NamedTuple):
    build: Callable[[Kit], Layer]
    x: Data
    y: Data
    loss: Callable[[Kit, Array, Array], Array] = squared_error


def relu(x: Array) -> Array:
    return x.relu()


def relu6(x: Array) -> Array:
    return x.clip(0, 6)


def swish(x: Array) -> Array:
    return x * x.sigmoid()


def hard_swish(x: Array) -> Array:
    return x * (x + 3).clip(0, 6) / 6


def skip(k: Kit, *layers: Layer) -> Layer:
    return k.layer(lambda x, body: x + body(x), k.chain(*layers))


def conv_norm(
    k: Kit, ins: int, outs: int, size: int = 3, act: Any = relu, norm: str = "batch", **more: int
) -> Layer:
    last = [] if act is None else [k.relu() if act is relu else k.layer(act)]
    return k.chain(k.conv(ins, outs, size, **more), k.norm(norm, outs), *last)


def classifier(k: Kit, width: int, rank: int = 2) -> Layer:
    return k.chain(k.global_pool(rank), k.dense(width, 10))


def mlp(k: Kit, widths: tuple[int, ...] = (784, 2048, 2048, 2048)) -> Layer:
    hidden = (k.chain(k.dense(*pair), k.relu()) for pair in zip(widths, widths[1:]))
    return k.chain(*hidden, k.dense(widths[-1], 10))


def resnet(k: Kit, norm: str = "batch") -> Layer:
    unit, layers = partial(conv_norm, k, norm=norm), []
    for ins, outs in ((3, 64), (64, 128), (128, 256)):
        layers.append(unit(ins, outs, stride=2))
        for _ in range(2):
            layers += [skip(k, unit(outs, outs), unit(outs, outs, act=None)), k.relu()]
    return k.chain(*layers, classifier(k, 256))


def mobile(k: Kit, act: Callable[[Array], Array], excites: bool = False) -> Layer:
    """Inverted residual blocks, with squeeze and excitation if it `excites`."""

    def excite(x: Array, gate: Layer) -> Array:
        return k.times(x, gate(k.mean(x, (2, 3))).sigmoid())

    layers, widths = [conv_norm(k, 3, 16, act=act, stride=2)], (16, 24, 24, 40, 40, 80, 80, 80)
    for ins, outs in zip(widths, widths[1:]):
        wide = 6 * ins
        body = [
            conv_norm(k, ins, wide, 1, act),
            conv_norm(k, wide, wide, 3, act, stride=1 + (ins != outs), groups=wide),
        ]
        if excites:
            gate = k.chain(k.conv(wide, ins // 4, 1), k.relu(), k.conv(ins // 4, wide, 1))
            body.append(k.layer(excite, gate))
        body.append(conv_norm(k, wide, outs, 1, None))
        layers.append(skip(k, *body) if ins == outs else k.chain(*body))
    return k.chain(*layers, classifier(k, widths[-1]))


def shufflenet(k: Kit) -> Layer:
    def shuffled(width: int, side: int) -> Layer:
        def forward(x: Array, branch: Layer) -> Array:
            kept, changed = k.halves(x, 1)
            both = k.concat([kept, branch(changed)], 1).reshape((-1, 2, half, side, side))
            return k.permute(both, (0, 2, 1, 3, 4)).reshape((-1, width, side, side))

        half = width // 2
        unit = partial(conv_norm, k, half, half)
        return k.layer(forward, k.chain(unit(1), unit(3, None, groups=half), unit(1)))

    layers = [conv_norm(k, 3, 24, stride=2)]
    for ins, outs, side in ((24, 116, 28), (116, 232, 14)):
        layers += [conv_norm(k, ins, ins, 3, None, stride=2, groups=ins)]
        layers += [conv_norm(k, ins, outs, 1), *(shuffled(outs, side) for _ in range(3))]
    return k.chain(*layers, classifier(k, 232))


def generator(k: Kit) -> Layer:
    unit = partial(conv_norm, k, norm="instance")

    def mirrored() -> Layer:
        return k.chain(k.layer(k.reflect), unit(128, 128, pad=0))

    down = [unit(3, 32), unit(32, 64, stride=2), unit(64, 128, stride=2)]
    middle = [skip(k, mirrored(), mirrored()) for _ in range(2)]
    up = [k.chain(k.layer(k.upsample), unit(ins, ins // 2)) for ins in (128, 64)]
    return k.chain(*down, *middle, *up, k.conv(32, 3, 3), k.layer(lambda x: x.tanh()))


def segmenter(k: Kit) -> Layer:
    body = [conv_norm(k, *pair, stride=2) for pair in ((3, 32), (32, 64), (64, 128))]
    body += [conv_norm(k, 128, 128, dilation=rate) for rate in (2, 4)]
    return k.chain(*body, k.conv(128, 21, 1), k.layer(lambda x: k.resize(x, 128)))


def video(k: Kit) -> Layer:
    """It has no BatchNorm, whose backward pass fails in stock MXNet after such a convolution."""
    plan = ((3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2))
    layers = (k.chain(k.conv(i, o, 3, s, rank=3, bias=True), k.relu()) for i, o, s in plan)
    return k.chain(*layers, classifier(k, 128, rank=3))


def wavenet(k: Kit) -> Layer:
    def gate(x: Array) -> Array:
        signal, opening = k.halves(x, 1)
        return signal.tanh() * opening.sigmoid()

    conv = partial(k.conv, rank=1, bias=True)
    blocks = ((conv(64, 128, 3, dilation=2**i), k.layer(gate), conv(64, 64, 1)) for i in range(6))
    return k.chain(*(skip(k, *block) for block in blocks))


def attention(k: Kit, width: int, heads: int, steps: int, dropout: float = 0) -> Layer:
    size = width // heads

    def swapped(x: Array, *shape: int) -> Array:
        return k.permute(x.reshape((-1, *shape, size)), (0, 2, 1, 3))

    def forward(x: Array, merge: Layer, drop: Layer, *projections: Layer) -> Array:
        parts = (swapped(each(x), steps, heads) for each in projections)
        query, key, value = (part.reshape((-1, steps, size)) for part in parts)
        weights = k.softmax(k.product(query, key, transposed=True) * size**-0.5)
        mixed = k.product(drop(weights) if dropout else weights, value)
        return merge(swapped(mixed, heads, steps).reshape((-1, steps, width)))

    merge, *projections = (k.dense(width, width) for _ in range(4))
    return k.layer(forward, merge, k.dropout(dropout), *projections)


def bert_layer(k: Kit, width: int = 768, heads: int = 12, steps: int = 128) -> Layer:
    """With a classifier on the first token."""
    mix = skip(k, attention(k, width, heads, steps, 0.1), k.dropout(0.1))
    feed = skip(k, k.dense(width, 4 * width), k.gelu(), k.dense(4 * width, width), k.dropout(0.1))
    norms = [k.norm("layer", width) for _ in range(2)]
    return k.chain(mix, norms[0], feed, norms[1], k.layer(k.first_token), k.dense(width, 10))


def decoder(k: Kit, width: int = 384) -> Layer:
    """Its RMS normalisation and gated GELU are written out of single operators."""

    def rms(x: Array) -> Array:
        return k.times(x, (k.mean(x.square(), (2,)) + 1e-6).rsqrt())

    def gated(x: Array, up: Layer, gate: Layer) -> Array:
        x, opening = up(x), gate(x)
        return 0.5 * x * (1 + ((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) * opening

    layers = []
    for _ in range(2):
        feed = k.layer(gated, k.dense(width, 1024), k.dense(width, 1024))
        layers.append(skip(k, k.layer(rms), attention(k, width, 6, 256)))
        layers.append(skip(k, k.layer(rms), feed, k.dense(1024, width)))
    return k.chain(*layers)


def language_model(k: Kit) -> Layer:
    body = [k.dropout(0.2), k.lstm(200, 200, 0.2), k.dropout(0.2)]
    head = [k.dense(200, 20_000), k.layer(lambda x: x.reshape((-1, 20_000)))]
    return k.chain(k.embedding(20_000, 200), *body, *head)


def recommender(k: Kit) -> Layer:
    joined = k.layer(lambda x: x.reshape((-1, 26 * 32)))
    return k.chain(k.embedding(500_000, 32), joined, mlp(k, (26 * 32, 512, 256)))


def forecaster(k: Kit) -> Layer:
    hidden = (k.chain(k.dense(ins, 256), k.layer(lambda x: x.tanh())) for ins in (32, 256))
    return k.chain(*hidden, k.dense(256, 2 * 64))


def classifying(build: Callable[[Kit], Layer], *shape: int, ids: int = 0) -> Model:
    return Model(build, Data(shape, ids), Data(shape[:1], 10), cross_entropy)


def reconstructing(build: Callable[[Kit], Layer], *shape: int) -> Model:
    return Model(build, Data(shape), Data(shape))


MODELS = {
    "mlp": classifying(mlp, 256, 784),
    "resnet": classifying(resnet, 8, 3, 64, 64),
    "groupnorm": classifying(partial(resnet, norm="group"), 8, 3, 64, 64),
    "mobile": classifying(partial(mobile, act=relu6), 8, 3, 128, 128),
    "efficient": classifying(partial(mobile, act=swish, excites=True), 8, 3, 128, 128),
    "hardswish": classifying(partial(mobile, act=hard_swish), 8, 3, 128, 128),
    "shuffle": classifying(shufflenet, 16, 3, 112, 112),
    "generator": reconstructing(generator, 4, 3, 64, 64),
    "segmenter": Model(segmenter, Data((8, 3, 128, 128)), Data((8, 128, 128), 21), cross_entropy),
    "video": classifying(video, 4, 3, 8, 48, 48),
    "wavenet": reconstructing(wavenet, 4, 64, 2000),
    "bert": classifying(bert_layer, 4, 128, 768),
    "decoder": reconstructing(decoder, 2, 256, 384),
    "long": reconstructing(lambda k: attention(k, 256, 4, 2048), 1, 2048, 256),
    "lstm": reconstructing(lambda k: k.lstm(512, 512), 35, 16, 512),
    "words": Model(language_model, Data((35, 20), 20_000), Data((700,), 20_000), cross_entropy),
    "embeddings": classifying(recommender, 2048, 26, ids=500_000),
    "likelihood": Model(forecaster, Data((64, 168, 32)), Data((64, 168, 64)), gaussian_likelihood),
}
