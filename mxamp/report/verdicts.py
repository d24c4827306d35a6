"""The sentence that opens a report."""

from __future__ import annotations

import math
from typing import Callable

from mxamp._util.messages import count, some
from mxamp.report.schema import LayerRow, Report
from mxamp.report.wording import error_text


def conversion_verdict(report: Report) -> str:
    error, tolerance = error_text(report["worst_error"]), f"{report['tolerance']:g}"
    kept = len(report["float32_layers"])
    if report["passed"]:
        but = f", keeping {count(kept, 'layer')} in float32" if kept else ""
        done = "Exported to ONNX in" if report["command"] == "export" else "Converted to"
        return (
            f"{done} {report['dtype']}{but}: the worst output error is {error}, "
            f"within the tolerance of {tolerance}.{caveat(report)}"
        )
    if "onnx" in report:
        if wrong := [each["layer"] for each in report["onnx"]["draws"] if not each["passed"]]:
            return (
                f"In onnxruntime, {some(wrong)} draws from another distribution than in MXNet. "
                "No model was written."
            )
        failed = [each for each in report["onnx"]["other_sizes"] if not each["passed"]]
        where = ""
        if failed and report["worst_error"] <= report["tolerance"]:
            error = error_text(failed[0]["error"])
            where = f" at {failed[0]['axis']}={failed[0]['extent']}"
        return (
            f"onnxruntime does not agree with the original{where}: the error is {error}, over the "
            f"tolerance of {tolerance}. No model was written."
        )
    ending = "No model was written" + ("; try --dtype float32" * (report["command"] == "export"))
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
