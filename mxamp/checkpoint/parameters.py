"""Matching the arrays of a file to the parameters that a graph needs."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from itertools import accumulate

from mxamp._mxnet import NDArray, mx
from mxamp._util.messages import some
from mxamp.checkpoint.file_kinds import ModelFile
from mxamp.checkpoint.upgrade import slot_names
from mxamp.errors import ModelFileError
from mxamp.graph.ir import Graph, integers

_PARAMETER_SLOTS = ("weight", "bias", "gamma", "beta", "parameters", "moving_mean", "moving_var")
_PARAMETER_ENDINGS = tuple(f"_{s}" for s in (*_PARAMETER_SLOTS, "running_mean", "running_var"))

_GATES = ("ifco", "rzo")  # of an LSTM and a GRU, in MXNet's order


def parameter_names(graph: Graph) -> list[str]:
    """The variables that are parameters and no inputs, going by the graph alone."""
    found = {node.name: None for node in graph.variables if node.name.endswith(_PARAMETER_ENDINGS)}
    for node in graph.nodes:
        for slot, (source, _) in zip(slot_names(node), node.inputs):
            # A weight can also be fed as an input, as the template of a tracker is.
            is_input = source.name.startswith("data")
            if source.is_variable and slot in _PARAMETER_SLOTS and not is_input:
                found[source.name] = None
    return list(found)


def with_packed_gates(
    graph: Graph, arrays: dict[str, NDArray], needed: Collection[str]
) -> dict[str, NDArray]:
    """Undo `mx.rnn.save_rnn_checkpoint`, which saves an array for each gate of a cell.

    Gates that are missing or do not fit stay apart, and the file is then found incomplete.
    """
    arrays = dict(arrays)
    for node in graph.nodes:
        if node.op == "RNN" and (name := node.inputs[1].node.name) not in arrays:
            with suppress(KeyError, IndexError, ValueError, AssertionError, mx.MXNetError):
                cell = mx.rnn.FusedRNNCell(
                    int(node.attrs["state_size"]),
                    int(node.attrs["num_layers"]),
                    node.attrs["mode"],
                    node.is_set("bidirectional"),
                    prefix=name.removesuffix("parameters"),
                )
                arrays = cell.pack_weights(arrays)
    for name in needed:
        if name not in arrays and (match := re.fullmatch(r"(.*[ih]2h)_(weight|bias)", name)):
            for gates in _GATES:
                parts = [f"{match[1]}_{gate}_{match[2]}" for gate in gates]
                if all(p in arrays for p in parts) and len({arrays[p].shape for p in parts}) == 1:
                    arrays[name] = mx.nd.concat(*map(arrays.pop, parts), dim=0)
    return arrays


def with_block_prefix(arrays: dict[str, NDArray], needed: Collection[str]) -> dict[str, NDArray]:
    """Gluon's old `save_params` cut the outermost block's prefix off each name."""
    if not needed or any(name in arrays for name in needed):
        return arrays
    for prefix in accumulate(part + "_" for part in next(iter(needed)).split("_")[:-1]):
        if all(name.startswith(prefix) and name[len(prefix) :] in arrays for name in needed):
            return {prefix + name: array for name, array in arrays.items()}
    return arrays


def check_complete(
    needed: Collection[str],
    arrays: Collection[str],
    used: Collection[str],
    symbol_path: ModelFile,
    params_path: ModelFile,
) -> None:
    missing = [name for name in needed if name not in arrays]
    if not missing and (used or not arrays):
        return
    if arrays and not used and all("." in name or "_" not in name for name in arrays):
        raise ModelFileError(
            f"{params_path} was written by `save_parameters`, whose names ({some(arrays, 1)}) are "
            "not a graph's; load it into the network in Python and call its `export`"
        )
    lack = f"it lacks {some(missing)}" if missing else "none of its names is used"
    raise ModelFileError(
        f"{params_path} is incomplete or holds another model's parameters: for {symbol_path} {lack}"
    )


def shape_conflict(graph: Graph, params: Mapping[str, NDArray]) -> str | None:
    """What the graph says about its parameters' shapes even without knowing its input."""
    for node in graph.nodes:
        source, expected = node, []
        if node.is_variable:
            expected = integers(node.attrs.get("__shape__", ""))
        elif node.op == "FullyConnected":
            source, expected = node.inputs[1].node, [*integers(node.attrs["num_hidden"]), 0]
        elif node.op == "Convolution":
            filters, kernel = (integers(node.attrs[key]) for key in ("num_filter", "kernel"))
            source, expected = node.inputs[1].node, [*filters, 0, *kernel]
        if expected and source.is_variable and source.name in params:
            shape = params[source.name].shape
            if len(shape) != len(expected) or any(0 < e != s for e, s in zip(expected, shape)):
                wanted = ", ".join(str(extent) if extent > 0 else "any" for extent in expected)
                return f"{source.name!r} has shape {shape} where the graph needs ({wanted})"
    return None
