"""Random operators on a generator of our own, since MXNet's cannot be saved and put back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, at_least_float32, same_kind
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import call
from mxamp.graph.ir import integers
from mxamp.graph.randomness import is_random

import numpy

_NORMAL = ("_random_normal", "_random_normal_like", "_sample_normal", "_npi_normal")
_UNIFORM = ("_random_uniform", "_random_uniform_like", "_sample_uniform", "_npi_uniform")


class Draws:
    """Two instances give the same numbers."""

    def __init__(self) -> None:
        self._random = numpy.random.RandomState(0)
        self.not_replaced: set[str] = set()  # operators that drew from MXNet's generator

    def result(
        self, op: str, attrs: Mapping[str, Any], inputs: Sequence[NDArray]
    ) -> NDArray | None:
        """What `op` gives, if it is random and can be replaced."""
        if op == "Dropout":
            return self._dropout(attrs, inputs[0])
        if op == "_shuffle":
            order = self._random.permutation(len(inputs[0]))
            return call("take", inputs[0], mx.nd.array(order, inputs[0].context, "int64"))
        values = self._values(op, attrs, inputs)
        if values is None:
            if is_random(op, attrs, mx.autograd.is_training()):
                self.not_replaced.add(op)
            return None
        dtype = str(attrs.get("dtype"))
        dtype = dtype if dtype != "None" else "int32" if op == "_random_randint" else FLOAT32
        ctx = inputs[0].context if inputs else _context(attrs)
        array = mx.nd.array(values, ctx, dtype)
        return array.as_np_ndarray() if op.startswith("_npi") else array

    def _dropout(self, attrs: Mapping[str, Any], data: NDArray) -> NDArray | None:
        kept = 1 - float(attrs.get("p", 0.5))
        if not (mx.autograd.is_training() or attrs.get("mode") == "always"):
            return None
        shared = integers(str(attrs.get("axes", "")))
        shape = [1 if axis in shared else extent for axis, extent in enumerate(data.shape)]
        mask = (self._random.random_sample(shape) < kept) / (kept or 1)
        data = at_least_float32(data) if dtype_of(data) == "bfloat16" else data
        factors = mx.nd.array(mask, data.context, dtype_of(data))
        return same_kind(call("broadcast_mul", as_nd(data), factors), data)

    def _values(
        self, op: str, attrs: Mapping[str, Any], inputs: Sequence[NDArray]
    ) -> numpy.ndarray | None:
        shape = tuple(integers(str(attrs.get("size" if op.startswith("_npi") else "shape"))))
        if op == "_random_randint":
            return self._random.randint(int(attrs["low"]), int(attrs["high"]), shape or 1)
        if op not in (*_NORMAL, *_UNIFORM) or (op.startswith("_npi") and inputs):
            return None
        keys = ("loc", "scale") if op in _NORMAL else ("low", "high")
        pair: Any = [float(attrs.get(key, default)) for default, key in enumerate(keys)]
        if op.endswith("_like"):
            shape = inputs[0].shape
        elif inputs:
            pair = [x.asnumpy().reshape(x.shape + (1,) * len(shape)) for x in inputs]
            shape = inputs[0].shape + shape
        draw = self._random.normal if op in _NORMAL else self._random.uniform
        return numpy.asarray(draw(pair[0], pair[1], shape if op.startswith("_npi") else shape or 1))


def _context(attrs: Mapping[str, Any]) -> Any:
    kind, _, number = str(attrs.get("ctx")).rstrip(")").partition("(")
    return mx.Context(kind, int(number)) if number else mx.current_context()
