"""Whole loops that load their own data, under "fastest" beside stock. See docs/performance.md.

Nothing in them waits for a backward pass, so MXNet runs it while Python prepares the next batch.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import mxamp  # noqa: F401

import mxnet as mx
import numpy as np
from gluon_kit import SMALL_MODELS, Kit
from mxnet import autograd, gluon
from mxnet.gluon import nn
from timing import beside_stock

BATCH, BATCHES = 128, 12
chain = Kit.chain


def lenet(normalizes: bool = False) -> Any:
    def stage(width: int) -> list[Any]:
        norm = [nn.BatchNorm()] * normalizes
        return [nn.Conv2D(width, 5), *norm, nn.Activation("relu"), nn.MaxPool2D()]

    return chain(*stage(16), *stage(32), nn.Dense(120, "relu"), nn.Dense(10))


def perceptron() -> Any:
    return chain(nn.Dense(256, "relu"), nn.Dense(128, "relu"), nn.Dense(10))


def text_classifier() -> Any:
    words = nn.Embedding(20_000, 64, sparse_grad=True)
    channels_first = nn.HybridLambda(lambda _, x: x.swapaxes(1, 2))
    phrases = nn.Conv1D(128, 3, activation="relu")
    return chain(words, channels_first, phrases, nn.GlobalMaxPool1D(), nn.Dense(10))


def images() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    count = BATCH * BATCHES
    return random.integers(256, size=(count, 28, 28, 1), dtype="uint8"), random.integers(
        10, size=count, dtype="int32"
    )


def shifted(image: np.ndarray) -> np.ndarray:
    top, left = np.random.randint(5, size=2)
    return np.pad(image[..., 0], 2)[None, top : top + 28, left : left + 28] / np.float32(255)


def with_numpy(workers: int = 0) -> Any:
    data = gluon.data.ArrayDataset(*images()).transform_first(shifted)
    return gluon.data.DataLoader(data, BATCH, num_workers=workers)


def padded(words: np.ndarray) -> np.ndarray:
    return np.pad(words[:64], (0, max(64 - len(words), 0))).astype("float32")


def with_sentences() -> Any:
    random, count = np.random.default_rng(0), BATCH * BATCHES
    sentences = [random.integers(20_000, size=random.integers(20, 80)) for _ in range(count)]
    data = gluon.data.ArrayDataset(sentences, random.integers(10, size=count, dtype="int32"))
    return gluon.data.DataLoader(data.transform_first(padded), BATCH)


def with_transforms() -> Any:
    pixels, labels = images()
    data = gluon.data.ArrayDataset(mx.nd.array(pixels, dtype="uint8"), labels)
    to_tensor = gluon.data.vision.transforms.ToTensor()
    return gluon.data.DataLoader(data.transform_first(to_tensor), BATCH)


def in_memory(shape: tuple[int, ...]) -> Any:
    return [(mx.nd.random.normal(shape=shape), mx.nd.arange(shape[0]) % 10)] * 2 * BATCHES


def gluon_epoch(
    build: Callable[[], Any], load: Callable[[], Any], optimizer: str = "sgd", passes: int = 1
) -> Callable[[], None]:
    net, batches, metric = build(), load(), mx.metric.Accuracy()
    net.initialize(mx.init.Xavier())
    net.hybridize()
    if passes > 1:
        net.collect_params().setattr("grad_req", "add")
    loss_of = gluon.loss.SoftmaxCrossEntropyLoss()
    settings = {"learning_rate": 1e-3, "momentum": 0.9}
    trainer = gluon.Trainer(net.collect_params(), optimizer, settings)

    def epoch() -> None:
        for count, (x, y) in enumerate(batches, 1):
            with autograd.record():
                scores = net(x.as_in_context(mx.cpu()))
                loss = loss_of(scores, y)
            loss.backward()
            if count % passes == 0:
                trainer.step(len(x) * passes)
                if passes > 1:
                    net.collect_params().zero_grad()
            if not isinstance(batches, list):
                metric.update(y, scores)
        mx.nd.waitall()

    return epoch


def module_epoch() -> Callable[[], None]:
    batches = mx.contrib.io.DataLoaderIter(with_numpy())
    module = mx.mod.Module(mx.sym.SoftmaxOutput(lenet()(mx.sym.var("data")), name="softmax"))
    module.bind(batches.provide_data, batches.provide_label)
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params={"learning_rate": 1e-3, "momentum": 0.9})
    metric = mx.metric.Accuracy()

    def epoch() -> None:
        batches.reset()
        for batch in batches:
            module.forward_backward(batch)
            module.update()
            module.update_metric(metric, batch.label)
        mx.nd.waitall()

    return epoch


def loop(name: str) -> Callable[[], None]:
    return LOOPS[name]()


LOOPS = {
    "lenet-numpy": partial(gluon_epoch, lenet, with_numpy),
    "lenet-workers": partial(gluon_epoch, lenet, partial(with_numpy, workers=2)),
    "lenet-transforms": partial(gluon_epoch, lenet, with_transforms),
    "lenet-batchnorm": partial(gluon_epoch, partial(lenet, normalizes=True), with_numpy),
    "lenet-module": module_epoch,
    "lenet-unfused": partial(gluon_epoch, lenet, with_numpy, "signum"),
    "lenet-sums": partial(gluon_epoch, lenet, with_numpy, passes=2),
    "text-sparse": partial(gluon_epoch, text_classifier, with_sentences),
    "mlp-numpy": partial(gluon_epoch, perceptron, with_numpy),
    "mlp-transforms": partial(gluon_epoch, perceptron, with_transforms),
    **{
        name: partial(gluon_epoch, partial(model.build, Kit()), partial(in_memory, model.x.shape))
        for name, model in SMALL_MODELS.items()
    },
}


def measure(options: Namespace) -> dict[str, Any]:
    print("One epoch")
    return beside_stock({name: partial(loop, name) for name in LOOPS}, options, turns=5)
