"""`migrate`: convert a checkpoint, and keep the result only if it passes on the samples."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from mxamp._mxnet import LowDtype, NDArray
from mxamp._util.files import PathLike
from mxamp.checkpoint.files import read_model, staged, write_model
from mxamp.checkpoint.model import Pooling, checked_reading
from mxamp.checkpoint.paths import check_outputs, check_replaceable, checkpoint_paths, locate
from mxamp.graph.ir import Graph
from mxamp.report.delivery import delivered
from mxamp.report.schema import Report, Target
from mxamp.tools.conversion import Conversion, Origin, Saved
from mxamp.tools.preparation import checked_settings, prepared, size_of, source_of
from mxamp.tools.progress import progress_bar
from mxamp.verify.comparison import Comparison
from mxamp.verify.data import DataArgument, ShapesArgument, normalise_data


def migrate(
    symbol: PathLike,
    params: PathLike | None = None,
    output: PathLike | None = None,
    *,
    data: DataArgument = None,
    shapes: ShapesArgument = None,
    tolerance: float = 0.01,
    dtype: LowDtype = "float16",
    exclude: Iterable[str] = (),
    target: Target | None = None,
    report: PathLike | None = None,
    progress: bool = False,
    until: str | Iterable[str] = (),
    inference: bool = False,
    pooling: Pooling | None = None,
) -> Report:
    """Convert a checkpoint to low precision and check it on samples, as `mxamp convert` does.

    Layers that would break the tolerance are found and kept in float32.

    Args:
        symbol: The symbol file, or a checkpoint prefix.
        params: The parameter file; by default that of the last epoch.
        output: Required. The model goes to `{output}-symbol.json` and `{output}-0000.params`.
        data: Preprocessed samples: an array, a .npy or .npz path, or a dict of those by input name.
        shapes: Asks for random input instead, which is weak evidence: a shape, or a dict of them.
        tolerance: The largest relative error accepted in any sample.
        dtype: "float16" or "bfloat16".
        exclude: Layer names or `*` patterns that stay float32.
        target: "gpu" computes in float16; "cpu" only stores the weights in it. The default is
            "gpu". bfloat16 is for "cpu", and is checked as it runs in `autocast("bfloat16")` too.
        report: The path of an HTML page to write.
        progress: Draw a progress bar, if standard error is a terminal.
        until: Layers at which to cut the graph; they become its outputs.
        inference: Turn a training graph into its deployed form, without losses and labels.
        pooling: "valid" or "full", for the pooling layers of an old graph that state neither.

    Returns:
        The report, which is the dict that `--json` prints. A model was written only if its
        `"passed"` is true; missing the tolerance raises nothing.

    Raises:
        ModelFileError: A model or data file is missing, damaged or another model's.
        ValueError: The samples do not fit, a setting is invalid, the model is float64, or an
            output would overwrite an input.
        TypeError: An argument is of the wrong kind.
        OSError: An output cannot be written.
        AmpError: MXNet cannot run the model, or an output of the original is nowhere finite.

    Example:
        >>> net = mx.gluon.nn.Dense(4, in_units=8)
        >>> net.initialize(mx.init.One())
        >>> net.hybridize()
        >>> x = mx.nd.ones((2, 8))
        >>> expected = net(x)
        >>> net.export("model")
        >>> report = mxamp.migrate("model", output="model16", data=x)
        >>> report["passed"], report["files"]
        (True, ['model16-symbol.json', 'model16-0000.params'])
    """
    if output is None:
        raise TypeError("migrate needs `output`, the prefix of the files to write")
    if not os.path.basename(output):
        raise ValueError(f"the output {os.fspath(output)!r} needs a name, as in out/model")
    settings = checked_settings(dtype, target, tolerance, exclude)
    reading = checked_reading(until, inference, pooling)
    sample_data = normalise_data(data, shapes)
    sources, destinations = locate(symbol, params), checkpoint_paths(output)
    pages = [] if report is None else [Path(report)]
    check_outputs([*destinations, *pages], [*sources, *sample_data.files])
    check_replaceable(output)
    with progress_bar(progress, 4) as bar:
        bar.step("reading")
        with prepared(read_model(*sources, reading), sample_data, settings, bar) as job:
            save = partial(_save, job.comparison, settings.tolerance, destinations)
            origin = Origin(source_of(sources), size_of(sources))
            result = Conversion("convert", job, settings, bar).run(origin, save, bool(pages))
    return delivered(result, report)


class _Rejected(Exception):
    """Leaves the staging of files without keeping them."""


def _save(
    comparison: Comparison,
    tolerance: float,
    destinations: tuple[Path, Path],
    graph: Graph,
    arrays: Mapping[str, NDArray],
) -> Saved:
    """Write the files, compare what is read back, and keep them if that passes."""
    with suppress(_Rejected), staged(*destinations) as scratch:
        write_model(graph, arrays, *scratch)
        reloaded = read_model(*scratch)
        outputs = comparison.outputs(reloaded.graph, reloaded.params)
        if max(each["error"] for each in outputs) > tolerance:
            raise _Rejected
        return Saved(outputs, list(map(str, destinations)), size_of(scratch))
    return Saved(outputs)
