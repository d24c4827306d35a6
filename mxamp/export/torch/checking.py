"""Translating a graph, and running the written module in PyTorch beside the original."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mxamp._mxnet import NDArray
from mxamp._version import VERSION
from mxamp.checkpoint.symbol_file import FORMAT_KEY
from mxamp.export.axes import Axes, Dimension
from mxamp.export.draws import check_draw
from mxamp.export.torch.process import PyTorch
from mxamp.export.torch.reference import FLOAT32_ONLY, gradients_in_mxnet, in_float64
from mxamp.export.torch.source import Module, module_of
from mxamp.export.torch.translation import translated
from mxamp.export.trials import ParameterCheck, Trial, axes_of, tried, worst
from mxamp.graph.ir import Entry, Graph
from mxamp.graph.running import from_numpy, shapes_of, to_numpy
from mxamp.verify import selections
from mxamp.verify.comparison import Batches, Comparison, OutputResult, Runner, Runs
from mxamp.verify.distances import worst_sample_error
from mxamp.verify.distributions import Draw, DrawCheck
from mxamp.verify.samples import Samples

import numpy

FILES, FORMAT_VERSION = ("model.py", "model.safetensors"), 1
# Of the model's largest gradient. Below it lies only rounding, as for a bias before a BatchNorm.
_NEGLIGIBLE, _NEGLIGIBLE_IN_FLOAT32 = 1e-10, 1e-5
_GRADIENT_TOLERANCE_IN_FLOAT32 = 0.01
_DRAWS_AT_ONCE = 32


class Checked(NamedTuple):
    version: str  # of PyTorch
    inputs: dict[str, list[int | str]]
    outputs: list[OutputResult]
    trials: list[Trial]
    draws: list[DrawCheck]
    parameters: list[ParameterCheck]
    gradient_tolerance: float
    passed: bool


def write_checked(
    pytorch: PyTorch,
    folder: Path,
    graph: Graph,
    params: Mapping[str, NDArray],
    frozen: Collection[str],
    samples: Samples,
    comparison: Comparison,
    tolerance: float,
    fixed_size: bool,
) -> Checked:
    """Write the two files into `folder`. `graph` and `params` are the model of `samples`."""
    axes, inputs = axes_of(graph, samples), samples.model.inputs
    program = translated(graph, params, inputs, axes)
    dimensions = [each for each in axes.dimensions if each.name == "batch" or not fixed_size]
    variables = {node.name: Entry(node) for node in graph.variables}

    def write(free: Collection[Dimension]) -> tuple[Module, dict[str, list[int | str]], str]:
        """On each other axis that MXNet leaves open, `forward` insists on the samples' size."""
        pinned = [axis for each in axes.candidates if each not in free for axis in each.axes]
        shapes = {x: axes.declared(variables[x], free, x) for x in program.inputs.values()}
        module = module_of(program, frozen, shapes, pinned)
        return module, shapes, saved(pytorch, module, folder)

    module, shapes, version = write(dimensions)
    whole = probe = runner(pytorch, module, folder)
    # The probe is the model as `Comparison` runs it: cut at each selection and each draw.
    if cuts := selections.cut(graph, detach=False)[1]:
        probing = module_of(translated(graph, params, inputs, axes, cuts), frozen)
        saved(pytorch, probing, pytorch.folder)
        probe = runner(pytorch, probing, pytorch.folder)
    outputs = comparison.outputs_in(whole, probe, tolerance)
    is_narrow = any(node.op in FLOAT32_ONLY for node in graph.nodes)
    limit = max(tolerance, _GRADIENT_TOLERANCE_IN_FLOAT32 * is_narrow)
    if worst(outputs) > tolerance:
        return Checked(version, shapes, outputs, [], [], [], limit, False)
    trials = [x for each in dimensions if (x := tried(samples, each, whole, probe, tolerance))]
    # An axis that failed or could not be tried is fixed, unless the batch has failed.
    if len(free := [each.dimension for each in trials if each.passed]) < len(dimensions):
        module, shapes, _ = write(free)
    batch = _training_batch(samples, free)
    if comparison.draws():  # both frameworks have to train on the original's draws
        cut = Graph(selections.cut(graph, detach=True)[0].heads[: len(graph.heads)], graph.attrs)
        batch = {name: to_numpy(each) for name, each in comparison.with_choices()[0].items()}
        found = gradient_errors(pytorch, probing, pytorch.folder, cut, {**program.params, **batch})
        keys = {held.identity: key for key, held in module.tensors.items()}
        errors = {keys[probing.tensors[key].identity]: error for key, error in found.items()}
    else:
        errors = gradient_errors(pytorch, module, folder, graph, {**program.params, **batch})
    draws = [check_draw(*each, partial(drawing, pytorch)) for each in comparison.draws()]
    parameters: list[ParameterCheck] = [
        {"name": k, "source": x.source, "trainable": k in errors, "gradient_error": errors.get(k)}
        for k, x in module.tensors.items()
        if not x.is_buffer
    ]
    passed = all(x.passed or x.dimension.name != "batch" for x in trials) and all(
        x <= limit for x in errors.values()
    )
    passed = passed and all(each["passed"] for each in draws)
    return Checked(version, shapes, outputs, trials, draws, parameters, limit, passed)


def saved(pytorch: PyTorch, module: Module, folder: Path) -> str:
    """Write the files, and have PyTorch import them. Returns its version."""
    (folder / FILES[0]).write_text(module.source, "utf-8")
    arrays = {key: held.values for key, held in module.tensors.items()}
    metadata = {"format": "pt", FORMAT_KEY: str(FORMAT_VERSION), "mxamp_version": VERSION}
    metadata["source_sha256"] = _digest(folder)
    return str(pytorch("save", arrays, folder=str(folder), metadata=metadata)["version"])


def is_edited(folder: Path) -> bool:
    """Whether the folder has a `model.py` other than the one that its weights were written with."""
    source, weights = (folder / name for name in FILES)
    if not (source.is_file() and weights.is_file()):
        return source.is_file()
    with open(weights, "rb") as file:  # the metadata opens its header
        return _digest(folder).encode() not in file.read(4096)


def _digest(folder: Path) -> str:
    return hashlib.sha256((folder / FILES[0]).read_bytes()).hexdigest()


def runner(pytorch: PyTorch, module: Module, folder: Path) -> Runner:
    def run(batches: Batches) -> Runs:
        keys = [[f"{number} {name}" for name in module.inputs] for number in range(len(batches))]
        arrays = {
            key: to_numpy(batch[name])
            for batch, row in zip(batches, keys)
            for key, name in zip(row, module.inputs)
        }
        results = list(pytorch("run", arrays, folder=str(folder), inputs=keys).values())
        count = len(results) // len(batches)
        return [results[start : start + count] for start in range(0, len(results), count)]

    return run


def drawing(pytorch: PyTorch, graph: Graph, inputs: dict[str, numpy.ndarray], axes: Axes) -> Draw:
    program = translated(graph, {}, list(inputs), axes)
    program.inputs[program.token()] = "idle"  # `forward` takes its device from an input
    module = module_of(program)
    saved(pytorch, module, pytorch.folder)
    run = runner(pytorch, module, pytorch.folder)
    batch = {name: from_numpy(x) for name, x in {**inputs, "idle": numpy.zeros(1)}.items()}
    runs = (each for _ in itertools.count() for each in run([batch] * _DRAWS_AT_ONCE))
    return partial(next, runs)


def gradient_errors(
    pytorch: PyTorch,
    module: Module,
    folder: Path,
    graph: Graph,
    values: Mapping[str, numpy.ndarray],
) -> dict[str, float]:
    """For each trainable parameter, under a loss that weights each output value at random."""
    trained = {
        k: x for k, x in module.tensors.items() if not x.is_buffer and k not in module.frozen
    }
    if not trained:
        return {}
    axes = Axes(graph, shapes_of(values), dynamic=False)
    generator, types = numpy.random.default_rng(0), graph.infer_types()
    heads = {
        place: generator.standard_normal(axes.shape(head))
        for place, head in enumerate(graph.heads)
        if types[head] == "float32"
    }
    given = {f"input{i}": in_float64(values[name]) for i, name in enumerate(module.inputs)}
    arrays = {**given, **{f"head{place}": each for place, each in heads.items()}}
    found = pytorch("gradients", arrays, folder=str(folder), inputs=list(given), heads=list(heads))
    sources = {str(held.source) for held in trained.values()}
    expected = gradients_in_mxnet(graph, axes, values, sources, heads)
    is_narrow = any(node.op in FLOAT32_ONLY for node in graph.nodes)
    largest = max(abs(each[numpy.isfinite(each)]).max(initial=0) for each in expected.values())
    noise = largest * (_NEGLIGIBLE_IN_FLOAT32 if is_narrow else _NEGLIGIBLE)
    errors = dict.fromkeys(trained, math.inf)
    for key, held in trained.items():
        if key in found:
            theirs = expected[str(held.source)].reshape(1, -1)[:, held.start :][
                :, : held.values.size
            ]
            ours = found[key].reshape(1, -1)
            is_zero = abs(theirs).max() <= noise and abs(ours).max() <= noise
            errors[key] = 0.0 if is_zero else worst_sample_error([(theirs, ours)])
    return errors


def _training_batch(samples: Samples, free: Collection[Dimension]) -> dict[str, numpy.ndarray]:
    """The first batch. BatchNorm needs two samples, so a batch of one is joined with the next."""
    first, *others = ({k: to_numpy(v) for k, v in each.items()} for each in samples.batches[:2])
    joins = [dict(x.axes) for x in free if x.name == "batch" and x.extent == 1]
    if (
        not (joins and others)
        or set(joins[0]) != set(first)
        or shapes_of(first) != shapes_of(others[0])
    ):
        return first
    return {k: numpy.concatenate([v, others[0][k]], joins[0][k]) for k, v in first.items()}
