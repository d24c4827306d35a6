"""What `migrate` and `audit` do alike, up to the point where the original model has run."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from mxamp._mxnet import LowDtype
from mxamp._mxnet.dtypes import low_dtype
from mxamp._util.messages import brief, some
from mxamp.casting.exclusion import Excluded
from mxamp.checkpoint.file_kinds import ModelFile, byte_count
from mxamp.checkpoint.model import Model
from mxamp.compiler.policy import make_policy
from mxamp.convert.converter import Converter
from mxamp.graph.ir import Graph
from mxamp.graph.running import shape_mode
from mxamp.report.schema import Target
from mxamp.tools.progress import ProgressBar
from mxamp.verify.comparison import Comparison
from mxamp.verify.data import SampleData
from mxamp.verify.samples import Samples, prepare_samples


class Settings(NamedTuple):
    dtype: str
    target: Target
    tolerance: float
    exclude: Excluded
    for_scope: bool  # the model may be served inside `autocast("bfloat16")`


class Job(NamedTuple):
    """A model that is ready to be converted and compared."""

    samples: Samples
    converter: Converter
    excluded: set[str]
    comparison: Comparison


def checked_settings(
    dtype: LowDtype, target: Target | None, tolerance: float, exclude: Excluded
) -> Settings:
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise TypeError(f"the tolerance must be a number, got {brief(tolerance)}")
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"the tolerance must be finite and not negative, got {tolerance!r}")
    if target is not None and not (isinstance(target, str) and target in ("gpu", "cpu")):
        raise ValueError(f"the target must be 'gpu' or 'cpu', got {brief(target)}")
    name = low_dtype(dtype)
    if name == "bfloat16" and target == "gpu":
        raise ValueError(
            "MXNet 1.9 has no bfloat16 operators on a GPU; use float16 or --target cpu"
        )
    for_scope = name == "bfloat16"
    return Settings(name, target or ("cpu" if for_scope else "gpu"), tolerance, exclude, for_scope)


def source_of(paths: tuple[ModelFile, ModelFile]) -> dict[str, str]:
    """A report's `source`."""
    return {"symbol": str(paths[0]), "params": str(paths[1])}


def size_of(paths: Iterable[ModelFile]) -> int:
    return sum(map(byte_count, paths))


@contextmanager
def prepared(
    model: Model,
    data: SampleData,
    settings: Settings,
    bar: ProgressBar,
    split: bool = True,
    training: bool = False,
) -> Iterator[Job]:
    """The job is valid inside the `with` block, where shapes mean what they do to the model."""
    with shape_mode(model.numpy_shapes):
        target = settings.target
        if target == "gpu" and (note := cpu_only_note(model.graph)):
            model, target = replace(model, notes=(*model.notes, note)), "cpu"
        samples = prepare_samples(model, data, split)
        converter = converter_for(samples.model, settings.dtype, target, settings.for_scope)
        _refuse_float64(converter)
        excluded = converter.resolve(settings.exclude, model.block)
        bar.step("running the original")
        yield Job(samples, converter, excluded, Comparison(samples, training, settings.for_scope))


def cpu_only_note(graph: Graph) -> str | None:
    layers = [node.name for node in graph.all_nodes() if node.op.startswith("_sg_mkldnn_")]
    if not layers:
        return None
    return (
        f"The graph was fused or quantized to int8 for MKLDNN ({some(layers, 1)}), so it runs on "
        "a CPU only: the target is cpu."
    )


def converter_for(model: Model, dtype: str, target: Target, for_scope: bool = False) -> Converter:
    policy, compute_low = make_policy(dtype), target == "gpu"
    return Converter(
        model.graph,
        model.params,
        policy,
        narrow_storage=True,
        compute_low=compute_low,
        for_scope=for_scope,
    )


def _refuse_float64(converter: Converter) -> None:
    """float64 is somebody's choice, and the graph pass leaves it alone."""
    if converter.float64 and not converter.convertible():
        raise ValueError(
            f"the model is float64 ({some(converter.float64, 1)}), which mxamp does not convert; "
            "cast it to float32 first, as with net.cast('float32') before export"
        )
