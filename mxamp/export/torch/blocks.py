"""Finding the blocks that repeat, and making one class of each kind."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mxamp.export.torch.names import GLOBALS, MODULE_ATTRIBUTES, Names
from mxamp.export.torch.program import BUFFER, MEMBER, PARAMETER, VALUE, Member, Program, Statement
from mxamp.export.torch.scopes import Scope

_CONTAINERS = ("HybridSequential", "Sequential")
_TOKEN = re.compile(f"{VALUE.pattern}|{MEMBER.pattern}")


class Body(NamedTuple):
    """What one module holds and does."""

    inputs: list[str]
    statements: list[Statement]
    outputs: list[str]
    attributes: dict[str, str]  # the name for each member's token
    members: dict[str, Member]  # by that name

    def signature(self) -> tuple[object, ...]:
        """Equal for bodies that differ only in the arguments of their layers."""
        lines = [*self.inputs, *(f"{x.target}={x.text}" for x in self.statements), *self.outputs]
        order: dict[str, int] = {}
        text = _TOKEN.sub(lambda x: f"#{order.setdefault(x[0], len(order))}", "\n".join(lines))
        return text, *((name, member.kind) for name, member in self.members.items())


class Class(NamedTuple):
    name: str
    parameters: list[str]  # of its constructor, which its members' arguments may name
    body: Body


def classes_of(program: Program) -> list[Class]:
    """The submodules, smallest first, and last the model."""
    folder = _Folder(program)
    sizes = Counter(x.scope[:n] for x in program.statements for n in range(1, len(x.scope) + 1))
    rounds: dict[tuple[bool, int], list[Scope]] = {}
    for scope, size in sizes.items():
        if size > 1:
            rounds.setdefault((scope[-1].kind in _CONTAINERS, size), []).append(scope)
    for _, scopes in sorted(rounds.items()):
        # Of blocks that only wrap each other, the outermost stands for all.
        folder.fold([scope for scope in scopes if scope[:-1] not in scopes])
    whole = folder.body(list(program.inputs), folder.statements, program.outputs, ())
    return [*folder.classes, Class("Model", [], whole)]


class _Folder:
    def __init__(self, program: Program) -> None:
        self._program, self._members = program, dict(program.members)
        self._names = Names([*GLOBALS, *(x.kind for x in program.members.values()), "FROZEN"])
        self.statements = program.statements
        self.classes: list[Class] = []

    def fold(self, scopes: Iterable[Scope]) -> None:
        alike: dict[object, dict[Scope, Body]] = {}
        for scope in scopes:
            if body := self._candidate(scope):
                alike.setdefault(body.signature(), {})[scope] = body
        for bodies in (each for each in alike.values() if len(each) > 1):
            first = next(iter(bodies))
            kind = first[-1].kind
            name = self._names.new(kind[:1].upper() + kind[1:], "Block")
            template, arguments = _abstracted(list(bodies.values()))
            self.classes.append(Class(name, list(arguments[0]), template))
            for (scope, body), given in zip(bodies.items(), arguments):
                label = "_".join(level.label for level in scope)
                self._call(scope, body, Member(name, label, scope, given, {}, body.members))

    def body(
        self, inputs: list[str], statements: list[Statement], outputs: list[str], scope: Scope
    ) -> Body:
        names = Names(MODULE_ATTRIBUTES)
        tokens = dict.fromkeys(token for x in statements for token in MEMBER.findall(x.text))
        attributes = {x: names.new(_name_within(self._members[x], scope)) for x in tokens}
        members = {name: self._members[token] for token, name in attributes.items()}
        return Body(inputs, statements, outputs, attributes, members)

    def _candidate(self, scope: Scope) -> Body | None:
        """A block's body, if it has layers of its own and can run as one call."""
        inside = [each for each in self.statements if _is_within(each, scope)]
        outside = [each for each in self.statements if not _is_within(each, scope)]
        written = dict.fromkeys(token for each in inside for token in each.writes)
        read = dict.fromkeys(token for each in inside for token in each.reads)
        wanted = {*self._program.outputs, *(token for each in outside for token in each.reads)}
        inputs = [token for token in read if token not in written]
        body = self.body(inputs, inside, [token for token in written if token in wanted], scope)
        weighted = [each for each in body.members.values() if each.tensors or each.children]
        if len(weighted) < 2 or not inputs:
            return None
        if scope[-1].kind in _CONTAINERS and any(each.children for each in weighted):
            return None  # such as a stage, which only lists its blocks
        if any(x in body.attributes for each in outside for x in MEMBER.findall(each.text)):
            return None
        return body if self._around(scope, body) else None

    def _around(self, scope: Scope, body: Body) -> tuple[list[Statement], list[Statement]] | None:
        """What runs before the block and after it. None if something has to run in between."""
        last = max(i for i, each in enumerate(self.statements) if _is_within(each, scope))
        before, after, later = [], [], set(body.outputs)
        for statement in (each for each in self.statements[:last] if not _is_within(each, scope)):
            if later.intersection(statement.reads):
                after.append(statement)
                later.update(statement.writes)
            else:
                before.append(statement)
        return (
            None
            if later.intersection(body.inputs)
            else (before, after + self.statements[last + 1 :])
        )

    def _call(self, scope: Scope, body: Body, member: Member) -> None:
        if around := self._around(scope, body):  # an earlier call may have come between
            self._members[token := self._program.token("M")] = member
            text = f"{token}({', '.join(body.inputs)})"
            call = Statement(", ".join(body.outputs), text, scope[:-1])
            self.statements = [*around[0], call, *around[1]]


def _is_within(statement: Statement, scope: Scope) -> bool:
    return statement.scope[: len(scope)] == scope


def _name_within(member: Member, scope: Scope) -> str:
    """The model's own name at the top. In a submodule, the part that all its instances share."""
    if not scope:
        return member.name
    if scope[-1].call < 0:
        return member.name.removeprefix("_".join(level.label for level in scope))
    labels = [level.label for level in member.scope[len(scope) :]]
    if member.kind in (PARAMETER, BUFFER) or not labels:
        labels.append(
            re.sub(r"\d+$", "", f"{member.name}_".removeprefix(member.scope[-1].prefix)[:-1])
        )
    return "_".join(labels)


def _abstracted(bodies: Sequence[Body]) -> tuple[Body, list[dict[str, str]]]:
    """The first body with a parameter for whatever differs, and the arguments of each body."""
    names, parameters, members = Names(GLOBALS), dict[tuple[str, ...], str](), {}
    for name, member in bodies[0].members.items():
        arguments = dict(member.arguments)
        for key in arguments:
            values = tuple(body.members[name].arguments[key] for body in bodies)
            if len(set(values)) > 1:
                if values not in parameters:
                    is_taken = key in parameters.values()
                    parameters[values] = names.new(f"{name}_{key}" if is_taken else key)
                arguments[key] = parameters[values]
        members[name] = replace(member, arguments=arguments)
    given = [{key: values[i] for values, key in parameters.items()} for i in range(len(bodies))]
    return bodies[0]._replace(members=members), given
