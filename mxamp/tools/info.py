"""`mxamp info`: what is installed, and what it will use on this machine."""

from __future__ import annotations

import platform
from collections.abc import Iterator

from mxamp._mxnet import mx
from mxamp._mxnet.runtime import chosen_threads, default_threads, gpus, is_built_with
from mxamp._util import cpu
from mxamp._util.messages import count
from mxamp._version import VERSION
from mxamp.compiler.backends import bfloat16_choice
from mxamp.kernels import cpu_choice
from mxamp.kernels.native import NativeKernels

import numpy


def facts() -> Iterator[tuple[str, str]]:
    built_with = [name for name in ("CUDA", "CUDNN", "MKLDNN") if is_built_with(name)]
    yield "mxamp", VERSION
    yield "Python", platform.python_version()
    yield "numpy", numpy.__version__
    yield "MXNet", mx.__version__ + (f" with {', '.join(built_with)}" if built_with else "")
    processor = f"cpu ({cpu.name()}, {count(cpu.physical_cores(), 'core')})"
    yield "Devices", ", ".join([processor, *map(str, gpus())])
    kernels, reason = cpu_choice()
    if isinstance(kernels, NativeKernels):
        reason += f"; {count(kernels.threads, 'thread')}"
    yield "CPU kernels", f"{kernels.name} ({reason})"
    yield "Operators", operator_facts()
    on_a_gpu = "portable, with a CUDA kernel for Adagrad unless MXAMP_KERNELS=portable"
    yield "GPU kernels", on_a_gpu if gpus() else "none (no GPU found)"
    is_real, reason = bfloat16_choice()
    yield "bfloat16", f"{'real' if is_real else 'emulated'} ({reason})"
    yield "float16", "emulated on the CPU" + (", real on a GPU" if gpus() else "")
    yield "Threads", thread_advice()


def operator_facts() -> str:
    """Which of mxamp's own operators this machine has, and why it lacks the others."""
    operators = cpu_choice()[0].operators
    if operators.missing:
        return f"MXNet's alone ({operators.missing})"
    if operators.missing_products:
        return f"mxamp's own, but for matrix products and RNN ({operators.missing_products})"
    return f"mxamp's own ({operators.description})"


def thread_advice() -> str:
    cores = cpu.physical_cores()
    if chosen := chosen_threads():
        return f"MXNet uses {count(chosen[1], 'thread')}, as {chosen[0]} says"
    threads = default_threads()
    uses = f"MXNet uses {count(threads, 'thread')} on {count(cores, 'core')}"
    if threads == cores:
        return uses
    harm = f"which leaves {cores - threads} idle" if threads < cores else "which slows it down"
    return f"{uses}, {harm}: set OMP_NUM_THREADS={cores}"
