"""Matching sample data to a model's inputs, and making random input where there is none."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mxamp._mxnet import NDArray
from mxamp._util.messages import brief, some, suggestion
from mxamp.checkpoint.model import Model
from mxamp.checkpoint.upgrade import pooling_doubt
from mxamp.compiler import table
from mxamp.graph.ir import Entry, Node, typed_variable
from mxamp.graph.rewrite import rewritten
from mxamp.graph.running import shapes_of
from mxamp.graph.shapes import Shapes
from mxamp.verify.batching import batch_on_cpu, sample_dtype, split_into_batches
from mxamp.verify.data import SampleData, Source, arrays_of

import numpy

_MAX_RANDOM_VALUES = 2**28
_RANDOM_BATCH_SEED = 0
_INTEGERS = ("uint8", "int8", "int32", "int64")  # that MXNet has


class Samples(NamedTuple):
    model: Model  # the pooling variant that fits these shapes
    batches: list[dict[str, NDArray]]
    size: int
    random_inputs: list[str]


def prepare_samples(model: Model, data: SampleData, split: bool = True) -> Samples:
    """Checked batches on the CPU. Without `split`, each array or file stays one batch."""
    if not model.inputs:
        raise ValueError("the model has no input to feed")
    model = _with_zero_states(model, data)
    given: dict[str, list[numpy.ndarray]] = {}
    for name, values, origin in _arrays(model, data.sources):
        given.setdefault(name, []).append(_checked(values, sample_dtype(model, name), origin))
    wanted = _named_shapes(model, data.shapes)
    random = [name for name in model.inputs if name not in given]
    if lacking := [name for name in random if name not in wanted]:
        raise ValueError(
            f"no sample for the input {some(lacking, 8)}; give --data {lacking[0]}=FILE.npy, "
            f"or --shape {lacking[0]}=SIZE,SIZE,... with its sizes for random input"
        )
    if len(sizes := {len(arrays) for arrays in given.values()}) > 1:
        raise ValueError("each input needs the same number of data files")
    generator = numpy.random.default_rng(_RANDOM_BATCH_SEED)
    batches, count = [], 0
    for number in range(max(sizes, default=1)):
        arrays = {name: _shaped(name, each[number], wanted) for name, each in given.items()}
        arrays.update({name: _random(model, name, wanted[name], generator) for name in random})
        for name in model.read_labels:
            if name in wanted and name not in given:
                arrays[name] = _zero_label(model, name, wanted[name], arrays, bool(given))
        model, parts, length = split_into_batches(model, arrays, split)
        batches += [batch_on_cpu(model, part) for part in parts]
        count += length
    for name in wanted:
        if name in given and all(each.shape[1:] == wanted[name][1:] for each in given[name]):
            note = f"The shape given for {name!r} is ignored, since there is data for it."
            model = replace(model, notes=(*model.notes, note))
    if states := [name for name in model.zero_states if name not in given]:
        note = f"The recurrent state {some(states)} got zeros; --data NAME=FILE gives values."
        model = replace(model, notes=(*model.notes, note))
    if model.unused_inputs:
        note = f"No output depends on the input {some(model.unused_inputs)}, so it is left out."
        model = replace(model, notes=(*model.notes, note))
    for older in model.pooling_variants()[1:]:
        doubt = pooling_doubt(model.inference_graph, older.inference_graph, shapes_of(batches[0]))
        model = replace(model, notes=(*model.notes, doubt)) if doubt else model
    if zeroed := [name for name in model.read_labels if name not in (*given, *states)]:
        note = f"An output reads {some(zeroed)}, which got zeros; --data NAME=FILE gives values."
        model = replace(model, notes=(*model.notes, note))
    return Samples(model, batches, count, random)


def with_integer_inputs(model: Model, data: SampleData) -> Model:
    """Each input whose samples are integers takes their dtype, and is cast to the graph's own."""
    given: dict[str, list[numpy.dtype]] = {}
    for name, values, _ in _arrays(_with_zero_states(model, data), data.sources):
        given.setdefault(name, []).append(values.dtype)
    common = {name: numpy.result_type(*dtypes) for name, dtypes in given.items()}
    dtypes = {
        name: dtype.name if dtype.name in _INTEGERS else "int64"
        for name, dtype in common.items()
        if dtype.kind in "iu" and name in model.inputs
    }

    def cast(_: Entry, node: Node) -> Entry | None:
        if not node.is_variable or node.name not in dtypes:
            return None
        attrs, variable = (
            {"dtype": model.input_dtypes[node.name]},
            typed_variable(node, dtypes[node.name]),
        )
        return Entry(Node("Cast", f"{node.name}_cast", attrs, [Entry(variable)]))

    return replace(model, graph=rewritten(model.graph, cast))


def _with_zero_states(model: Model, data: SampleData) -> Model:
    """The states that `data` does not mention are no longer among the inputs."""
    is_whole_call = any(s.place and s.place[1] == len(model.call_order) for s in data.sources)
    if not model.states or is_whole_call:
        return model
    named = {*data.shapes, *(source.name for source in data.sources)}
    named.update(key for source in data.sources for key in arrays_of(source)[0])
    return replace(model, zero_states=tuple(name for name in model.states if name not in named))


def _zero_label(
    model: Model,
    name: str,
    shape: tuple[int, ...],
    arrays: Mapping[str, numpy.ndarray],
    follows_data: bool,
) -> numpy.ndarray:
    length = len(arrays[model.inputs[0]]) if follows_data else shape[0]
    return numpy.zeros((length, *shape[1:]), sample_dtype(model, name))


def _arrays(model: Model, sources: Iterable[Source]) -> Iterator[tuple[str, numpy.ndarray, str]]:
    """Each array with its input's name and, for messages, where it came from."""
    for source in sources:
        name, (found, origin) = source.name, arrays_of(source)
        if source.place and source.place[1] == len(model.call_order):  # one array for each input
            name = model.call_order[source.place[0]]
        if name in model.unused_inputs:
            continue
        if name is not None and name not in model.inputs + model.labels:
            raise _unknown_input(model, name)
        by_name = [key for key in found if key in (model.inputs if name is None else [name])]
        if by_name:
            yield from ((key, found[key], origin) for key in by_name if key in model.inputs)
            yield from ((k, found[k], origin) for k in model.read_labels if k in found)
        elif len(found) != 1:
            raise ValueError(
                f"{origin} holds {some(found, 8)}; name its arrays after the model's inputs, "
                f"{some(model.inputs, 8)}"
            )
        elif name is None and len(model.inputs) > 1:
            raise ValueError(
                f"the model has the inputs {some(model.inputs, 8)}; say which {origin} is for, "
                "as in --data NAME=FILE"
            )
        elif name is None or name in model.inputs + model.read_labels:
            yield name or model.inputs[0], next(iter(found.values())), origin


def _checked(values: numpy.ndarray, dtype: str, origin: str) -> numpy.ndarray:
    values = numpy.asarray(values)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{origin} holds {values.dtype}, not real numbers")
    if not values.size:
        raise ValueError(f"{origin} is empty")
    with numpy.errstate(over="ignore", invalid="ignore"):
        result = numpy.ascontiguousarray(values, dtype)
    if not (numpy.isfinite(values).all() and numpy.isfinite(result).all()):
        raise ValueError(f"{origin} holds NaN or infinite values")
    if result.dtype.kind != "f" and not numpy.array_equal(result.reshape(values.shape), values):
        raise ValueError(f"{origin} holds values that the model's {dtype} input cannot take")
    return result


def _unknown_input(model: Model, name: str) -> ValueError:
    hint = suggestion(str(name), model.inputs) or f"; its inputs are {some(model.inputs, 8)}"
    return ValueError(f"the model has no input {name!r}{hint}")


def _named_shapes(model: Model, shapes: Mapping[str | None, Sequence[int]]) -> Shapes:
    named = {}
    for name, shape in shapes.items():
        if name in (*model.labels, *model.unused_inputs) and name not in model.read_labels:
            continue
        if name is None and len(model.inputs) > 1:
            raise ValueError(f"say which of the inputs {some(model.inputs, 8)} the shape is for")
        if name is not None and name not in model.inputs + model.read_labels:
            raise _unknown_input(model, name)
        is_valid = isinstance(shape, Sequence) and len(shape) > 0
        if not (is_valid and all(isinstance(n, (int, numpy.integer)) and n > 0 for n in shape)):
            raise ValueError(f"a shape is a list of positive whole numbers, got {brief(shape)}")
        if math.prod(map(int, shape)) > _MAX_RANDOM_VALUES:
            raise ValueError(
                f"the shape {shape} is past the limit of {_MAX_RANDOM_VALUES:,} values"
            )
        named[name or model.inputs[0]] = tuple(map(int, shape))
    return named


def _shaped(name: str, values: numpy.ndarray, wanted: Shapes) -> numpy.ndarray:
    """Data for which a shape is given too may lack axes of length one, or be flattened."""
    if name not in wanted or values.shape[1:] == wanted[name][1:]:
        return values
    sample = wanted[name][1:]
    extents = [n for n in sample if n > 1]
    have = [n for n in values.shape if n > 1]
    if extents in (have, have[1:]) or values.shape[1:] == (math.prod(sample),):
        return values.reshape(-1, *sample)
    raise ValueError(f"the data for {name!r} has shape {values.shape}, not {wanted[name]}")


def _random(
    model: Model, name: str, shape: tuple[int, ...], generator: numpy.random.Generator
) -> numpy.ndarray:
    def keeps_values(node: Node) -> bool:
        return table.is_exact(node.op, node.attrs) or node.op == "Cast"

    for node in model.graph.readers_of(name, keeps_values):
        if node.op == "Embedding":
            tokens = generator.integers(int(node.attrs["input_dim"]), size=shape)
            return tokens.astype(sample_dtype(model, name))
    dtype = sample_dtype(model, name)
    values = generator.random(shape, numpy.float32)
    return (values * 256 if dtype == "uint8" else values).astype(dtype)
