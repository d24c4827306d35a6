"""Reading and writing a checkpoint: a symbol file and its parameter file together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mxamp._mxnet import NDArray
from mxamp._mxnet.arrays import at_least_float32, save_arrays
from mxamp._util.files import atomic_path
from mxamp._util.messages import count, some
from mxamp.checkpoint import file_kinds
from mxamp.checkpoint.file_kinds import ModelFile
from mxamp.checkpoint.labels import is_label, without_loss_layers
from mxamp.checkpoint.model import AS_SAVED, Model, Reading, declaring
from mxamp.checkpoint.parameters import (
    check_complete,
    parameter_names,
    shape_conflict,
    with_block_prefix,
    with_packed_gates,
)
from mxamp.checkpoint.params_file import read_params
from mxamp.checkpoint.paths import without_graph
from mxamp.checkpoint.symbol_file import graph_text, read_graph
from mxamp.errors import ModelFileError
from mxamp.graph.ir import Graph
from mxamp.graph.rewrite import widened
from mxamp.graph.running import shape_mode
from mxamp.graph.types import fully_typed


def read_model(
    symbol_path: ModelFile, params_path: ModelFile, reading: Reading = AS_SAVED
) -> Model:
    kind = file_kinds.kind_of(symbol_path, "symbol file")
    if kind != file_kinds.GRAPH and file_kinds.holds_parameters(symbol_path):
        if file_kinds.kind_of(params_path, "parameter file") == file_kinds.GRAPH:
            raise ModelFileError(
                f"the arguments are swapped: {params_path} is the symbol file and comes first"
            )
        raise without_graph(symbol_path)
    with shape_mode(False):
        graph, version, notes = read_graph(symbol_path, reading.until)
    arrays, numpy_shapes = read_params(params_path)
    if numpy_shapes is None:
        numpy_shapes = "is_np_shape" in graph.attrs
    with shape_mode(numpy_shapes):
        needed = parameter_names(graph)
        arrays = with_block_prefix(with_packed_gates(graph, arrays, needed), needed)
        weights = {*needed, *(name for name in arrays if name != "data" and not is_label(name))}
        graph, changes = reading.after_cut(graph, weights)
        if changes:
            needed = parameter_names(graph)
            notes += changes
        # Some tools saved a batch of data or labels along with the weights.
        live = (node.name for node in without_loss_layers(graph).variables if node.name != "data")
        params = {name: arrays[name] for name in live if name in arrays}
        if needed or not reading.until:  # a cut may come before the first weight
            check_complete(needed, arrays, params, symbol_path, params_path)
        if problem := shape_conflict(graph, params):
            raise ModelFileError(f"{params_path} holds another model's parameters: {problem}")
        if unused := [name for name in arrays if name not in params]:
            notes.append(f"Left out {count(len(unused), 'unused parameter')}: {some(unused)}.")
        try:
            graph = fully_typed(declaring(graph, params))
        except ValueError:
            # MXNet's own converter leaves such files: saving removes the casts it put in.
            params = {name: at_least_float32(array) for name, array in params.items()}
            try:
                graph = fully_typed(declaring(widened(graph, {}), params))
            except ValueError as error:
                raise ModelFileError(f"{params_path} is not for {symbol_path}: {error}") from error
            notes.append("The graph lacks casts between its dtypes, so it is read as float32.")
    return Model(graph, params, numpy_shapes, version, tuple(notes))


@contextmanager
def staged(symbol_path: Path, params_path: Path) -> Iterator[tuple[Path, Path]]:
    """Scratch paths that take the place of both files once both are whole."""
    with atomic_path(symbol_path) as symbol, atomic_path(params_path) as params:
        yield symbol, params


def write_model(
    graph: Graph, params: Mapping[str, NDArray], symbol_path: Path, params_path: Path
) -> None:
    statistics = set(graph.to_symbol().list_auxiliary_states())
    keyed = {("aux:" if name in statistics else "arg:") + name: v for name, v in params.items()}
    save_arrays(params_path, keyed)
    symbol_path.write_bytes(graph_text(graph))
