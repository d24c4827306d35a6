"""What a plan is made for, and the attributes by which a graph asks for more."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Callable

from mxamp._mxnet.dtypes import FASTEST, FLOAT32
from mxamp.compiler.backends import Backends
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.lowering import (
    Kept,
)
from mxamp.compiler.policy import Policy
from mxamp.graph.ir import GROUP_ATTR, Entry, Graph, Node
from mxamp.graph.rewrite import rewritten
from mxamp.graph.shapes import Shapes

# On a node traced inside `autocast` or `cast_model`: the precision that it asked for.
SCOPE_ATTR = "__mxamp_dtype__"
# On a Cast that only widens a stored parameter, so that plain MXNet can run the graph.
STORAGE_ATTR = "__mxamp_storage__"
# On a node that the pass adds, if `Options.marks_layers`: the name of the node that it serves.
LAYER_ATTR = "__mxamp_layer__"


@dataclass(frozen=True)
class Options:
    policy: Policy
    backends: Backends
    # Of variables, by name. The others keep their declared dtype, or get the inferred one.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    sparse: Collection[str] = ()  # variables whose value or gradient is sparse
    accumulating: Collection[str] = ()  # variables that may have grad_req='add'
    frozen: Collection[str] = ()  # variables that may need no gradient
    constant: Collection[str] = ()  # variables that need none for certain
    training: bool = True
    train_mode: bool | None = None  # None if the graph may be run in either mode
    declares_states: bool = True  # an executor must find the auxiliary states that it expects
    shapes: Shapes = field(default_factory=dict)  # of variables, in this call
    parameters: Collection[str] = ()  # variables that have the same shape in every call
    groups: Mapping[str, Backends] = field(default_factory=dict)  # by a node's `ctx_group`
    # False if some shapes come from later nodes or from data, which native operators cannot take.
    shapes_flow_forward: bool = True
    is_inlined: bool = False  # MXNet records its nodes one by one, and can differentiate twice
    marks_layers: bool = False
    is_explained: bool = False  # the decisions get shapes even where they need none
    kept: Collection[tuple[Hashable, Kept]] = ()  # by place; see levels.py
    # Finds the layers whose own gradients have to get the loss scale; see loss_layers.py.
    scaled_layers: Callable[[Graph], list[Node]] | None = None

    def runs(self, name: str) -> bool:
        """Whether this optional pass is on."""
        return name not in self.backends.of(self.policy.dtype).passes_off

    def placement(self, node: Node) -> tuple[Backend, Policy]:
        policy = self.policy.with_dtype(node.attrs.get(SCOPE_ATTR, self.policy.dtype))
        backends = self.groups.get(node.attrs.get(GROUP_ATTR, ""), self.backends)
        return backends.of(policy.dtype), policy

    def merging_scope(self, node: Node) -> object | None:
        """Equal for nodes that may become one native operator, and None for one that may not."""
        backend, policy = self.placement(node)
        is_overridden = node.op in policy.float32 or node.op in policy.low
        if backend.is_emulation or policy.dtype == FLOAT32 or is_overridden:
            return None
        return policy.dtype, node.attrs.get(GROUP_ATTR)


def depends_on_shapes(dtypes: Collection[str | None]) -> bool:
    """Whether the rules for scopes of these dtypes look at shapes."""
    return "bfloat16" in dtypes or FASTEST in dtypes


def in_float32(graph: Graph, names: Collection[str]) -> Graph:
    """`graph` with the nodes of these names in a float32 scope of their own."""

    def mark(_: Entry, node: Node) -> None:
        node.subgraphs = [in_float32(subgraph, names) for subgraph in node.subgraphs]
        if node.name in names and not node.is_variable:
            node.attrs[SCOPE_ATTR] = FLOAT32

    return rewritten(graph, mark) if names else graph


def stored_entry(entry: Entry) -> Entry:
    """The parameter behind a cast that only widens it; any other entry itself."""
    return entry.node.inputs[0] if STORAGE_ATTR in entry.node.attrs else entry


def without_storage_casts(graph: Graph) -> Graph:
    def skip(_: Entry, node: Node) -> Entry | None:
        return node.inputs[0] if STORAGE_ATTR in node.attrs else None

    return rewritten(graph, skip) if any(STORAGE_ATTR in x.attrs for x in graph.nodes) else graph
