"""The one pass that puts casts into a graph, for blocks, Modules and conversion alike."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW
from mxamp.casting import table
from mxamp.casting.deconvolution import deconvolve
from mxamp.casting.graph import Entry, Graph, Node, integers, typed_variable
from mxamp.casting.lowering import PORTABLE_CPU, Form, Lowering, Plan, guarded, plain
from mxamp.casting.policy import Policy

# On a node traced inside `autocast` or `cast_model`: the precision that it asked for.
SCOPE_ATTR = "__mxamp_dtype__"
# On a Cast that only widens a stored parameter, so that plain MXNet can run the graph.
STORAGE_ATTR = "__mxamp_storage__"

# From this many users on, MXNet sums a value's gradient by adding in place.
_IN_PLACE_SUM = 8
_DENSE_FROM_SPARSE = ("dot", "Embedding", "_contrib_SparseEmbedding", "FullyConnected", "take")


@dataclass(frozen=True)
class Options:
    policy: Policy
    lowering: Lowering
    # Of variables, by name. The others keep their declared dtype, or get the inferred one.
    dtypes: Mapping[str, str] = field(default_factory=dict)
    sparse: Collection[str] = ()  # variables whose value or gradient is sparse
    accumulating: Collection[str] = ()  # variables that may have grad_req='add'
    excluded: Collection[str] = ()  # nodes to run in float32
    training: bool = True
    # False if some shapes come from later nodes or from data, which native operators cannot take.
    shapes_flow_forward: bool = True


class _Value(NamedTuple):
    entry: Entry
    form: Form
    sparse: bool = False


def cast_graph(graph: Graph, options: Options) -> Graph:
    """A new graph with the same variables, in the same order, and float32 outputs."""
    return _Pass(graph, options).run()


def widened(graph: Graph, dtypes: Mapping[str, str]) -> tuple[Graph, dict[Node, Node]]:
    """`graph` with float32 in place of every low type, and each node's counterpart there."""
    twins: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.is_variable:
            dtype = dtypes.get(node.name) or node.declared_dtype
            twins[node] = typed_variable(node, _wide(dtype)) if dtype else node
        else:
            inputs = [Entry(twins[source], output) for source, output in node.inputs]
            subgraphs = [widened(subgraph, {})[0] for subgraph in node.subgraphs]
            twins[node] = Node(node.op, node.name, _wide_attrs(node.attrs), inputs, subgraphs)
    heads = [Entry(twins[node], output) for node, output in graph.heads]
    return Graph(heads, graph.attrs), twins


def _wide(dtype: str) -> str:
    return FLOAT32 if dtype in LOW else dtype


def _wide_attrs(attrs: Mapping[str, str]) -> dict[str, str]:
    return {key: _wide(value) if key == "dtype" else value for key, value in attrs.items()}


class _Pass:
    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._values: dict[Entry, _Value] = {}
        self._casts: dict[tuple[Entry, str, str | None], Entry] = {}
        self._shares: Counter[tuple[Entry, str, str | None]] = Counter()
        self._users = Counter(entry for node in graph.nodes for entry in node.inputs)
        self._crowded: set[Entry] = set()
        self._names = {node.name for node in graph.nodes}
        self._name_counts: Counter[str] = Counter()
        self._outputs: dict[Node, list[Entry]] = defaultdict(list)
        for entry in graph.used_entries():
            self._outputs[entry.node].append(entry)
        # Inference on the all-float32 twin tells floats from indices whatever the mix of types.
        twin, twins = widened(graph, options.dtypes)
        types = twin.infer_types()
        self._wide_types = {e: types[Entry(twins[e.node], e.output)] for e in graph.used_entries()}

    def run(self) -> Graph:
        for node in self._graph.nodes:
            values = self._variable(node) if node.is_variable else self._operator(node)
            for entry, value in zip(self._outputs[node], values):
                self._values[entry] = value
                if self._users[entry] >= _IN_PLACE_SUM:
                    self._crowded.add(value.entry)
        return Graph([self._head(head) for head in self._graph.heads], self._graph.attrs)

    def _variable(self, node: Node) -> list[_Value]:
        options = self._options
        dtype = options.dtypes.get(node.name) or node.declared_dtype
        dtype = dtype or self._wide_types[Entry(node)]
        sparse = node.name in options.sparse or int(node.attrs.get("__storage_type__", 0)) > 0
        return [_Value(Entry(typed_variable(node, dtype)), plain(dtype), sparse)]

    def _operator(self, node: Node) -> list[_Value]:
        inputs = [self._values[entry] for entry in node.inputs]
        if STORAGE_ATTR in node.attrs:
            return inputs
        if node.op == "amp_multicast":  # each user of these values equalises them itself
            return [inputs[entry.output] for entry in self._outputs[node]]
        if node.op in ("Cast", "amp_cast") and (cast := self._explicit_cast(node, inputs[0])):
            return [cast]

        attrs = {key: value for key, value in node.attrs.items() if key != SCOPE_ATTR}
        policy = self._options.policy.with_dtype(
            node.attrs.get(SCOPE_ATTR, self._options.policy.dtype)
        )
        has_sparse = any(value.sparse for value in inputs)
        # A cast would make sparse values and gradients dense.
        stays_wide = node.name in self._options.excluded or has_sparse
        plan = self._options.lowering.plan(
            policy.with_dtype(FLOAT32) if stays_wide else policy,
            node.op,
            attrs,
            [value.form.dtype for value in inputs],
        )
        if any(plan.inputs):
            attrs = _wide_attrs(attrs)
        elif attrs.get("dtype") in LOW:  # zeros(dtype='float16') and the like
            plan = Plan(plan.inputs, plain(attrs["dtype"]))
        sources = [self._as(value, form) for value, form in zip(inputs, plan.inputs)]
        new = Node(node.op, node.name, attrs, sources, self._subgraphs(node, inputs, policy))
        if node.op == "Deconvolution" and not sources[1].node.is_variable:
            new = self._with_computed_weight(new)
        sparse = has_sparse and node.op not in _DENSE_FROM_SPARSE
        if node.op == "cast_storage":
            sparse = attrs["stype"] != "default"
        made = self._form_made(node, inputs, plan.compute)
        return [
            self._result(entry, new, made, plan.compute, sparse) for entry in self._outputs[node]
        ]

    def _with_computed_weight(self, node: Node) -> Node:
        if self._options.lowering.low_kernels or not self._options.training:
            return node

        def apply(op: str, *inputs: Entry, **attrs: object) -> Entry:
            text = {key: str(value) for key, value in attrs.items()}
            return Entry(Node(op, self._new_name(node.name), text, list(inputs)))

        return deconvolve(apply, node.inputs, node.attrs).node

    def _form_made(self, node: Node, inputs: list[_Value], compute: Form) -> Form:
        """Values that are only moved stay rounded, which saves rounding them again."""
        precisions = {value.form.precision for value in inputs}
        if len(precisions) == 1 and precisions < set(LOW) and table.is_exact(node.op, node.attrs):
            return Form(compute.dtype, precisions.pop())
        return plain(compute.dtype)

    def _result(self, old: Entry, node: Node, made: Form, compute: Form, sparse: bool) -> _Value:
        entry, dtype = Entry(node, old.output), self._wide_types[old]
        if dtype != FLOAT32:
            return _Value(entry, plain(dtype), sparse)
        if compute.precision == compute.dtype:
            return _Value(entry, made, sparse)
        return _Value(self._as(_Value(entry, made), compute), compute)

    def _explicit_cast(self, node: Node, value: _Value) -> _Value | None:
        """The user's own cast between float32 and a low type is honoured, by our operators."""
        dtype = node.attrs["dtype"]
        if value.form.dtype not in CASTABLE:
            return value if node.op == "amp_cast" else None
        if dtype not in CASTABLE:
            return None
        precision = value.form.precision if dtype == FLOAT32 else dtype
        return _Value(self._as(value, plain(dtype)), Form(dtype, precision))

    def _as(self, value: _Value, want: Form | None) -> Entry:
        if want is None:
            return value.entry
        options, source = self._options, value.entry.node
        lowering = options.lowering
        suits_native = not value.sparse and (options.shapes_flow_forward or source.is_variable)
        if not (lowering.low_kernels or suits_native):
            lowering = PORTABLE_CPU
        steps = lowering.steps(value.form, want)
        accumulates = source.is_variable and source.name in options.accumulating
        if options.training and (accumulates or value.entry in self._crowded):
            steps = guarded(steps, value.form.dtype)
        entry = value.entry
        for op, attrs in steps:
            key = (entry, op, attrs.get("dtype"))
            # Users of one low cast have their gradients summed in low precision: keep them few.
            is_full = self._shares[key] >= _IN_PLACE_SUM and options.training and want.dtype in LOW
            if key not in self._casts or is_full:
                name = self._new_name(f"{source.name}_{attrs.get('dtype', want.precision)}")
                self._casts[key], self._shares[key] = Entry(Node(op, name, dict(attrs), [entry])), 0
            self._shares[key] += 1
            entry = self._casts[key]
        return entry

    def _new_name(self, stem: str) -> str:
        name = stem
        while name in self._names:
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
        self._names.add(name)
        return name

    def _head(self, head: Entry) -> Entry:
        value = self._values[head]
        asked_low = head.node.attrs.get("dtype") in LOW
        if value.form.dtype in LOW and not asked_low:
            return self._as(value, plain(FLOAT32))
        return value.entry

    def _subgraphs(self, node: Node, inputs: list[_Value], policy: Policy) -> list[Graph]:
        """Control flow takes and returns float32, and is cast on the inside."""
        dtypes = [_wide(value.form.dtype) for value in inputs]
        bindings = _subgraph_bindings(node)
        if bindings is None:
            return node.subgraphs
        lowering = self._options.lowering
        result = []
        for subgraph, positions in zip(node.subgraphs, bindings):
            names = [variable.name for variable in subgraph.variables]
            options = replace(
                self._options,
                policy=policy,
                lowering=lowering if lowering.low_kernels else PORTABLE_CPU,
                dtypes={name: dtypes[position] for name, position in zip(names, positions)},
                accumulating=names,
            )
            result.append(cast_graph(subgraph, options))
        return result


def _subgraph_bindings(node: Node) -> list[list[int]] | None:
    """For each subgraph, the input of `node` that feeds each of its variables."""

    def numbers(key: str) -> list[int]:
        return integers(node.attrs[key])

    if node.op == "_foreach":
        places = numbers("in_data_locs") + numbers("in_state_locs") + numbers("remain_locs")
        return [sorted(range(len(places)), key=places.__getitem__)]
    if node.op == "_while_loop":
        return [numbers("cond_input_locs"), numbers("func_input_locs")]
    if node.op == "_cond":
        return [numbers(f"{part}_input_locs") for part in ("cond", "then", "else")]
    return None
