"""Shapes, views, indexing and padding."""

from __future__ import annotations

from collections.abc import Sequence

from mxamp.export.operation import END
from mxamp.export.torch.primitives.arithmetic import fill
from mxamp.export.torch.program import (
    DEVICE,
    Code,
    Number,
    Numbers,
    Value,
    Weight,
    as_tuple,
    integers,
    listed,
    literal,
    numbers,
)
from mxamp.export.torch.steps import Step, writes
from mxamp.graph.attributes import Unsupported


def _extents(step: Step) -> tuple[Number, ...]:
    if isinstance(step.inputs[0], Weight):
        return step.shape(0)
    x = step.named()
    return tuple(f"{x}.shape[{axis}]" for axis in range(step.rank))


def _made_as(dtype: str) -> str:
    return f"dtype=torch.{dtype}, " * (dtype != "float32") + f"device={DEVICE}"


@writes("Shape")
def shape(step: Step) -> Numbers:
    return Numbers(_extents(step)[step.attrs.get("start") : step.attrs.get("end")], 1, "int64")


@writes("Size")
def size(step: Step) -> Numbers:
    return Numbers((f"{step.named()}.numel()",), 0, "int64")


@writes("Reshape")
def reshape(step: Step) -> Value:
    sizes = list(numbers(step.inputs[1]))
    if isinstance(step.inputs[0], Numbers) and len(sizes) == 1:
        return step.inputs[0]._replace(rank=1)
    if 0 in sizes and not step.attrs.get("allowzero"):
        extents = _extents(step)
        sizes = [extents[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return step.result(f"{step.x}.reshape({listed(sizes) or '()'})", len(sizes))


@writes("Flatten")
def flatten(step: Step) -> Code:
    axis = step.attrs.get("axis", 1)
    if axis == 1 < step.rank:
        return step.result(f"{step.x}.flatten(1)", 2)
    x = step.named()
    return step.result(f"{x}.reshape({x}.shape[:{axis}].numel(), -1)", 2)


@writes("Unsqueeze")
def unsqueeze(step: Step) -> Code:
    axes = integers(step.inputs[1])
    rank = step.rank + len(axes)
    calls = (f".unsqueeze({axis})" for axis in sorted(axis % rank for axis in axes))
    return step.result(f"{step.x}{''.join(calls)}", rank)


@writes("Squeeze")
def squeeze(step: Step) -> Value:
    if isinstance(step.inputs[0], Numbers):
        return step.inputs[0]._replace(rank=0)
    axes = integers(step.inputs[1]) if step.inputs[1:] else range(step.rank)
    return step.result(f"{step.x}.squeeze({listed(axes)})", step.rank - len(axes))


@writes("Transpose")
def transpose(step: Step) -> str:
    order = step.attrs.get("perm", range(step.rank)[::-1])
    moved = [axis for place, axis in enumerate(order) if axis != place]
    if len(moved) == 2:
        return f"{step.x}.transpose({listed(sorted(moved))})"
    return f"{step.x}.permute({listed(order)})" if moved else step.x.text


@writes("Concat")
def concat(step: Step) -> Value | str:
    if all(isinstance(each, Numbers) for each in step.inputs):
        return Numbers(sum(map(numbers, step.inputs), ()), 1, step.dtype)
    if len(step.inputs) == 1:
        return step.inputs[0]
    return f"torch.cat([{listed(step.codes())}], dim={step.attrs['axis']})"


@writes("Split")
def split(step: Step) -> list[Value]:
    count, axis = step.output_count, step.attrs["axis"]
    if count == 1:
        return [step.inputs[0]]
    tokens = [step.program.token() for _ in range(count)]
    step.program.assign(listed(tokens), f"{step.x}.chunk({count}, dim={axis})")
    return list(map(step.result, tokens))


@writes("Expand")
def expand(step: Step) -> Code:
    value, sizes = step.inputs[0], numbers(step.inputs[1])
    if isinstance(value, Numbers) and value.rank == 0:
        (number,) = value.items
        kind = "zeros" if number == 0 else "ones" if number == 1 else "full"
        given = [as_tuple(sizes), *[literal(number)] * (kind == "full"), _made_as(step.dtype)]
        return step.result(f"torch.{kind}({listed(given)})", len(sizes))
    sizes = (1,) * (step.rank - len(sizes)) + sizes
    added = len(sizes) - step.rank
    kept = (-1 if size == 1 and axis >= added else size for axis, size in enumerate(sizes))
    return step.result(f"{step.x}.expand({listed(kept) or '()'})", len(sizes))


@writes("Tile")
def tile(step: Step) -> str:
    return f"{step.x}.repeat({listed(numbers(step.inputs[1]))})"


@writes("Range")
def count(step: Step) -> Code:
    start, end, stride = (numbers(each)[0] for each in step.inputs)
    bounds = [end] if (start, stride) == (0, 1) else [start, end, stride]
    return step.result(f"torch.arange({listed(bounds)}, device={DEVICE})", 1)


def _indexed(x: str, indices: dict[int, str]) -> str:
    parts = [indices.get(axis, ":") for axis in range(max(indices, default=-1) + 1)]
    return f"{x}[{listed(parts)}]" if parts else x


@writes("Slice")
def slice_(step: Step) -> str:
    starts, ends = numbers(step.inputs[1]), numbers(step.inputs[2])
    axes = integers(step.inputs[3]) if step.inputs[3:] else range(len(starts))
    strides = integers(step.inputs[4]) if step.inputs[4:] else [1] * len(starts)
    x, parts = step.x.text, {}
    for axis, start, end, stride in zip(axes, starts, ends, strides):
        if stride < 0:  # PyTorch only steps forwards
            x, stride = f"{x}.flip({axis})", -stride
            start, end = (-1 - each for each in integers(Numbers((start, end), 1, "int64")))
        is_open = isinstance(end, int) and end >= END - 1
        part = f"{start or ''}:{'' if is_open else end}" + f":{stride}" * (stride > 1)
        parts.update({} if part == ":" else {axis % step.rank: part})
    return _indexed(x, parts)


@writes("Gather")
def gather(step: Step) -> Value:
    (table, places), axis = step.inputs, step.attrs.get("axis", 0) % step.rank
    if isinstance(table, Numbers) and isinstance(places, Numbers):
        return Numbers(tuple(table.items[i] for i in integers(places)), places.rank, step.dtype)
    if isinstance(places, Numbers):
        index = f"[{listed(places.items)}]" if places.rank else listed(places.items)
    else:
        index = step.code(1).text
    return step.result(_indexed(step.x.text, {axis: index}), step.rank - 1 + places.rank)


@writes("GatherElements")
def gather_elements(step: Step) -> str:
    return f"{step.x}.gather({step.attrs.get('axis', 0)}, {step.code(1)})"


@writes("ScatterElements")
def scatter_elements(step: Step) -> str:
    if "reduction" in step.attrs:
        raise Unsupported("a scatter that sums")
    return f"{step.x}.scatter({step.attrs.get('axis', 0)}, {listed(step.codes(1))})"


@writes("GatherND")
def gather_by_tuples(step: Step) -> Code:
    """The rank is right for tuples of one index. Longer ones only end a decomposition."""
    places, batch_axes = step.code(1), step.attrs.get("batch_dims", 0)
    rank = places.rank + step.rank - batch_axes - 2
    if not batch_axes:
        return step.result(f"{step.x}[{places}.unbind(-1)]", rank)
    if batch_axes > 1:
        raise Unsupported("a look-up with several batch axes")
    x, column = step.named(), listed([-1] + [1] * (places.rank - 2))
    rows = f"torch.arange({x}.shape[0], device={DEVICE}).reshape({column})"
    return step.result(f"{x}[{rows}, {places}.squeeze(-1)]", rank)


def padded(x: object, widths: Sequence[Number], options: str, least_axes: int = 0) -> str:
    """ONNX lists all starts and then all ends. PyTorch has pairs, from the last axis back."""
    pairs = list(zip(widths[: len(widths) // 2], widths[len(widths) // 2 :]))
    while len(pairs) > least_axes and pairs[0] == (0, 0):
        del pairs[0]
    flat = as_tuple(width for pair in pairs[::-1] for width in pair)
    return f"F.pad({x}, {flat}{options})" if any(map(any, pairs)) else str(x)


@writes("Pad")
def pad(step: Step) -> str:
    widths, mode = numbers(step.inputs[1]), step.attrs.get("mode", "constant")
    if mode == "constant":
        value = fill(step, 2, 0) if step.inputs[2:] else "0.0"
        return padded(step.x, widths, f", value={value}" * (value != "0.0"))
    if not 3 <= step.rank <= 5 or any((*widths[:2], *widths[step.rank :][:2])):
        raise Unsupported("a mirrored or repeated edge on the first two axes")
    name = {"edge": "replicate", "reflect": "reflect"}[mode]
    return padded(step.x, widths, f", mode={name!r}", step.rank - 2)


@writes("DepthToSpace", "SpaceToDepth")
def move_blocks(step: Step) -> str:
    """Unlike in PyTorch's pixel shuffle, the channels of one place in a block lie together."""
    size = step.attrs["blocksize"]
    if step.op == "DepthToSpace":
        x = f"{step.x}.unflatten(1, ({size * size}, -1)).transpose(1, 2).flatten(1, 2)"
        return f"F.pixel_shuffle({x}, {size})"
    x = f"F.pixel_unshuffle({step.x}, {size})"
    return f"{x}.unflatten(1, (-1, {size * size})).transpose(1, 2).flatten(1, 2)"
