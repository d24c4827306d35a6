"""What this build of MXNet does on this machine. It offers no call for most of it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from mxamp._mxnet import mx
from mxamp._util import cpu

# Values of DNNL_MAX_CPU_ISA that leave oneDNN without AVX-512.
_BELOW_AVX512 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_MIC", "AVX512_MIC_4OPS")


class Bfloat16Support(NamedTuple):
    runs: bool
    is_fast: bool
    reason: str
    has_amx: bool = False


@cache
def is_built_with(feature: str) -> bool:
    return bool(mx.runtime.Features().is_enabled(feature))


def gpus() -> list[mx.Context]:
    try:
        return [mx.gpu(number) for number in range(mx.context.num_gpus())]
    except mx.MXNetError:  # a CUDA build without a driver
        return []


@cache
def onednn_bfloat16() -> Bfloat16Support:
    """Cached, as MXNet and oneDNN read their variables only once too."""
    flags, limit = cpu.flags(), os.environ.get("DNNL_MAX_CPU_ISA", "")
    if not is_built_with("MKLDNN"):
        return Bfloat16Support(False, False, "this MXNet is built without oneDNN")
    if os.environ.get("MXNET_MKLDNN_ENABLED", "").lower() in ("0", "false"):
        return Bfloat16Support(False, False, "MXNET_MKLDNN_ENABLED turns oneDNN off")
    if not flags >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}:
        return Bfloat16Support(False, False, "this CPU has no AVX-512")
    if limit in (*_BELOW_AVX512, "AVX512_CORE", "AVX512_CORE_VNNI"):
        reason = f"DNNL_MAX_CPU_ISA holds oneDNN to {limit}"
        return Bfloat16Support(limit not in _BELOW_AVX512, False, reason)
    if "amx_bf16" in flags and limit != "AVX512_CORE_BF16":
        return Bfloat16Support(True, True, "this CPU has AMX", has_amx=True)
    if "avx512_bf16" in flags:
        return Bfloat16Support(True, True, "this CPU has AVX-512 BF16")
    return Bfloat16Support(True, False, "this CPU has AVX-512, but no bfloat16 instructions")


def chosen_threads() -> tuple[str, int] | None:
    """The variable by which the user has set MXNet's thread count, and that count."""
    for name in ("OMP_NUM_THREADS", "MXNET_OMP_MAX_THREADS"):
        count = os.environ.get(name, "").partition(",")[0].strip()
        if count.isdecimal():
            return name, int(count)
    return None


def default_threads() -> int:
    """MXNet takes half of an x86's processors, with or without hyper-threading (openmp.cc)."""
    processors = len(cpu.processors())
    return max(processors // 2, 1) if cpu.is_x86() else processors


def binding_of(executor: Any) -> tuple[Any, Any, dict[str, str]]:
    """An executor's context and those of its groups, and each argument's `grad_req`."""
    names, given = list(executor.arg_dict), executor._grad_req
    if not isinstance(given, dict):
        given = dict(zip(names, [given] * len(names) if isinstance(given, str) else given))
    gradients = zip(names, executor.grad_arrays or [None] * len(names))
    requests = {k: "null" if x is None else given.get(k, "null") for k, x in gradients}
    return executor._ctx, executor._group2ctx, requests


def present_as(executor: Any, symbol: Any) -> None:
    """List an executor's arrays and name its outputs as `symbol` does, whatever graph it runs.

    Modules and scripts find an array by its place. Any that `symbol` lacks come last.
    """
    executor.grad_arrays = executor.grad_arrays or [None] * len(executor.arg_arrays)
    arguments, gradients, states = executor.arg_dict, executor.grad_dict, executor.aux_dict
    names = dict.fromkeys([*symbol.list_arguments(), *arguments])
    executor.arg_arrays = [arguments[name] for name in names]
    executor.grad_arrays = [gradients[name] for name in names]
    executor.aux_arrays = [states[name] for name in symbol.list_auxiliary_states()]
    executor._output_dict = dict(zip(symbol.list_outputs(), executor.outputs))


def copy_monitor(old: Any, new: Any) -> None:
    """Give one executor the callback that `Module.install_monitor` has given another."""
    new._monitor_callback, new._monitor_all = old._monitor_callback, old._monitor_all
    if old._monitor_callback is not None:
        settings = old._monitor_callback, None, int(old._monitor_all)
        mx.base.check_call(mx.base._LIB.MXExecutorSetMonitorCallbackEX(new.handle, *settings))


@contextmanager
def without_fusion() -> Iterator[None]:
    """Executors that are bound in this block keep their layers apart."""
    name = "MXNET_SUBGRAPH_BACKEND"
    before = os.environ.get(name)
    os.environ[name] = "NONE"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
