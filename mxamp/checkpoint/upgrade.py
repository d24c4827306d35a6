"""Bringing the nodes of an old graph up to MXNet 1.9."""

from __future__ import annotations

from collections.abc import Sequence

from mxamp._mxnet import mx
from mxamp._mxnet.dtypes import NAME_OF_CODE
from mxamp._mxnet.operators import canonical_name, input_names
from mxamp.checkpoint import mxnet2
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten
from mxamp.graph.shapes import Shapes, infer_shapes, shape_error

UNVERSIONED = 800  # graphs carry a version from MXNet 0.9 on

_RENAMED = {
    "CuDNNBatchNorm": "BatchNorm",
    "_contrib_ROIAlign_v2": "_contrib_ROIAlign",
    "_contrib_ctc_loss": "CTCLoss",
}
# Hints for training, which came to be spelt __like_this__.
_HINTS = ("ctx_group", "lr_mult", "wd_mult", "force_mirroring", "mirror_stage")
# Their attributes are addresses in the process that saved the graph.
_PYTHON_CALLBACKS = ("_Native", "_NDArray")
# MXNet divides by these unchecked, which kills the process.
_DIVISORS = ("num_group", "num_groups", "heads")


class UnknownOperator(ValueError):
    """Its two arguments are the operator, and the rest of a sentence about it."""


def current_version() -> int:
    major, minor, patch = (int(part) for part in mx.__version__.split(".")[:3])
    return major * 10000 + minor * 100 + patch


def modernise(node: Node, version: int) -> str | None:
    """Upgrade `node` in place. Returns a note if its operator was renamed."""
    node.attrs = {f"__{k}__" if k.endswith(_HINTS) else k: v for k, v in node.attrs.items()}
    if node.is_variable:
        _clean_variable(node)
        return None
    if node.op == "WarpCTC" and node.inputs:
        node.op, node.attrs, node.inputs = "softmax", {"axis": "-1"}, node.inputs[:1]
        return f"The WarpCTC plug-in {node.name!r} is read as the softmax that it is at inference."
    for key in _DIVISORS if node.op != "Custom" else ():
        if node.attrs.get(key, "").strip().lstrip("+-").strip("0.L") == "" and key in node.attrs:
            raise ValueError(f"it is damaged: {node.name!r} has {key}=0, which must be at least 1")
    if version >= mxnet2.VERSION:
        mxnet2.respell(node)
    old = node.op
    node.op = _registered_name(node, version)
    if version < 905 and node.op in ("argmax", "argmin") and node.attrs.get("axis") == "-1":
        del node.attrs["axis"]  # it meant "all axes"
    # Gluon builds the backward pass even for inference, and fails on these two as they stand.
    if node.op == "argmax_channel":
        node.op, node.attrs = "argmax", {"axis": "1"}
    elif node.op == "sort":
        node.attrs.setdefault("axis", "-1")
    _complete_inputs(node, version)
    return None if canonical_name(old) == node.op else f"Upgraded operator {old} to {node.op}."


def with_old_pooling(graph: Graph, version: int) -> Graph | None:
    """`graph` with output sizes rounded up, as early pooling did; None if it cannot mean that."""
    if version >= 10000 or not any(map(_is_open_pooling, graph.nodes)):
        return None
    return with_pooling(graph, "full")


def with_pooling(graph: Graph, convention: str) -> Graph:
    """`graph` with this convention in each pooling layer that states none."""

    def settle(_: Entry, node: Node) -> None:
        if _is_open_pooling(node):
            node.attrs["pooling_convention"] = convention

    return rewritten(graph, settle)


def pooling_doubt(valid: Graph, full: Graph, shapes: Shapes) -> str | None:
    """A remark, if these shapes fit both variants of a graph and the two differ."""
    if shape_error(valid, shapes) or shape_error(full, shapes):
        return None
    layers = [[Entry(n) for n in g.nodes if n.op.startswith("Pooling")] for g in (valid, full)]
    small, large = infer_shapes(valid, layers[0], shapes), infer_shapes(full, layers[1], shapes)
    for a, b in zip(*layers):
        if a in small and b in large and small[a] != large[b]:
            used, other = ("x".join(map(str, shape[2:])) for shape in (small[a], large[b]))
            return (
                f"This old graph states no pooling convention, and both fit: {a.node.name!r} gives "
                f"{used} with 'valid', which is used, and {other} with 'full', the early default. "
                "Choose with --pooling valid or --pooling full (in Python, pooling=...)."
            )
    return None


def _is_open_pooling(node: Node) -> bool:
    return node.op in ("Pooling", "Pooling_v1") and "pooling_convention" not in node.attrs


def slot_names(node: Node) -> Sequence[str]:
    """What the operator calls each input; empty where MXNet does not say."""
    if node.subgraphs or node.is_variable or "num_args" in node.attrs:
        return ()
    try:
        return input_names(node.op, {k: v for k, v in node.attrs.items() if k[:2] != "__"})
    except mx.MXNetError:
        return ()


def _clean_variable(node: Node) -> None:
    # Old versions copied each operator's settings onto its weights.
    node.attrs = {key: value for key, value in node.attrs.items() if key.startswith("__")}
    if node.inputs or int(node.attrs.get("__dtype__", -1)) not in (-1, *NAME_OF_CODE):
        raise ValueError(f"it is damaged: the variable {node.name!r} is malformed")


def _registered_name(node: Node, version: int) -> str:
    op = node.op
    if op in _PYTHON_CALLBACKS:
        raise UnknownOperator(
            f"{node.name!r} is a custom NumpyOp or NDArrayOp, which cannot be saved"
        )
    spellings = (_RENAMED.get(op, op), op, f"_contrib_{op}", op.removeprefix("_contrib_"))
    name = next(filter(None, map(canonical_name, spellings)), None)
    if name is None:
        origin = "new in MXNet 2, or " * (version >= mxnet2.VERSION)
        raise UnknownOperator(
            f"the operator {op!r}",
            f"is not registered in MXNet {mx.__version__}; "
            f"it is {origin}a custom operator from a fork, plugin or library",
        )
    if name == "Custom" and not slot_names(Node(name, node.name, _without_count(node.attrs))):
        raise UnknownOperator(
            f"the custom operator {node.attrs.get('op_type')!r}",
            "is not registered; import the module that defines it, then call mxamp from Python",
        )
    return name


def _without_count(attrs: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in attrs.items() if key != "num_args"}


def _complete_inputs(node: Node, version: int) -> None:
    slots = slot_names(node)
    if node.inputs and (version < 900 or node.op.startswith("BatchNorm")):
        # Running statistics were not part of the graph.
        missing = slots[len(node.inputs) :]
        node.inputs += [Entry(Node("null", f"{node.name}_{slot}")) for slot in missing]
    expected = len(slots)
    if node.op in ("Concat", "add_n", "stack", "Crop"):
        expected = int(node.attrs.setdefault("num_args", str(len(node.inputs))))
    if expected and expected != len(node.inputs):
        raise ValueError(
            f"it is damaged: {node.name!r} ({node.op}) has {len(node.inputs)} inputs "
            f"and needs {expected}"
        )
