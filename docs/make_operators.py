"""Writes the tables of operators at the end of export.md, from the translators."""

from pathlib import Path

import mxamp.export.operators  # noqa: F401 (fills the table)
from mxamp.export.registry import TRANSLATORS
from mxamp.export.untranslated import REASONS

PATH = Path(__file__).with_name("export.md")
MARK = "<!-- The rest is written by make_operators.py; `make docs` brings it up to date. -->\n"


def families() -> list[str]:
    names: dict[str, list[str]] = {}
    for op in sorted(TRANSLATORS, key=lambda op: op.lower().lstrip("_")):
        names.setdefault(TRANSLATORS[op].family, []).append(f"`{op}`")
    rows = (f"| {k.replace('_', ' ')} | {', '.join(ops)} |" for k, ops in sorted(names.items()))
    return ["| Family | Operators |", "|---|---|", *rows]


def limits() -> list[str]:
    names: dict[tuple[str, str], list[str]] = {}
    for op, translator in sorted(TRANSLATORS.items()):
        for key, values in translator.only.items():
            allowed = ", ".join("unset" if value is None else f"`{value}`" for value in values)
            names.setdefault((key, allowed), []).append(f"`{op}`")
    rows = (f"| {', '.join(ops)} | `{key}` | {allowed} |" for (key, allowed), ops in names.items())
    return ["| Operator | Attribute | Only |", "|---|---|---|", *rows]


def reasons() -> list[str]:
    rows = (
        f"| {', '.join(f'`{name}`' for name in names.split())} | It {reason}. |"
        for reason, names in REASONS.items()
    )
    return ["| Not translated | Why |", "|---|---|", *rows]


def page() -> str:
    written_by_hand = PATH.read_text("utf-8").partition(MARK)[0]
    return "\n".join([written_by_hand + MARK, *families(), "", *limits(), "", *reasons(), ""])


if __name__ == "__main__":
    PATH.write_text(page(), "utf-8")
