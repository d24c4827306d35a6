"""The operators of `mx.np` that rearrange, join, split and pad."""

from __future__ import annotations

from mxamp.export.operation import END, Extent, Operation
from mxamp.export.operators.shapes import split_along
from mxamp.export.registry import translates
from mxamp.graph.attributes import Unsupported


@translates("_np_reshape", order=("C",))
def reshape(op: Operation) -> str:
    op.without_effect("order")
    return op("Reshape", op.x, op.integers("newshape"), allowzero=1)


@translates("_npx_reshape", order=("C",))
def reshape_by_codes(op: Operation) -> str:
    """-2 copies an axis, -3 drops one, -4 copies the rest, -5 merges two and -6 splits one."""
    op.without_effect("order")
    step = -1 if op.flag("reverse") else 1
    codes, sources = op.integers("newshape")[::step], list(range(op.rank()))[::step]
    parts = list[Extent]()
    while codes:
        code = codes.pop(0)
        count = {-4: len(sources), -5: 2}.get(code, 1)
        extents, sources = [op.extent(axis) for axis in sources[:count]], sources[count:]
        if code in (-2, -4):
            parts += extents
        elif code == -5:
            parts.append(op("Mul", *extents))
        elif code == -6:
            (a, b), codes = codes[:2], codes[2:]
            parts += [
                op("Div", *extents, b) if a < 0 else a,
                op("Div", *extents, a) if b < 0 else b,
            ]
        elif code != -3:
            parts.append(code)
    return op.reshape(op.x, *parts[::step])


def _with_axes(op: Operation, operand: int, added: dict[int, list[int]]) -> str:
    """`added` has the new axes for each rank that gets any."""
    return op.unsqueezed(op.inputs[operand], *added.get(op.rank(operand), ()))


_AT_LEAST = {1: {0: [0]}, 2: {0: [0, 1], 1: [0]}, 3: {0: [0, 1, 2], 1: [0, 2], 2: [2]}}
# For each way to stack: the axes that an array gets first, and the axis to join along.
_STACKS = {
    "_npi_vstack": (_AT_LEAST[2], 0),
    "_npi_hstack": (_AT_LEAST[1], 1),
    "_npi_dstack": (_AT_LEAST[3], 2),
    "_npi_column_stack": ({0: [0, 1], 1: [1]}, 1),
}


@translates(*(f"_np_atleast_{rank}d" for rank in _AT_LEAST), several_outputs=True)
def at_least(op: Operation) -> list[str]:
    op.without_effect("num_args")
    return [_with_axes(op, i, _AT_LEAST[int(op.node.op[-2])]) for i in range(len(op.inputs))]


@translates(*_STACKS)
def stack(op: Operation) -> str:
    op.without_effect("num_args", "dim")
    added, axis = _STACKS[op.node.op]
    parts = (_with_axes(op, i, added) for i in range(len(op.inputs)))
    return op("Concat", *parts, axis=min(axis, op.output_rank() - 1))


@translates("_npi_concatenate")
def concatenate(op: Operation) -> str:
    op.without_effect("num_args")
    op.compute_in(op.dtype)
    axis = op.node.attrs.get("axis", "0")  # the operator declares `dim`, and reads this
    if axis == "None":
        return op("Concat", *(op.reshape(x, -1) for x in op.inputs), axis=0)
    return op("Concat", *op.inputs, axis=int(axis))


@translates("_npi_hsplit", "_npi_dsplit", several_outputs=True, squeeze_axis=("0",))
def split(op: Operation) -> list[str]:
    op.without_effect("axis")  # the name decides it
    return split_along(op, 2 if op.node.op == "_npi_dsplit" else min(1, op.rank() - 1))


@translates("_np_moveaxis")
def move_axes(op: Operation) -> str:
    source, target = ([x % op.rank() for x in op.integers(k)] for k in ("source", "destination"))
    order = [axis for axis in range(op.rank()) if axis not in source]
    for place, axis in sorted(zip(target, source)):
        order.insert(place, axis)
    return op.transposed(op.x, order)


def _flipped(op: Operation, x: str, axes: list[int]) -> str:
    count = len(axes)
    return op("Slice", x, [-1] * count, [-END] * count, axes, [-1] * count) if axes else x


@translates("_npi_flip")
def flip(op: Operation) -> str:
    return _flipped(op, op.x, op.integers("axis") if op.text("axis") else list(range(op.rank())))


@translates("_npi_rot90")
def rotate(op: Operation) -> str:
    (first, second), turns = op.integers("axes"), op.integer("k") % 4
    y = _flipped(op, op.x, [[], [second], [first, second], [first]][turns])
    return op.swap(y, first, second, op.rank()) if turns % 2 else y


@translates("_np_roll")
def roll(op: Operation) -> str:
    def rolled(x: str, axis: int, shift: int) -> str:
        extent = op("Shape", x, start=axis, end=axis + 1)
        cut = op("Mod", [-shift], extent)
        return op("Concat", op.part(x, axis, cut), op.part(x, axis, 0, cut), axis=axis)

    shifts, axes = op.integers("shift"), op.integers("axis")
    if not axes:
        return op("Reshape", rolled(op.reshape(op.x, -1), 0, shifts[0]), op.extents())
    y = op.x
    # Of an axis that is named twice, MXNet keeps the last shift.
    for axis, shift in {a % op.rank(): n for a, n in zip(axes, shifts * len(axes))}.items():
        y = rolled(y, axis, shift)
    return y


@translates("_npi_broadcast_to")
def broadcast_to(op: Operation) -> str:
    return op("Expand", op.x, [max(extent, 1) for extent in op.integers("shape")])


@translates("_npi_pad", mode=("constant", "edge", "reflect"), reflect_type=("even",))
def pad(op: Operation) -> str:
    widths, value = op.integers("pad_width"), op.number("constant_value")
    if len(widths) != 2 * op.rank():
        raise Unsupported("widths that are not given for each axis")
    return op("Pad", op.x, widths[::2] + widths[1::2], value, mode=str(op.text("mode")))
