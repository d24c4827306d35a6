"""The schedule as a pure function: settings, state and an outcome give the next state."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Callable


class Default(float):
    """A default that can be told from the same number given by the caller."""


class Outcome(Enum):
    CLEAN = auto()
    OVERFLOW = auto()
    RETRY = auto()  # an overflow whose batch will be repeated: back off without waiting
    # These two say nothing about the scale: a bad loss, say, or a step that used no scale.
    APPLIED = auto()
    SKIPPED = auto()


@dataclass(frozen=True)
class Settings:
    init_scale: float
    scale_seq_len: int
    growth_factor: float
    backoff_factor: float
    hysteresis: int
    tolerance: float
    min_scale: float
    max_scale: float
    max_consecutive_skips: int | None
    dynamic: bool
    enabled: bool

    def __post_init__(self) -> None:
        for name, (kind, is_valid, meaning) in _RULES.items():
            value = getattr(self, name)
            if not (value is None and name == "max_consecutive_skips"):
                object.__setattr__(self, name, checked(name, value, kind, is_valid, meaning))
        if self.min_scale > self.max_scale:
            raise ValueError(f"min_scale ({self.min_scale}) is above max_scale ({self.max_scale})")

    def clamp(self, scale: float) -> float:
        return min(max(scale, self.min_scale), self.max_scale)


@dataclass(frozen=True)
class State:
    loss_scale: float
    clean_streak: int = 0
    overflow_streak: int = 0
    steps_at_scale: int = 0
    overflows_at_scale: int = 0
    steps: int = 0
    skipped_steps: int = 0
    consecutive_skips: int = 0

    def at_scale(self, scale: float) -> State:
        """This state just after a change of scale."""
        return State(
            loss_scale=scale,
            steps=self.steps,
            skipped_steps=self.skipped_steps,
            consecutive_skips=self.consecutive_skips,
        )


def advance(settings: Settings, state: State, outcome: Outcome) -> State:
    """The state after one step. A step that says nothing about the scale is only counted. Else::

        if the gradients were finite:
            clean_streak += 1; overflow_streak = 0
            if clean_streak >= scale_seq_len:
                scale *= growth_factor
        else:
            overflow_streak += 1; clean_streak = 0
            if overflow_streak >= hysteresis and share of overflows at this scale > tolerance:
                scale *= backoff_factor  # at once, if the batch will be repeated

    The scale stays within `min_scale` and `max_scale`, and a change restarts the streaks and share.
    """
    skipped = outcome not in (Outcome.CLEAN, Outcome.APPLIED)
    state = State(  # `replace` would take four times as long, in every step
        state.loss_scale,
        state.clean_streak,
        state.overflow_streak,
        state.steps_at_scale,
        state.overflows_at_scale,
        steps=state.steps + 1,
        skipped_steps=state.skipped_steps + skipped,
        consecutive_skips=state.consecutive_skips + 1 if skipped else 0,
    )
    if outcome in (Outcome.APPLIED, Outcome.SKIPPED) or not (settings.dynamic and settings.enabled):
        return state
    state = replace(
        state,
        clean_streak=0 if skipped else state.clean_streak + 1,
        overflow_streak=state.overflow_streak + 1 if skipped else 0,
        steps_at_scale=state.steps_at_scale + 1,
        overflows_at_scale=state.overflows_at_scale + skipped,
    )
    if state.clean_streak >= settings.scale_seq_len:
        grown = settings.clamp(state.loss_scale * settings.growth_factor)
        return state.at_scale(grown if math.isfinite(grown) else state.loss_scale)
    too_many = (
        state.overflow_streak >= settings.hysteresis
        and state.overflows_at_scale / state.steps_at_scale > settings.tolerance
    )
    if too_many or outcome is Outcome.RETRY:
        return state.at_scale(settings.clamp(state.loss_scale * settings.backoff_factor))
    return state


def checked(
    name: str, value: Any, kind: type, is_valid: Callable[[Any], bool], meaning: str
) -> Any:
    """`value` as a plain `kind`, or an error that says what `name` must be."""
    is_flag = type(value).__name__ in ("bool", "bool_")
    accepted = numbers.Integral if kind is int else numbers.Real
    if is_flag != (kind is bool) or not (is_flag or isinstance(value, accepted)):
        raise TypeError(f"{name} must be {meaning}, got {value!r}")
    if not is_valid(value):
        raise ValueError(f"{name} must be {meaning}, got {value!r}")
    return kind(value)


Rule = tuple[type, Callable[[Any], bool], str]
POSITIVE: Rule = (float, lambda x: 0 < x < math.inf, "a positive, finite number")
NOT_NEGATIVE: Rule = (float, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
COUNTER: Rule = (int, lambda n: n >= 0, "a whole number, 0 or more")
_COUNT: Rule = (int, lambda n: n >= 1, "a whole number, 1 or more")
_FLAG: Rule = (bool, lambda _: True, "True or False")
_RULES: dict[str, Rule] = {
    "init_scale": POSITIVE,
    "scale_seq_len": _COUNT,
    "growth_factor": (float, lambda x: 1 < x < math.inf, "a finite number above 1"),
    "backoff_factor": (float, lambda x: 0 < x < 1, "a number between 0 and 1"),
    "hysteresis": _COUNT,
    "tolerance": (float, lambda x: 0 <= x < 1, "a share, at least 0 and below 1"),
    "min_scale": POSITIVE,
    "max_scale": (float, lambda x: x > 0, "a positive number"),
    "max_consecutive_skips": _COUNT,
    "dynamic": _FLAG,
    "enabled": _FLAG,
}
