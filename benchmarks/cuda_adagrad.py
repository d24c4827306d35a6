"""Check and time the CUDA Adagrad kernel through CuPy, beside PyTorch's Adagrad and a copy.

It needs a GPU, CuPy and a CUDA build of PyTorch, and neither MXNet nor an installed mxamp.
"""

from pathlib import Path
from typing import Callable

import cupy
import numpy as np
import torch

SIZE, SCALE, RATE, EPS = 100_000_003, 1024.0, 0.01, 1e-10
BYTES_PER_VALUE = 2 + 2 * 2 + 2 * 4 + 2 * 4  # gradient; weight, master and history both ways
SOURCES = Path(__file__).parent.parent / "mxamp" / "kernels" / "csrc"


def measure(_: object) -> dict[str, float]:
    files = ("rule.h", "rules/adagrad.h", "adagrad.cu")
    code = "".join((SOURCES / name).read_text() for name in files)
    kernel = cupy.RawKernel(code, "adagrad_float16", options=("--std=c++11",))
    master = cupy.random.uniform(0.5, 1, SIZE, "float32")
    weight, gradient = master.astype("float16"), (master[::-1] * SCALE).astype("float16")
    history, source, target = (cupy.zeros(SIZE, "float32") for _ in range(3))
    numbers = map(np.float32, (RATE, 0, 1 / SCALE, np.inf, 0, EPS))
    arguments = (gradient, weight, master, history, np.int64(SIZE), *numbers)

    their_master, their_weight, their_gradient = (
        torch.from_dlpack(array.copy()) for array in (master, weight, gradient)
    )
    their_master.grad = torch.empty_like(their_master)
    optimizer = torch.optim.Adagrad([their_master], RATE, eps=EPS)

    def pytorch() -> None:
        their_master.grad.copy_(their_gradient).mul_(1 / SCALE)
        optimizer.step()
        their_weight.copy_(their_master)

    contenders: dict[str, Callable[[], object]] = {
        "mxamp": lambda: kernel((-(-SIZE // 1024),), (256,), arguments),
        "pytorch": pytorch,
        "copy": lambda: cupy.copyto(target, source),
    }
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(23):
        for name, run in contenders.items():
            start, end = cupy.cuda.Event(), cupy.cuda.Event()
            start.record()
            run()
            end.record()
            end.synchronize()
            samples[name].append(cupy.cuda.get_elapsed_time(start, end))
    cupy.testing.assert_allclose(master, cupy.from_dlpack(their_master), rtol=1e-5)
    cupy.testing.assert_array_equal(weight, master.astype("float16"))
    medians = {name: np.median(times[3:]) for name, times in samples.items()}
    for name, times in samples.items():
        low, high = np.percentile(times[3:], [25, 75])
        print(f"{name:8}{medians[name]:7.3f} ms ({low:.3f} to {high:.3f})")
    share = BYTES_PER_VALUE / medians["mxamp"] / (8 / medians["copy"])
    print(f"{torch.cuda.get_device_name()}: {share:.0%} of copy bandwidth (target: 80%)")
    return medians
