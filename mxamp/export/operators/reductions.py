"""Reductions and sorting."""

from __future__ import annotations

from mxamp.export.operation import Operation
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported

_REDUCTIONS = {name: f"Reduce{name.title()}" for name in ("sum", "mean", "prod", "max", "min")}


def reduced(op: Operation, kind: str, x: str, axes: list[int]) -> str:
    keeps = int(op.flag("keepdims"))
    if not axes:
        return x
    if kind == "ReduceSum":
        y = op(kind, x, axes, keepdims=keeps)
    else:
        y = op(kind, x, axes=axes, keepdims=keeps)
    return y if keeps or len(axes) < op.rank() else op.at_least_vector(y)


def _axes(op: Operation) -> list[int]:
    every = list(range(op.rank()))
    named, excludes = [axis % op.rank() for axis in op.integers("axis")], op.flag("exclude")
    return [axis for axis in every if (axis in named) != excludes] if named else every


@translates(*_REDUCTIONS)
def reduction(op: Operation) -> str:
    if op.dtype in ("int8", "uint8"):
        op.compute_in("int32")
    return op.as_output(reduced(op, _REDUCTIONS[op.node.op], op.x, _axes(op)))


@translates("nansum", "nanprod")
def reduction_without_nan(op: Operation) -> str:
    x = op("Where", op("Equal", op.x, op.x), op.x, float(op.node.op == "nanprod"))
    return reduced(op, _REDUCTIONS[op.node.op[3:]], x, _axes(op))


def variance(op: Operation, axes: list[int]) -> str:
    deviations = op("Sub", op.x, op("ReduceMean", op.x, axes=axes))
    return reduced(op, "ReduceMean", op("Mul", deviations, deviations), axes)


@translates("moments", several_outputs=True)
def moments(op: Operation) -> list[str]:
    axes = sorted(axis % op.rank() for axis in op.integers("axes"))
    return [reduced(op, "ReduceMean", op.x, axes), variance(op, axes)]


@translates("norm", ord=("1", "2"), out_dtype=(None,))
def norm(op: Operation) -> str:
    return reduced(op, f"ReduceL{op.integer('ord')}", op.x, _axes(op))


@translates("argmax", "argmin")
def arg_extreme(op: Operation) -> str:
    kind, keeps = "ArgMax" if op.node.op == "argmax" else "ArgMin", op.flag("keepdims")
    if op.text("axis") is None:
        raise Unsupported("no axis")  # MXNet 1.9 cannot run that either
    return op.cast(op(kind, op.x, axis=op.axis(), keepdims=int(keeps or op.rank() == 1)))


@translates("argmax_channel")
def argmax_channel(op: Operation) -> str:
    return op.cast(op("ArgMax", op.x, axis=1, keepdims=0))


@translates("topk", "sort", "argsort", several_outputs=True)
def ordering(op: Operation) -> list[str]:
    is_flat = op.text("axis") is None
    x, axis = (op.reshape(op.x, -1), 0) if is_flat else (op.x, op.axis())
    k = op.integer("k") if op.node.op == "topk" else 0
    count = op.value([k]) if k > 0 else op("Shape", x, start=axis, end=axis + 1)
    largest = int(not op.flag("is_ascend"))
    values, places = op.several(2, "TopK", x, count, axis=axis, largest=largest)
    wanted = {"sort": "value", "argsort": "indices"}.get(op.node.op) or op.text("ret_typ")
    indices = op.cast(places, op.text("dtype"))
    if wanted == "mask":
        zeros, ones = op("Expand", 0.0, op("Shape", x)), op("Expand", 1.0, op("Shape", places))
        return [op("Reshape", op("ScatterElements", zeros, places, ones, axis=axis), op.extents())]
    return {"value": [values], "indices": [indices], "both": [values, indices]}[str(wanted)]
