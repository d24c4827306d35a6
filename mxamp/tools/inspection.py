"""`mxamp inspect`: what a checkpoint holds, and what stands in the way. It runs nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from mxamp._mxnet.arrays import value_count
from mxamp._mxnet.dtypes import dtype_of
from mxamp._util.files import PathLike
from mxamp._util.messages import some
from mxamp._version import VERSION
from mxamp.checkpoint import upgrade
from mxamp.checkpoint.deployment import for_inference, unresolved_labels
from mxamp.checkpoint.file_kinds import ModelFile
from mxamp.checkpoint.files import read_model
from mxamp.checkpoint.labels import is_label, state_names
from mxamp.checkpoint.model import Reading
from mxamp.checkpoint.parameters import parameter_names
from mxamp.checkpoint.params_file import read_params
from mxamp.checkpoint.paths import NoParameterFile, locate
from mxamp.checkpoint.symbol_file import UnknownOperators, read_graph
from mxamp.checkpoint.unfolding import unfolded
from mxamp.convert.casts import without_added_casts
from mxamp.graph.ir import Graph
from mxamp.graph.running import shape_mode
from mxamp.report.schema import REPORT_FORMAT, Inspection
from mxamp.tools.preparation import cpu_only_note, size_of


def inspect_checkpoint(symbol: PathLike, params: PathLike | None, reading: Reading) -> Inspection:
    """A graph is described even if it has no parameter file, or operators that MXNet lacks."""
    try:
        paths: tuple[ModelFile, ...] = locate(symbol, params)
    except NoParameterFile as missing:
        paths = (missing.graph,)
    unloadable: list[str] = []
    arrays = None
    try:
        if len(paths) == 2:
            model = read_model(paths[0], paths[1], reading)
            graph, version, notes = model.graph, model.version, list(model.notes)
            arrays = model.params
        else:
            with shape_mode(False):
                graph, version, notes = read_graph(paths[0], reading.until)
            graph, changes = reading.after_cut(graph, _likely_parameters(graph))
            notes += [*changes, "Without parameters, inputs are told from weights by their use."]
    except UnknownOperators as refusal:
        graph, version, notes, unloadable = refusal.graph, refusal.version, [], [refusal.problem]
        arrays = read_params(paths[1])[0] if len(paths) == 2 else None
    weights = _likely_parameters(graph) if arrays is None else set(arrays) - {"data"}
    free = list(dict.fromkeys(v.name for v in graph.variables if v.name not in weights))
    labels, states = _labels(graph, free), state_names(graph)
    sizes: Counter[str] = Counter()
    for array in (arrays or {}).values():
        sizes[dtype_of(array)] += value_count(array)
    common = ["there is no parameter file; name it after the graph"] if arrays is None else []
    if not unloadable and upgrade.with_old_pooling(graph, version):
        notes.append("Its pooling states no convention: the input's shape or --pooling decides.")
    notes += filter(None, [cpu_only_note(graph)])
    return {
        "format_version": REPORT_FORMAT,
        "mxamp_version": VERSION,
        "command": "inspect",
        "source": dict(zip(("symbol", "params"), map(str, paths))),
        "mxnet_version": _version_text(version),
        "inputs": [name for name in free if name not in labels and name not in states],
        "states": [name for name in free if name in states],
        "labels": labels,
        "outputs": _output_names(graph, is_loadable=not unloadable),
        "layers": [{"name": n.name, "op": n.op} for n in graph.nodes if not n.is_variable],
        "parameters": None if arrays is None else dict(sizes),
        "bytes": size_of(paths),
        "convert_obstacles": common + (unloadable or _for_convert(graph, weights, sizes)),
        "export_obstacles": common + (unloadable or _for_export(graph, weights, sizes)),
        "notes": notes,
    }


def _likely_parameters(graph: Graph) -> set[str]:
    """Gluon gives a constant a shape and an initializer, and an input neither."""
    constants = (node.name for node in graph.variables if "__init__" in node.attrs)
    return {*parameter_names(graph), *constants} - state_names(graph)


def _labels(graph: Graph, free: Collection[str]) -> list[str]:
    slots = (pair for node in graph.nodes for pair in zip(upgrade.slot_names(node), node.inputs))
    fed = {entry.node.name for slot, entry in slots if slot == "label"}
    labels = [name for name in free if is_label(name) or name in fed]
    return labels if len(labels) < len(free) else labels[1:]


def _output_names(graph: Graph, is_loadable: bool) -> list[str]:
    if is_loadable:
        return list(graph.to_symbol().list_outputs())
    return [f"{head.node.name}_output{head.output or ''}" for head in graph.heads]


def _version_text(version: int) -> str:
    if version == upgrade.UNVERSIONED:
        return "0.8 or older"
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _float64(sizes: Collection[str]) -> list[str]:
    is_float64 = [dtype for dtype in sizes if "float" in dtype] == ["float64"]
    return ["the model is float64; cast it to float32 first"] * is_float64


def _for_convert(graph: Graph, weights: Collection[str], sizes: Collection[str]) -> list[str]:
    labels = unresolved_labels(graph, weights)
    problem = f"a loss reads {some(labels)}; drop it with --inference, or give --shape or --data"
    return _float64(sizes) + [problem] * bool(labels)


def _for_export(graph: Graph, weights: Collection[str], sizes: Collection[str]) -> list[str]:
    from mxamp.export.obstacles import obstacles, refusal  # only here: it loads the translators

    try:
        graph = unfolded(without_added_casts(for_inference(graph, weights)[0]))
    except ValueError as error:
        return [str(error)]
    problems = obstacles(graph)
    return _float64(sizes) + ([refusal(graph, problems)] if problems else [])
