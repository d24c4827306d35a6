"""`mxamp check`: train a small network in each precision on each device, and compare."""

from __future__ import annotations

import gc
import json
import time
from collections.abc import Iterator
from typing import Callable, NamedTuple

from mxamp._mxnet import Context, NDArray, mx
from mxamp._mxnet.protocols import LowDtypeName
from mxamp._mxnet.runtime import gpus
from mxamp._util.messages import mxnet_cause
from mxamp.casting.control import autocast
from mxamp.casting.model import cast_model
from mxamp.compiler.backends import bfloat16_choice
from mxamp.errors import AmpError
from mxamp.graph.running import to_numpy
from mxamp.training.loop import run_step
from mxamp.training.wrapping import init_trainer

import numpy

_STEPS, _CLASSES, _IMAGE = 16, 10, (3, 32, 32)
# Relative L2 error of the first gradient. Rounded values change sides of a ReLU, so it is not tiny.
_GRADIENT_BOUNDS = {"float16": 0.1, "bfloat16": 0.25}
_LOSS_BOUND = 0.05  # of the loss at any step, as a share of the first
_WORTHWHILE_SPEED = 1.1


class Run(NamedTuple):
    losses: numpy.ndarray
    first_gradient: numpy.ndarray
    seconds: float  # of the median step
    peak_bytes: float


class Finding(NamedTuple):
    """One low precision on one device, against stock float32 there."""

    dtype: str
    is_real: bool
    problem: str | None
    gradient_error: float = numpy.nan
    speed: float = numpy.nan
    memory: float = numpy.nan


def check(say: Callable[[str], None]) -> bool:
    """Report line by line. Returns whether every precision agreed with float32."""
    agrees = True
    for ctx in [mx.cpu(), *gpus()]:
        say(f"\n{ctx!s:20}{'speed':>7}{'memory':>8}{'gradient error':>16}")
        findings = []
        for finding in _findings(ctx):
            findings.append(finding)
            say(_row(finding))
        agrees &= not any(finding.problem for finding in findings)
        say(f"Recommended on {ctx}: {recommendation(findings)}")
    say('\nmxamp.init("fastest") chooses for each layer, and also gains where float32 is best.')
    return agrees


def recommendation(findings: list[Finding]) -> str:
    usable = [each for each in findings if each.is_real and not each.problem]
    best = max(usable, key=lambda each: each.speed, default=None)
    if best is not None and best.speed >= _WORTHWHILE_SPEED:
        return f'{best.dtype}, with mxamp.init("{best.dtype}")'
    return "float32; no low precision is both right and faster here"


def _row(finding: Finding) -> str:
    label = f"{finding.dtype} ({'real' if finding.is_real else 'emulated'})"
    figures = f"{finding.speed:6.2f}x{finding.memory:7.2f}x{finding.gradient_error:16.4f}"
    verdict = f"DISAGREES: {finding.problem}" if finding.problem else "agrees with float32"
    return f"{label:20}{figures}  {verdict}"


def _findings(ctx: Context) -> Iterator[Finding]:
    on_gpu = ctx.device_type == "gpu"
    reference = _train(ctx, None)
    dtypes: list[LowDtypeName] = ["float16"] if on_gpu else ["float16", "bfloat16"]
    for dtype in dtypes:
        is_real = on_gpu or (dtype == "bfloat16" and bfloat16_choice()[0])
        try:
            run = _train(ctx, dtype)
        except (AmpError, mx.MXNetError) as error:
            yield Finding(dtype, is_real, mxnet_cause(error))
        else:
            yield _compared(dtype, is_real, run, reference)


def _compared(dtype: str, is_real: bool, run: Run, reference: Run) -> Finding:
    norm = numpy.linalg.norm
    error = float(
        norm(run.first_gradient - reference.first_gradient) / norm(reference.first_gradient)
    )
    drift = numpy.abs(run.losses - reference.losses).max() / reference.losses[0]
    problem = None
    if not error < _GRADIENT_BOUNDS[dtype]:
        problem = f"the gradient's error is over {_GRADIENT_BOUNDS[dtype]}"
    elif not drift < _LOSS_BOUND:
        problem = (
            f"the loss ends at {run.losses[-1]:.3g}, and in float32 {reference.losses[-1]:.3g}"
        )
    speed, memory = reference.seconds / run.seconds, run.peak_bytes / reference.peak_bytes
    return Finding(dtype, is_real, problem, error, speed, memory)


def _train(ctx: Context, dtype: LowDtypeName | None) -> Run:
    training = _Training(ctx, dtype)
    losses, seconds = [training.step()], []
    first_gradient = training.gradient()
    for _ in range(_STEPS - 1):
        start = time.perf_counter()
        losses.append(training.step())
        seconds.append(time.perf_counter() - start)
    # Last, since MXNet keeps the scratch space that it has grown, and the first run would pay.
    peak = _peak_bytes(ctx, lambda: _Training(ctx, dtype).step())
    return Run(numpy.array(losses), first_gradient, float(numpy.median(seconds)), peak)


def _peak_bytes(ctx: Context, work: Callable[[], object]) -> float:
    """The most that MXNet allocates on `ctx` during `work`, by its own profiler."""
    gc.collect()
    mx.nd.waitall()
    # MXNet deletes the file that is named here, even /dev/null.
    mx.profiler.set_config(profile_memory=True, aggregate_stats=True, filename="")
    mx.profiler.set_state("run")
    try:
        work()
    finally:
        mx.profiler.set_state("stop")
        report = json.loads(mx.profiler.dumps(reset=True, format="json"))
    counter = report["Memory"]["Device Storage"][f"Memory: {ctx.device_type}/{ctx.device_id}"]
    return 1000.0 * (counter["Max"] - counter["Min"])


class _Training:
    """Tells noisy copies of ten random pictures apart. Without a dtype it is stock MXNet."""

    def __init__(self, ctx: Context, dtype: LowDtypeName | None) -> None:
        self._dtype, self._scale = dtype, 1.0
        random, size = numpy.random.RandomState(0), 256 if ctx.device_type == "gpu" else 32
        labels = numpy.arange(size) % _CLASSES
        images = random.randn(_CLASSES, *_IMAGE)[labels] + random.randn(size, *_IMAGE)
        self._x, self._y = mx.nd.array(images, ctx), mx.nd.array(labels, ctx)
        nn = mx.gluon.nn
        self._net = net = nn.HybridSequential()
        for channels in (64, 128, 128):
            net.add(nn.Conv2D(channels, 3, padding=1, use_bias=False), nn.BatchNorm())
            net.add(nn.Activation("relu"), nn.AvgPool2D())
        net.add(nn.Dense(_CLASSES))
        mx.random.seed(0)
        net.initialize(mx.init.Xavier(), ctx)
        net.hybridize()
        params = net.collect_params()
        self._trainer = mx.gluon.Trainer(params, "adagrad", {"learning_rate": 3e-4})
        self._loss_of = mx.gluon.loss.SoftmaxCrossEntropyLoss()
        if dtype:
            cast_model(net, dtype)
            init_trainer(self._trainer)

    def step(self) -> float:
        """Returns the batch's loss, and so waits for it."""
        if self._dtype:
            result = run_step(self._trainer, self._forward, len(self._x))
            if not result.applied:
                raise AmpError(f"a step was skipped, since its {result.reason} was not finite")
            self._scale = result.loss_scale
        else:
            with autocast(enabled=False), mx.autograd.record():
                self._forward().backward()
            self._trainer.step(len(self._x))
        mx.nd.waitall()
        return float(self._loss.asnumpy().mean())

    def gradient(self) -> numpy.ndarray:
        params = (p for p in self._net.collect_params().values() if p.grad_req != "null")
        return numpy.concatenate([to_numpy(p.grad()).ravel() for p in params]) / self._scale

    def _forward(self) -> NDArray:
        self._loss = self._loss_of(self._net(self._x), self._y)
        return self._loss
