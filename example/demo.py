"""Train one network in stock float32 and under mxamp, and compare."""

import argparse
import time
from pathlib import Path

import mxamp
from mxamp.tools.info import facts

import digits
import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from mxnet import autograd, gluon
from tqdm import tqdm

BATCH = 128


def network() -> gluon.Block:
    """Convolutions, and a GRU that reads their maps row by row, as in text recognition."""
    nn = gluon.nn
    net = nn.HybridSequential()
    for channels in (64, 64):
        net.add(nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm())
        net.add(nn.Activation("relu"))
    net.add(nn.HybridLambda(lambda F, maps: maps.swapaxes(1, 2).reshape((0, 0, -1))))
    net.add(gluon.rnn.GRU(192, layout="NTC", input_size=64 * 8), nn.Dense(10))
    return net


class Run:
    def __init__(self, dtype: str) -> None:
        self.dtype, self.losses, self.seconds, self.skipped = dtype, [], [], 0
        mx.random.seed(0)
        self.net, self.loss_of = network(), gluon.loss.SoftmaxCrossEntropyLoss()
        self.net.initialize(mx.init.Xavier())
        self.net.hybridize()
        self.net(mx.nd.zeros((1, 1, 8, 8)))  # draws the weights now, so both runs get the same
        self.trainer = gluon.Trainer(self.net.collect_params(), "adam", {"learning_rate": 0.002})
        if dtype != "float32":
            mxamp.init_trainer(self.trainer)

    def step(self, x: mx.nd.NDArray, y: mx.nd.NDArray) -> None:
        start = time.perf_counter()
        if self.dtype == "float32":
            with autograd.record():
                loss = self.loss_of(self.net(x), y)
            loss.backward()
            self.trainer.step(len(x))
        else:
            with mxamp.autocast(self.dtype), autograd.record():
                loss = self.loss_of(self.net(x), y)
                with mxamp.scale_loss(loss, self.trainer) as scaled:
                    scaled.backward()
            self.skipped += not self.trainer.step(len(x)).applied
        mx.nd.waitall()
        self.seconds.append(time.perf_counter() - start)
        self.losses.append(loss.mean().asscalar())

    def accuracy(self, images: np.ndarray, labels: np.ndarray) -> float:
        return np.mean(self.net(mx.nd.array(images)).asnumpy().argmax(1) == labels)


def plot(runs: list[Run], path: Path) -> None:
    figure = Figure((9, 3.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for run, style in zip(runs, ("-", "--")):
        smooth = np.convolve(run.losses, np.ones(9) / 9, "valid")
        by_step.semilogy(smooth, style, label=run.dtype)
        by_time.semilogy(np.cumsum(run.seconds)[8:], smooth, style)
    by_step.set(xlabel="step", ylabel="training loss (mean of 9 steps)")
    by_time.set(xlabel="seconds")
    by_step.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("fastest", "bfloat16", "float16"), default="fastest")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--plot", type=Path, default=Path("out/demo.png"))
    options = parser.parse_args()
    images, test_images, labels, test_labels = digits.split()
    runs, random = [Run("float32"), Run(options.dtype)], np.random.RandomState(0)
    per_epoch = len(images) // BATCH * BATCH
    orders = [random.permutation(len(images))[:per_epoch] for _ in range(options.epochs)]
    for chosen in tqdm(np.reshape(orders, (-1, BATCH)), unit="step", disable=None):
        for run in runs:  # in turn, so that the machine's load hits both alike
            run.step(mx.nd.array(images[chosen]), mx.nd.array(labels[chosen]))

    print(f"\n{'':10} {'accuracy':>9} {'skipped steps':>14} {'step time':>10}")
    plain, mixed = times = [np.median(run.seconds) * 1000 for run in runs]
    for run, step_time in zip(runs, times):
        accuracy, skipped = (
            run.accuracy(test_images, test_labels),
            f"{run.skipped} of {len(run.losses)}",
        )
        print(f"{run.dtype:10} {accuracy:9.2%} {skipped:>14} {step_time:7.1f} ms")
    machine = dict(facts())
    low = "float16" if options.dtype == "float16" else "bfloat16"
    state = (
        machine[low].replace("emulated", "not used") if options.dtype == "fastest" else machine[low]
    )
    print(f"\nSpeed-up: {plain / mixed:.2f}x. Here {low} is {state}.")
    print(f"Operators: {machine['Operators']}.")
    print(f"{machine['Threads']}.")
    plot(runs, options.plot)
    print(f"\nPlot: {options.plot}")


if __name__ == "__main__":
    main()
