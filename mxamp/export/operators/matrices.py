"""Diagonals, triangles, and the products and determinants of `linalg`."""

from __future__ import annotations

from mxamp.export.operation import Operation
from mxamp.export.registry import translates


def _diagonal(op: Operation, offset: int, first: int, second: int) -> str:
    """On the last axis, after all the other axes."""
    rank = op.rank()
    others = [axis for axis in range(rank) if axis not in (first, second)]
    top, left, columns = max(-offset, 0), max(offset, 0), op.extent(second)
    count = op("Min", op("Sub", op.extent(first), top), op("Sub", columns, left))
    rows = op("Add", op.count_to(count), top)
    places = op("Add", op("Mul", rows, columns), op("Add", rows, offset))
    flat = op.reshape(op.transposed(op.x, [*others, first, second]), *[0] * len(others), -1)
    return op("Gather", flat, places, axis=-1)


def _with_diagonal(op: Operation, values: str, offset: int) -> str:
    """Square matrices of zeros that have the last axis of `values` on a diagonal."""
    count = op("Shape", values, start=-1)
    zero = op("Expand", 0.0, op.vector(op("Shape", values, end=-1), 1))
    places = op.count_to(op("Add", count, abs(offset)))
    rows = op.along(places, 0, 2)
    sources = op(
        "Where", op("Equal", op("Sub", places, rows), offset), op("Min", rows, places), count
    )
    return op("Gather", op("Concat", values, zero, axis=-1), sources, axis=-1)


@translates("diag", "_np_diag", "_np_diagflat")
def diag(op: Operation) -> str:
    op.without_effect("axis1", "axis2")  # but for more than two axes
    if op.rank() == 1 or op.node.op == "_np_diagflat":
        return _with_diagonal(op, op.reshape(op.x, -1), op.integer("k"))
    axes = (op.axis("axis1"), op.axis("axis2")) if op.node.op == "diag" else (0, 1)
    return _diagonal(op, op.integer("k"), *axes)


@translates("_np_diagonal", "_np_trace")
def diagonal(op: Operation) -> str:
    y = _diagonal(op, op.integer("offset"), op.axis("axis1"), op.axis("axis2"))
    return op("ReduceSum", y, [-1], keepdims=0) if op.node.op == "_np_trace" else y


@translates("_linalg_extractdiag")
def extract_diagonal(op: Operation) -> str:
    return _diagonal(op, op.integer("offset"), op.rank() - 2, op.rank() - 1)


@translates("_linalg_makediag")
def make_diagonal(op: Operation) -> str:
    return _with_diagonal(op, op.x, op.integer("offset"))


@translates("_linalg_sumlogdiag")
def sum_of_logarithms(op: Operation) -> str:
    logarithms = op("Log", _diagonal(op, 0, op.rank() - 2, op.rank() - 1))
    return op("ReduceSum", logarithms, [-1], keepdims=int(op.rank() == 2))


@translates("_npi_tril")
def lower_triangle(op: Operation) -> str:
    x = op.x if op.rank() > 1 else op("Expand", op.x, op.vector(op.extent(0), 1))
    return op("Trilu", x, op.integer("k"), upper=0)


@translates("_linalg_det")
def determinant(op: Operation) -> str:
    return op.at_least_vector(op("Det", op.x)) if op.rank() == 2 else op("Det", op.x)


def _turned_if(op: Operation, x: str, is_turned: bool) -> str:
    return op.swap(x, -1, -2, op.rank()) if is_turned else x


def _scaled(op: Operation, x: str, key: str) -> str:
    return x if op.number(key) == 1 else op("Mul", x, op.number(key))


@translates("_linalg_gemm", axis=("-2",))
def gemm(op: Operation) -> str:
    op.without_effect("axis")
    a, b = (_turned_if(op, x, op.flag(f"transpose_{name}")) for x, name in zip(op.inputs, "ab"))
    return op("Add", _scaled(op, op("MatMul", a, b), "alpha"), _scaled(op, op.inputs[2], "beta"))


@translates("_linalg_syrk")
def product_with_itself(op: Operation) -> str:
    is_turned = op.flag("transpose")
    factors = _turned_if(op, op.x, is_turned), _turned_if(op, op.x, not is_turned)
    return _scaled(op, op("MatMul", *factors), "alpha")


@translates("_linalg_trmm")
def triangular_product(op: Operation) -> str:
    a = _turned_if(op, op("Trilu", op.x, upper=int(not op.flag("lower"))), op.flag("transpose"))
    factors = (op.inputs[1], a) if op.flag("rightside") else (a, op.inputs[1])
    return _scaled(op, op("MatMul", *factors), "alpha")


@translates("khatri_rao")
def khatri_rao(op: Operation) -> str:
    y = op.x
    for x in op.inputs[1:]:
        y = op.reshape(op("Mul", op.unsqueezed(y, 1), x), -1, op.extent(1))
    return y
