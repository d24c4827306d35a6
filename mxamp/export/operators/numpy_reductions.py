"""The reductions and products of `mx.np`."""

from __future__ import annotations

import string

from mxamp.export.operation import Operation
from mxamp.export.operators.reductions import reduced, variance
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported

_KINDS = {f"_np_{name}": f"Reduce{name.title()}" for name in ("sum", "prod", "max", "min")}
_KINDS.update(_npi_mean="ReduceMean", _np_any="ReduceMax", _np_all="ReduceMin")


def _axes(op: Operation) -> list[int]:
    op.without_effect("dtype")  # it is the inferred one
    if op.text("axis") is None:
        return list(range(op.rank()))
    return sorted(axis % op.rank() for axis in op.integers("axis"))


@translates(*_KINDS, initial=(None,))
def reduction(op: Operation) -> str:
    if op.dtype == "bool":
        op.compute_in("bool")
    is_narrow = op.dtype in ("bool", "int8", "uint8")
    op.compute_in("int32" if is_narrow else op.dtype)
    return op.as_output(reduced(op, _KINDS[op.node.op], op.x, _axes(op)))


@translates("_npi_var", "_npi_std")
def spread(op: Operation) -> str:
    op.compute_in(op.dtype)
    axes, lost = _axes(op), op.integer("ddof")
    y = variance(op, axes)
    if lost:
        count = op.cast(op("ReduceProd", op("Gather", op.extents(), axes), keepdims=0))
        y = op("Mul", y, op("Div", count, op("Sub", count, float(lost))))
    return op("Sqrt", y) if op.node.op == "_npi_std" else y


@translates("_npi_argmax", "_npi_argmin")
def arg_extreme(op: Operation) -> str:
    kind, keeps = "ArgMax" if op.node.op.endswith("max") else "ArgMin", int(op.flag("keepdims"))
    if op.text("axis") is not None:
        return op.cast(op(kind, op.x, axis=op.axis(), keepdims=keeps))
    place = op(kind, op.reshape(op.x, -1), axis=0, keepdims=0)
    return op.cast(op.unsqueezed(place, *range(op.output_rank())))


@translates("_np_cumsum")
def cumsum(op: Operation) -> str:
    op.without_effect("dtype")  # it is the inferred one
    op.compute_in(op.dtype)
    op.compute_in("int32" if op.dtype in ("int8", "uint8") else op.dtype)
    x, axis = (op.reshape(op.x, -1), 0) if op.text("axis") is None else (op.x, op.axis())
    return op.as_output(op("CumSum", x, axis))


@translates("_npi_diff")
def diff(op: Operation) -> str:
    y, axis = op.x, op.axis()
    for _ in range(op.integer("n")):
        y = op("Sub", op.part(y, axis, 1), op.part(y, axis, 0, -1))
    return y


@translates("_npi_norm")
def norm(op: Operation) -> str:
    """The operator does not declare its attributes. `flag` is -2 for all values, 1 for 'fro'."""
    flag, order = int(op.node.attrs.get("flag", -1)), float(op.node.attrs.get("ord", 2))
    axes = list(range(op.rank())) if flag == -2 else _axes(op)
    if flag in (-2, 1) or (len(axes) == 1 and order == 2):
        return reduced(op, "ReduceL2", op.x, axes)
    if len(axes) != 1 or not order:
        raise Unsupported(f"the order {order:g} over {len(axes)} axes")
    return op("Pow", reduced(op, "ReduceSum", op("Pow", op("Abs", op.x), order), axes), 1 / order)


@translates("_npi_matmul")
def matmul(op: Operation) -> str:
    return op("MatMul", *op.inputs)


def _contracted(op: Operation, first: list[int], second: list[int]) -> str:
    """The sum over these axes of the two operands, as one product of matrices."""
    free = [
        [axis for axis in range(op.rank(operand)) if axis not in summed]
        for operand, summed in enumerate((first, second))
    ]
    a = op("Flatten", op.transposed(op.x, free[0] + first), axis=len(free[0]))
    b = op("Flatten", op.transposed(op.inputs[1], second + free[1]), axis=len(second))
    return op.reshape(op("MatMul", a, b), *(op.extent(x, i) for i in range(2) for x in free[i]))


@translates("_np_dot")
def dot(op: Operation) -> str:
    if not (op.rank() and op.rank(1)):
        return op("Mul", *op.inputs)
    if op.rank(1) <= 2:
        return op("MatMul", *op.inputs)
    return _contracted(op, [op.rank() - 1], [op.rank(1) - 2])


@translates("_npi_tensordot", "_npi_tensordot_int_axes")
def tensordot(op: Operation) -> str:
    if not (op.rank() and op.rank(1)):
        op.without_effect("axes", "a_axes_summed", "b_axes_summed")
        return op("Mul", *op.inputs)
    if op.node.op.endswith("int_axes"):
        count = op.integer("axes")
        return _contracted(op, list(range(op.rank() - count, op.rank())), list(range(count)))
    first, second = (
        [axis % op.rank(operand) for axis in op.integers(f"{name}_axes_summed")]
        for operand, name in enumerate("ab")
    )
    return _contracted(op, first, second)


@translates("_npi_einsum")
def einsum(op: Operation) -> str:
    op.without_effect("num_args", "optimize")
    equation = str(op.text("subscripts")).replace(" ", "")
    if "->" not in equation:  # the result has the letters that occur once, in alphabetical order
        once = sorted(x for x in equation if x in string.ascii_letters and equation.count(x) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    # Older runtimes take lower-case letters only.
    letters = [x for x in dict.fromkeys(equation) if x in string.ascii_letters]
    lower = str.maketrans(dict(zip(letters, string.ascii_lowercase)))
    return op("Einsum", *op.inputs, equation=equation.translate(lower))
