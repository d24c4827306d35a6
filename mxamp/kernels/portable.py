"""The kernels built from MXNet's own operators. They run on every device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from mxamp._mxnet import Context, NDArray, mx
from mxamp._mxnet.arrays import Step, cast_steps, converted, is_sparse, stored_values
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import call
from mxamp.kernels.interface import Coefficients, Kernels, Rule, Scan, Tensor, Update

import numpy

_MAX_ARRAYS = 200  # one more crashes multi_all_finite
# On a CPU, multi_all_finite costs its largest array times the number of arrays, and then some.
_SMALL_ON_CPU = 2048


class PortableKernels(Kernels):
    name = "portable"

    def scan(self, arrays: Sequence[NDArray]) -> Scan:
        return _Scan(arrays)

    def has_rule(self, rule: Rule) -> bool:
        return rule is Rule.ADAGRAD  # MXNet has fused operators of its own for the others

    def update(self, rule: Rule, tensors: Sequence[Tensor]) -> Update:
        return _Adagrad(self, tensors)

    def conversion(self, source: str, via: str, target: str) -> list[Step]:
        legs = [(source, via), (via, target)]
        steps = [step for a, b in legs if a != b for step in cast_steps(a, b)]
        if via == "bfloat16" and source == target and mx.is_np_shape():
            # A product may be a scalar here, and amp_cast needs at least one axis.
            return [("expand_dims", {"axis": "0"}), *steps, ("_np_squeeze", {"axis": "0"})]
        return steps


class _Scan(Scan):
    def __init__(self, arrays: Sequence[NDArray]) -> None:
        self._arrays = list(arrays)

    def all_finite(self, extra: Sequence[NDArray] = ()) -> bool:
        return all(_read(_finite_flags([*self._arrays, *extra])))

    def non_finite(self) -> list[int]:
        flags = {i: flag for i, array in enumerate(self._arrays) for flag in _finite_flags([array])}
        return [i for i, finite in zip(flags, _read(list(flags.values()))) if not finite]

    def sum_of_squares(self) -> float:
        sums = []
        for values in map(stored_values, self._arrays):
            if values.size:
                wide = converted(values.reshape(-1), "float64")
                sums.append(call("sum", call("square", wide, out=wide), keepdims=True))
        return sum(_read(sums))


def _finite_flags(arrays: Sequence[NDArray]) -> list[NDArray]:
    """For each device, one flag that is 1 if all the arrays there are finite."""
    flags: dict[Context, NDArray] = {}

    def check(op: str, group: Sequence[NDArray], **attrs: int) -> None:
        ctx = group[0].context
        flags[ctx] = call(op, *group, out=flags.get(ctx), init_output=ctx not in flags, **attrs)

    groups: dict[tuple[Context, str], list[NDArray]] = defaultdict(list)
    for values in map(stored_values, arrays):
        dtype, size, ctx = dtype_of(values), values.size, values.context
        if size == 0 or "float" not in dtype:
            continue
        goes_alone = size > _SMALL_ON_CPU and ctx.device_type != "gpu"
        # Both operators reject bfloat16, and a CPU checks float16 faster by widening it first.
        if dtype == "bfloat16" or (dtype == "float16" and goes_alone):
            values, dtype = converted(values, FLOAT32), FLOAT32
        elif dtype == "float64":  # they would call 1e300 infinite; x - x is 0 or NaN
            values = call("elemwise_sub", values, values)
        if goes_alone:
            check("all_finite", [values])
        else:
            groups[ctx, dtype].append(values)
    for group in groups.values():
        for start in range(0, len(group), _MAX_ARRAYS):
            part = group[start : start + _MAX_ARRAYS]
            check("multi_all_finite", part, num_arrays=len(part))
    return list(flags.values())


def _read(scalars: Sequence[NDArray]) -> list[float]:
    """Fetch one-element arrays from any devices, with a single wait."""
    if not scalars:
        return []
    on_host = [scalar.as_in_context(mx.cpu()) for scalar in scalars]
    return call("Concat", *on_host, dim=0, num_args=len(on_host)).asnumpy().tolist()


def _same_bytes(a: NDArray, b: NDArray) -> bool:
    return numpy.array_equal(a.asnumpy().view("uint16"), b.asnumpy().view("uint16"))


class _Adagrad(Update):
    def __init__(self, kernels: Kernels, tensors: Sequence[Tensor]) -> None:
        self._kernels = kernels
        self._tensors = [(i, tensor) for i, tensor in enumerate(tensors) if tensor.weight.size]
        self._written: dict[int, NDArray] = {}

    def run(self, coefficients: Coefficients) -> None:
        # A CPU converts float16 in software. Comparing bytes with what the last step wrote shows
        # much faster that the user has set nothing, and the master can stay as it is.
        untouched = {
            position
            for position, tensor in self._tensors
            if position in self._written and _same_bytes(tensor.weight, self._written[position])
        }
        for position, tensor in self._tensors:
            if is_sparse(tensor.grad):
                self._step_rows(tensor, position, coefficients)
                continue
            weight = tensor.weight
            self._step(tensor, position, coefficients, position in untouched)
            is_worth_it = weight.size > _SMALL_ON_CPU and weight.context.device_type != "gpu"
            if tensor.master is not None and is_worth_it:
                copy = self._written.get(position)
                self._written[position] = weight.copyto(weight.context if copy is None else copy)

    def _step(self, tensor: Tensor, position: int, k: Coefficients, untouched: bool) -> None:
        weight, grad, master, (history,) = tensor
        if master is None:
            grad = call("_mul_scalar", grad, scalar=k.rescale)
        else:
            if not untouched:
                self._kernels.adopt_weight(master, weight)
            grad = converted(grad, FLOAT32)
            call("_mul_scalar", grad, scalar=k.rescale, out=grad)
        if math.isfinite(k.clip):
            call("clip", grad, a_min=-k.clip, a_max=k.clip, out=grad)
        work = call("square", grad)
        call("elemwise_add", history, work, out=history)
        call("sqrt", call("_plus_scalar", history, scalar=k.a, out=work), out=work)
        if k.b:
            call("_plus_scalar", work, scalar=k.b, out=work)
        call("elemwise_div", grad, work, out=grad)
        wide = weight if master is None else master
        call("sgd_update", wide, grad, lr=k.lrs[position], wd=k.wds[position], out=wide)
        if master is not None:
            converted(master, dtype_of(weight), out=weight)

    def _step_rows(self, tensor: Tensor, position: int, k: Coefficients) -> None:
        rows = tensor.grad.indices
        if rows.size == 0:
            return
        whole = (tensor.weight, tensor.master, *tensor.states)
        parts: list[Any] = [None if a is None else call("take", a, rows) for a in whole]
        weight, master, history = parts
        self._step(Tensor(weight, tensor.grad.data, master, (history,)), position, k, False)
        index = rows.reshape(1, -1)
        for array, part in zip(whole, parts):
            if array is not None:
                call("_scatter_set_nd", array, part, index, shape=array.shape, out=array)
