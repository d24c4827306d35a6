"""Train one convolutional network in float32 and in mixed precision, and plot both."""

import argparse
import time
from dataclasses import dataclass, field
from pathlib import Path

import mxamp

import digits
import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from mxnet import autograd, gluon
from tqdm import tqdm

BATCH = 64


@dataclass
class Run:
    name: str
    accuracy: float = 0.0
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    steps: list[mxamp.StepResult] = field(default_factory=list)


def network() -> gluon.Block:
    nn = gluon.nn
    net = nn.HybridSequential()
    for channels in (32, 64):
        net.add(nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm())
        net.add(nn.Activation("relu"))
    net.add(nn.MaxPool2D(), nn.Dropout(0.25), nn.Dense(256, activation="relu"), nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def train(mixed: bool, epochs: int) -> Run:
    images, test_images, labels, test_labels = digits.split()
    mx.random.seed(0)
    net, loss_of = network(), gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "adagrad", {"learning_rate": 0.005})
    if mixed:
        mxamp.cast_model(net)
        mxamp.init_trainer(trainer, mxamp.LossScaler(scale_seq_len=50))

    run, random = Run("mixed precision" if mixed else "float32"), np.random.RandomState(0)
    per_epoch = len(images) // BATCH
    orders = [random.permutation(len(images))[: per_epoch * BATCH] for _ in range(epochs)]
    for chosen in tqdm(np.reshape(orders, (-1, BATCH)), run.name, unit="step"):
        x, y = mx.nd.array(images[chosen]), mx.nd.array(labels[chosen])
        start = time.perf_counter()
        with autograd.record():
            loss = loss_of(net(x), y)
        if mixed:
            with mxamp.scale_loss(loss, trainer) as scaled:
                scaled.backward()
            run.steps.append(trainer.step(BATCH))
        else:
            loss.backward()
            trainer.step(BATCH)
        mx.nd.waitall()
        run.seconds.append(time.perf_counter() - start)
        run.losses.append(loss.mean().asscalar())
    run.accuracy = np.mean(net(mx.nd.array(test_images)).asnumpy().argmax(1) == test_labels)
    return run


def plot(plain: Run, mixed: Run, path: Path) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    losses, scales = figure.subplots(1, 2)
    for run, style in ((plain, "-"), (mixed, "--")):
        smooth = np.convolve(run.losses, np.ones(20) / 20, "valid")
        losses.semilogy(smooth, style, label=f"{run.name}: {run.accuracy:.1%} held out")
    losses.set(xlabel="step", title="Training loss (mean of 20 steps)")
    losses.legend()
    scales.plot([step.loss_scale for step in mixed.steps], "C1", drawstyle="steps-post")
    skips = [(i, step.loss_scale) for i, step in enumerate(mixed.steps) if not step.applied]
    scales.plot(*zip(*skips), "kx", label="overflow: step skipped")
    scales.set_yscale("log", base=2)
    scales.set(xlabel="step", title="Loss scale")
    scales.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--plot", type=Path, default=Path("out/demo.png"))
    options = parser.parse_args()
    runs = [train(mixed, options.epochs) for mixed in (False, True)]
    print(f"\n{'':16} {'accuracy':>9} {'skipped steps':>14} {'step time':>10}")
    for run in runs:
        skipped = f"{sum(not step.applied for step in run.steps)} of {len(run.losses)}"
        step_time = np.median(run.seconds) * 1000
        print(f"{run.name:16} {run.accuracy:9.2%} {skipped:>14} {step_time:7.1f} ms")
    plot(*runs, options.plot)
    print(f"\nPlot: {options.plot}")


if __name__ == "__main__":
    main()
