"""Wording shared by the error messages and reports."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_MXNET_NOISE = re.compile(
    r"^\s*(Traceback \(most recent|File \"|Stack trace|\[bt\]).*$"
    r"|MXNetError:|\[\d\d:\d\d:\d\d\] \S+:\d+:",
    re.MULTILINE,
)


def printable(text: str) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def mxnet_cause(error: Exception) -> str:
    """What an error from MXNet says, without its stack and its lists of valid arguments."""
    text = " ".join(_MXNET_NOISE.sub("", str(error)).split())
    text = re.sub(r", Possible Arguments:.*?(?=, in operator|$)", "", text)
    return text if len(text) <= 300 else text[:300] + "..."


def some(names: Iterable[str], limit: int = 3) -> str:
    names = list(names)
    listed = ", ".join(map(repr, names[:limit])) or "none"
    return listed if len(names) <= limit else f"{listed} and {len(names) - limit:,} more"


def suggestion(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def brief(value: object) -> str:
    """A bad argument as a message shows it: itself if it is short, and otherwise its type."""
    text = repr(value)
    is_short = len(text) <= 60 and "\n" not in text and "array(" not in text
    return text if is_short else f"a value of type {type(value).__name__}"
