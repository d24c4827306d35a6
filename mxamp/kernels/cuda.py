"""The kernels for a GPU: the portable ones, with dense Adagrad as one CUDA kernel a tensor."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Callable

from mxamp._mxnet import Context, mx
from mxamp._mxnet.arrays import is_sparse
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._util.agenda import Action, Agenda
from mxamp.kernels.interface import Update
from mxamp.kernels.portable import PortableKernels
from mxamp.kernels.rule import Hyperparameters, Rule, Tensor, numbers_at

import numpy

THREADS, VALUES_PER_THREAD = 256, 4
_HYPERPARAMETERS = ("lr", "wd", "rescale", "clip", "eps_inside", "eps_outside")
_NUMBERS = ", ".join(["int64_t n", *(f"float {name}" for name in _HYPERPARAMETERS)])
_ARRAYS = {
    "float16": "const __half* grad, __half* weight, float* master, float* history",
    FLOAT32: "const float* grad, float* weight, float* history",
}


def source() -> str:
    folder = Path(__file__).with_name("csrc")
    files = ("rule.h", "rules/adagrad.h", "adagrad.cu")
    return "".join((folder / name).read_text() for name in files)


def block_count(size: int) -> int:
    return -(-size // (THREADS * VALUES_PER_THREAD))


class CudaKernels(PortableKernels):
    def update(self, rule: Rule, tensors: Sequence[Tensor]) -> Update:
        is_used = rule.name == "adagrad" and os.environ.get("MXAMP_KERNELS") != "portable"
        compiled = verified_kernels(rule, tensors[0].weight.context) if is_used else None
        return _Adagrad(compiled, rule, tensors) if compiled else super().update(rule, tensors)


def compile_kernels() -> dict[str, mx.rtc.CudaKernel]:
    module = mx.rtc.CudaModule(source(), options=("--std=c++11",))
    return {
        dtype: module.get_kernel(f"adagrad_{dtype}", f"{arrays}, {_NUMBERS}")
        for dtype, arrays in _ARRAYS.items()
    }


@cache
def verified_kernels(rule: Rule, ctx: Context) -> dict[str, mx.rtc.CudaKernel] | None:
    """The kernel for each dtype, if they compile and agree with the portable path on `ctx`."""
    try:
        compiled = compile_kernels()
        if all(_agrees(compiled, rule, dtype, ctx) for dtype in compiled):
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
    def __init__(
        self, compiled: dict[str, mx.rtc.CudaKernel], rule: Rule, tensors: Sequence[Tensor]
    ) -> None:
        self._launches, self._others = [], []
        for position, tensor in enumerate(tensors):
            weight, grad, master, states = tensor
            if dtype_of(weight) in compiled and weight.size and not is_sparse(grad):
                arrays = [grad, weight, *([] if master is None else [master]), *states]
                self._launches.append((position, compiled[dtype_of(weight)], arrays, weight.size))
            else:
                self._others.append(position)
        self._rest = PortableKernels().update(rule, [tensors[i] for i in self._others])
        self._halves = [i for i, *_ in self._launches if tensors[i].master is not None]
        self._scan = PortableKernels().scan([tensors[i].weight for i in self._halves])

    def actions(self, hyperparameters: Hyperparameters) -> list[Action]:
        actions: list[Action] = []
        for position, kernel, arrays, size in self._launches:
            k = numbers_at(hyperparameters, position)
            arguments = [*arrays, size, *(k[name] for name in _HYPERPARAMETERS)]
            shape = (block_count(size), 1, 1), (THREADS, 1, 1)
            actions.append(partial(kernel.launch, arguments, arrays[0].context, *shape))
        rest = {
            name: [x[i] for i in self._others] if isinstance(x, list) else x
            for name, x in hyperparameters.items()
        }
        return actions + self._rest.actions(rest)

    def overflow_suspects(self) -> list[int]:
        rest = [self._others[i] for i in self._rest.overflow_suspects()]
        return rest if self._scan.all_finite() else rest + self._halves

    def note_masters_changed(self) -> None:
        self._rest.note_masters_changed()


def _agrees(compiled: dict[str, mx.rtc.CudaKernel], rule: Rule, dtype: str, ctx: Context) -> bool:
    values = numpy.random.RandomState(0).uniform(0.5, 2, (3, 2051))  # ends in a partial pack

    def result(make_update: Callable[[list[Tensor]], Update]) -> numpy.ndarray:
        weight, grad = (
            mx.nd.array(values[0], ctx, dtype),
            mx.nd.array(values[1] * 64 - 80, ctx, dtype),
        )
        master = None if dtype == FLOAT32 else mx.nd.array(values[0], ctx)
        history = mx.nd.array(values[2], ctx)
        weight[7] = 3  # as if set by the user
        update = make_update([Tensor(weight, grad, master, (history,))])
        numbers = dict(zip(_HYPERPARAMETERS, (0.1, 0.01, 1 / 64, 0.5, 0.01, 0.02)))
        Agenda(update.actions(numbers)).run()
        wide = weight if master is None else master
        is_rounded = weight.asnumpy() == wide.asnumpy().astype(dtype)
        return numpy.stack([wide.asnumpy(), history.asnumpy(), is_rounded])

    expected = result(partial(PortableKernels().update, rule))
    return bool(numpy.allclose(result(partial(_Adagrad, compiled, rule)), expected, 1e-5))
