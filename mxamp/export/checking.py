"""Translating a graph, writing it to a scratch folder, and running that beside the original."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from mxamp._mxnet import NDArray
from mxamp.errors import AmpError
from mxamp.export import onnx_file
from mxamp.export.axes import Axes, Dimension
from mxamp.export.builder import Builder
from mxamp.export.draws import check_draw
from mxamp.export.strict import rounding_after_each_node
from mxamp.export.translation import Translation
from mxamp.graph.ir import Graph
from mxamp.graph.running import shapes_of, to_numpy
from mxamp.verify import selections
from mxamp.verify.batching import batch_on_cpu
from mxamp.verify.comparison import Batches, Comparison, OutputResult, Runner, Runs
from mxamp.verify.distributions import DrawCheck
from mxamp.verify.repeatable import with_steady_loops
from mxamp.verify.samples import Samples

import numpy


class Trial(NamedTuple):
    """A run with one dimension at its other extent."""

    dimension: Dimension
    error: float
    passed: bool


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
        self._graph, self._params = graph, params
        self._samples, self._tolerance = samples, tolerance
        self._axes = axes_of(graph, samples)
        inputs, cuts = samples.model.inputs, selections.cut(graph, detach=False)[1]
        self._whole = Translation(graph, params, inputs, self._axes)
        # The probe is the model as `Comparison` runs it: cut at each selection and each draw.
        self._probe = Translation(graph, params, inputs, self._axes, cuts) if cuts else None
        self._probe_axes = self._axes
        if (steady := with_steady_loops(graph)) is not graph:
            self._probe_axes, cuts = (
                axes_of(steady, samples),
                selections.cut(steady, detach=False)[1],
            )
            self._probe = Translation(steady, params, inputs, self._probe_axes, cuts)
        self._computes_in_float16 = any(
            dtype == "float16" and not entry.node.is_variable
            for entry, dtype in graph.infer_types().items()
        )

    def write(self, path: Path, comparison: Comparison, fixed_size: bool) -> Checked:
        """An axis on which the file fails at another size is fixed, unless it is the batch."""
        dimensions = [x for x in self._axes.dimensions if x.name == "batch" or not fixed_size]
        notes = list[str]()
        scratch = path.with_name("probe" if not path.name.startswith("probe") else "other")
        while True:
            builder = self._whole.finished(dimensions)
            files, session = written(self._whole, builder, path)
            whole = _runner(session)
            probing, probe = builder, whole
            if self._probe is not None:
                probing = self._probe.finished(self._probe_axes.dimensions)
                probe = _runner(written(self._probe, probing, scratch)[1])
            self._check_shapes(builder)
            outputs = comparison.outputs_in(whole, probe, self._tolerance)
            if self._computes_in_float16:
                strict = _strict_runner(probing, scratch.with_suffix(".strict"))
                free = whole if self._probe else strict
                as_written = comparison.outputs_in(free, strict, self._tolerance)
                outputs = [max(pair, key=itemgetter("error")) for pair in zip(outputs, as_written)]
            draws = [check_draw(*each, scratch.with_suffix(".draw")) for each in comparison.draws()]
            if _worst(outputs) > self._tolerance or not all(each["passed"] for each in draws):
                return Checked(files, builder, outputs, [], draws, notes, False)
            tried = list(filter(None, (self._try(each, whole, probe) for each in dimensions)))
            failed = [each.dimension for each in tried if not each.passed]
            is_refused = any(each.name == "batch" for each in failed)
            good = [each.dimension for each in tried if each.passed]
            if is_refused or len(good) == len(dimensions):
                if not any(each.name == "batch" for each in dimensions):
                    notes.append("The graph has its batch size built in, and so has the file.")
                return Checked(files, builder, outputs, tried, draws, notes, not is_refused)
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
        """None if MXNet itself refuses that size, or a block's code makes another graph for it."""
        model = self._samples.model
        arrays = {name: to_numpy(self._samples.batches[0][name]) for name in model.inputs}
        for name, axis in dimension.axes:
            arrays[name] = numpy.take(arrays[name], range(dimension.other), axis, mode="wrap")
        if model.holds_for is not None and not model.holds_for(arrays):
            return None
        try:
            comparison = Comparison(self._samples._replace(batches=[batch_on_cpu(model, arrays)]))
        except AmpError:
            return None
        try:
            error = _worst(comparison.outputs_in(whole, probe, self._tolerance))
        except AmpError:
            return Trial(dimension, numpy.inf, False)
        # The search saw other data. What rounding does to this is no fault of the translation.
        passed = error <= self._tolerance or (
            error - comparison.worst_error(self._graph, self._params) <= self._tolerance
        )
        return Trial(dimension, error, passed)


def axes_of(graph: Graph, samples: Samples, dynamic: bool = True) -> Axes:
    model, shapes = samples.model, shapes_of(samples.batches[0])
    return Axes(graph, {name: shapes[name] for name in model.inputs}, model.read_labels, dynamic)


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


def _strict_runner(builder: Builder, path: Path) -> Runner:
    onnx_file.write(rounding_after_each_node(builder), path)
    return _runner(onnx_file.Session(path, optimize=False))


def _runner(session: onnx_file.Session) -> Runner:
    def run(batches: Batches) -> Runs:
        return [session({name: to_numpy(x) for name, x in batch.items()}) for batch in batches]

    return run


def _worst(outputs: Sequence[OutputResult]) -> float:
    return max(each["error"] for each in outputs)
