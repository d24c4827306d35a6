"""The sentence that opens a report."""

from __future__ import annotations

import math
from typing import Callable

from mxamp._util.messages import count, some
from mxamp.report.schema import LayerRow, OnnxFacts, Report, TorchFacts
from mxamp.report.wording import error_text

_LEAST_GAIN = 1.1  # a smaller one is within the noise of a short timing


def conversion_verdict(report: Report) -> str:
    error, tolerance = error_text(report["worst_error"]), f"{report['tolerance']:g}"
    kept = len(report["float32_layers"])
    if "torch" in report:
        return _torch_verdict(report)
    if report["passed"]:
        but = f", keeping {count(kept, 'layer')} in float32" if kept else ""
        done = "Exported to ONNX in" if report["command"] == "export" else "Converted to"
        return (
            f"{done} {report['dtype']}{but}: the worst output error is {error}, "
            f"within the tolerance of {tolerance}.{_speed(report)}{caveat(report)}"
        )
    # Where the search found no int8 file, the translation is not at fault.
    if "onnx" in report and ("int8" not in report or report["onnx"]["other_sizes"]):
        return _disagreement("onnxruntime", report, report["onnx"])
    wider = "float16" if "int8" in report else "float32"
    ending = "No model was written" + (f"; try --dtype {wider}" * (report["command"] == "export"))
    if report["worst_error"] <= report["tolerance"]:
        if any(each["cause"] != "excluded" for each in report["float32_layers"]):
            cause = "every layer needs float32"
        else:
            cause = "the exclusions leave no layer" if kept else "no layer gains from it"
        return f"Nothing can be converted: {cause}. {ending}."
    return (
        f"No conversion to {report['dtype']} meets the tolerance of {tolerance}: the closest has "
        f"an error of {error}. {ending}."
    )


def _speed(report: Report) -> str:
    facts = report.get("int8")
    if not (facts and (low := facts["milliseconds"]) and (wide := facts["float32_milliseconds"])):
        return ""
    times = f"{low:.3g} ms against {wide:.3g} ms"
    if wide < _LEAST_GAIN * low:
        return f" On this CPU it is no faster than the float32 file: {times}."
    return f" On this CPU it is {wide / low:.1f} times as fast as the float32 file: {times}."


def _torch_verdict(report: Report) -> str:
    facts, limit = report["torch"], report["torch"]["gradient_tolerance"]
    errors = {x["name"]: x["gradient_error"] or 0.0 for x in facts["parameters"] if x["trainable"]}
    worst = error_text(max(errors.values(), default=0))
    if report["passed"]:
        gradients = f"The worst gradient error is {worst}, within {limit:g}."
        return (
            f"Exported to PyTorch: the worst output error is {error_text(report['worst_error'])}, "
            f"within the tolerance of {report['tolerance']:g}. "
            f"{gradients if errors else 'No parameter is trainable.'}{caveat(report)}"
        )
    if not (wrong := [name for name, error in errors.items() if error > limit]):
        return _disagreement("PyTorch", report, facts)
    return (
        f"PyTorch's gradient for {some(reversed(wrong))} does not agree with MXNet's: the error is "
        f"{worst}, over the tolerance of {limit:g}. No model was written."
    )


def _disagreement(runtime: str, report: Report, facts: OnnxFacts | TorchFacts) -> str:
    if wrong := [each["layer"] for each in facts["draws"] if not each["passed"]]:
        return (
            f"In {runtime}, {some(wrong)} draws from another distribution than in MXNet. "
            "No model was written."
        )
    error, where = report["worst_error"], ""
    failed = [each for each in facts["other_sizes"] if not each["passed"]]
    if failed and error <= report["tolerance"]:
        error, where = failed[0]["error"], f" at {failed[0]['axis']}={failed[0]['extent']}"
    return (
        f"{runtime} does not agree with the original{where}: the error is {error_text(error)}, "
        f"over the tolerance of {report['tolerance']:g}. No model was written."
    )


def audit_verdict(report: Report, error_without: Callable[[list[str]], float]) -> str:
    """`error_without` runs the model with these layers in float32."""
    dtype, worst, tolerance = report["dtype"], report["worst_error"], report["tolerance"]
    if all(row["precision"] == "float32" for row in report["layers"]):
        return f"Nothing to judge: no layer would be converted to {dtype}."
    error = f"the worst output error is {error_text(worst)}"
    if worst <= tolerance:
        margin = f"within the tolerance of {tolerance:g}"
        return f"Safe in {dtype} on this data: {error}, {margin}.{caveat(report)}"
    if math.isfinite(worst):
        harm = f"{error}, over the tolerance of {tolerance:g}"
    else:
        harm = "an output is no longer finite"
    culprits = [row["name"] for row in report["layers"] if is_harmful(row, tolerance)]
    blame = f"The cause is {some(culprits)}." if culprits else "It adds up over many layers."
    if culprits and error_without(culprits) > tolerance:
        blame += " The other layers add up to too much as well; convert finds which to keep."
    return f"Not safe in {dtype} as it is: {harm}. {blame}"


def caveat(report: Report) -> str:
    """A sentence to follow a verdict that passes, if the samples do not bear it out."""
    lack = report["lack_of_evidence"]
    return f" But the samples prove nothing: {lack}. Repeat this on real data." if lack else ""


def is_harmful(row: LayerRow, tolerance: float) -> bool:
    """Whether converting this layer alone exceeds the tolerance."""
    return (row["effect"] or 0) > tolerance
