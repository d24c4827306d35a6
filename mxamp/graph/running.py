"""Running a graph for inference, untouched by `mxamp.init` and by MXNet's operator fusion."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, at_least_float32, dense
from mxamp.graph.ir import Graph

import numpy


@contextmanager
def shape_mode(numpy_shapes: bool) -> Iterator[None]:
    """Classic arrays and a model's own meaning of shapes, whatever the caller has set."""
    with mx.util.np_array(False), mx.util.np_shape(numpy_shapes), mx.autograd.pause():
        yield


class Program:
    """A graph that is ready to run. A bound executor would fuse layers, and log that it did."""

    def __init__(self, graph: Graph) -> None:
        self._names = [variable.name for variable in graph.variables]
        self.dtypes = {variable.name: variable.declared_dtype for variable in graph.variables}
        symbol = graph.to_symbol()
        try:
            self._op = mx.nd.CachedOp(symbol)
        except mx.MXNetError as error:  # it builds the backward pass even for inference
            if "non-differentiable" not in str(error):
                raise
            self._op = mx.nd.CachedOp(mx.sym.Group(list(map(mx.sym.BlockGrad, symbol))))

    def __call__(self, values: Mapping[str, NDArray]) -> list[NDArray]:
        outputs = self._op(*(as_nd(values[name]) for name in self._names))
        return outputs if isinstance(outputs, list) else [outputs]


def shapes_of(arrays: Mapping[str, NDArray | numpy.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(array.shape) for name, array in arrays.items()}


def to_numpy(array: NDArray) -> numpy.ndarray:
    """Dense, and float32 if it was in low precision."""
    return at_least_float32(dense(array)).asnumpy()


def from_numpy(values: numpy.ndarray) -> NDArray:
    return mx.nd.array(values, ctx=mx.cpu(), dtype=values.dtype)
