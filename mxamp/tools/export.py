"""`export_onnx`: write a model as ONNX, and keep the file only if onnxruntime agrees with MXNet."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Literal

from mxamp._mxnet import Block, LowDtype, NDArray
from mxamp._mxnet.dtypes import FLOAT32, name_of
from mxamp._util.files import PathLike, atomic_path
from mxamp._util.messages import brief
from mxamp.casting.exclusion import Excluded
from mxamp.checkpoint.model import Model, Pooling, checked_reading
from mxamp.export.builder import OPSET, Port, data_path
from mxamp.graph.ir import Graph
from mxamp.report import schema
from mxamp.report.building import kept_layers
from mxamp.report.delivery import delivered
from mxamp.report.schema import OnnxFacts, Report, Target, size_checks
from mxamp.report.verdicts import conversion_verdict
from mxamp.tools.conversion import Conversion, Origin, Saved
from mxamp.tools.export_reading import output_path, read_for_export, refuse_obstacles
from mxamp.tools.preparation import (
    Job,
    checked_settings,
    prepared,
    size_of,
)
from mxamp.tools.progress import ProgressBar, progress_bar
from mxamp.verify.data import DataArgument, SampleData, ShapesArgument, normalise_data
from mxamp.verify.layer_ranges import measure_ranges

if TYPE_CHECKING:
    from mxamp.export.onnx.checking import Checked, Exporter

_TOLERANCES = {"float16": 0.01, "bfloat16": 0.01, FLOAT32: 1e-4, "int8": 0.1}
_HIDDEN_WEIGHTS = (
    "Other tools' quantizers skip weights that are not float32. For int8, use --dtype int8, or "
    "give them a file from --dtype float32."
)


def export_onnx(
    model: PathLike | Block,
    params: PathLike | None = None,
    output: PathLike | None = None,
    *,
    data: DataArgument = None,
    shapes: ShapesArgument = None,
    tolerance: float | None = None,
    dtype: LowDtype | Literal["float32", "int8"] = "float16",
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
        model: A symbol file, a checkpoint prefix, an archive, or a HybridBlock, which is left
            unchanged.
        params: The parameter file; by default that of the last epoch. After a block, the output.
        output: Required: the file to write. Past 2 GB the weights go to `{output}.data`.
        data: Preprocessed samples: an array, a .npy or .npz path, or a dict of those by input name.
        shapes: Asks for random input instead, which is weak evidence: a shape, or a dict of them.
        tolerance: The largest relative error accepted in any sample; by default 0.01, 1e-4 for
            float32, and 0.1 for int8.
        dtype: "float16", "bfloat16", "float32" or "int8".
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
    from mxamp.export.onnx import onnx_file  # noqa: F401 (first, to say what to install)

    path = output_path("export_onnx", model, params, output)
    name = _dtype_name(dtype)
    tolerance = _TOLERANCES[name] if tolerance is None else tolerance
    if name == "int8" and target == "gpu":
        raise ValueError("an int8 file is for onnxruntime on a CPU; leave out the target")
    low: LowDtype = "bfloat16" if name == "bfloat16" else "float16"
    settings = checked_settings(low, "cpu" if target is None else target, tolerance, exclude)
    settings = settings._replace(for_scope=False)  # an ONNX file computes as it is written
    reading = checked_reading(until, True, pooling)
    sample_data = normalise_data(data, shapes)
    written = [path, data_path(path), *([] if report is None else [Path(report)])]
    with progress_bar(progress, 4) as bar:
        bar.step("reading")
        subject, sample_data, origin = read_for_export(
            model, params, sample_data, written, reading, integer_inputs
        )
        _refuse_obstacles(subject, sample_data)
        with prepared(subject, sample_data, settings, bar) as job:
            save = _Saver(job, path, tolerance, fixed_size)
            conversion = Conversion("export", job, settings, bar)
            if name == "int8":
                result = _in_int8(conversion, origin, save, job, tolerance, bar)
            elif name == FLOAT32:
                result = conversion.run_in_float32(origin, save)
            else:
                result = conversion.run(origin, save, report is not None)
    if save.facts is not None:
        result["onnx"] = save.facts
        result["notes"] += save.notes
        result["notes"] += [_HIDDEN_WEIGHTS] * (result["passed"] and name == low)
        result["verdict"] = conversion_verdict(result)
    return delivered(result, report)


def _dtype_name(dtype: object) -> str:
    name = None
    with suppress(TypeError):
        name = name_of(dtype)
    if name not in _TOLERANCES:
        raise ValueError(
            f"dtype must be 'float16', 'bfloat16', 'float32' or 'int8', got {brief(dtype)}"
        )
    return name


def _in_int8(
    conversion: Conversion,
    origin: Origin,
    save: _Saver,
    job: Job,
    tolerance: float,
    bar: ProgressBar,
) -> Report:
    """The float32 file is written and checked first, and then quantized."""
    from mxamp.export.onnx.int8.checking import Quantized, quantized

    found: list[Quantized] = []

    def on_run() -> None:
        bar.expect(1)
        bar.step("quantizing")

    def refine(exporter: Exporter, plain: Checked) -> Checked:
        samples, converter, excluded, comparison = job
        ranges = partial(measure_ranges, converter, samples)
        found.append(
            quantized(exporter, plain, samples, comparison, excluded, ranges, tolerance, on_run)
        )
        return found[0].checked

    save.refine = refine
    report = conversion.run_in_float32(origin, save)
    for result in found:
        low, wide = result.milliseconds or (None, None)
        report["dtype"], report["layer_count"], report["runs"] = (
            "int8",
            result.layer_count,
            result.runs,
        )
        report["float32_layers"] = kept_layers(result.kept)
        report["int8"] = {
            "method": result.method,
            "calibration_samples": result.calibrated_on,
            "judged_samples": result.judged_on,
            "is_held_out": result.is_held_out,
            "milliseconds": low,
            "float32_milliseconds": wide,
            "float32_bytes": result.float32_bytes,
        }
    return report


def _refuse_obstacles(model: Model, data: SampleData) -> None:
    from mxamp.export.obstacles import obstacles
    from mxamp.export.translation import Translation

    refuse_obstacles(model, data, obstacles, Translation, "ONNX")


class _Saver:
    def __init__(self, job: Job, path: Path, tolerance: float, fixed_size: bool) -> None:
        self._job, self._path, self._tolerance, self._fixed_size = job, path, tolerance, fixed_size
        self.facts: OnnxFacts | None = None
        self.notes: list[str] = []
        # What becomes of a file that has passed, before it is put in place.
        self.refine: Callable[[Exporter, Checked], Checked] = lambda _, checked: checked

    def __call__(self, graph: Graph, params: Mapping[str, NDArray]) -> Saved:
        try:
            return self._save(graph, params)
        except OSError as error:  # it names a scratch file, which means nothing to the user
            if error.errno is None:
                raise
            raise OSError(error.errno, error.strerror, os.fspath(self._path)) from None

    def _save(self, graph: Graph, params: Mapping[str, NDArray]) -> Saved:
        from mxamp.export.onnx.checking import Exporter

        exporter = Exporter(graph, params, self._job.samples, self._tolerance)
        # In a folder, since a model holds the name of the file with its weights.
        beside = Path(os.path.realpath(self._path)).parent
        with tempfile.TemporaryDirectory(prefix=".mxamp-", dir=beside) as folder:
            checked = exporter.write(
                Path(folder, self._path.name), self._job.comparison, self._fixed_size
            )
            checked = self.refine(exporter, checked) if checked.passed else checked
            self.notes = checked.notes
            self.facts = {
                "opset": OPSET,
                "inputs": list(map(_described, checked.builder.inputs)),
                "outputs": list(map(_described, checked.builder.outputs)),
                "other_sizes": size_checks(checked.trials),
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
