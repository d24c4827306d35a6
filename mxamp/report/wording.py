"""The sentences and table cells that the text and the HTML page share."""

from __future__ import annotations

import math

from mxamp._util.messages import count, some
from mxamp.numerics.ranges import RangeSummary
from mxamp.report.schema import Int8Facts, LayerRow, Port, Report, SizeCheck
from mxamp.verify.comparison import OutputResult

OUTPUT_HEADINGS = ("Output", "Error", "Remark")


def evidence(report: Report) -> str:
    kind = "random sample" if report["random_input"] else "sample"
    samples, dtype = count(report["samples"], kind), report["dtype"]
    if dtype == "float32":
        how = "float32 weights and arithmetic"
    elif report["target"] == "gpu" or (dtype == "bfloat16" and report["command"] != "export"):
        how = f"{dtype} arithmetic emulated on the CPU"
    else:
        how = f"{dtype} weights and float32 arithmetic"
    if "int8" in report:
        return _with_sizes(_int8_evidence(report["int8"], kind), report["onnx"]["other_sizes"])
    if "torch" in report:
        facts = report["torch"]
        text = f"Compared with the original on {samples} in PyTorch {facts['version']}."
        if trained := sum(each["trainable"] for each in facts["parameters"]):
            text += f" The gradients of {count(trained, 'parameter')} were compared in train mode."
        return _with_sizes(text, facts["other_sizes"])
    if "onnx" not in report:
        mode = " in train mode" if report.get("train_mode") else ""
        return f"Compared with the original on {samples}{mode}, with {how}."
    if report["target"] == "gpu" and dtype != "float32":
        text = f"Compared with the original on {samples}, in onnxruntime and with {how}."
    else:
        text = f"Compared with the original on {samples} in onnxruntime, with {how}."
    if report["onnx"].get("draws") and all(each["passed"] for each in report["onnx"]["draws"]):
        text += " Its draws have MXNet's distributions."
    return _with_sizes(text, report["onnx"]["other_sizes"])


def _int8_evidence(facts: Int8Facts, kind: str) -> str:
    text = f"Compared with the original on {count(facts['judged_samples'], kind)} in onnxruntime"
    if facts["method"] == "dynamic":
        return f"{text}, with dynamic quantization, which needs no calibration."
    if facts["is_held_out"]:
        others = f"{facts['calibration_samples']:,} others"
        return f"{text}, with static quantization, calibrated on {others}."
    return (
        f"{text}, with static quantization. There are too few to hold any back, so the same ones "
        "calibrated it, and new data may fare worse."
    )


def _with_sizes(text: str, checks: list[SizeCheck]) -> str:
    sizes = ", ".join(f"{each['axis']}={each['extent']}" for each in checks if each["passed"])
    return f"{text} It also agrees at {sizes}." if sizes else text


def written(report: Report) -> list[str]:
    size = f"{report['converted_bytes']:,} bytes"
    if report["size_ratio"] is not None:
        size += f", {report['size_ratio']:.2f} of the original {report['original_bytes']:,}"
    lines = [f"Wrote {' and '.join(report['files'])}: {size}."]
    if "onnx" in report:
        lines += [f"Input {_port_text(each)}" for each in report["onnx"]["inputs"]]
        lines += [f"Output {_port_text(each)}" for each in report["onnx"]["outputs"]]
    elif "torch" in report:
        lines += [f"Input {_port_text(each)}" for each in report["torch"]["inputs"]]
    elif report["target"] == "gpu":
        lines.append(
            "Plain MXNet runs them on a GPU only. On a CPU, use mxamp.load_model or --target cpu."
        )
    return lines


def _port_text(port: Port) -> str:
    return f"{port['name']}: {port['dtype']} ({', '.join(map(str, port['shape']))})"


def output_cells(output: OutputResult) -> tuple[str, str, str]:
    remark = "worst sample"
    if output["top1_agreement"] is not None:
        remark += f"; top-1 agreement {output['top1_agreement']:.1%}"
    if output["selected_by"]:
        remark += f" around the selection in {some(reversed(output['selected_by']), 2)}"
        if output["selection_agreement"] is not None:
            remark += f"; {output['selection_agreement']:.1%} of the picks agree"
    if output.get("is_random"):
        remark += "; with the original's draws"
    return output["name"], error_text(output["error"]), remark


def effect_cell(row: LayerRow) -> str:
    if row["precision"] == "float32":
        return "stays float32"
    if row["effect"] is None:
        return row["precision"]
    together = row["measured_in_group_of"]
    return error_text(row["effect"]) + (f" (group of {together:,})" if together > 1 else "")


def range_cells(summary: RangeSummary | None) -> tuple[str, str, str]:
    """The range of magnitudes, and the shares that overflow and that flush to zero."""
    if summary is None:
        return "-", "-", "-"
    span = f"{summary['min_abs']:.2g} to {summary['max_abs']:.3g}" if summary["max_abs"] else "0"
    return span, share(summary["overflow_share"]), share(summary["flush_share"])


def share(value: float) -> str:
    if 0 < value < 0.001:
        return "<0.1%"
    return f"{value:.1%}" if value else "0"


def scale_text(report: Report) -> str:
    scale, gradients = report["recommended_loss_scale"], report["gradients"]
    text = f"Start with a loss scale of 2**{round(math.log2(scale))} ({scale:.10g})."
    if gradients is None:
        return text
    return (
        f"{text} The largest gradient is {gradients['max_abs']:.3g}. The share that flushes to "
        f"zero is {share(gradients['flush_share'])} without scaling and "
        f"{share(report['flush_share_at_recommended_scale'])} with it."
    )


def error_text(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "not finite"
