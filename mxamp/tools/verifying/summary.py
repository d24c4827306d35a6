"""The lines that `--verify` adds to the summary of a run."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from mxamp._util.messages import count, printable
from mxamp.tools.verifying.capture import MAX_MODELS, Capture, Model
from mxamp.tools.verifying.comparison import (
    NOISE,
    USUAL_LIMITS,
    Comparison,
    Errors,
    Unverifiable,
)
from mxamp.training.switch import deinit


def verdicts(capture: Capture) -> Iterator[str]:
    """This turns the switch off, and seeds the random generators, so the script must have ended."""
    deinit()
    if not capture.models:
        yield (
            "verified nothing: the script called no Gluon block with parameters under "
            "autograd.record(), and no Module's backward"
        )
    for model in capture.models.values():
        try:
            yield from map(printable, _verdict(model))
        except Exception as error:  # a script's own model may not bear being called again
            cause = str(error).strip().rpartition("\n")[2]
            if not isinstance(error, Unverifiable):
                cause = f"running it again raised {type(error).__name__}: {cause}"
            yield printable(f"could not verify {model.name}: {cause}")
    if capture.has_more_models:
        yield f"only the first {MAX_MODELS} models were verified"


def _verdict(model: Model) -> Iterator[str]:
    if not model.calls:
        raise Unverifiable(model.obstacle or "none of its calls came to an end")
    compared, note = Comparison(model, drops_out=True), ""
    if compared.is_random and not compared.errors.are_within(USUAL_LIMITS):
        # Masks fall on other places in a channels-last image, and oneDNN's RNN ignores dropout.
        compared, note = Comparison(model, drops_out=False), ", with dropout off"
    is_near = compared.errors.are_within(USUAL_LIMITS)
    is_far = not compared.errors.are_within(compared.limits)
    verdict = "agrees with" if is_near else "IS TOO FAR from" if is_far else "CANNOT BE JUDGED by"
    yield f"{model.name} {verdict} float32 in its first {count(len(model.calls), 'call')}{note}"
    yield f"  {_text(compared.errors)}"
    stock, own = compared.seconds()
    times = f"{stock * 1000:.3g} to {own * 1000:.3g} ms"
    yield f"  forward and backward run at {stock / own:.2f} times stock MXNet's speed ({times})"
    if is_near:
        return
    if not is_far:
        yield (
            f"  even in float32, {NOISE:.1%} of noise in its inputs does a third as much or more, "
            "as in many deep networks with random weights; verify again from trained weights"
        )
        return
    yield "  the limits are {:.2g} for an output and {:.2g} for a gradient".format(*compared.limits)
    if compared.is_random:
        yield "  it draws random numbers, and the two runs may have used them differently"
    if cure := compared.cure():
        yield f"  add --exclude {shlex.quote(','.join(cure[0]))}, which gives: {_text(cure[1])}"
    else:
        yield (
            "  no exclusion cures it, so precision is not the cause; docs/troubleshooting.md lists "
            "the faults of stock MXNet that mxamp repairs"
        )


def _text(errors: Errors) -> str:
    parts = (
        f"worst {kind} error {error.size:.2g} ({error.place})" if error else f"no {kind}s"
        for kind, error in zip(errors._fields, errors)
    )
    return ", ".join(parts)
