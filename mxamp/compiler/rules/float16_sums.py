"""`batch_dot` and `np.matmul` as a GPU without tensor cores forms them in float16.

cublasHgemm rounds the running sum after every term, forward and backward. Tensor cores round less
often, so this is the worse of the two. It is slow, and used only where an override asks for these
operators in float16.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from mxamp._mxnet import NDArray, mx
from mxamp.compiler.lowering import Apply
from mxamp.graph.ir import is_set

import numpy

Arrays = Sequence[NDArray]
_OP_TYPE = "mxamp_float16_product"


def product_with_float16_sums(apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
    _register()
    a, b = (
        apply("SwapAxis", each, dim1=-2, dim2=-1) if is_set(attrs, flag) else each
        for each, flag in zip(inputs, ("transpose_a", "transpose_b"))
    )
    # The exact product, as a third input, lets MXNet's own rules settle the shape.
    return apply("Custom", a, b, apply("_npi_matmul", a, b), op_type=_OP_TYPE)


def _product(a: numpy.ndarray, b: numpy.ndarray) -> numpy.ndarray:
    total = numpy.zeros((), numpy.float16)
    with numpy.errstate(over="ignore", invalid="ignore"):
        for k in range(a.shape[-1]):
            total = (total + a[..., :, k, None] * b[..., None, k, :]).astype(numpy.float16)
    return total


def _summed_to(shape: tuple[int, ...], values: numpy.ndarray) -> numpy.ndarray:
    """Undo broadcasting. numpy adds along a leading axis term by term, here in float16."""
    shape = (1,) * (values.ndim - len(shape)) + shape
    axes = [axis for axis, extent in enumerate(shape) if extent != values.shape[axis]]
    terms = numpy.moveaxis(values, axes, range(len(axes))).reshape(-1, numpy.prod(shape))
    with numpy.errstate(over="ignore", invalid="ignore"):
        return terms.cumsum(axis=0, dtype=numpy.float16)[-1]


def _matrices(arrays: Sequence[NDArray]) -> tuple[numpy.ndarray, numpy.ndarray]:
    a, b = (array.asnumpy() for array in arrays[:2])
    return a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b


class _Product(mx.operator.CustomOp):
    def forward(
        self, is_train: bool, req: Sequence[str], in_data: Arrays, out_data: Arrays, aux: Arrays
    ) -> None:
        self._write(out_data[0], req[0], _product(*_matrices(in_data)))

    def backward(
        self,
        req: Sequence[str],
        out_grad: Arrays,
        in_data: Arrays,
        out_data: Arrays,
        in_grad: Arrays,
        aux: Arrays,
    ) -> None:
        a, b = _matrices(in_data)
        batch = numpy.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        head = out_grad[0].asnumpy().reshape(*batch, a.shape[-2], b.shape[-1])
        self._write(in_grad[0], req[0], _summed_to(a.shape, _product(head, b.swapaxes(-1, -2))))
        self._write(in_grad[1], req[1], _summed_to(b.shape, _product(a.swapaxes(-1, -2), head)))
        self._write(in_grad[2], req[2], numpy.zeros(head.shape))

    def _write(self, target: NDArray, req: str, values: numpy.ndarray) -> None:
        if req != "null":
            values = values.reshape(target.shape).astype(numpy.float32)
            target[:] = values + target.asnumpy() if req == "add" else values


class _Properties(mx.operator.CustomOpProp):
    def list_arguments(self) -> list[str]:
        return ["a", "b", "exact"]

    def infer_shape(self, in_shape: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        return in_shape, [in_shape[2]], []

    def create_operator(self, ctx: object, in_shapes: object, in_dtypes: object) -> _Product:
        return _Product()


@cache
def _register() -> None:
    mx.operator.register(_OP_TYPE)(_Properties)
