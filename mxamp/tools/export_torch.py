"""`export_torch`: write a model as PyTorch source, and keep it only if it trains as in MXNet."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from mxamp._mxnet import Block, NDArray
from mxamp._util.files import PathLike, atomic_path
from mxamp._util.messages import brief, some
from mxamp.casting.exclusion import Excluded
from mxamp.checkpoint.model import Model, Pooling, checked_reading
from mxamp.checkpoint.paths import check_outputs
from mxamp.graph.ir import Graph
from mxamp.report.delivery import delivered
from mxamp.report.schema import Report, Target, TorchFacts, size_checks
from mxamp.report.verdicts import conversion_verdict
from mxamp.tools.conversion import Conversion, Saved
from mxamp.tools.export_reading import output_path, read_for_export, refuse_obstacles
from mxamp.tools.preparation import Job, checked_settings, prepared, size_of
from mxamp.tools.progress import progress_bar
from mxamp.verify.data import DataArgument, ShapesArgument, normalise_data

if TYPE_CHECKING:
    from mxamp.export.torch.process import PyTorch


def export_torch(
    model: PathLike | Block,
    params: PathLike | None = None,
    output: PathLike | None = None,
    *,
    data: DataArgument = None,
    shapes: ShapesArgument = None,
    tolerance: float | None = None,
    dtype: Literal["float32"] = "float32",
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
    """Write a model as a trainable PyTorch module, as `mxamp export --to torch` does.

    It needs the `torch` extra, here or in the Python that `MXAMP_TORCH_PYTHON` names. Outputs and
    gradients are compared with MXNet's first.

    Args:
        model: A symbol file, a checkpoint prefix, an archive, or a HybridBlock, which is left
            unchanged.
        params: The parameter file; by default that of the last epoch. After a block, the output.
        output: Required: the folder for `model.py` and `model.safetensors`. It is made if need be.
        data: Preprocessed samples: an array, a .npy or .npz path, or a dict of those by input name.
        shapes: Asks for random input instead, which is weak evidence: a shape, or a dict of them.
        tolerance: The largest relative error accepted in any sample or gradient; by default 1e-4.
        dtype: Only "float32". Use `torch.autocast` on the result.
        exclude: Has no effect, since every layer is float32.
        target: Has no effect: the module runs on any device.
        report: The path of an HTML page to write.
        progress: Draw a progress bar, if standard error is a terminal.
        until: Layers at which to cut the graph; they become its outputs.
        inference: Has no effect: the module returns predictions, and leaves the loss to you.
        pooling: "valid" or "full", for the pooling layers of an old graph that state neither.
        integer_inputs: An input whose samples are integers takes their dtype.
        fixed_size: Only the batch axis is free, and `forward` refuses other sizes.

    Returns:
        The report, which is the dict that `--json` prints. Files were written only if its
        `"passed"` is true; missing the tolerance raises nothing.

    Raises:
        ModelFileError: A model or data file is missing, damaged or another model's.
        ValueError: An operator or attribute has no translation, the samples do not fit, a setting
            is invalid, or the folder holds a `model.py` that would be lost.
        TypeError: An argument is of the wrong kind.
        OSError: An output cannot be written.
        AmpError: PyTorch or safetensors is not installed, or it or MXNet cannot run the model.

    Example:
        >>> net = mx.gluon.nn.Dense(4, in_units=8)
        >>> net.initialize(mx.init.Xavier())
        >>> x = mx.nd.random.normal(shape=(2, 8))
        >>> mxamp.export_torch(net, "ported", data=x)["files"]  # doctest: +SKIP
        ['ported/model.py', 'ported/model.safetensors']
    """
    # Only here, to keep `import mxamp` quick.
    from mxamp.export.torch.checking import FILES, is_edited
    from mxamp.export.torch.process import started_pytorch
    from mxamp.export.torch.scopes import with_block_scopes
    from mxamp.export.torch.translation import torch_obstacles, translated

    folder = output_path("export_torch", model, params, output)
    if not (isinstance(dtype, str) and dtype == "float32"):
        raise ValueError(
            f"a PyTorch module is written in float32, not {brief(dtype)}; use torch.autocast"
        )
    tolerance = 1e-4 if tolerance is None else tolerance
    settings = checked_settings("float16", target, tolerance, exclude)._replace(target="cpu")
    reading, sample_data = checked_reading(until, True, pooling), normalise_data(data, shapes)
    if folder.exists() and not folder.is_dir():
        raise ValueError(
            f"cannot write into {folder}: it is a file, and --to torch writes a folder"
        )
    files = [folder / name for name in FILES]
    if is_edited(folder):
        raise ValueError(
            f"{files[0]} is not as mxamp wrote it, and would be lost; remove it, or choose "
            "another folder"
        )
    written = [
        *(files if folder.exists() else [folder]),
        *([] if report is None else [Path(report)]),
    ]
    check_outputs(written, sample_data.files)
    with progress_bar(progress, 4) as bar, started_pytorch() as pytorch:
        bar.step("reading")
        subject, sample_data, origin = read_for_export(
            model, params, sample_data, written, reading, integer_inputs, with_block_scopes
        )
        refuse_obstacles(subject, sample_data, torch_obstacles, translated, "PyTorch")
        with prepared(subject, sample_data, settings, bar) as job:
            save = _Saver(pytorch, job, files, tolerance, fixed_size)
            result = Conversion("export", job, settings, bar).run_in_float32(origin, save)
    assert save.facts is not None
    result["torch"] = save.facts
    result["notes"] += save.notes
    result["verdict"] = conversion_verdict(result)
    return delivered(result, report)


def _rates(model: Model) -> dict[str, float]:
    """The factor on the learning rate of each parameter. A saved graph does not show `grad_req`."""
    if model.block is not None:
        params = model.block.collect_params().items()
        rates = {name: each.lr_mult * (each.grad_req != "null") for name, each in params}
        return {name: rates.get(name, 0) for name in model.params}  # its code made the others
    return {node.name: float(node.attrs.get("__lr_mult__", 1)) for node in model.graph.variables}


class _Saver:
    def __init__(
        self, pytorch: PyTorch, job: Job, files: list[Path], tolerance: float, fixed_size: bool
    ) -> None:
        self._pytorch, self._job, self._files = pytorch, job, files
        self._tolerance, self._fixed_size = tolerance, fixed_size
        self.facts: TorchFacts | None = None
        self.notes: list[str] = []

    def __call__(self, graph: Graph, params: Mapping[str, NDArray]) -> Saved:
        from mxamp.export.torch.checking import write_checked

        samples, scratch = self._job.samples, self._pytorch.folder / "model"
        scratch.mkdir()
        rates = _rates(samples.model)
        frozen = {name for name, rate in rates.items() if rate == 0}
        checked = write_checked(
            self._pytorch,
            scratch,
            graph,
            params,
            frozen,
            samples,
            self._job.comparison,
            self._tolerance,
            self._fixed_size,
        )
        dtypes = samples.model.input_dtypes
        self.facts = {
            "version": checked.version,
            "inputs": [
                {"name": k, "dtype": dtypes[k], "shape": v} for k, v in checked.inputs.items()
            ],
            "other_sizes": size_checks(checked.trials),
            "draws": checked.draws,
            "parameters": checked.parameters,
            "gradient_tolerance": checked.gradient_tolerance,
        }
        trained = (each for each in checked.parameters if each["trainable"])
        if scaled := [x["name"] for x in trained if rates.get(str(x["source"]), 1) != 1]:
            self.notes.append(
                f"MXNet scales the learning rate of {some(scaled)} by its lr_mult. In PyTorch, "
                "that takes a parameter group of the optimizer."
            )
        self.notes += [
            f"The axis {axis.name!r} is fixed, since PyTorch differs at {axis.other}."
            for axis, _, passed in checked.trials
            if checked.passed and not passed
        ]
        if not checked.passed:
            return Saved(checked.outputs)
        self._put_in_place(scratch)
        return Saved(checked.outputs, list(map(str, self._files)), size_of(self._files))

    def _put_in_place(self, scratch: Path) -> None:
        folder = self._files[0].parent
        is_new = not folder.exists()
        folder.mkdir(exist_ok=True)
        try:
            with ExitStack() as stack:
                for file in self._files:
                    shutil.copyfile(scratch / file.name, stack.enter_context(atomic_path(file)))
        finally:
            if is_new and not os.listdir(folder):
                folder.rmdir()
