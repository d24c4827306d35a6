"""Whether training ends as well in bfloat16: three kinds of model on real data, over five seeds.

The digits are scikit-learn's (E. Alpaydin and C. Kaynak); the text is Python's documentation.
"""

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import mxamp
from mxamp.compiler import backends

import mxnet as mx
import numpy as np
from gluon_kit import Kit
from models import bert_layer
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn
from timing import chosen

sys.path.append(str(Path(__file__).parents[1] / "example"))
import digits

BATCH, LENGTH = 32, 32
chain = Kit.chain


class Task(NamedTuple):
    build: Callable[[], Any]
    data: Callable[[], list[np.ndarray]]  # training and held-out inputs, then their labels
    steps: int


def characters() -> list[np.ndarray]:
    text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode(), np.uint8) % 128
    rows = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1)
    training, held_out = np.split(rows, [len(rows) * 19 // 20])
    return [training[:, :-1], held_out[:, :-1], training[:, 1:], held_out[:, 1:]]


def rows_of_digits() -> list[np.ndarray]:
    """Each row of pixels is a token, with its place. The first token, all zeros, is classified."""
    *images, labels, test_labels = digits.split()
    padded = (np.pad(each[:, 0], ((0, 0), (1, 0), (0, 0))) for each in images)
    tokens = (np.concatenate([x, np.broadcast_to(np.eye(9), (len(x), 9, 9))], -1) for x in padded)
    return [*tokens, labels, test_labels]


def convolutional() -> Any:
    pairs = [(nn.Conv2D(width, 3), nn.BatchNorm(), nn.Activation("relu")) for width in (16, 32)]
    return chain(*pairs[0], *pairs[1], nn.MaxPool2D(), nn.Dense(10))


def recurrent() -> Any:
    lstm = gluon.rnn.LSTM(64, layout="NTC", input_size=16)
    return chain(nn.Embedding(128, 16), lstm, nn.Dense(128, flatten=False))


TASKS = {
    "convolutional": Task(convolutional, digits.split, 600),
    "recurrent": Task(recurrent, characters, 1500),
    "attention": Task(
        lambda: chain(nn.Dense(48, flatten=False), bert_layer(Kit(), 48, 4, 9)),
        rows_of_digits,
        1500,
    ),
}


def held_out_figures(task: Task, dtype: str, seed: int) -> tuple[float, float]:
    """The loss and the accuracy, after the learning rate has fallen to zero."""
    x, test_x, y, test_y = map(nd.array, task.data())
    mx.random.seed(seed)
    net, loss_of = task.build(), gluon.loss.SoftmaxCELoss()
    net.initialize(mx.init.Xavier())
    net.hybridize()
    if dtype != "float32":
        mxamp.init(dtype, auto=True)
    schedule = mx.lr_scheduler.CosineScheduler(task.steps, 0.01)
    trainer = gluon.Trainer(
        net.collect_params(), "adam", {"learning_rate": 0.01, "lr_scheduler": schedule}
    )
    for batch in map(
        nd.array, np.random.RandomState(seed).randint(len(x), size=(task.steps, BATCH))
    ):
        with autograd.record():
            loss = loss_of(net(x.take(batch)), y.take(batch))
        loss.backward()
        trainer.step(BATCH)
        nd.waitall()
    mxamp.deinit()
    scores = net(test_x)
    return loss_of(scores, test_y).mean().asscalar(), (
        scores.argmax(-1) == test_y
    ).mean().asscalar()


def measure(options: Namespace) -> dict[str, Any]:
    seeds, results, choice = options.repeats or 5, {}, backends.bfloat16_choice
    print(f"Held out; mean and standard deviation over {seeds} seeds")
    for name in chosen(options.only, TASKS):
        # These two train on mxamp's own operators, which give real bfloat16's numbers on any CPU.
        if name != "convolutional":
            backends.bfloat16_choice = lambda: (True, "own operators")
        for dtype in ("float32", "bfloat16"):
            runs = [held_out_figures(TASKS[name], dtype, seed) for seed in range(seeds)]
            results[f"{name}, {dtype}"] = runs
            (loss, accuracy), spreads = np.mean(runs, 0), np.std(runs, 0, ddof=seeds > 1)
            print(f"{name:15}{dtype:10}loss {loss:.4f} +- {spreads[0]:.4f}, ", end="")
            print(f"accuracy {accuracy:.2%} +- {spreads[1]:.2%}")
        backends.bfloat16_choice = choice
    return results
