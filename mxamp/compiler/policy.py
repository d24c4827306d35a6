"""The precision policy: the table, with a user's overrides."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache
from typing import Any

from mxamp._mxnet.dtypes import FLOAT32, low_dtype, scope_dtype
from mxamp._mxnet.operators import attribute_defaults, canonical_name, input_names, registered_names
from mxamp.compiler import table

Condition = tuple[str, str, tuple[str, ...]]
_FOLLOWERS = table.EXACT | table.ROUND_ONCE | table.SUM_IN_FLOAT32
_WITHOUT_WIDE_INPUTS = (table.PRODUCTS | _FOLLOWERS) - {"RNN", "BatchNorm"}


class Role(Enum):
    LOW = "low"  # inputs are narrowed
    FOLLOW = "follow"  # low if every input already is
    FLOAT32 = "float32"  # inputs are widened


@dataclass(frozen=True)
class Policy:
    dtype: str = "float16"  # float32 makes a policy that only widens
    low: frozenset[str] = frozenset()  # by override
    float32: frozenset[str] = frozenset()  # by override; the unknown are float32 anyway
    conditions: tuple[Condition, ...] = table.CONDITIONAL_FLOAT32

    def __hash__(self) -> int:
        """Each call that could be cast hashes its policy, and the conditions would take long."""
        return hash(self.dtype)

    def role(self, op: str, attrs: Mapping[str, Any]) -> Role:
        if self.dtype == FLOAT32 or op in self.float32:
            return Role.FLOAT32
        conditions = [(key, values) for name, key, values in self.conditions if name == op]
        for key, values in conditions:
            value = attrs[key] if key in attrs else attribute_defaults(op).get(key)
            if _spelling(value) in map(_spelling, values):
                return Role.FLOAT32
        if op in self.low:
            return Role.LOW
        if op in table.PRODUCTS:
            is_unfit = self.dtype == "float16" and op in table.LOW_IN_BFLOAT16_ONLY
            return Role.FLOAT32 if is_unfit and not conditions else Role.LOW
        if op == "clip" and not table.has_exact_bounds(attrs):
            return Role.FLOAT32
        return Role.FOLLOW if conditions or op in _FOLLOWERS else Role.FLOAT32

    def with_dtype(self, dtype: str) -> Policy:
        return self if dtype == self.dtype else _with_dtype(self, dtype)


@lru_cache(maxsize=64)
def _with_dtype(policy: Policy, dtype: str) -> Policy:
    return replace(policy, dtype=dtype)


def make_policy(
    target_dtype: object = "float16",
    low_ops: Iterable[str] | None = None,
    conditional_fp32_ops: Iterable[Sequence[Any]] | None = None,
    fp32_ops: Iterable[str] | None = None,
    may_be_fastest: bool = False,
) -> Policy:
    """The default policy, with each named operator moved to the list that names it."""
    low, float32 = _operators(low_ops), _operators(fp32_ops)
    conditions = tuple(map(_condition, conditional_fp32_ops or ()))
    conditional = {op for op, _, _ in conditions}
    if twice := float32 & (low | conditional):
        raise ValueError(f"{', '.join(sorted(twice))} cannot be in fp32_ops and in another list")
    moved = low | float32 | conditional
    kept = tuple(condition for condition in table.CONDITIONAL_FLOAT32 if condition[0] not in moved)
    return Policy(
        (scope_dtype if may_be_fastest else low_dtype)(target_dtype),
        low,
        float32,
        kept + conditions,
    )


def wide_positions(op: str, attrs: Mapping[str, Any]) -> list[int]:
    """The inputs of a low operator that hold indices, labels, lengths or running statistics."""
    if op in _WITHOUT_WIDE_INPUTS:
        return []
    return [i for i, name in enumerate(input_names(op, attrs)) if table.stays_wide(op, name)]


def _operators(names: Iterable[str] | None) -> frozenset[str]:
    if isinstance(names, str):
        raise TypeError(f"expected a list of operator names, got the string {names!r}")
    return frozenset(map(_operator, names or ()))


def _operator(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"an operator name must be a string, got {name!r}")
    op = canonical_name(name)
    if op is None:
        known = {candidate.lower(): candidate for candidate in reversed(registered_names())}
        prefixed = [each for each in sorted(known, key=len) if each.endswith(f"_{name.lower()}")]
        nearest = prefixed or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)
        raise ValueError(f"MXNet has no operator {name!r}; did you mean {known[nearest[0]]!r}?")
    if table.runs_as_called(op):
        raise ValueError(f"{name!r} is an explicit cast, check or update; it always runs as called")
    return op


def _condition(entry: Sequence[Any]) -> Condition:
    if not isinstance(entry, (tuple, list)) or len(entry) != 3:
        raise TypeError(f"a conditional entry is (operator, attribute, [values]), got {entry!r}")
    op, key, values = entry
    if not isinstance(values, (tuple, list, set, frozenset)):
        raise TypeError(f"the values for {op!r} must be a list, got {values!r}")
    op = _operator(op)
    if op != "Custom" and key not in attribute_defaults(op):
        raise ValueError(
            f"{op} has no attribute {key!r}; it has {', '.join(attribute_defaults(op))}"
        )
    return op, key, tuple(map(str, values))


def _spelling(value: object) -> str:
    """One spelling for (1, 1) and [1,1], for 'max' and max, and for True and 1."""
    text = re.sub(r"[\s'()\[\]]", "", str(value)).rstrip(",")
    return {"true": "1", "false": "0"}.get(text.lower(), text)
