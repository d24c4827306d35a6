"""What the portable kernels queue on a GPU, where each operator ends in a wait for the stream."""

import gc
import json
from functools import cache

import mxamp
from mxamp import kernels

import mxnet as mx
import numpy as np
import pytest
from support import operators_run, slow_unless

HOST_READS = ("MXNDArraySyncCopyToCPU", "MXNDArrayWaitToRead", "MXNDArrayWaitAll")


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setenv("MXAMP_KERNELS", "portable")
    monkeypatch.setattr(kernels.PORTABLE, "is_gpu", lambda ctx: True)


@cache
def resnet50_names():
    return list(mx.gluon.model_zoo.vision.resnet50_v1().collect_params())


def parameters(dtype, names):
    """As `cast_model` leaves them. They are small: for a GPU, size does not change the count."""
    params = []
    for name in names:
        request = "null" if "running" in name else "write"
        params.append(
            mx.gluon.Parameter(name, request, (4,), "float32" if "norm" in name else dtype)
        )
        params[-1].initialize(mx.init.One())
    return params


def backward(params, trainer=None, slope=1.0):
    with mx.autograd.record():
        parts = [mx.nd.cast(p.data(), "float32") for p in params if p.grad_req != "null"]
        loss = mx.nd.concat(*parts, dim=0) * slope
        if trainer is not None:
            with mxamp.scale_loss(loss, trainer) as scaled:
                loss = scaled
    loss.backward()


def queued_by_a_step(optimizer, settings, dtype, is_wrapped):
    params = parameters(dtype, resnet50_names())
    trainer = mx.gluon.Trainer(params, optimizer, {"multi_precision": True, **settings})
    if is_wrapped:
        mxamp.init_trainer(trainer, mxamp.LossScaler(8))
    for _ in range(2):  # the first step makes the states
        backward(params, trainer if is_wrapped else None)
        with operators_run() as counts:
            trainer.step(1)
    assert params[0].data()[0] != 1
    # The engine's own bookkeeping runs nothing on the device.
    return {op: n for op, n in counts.items() if op not in ("DeleteVariable", "WaitForVar")}


@pytest.mark.parametrize("dtype", ["float16", slow_unless(False, "float32")])
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("sgd", {"momentum": 0.9}),
        ("adam", {}),
        slow_unless(False, "nag", {"momentum": 0.9}),
    ],
)
def test_a_step_queues_at_most_15_operators_more_than_stock(optimizer, settings, dtype):
    ours, stock = (queued_by_a_step(optimizer, settings, dtype, x) for x in (True, False))
    assert sum(stock.values()) >= 49
    assert sum(ours.values()) <= sum(stock.values()) + 15, ours


def test_the_stepper_itself_queues_at_most_5_operators():
    counts = queued_by_a_step("sgd", {"momentum": 0.9}, "float32", True)
    assert counts.pop("multi_sgd_mom_update") == 4 and sum(counts.values()) <= 5, counts


def host_reads(count, slope):
    gc.collect()  # a skip also checks the running statistics of other Trainers that are alive
    params = parameters("float16", resnet50_names()[:count])
    trainer = mxamp.init_trainer(mx.gluon.Trainer(params, "sgd"), mxamp.LossScaler(8))
    backward(params, trainer)
    trainer.step(1)
    backward(params, trainer, slope)
    mx.nd.waitall()
    mx.profiler.set_config(profile_all=True, aggregate_stats=True, filename="")
    mx.profiler.set_state("run")
    try:
        mxamp.clip_grad_norm(trainer, 0.5)
        result = trainer.step(1)
    finally:
        mx.profiler.set_state("stop")
        report = json.loads(mx.profiler.dumps(reset=True, format="json"))["Time"]
    assert result.applied == (slope == 1)
    return sum(report["MXNET_C_API"].get(name, {"Count": 0})["Count"] for name in HOST_READS)


@pytest.mark.parametrize("slope", [1, np.inf], ids=["clipped", "skipped"])
def test_the_host_reads_of_a_step_do_not_grow_with_the_tensors(slope):
    assert 0 < host_reads(10, slope) == host_reads(60, slope) <= 8
