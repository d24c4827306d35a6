"""Arrays that are made from attributes and shapes."""

from __future__ import annotations

from typing import Any

from mxamp._mxnet.operators import call
from mxamp.export.operation import Operation
from mxamp.export.registry import translates
from mxamp.graph.running import to_numpy


@translates("_zeros", "_zeros_without_dtype", "_ones", "_full", "_npi_zeros", "_npi_ones")
def filled(op: Operation) -> str:
    op.without_effect("dtype")  # it is the inferred one
    value = op.number("value") if op.node.op == "_full" else float(op.node.op.endswith("_ones"))
    shape = op.integers("shape")
    # An RNN's first state leaves its batch size to be inferred.
    return op("Expand", value, shape if min(shape, default=0) > 0 else op.inferred_shape())


@translates("zeros_like", "ones_like")
def filled_like(op: Operation) -> str:
    return op("Expand", float(op.node.op == "ones_like"), op.extents())


@translates("_npi_full_like")
def full_like(op: Operation) -> str:
    op.without_effect("dtype")  # it is the inferred one
    return op("Expand", op.typed(op.number("fill_value")), op.extents())


@translates(
    *("_eye", "_linspace", "_npi_eye", "_npi_identity", "_npi_indices", "_npi_logspace"),
    *("_npi_blackman", "_npi_hamming", "_npi_hanning"),
)
def table(op: Operation) -> str:
    """These depend on their attributes alone, so MXNet computes them now."""
    op.without_effect(*op.node.attrs)
    attrs: dict[str, Any] = {**op.node.attrs, "ctx": "cpu(0)"}
    return op.value(to_numpy(call(op.node.op, **attrs)).astype(op.dtype))


def _progression(op: Operation, count: str, start: float) -> str:
    steps = op.cast(op("Div", op.count_to(count), op.integer("repeat")))
    return op("Add", op("Mul", steps, op.typed(op.number("step"))), op.typed(start))


@translates("_arange", "_npi_arange")
def arange(op: Operation) -> str:
    op.without_effect("dtype", "stop", "infer_range")  # they decide the dtype and the length
    is_end = op.text("stop") is None and not op.flag("infer_range")  # as in Python's range
    start = op.number("start")
    return _progression(op, op.inferred_shape(), 0 if is_end else start)


@translates("_contrib_arange_like")
def arange_like(op: Operation) -> str:
    if op.text("axis") is not None:
        return _progression(op, op.extent(op.axis()), op.number("start"))
    return op("Reshape", _progression(op, op("Size", op.x), op.number("start")), op.extents())


@translates("shape_array")
def shape_array(op: Operation) -> str:
    return op.extents()


@translates("size_array")
def size_array(op: Operation) -> str:
    return op.reshape(op("Size", op.x), 1)
