"""Where the rules are entered. All of it is filled as the families are imported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, Optional

from mxamp.compiler.backends.interface import Platform
from mxamp.compiler.lowering import Lowering
from mxamp.compiler.rules.site import Site
from mxamp.graph.ir import Entry
from mxamp.graph.patterns import Found, Pattern

# None passes the call on to the next rule, and at last to the default for its role.
Rule = Callable[[Site], Optional[Lowering]]
Repair = Callable[[Site, Lowering], Optional[Lowering]]


class Match(NamedTuple):
    """Several nodes as one call, which takes the place of the last if a native operator fits."""

    op: str
    attrs: Mapping[str, Any]
    inputs: list[Entry]


# It may turn a match down with None.
Replacement = Callable[[Found], Optional[Match]]

RULES: dict[tuple[Platform, str], list[Rule]] = defaultdict(list)
REPAIRS: dict[str, Repair] = {}
GPU_REPAIRS: dict[str, Repair] = {}
REPAIRED_ALONE: set[str] = set()
PATTERNS: dict[str, list[tuple[Pattern, Replacement]]] = defaultdict(list)  # by the last operator
# The operators that a rule may replace even when they are called by themselves on float32.
FASTER_ALONE: set[str] = set()


def rule(*ops: str, on: Platform = Platform.CPU, alone: bool = False) -> Callable[[Rule], Rule]:
    def enter(function: Rule) -> Rule:
        for op in ops:
            RULES[on, op].append(function)
        FASTER_ALONE.update(ops if alone else ())
        return function

    return enter


def repair(*ops: str, on_gpu_too: bool = False, alone: bool = False) -> Callable[[Repair], Repair]:
    """`alone` says that a single call in float32 may need it."""

    def enter(function: Repair) -> Repair:
        for op in ops:
            REPAIRS[op] = function
            if on_gpu_too:
                GPU_REPAIRS[op] = function
            if alone:
                REPAIRED_ALONE.add(op)
        return function

    return enter


def pattern(tree: Pattern) -> Callable[[Replacement], Replacement]:
    def enter(function: Replacement) -> Replacement:
        for last in tree.last_ops:
            PATTERNS[last].append((tree, function))
        return function

    return enter
