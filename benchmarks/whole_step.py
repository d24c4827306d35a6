"""A whole step, from the forward pass to the update by momentum SGD, or one pass of inference.

Run as a script with a workload and a contender, it prints that one's peak memory in MB.
"""

import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import mxamp

import mxnet as mx
import numpy as np
from models import MODELS, SMALL_MODELS
from mxnet import autograd, gluon

SETTINGS = {"learning_rate": 1e-5, "momentum": 0.9}


class Workload(NamedTuple):
    model: str
    peers: tuple[str, ...] = ()  # beside "mxamp", which is `init`, and "stock", which is float32
    dtype: str = "bfloat16"
    training: bool = True
    hybridize: Any = ()  # its arguments; None leaves the model imperative
    batch: int = 0  # 0 for the model's own
    measures_memory: bool = False


TORCH = ("pytorch", "pytorch-nhwc")
STATIC = (("static_alloc", True), ("static_shape", True))
WORKLOADS = {
    **{name: Workload(name) for name in MODELS},
    **{name: Workload(name, ("cast_model", *TORCH)) for name in ("resnet18", "resnet50")},
    "mlp": Workload("mlp", ("cast_model", "pytorch")),
    "lstm": Workload("lstm", ("pytorch",), measures_memory=True),
    "bert-layer": Workload("bert-layer", ("pytorch",), measures_memory=True),
    "decoder": Workload("decoder", measures_memory=True),
    **{
        f"{name}-inference": Workload(name, training=False)
        for name in ("resnet18", "resnet50", "lstm", "bert-layer", "unet")
    },
    "mlp-static": Workload("mlp", ("cast_model", "pytorch"), hybridize=STATIC),
    **{
        f"{name}-imperative": Workload(name, hybridize=None, measures_memory=True)
        for name in ("resnet18", "bert-layer")
    },
    "resnet18-float16": Workload("resnet18", dtype="float16", measures_memory=True),
    **{
        f"{name}-batch64{suffix}": Workload(name, hybridize=flags, batch=64, measures_memory=True)
        for name in ("resnet18", "resnet50")
        for suffix, flags in (("", ()), ("-static", STATIC))
    },
}


def damp_residual(block: Any) -> None:
    """With scales of 1, a random ResNet-50 amplifies any rounding until two runs part ways."""
    if hasattr(block, "body") and hasattr(block, "downsample"):
        block.body[-1].gamma.data()[:] = 0.1


def network_and_batch(workload: Workload) -> tuple[Any, Any, Any]:
    model = {**MODELS, **SMALL_MODELS}[workload.model]
    mx.random.seed(0)
    x = mx.nd.random.normal(shape=(workload.batch or model.shape[0], *model.shape[1:]))
    net = model.build()
    net.initialize(mx.init.Xavier())
    net.infer_shape(x)
    for param in net.collect_params().values():
        param._finish_deferred_init()
    net.apply(damp_residual)
    return net, x, mx.nd.arange(len(x)) % 10


class GluonStep:
    def __init__(self, workload: Workload, contender: str) -> None:
        self.workload, self.contender, self.losses = workload, contender, []
        self.net, self.x, self.y = network_and_batch(workload)
        if workload.hybridize is not None:
            self.net.hybridize(**dict(workload.hybridize))
        self.loss_of = gluon.loss.SoftmaxCrossEntropyLoss()
        self.trainer = gluon.Trainer(self.net.collect_params(), "sgd", SETTINGS)
        if contender == "cast_model":
            mxamp.cast_model(self.net, workload.dtype)
        if contender != "stock":
            scaler = mxamp.LossScaler(128) if workload.dtype == "float16" else None
            mxamp.init_trainer(self.trainer, scaler)

    def prepare(self) -> None:
        os.environ.pop("MXAMP_KERNELS", None)
        mxamp.init(self.workload.dtype) if self.contender == "mxamp" else mxamp.deinit()
        if self.workload.hybridize is None and self.losses:
            # Another contender's `deinit` has dropped the traces, which a real loop makes once.
            with autograd.record() if self.workload.training else autograd.pause():
                self.net(self.x).wait_to_read()
        mx.random.seed(len(self.losses))  # the same dropout for all

    def step(self) -> None:
        with autograd.record() if self.workload.training else autograd.pause():
            loss = self.loss_of(self.net(self.x), self.y)
        if self.workload.training and self.contender == "stock":
            loss.backward()
        elif self.workload.training:
            with mxamp.scale_loss(loss, self.trainer) as scaled:
                scaled.backward()
        if self.workload.training:
            self.trainer.step(len(self.x))
        mx.nd.waitall()
        self.losses.append(loss.asnumpy())


class TorchStep:
    """Under `torch.autocast`, in PyTorch's default memory format or in channels-last."""

    def __init__(self, workload: Workload, contender: str) -> None:
        import torch  # not at the top, where it would count towards MXNet's peak memory
        from torch_twin import twin

        net, x, y = network_and_batch(workload)
        self.torch, self.net, self.losses = torch, twin(net), []
        self.x, self.y = torch.from_numpy(x.asnumpy()), torch.from_numpy(y.asnumpy()).long()
        if contender == "pytorch-nhwc":
            self.net, self.x = (v.to(memory_format=torch.channels_last) for v in (self.net, self.x))
        self.optimizer = torch.optim.SGD(self.net.parameters(), *SETTINGS.values(), fused=True)

    def prepare(self) -> None:
        pass

    def step(self) -> None:
        self.optimizer.zero_grad()
        with self.torch.autocast("cpu", self.torch.bfloat16):
            loss = self.torch.nn.functional.cross_entropy(
                self.net(self.x), self.y, reduction="none"
            )
        loss.mean().backward()
        self.optimizer.step()
        self.losses.append(loss.detach().numpy())


def stepper(workload: Workload, contender: str) -> Any:
    return (TorchStep if contender in TORCH else GluonStep)(workload, contender)


def losses_of(step: Any) -> np.ndarray:
    return np.concatenate(step.losses)


def peak_mb() -> float:
    """Not ru_maxrss, which a child inherits from its parent."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    alone = stepper(WORKLOADS[sys.argv[1]], sys.argv[2])
    alone.prepare()
    for _ in range(3):
        alone.step()
    print(peak_mb())
