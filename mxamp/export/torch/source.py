"""The text of `model.py`, and the state dict that goes with it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from mxamp.export.torch.blocks import Body, Class, classes_of
from mxamp.export.torch.layout import WIDTH, laid_out
from mxamp.export.torch.names import GLOBALS, Names
from mxamp.export.torch.program import (
    BUFFER,
    DEVICE,
    MEMBER,
    PARAMETER,
    VALUE,
    Held,
    Member,
    Program,
)

_POSITIONAL = """
    in_channels out_channels kernel_size in_features out_features num_features normalized_shape
    num_embeddings embedding_dim num_parameters input_size hidden_size p size
""".split()  # noqa: SIM905
_DEFAULTS = {
    **dict.fromkeys(("stride", "dilation", "groups", "num_layers"), "1"),
    **dict.fromkeys(("padding", "output_padding"), "0"),
    **{"bias": "True", "eps": "1e-05", "momentum": "0.1", "dropout": "0.0"},
    **{"bidirectional": "False", "dtype": "torch.float32"},
}
_HEAD = '''"""A model that mxamp translated from MXNet. `load()` returns it with its weights."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_model
from torch import nn'''
_FROZEN_NORM = '''class Frozen{0}(nn.{0}):
    """Uses its running statistics in training too, and never updates them."""

    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)'''
_LOAD = '''def load(path=None):
    """The model with its weights, in eval mode. Call `train()` on it before training."""
    model = Model()
    load_model(model, path or Path(__file__).with_name("model.safetensors"))
    return model.eval()
'''


class Module(NamedTuple):
    source: str
    inputs: list[str]  # MXNet's names, in the order of `forward`
    tensors: dict[str, Held]  # a shared one only under its first key
    frozen: list[str]  # keys of parameters


def module_of(
    program: Program,
    frozen_sources: Collection[str] = (),
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    pinned: Collection[tuple[str, int]] = (),
) -> Module:
    """`shapes` describe the inputs. `forward` refuses another size on the axes `pinned`."""
    *blocks, model = classes_of(program)
    tensors: dict[str, Held] = {}
    first_keys: dict[object, str] = {}
    ending = []
    for key, held in _tensors(model.body.members):
        if (first := first_keys.setdefault(held.identity, key)) == key:
            tensors[key] = held
        else:
            ending += laid_out(f"self.{key} = ", f"self.{first}")
    frozen = [
        key
        for key, held in tensors.items()
        if (held.source is None or held.source in frozen_sources) and not held.is_buffer
    ]
    kinds = {member.kind for each in (*blocks, model) for member in each.body.members.values()}
    parts = [
        _FROZEN_NORM.format(x[6:]) for x in sorted(kinds) if re.fullmatch(r"FrozenBatchNorm\dd", x)
    ]
    parts += ["\n".join(_class(each, _variable_names(), [], [])) for each in blocks]
    if frozen:
        parts.append("\n".join(laid_out("FROZEN = ", repr(frozen), 0)))
        ending += ["        for name in FROZEN:"]
        ending += ["            self.get_parameter(name).requires_grad_(False)"]
    names = Names([*GLOBALS, *kinds])
    inputs = {name: names.new(name, "input") for name in program.inputs.values()}
    opening = _described(inputs, shapes, pinned) if shapes else []
    parts.append("\n".join(_class(model, iter(inputs.values()), ending, opening)))
    text = "\n\n\n".join([*parts, _LOAD])
    unused = [
        x
        for name, x in (("torch", "import torch\n"), ("F", "import torch.nn.functional as F\n"))
        if not re.search(rf"(?<![\w.\"]){name}\.", text)
    ]
    head = "".join(line for line in _HEAD.splitlines(True) if line not in unused)
    gap = "\n\n" if text.startswith("FROZEN") else "\n\n\n"
    return Module(head + gap + text, list(inputs), tensors, frozen)


def _tensors(members: Mapping[str, Member]) -> Iterator[tuple[str, Held]]:
    for name, member in members.items():
        for key, held in (*member.tensors.items(), *_tensors(member.children)):
            yield f"{name}.{key}" if key else name, held


def _described(
    inputs: Mapping[str, str],
    shapes: Mapping[str, Sequence[int | str]],
    pinned: Collection[tuple[str, int]],
) -> list[str]:
    lines = []
    for name, variable in inputs.items():
        extents = (re.sub(r".*_axis\d+", "any", str(x), flags=re.DOTALL) for x in shapes[name])
        lines.append(f"        # {variable}: ({', '.join(extents)})")
    for name, axis in pinned:
        variable, extent = inputs[name], shapes[name][axis]
        lines.append(f"        if {variable}.shape[{axis}] != {extent}:")
        message = f"{variable} must have size {extent} on axis {axis}"
        lines += laid_out("raise ", f"ValueError({message!r})", 3)
    return lines


def _class(
    definition: Class, input_names: Iterator[str], ending: list[str], opening: list[str]
) -> list[str]:
    name, parameters, body = definition
    variables = dict(zip(body.inputs, input_names))
    return [
        f"class {name}(nn.Module):",
        *_header("__init__", parameters),
        "        super().__init__()",
        *(line for each in body.members.items() for line in _construction(*each)),
        *ending,
        "",
        *_header("forward", list(variables.values())),
        *opening,
        *_forward(body, variables),
    ]


def _header(method: str, parameters: list[str]) -> list[str]:
    line = f"    def {method}({', '.join(['self', *parameters])}):"
    if len(line) <= WIDTH:
        return [line]
    return [f"    def {method}(", *(f"        {x}," for x in ("self", *parameters)), "    ):"]


def _construction(name: str, member: Member) -> list[str]:
    arguments = [
        value if key in _POSITIONAL and not member.children else f"{key}={value}"
        for key, value in member.arguments.items()
        if member.children or _DEFAULTS.get(key) != value
    ]
    given = ", ".join(arguments)
    if member.kind == BUFFER:
        return laid_out("", f"self.register_buffer({name!r}, torch.zeros({given}))")
    made = (
        f"nn.Parameter(torch.zeros({given}))"
        if member.kind == PARAMETER
        else f"{member.kind}({given})"
    )
    return laid_out(f"self.{name} = ", made)


def _variable_names() -> Iterator[str]:
    return itertools.chain("xyz", (f"x{number}" for number in itertools.count(1)))


def _forward(body: Body, variables: dict[str, str]) -> list[str]:
    """A variable is used again once its value is no longer needed, as people write it."""
    last_use = {token: i for i, each in enumerate(body.statements) for token in each.reads}
    last_use.update(dict.fromkeys(body.outputs, len(body.statements)))
    busy, lines = {variables[x] for x in body.inputs if x in last_use}, []
    if any(DEVICE in each.text for each in body.statements):
        device = Names(variables.values()).new("device")
        lines.append(f"        {device} = {variables[body.inputs[0]]}.device")

    def name_of(token: re.Match[str]) -> str:
        if token[0] == DEVICE:
            return device
        return variables.get(token[0]) or f"self.{body.attributes[token[0]]}"

    for number, statement in enumerate(body.statements):
        text = re.sub(f"{VALUE.pattern}|{MEMBER.pattern}|{DEVICE}", name_of, statement.text)
        freed = [variables[token] for token in statement.reads if last_use[token] == number]
        busy.difference_update(freed)
        for token in statement.writes:
            choices = itertools.chain([x for x in freed if x in tuple("xyz")], _variable_names())
            variables[token] = (
                next(x for x in choices if x not in busy) if token in last_use else "_"
            )
            busy.add(variables[token])
        lines += laid_out(VALUE.sub(name_of, statement.target) + " = ", text)
    results = ", ".join(variables[token] for token in body.outputs)
    line = f"        return {results}"
    return lines + ([line] if len(line) <= WIDTH else laid_out("return ", results))
