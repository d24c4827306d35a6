"""For inference in real bfloat16: casting the weights once, and again only when they change.

Besides the cast this saves oneDNN's reordering, which it does once for an array that stays.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import use_plain_layout
from mxamp.graph.analyses import made_of
from mxamp.graph.ir import Entry, Graph, Node, typed_variable
from mxamp.graph.rewrite import rewritten
from mxamp.graph.running import Program
from mxamp.kernels import kernels_for
from mxamp.kernels.operators import NATIVE_PREFIX

_OWN_LAYERS = ("dense", "convolution", "deconvolution")
_LAYERS = ("Convolution", "FullyConnected", *(NATIVE_PREFIX + name for name in _OWN_LAYERS))
_OWN_PREPARATIONS = ("transpose", "narrow_bfloat16", "widen_float16", "widen_bfloat16")
_PREPARATIONS = {"Cast", "amp_cast", "Concat", "_zeros", "transpose"}
_PREPARATIONS.update(NATIVE_PREFIX + name for name in _OWN_PREPARATIONS)


class WeightCache:
    """`graph` is the given one with a variable for each weight that it cast to bfloat16."""

    def __init__(self, graph: Graph, parameters: Collection[str]) -> None:
        weights = _cast_weights(graph, parameters)
        self._names = {entry: f"{entry.node.name}_cached" for entry in weights}

        def replace(old: Entry, _: Node) -> Entry | None:
            name = self._names.get(old)
            return Entry(typed_variable(Node("null", name), "bfloat16")) if name else None

        self.graph = rewritten(graph, replace)
        casts = Graph(weights, graph.attrs)
        self._sources = [variable.name for variable in casts.variables]
        self._program = Program(casts) if weights else None
        self.holds_weights = bool(weights)
        self._lock = threading.Lock()  # several threads may serve one model
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._checksums: list[int] | None = None
            self._weights: dict[str, NDArray] = {}

    def weights(self, values: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """The new variables' values for these values of the parameters."""
        if self._program is None:
            return {}
        arrays = [values[name] for name in self._sources]
        with self._lock:
            checksums = kernels_for(mx.cpu()).checksums(arrays)
            if checksums is None or checksums != self._checksums:
                for array in arrays:
                    use_plain_layout(array)  # or each checksum would need a copy
                self._weights = dict(zip(self._names.values(), self._program(values)))
                self._checksums = checksums
            return self._weights


def _cast_weights(graph: Graph, parameters: Collection[str]) -> list[Entry]:
    constant = made_of(graph, parameters, lambda node: node.op in _PREPARATIONS)
    layers = (node for node in graph.nodes if node.op in _LAYERS)
    weights = dict.fromkeys(entry for node in layers for entry in node.inputs[1:])
    return [x for x in weights if x.node in constant and _narrows(x.node)]


def _narrows(node: Node) -> bool:
    dtype = node.attrs.get("dtype") or node.attrs.get("out_type")
    return node.op == f"{NATIVE_PREFIX}narrow_bfloat16" or dtype == "bfloat16"
