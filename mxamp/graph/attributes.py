"""Reading an operator's attributes, so that none is overlooked."""

from __future__ import annotations

import re

from mxamp._mxnet.operators import attribute_defaults
from mxamp.graph.ir import Node, integers


class Unsupported(Exception):
    """An attribute or operand that the reader has no answer for."""


def attribute_text(node: Node, key: str) -> str | None:
    """An attribute, or else the default that MXNet declares; None if it has no value."""
    text = node.attrs.get(key, attribute_defaults(node.op).get(key) or "None").strip("' ")
    return None if text == "None" else {"true": "1", "false": "0"}.get(text.lower(), text)


class AttributeReader:
    """It records which attributes of a node were read."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._read: set[str] = set()

    def text(self, key: str) -> str | None:
        self._read.add(key)
        return attribute_text(self.node, key)

    def flag(self, key: str) -> bool:
        return self.text(key) == "1"

    def integer(self, key: str) -> int:
        return self.integers(key)[0]

    def integers(self, key: str) -> list[int]:
        return integers(self.text(key) or "")

    def number(self, key: str) -> float:
        return self.numbers(key)[0]

    def numbers(self, key: str) -> list[float]:
        return [float(part) for part in self._parts(key)]

    def optional_integers(self, key: str) -> list[int | None]:
        return [None if part == "None" else int(part) for part in self._parts(key)]

    def without_effect(self, *keys: str) -> None:
        """These attributes change nothing that is computed, in this case."""
        self._read.update(keys)

    def refuse_unread(self) -> None:
        node = self.node
        if unread := [key for key in node.attrs if key not in self._read and _matters(node, key)]:
            raise Unsupported(", ".join(f"{key}={node.attrs[key]}" for key in unread))

    def _parts(self, key: str) -> list[str]:
        return [part.rstrip("L") for part in re.findall(r"[^\s,()\[\]]+", self.text(key) or "")]


def _matters(node: Node, key: str) -> bool:
    """Whether MXNet's operator reads this attribute, and finds something else than its default."""
    if key not in attribute_defaults(node.op):
        return False
    texts = (attribute_text(each, key) for each in (node, Node(node.op, node.name)))
    given, default = ((text or "").strip("()[] ").replace(" ", "") for text in texts)
    return given != default
