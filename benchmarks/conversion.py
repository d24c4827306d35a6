"""What converting costs, and how near a converted model stays to the original."""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

from mxamp import migrate

import mxnet as mx
import numpy as np
from timing import chosen


def command(*words):
    """Run `mxamp` in a new process: its report, its seconds and its peak memory in MB."""
    start = time.perf_counter()
    words = [sys.executable, "-m", "mxamp", *map(str, words), "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        report = json.loads(process.stdout.read())
        _, _, usage = os.wait4(process.pid, 0)
    return report, time.perf_counter() - start, usage.ru_maxrss / 1024


def real_models(source, folder):
    print("Real models (size, worst error; gpu, then cpu)")
    for entry in json.loads((source / "index.json").read_text()):
        if entry["params"]:
            symbol, params, data = (source / entry[key] for key in ("symbol", "params", "sample"))
            reports = [
                migrate(symbol, params, folder / "real", data=data, target=target)
                for target in ("gpu", "cpu")
            ]
            cells = [f"{r['size_ratio']:.3f} {r['worst_error']:<8.2g}" for r in reports]
            print(f"  {entry['name']:<16} {reports[0]['samples']:>3} samples  {'  '.join(cells)}")


def export_resnet(folder):
    net = mx.gluon.model_zoo.vision.resnet50_v1()
    net.initialize(mx.init.Xavier())
    net.hybridize()
    images = np.random.default_rng(0).normal(size=(8, 3, 224, 224)).astype("float32")
    net(mx.nd.array(images[:1]))
    net.export(str(folder / "resnet"))
    np.save(folder / "images.npy", images)


def resnet(folder):
    print("ResNet-50, random weights, 8 images, whole process")
    export_resnet(folder)
    inputs = [folder / "resnet", "--data", folder / "images.npy"]
    for target in ("gpu", "cpu"):
        report, seconds, peak = command(
            "convert", *inputs, "-o", folder / target, "--target", target
        )
        print(
            f"  convert --target {target}: {seconds:.1f} s, {peak:.0f} MB, "
            f"size {report['size_ratio']:.3f}, error {report['worst_error']:.2g}"
        )
    _, seconds, peak = command("audit", *inputs)
    print(f"  audit: {seconds:.1f} s, {peak:.0f} MB")


def save_chain(prefix, layers, width, culprits=()):
    """Orthogonal layers. A culprit adds 300 that is taken off again, which costs it its digits."""
    net, weights, random = mx.sym.var("data"), {}, np.random.default_rng(0)
    for i in range(layers):
        net = mx.sym.FullyConnected(net, num_hidden=width, name=f"fc{i}") - 300 * (i in culprits)
        weights[f"fc{i}_weight"] = mx.nd.array(np.linalg.qr(random.normal(size=(width, width)))[0])
        weights[f"fc{i}_bias"] = mx.nd.full(width, 300 * (i in culprits))
    mx.model.save_checkpoint(str(prefix), 0, net, weights, {})


def chains(folder):
    print("Chains of operators, half of them FullyConnected (migrate)")
    for operators in (2500, 5000, 10000):
        save_chain(folder / "chain", operators // 2, 4)
        start = time.perf_counter()
        report = migrate(folder / "chain", output=folder / "out", shapes=(2, 4), tolerance=0.5)
        print(f"  {operators:>6}: {time.perf_counter() - start:.1f} s, {report['runs']} run")


def search(folder):
    print("Search for layers that no range gives away (5 random placements)")
    random = np.random.default_rng(0)
    for layers, wanted in ((16, 1), (64, 1), (64, 3), (256, 1)):
        runs, exact = [], 0
        for _ in range(5):
            culprits = set(random.choice(layers, wanted, replace=False).tolist())
            save_chain(folder / "chain", layers, 32, culprits)
            report = migrate(folder / "chain", output=folder / "out", shapes=(16, 32))
            runs.append(report["runs"])
            exact += {x["name"] for x in report["float32_layers"]} == {f"fc{i}" for i in culprits}
        print(f"  {wanted} of {layers}: {min(runs)} to {max(runs)} runs, exact in {exact} of 5")


def measure(options: Namespace) -> None:
    # ResNet-50 is first, since a child's peak memory starts at this process's size.
    parts = {"resnet": resnet, "chains": chains, "search": search}
    if options.checkpoints:
        parts["real"] = partial(real_models, options.checkpoints)
    mx.random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen(options.only, parts):
            parts[name](Path(folder))
