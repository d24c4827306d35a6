"""What `export_onnx` and `export_torch` do alike: read the model that is to be exported."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Callable

from mxamp._mxnet import Block, NDArray, mx
from mxamp._util.files import PathLike
from mxamp.checkpoint.files import read_model
from mxamp.checkpoint.model import Model, Reading
from mxamp.checkpoint.paths import check_outputs, locate
from mxamp.checkpoint.tracing import read_block
from mxamp.convert.block import label_names_of
from mxamp.export.axes import Axes
from mxamp.export.trials import axes_of
from mxamp.graph.ir import Graph, Node
from mxamp.graph.running import shape_mode, to_numpy
from mxamp.graph.types import has_low_values
from mxamp.tools.conversion import Origin
from mxamp.tools.preparation import converter_for, size_of, source_of
from mxamp.verify.data import SampleData, for_block
from mxamp.verify.samples import prepare_samples, with_integer_inputs


def output_path(function: str, model: object, params: object, output: object) -> Path:
    """A block needs no parameter file, so the output may follow it at once."""
    if isinstance(model, mx.gluon.Block):
        if params is not None and output is not None:
            raise TypeError("a block has its own parameters; give only the output")
        output = params if output is None else output
    elif not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"{function} takes a path or a HybridBlock, got {type(model).__name__}")
    if not isinstance(output, (str, os.PathLike)):
        raise TypeError(f"{function} needs `output`, the path to write")
    if function == "export_onnx" and os.path.basename(output) in ("", ".", ".."):
        raise ValueError(f"the output {os.fspath(output)!r} needs a name, as in out/model.onnx")
    return Path(output)


def read_for_export(
    model: PathLike | Block,
    params: PathLike | None,
    data: SampleData,
    outputs: list[Path],
    reading: Reading,
    integer_inputs: bool,
    after_tracing: Callable[[Model], Model] = lambda model: model,
) -> tuple[Model, SampleData, Origin]:
    check_outputs(outputs, data.files)
    if isinstance(model, (str, os.PathLike)):
        paths = locate(model, params)
        check_outputs(outputs, paths)
        subject, origin = read_model(*paths, reading), Origin(source_of(paths), size_of(paths))
    else:
        data = for_block(data, model)
        subject, _ = read_block(model, data.input_count, data.example, label_names_of(model))
        subject = after_tracing(subject).read_as(reading)
        size = sum(to_numpy(array).nbytes for array in subject.params.values())
        origin = Origin({"block": model.name}, size)
    subject = _in_float32(subject)
    subject = with_integer_inputs(subject, data) if integer_inputs else subject
    return subject.unfolded(), data, origin


def refuse_obstacles(
    model: Model,
    data: SampleData,
    obstacles: Callable[[Graph], dict[Node, str]],
    translate: Callable[[Graph, Mapping[str, NDArray], Sequence[str], Axes], object],
    target: str,
) -> None:
    """Before anything runs, and with or without samples, though those may show further ones."""
    from mxamp.export.obstacles import refusal  # only here: it loads the translators

    with shape_mode(model.numpy_shapes):
        if problems := obstacles(model.graph):
            try:
                samples = prepare_samples(model, data)
            except ValueError:
                raise ValueError(refusal(model.graph, problems, target)) from None
            graph, inputs = samples.model.graph, samples.model.inputs
            translate(graph, model.params, inputs, axes_of(graph, samples, dynamic=False))


def _in_float32(model: Model) -> Model:
    """A model that is in low precision already is judged against its weights, not its rounding."""
    if not has_low_values(model.graph):
        return model
    with shape_mode(model.numpy_shapes):
        converter = converter_for(model, "float16", "cpu")
        params = converter.storage.wide_arrays()
    note = "The model is in low precision already; the original here is its float32 reading."
    return replace(model, graph=converter.plain, params=params, notes=(*model.notes, note))
