"""Comparing a low-precision run with a float32 one, and searching for the cure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Callable, NamedTuple

from mxamp._util.messages import printable, some
from mxamp.diagnosis.recorder import Event, Recorder
from mxamp.numerics.formats import FORMATS
from mxamp.numerics.ranges import Range

_EVERYTHING = ("*",)
_MAX_RUNS = 64


class Run(NamedTuple):
    is_loss_finite: bool
    largest_gradient: float  # scaled; infinite if any is not finite

    @property
    def is_finite(self) -> bool:
        return self.is_loss_finite and self.largest_gradient < float("inf")


class Subject(NamedTuple):
    run: Callable[[Recorder, Sequence[str], float], Run]  # (recorder, exclusions, loss scale)
    dtype: str
    scale: float
    lowest_scale: float  # that the scaler can come down to
    # (the largest gradient at a given scale) -> the scales that may fit, highest first
    lower_scales: Callable[[Callable[[float], float]], Iterable[float]]


class Diagnosis(dict[str, Any]):
    """A dict that prints as its verdict."""

    def __str__(self) -> str:
        return "\n".join(map(printable, self["verdict"].splitlines()))


def examine(subject: Subject) -> Diagnosis:
    low = Recorder(subject.dtype, forward=True)
    first = subject.run(low, (), subject.scale)
    found = Diagnosis(
        verdict=f"The loss and all gradients are finite at loss scale {subject.scale:g}.",
        **dict.fromkeys(("phase", "operator", "layer", "range")),
        float32_fails=False,
        loss_scale=subject.scale,
        fitting_scale=subject.scale if first.is_finite else None,
        exclude=[],
    )
    if not first.is_finite:
        found["verdict"] = "\n".join(_explain(subject, first, low, found))
    if low.draws.not_replaced:
        names = some(sorted(low.draws.not_replaced))
        found["verdict"] += f"\n{names} drew from MXNet's random generator, which has moved on."
    return found


def _explain(subject: Subject, first: Run, low: Recorder, found: Diagnosis) -> list[str]:
    wide = Recorder(subject.dtype, forward=True, backward=True)
    # At the lowest scale, since the gradient of a float16 weight is float16 even here.
    reference = subject.run(wide, _EVERYTHING, subject.lowest_scale)
    found["float32_fails"] = not reference.is_finite
    is_loss_bad = not (first if reference.is_finite else reference).is_loss_finite
    # oneDNN's ReLU turns NaN into zero, so a finite loss does not clear the forward pass.
    if reference.is_finite:
        is_forward = is_loss_bad or bool(_unusual(low.forward_events, wide.forward_events))
    else:
        is_forward = is_loss_bad or any(event.gives_nan for event in wide.forward_events)
    if reference.is_finite and not is_forward:
        subject.run(low := Recorder(subject.dtype, True, True), (), subject.scale)
    event = _first_event(low if reference.is_finite else wide, wide, is_forward)
    found["phase"] = "forward" if is_forward else "backward"
    lines = [f"The {'loss is' if is_loss_bad else 'gradients are'} not finite."]
    if event is not None:
        lines += _describe(event, wide, subject, found)
    if not reference.is_finite:
        return [*lines, "It fails in float32 too, so the data or the model is at fault."]
    lines.append("In float32 all is finite.")
    if not is_forward and (scale := _lower_scale(subject, reference)):
        found["fitting_scale"] = scale
        return [*lines, f"No layer needs float32: the loss scale will come down to {scale:g}."]
    found["exclude"] = _cure(subject, low, wide, event)
    return [*lines, f"Keeping these in float32 cures it: exclude={found['exclude']!r}"]


def _first_event(recorder: Recorder, wide: Recorder, is_forward: bool) -> Event | None:
    events, usual = recorder.forward_events, wide.forward_events
    if not is_forward:
        events = sorted(recorder.backward_events, reverse=True)
        usual = wide.backward_events
    return next(iter(_unusual(events, usual) or events), None)


def _unusual(events: list[Event], in_float32: list[Event]) -> list[Event]:
    """Infinities that a sound float32 run has as well, as in a mask, are no fault."""
    harmless = {event.layer for event in in_float32}
    return [event for event in events if event.layer not in harmless]


def _describe(event: Event, wide: Recorder, subject: Subject, found: Diagnosis) -> list[str]:
    inputs, outputs, gradients = wide.ranges[event.layer]
    what, values = ("input", inputs) if inputs.largest > outputs.largest else ("output", outputs)
    factor = 1.0
    if found["phase"] == "backward":
        what, values, factor = "gradient", gradients, subject.scale / subject.lowest_scale
        what += f", at loss scale {subject.scale:g},"
    smallest, largest = (x * factor for x in _extremes(values))
    found.update(operator=event.op, layer=event.layer, range=(smallest, largest))
    lines = [f"It begins in the {found['phase']} pass of {event.layer} ({event.op})."]
    if not event.from_finite_inputs:
        lines.append("Its input or a weight is not finite already.")
    limit = FORMATS[subject.dtype].largest
    return [
        *lines,
        f"In float32 the finite magnitudes of its {what} run from {smallest:.3g} to {largest:.3g}; "
        f"the largest {subject.dtype} is {limit:.5g}.",
    ]


def _extremes(values: Range) -> tuple[float, float]:
    return (values.smallest, values.largest) if values.largest else (0.0, 0.0)


def _lower_scale(subject: Subject, reference: Run) -> float | None:
    if subject.lowest_scale >= subject.scale:
        return None
    for scale in subject.lower_scales(lambda _: reference.largest_gradient):
        if subject.run(Recorder(subject.dtype), (), scale).is_finite:
            return scale
        if scale <= subject.lowest_scale:
            break
    return None


def _cure(subject: Subject, low: Recorder, wide: Recorder, event: Event | None) -> list[str]:
    known: dict[frozenset[str], bool] = {frozenset(): False}

    def cures(names: Sequence[str]) -> bool:
        if (key := frozenset(names)) not in known and len(known) <= _MAX_RUNS:
            known[key] = subject.run(Recorder(subject.dtype), names, subject.lowest_scale).is_finite
        return known.get(key, False)

    def overflows(name: str) -> bool:
        return any(each.overflowing for each in wide.ranges[name])

    first = [event.layer] if event else []
    suspects = list(dict.fromkeys([*filter(overflows, low.low_layers), *first]))
    for names in (suspects, list(dict.fromkeys([*suspects, *low.low_layers]))):
        if cures(names):
            fewest = needed(cures, [], names)
            return [name for name in dict.fromkeys([*low.low_layers, *names]) if name in fewest]
    return list(_EVERYTHING)


def needed(cures: Callable[[Sequence[str]], bool], given: list[str], names: list[str]) -> list[str]:
    """A part of `names`, none of it spare, that cures with `given`. The whole is known to."""
    if cures(given):
        return []
    if len(names) == 1:
        return names
    front, back = names[: len(names) // 2], names[len(names) // 2 :]
    from_back = needed(cures, given + front, back)
    return needed(cures, given + from_back, front) + from_back
