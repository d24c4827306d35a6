"""Loaded and exported models on a CPU, as speed over a fused MXNet Module."""

import os
import tempfile
import time
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import mxamp
from mxamp.compiler.backends import bfloat16_choice

import mxnet as mx
import numpy as np
import onnxruntime
from timing import alternate, check_agreement

BASELINE = "MXNet, fused (Module)"


def saved(name, x, prefix):
    """A model of the zoo, with BatchNorm statistics that suit its random weights."""
    net = mx.gluon.model_zoo.vision.get_model(name)
    net.initialize(mx.init.Xavier(magnitude=2))
    net.hybridize()
    for _ in range(8):
        with mx.autograd.train_mode():
            net(mx.nd.random.normal(shape=(2, *x.shape[1:]))).wait_to_read()
    net.export(prefix)
    return net(mx.nd.array(x)).asnumpy()


def fused_module(prefix, x):
    symbol, args, aux = mx.model.load_checkpoint(prefix, 0)
    module = mx.mod.Module(symbol, label_names=None)
    module.bind([("data", x.shape)], for_training=False)
    module.set_params(args, aux)
    batch = mx.io.DataBatch([mx.nd.array(x)])

    def run():
        module.forward(batch)
        return module.get_outputs()[0].asnumpy()

    return run


def loaded(prefix, x, dtype=None):
    model, x = mxamp.load_model(f"{prefix}-symbol.json", f"{prefix}-0000.params"), mx.nd.array(x)

    def run():
        with mxamp.autocast(dtype) if dtype else nullcontext():
            return model(x).asnumpy()

    return run


def exported(prefix, x, dtype):
    path = f"{prefix}-{dtype}.onnx"
    report = mxamp.export_onnx(prefix, output=path, data=x, dtype=dtype)
    assert report["passed"], report["verdict"]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"data": x})[0]


def measure_model(name, repeats, folder):
    x = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype("float32")
    prefix, low = str(folder / name), str(folder / f"{name}-low")
    expected = saved(name, x, prefix)
    assert mxamp.migrate(prefix, output=low, data=x)["passed"]
    runs = {
        BASELINE: fused_module(prefix, x),
        "load_model, float32 file": loaded(prefix, x),
        "load_model, float16 file": loaded(low, x),
        "onnxruntime, float32 file": exported(prefix, x, "float32"),
        "onnxruntime, float16 file": exported(prefix, x, "float16"),
    }
    if bfloat16_choice()[0]:
        runs["load_model in bfloat16"] = loaded(prefix, x, "bfloat16")
    check_agreement({"unfused MXNet": expected} | {k: run() for k, run in runs.items()}, 0.1)

    def warm(label):
        time.sleep(0.15)  # onnxruntime's threads spin for long, and would slow the next contender
        runs[label]()

    times = alternate(runs, repeats, warm)
    print(f"{name}, one image")
    for label, ms in times.items():
        print(f"  {label:<27}{ms:7.1f} ms {times[BASELINE] / ms:6.2f}x")
    return times


def measure(options: Namespace) -> dict:
    """`--only` takes any name of Gluon's model zoo."""
    mx.random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        names = options.only or ["resnet50_v1", "mobilenetv2_1.0"]
        return {name: measure_model(name, options.repeats or 30, Path(folder)) for name in names}
