"""`export_onnx`: write a model as ONNX, and keep the file only if onnxruntime agrees with MXNet."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from mxamp._mxnet import Block, LowDtype, NDArray, mx
from mxamp._mxnet.dtypes import FLOAT32, name_of
from mxamp._util.files import PathLike, atomic_path
from mxamp._util.messages import brief
from mxamp.casting.exclusion import Excluded
from mxamp.checkpoint.files import read_model
from mxamp.checkpoint.model import Model, Pooling, Reading, checked_reading
from mxamp.checkpoint.paths import check_outputs, locate
from mxamp.checkpoint.tracing import read_block
from mxamp.convert.block import label_names_of
from mxamp.export.builder import OPSET, Port, data_path
from mxamp.graph.ir import Graph
from mxamp.graph.running import shape_mode, to_numpy
from mxamp.graph.types import has_low_values
from mxamp.report import schema
from mxamp.report.delivery import delivered
from mxamp.report.schema import OnnxFacts, Report, Target
from mxamp.report.verdicts import conversion_verdict
from mxamp.tools.conversion import Conversion, Origin, Saved
from mxamp.tools.preparation import (
    Job,
    checked_settings,
    converter_for,
    prepared,
    size_of,
    source_of,
)
from mxamp.tools.progress import progress_bar
from mxamp.verify.data import DataArgument, SampleData, ShapesArgument, for_block, normalise_data
from mxamp.verify.samples import prepare_samples, with_integer_inputs


def export_onnx(
    model: PathLike | Block,
    params: PathLike | None = None,
    output: PathLike | None = None,
    *,
    data: DataArgument = None,
    shapes: ShapesArgument = None,
    tolerance: float | None = None,
    dtype: LowDtype | Literal["float32"] = "float16",
    exclude: Excluded = (),
    target: Target | None = None,
    report: PathLike | None = None,
    progress: bool = False,
    until: str | Iterable[str] = (),
    inference: bool = True,
    pooling: Pooling | None = None,
    integer_inputs: bool = False,
    fixed_size: bool = False,
) -> Report:
    """Write a model as an ONNX file and check that in onnxruntime, as `mxamp export` does.

    It needs the `onnx` extra. Layers that would break the tolerance stay in float32.

    Args:
        model: A symbol file, a checkpoint prefix, or a HybridBlock, which is left unchanged.
        params: The parameter file; by default that of the last epoch. After a block, the output.
        output: Required: the file to write. Past 2 GB the weights go to `{output}.data`.
        data: Preprocessed samples: an array, a .npy or .npz path, or a dict of those by input name.
        shapes: Asks for random input instead, which is weak evidence: a shape, or a dict of them.
        tolerance: The largest relative error accepted in any sample; by default 0.01, and 1e-4
            for float32.
        dtype: "float16", "bfloat16" or "float32".
        exclude: Blocks, layer names or `*` patterns that stay float32.
        target: "cpu", the default, only stores the weights in `dtype`; "gpu" computes in it.
        report: The path of an HTML page to write.
        progress: Draw a progress bar, if standard error is a terminal.
        until: Layers at which to cut the graph; they become its outputs.
        inference: Has no effect: a training graph is always exported in its deployed form.
        pooling: "valid" or "full", for the pooling layers of an old graph that state neither.
        integer_inputs: An input whose samples are integers takes their dtype in the file.
        fixed_size: Only the batch axis is dynamic, which OpenCV needs for some models.

    Returns:
        The report, which is the dict that `--json` prints. A file was written only if its
        `"passed"` is true; missing the tolerance raises nothing.

    Raises:
        ModelFileError: A model or data file is missing, damaged or another model's.
        ValueError: An operator or attribute has no translation, the samples do not fit, a setting
            is invalid, or an output would overwrite an input.
        TypeError: An argument is of the wrong kind.
        OSError: An output cannot be written.
        AmpError: onnx or onnxruntime is not installed, or it or MXNet cannot run the model.

    Example:
        >>> net = mx.gluon.nn.Dense(4, in_units=8)
        >>> net.initialize(mx.init.One())
        >>> report = mxamp.export_onnx(net, "model.onnx", data=mx.nd.ones((2, 8)))
        >>> report["passed"], report["onnx"]["inputs"]
        (True, [{'name': 'data', 'dtype': 'float32', 'shape': ['batch', 8]}])
    """
    from mxamp.export import onnx_file  # noqa: F401 (first, to say what to install)

    if isinstance(model, mx.gluon.Block):
        if params is not None and output is not None:
            raise TypeError("a block has its own parameters; give only the output")
        output = params if output is None else output
    elif not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"export_onnx takes a path or a HybridBlock, got {type(model).__name__}")
    if not isinstance(output, (str, os.PathLike)):
        raise TypeError("export_onnx needs `output`, the path of the file to write")
    if os.path.basename(output) in ("", ".", ".."):
        raise ValueError(f"the output {os.fspath(output)!r} needs a name, as in out/model.onnx")
    is_float32 = _is_float32(dtype)
    if tolerance is None:
        tolerance = 1e-4 if is_float32 else 0.01
    low: LowDtype = "float16" if dtype == "float32" or is_float32 else dtype
    settings = checked_settings(low, "cpu" if target is None else target, tolerance, exclude)
    settings = settings._replace(for_scope=False)  # an ONNX file computes as it is written
    reading = checked_reading(until, True, pooling)
    sample_data, path = normalise_data(data, shapes), Path(output)
    written = [path, data_path(path), *([] if report is None else [Path(report)])]
    with progress_bar(progress, 4) as bar:
        bar.step("reading")
        check_outputs(written, sample_data.files)
        if isinstance(model, mx.gluon.Block):
            sample_data = for_block(sample_data, model)
        subject, origin = _read(model, params, sample_data, written, reading)
        subject = _in_float32(subject)
        subject = with_integer_inputs(subject, sample_data) if integer_inputs else subject
        subject = subject.unfolded()
        _refuse_obstacles(subject, sample_data)
        with prepared(subject, sample_data, settings, bar) as job:
            save = _Saver(job, path, tolerance, fixed_size)
            conversion = Conversion("export", job, settings, bar)
            if is_float32:
                result = conversion.run_in_float32(origin, save)
            else:
                result = conversion.run(origin, save, report is not None)
    if save.facts is not None:
        result["onnx"] = save.facts
        result["notes"] += save.notes
        result["verdict"] = conversion_verdict(result)
    return delivered(result, report)


def _is_float32(dtype: object) -> bool:
    name = None
    with suppress(TypeError):
        name = name_of(dtype)
    if name not in ("float16", "bfloat16", FLOAT32):
        raise ValueError(f"dtype must be 'float16', 'bfloat16' or 'float32', got {brief(dtype)}")
    return name == FLOAT32


def _read(
    model: PathLike | Block,
    params: PathLike | None,
    data: SampleData,
    outputs: list[Path],
    reading: Reading,
) -> tuple[Model, Origin]:
    if isinstance(model, (str, os.PathLike)):
        paths = locate(model, params)
        check_outputs(outputs, paths)
        return read_model(*paths, reading), Origin(source_of(paths), size_of(paths))
    subject, _ = read_block(model, data.input_count, data.example, label_names_of(model))
    subject = subject.read_as(reading)
    size = sum(to_numpy(array).nbytes for array in subject.params.values())
    return subject, Origin({"block": model.name}, size)


def _in_float32(model: Model) -> Model:
    """A model that is in low precision already is judged against its weights, not its rounding."""
    if not has_low_values(model.graph):
        return model
    with shape_mode(model.numpy_shapes):
        converter = converter_for(model, "float16", "cpu")
        params = converter.storage.wide_arrays()
    note = "The model is in low precision already; the original here is its float32 reading."
    return replace(model, graph=converter.plain, params=params, notes=(*model.notes, note))


def _refuse_obstacles(model: Model, data: SampleData) -> None:
    """Before anything runs, and with or without samples, though those may show further ones."""
    from mxamp.export.checking import axes_of
    from mxamp.export.obstacles import obstacles, refusal
    from mxamp.export.translation import Translation

    with shape_mode(model.numpy_shapes):
        if problems := obstacles(model.graph):
            try:
                samples = prepare_samples(model, data)
            except ValueError:
                raise ValueError(refusal(model.graph, problems)) from None
            graph = samples.model.graph
            Translation(graph, {}, (), axes_of(graph, samples, dynamic=False))


class _Saver:
    def __init__(self, job: Job, path: Path, tolerance: float, fixed_size: bool) -> None:
        self._job, self._path, self._tolerance, self._fixed_size = job, path, tolerance, fixed_size
        self.facts: OnnxFacts | None = None
        self.notes: list[str] = []

    def __call__(self, graph: Graph, params: Mapping[str, NDArray]) -> Saved:
        try:
            return self._save(graph, params)
        except OSError as error:  # it names a scratch file, which means nothing to the user
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, os.fspath(self._path)) from None

    def _save(self, graph: Graph, params: Mapping[str, NDArray]) -> Saved:
        from mxamp.export.checking import Exporter

        exporter = Exporter(graph, params, self._job.samples, self._tolerance)
        # In a folder, since a model holds the name of the file with its weights.
        beside = Path(os.path.realpath(self._path)).parent
        with tempfile.TemporaryDirectory(prefix=".mxamp-", dir=beside) as folder:
            checked = exporter.write(
                Path(folder, self._path.name), self._job.comparison, self._fixed_size
            )
            self.notes = checked.notes
            self.facts = {
                "opset": OPSET,
                "inputs": list(map(_described, checked.builder.inputs)),
                "outputs": list(map(_described, checked.builder.outputs)),
                "other_sizes": [
                    {"axis": axis.name, "extent": axis.other, "error": error, "passed": passed}
                    for axis, error, passed in checked.trials
                ],
                "draws": checked.draws,
            }
            if not checked.passed:
                return Saved(checked.outputs)
            files = [self._path.with_name(each.name) for each in checked.files]
            with ExitStack() as stack:
                for scratch, file in zip(checked.files, files):
                    shutil.move(scratch, stack.enter_context(atomic_path(file)))
        return Saved(checked.outputs, list(map(str, files)), size_of(files))


def _described(port: Port) -> schema.Port:
    return {"name": port.name, "dtype": port.dtype, "shape": list(port.shape)}
