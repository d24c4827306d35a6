"""mxamp beside its peers, in one process and on the same threads. See docs/performance.md."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

# MXNet reads this on import, and by default takes only half of the cores.
os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))

import mxamp
from mxamp._mxnet.runtime import onednn_bfloat16
from mxamp.tools.info import facts

import torch
import whole_step
import workloads
from steppers import Bandwidth, Gluon, Problem, Torch
from timing import alternate, check_agreement

CONTENDERS = {
    "mxamp": lambda problem: Gluon(problem, "native"),
    "portable": lambda problem: Gluon(problem, "portable"),
    "stock": lambda problem: Gluon(problem, None),
    "pytorch": Torch,
    "foreach": lambda problem: Torch(problem, foreach=True),  # where PyTorch has no fused form
}
# Optimizer: who runs it beside mxamp, on ResNet-50's tensors.
PEERS = {
    "sgd": ["pytorch", "stock"],
    "adam": ["pytorch", "stock"],
    "nag": ["pytorch"],
    "adamw": ["pytorch"],
    "rmsprop": ["pytorch", "foreach"],
    "rmsprop-centered": ["pytorch", "foreach"],
    "lamb": ["stock"],
}
STATE_COUNT = {"adam": 2, "adamw": 2, "lamb": 2, "rmsprop-centered": 3}  # the others have one
# Workload: the problem, and who steps on it beside mxamp.
STEPS = {
    "step-resnet50": (lambda: Problem(workloads.resnet50()), ["pytorch", "portable", "stock"]),
    "step-resnet50-float32": (lambda: Problem(workloads.resnet50(), "float32"), ["pytorch"]),
    **{
        f"step-resnet50-{name}": (
            lambda name=name: Problem(workloads.resnet50(), optimizer=name),
            peers,
        )
        for name, peers in PEERS.items()
    },
    "step-tiny": (lambda: Problem(workloads.tiny()), ["pytorch"]),
    "step-bert-base": (lambda: Problem(workloads.bert_base()), ["pytorch"]),
    "step-embedding": (lambda: Problem(workloads.embedding()), ["pytorch"]),
    "step-embedding-sparse": (lambda: Problem(workloads.embedding(), row_share=0.01), ["pytorch"]),
    "step-resnet50-x10": (lambda: Problem(workloads.resnet50() * 10), ["pytorch"]),
}
NOTES = {
    "gb_per_s": "at {:.1f} GB/s",
    "peak_mb": "{:.0f} MB peak",
    "temporary_mb": "{:.2f} MB of temporaries",
}
MEMORY_RUNS = 5
MODELS = whole_step.WORKLOADS
FAMILIES = ["alexnet", "vgg11", "densenet121", "inceptionv3", "squeezenet", "mobilenet"]
# Workload: the least gain over float32 that mxamp's own operators should bring in bfloat16.
OWN_OPERATORS = {"lstm": 2.3, "bert-layer": 1.8, "unet": 1.6}
OWN_OPERATORS |= {f"{name}-inference": least for name, least in OWN_OPERATORS.items()}
OWN_OPERATORS |= {"gru": 1.7, "bilstm": 1.7, "decoder": 1.7, "cells": 1.4}
OWN_OPERATORS |= {"resnet18-imperative": 1.6, "bert-layer-imperative": 1.5}
# (workload, figure, numerator, denominator, at least, at most)
TARGETS = [
    ("step-resnet50", "ms", "stock", "mxamp", 45, math.inf),
    ("step-resnet50", "ms", "pytorch", "mxamp", 1.5, math.inf),
    ("step-resnet50", "ms", "mxamp", "limit", 0, 1.3),
    ("step-resnet50-float32", "ms", "pytorch", "mxamp", 1.1, math.inf),
    ("step-resnet50-sgd", "ms", "stock", "mxamp", 20, math.inf),
    ("step-resnet50-adam", "ms", "stock", "mxamp", 20, math.inf),
    *(
        (f"step-resnet50-{name}", "ms", peer, "mxamp", 1.5, math.inf)
        for name in ("nag", "adamw", "rmsprop", "rmsprop-centered")
        for peer in PEERS[name]
    ),
    ("step-resnet50-lamb", "ms", "stock", "mxamp", 10, math.inf),
    ("step-tiny", "ms", "pytorch", "mxamp", 1, math.inf),
    ("step-resnet50", "ms", "stock", "portable", 1.5, math.inf),
    *((name, "ms", "stock", "mxamp", 1.7, math.inf) for name in ("mlp", "resnet18", "resnet50")),
    *((name, "ms", "pytorch", "mxamp", 1, math.inf) for name in ("mlp", "resnet18", "resnet50")),
    *((name, "ms", "stock", "mxamp", 1.5, math.inf) for name in FAMILIES),
    ("mobilenetv2", "ms", "stock", "mxamp", 0.95, math.inf),
    *((name, "ms", "stock", "mxamp", least, math.inf) for name, least in OWN_OPERATORS.items()),
    ("lstm", "ms", "pytorch", "mxamp", 1, math.inf),
    ("bert-layer", "ms", "pytorch", "mxamp", 1.1, math.inf),
    *((name, "peak_mb", "mxamp", "stock", 0, 0.8) for name in ("bert-layer", "decoder")),
    *(
        (name, "peak_mb", "mxamp", "stock", 0, 1)
        for name in ("lstm", "resnet18-imperative", "bert-layer-imperative")
    ),
    *(
        (name, "ms", "stock", "mxamp", 1.8, math.inf)
        for name in ("resnet18-inference", "resnet50-inference")
    ),
    *((name, "peak_mb", "mxamp", "stock", 0, 0.8) for name in MODELS if "batch64" in name),
]


def bytes_that_must_move(problem: Problem) -> float:
    """Read the gradient twice, read and write the float32 arrays, write the float16 weight."""
    wide_arrays = 1 + STATE_COUNT.get(problem.optimizer, 1)
    per_value = 8 * wide_arrays + (2 + 2 + 2 if problem.dtype == "float16" else 4 + 4)
    if problem.optimizer == "lamb":  # reads everything once more, for its norms
        per_value += 4 * wide_arrays + 2
    return sum(map(math.prod, problem.shapes)) * (problem.row_share or 1) * per_value


def time_step(name: str, repeats: int) -> dict:
    make_problem, peers = STEPS[name]
    problem = make_problem()
    contenders = {each: CONTENDERS[each](problem) for each in ["mxamp", *peers]}
    results = alternate({**contenders, "limit": Bandwidth()}, repeats)
    # Stock LAMB sums each norm's squares one by one in float32, which loses digits.
    tolerance = 5e-2 if problem.optimizer == "lamb" else 1e-3
    check_agreement({each: stepper.change() for each, stepper in contenders.items()}, tolerance)
    for each, stepper in contenders.items():
        if isinstance(stepper, Gluon):
            results[each]["temporary_mb"] = stepper.temporary_mb()
    limit = results["limit"]
    limit["gb_per_s"] = Bandwidth.BYTES / limit["ms"] / 1e6
    for figure in ("ms", "low", "high"):
        limit[figure] *= bytes_that_must_move(problem) / Bandwidth.BYTES
    return results


def time_model(name: str, repeats: int) -> dict:
    workload = MODELS[name]
    # Without AVX-512, PyTorch has no bfloat16 kernel for some of these layers.
    peers = (x for x in workload.peers if onednn_bfloat16().runs or x not in whole_step.TORCH)
    names = ["stock", "mxamp", *peers]
    contenders = {each: whole_step.stepper(workload, each) for each in names}
    results = alternate(contenders, min(repeats, 3) if workload.batch else repeats)
    mxamp.deinit()
    # Loose, since batch statistics in a deep random network amplify rounding, in PyTorch too.
    check_agreement({each: whole_step.losses_of(step) for each, step in contenders.items()}, 0.3)
    for each in names if workload.measures_memory else ():
        command = [sys.executable, whole_step.__file__, name, each]
        # The peak depends on how the threads happen to take turns, by several percent.
        peaks = [float(subprocess.check_output(command)) for _ in range(MEMORY_RUNS)]
        results[each]["peak_mb"] = statistics.median(peaks)
    return results


def print_rows(workload: str, results: dict) -> None:
    for name, row in results.items():
        spread = f"({row['low']:.1f} to {row['high']:.1f})"
        note = "".join(text.format(row[key]) for key, text in NOTES.items() if key in row)
        ratio = row["ms"] / results["mxamp"]["ms"]
        print(
            f"{workload:32}{name:13}{row['ms']:8.1f} ms {spread:20}{ratio:6.2f}x  {note}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*MODELS, *STEPS], default=[*MODELS, *STEPS])
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    threads = int(os.environ["OMP_NUM_THREADS"])
    torch.set_num_threads(threads)
    print("\n".join(f"{label}: {value}" for label, value in facts()))
    print(f"\nMedian (quartiles) of {options.repeats} steps; time over mxamp's")
    results = {}
    for name in options.only:
        results[name] = (time_step if name in STEPS else time_model)(name, options.repeats)
        print_rows(name, results[name])
    print()
    targets = []
    for workload, figure, top, bottom, least, most in TARGETS:
        if {top, bottom} <= results.get(workload, {}).keys():
            ratio = results[workload][top][figure] / results[workload][bottom][figure]
            goal = f"at least {least}" if least else f"at most {most}"
            what, met = f"{workload}: {top} / {bottom} ({figure})", bool(least <= ratio <= most)
            targets.append({"what": what, "ratio": ratio, "goal": goal, "met": met})
            print(f"{what:52}{ratio:6.2f}  {goal:14}{'met' if met else 'NOT MET'}")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        report = {"threads": threads, "results": results, "targets": targets}
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
