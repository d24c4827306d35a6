"""The kernels for a GPU: the portable ones, with dense Adagrad as one CUDA kernel a tensor."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mxamp._mxnet import Context, mx
from mxamp._mxnet.arrays import is_sparse
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp.kernels.interface import Coefficients, Rule, Tensor, Update
from mxamp.kernels.portable import PortableKernels

import numpy

THREADS, VALUES_PER_THREAD = 256, 4
_NUMBERS = "int64_t n, float lr, float wd, float rescale, float clip, float a, float b"
_ARRAYS = {
    "float16": "const __half* grad, __half* weight, float* master, float* history",
    FLOAT32: "const float* grad, float* weight, float* history",
}


def source() -> str:
    folder = Path(__file__).with_name("csrc")
    return "".join((folder / name).read_text() for name in ("rules.h", "adagrad.cu"))


def block_count(size: int) -> int:
    return -(-size // (THREADS * VALUES_PER_THREAD))


class CudaKernels(PortableKernels):
    def update(self, rule: Rule, tensors: Sequence[Tensor]) -> Update:
        is_forced = os.environ.get("MXAMP_KERNELS") == "portable"
        compiled = None if is_forced else verified_kernels(tensors[0].weight.context)
        return super().update(rule, tensors) if compiled is None else _Adagrad(compiled, tensors)


@cache
def verified_kernels(ctx: Context) -> dict[str, Any] | None:
    """The kernel for each dtype, if they compile and agree with the portable path on `ctx`."""
    try:
        module = mx.rtc.CudaModule(source(), options=("--std=c++11",))
        compiled = {
            dtype: module.get_kernel(f"adagrad_{dtype}", f"{arrays}, {_NUMBERS}")
            for dtype, arrays in _ARRAYS.items()
        }
        if all(_agrees(compiled, dtype, ctx) for dtype in compiled):
            return compiled
        problem = "it disagrees with the portable kernels"
    except mx.MXNetError as error:
        problem = str(error).strip().splitlines()[-1]
    warnings.warn(
        f"mxamp's CUDA Adagrad is not used on {ctx}, and the slower portable one is: {problem}",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


class _Adagrad(Update):
    def __init__(self, compiled: dict[str, Any], tensors: Sequence[Tensor]) -> None:
        self._launches, self._others = [], []
        for position, tensor in enumerate(tensors):
            weight, grad, master, states = tensor
            if dtype_of(weight) in compiled and weight.size and not is_sparse(grad):
                arrays = [grad, weight, *([] if master is None else [master]), *states]
                self._launches.append((position, compiled[dtype_of(weight)], arrays, weight.size))
            else:
                self._others.append(position)
        self._rest = PortableKernels().update(Rule.ADAGRAD, [tensors[i] for i in self._others])

    def run(self, coefficients: Coefficients) -> None:
        lrs, wds, rescale, clip, a, b, _ = coefficients
        for position, kernel, arrays, size in self._launches:
            arguments = [*arrays, size, lrs[position], wds[position], rescale, clip, a, b]
            kernel.launch(arguments, arrays[0].context, (block_count(size), 1, 1), (THREADS, 1, 1))
        lrs, wds = [lrs[i] for i in self._others], [wds[i] for i in self._others]
        self._rest.run(coefficients._replace(lrs=lrs, wds=wds))


def _agrees(compiled: dict[str, Any], dtype: str, ctx: Context) -> bool:
    values = numpy.random.RandomState(0).uniform(0.5, 2, (3, 2051))  # ends in a partial pack

    def result(make_update: Any) -> numpy.ndarray:
        weight, grad = (
            mx.nd.array(values[0], ctx, dtype),
            mx.nd.array(values[1] * 64 - 80, ctx, dtype),
        )
        master = None if dtype == FLOAT32 else mx.nd.array(values[0], ctx)
        history = mx.nd.array(values[2], ctx)
        weight[7] = 3  # as if set by the user
        update = make_update([Tensor(weight, grad, master, (history,))])
        update.run(Coefficients([0.1], [0.01], 1 / 64, 0.5, 0.01, 0.02))
        wide = weight if master is None else master
        is_rounded = weight.asnumpy() == wide.asnumpy().astype(dtype)
        return numpy.stack([wide.asnumpy(), history.asnumpy(), is_rounded])

    expected = result(lambda tensors: PortableKernels().update(Rule.ADAGRAD, tensors))
    return bool(numpy.allclose(result(lambda tensors: _Adagrad(compiled, tensors)), expected, 1e-5))
