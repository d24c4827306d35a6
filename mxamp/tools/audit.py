"""`audit`: what low precision would do to each layer of a model. It writes no model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Callable, Union, cast

from mxamp._mxnet import Block, LowDtype, NDArray, containers, mx
from mxamp._util.files import PathLike
from mxamp._util.messages import some
from mxamp.casting.exclusion import Excluded
from mxamp.checkpoint.files import read_model
from mxamp.checkpoint.model import Model, Pooling, Reading, checked_reading
from mxamp.checkpoint.paths import check_outputs, locate
from mxamp.checkpoint.tracing import AnyArray, read_block
from mxamp.convert.block import label_names_of
from mxamp.convert.converter import Converter
from mxamp.graph.ir import Graph
from mxamp.report.building import layer_rows, new_report, overflow_share
from mxamp.report.delivery import delivered
from mxamp.report.schema import LayerRow, Report, Target
from mxamp.report.verdicts import audit_verdict
from mxamp.tools.preparation import Job, checked_settings, prepared, source_of
from mxamp.tools.progress import ProgressBar, progress_bar
from mxamp.verify.data import DataArgument, SampleData, ShapesArgument, for_block, normalise_data
from mxamp.verify.gradients import BoundLoss, Losses, bind_loss, measure_gradients, scale_advice
from mxamp.verify.layer_effects import MAX_RUNS, Effect, measure_effects
from mxamp.verify.layer_ranges import measure_ranges
from mxamp.verify.samples import Samples

Labels = Union[AnyArray, tuple[AnyArray, ...]]


def audit(
    model: PathLike | Block,
    params: DataArgument = None,
    *,
    data: DataArgument = None,
    shapes: ShapesArgument = None,
    loss: Callable[..., Losses] | None = None,
    label: Labels | None = None,
    tolerance: float = 0.01,
    dtype: LowDtype = "float16",
    exclude: Excluded = (),
    target: Target | None = None,
    report: PathLike | None = None,
    progress: bool = False,
    until: str | Iterable[str] = (),
    inference: bool = False,
    pooling: Pooling | None = None,
) -> Report:
    """Measure what low precision would do to each layer of a model, as `mxamp audit` does.

    Args:
        model: A symbol file, a checkpoint prefix, or a Gluon block, whose values stay unchanged.
        params: The parameter file; by default that of the last epoch. After a block, the data.
        data: Preprocessed samples: an array, a .npy or .npz path, or a dict of those by input name.
        shapes: Asks for random input instead, which is weak evidence: a shape, or a dict of them.
        loss: Called as `loss(output, label)`, or without a label as `loss(output)`. With it, the
            model runs in train mode, and the gradients of one batch are measured too.
        label: An array or a tuple of arrays. For a block with a Gluon loss, it may instead be the
            last item of `data`.
        tolerance: The largest relative error accepted in any sample.
        dtype: "float16" or "bfloat16".
        exclude: Blocks, layer names or `*` patterns that stay float32.
        target: "gpu" computes in float16; "cpu" only stores the weights in it. The default is
            "gpu". bfloat16 is for "cpu", and is judged as it runs in `autocast("bfloat16")` too.
        report: The path of an HTML page to write.
        progress: Draw a progress bar, if standard error is a terminal.
        until: Layers at which to cut the graph; they become its outputs.
        inference: Turn a training graph into its deployed form, without losses and labels.
        pooling: "valid" or "full", for the pooling layers of an old graph that state neither.

    Returns:
        The report, which is the dict that `--json` prints, with its `"layers"` worst first. With
        `loss` it has a `"recommended_loss_scale"`.

    Raises:
        ModelFileError: A model or data file is missing, damaged or another model's.
        ValueError: The samples do not fit, a setting is invalid, the model is float64, or an
            output would overwrite an input.
        TypeError: An argument is of the wrong kind.
        OSError: An output cannot be written.
        AmpError: MXNet cannot run the model, or an output of the original is nowhere finite.

    Example:
        >>> net = mx.gluon.nn.Dense(4, in_units=8, prefix="fc_")
        >>> net.initialize(mx.init.One())
        >>> mxamp.audit(net, data=mx.nd.ones((2, 8)))["passed"]
        True
        >>> report = mxamp.audit(net, data=mx.nd.full((2, 8), 10000))  # the sums pass 65504
        >>> report["passed"], report["layers"][0]["name"]
        (False, 'fc_fwd')
    """
    settings = checked_settings(dtype, target, tolerance, exclude)
    reading = checked_reading(until, inference, pooling)
    if loss is None and label is not None:
        raise ValueError("a label is of use only with a loss")
    if loss is not None and not callable(loss):
        raise TypeError(f"the loss must be a function or a Gluon loss, got {type(loss).__name__}")
    if isinstance(model, mx.gluon.Block):
        data = params if data is None else data  # audit(net, x)
        if isinstance(loss, mx.gluon.loss.Loss) and label is None:
            data, label = _split_label(data)
    elif not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"audit takes a path or a Gluon block, got {type(model).__name__}")
    sample_data = normalise_data(data, shapes)
    labels = () if label is None else label if isinstance(label, tuple) else (label,)
    pages = [] if report is None else [Path(report)]
    with progress_bar(progress, 4) as bar:
        bar.step("reading")
        check_outputs(pages, sample_data.files)
        if isinstance(model, mx.gluon.Block):
            sample_data = for_block(sample_data, model)
        source, subject, nesting = _read(model, params, sample_data, pages, reading)
        loss_of = None if loss is None else bind_loss(loss, labels, nesting)
        training = loss is not None
        with prepared(subject, sample_data, settings, bar, not training, training) as job:
            result = _audit_layers(job, source, settings.tolerance, bar, training)
            if loss_of is not None:
                bar.step("measuring gradients")
                _add_gradients(result, job.converter, job.samples, loss_of)
    return delivered(result, report)


def _split_label(data: DataArgument) -> tuple[DataArgument, Labels]:
    if not isinstance(data, (list, tuple)) or len(data) < 2:
        raise ValueError("this loss needs a label: pass label=..., or data=(x, y)")
    return list(data[:-1]), data[-1]


def _read(
    model: PathLike | Block,
    params: DataArgument,
    data: SampleData,
    outputs: Sequence[Path],
    reading: Reading,
) -> tuple[dict[str, str], Model, containers.Nesting]:
    """The report's `source`, the model, and how that nests its outputs."""
    if isinstance(model, (str, os.PathLike)):
        paths = locate(model, cast("PathLike | None", params))
        check_outputs(outputs, paths)
        subject = read_model(*paths, reading)
        heads = len(subject.graph.heads)
        return source_of(paths), subject, 0 if heads == 1 else [0] * heads
    subject, nesting = read_block(model, data.input_count, data.example, label_names_of(model))
    names = [head.node.name for head in subject.graph.heads]
    subject = subject.read_as(reading)
    if names != [head.node.name for head in subject.graph.heads]:
        nesting = 0 if len(subject.graph.heads) == 1 else [0] * len(subject.graph.heads)
    return {"block": model.name}, subject, nesting


def _audit_layers(
    job: Job, source: dict[str, str], tolerance: float, bar: ProgressBar, training: bool
) -> Report:
    samples, converter, excluded, comparison = job
    layers = [name for name in converter.convertible() if name not in excluded]
    bar.expect(2 + min(len(layers), MAX_RUNS))
    # Keeping a loop in float32 would keep the layer inside it that is being measured.
    loops = [node.name for node in converter.plain.all_nodes() if node.subgraphs]

    def with_only(low: Sequence[str]) -> tuple[Graph, dict[str, NDArray]]:
        bar.step("converting layer by layer")
        result = converter.convert(excluded.union(set(layers).difference(low, loops)))
        return result.graph, converter.storage.arrays(result.dtypes)

    outputs = comparison.outputs(*with_only(layers))
    bar.step("measuring ranges")
    rows = layer_rows(converter, measure_ranges(converter, samples, training), excluded)
    effects = measure_effects(layers, lambda low: comparison.worst_error(*with_only(low)))
    for row in rows:
        row["effect"], row["measured_in_group_of"] = effects.get(row["name"], Effect(0.0, 1))

    def harm(row: LayerRow) -> tuple[float, bool, float]:
        effect, overflows = row["effect"] or 0.0, overflow_share(row) > 0
        return effect if effect > tolerance else 0, overflows, effect / row["measured_in_group_of"]

    report = new_report("audit", source, samples, comparison, converter, tolerance, outputs)
    report["layers"] = sorted(rows, key=harm, reverse=True)
    report["passed"] = bool(layers) and report["worst_error"] <= report["tolerance"]
    report["train_mode"] = training
    report["verdict"] = audit_verdict(
        report,
        lambda kept: comparison.worst_error(*with_only([x for x in layers if x not in kept])),
    )
    report["notes"] += [
        f"{some(row['overflowing_parameters'])} would overflow {report['dtype']}; "
        "mxamp keeps it in float32."
        for row in report["layers"]
        if row["overflowing_parameters"] and row["precision"] == "float32"
    ]
    return report


def _add_gradients(
    report: Report, converter: Converter, samples: Samples, loss_of: BoundLoss
) -> None:
    if len(samples.batches) > 1:
        raise ValueError("with a loss, give one batch of data")
    gradients = measure_gradients(converter, samples.batches[0], loss_of)
    low = []
    for row in report["layers"]:
        weights, activations = gradients[row["name"]]
        row["weight_gradients"] = weights.summary()
        row["activation_gradients"] = activations.summary()
        if row["precision"] != "float32":
            low += [weights, activations]
    advice = scale_advice(report["dtype"], low)
    report["recommended_loss_scale"] = advice.scale
    report["gradients"] = advice.gradients
    report["flush_share_at_recommended_scale"] = advice.flush_share
