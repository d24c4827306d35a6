"""A whole training step, forward to update: stock float32 against `mxamp.init()`.

Run as a script with a model and a contender, it prints that one's peak memory in MB.
"""

import os
import re
import sys
from pathlib import Path

import mxamp

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon


class Training:
    def __init__(self, model: str, mixed: bool) -> None:
        mx.random.seed(0)
        if model == "mlp":
            self.net, shape = gluon.nn.HybridSequential(), (128, 784)
            self.net.add(*(gluon.nn.Dense(2048, "relu") for _ in range(3)), gluon.nn.Dense(10))
        else:
            self.net, shape = gluon.model_zoo.vision.resnet18_v1(classes=10), (16, 3, 112, 112)
        self.x, self.y = mx.nd.random.normal(shape=shape), mx.nd.arange(shape[0]) % 10
        self.net.initialize(mx.init.Xavier())
        self.net.hybridize()
        self.net(self.x).wait_to_read()
        self.mixed, self.losses = mixed, []
        self.loss_of = gluon.loss.SoftmaxCrossEntropyLoss()
        self.trainer = gluon.Trainer(self.net.collect_params(), "adagrad", {"learning_rate": 1e-5})
        if mixed:
            mxamp.init_trainer(self.trainer, mxamp.LossScaler(128))

    def prepare(self) -> None:
        os.environ.pop("MXAMP_KERNELS", None)
        mxamp.init() if self.mixed else mxamp.deinit()

    def step(self) -> None:
        with autograd.record():
            loss = self.loss_of(self.net(self.x), self.y)
        if self.mixed:
            with mxamp.scale_loss(loss, self.trainer) as scaled:
                scaled.backward()
        else:
            loss.backward()
        self.trainer.step(len(self.x))
        mx.nd.waitall()
        self.losses.append(loss)

    def change(self) -> np.ndarray:
        """How the loss has fallen, step by step."""
        losses = np.array([loss.mean().asscalar() for loss in self.losses])
        return losses - losses[0]


if __name__ == "__main__":
    training = Training(sys.argv[1], mixed=sys.argv[2] == "mxamp")
    training.prepare()
    for _ in range(5):
        training.step()
    # Not ru_maxrss, which a child inherits from its parent.
    print(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)
