"""The table of translators, and what can be told from it without any shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Callable, NamedTuple, Union

from mxamp.export.operation import Operation
from mxamp.export.untranslated import reason_for
from mxamp.graph.attributes import attribute_text
from mxamp.graph.ir import Entry, Node

Translate = Callable[[Operation], Union[str, list[str]]]


class Translator(NamedTuple):
    translate: Translate
    only: Mapping[str, Sequence[str | None]]  # the values allowed, for attributes that are limited
    has_several_outputs: bool

    @property
    def family(self) -> str:
        return self.translate.__module__.rpartition(".")[2]


TRANSLATORS: dict[str, Translator] = {}


def translates(
    *ops: str, several_outputs: bool = False, **only: Sequence[str | None]
) -> Callable[[Translate], Translate]:
    """Register a translator under MXNet's names. The keywords limit attributes to some values."""

    def register(function: Translate) -> Translate:
        TRANSLATORS.update(dict.fromkeys(ops, Translator(function, only, several_outputs)))
        return function

    return register


def objection(node: Node, outputs: Sequence[Entry]) -> str | None:
    """Why a node of which these outputs are used has no translation."""
    translator = TRANSLATORS.get(node.op)
    if translator is None:
        reason = reason_for(node.op)
        return f"the operator {node.op}" + (f", which {reason}" if reason else "")
    wrong = [
        f"{key}={node.attrs.get(key)}"
        for key, allowed in translator.only.items()
        if attribute_text(node, key) not in allowed
    ]
    if wrong:
        return f"{node.op} with {', '.join(wrong)}"
    if not translator.has_several_outputs and any(entry.output for entry in outputs):
        return f"the further outputs of {node.op}"
    return None
