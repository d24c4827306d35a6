"""A report as text for a terminal, and as JSON."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Sequence

from mxamp._util.messages import count, printable
from mxamp.report.schema import Inspection, LayerRow, Report
from mxamp.report.wording import (
    OUTPUT_HEADINGS,
    effect_cell,
    evidence,
    output_cells,
    range_cells,
    written,
)

_LAYERS_SHOWN = 20
_LAST_LAYERS = 6


def as_text(report: Report) -> str:
    lines = [report["verdict"], evidence(report), ""]
    if "params" in report["source"]:  # a prefix leaves the epoch open
        lines.insert(2, f"Read {' and '.join(report['source'].values())}.")
    lines += table_lines(OUTPUT_HEADINGS, [output_cells(each) for each in report["outputs"]])
    if report.get("float32_layers"):
        lines += ["", f"In float32, after {count(report['runs'], 'run')}:"]
        lines += [f"  {each['name']}: {each['reason']}" for each in report["float32_layers"]]
    if report["command"] == "audit":
        lines += ["", *_layer_table(report["layers"])]
    closing = [f"Note: {note}" for note in report["notes"]]
    if report.get("files"):
        closing += written(report)
    return "\n".join(map(printable, lines + ([""] if closing else []) + closing))


def inspection_text(found: Inspection) -> str:
    ops = Counter(layer["op"] for layer in found["layers"])
    sizes = [f"{number:,} in {dtype}" for dtype, number in (found["parameters"] or {}).items()]
    facts = [
        ("Files", [f"{' and '.join(found['source'].values())}, {found['bytes']:,} bytes"]),
        ("Saved by", [f"MXNet {found['mxnet_version']}"]),
        ("Inputs", [", ".join(found["inputs"]) or "none"]),
        ("States", [", ".join(found["states"])] if found["states"] else []),
        ("Labels", [", ".join(found["labels"]) or "none"]),
        ("Outputs", [", ".join(found["outputs"])]),
        ("Layers", [", ".join(f"{number:,} {op}" for op, number in ops.most_common())]),
        ("Last layers", [", ".join(each["name"] for each in found["layers"][-_LAST_LAYERS:])]),
        ("Parameters", [", ".join(sizes) or "none"] if found["parameters"] is not None else []),
        ("convert", found["convert_obstacles"] or ["nothing in the way"]),
        ("export", found["export_obstacles"] or ["nothing in the way"]),
        ("Note", found["notes"]),
    ]
    return "\n".join(printable(f"{k + ':':<13}{line}") for k, lines in facts for line in lines)


def as_json(report: Report | Inspection) -> str:
    return json.dumps(_json_ready(report), indent=2)


def _json_ready(value: object) -> object:
    """JSON has no infinity. An error that is not finite is written as the string "inf"."""
    if isinstance(value, dict):
        return {key: _json_ready(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_json_ready, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _layer_table(layers: Sequence[LayerRow]) -> list[str]:
    headings = (
        "Layer",
        "Effect",
        "Weights",
        "overflow",
        "flush",
        "Activations",
        "overflow",
        "flush",
    )
    rows = [
        (r["name"], effect_cell(r), *range_cells(r["weights"]), *range_cells(r["activations"]))
        for r in layers[:_LAYERS_SHOWN]
    ]
    rest = len(layers) - len(rows)
    more = [f"and {count(rest, 'milder layer')}; --report and --json list all"] if rest else []
    return table_lines(headings, rows) + more


def table_lines(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
