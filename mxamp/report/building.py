"""The parts of a report that `migrate` and `audit` share."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from mxamp._util.messages import some
from mxamp._version import VERSION
from mxamp.convert.converter import Converter
from mxamp.graph.running import shapes_of
from mxamp.numerics.ranges import Range
from mxamp.report.schema import REPORT_FORMAT, Command, KeptLayer, LayerRow, Report
from mxamp.verify.comparison import Comparison, OutputResult
from mxamp.verify.layer_ranges import LayerRanges
from mxamp.verify.samples import Samples
from mxamp.verify.search import Reason

WEAK_EVIDENCE = (
    "The input was random, which is weak evidence: real data reaches other magnitudes. "
    "Repeat this with --data."
)


def new_report(
    command: Command,
    source: Mapping[str, str],
    samples: Samples,
    comparison: Comparison,
    converter: Converter,
    tolerance: float,
    outputs: list[OutputResult],
) -> Report:
    """The keys that every report has. The caller decides `passed` and `verdict`."""
    shapes = shapes_of(samples.batches[0])
    notes = [WEAK_EVIDENCE] * bool(samples.random_inputs) + list(samples.model.notes)
    if converter.float64:
        notes.append(f"float64 is not converted: {some(converter.float64)}.")
    return {
        "format_version": REPORT_FORMAT,
        "mxamp_version": VERSION,
        "command": command,
        "passed": False,
        "verdict": "",
        "source": dict(source),
        "dtype": converter.policy.dtype,
        "target": "gpu" if converter.compute_low else "cpu",
        "tolerance": float(tolerance),
        "samples": samples.size,
        "batch_shapes": {name: list(shapes[name]) for name in samples.model.inputs},
        "random_input": bool(samples.random_inputs),
        "lack_of_evidence": comparison.lack_of_evidence(),
        "notes": notes + comparison.notes(outputs),
        "worst_error": max(each["error"] for each in outputs),
        "outputs": outputs,
    }


def kept_layers(reasons: Mapping[str, Reason]) -> list[KeptLayer]:
    return [{"name": name, "cause": x.cause, "reason": x.text} for name, x in reasons.items()]


def layer_rows(
    converter: Converter, ranges: Mapping[str, LayerRanges], kept: Collection[str]
) -> list[LayerRow]:
    dtype, converts = converter.policy.dtype, set(converter.convertible()).difference(kept)
    rows: list[LayerRow] = []
    for name, layer in converter.layers.items():
        weights, inputs, outputs = ranges[name]
        rows.append(
            {
                "name": name,
                "op": layer.op,
                "precision": dtype if name in converts else "float32",
                "weights": Range.merged(dtype, weights.values()).summary(),
                "inputs": inputs.summary(),
                "activations": outputs.summary(),
                "overflowing_parameters": [k for k, v in weights.items() if v.overflowing],
                "effect": None,
            }
        )
    return rows


def overflow_share(row: LayerRow) -> float:
    parts = (row["weights"], row["inputs"], row["activations"])
    return max((part["overflow_share"] for part in parts if part), default=0.0)
