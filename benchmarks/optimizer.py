"""One optimizer step with its overflow check: by mxamp, by MXNet's own AMP and by PyTorch."""

import json
import math
import os
import time
from argparse import Namespace
from functools import partial
from typing import Any, NamedTuple, Optional

import mxamp

import mxnet as mx
import numpy as np
import torch
from mxnet.contrib.amp.loss_scaler import LossScaler as StockScaler
from timing import SPIN_SECONDS, alternate, check_agreement, chosen

SCALE, RATE = 1024.0, 0.01
# Each optimizer's name and settings in MXNet.
OPTIMIZERS = {
    "adagrad": ("adagrad", {}),
    "sgd": ("sgd", {"momentum": 0.9}),
    "nag": ("nag", {"momentum": 0.9}),
    "adam": ("adam", {}),
    "adamw": (mxamp.AdamW, {}),
    "rmsprop": ("rmsprop", {}),
    "rmsprop-centered": ("rmsprop", {"centered": True}),
    "lamb": ("lamb", {}),
}
# PyTorch's fastest equivalent on a CPU: fused where that exists.
TORCH_OPTIMIZERS = {
    "adagrad": (torch.optim.Adagrad, {"fused": True}),
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    "nag": (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "fused": True}),
    "adam": (torch.optim.Adam, {"fused": True}),
    "adamw": (torch.optim.AdamW, {"fused": True}),
    "rmsprop": (torch.optim.RMSprop, {"alpha": 0.9}),
    "rmsprop-centered": (torch.optim.RMSprop, {"alpha": 0.9, "momentum": 0.9, "centered": True}),
}


class Problem(NamedTuple):
    shapes: list[tuple[int, ...]]
    dtype: str = "float16"
    optimizer: str = "adagrad"
    row_share: float = 0.0  # above 0, gradients are sparse and have this share of the rows

    def values(self, shape: tuple[int, ...], scale: float = 1.0) -> np.ndarray:
        # Away from zero, where the two frameworks' epsilons would matter.
        pattern = np.random.RandomState(len(shape)).uniform(0.5, 1, 4099) * scale
        return np.resize(pattern.astype(self.dtype), shape)

    def rows(self, shape: tuple[int, ...]) -> np.ndarray:
        count = int(shape[0] * self.row_share)
        return np.sort(np.random.RandomState(0).choice(shape[0], count, replace=False))

    def gradient(self, shape: tuple[int, ...]) -> np.ndarray:
        stored = (len(self.rows(shape)), *shape[1:]) if self.row_share else shape
        return self.values(stored, SCALE)


class Gluon:
    """`kernels` is "native" or "portable" for mxamp, and None for mxnet.contrib.amp."""

    def __init__(self, problem: Problem, kernels: Optional[str]) -> None:
        self.problem, self.kernels, self.params, self.gradients = problem, kernels, [], []
        for number, shape in enumerate(problem.shapes):
            storage = "row_sparse" if problem.row_share else "default"
            param = mx.gluon.Parameter(
                f"p{number}", "write", shape, problem.dtype, grad_stype=storage
            )
            param.initialize("zeros")
            param.set_data(mx.nd.array(problem.values(shape), dtype=problem.dtype))
            gradient = mx.nd.array(problem.gradient(shape), dtype=problem.dtype)
            if problem.row_share:
                parts = (gradient, problem.rows(shape))
                gradient = mx.nd.sparse.row_sparse_array(parts, shape, dtype=problem.dtype)
            self.params.append(param)
            self.gradients.append(gradient)
        kind, settings = OPTIMIZERS[problem.optimizer]
        settings = {"learning_rate": RATE, "multi_precision": True, **settings}
        optimizer = kind(**settings) if callable(kind) else mx.optimizer.create(kind, **settings)
        self.trainer = mx.gluon.Trainer(self.params, optimizer)
        if kernels:
            mxamp.init_trainer(self.trainer, mxamp.LossScaler(SCALE))
        else:
            # What its init_trainer and scale_loss set; its init would patch MXNet for good.
            self.trainer._amp_loss_scaler, self.trainer._scale = StockScaler(), 1 / SCALE

    def prepare(self) -> None:
        if self.kernels:
            os.environ["MXAMP_KERNELS"] = self.kernels
            with mxamp.scale_loss(mx.nd.ones(1), self.trainer):
                pass
        for param, gradient in zip(self.params, self.gradients):
            gradient.copyto(param.grad())
            param.data()._fresh_grad = True
        mx.nd.waitall()

    def step(self) -> None:
        self.trainer.step(1)
        mx.nd.waitall()

    def temporary_mb(self) -> float:
        """The most that MXNet has allocated during one step, by its own memory profiler."""
        self.prepare()
        mx.profiler.set_config(profile_memory=True, aggregate_stats=True, filename="")
        mx.profiler.set_state("run")
        self.step()
        mx.profiler.set_state("stop")
        report = json.loads(mx.profiler.dumps(reset=True, format="json"))
        devices = report["Memory"].get("Device Storage", {}).values()
        return sum(device["Max"] - device["Min"] for device in devices) / 1000

    def change(self) -> np.ndarray:
        return change_of(self.problem, [p.data().asnumpy() for p in self.params[-20:]])


class Torch:
    """For float16: copy gradients up, check and unscale, update, copy weights down."""

    def __init__(self, problem: Problem, **options: bool) -> None:
        self.problem = problem
        self.weights = [torch.from_numpy(problem.values(shape)) for shape in problem.shapes]
        self.masters = [weight.float() for weight in self.weights]
        self.sources = [torch.from_numpy(problem.gradient(shape)) for shape in problem.shapes]
        self.gradients = [source.clone() for source in self.sources]
        self.is_low = problem.dtype != "float32"
        if problem.row_share:
            self.rows = torch.from_numpy(problem.rows(problem.shapes[0]))
        else:
            for master, gradient in zip(self.masters, self.gradients):
                master.grad = gradient.float()
        self.wide_gradients = [master.grad for master in self.masters]
        kind, settings = TORCH_OPTIMIZERS[problem.optimizer]
        self.optimizer = kind(
            self.masters, RATE, **({} if problem.row_share else settings), **options
        )
        self.scaler = torch.amp.GradScaler("cpu", SCALE)

    def prepare(self) -> None:
        self.scaler.scale(torch.ones(1))
        torch._foreach_copy_(self.gradients, self.sources)

    def step(self) -> None:
        if self.problem.row_share:
            self.masters[0].grad = torch.sparse_coo_tensor(
                self.rows[None],
                self.gradients[0].float(),
                self.masters[0].shape,
                is_coalesced=True,
                check_invariants=False,
            )
        elif self.is_low:
            torch._foreach_copy_(self.wide_gradients, self.gradients)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.problem.row_share:
            self.weights[0][self.rows] = self.masters[0][self.rows].half()
        elif self.is_low:
            torch._foreach_copy_(self.weights, self.masters)

    def change(self) -> np.ndarray:
        return change_of(self.problem, [weight.numpy() for weight in self.weights[-20:]])


def change_of(problem: Problem, last: list[np.ndarray]) -> np.ndarray:
    """How far a sample of the last tensors' values has moved."""
    pairs = ((w.ravel()[::7], problem.values(w.shape).ravel()[::7]) for w in last)
    return np.concatenate([now.astype("float32") - before for now, before in pairs])


class Bandwidth:
    """Reads and writes back 512 MB in place, as an update does, on the same threads."""

    BYTES = 2 * 512e6

    def __init__(self) -> None:
        self.values = torch.ones(128_000_000)

    def prepare(self) -> None:
        pass

    def step(self) -> None:
        self.values.add_(1)


def resnet50(times: int = 1, **settings: str) -> Problem:
    net = mx.gluon.model_zoo.vision.resnet50_v1()
    net.initialize()
    net.infer_shape(mx.nd.zeros((1, 3, 224, 224)))
    shapes = [p.shape for p in net.collect_params().values() if p.grad_req != "null"]
    return Problem(shapes * times, **settings)


CONTENDERS = {
    "mxamp": partial(Gluon, kernels="native"),
    "portable": partial(Gluon, kernels="portable"),
    "stock": partial(Gluon, kernels=None),
    "pytorch": Torch,
    "foreach": partial(Torch, foreach=True),  # where PyTorch has no fused form
}
# Each problem, and who steps on it beside mxamp.
PROBLEMS = {
    "adagrad": (resnet50, "pytorch portable stock"),
    "float32": (partial(resnet50, dtype="float32"), "pytorch"),
    "sgd": (partial(resnet50, optimizer="sgd"), "pytorch stock"),
    "nag": (partial(resnet50, optimizer="nag"), "pytorch"),
    "adam": (partial(resnet50, optimizer="adam"), "pytorch stock"),
    "adamw": (partial(resnet50, optimizer="adamw"), "pytorch"),
    "rmsprop": (partial(resnet50, optimizer="rmsprop"), "pytorch foreach"),
    "rmsprop-centered": (partial(resnet50, optimizer="rmsprop-centered"), "pytorch foreach"),
    "lamb": (partial(resnet50, optimizer="lamb"), "stock"),
    "tenfold": (partial(resnet50, 10), "pytorch"),
    "tiny": (partial(Problem, [(64,)] * 2000), "pytorch"),
    "embedding": (partial(Problem, [(781_250, 128)]), "pytorch"),
    "sparse": (partial(Problem, [(781_250, 128)], row_share=0.01), "pytorch"),
}
STATE_COUNT = {"adam": 2, "adamw": 2, "lamb": 2, "rmsprop-centered": 3}  # the others have one


def bytes_that_must_move(problem: Problem) -> float:
    """Read the gradient twice, read and write the float32 arrays, write the float16 weight."""
    wide_arrays = 1 + STATE_COUNT.get(problem.optimizer, 1)
    per_value = 8 * wide_arrays + (2 + 2 + 2 if problem.dtype == "float16" else 4 + 4)
    if problem.optimizer == "lamb":  # reads everything once more, for its norms
        per_value += 4 * wide_arrays + 2
    return sum(map(math.prod, problem.shapes)) * (problem.row_share or 1) * per_value


def measure_problem(name: str, repeats: int) -> dict[str, float]:
    problem, peers = PROBLEMS[name][0](), PROBLEMS[name][1].split()
    steppers = {each: CONTENDERS[each](problem) for each in ["mxamp", *peers]}
    timed = {**steppers, "limit": Bandwidth()}
    steps = {each: stepper.step for each, stepper in timed.items()}
    times = alternate(steps, repeats, lambda x: (timed[x].prepare(), time.sleep(SPIN_SECONDS)))
    # Stock LAMB sums each norm's squares one by one in float32, which loses digits.
    tolerance = 5e-2 if problem.optimizer == "lamb" else 1e-3
    check_agreement({each: stepper.change() for each, stepper in steppers.items()}, tolerance)
    times["limit"] *= bytes_that_must_move(problem) / Bandwidth.BYTES
    temporaries = steppers["mxamp"].temporary_mb()
    cells = ", ".join(f"{each} {ms:.1f}" for each, ms in times.items())
    print(f"{name:18}{cells}; mxamp allocates {temporaries:.2f} MB")
    return times


def measure(options: Namespace) -> dict[str, Any]:
    print("Milliseconds a step; ResNet-50's tensors, float16 and Adagrad unless the name says")
    return {x: measure_problem(x, options.repeats or 15) for x in chosen(options.only, PROBLEMS)}
