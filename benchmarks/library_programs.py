"""Training programs of GluonCV, GluonTS, Sockeye and d2l, on the libraries' own models and loops.

Each takes a folder that it may write to, and trains until it is stopped. Their data are random.
"""

import logging
import random
import sys
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import mxamp  # noqa: F401

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

FOREVER = 10**6


def plain_loop(net: Any, compute_loss: Any, optimizer: str = "sgd") -> None:
    trainer = gluon.Trainer(net.collect_params(), optimizer, {"learning_rate": 1e-4})
    while True:
        with autograd.record():
            loss = compute_loss()
        loss.backward()
        trainer.step(1)


def cifar(folder: Path, hybridize: bool) -> None:
    from gluoncv.model_zoo import get_model

    net, loss_of = get_model("cifar_resnet20_v1"), gluon.loss.SoftmaxCELoss()
    net.initialize(mx.init.Xavier())
    net.hybridize(hybridize)
    x, y = mx.nd.random.normal(shape=(32, 3, 32, 32)), mx.nd.arange(32) % 10
    plain_loop(net, lambda: loss_of(net(x), y).mean(), "nag")


def forecaster(folder: Path, name: str) -> None:
    from gluonts import mx as models
    from gluonts.dataset.common import ListDataset

    hours = np.arange(600)
    series = [{"start": "2020-01-01", "target": 5 + np.sin(hours / n)} for n in range(2, 40)]
    trainer = models.Trainer(epochs=1, num_batches_per_epoch=FOREVER)
    getattr(models, name)(freq="H", prediction_length=24, trainer=trainer).train(
        ListDataset(series, "H")
    )


def sockeye_arguments(folder: Path, width: int, updates: int) -> list[str]:
    """For learning to copy sentences of digits."""
    dice = random.Random(0)
    lines = (" ".join(dice.choices("0123456789", k=dice.randint(12, 19))) for _ in range(640))
    text = folder / "digits.txt"
    text.write_text("\n".join(lines) + "\n")
    options = f"""
        --use-cpu --num-layers 2 --transformer-model-size {width} --num-embed {width}
        --transformer-attention-heads 4 --transformer-feed-forward-num-hidden {4 * width}
        --batch-type sentence --batch-size 32 --max-seq-len 19 --decode-and-evaluate 0
        --max-updates {updates} --checkpoint-interval {updates} --quiet
        --initial-learning-rate 0.003
    """
    files = [word for flag in ("-s", "-t", "-vs", "-vt") for word in (flag, str(text))]
    return [*files, "-o", str(folder / "model"), *options.split()]


def sockeye(folder: Path) -> None:
    from sockeye import train

    sys.argv = ["sockeye", *sockeye_arguments(folder, 256, FOREVER)]
    train.main()


def d2l_gru(folder: Path, steps: int = FOREVER, units: int = 256) -> float:
    """Returns the perplexity. The loop carries its state from step to step without detaching it."""
    from d2l import mxnet as d2l

    mx.npx.set_np()
    net = d2l.RNNModel(gluon.rnn.GRU(units), 28)
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1})
    text = mx.np.array(np.arange(32 * 36).reshape(32, 36) % 28)
    batches, loss = repeat((text[:, :-1], text[:, 1:]), steps), gluon.loss.SoftmaxCELoss()
    return d2l.train_epoch_ch8(net, batches, loss, trainer.step, mx.cpu(), False)[0]


def d2l_resnet(folder: Path) -> None:
    from d2l import mxnet as d2l

    mx.npx.set_np()
    net, x = d2l.resnet18(10), mx.np.random.normal(size=(8, 1, 28, 28))
    net.initialize(mx.init.Xavier())
    plain_loop(net, lambda: (net(x) ** 2).mean())


def d2l_bert(folder: Path) -> None:
    from d2l import mxnet as d2l

    mx.npx.set_np()
    net = d2l.BERTEncoder(2000, 128, 256, 2, 2, 0.2)
    net.initialize(mx.init.Xavier())
    words, lengths = mx.np.array(np.random.randint(2000, size=(32, 64))), mx.np.arange(32) + 30
    plain_loop(net, lambda: (net(words, words * 0, lengths) ** 2).mean(), "adam")


def quietly(program: Any, folder: Path) -> None:
    logging.disable(logging.WARNING)
    program(folder)


PROGRAMS = {
    "GluonCV ResNet-20, hybridized": partial(cifar, hybridize=True),
    "GluonCV ResNet-20": partial(cifar, hybridize=False),
    **{
        f"GluonTS {name}": partial(forecaster, name=f"{name}Estimator")
        for name in ("DeepAR", "Transformer", "MQCNN", "NBEATS")
    },
    "Sockeye Transformer": sockeye,
    "d2l GRU": d2l_gru,
    "d2l ResNet-18": d2l_resnet,
    "d2l BERT": d2l_bert,
}
