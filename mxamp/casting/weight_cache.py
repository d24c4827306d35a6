"""For inference in real bfloat16: casting the weights once, and again only when they change.

Besides the cast this saves oneDNN's reordering, which it does once for an array that stays.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Collection, Mapping

from mxamp._mxnet import NDArray, mx
from mxamp.graph.analyses import made_of
from mxamp.graph.ir import Entry, Graph, Node, typed_variable
from mxamp.graph.rewrite import rewritten
from mxamp.graph.running import Program
from mxamp.kernels import kernels_for
from mxamp.kernels.operators import NATIVE_PREFIX

_OWN_LAYERS = ("dense", "convolution", "deconvolution")
_LAYERS = ("Convolution", "FullyConnected", *(NATIVE_PREFIX + name for name in _OWN_LAYERS))
_PREPARATIONS = ("Cast", "amp_cast", "Concat", "_zeros", "transpose")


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
            self._arrays: list[NDArray] = []
            self._versions: list[int] | None = None
            self._weights: dict[str, NDArray] = {}

    def weights(self, values: Mapping[str, NDArray]) -> dict[str, NDArray]:
        """The new variables' values for these values of the parameters."""
        if self._program is None:
            return {}
        arrays = [values[name] for name in self._sources]
        with self._lock:
            versions = kernels_for(mx.cpu()).versions(arrays)
            is_same = versions == self._versions and all(map(operator.is_, arrays, self._arrays))
            if versions is None or not is_same:
                self._weights = dict(zip(self._names.values(), self._program(values)))
                self._arrays, self._versions = arrays, versions
            return self._weights


def _cast_weights(graph: Graph, parameters: Collection[str]) -> list[Entry]:
    constant = made_of(
        graph, parameters, lambda x: x.op in _PREPARATIONS or x.op.startswith(NATIVE_PREFIX)
    )
    layers = (node for node in graph.nodes if node.op in _LAYERS)
    weights = dict.fromkeys(entry for node in layers for entry in node.inputs[1:])
    return [x for x in weights if x.node in constant and _narrows(x.node)]


def _narrows(node: Node) -> bool:
    dtype = node.attrs.get("dtype") or node.attrs.get("out_type")
    return node.op == f"{NATIVE_PREFIX}narrow_bfloat16" or dtype == "bfloat16"
