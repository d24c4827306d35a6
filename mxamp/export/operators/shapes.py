"""Operators that rearrange, join, split, repeat and pad."""

from __future__ import annotations

from mxamp.export.operation import END, Extent, Operation
from mxamp.export.registry import translates


def _reshaped_extents(op: Operation, codes: list[int], is_reversed: bool) -> list[Extent]:
    sources = list(range(op.rank()))
    if is_reversed:
        codes, sources = codes[::-1], sources[::-1]
    codes, parts = list(codes), list[Extent]()

    def copy(axis: int) -> None:
        """An axis that stays in its place is 0 in ONNX too, and needs no node."""
        parts.append(0 if axis == len(parts) and not is_reversed else op.extent(axis))

    while codes:
        code = codes.pop(0)
        if code == -2:
            for axis in sources:
                copy(axis)
            sources = []
        elif code == -3:
            parts.append(op("Mul", op.extent(sources.pop(0)), op.extent(sources.pop(0))))
        elif code == -4:
            whole, (a, b), codes = op.extent(sources.pop(0)), codes[:2], codes[2:]
            parts += [op("Div", whole, b) if a < 0 else a, op("Div", whole, a) if b < 0 else b]
        elif code == 0:
            copy(sources.pop(0))
        else:
            parts.append(code)
            sources = sources[1:]
    return parts[::-1] if is_reversed else parts


@translates("Reshape")
def reshape(op: Operation) -> str:
    codes, is_reversed = op.integers("shape"), op.flag("reverse")
    target, keeps_first = op.integers("target_shape"), op.flag("keep_highest")
    if not codes:  # the spelling of MXNet 0.7, in which 0 is inferred
        codes = [extent or -1 for extent in target]
        return op.reshape(op.x, 0 if keeps_first else codes[0], *codes[1:])
    if min(codes) >= -1 and not is_reversed:  # as in ONNX
        return op.reshape(op.x, *codes)
    return op.reshape(op.x, *_reshaped_extents(op, codes, is_reversed))


@translates("reshape_like")
def reshape_like(op: Operation) -> str:
    def bounds(side: str, rank: int) -> list[int]:
        given = (op.integers(f"{side}_begin") or [0]) + (op.integers(f"{side}_end") or [rank])
        return [each + rank if each < 0 else each for each in given]

    (start, end), (first, last) = bounds("lhs", op.rank()), bounds("rhs", op.rank(1))
    if op.keeps_shape():
        return op.x
    return op.reshape(op.x, op.extents(0, start), op.extents(first, last, 1), op.extents(end))


@translates("Flatten")
def flatten(op: Operation) -> str:
    return op.x if op.rank() == 2 else op("Flatten", op.x, axis=1)


@translates("expand_dims")
def expand_dims(op: Operation) -> str:
    axis = op.integer("axis") % (op.rank() + 1)
    if axis and all(map(op.is_fixed, range(axis, op.rank()))):
        # OpenCV's Unsqueeze goes wrong at another batch size, and its Reshape does not.
        return op.reshape(op.x, *[0] * axis, 1, op.extents(axis))
    return op.unsqueezed(op.x, axis)


@translates("squeeze", "_np_squeeze")
def squeeze(op: Operation) -> str:
    axes = op.integers("axis") or [i for i in range(op.rank()) if op.pinned_if_one(i)]
    if len(axes) == op.rank():
        return op.at_least_vector(op("Squeeze", op.x, axes))
    return op("Squeeze", op.x, axes) if axes else op.x


@translates("transpose", "_np_transpose")
def transpose(op: Operation) -> str:
    order = [axis % op.rank() for axis in op.integers("axes")]
    return op("Transpose", op.x, perm=order or list(range(op.rank()))[::-1])


@translates("SwapAxis")
def swap_axes(op: Operation) -> str:
    return op.swap(op.x, op.axis("dim1"), op.axis("dim2"), op.rank())


@translates("depth_to_space", "space_to_depth")
def move_blocks(op: Operation) -> str:
    kind = "DepthToSpace" if op.node.op == "depth_to_space" else "SpaceToDepth"
    return op(kind, op.x, blocksize=op.integer("block_size"))


@translates("Concat", "_rnn_param_concat")
def concat(op: Operation) -> str:
    op.without_effect("num_args")
    return op("Concat", *op.inputs, axis=op.integer("dim"))


@translates("stack", "_npi_stack")
def stack(op: Operation) -> str:
    op.without_effect("num_args")
    axis = op.integer("axis")
    return op("Concat", *(op("Unsqueeze", x, [axis]) for x in op.inputs), axis=axis)


def _section_start(op: Operation, axis: int, number: int, count: int) -> Extent:
    """The first sections take what is left over."""
    size, rest = (op(kind, op.extent(axis), count) for kind in ("Div", "Mod"))
    return op("Add", op("Mul", size, number), op("Min", rest, number))


@translates("SliceChannel", "_split_v2", several_outputs=True)
def split(op: Operation) -> list[str]:
    return split_along(op, op.axis())


def split_along(op: Operation, axis: int) -> list[str]:
    count = op.integer("num_outputs" if op.node.op == "SliceChannel" else "sections")
    starts: list[Extent] = [*op.integers("indices")]
    if op.node.op == "SliceChannel":
        parts = op.several(count, "Split", op.x, axis=axis)
    else:
        starts = [_section_start(op, axis, i, count) for i in range(count)] or starts
        parts = [op.part(op.x, axis, a, b) for a, b in zip(starts, [*starts[1:], END])]
    return [op("Squeeze", x, [axis]) for x in parts] if op.flag("squeeze_axis") else parts


@translates("tile")
def tile(op: Operation) -> str:
    times = op.integers("reps")
    added = list(range(len(times) - op.rank()))
    x = op("Unsqueeze", op.x, added) if added else op.x
    return op("Tile", x, [1] * (op.rank() - len(times)) + times)


@translates("repeat")
def repeat(op: Operation) -> str:
    times = op.integer("repeats")
    if op.text("axis") is None:
        return op.reshape(op("Tile", op.reshape(op.x, -1, 1), [1, times]), -1)
    axis = op.axis()
    counts = [times if i == axis + 1 else 1 for i in range(op.rank() + 1)]
    copies = op("Tile", op("Unsqueeze", op.x, [axis + 1]), counts)
    factors = [times if i == axis else 1 for i in range(op.rank())]
    return op("Reshape", copies, op("Mul", op.extents(), factors))


@translates("broadcast_to")
def broadcast_to(op: Operation) -> str:
    return op("Expand", op.x, [max(extent, 1) for extent in op.integers("shape")])


@translates("broadcast_axis")
def broadcast_axis(op: Operation) -> str:
    sizes = {a % op.rank(): size for a, size in zip(op.integers("axis"), op.integers("size"))}
    return op("Expand", op.x, [sizes.get(axis, 1) for axis in range(op.rank())])


@translates("broadcast_like")
def broadcast_like(op: Operation) -> str:
    pairs = zip(op.integers("lhs_axes"), op.integers("rhs_axes"))
    sizes = {mine % op.rank(): op.extent(theirs, 1) for mine, theirs in pairs}
    if not sizes:
        return op("Expand", op.x, op.extents(operand=1))
    return op("Expand", op.x, op.vector(*(sizes.get(axis, 1) for axis in range(op.rank()))))


@translates("Pad")
def pad(op: Operation) -> str:
    widths, value = op.integers("pad_width"), op.number("constant_value")
    return op("Pad", op.x, widths[::2] + widths[1::2], value, mode=str(op.text("mode")))
