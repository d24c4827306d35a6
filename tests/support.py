"""Helpers shared by the tests. The numerical ones use numpy alone, as independent references."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import mxamp
from mxamp._mxnet.modern.names import IS_NUMPY_2
from mxamp.casting.frontends import blocks, executors
from mxamp.kernels import cpu_choice

import mxnet as mx
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
LOW = ["float16", "bfloat16"]
_MISSING = cpu_choice()[0].operators.missing_products
needs_operators = pytest.mark.skipif(bool(_MISSING), reason=str(_MISSING))
IS_CUDA_BUILD = mx.runtime.Features().is_enabled("CUDA")
MXNET_IMPORTS_ALONE = not IS_NUMPY_2 and sys.version_info < (3, 12)
needs_plain_mxnet = pytest.mark.skipif(
    not MXNET_IMPORTS_ALONE, reason="MXNet does not import here without mxamp"
)


def mx_dtype(name):
    return BFLOAT16 if name == "bfloat16" else np.dtype(name).type


def rounded(values, dtype):
    """`values` rounded to nearest even in `dtype`, as float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.asarray(values, np.float64 if dtype == "float64" else np.float32)
        if dtype != "bfloat16":
            return values.astype(dtype).astype(np.float64)
        fraction, exponent = np.frexp(values.astype(np.float64))
        return np.ldexp(np.rint(fraction * 256), exponent - 8).astype(np.float32).astype(np.float64)


def array(values, dtype="float32", ctx=None):
    if dtype != "bfloat16":
        return mx.nd.array(rounded(values, dtype), ctx=ctx, dtype=dtype)
    return mx.nd.array(rounded(values, dtype), ctx=ctx).astype(BFLOAT16)


def values_of(x):
    """Any MXNet array as numpy float64."""
    raw = x.asnumpy()
    if raw.dtype == BFLOAT16:
        raw = (raw["bfloat16"].astype(np.uint32) << 16).view(np.float32)
    return raw.astype(np.float64)


def relative_error(actual, expected):
    actual, expected = (np.concatenate([np.ravel(a) for a in x]) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def output_and_gradients(net, x):
    """Under the sum of squares as the loss."""
    with mx.autograd.record():
        y = net(x)
        loss = y.square()
    loss.backward()
    grads = {name: values_of(param.grad()) for name, param in net.collect_params().items()}
    return {"output": values_of(y), **grads}


def run_python(*args, env=None, timeout=300, **options):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def slow_unless(is_quick, *values):
    """One case of a sweep, which `make test` runs only if `is_quick`."""
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


@contextmanager
def operators_run():
    """Counts the operators that MXNet's engine runs in the block, by its profiler.

    That cannot see into a region, so its members are counted from the plan of each call.
    """
    counts, members = Counter(), Counter()
    plan_for, forward = blocks._Variants._plan_for, executors._PlannedExecutor.forward

    def counted(plan):
        for node in plan.cast.graph.nodes:
            members.update(re.findall(r"op=(\w+)", node.attrs.get("members", "")))
        return plan

    def counted_forward(executor, *args, **kwargs):
        outputs = forward(executor, *args, **kwargs)
        counted(executor.mxamp_bound.plan)
        return outputs

    mx.nd.waitall()
    mx.profiler.set_config(profile_all=True, aggregate_stats=True, filename="")
    mx.profiler.set_state("run")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(blocks._Variants, "_plan_for", lambda *args: counted(plan_for(*args)))
            patch.setattr(executors._PlannedExecutor, "forward", counted_forward)
            yield counts
        mx.nd.waitall()
    finally:
        mx.profiler.set_state("stop")
        report = json.loads(mx.profiler.dumps(reset=True, format="json"))
    for name, row in report["Time"].get("operator", {}).items():
        for op in name.strip("[]").split(","):  # operators that are run in bulk share a row
            counts[op] += row["Count"]
    # The profiler cuts short the names of operators that run in bulk.
    counts.update(members if any("_mxamp_region" in name for name in counts) else ())


def python_operator_calls(work):
    """How often `work` calls one of the functions that MXNet generates for its operators."""
    codes = []
    sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
    try:
        work()
    finally:
        sys.setprofile(None)
    return sum(x.co_filename == "<string>" and "_imperative_invoke" in x.co_names for x in codes)


def parameter(values, dtype="float32", ctx=None, name="w", **options):
    values = np.atleast_1d(values)
    param = mx.gluon.Parameter(name, shape=values.shape, **options)
    param.initialize("zeros", ctx=ctx)
    param.cast(mx_dtype(dtype))
    param.set_data(array(values, dtype))
    return param


def trainer_for(params, optimizer="sgd", settings=None, scaler=None, **options):
    settings = {"learning_rate": 0.1} if settings is None else settings
    params = params if isinstance(params, list) else [params]
    if not isinstance(optimizer, str):
        settings = None
    return mxamp.init_trainer(mx.gluon.Trainer(params, optimizer, settings, **options), scaler)


def linear_loss(param, slope, ctx=None):
    """A loss of value 0 whose gradient is `slope`, which may be infinite or NaN."""
    # The engine's thread frees a Function some time later, so it must not refer to the parameter.
    slopes = np.broadcast_to(slope, param.shape)

    class Linear(mx.autograd.Function):
        def forward(self, weight):
            return mx.nd.zeros(1, weight.context)

        def backward(self, head):
            return mx.nd.array(slopes, head.context) * head

    return Linear()(mx.nd.cast(param.data(ctx), dtype="float32"))


def backward(trainer, *pairs, offset=0.0):
    """One scaled backward pass that gives each (parameter, slope[, context]) its gradient."""
    with mx.autograd.record():
        losses = [linear_loss(*pair) + offset for pair in pairs]
        with mxamp.scale_loss(losses, trainer) as scaled:
            mx.autograd.backward(scaled)


def value(param, ctx=None):
    return values_of(param.data(ctx))


def convnet(seed=0, ctx=None):
    mx.random.seed(seed)
    nn = mx.gluon.nn
    net = nn.HybridSequential()
    net.add(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(3))
    net.initialize(mx.init.Xavier(), ctx=ctx)
    return net


def batch(number, size=8):
    random = np.random.RandomState(number)
    return mx.nd.array(random.randn(size, 2, 6, 6)), mx.nd.array(random.randint(0, 3, size))


def train_step(net, trainer, x, y):
    with mx.autograd.record():
        loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()(net(x), y)
        with mxamp.scale_loss(loss, trainer) as scaled:
            scaled.backward()
    return trainer.step(len(x))


def weights_of(net):
    return np.concatenate([value(p).ravel() for p in net.collect_params().values()])
