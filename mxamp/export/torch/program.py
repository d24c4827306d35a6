"""A `forward` method as plain Python objects, while it is being written.

Its text has tokens where names will stand: V1_ for a value, M1_ for a member of the module, and
DEVICE_. So nothing from the user's file is ever part of an expression.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Union

from mxamp.export.torch.scopes import Scope, layer_name, scope_of
from mxamp.graph.attributes import Unsupported
from mxamp.graph.ir import Node

import numpy

VALUE, MEMBER, DEVICE = re.compile(r"\bV\d+_\b"), re.compile(r"\bM\d+_\b"), "DEVICE_"
PARAMETER, BUFFER = "parameter", "buffer"
_LARGEST = float(numpy.finfo("float32").max)
_MOST_NUMBERS = 16  # a longer constant is a buffer

Number = Union[int, float, str]  # or the expression that gives one


class Code(NamedTuple):
    """An expression that gives a tensor. It can stand anywhere without further brackets."""

    text: str
    rank: int
    dtype: str

    def __str__(self) -> str:
        return self.text


class Numbers(NamedTuple):
    """A scalar or a short vector that stays in Python, as shapes do."""

    items: tuple[Number, ...]
    rank: int
    dtype: str


class Weight(NamedTuple):
    """One of the model's parameters, which the layer that uses it may come to own."""

    name: str
    rank: int
    dtype: str


Value = Union[Code, Numbers, Weight]


class Held(NamedTuple):
    """A tensor of the state dict. It has the values of MXNet's `source`, from `start` on."""

    values: numpy.ndarray
    source: str | None = None
    start: int = 0
    is_buffer: bool = False

    @property
    def identity(self) -> object:
        """Equal for tensors that are one in MXNet."""
        return (self.source, self.start, self.values.shape) if self.source else id(self)


@dataclass(eq=False)
class Member:
    """An attribute of a module: a layer, a submodule, a parameter or a buffer."""

    kind: str  # its class, PARAMETER or BUFFER
    name: str  # as the model has it, and so perhaps no identifier
    scope: Scope
    arguments: dict[str, str]
    tensors: dict[str, Held] = field(default_factory=dict)  # by key; "" is the member itself
    children: dict[str, Member] = field(default_factory=dict)


class Statement(NamedTuple):
    target: str
    text: str
    scope: Scope

    @property
    def writes(self) -> list[str]:
        return VALUE.findall(self.target)

    @property
    def reads(self) -> list[str]:
        return VALUE.findall(self.text)


def literal(number: Number) -> str:
    if isinstance(number, float) and not math.isfinite(number):
        return re.sub(r"inf|nan", r"torch.\g<0>", f"({number})")
    return f"({number})" if str(number).startswith("-") else str(number)


def listed(items: Iterable[object]) -> str:
    return ", ".join(literal(x) if isinstance(x, (int, float)) else str(x) for x in items)


def as_tuple(items: Iterable[object]) -> str:
    text = listed(items)
    return f"({text},)" if text else "()"


def per_axis(items: Sequence[object]) -> str:
    """One number if it serves every axis."""
    return listed(items[:1]) if len(set(items)) == 1 else as_tuple(items)


def short_float(value: float) -> float:
    """The fewest digits that give the same float32."""
    short = float(str(numpy.float32(value)))
    return value if abs(short) > _LARGEST else short  # PyTorch refuses what lies past it


def live(statements: Sequence[Statement], outputs: Iterable[str]) -> list[Statement]:
    needed, kept = set(outputs), []
    for statement in reversed(statements):
        if needed.intersection(statement.writes):
            needed.update(statement.reads)
            kept.append(statement)
    return kept[::-1]


class Program:
    def __init__(self, params: Mapping[str, numpy.ndarray], buffers: Iterable[str]) -> None:
        self.params, self._buffers = params, set(buffers)
        self.statements: list[Statement] = []
        self.members: dict[str, Member] = {}
        self.inputs: dict[str, str] = {}  # the name of each token
        self.outputs: list[str] = []
        self._counter = itertools.count()
        self._known: dict[object, str] = {}
        self._node, self._scope = Node("null", ""), Scope()

    def enter(self, node: Node, inherited: Scope) -> Scope:
        """What is written from now on stands for this node."""
        self._node, self._scope = node, scope_of(node) or inherited
        return self._scope

    def token(self, letter: str = "V") -> str:
        return f"{letter}{next(self._counter)}_"

    def assign(self, target: str, text: str) -> None:
        self.statements.append(Statement(target, text, self._scope))

    def named(self, value: Value) -> Code:
        """The value in a variable, so that it can be used twice."""
        code = self.code(value)
        if VALUE.fullmatch(code.text):
            return code
        self.assign(token := self.token(), code.text)
        return code._replace(text=token)

    def code(self, value: Value) -> Code:
        if isinstance(value, Code):
            return value
        if isinstance(value, Weight):
            return self._own(self.held(value), value.name)
        items = f"[{listed(value.items)}]" if value.rank else listed(value.items)
        text = f"torch.tensor({items}, dtype=torch.{value.dtype}, device={DEVICE})"
        return Code(text, value.rank, value.dtype)

    def operand(self, value: Value) -> str:
        """A tensor, or else a Python number."""
        is_single = isinstance(value, Numbers) and len(value.items) == 1
        return literal(numbers(value)[0]) if is_single else self.code(value).text

    def constant(self, values: numpy.ndarray) -> Value:
        if values.ndim > 1 or values.size > _MOST_NUMBERS:
            return self._own(Held(values, is_buffer=True), f"{layer_name(self._node)}_table")
        items = values.reshape(-1).tolist()
        items = map(short_float, items) if values.dtype == "float32" else items
        return Numbers(tuple(items), values.ndim, values.dtype.name)

    def held(self, value: Value, is_buffer: bool = False) -> Held:
        if not isinstance(value, Weight):
            raise Unsupported("parameters that the graph computes")
        is_buffer = is_buffer or value.name in self._buffers or "float" not in value.dtype
        return Held(self.params[value.name], value.name, 0, is_buffer)

    def layer(self, kind: str, tensors: Mapping[str, Held], **arguments: object) -> str:
        """The token of a member. A layer that the graph calls several times is one member."""
        sources = [(x.source, x.start) for x in tensors.values() if x.source]
        texts = {key: str(value) for key, value in arguments.items()}
        key = repr((kind, texts, sources)) if sources else self._node
        name = layer_name(self._node, [str(source) for source, _ in sources])
        return self._member(key, Member(kind, name, self._scope, texts, dict(tensors)))

    def _own(self, held: Held, name: str) -> Code:
        values, kind = held.values, BUFFER if held.is_buffer else PARAMETER
        arguments = {"size": as_tuple(values.shape), "dtype": f"torch.{values.dtype.name}"}
        member = Member(kind, name, self._scope, arguments, {"": held})
        return Code(self._member(held.source or member, member), values.ndim, values.dtype.name)

    def _member(self, key: object, member: Member) -> str:
        if key not in self._known:
            self._known[key] = self.token("M")
            self.members[self._known[key]] = member
        return self._known[key]


def numbers(value: Value) -> tuple[Number, ...]:
    if not isinstance(value, Numbers):
        raise Unsupported("a size that tensors decide")
    return value.items


def integers(value: Value) -> list[int]:
    if any(isinstance(each, str) for each in numbers(value)):
        raise Unsupported("a setting that depends on the input's size")
    return [int(each) for each in numbers(value)]
