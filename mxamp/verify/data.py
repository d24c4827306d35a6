"""The `data` and `shapes` arguments in one form. No other module looks at what a user passed."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Union, cast

from mxamp._mxnet import Block, mx
from mxamp._mxnet.containers import default_input_names
from mxamp._util.files import PathLike
from mxamp.checkpoint import file_kinds
from mxamp.checkpoint.tracing import AnyArray
from mxamp.errors import ModelFileError
from mxamp.graph.running import to_numpy

import numpy

DataArgument = Union[AnyArray, PathLike, Mapping[str, object], Sequence["DataArgument"], None]
ShapesArgument = Union[Sequence[int], Mapping[str, Sequence[int]], None]


class Source(NamedTuple):
    """One array or file."""

    name: str | None  # of the input that it is for
    values: AnyArray | Path
    place: tuple[int, int] | None = None  # in a list of arrays: its index, and the list's length


class SampleData(NamedTuple):
    sources: list[Source]
    shapes: dict[str | None, Sequence[int]]
    # For a block, which does not say what it takes: the number of inputs, and an array for each.
    input_count: int
    example: list[AnyArray] | None

    @property
    def files(self) -> list[Path]:
        return [each.values for each in self.sources if isinstance(each.values, Path)]


def normalise_data(data: DataArgument, shapes: ShapesArgument) -> SampleData:
    """`data` is an array, a path, `NAME=PATH`, a dict of those by input name, or a list of any."""
    by_name = shapes.items() if isinstance(shapes, Mapping) else [(None, shapes)]
    given = shapes if data is None and isinstance(shapes, Mapping) else data
    inputs = _items(given)
    arrays = [cast(AnyArray, each) for each in inputs if _is_array(each)]
    return SampleData(
        list(_sources(data)),
        {name: shape for name, shape in by_name if shape is not None},
        len(inputs),
        arrays if len(arrays) == len(inputs) else None,
    )


def for_block(data: SampleData, block: Block) -> SampleData:
    """Read the files now: a block needs arrays to learn its shapes, and to count its inputs."""
    if not data.files or isinstance(block, mx.gluon.SymbolBlock):  # which knows its inputs
        return data
    found = [
        (source.name or key or None, values)
        for source in data.sources
        for arrays in [arrays_of(source)[0]]
        for key, values in arrays.items()
        if source.name in (None, key) or source.name not in arrays
    ]
    first: dict[str | None, numpy.ndarray] = {}
    for name, values in found:
        first.setdefault(name, values)
    names = default_input_names(sum(bool(re.fullmatch(r"data\d*", key or "")) for key in first))
    if names and set(names) <= set(first):
        return data._replace(input_count=len(names), example=[first[name] for name in names])
    # As a list of arrays does, these stand for the block's inputs in their order.
    sources = [Source(None, values, (i, len(found))) for i, (_, values) in enumerate(found)]
    return SampleData(sources, data.shapes, len(found), [values for _, values in found])


def arrays_of(source: Source) -> tuple[dict[str, numpy.ndarray], str]:
    """Its arrays by their names in an archive or else by "", and what messages call it."""
    values = source.values
    if isinstance(values, Path):
        return _read(values), str(values)
    return {"": values if isinstance(values, numpy.ndarray) else to_numpy(values)}, "the data"


def _items(given: object) -> list[object]:
    if isinstance(given, Mapping):
        return list(given.values())
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _is_array(value: object) -> bool:
    return isinstance(value, (numpy.ndarray, mx.nd.NDArray))


def _sources(data: object) -> Iterator[Source]:
    if isinstance(data, Mapping):
        yield from (Source(name, _array_or_path(each)) for name, each in data.items())
    elif isinstance(data, (list, tuple)) and all(map(_is_array, data)):
        yield from (Source(None, each, (i, len(data))) for i, each in enumerate(data))
    elif isinstance(data, (list, tuple)):
        for each in data:
            yield from _sources(each)
    elif isinstance(data, str) and "=" in data and not os.path.exists(data):
        name, _, path = data.partition("=")
        yield Source(name, Path(os.path.expanduser(path)))
    elif isinstance(data, (str, os.PathLike)) or _is_array(data):
        yield Source(None, _array_or_path(data))
    elif data is not None:
        raise TypeError(f"data must be arrays or paths, got {type(data).__name__}")


def _array_or_path(value: object) -> AnyArray | Path:
    if isinstance(value, (str, os.PathLike)):
        return Path(value)
    return cast(AnyArray, value) if _is_array(value) else numpy.asarray(value)


def _read(path: Path) -> dict[str, numpy.ndarray]:
    kind = file_kinds.kind_of(path, "data file")
    if kind not in (file_kinds.NPY, file_kinds.ZIP):
        raise file_kinds.wrong_kind(path, "a .npy or .npz file", kind)
    try:
        if kind == file_kinds.NPY:  # mapped, so that the declared size is checked and not allocated
            return {"": numpy.array(numpy.load(path, mmap_mode="r", allow_pickle=False))}
        with numpy.load(path, allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files}
    except Exception as error:  # a garbled header raises whatever Python's parser does
        if "object" in str(error).lower():
            problem = "holds pickled Python objects, which are never loaded; save plain arrays"
        elif isinstance(error, (ValueError, EOFError, zipfile.BadZipFile, zlib.error)):
            problem = f"is truncated or damaged ({error})"
        else:
            problem = f"cannot be read ({error})"
        raise ModelFileError(f"the data file {path} {problem}") from error
