"""The keys of a report. At run time it is a plain dict; later releases may add keys."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, TypedDict

from mxamp.export.trials import ParameterCheck, Trial
from mxamp.numerics.ranges import RangeSummary
from mxamp.verify.comparison import OutputResult
from mxamp.verify.distributions import DrawCheck
from mxamp.verify.search import Cause

REPORT_FORMAT = 1

Command = Literal["convert", "audit", "export"]
Target = Literal["gpu", "cpu"]


class KeptLayer(TypedDict):
    name: str
    cause: Cause
    reason: str


class _EveryLayerRow(TypedDict):
    name: str
    op: str
    precision: str
    weights: RangeSummary | None
    inputs: RangeSummary | None
    activations: RangeSummary | None
    overflowing_parameters: list[str]
    effect: float | None  # measured by `audit` only


class LayerRow(_EveryLayerRow, total=False):
    # From `audit`.
    measured_in_group_of: int
    # From `audit` with a loss.
    weight_gradients: RangeSummary | None
    activation_gradients: RangeSummary | None


class Port(TypedDict):
    name: str
    dtype: str
    shape: list[int | str]  # a dynamic axis has a name


class SizeCheck(TypedDict):
    """A run with one dynamic axis at another extent than in the samples."""

    axis: str
    extent: int
    error: float
    passed: bool


def size_checks(trials: Iterable[Trial]) -> list[SizeCheck]:
    return [
        {"axis": axis.name, "extent": axis.other, "error": error, "passed": passed}
        for axis, error, passed in trials
    ]


class OnnxFacts(TypedDict):
    opset: int
    inputs: list[Port]
    outputs: list[Port]
    other_sizes: list[SizeCheck]
    draws: list[DrawCheck]


class Int8Facts(TypedDict):
    method: Literal["static", "dynamic"]
    calibration_samples: int
    judged_samples: int
    is_held_out: bool  # whether none of the judged samples set a range
    milliseconds: float | None  # for one sample, measured here
    float32_milliseconds: float | None
    float32_bytes: int


class TorchFacts(TypedDict):
    version: str  # of the PyTorch that ran the check
    inputs: list[Port]
    other_sizes: list[SizeCheck]
    draws: list[DrawCheck]
    parameters: list[ParameterCheck]
    gradient_tolerance: float


class Inspection(TypedDict):
    """What `mxamp inspect` prints."""

    format_version: int
    mxamp_version: str
    command: Literal["inspect"]
    source: dict[str, str]
    mxnet_version: str  # that saved the graph
    inputs: list[str]
    states: list[str]
    labels: list[str]
    outputs: list[str]
    layers: list[dict[str, str]]  # the name and operator of each, in order
    parameters: dict[str, int] | None  # the number of values in each dtype
    bytes: int
    convert_obstacles: list[str]
    export_obstacles: list[str]
    notes: list[str]


class _EveryReport(TypedDict):
    format_version: int
    mxamp_version: str
    command: Command
    passed: bool
    verdict: str
    source: dict[str, str]
    dtype: str
    target: Target
    tolerance: float
    samples: int
    batch_shapes: dict[str, list[int]]
    random_input: bool
    lack_of_evidence: str | None  # why the samples prove nothing
    notes: list[str]
    worst_error: float
    outputs: list[OutputResult]


class Report(_EveryReport, total=False):
    # From `migrate` and the exports.
    float32_layers: list[KeptLayer]
    layer_count: int
    runs: int
    files: list[str]
    original_bytes: int
    converted_bytes: int | None
    size_ratio: float | None
    # From `export_onnx`, once a file has been checked.
    onnx: OnnxFacts
    int8: Int8Facts
    # From `export_torch`.
    torch: TorchFacts
    # From `audit`.
    train_mode: bool
    # From `audit`, and from `migrate` when it writes a page.
    layers: list[LayerRow]
    # From `audit` with a loss.
    recommended_loss_scale: float
    gradients: RangeSummary | None
    flush_share_at_recommended_scale: float
