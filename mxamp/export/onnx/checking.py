"""Translating a graph, writing it to a scratch folder, and running that beside the original."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from mxamp._mxnet import NDArray
from mxamp.errors import AmpError
from mxamp.export.axes import Axes, Dimension
from mxamp.export.builder import Builder
from mxamp.export.draws import check_draw
from mxamp.export.onnx import onnx_file
from mxamp.export.onnx.strict import rounding_after_each_node
from mxamp.export.translation import Translation
from mxamp.export.trials import Trial, axes_of, tried, worst
from mxamp.graph.ir import Graph
from mxamp.graph.running import to_numpy
from mxamp.verify import selections
from mxamp.verify.comparison import Batches, Comparison, OutputResult, Runner, Runs
from mxamp.verify.distributions import Draw, DrawCheck
from mxamp.verify.repeatable import with_steady_loops
from mxamp.verify.samples import Samples

import numpy


class Checked(NamedTuple):
    files: list[Path]
    builder: Builder
    outputs: list[OutputResult]
    trials: list[Trial]
    draws: list[DrawCheck]
    notes: list[str]
    passed: bool


class Exporter:
    """`graph` and `params` are the model of `samples`, perhaps converted."""

    def __init__(
        self, graph: Graph, params: Mapping[str, NDArray], samples: Samples, tolerance: float
    ) -> None:
        self.graph, self._params = graph, params
        self._samples, self._tolerance = samples, tolerance
        self.axes = axes_of(graph, samples)
        inputs, cuts = samples.model.inputs, selections.cut(graph, detach=False)[1]
        self._whole = Translation(graph, params, inputs, self.axes)
        # The probe is the model as `Comparison` runs it: cut at each selection and each draw.
        self._probe = Translation(graph, params, inputs, self.axes, cuts) if cuts else None
        self._probe_axes = self.axes
        if (steady := with_steady_loops(graph)) is not graph:
            self._probe_axes, cuts = (
                axes_of(steady, samples),
                selections.cut(steady, detach=False)[1],
            )
            self._probe = Translation(steady, params, inputs, self._probe_axes, cuts)
        self.written_files: list[tuple[Path, Translation]] = []  # the model, and any probe
        self._computes_in_float16 = any(
            dtype == "float16" and not entry.node.is_variable
            for entry, dtype in graph.infer_types().items()
        )

    def write(self, path: Path, comparison: Comparison, fixed_size: bool) -> Checked:
        """An axis on which the file fails at another size is fixed, unless it is the batch."""
        dimensions = [x for x in self.axes.dimensions if x.name == "batch" or not fixed_size]
        notes = list[str]()
        scratch = path.with_name("probe" if not path.name.startswith("probe") else "other")
        while True:
            builder = self._whole.finished(dimensions)
            files, session = written(self._whole, builder, path)
            whole = runner(session)
            probing, probe = builder, whole
            self.written_files = [(path, self._whole)]
            if self._probe is not None:
                probing = self._probe.finished(self._probe_axes.dimensions)
                probe = runner(written(self._probe, probing, scratch)[1])
                self.written_files.append((scratch, self._probe))
            self._check_shapes(builder)
            outputs = comparison.outputs_in(whole, probe, self._tolerance)
            if self._computes_in_float16:
                strict = _strict_runner(probing, scratch.with_suffix(".strict"))
                free = whole if self._probe else strict
                as_written = comparison.outputs_in(free, strict, self._tolerance)
                outputs = [max(pair, key=itemgetter("error")) for pair in zip(outputs, as_written)]
            drawing = partial(_drawing, scratch.with_suffix(".draw"))
            draws = [check_draw(*each, drawing) for each in comparison.draws()]
            if worst(outputs) > self._tolerance or not all(each["passed"] for each in draws):
                return Checked(files, builder, outputs, [], draws, notes, False)
            trials = list(filter(None, (self._try(each, whole, probe) for each in dimensions)))
            failed = [each.dimension for each in trials if not each.passed]
            is_refused = any(each.name == "batch" for each in failed)
            good = [each.dimension for each in trials if each.passed]
            if is_refused or len(good) == len(dimensions):
                if not any(each.name == "batch" for each in dimensions):
                    notes.append("The graph has its batch size built in, and so has the file.")
                return Checked(files, builder, outputs, trials, draws, notes, not is_refused)
            notes += [
                f"The axis {each.name!r} is fixed, since onnxruntime differs at {each.other}."
                for each in failed
            ]
            dimensions = good

    def _check_shapes(self, builder: Builder) -> None:
        """Data files may differ in size where the file cannot."""
        for batch in self._samples.batches:
            for name, _, shape in builder.inputs:
                given = batch[name].shape
                if any(a != b for a, b in zip(shape, given) if isinstance(a, int)):
                    raise ValueError(
                        f"the samples for {name!r} differ in shape, {given} against "
                        f"{self._samples.batches[0][name].shape}, on an axis that cannot be "
                        "dynamic in this graph; give samples of one shape"
                    )

    def _try(self, dimension: Dimension, whole: Runner, probe: Runner) -> Trial | None:
        def rounding(comparison: Comparison) -> float:
            return comparison.worst_error(self.graph, self._params)

        return tried(self._samples, dimension, whole, probe, self._tolerance, rounding)


def written(
    translation: Translation, builder: Builder, path: Path
) -> tuple[list[Path], onnx_file.Session]:
    """A node that onnx or onnxruntime refuses, as for its dtype, is reported as its layer."""
    try:
        return onnx_file.write(builder, path), onnx_file.Session(path)
    except AmpError as error:
        if refusal := translation.explanation(str(error)):
            raise ValueError(refusal) from error
        raise


def _drawing(path: Path, graph: Graph, inputs: dict[str, numpy.ndarray], axes: Axes) -> Draw:
    onnx_file.write(Translation(graph, {}, list(inputs), axes).finished(), path)
    return partial(onnx_file.Session(path), inputs)


def _strict_runner(builder: Builder, path: Path) -> Runner:
    onnx_file.write(rounding_after_each_node(builder), path)
    return runner(onnx_file.Session(path, optimize=False))


def runner(session: onnx_file.Session) -> Runner:
    def run(batches: Batches) -> Runs:
        return [session({name: to_numpy(x) for name, x in batch.items()}) for batch in batches]

    return run
