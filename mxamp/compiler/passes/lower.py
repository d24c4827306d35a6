"""The pass that asks the rules about each node, and puts in the casts and moves between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count
from operator import itemgetter
from typing import Callable, NamedTuple

from mxamp._mxnet import mx
from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW
from mxamp.compiler import table
from mxamp.compiler.backends.interface import Backend, before_reshape
from mxamp.compiler.decisions import CastGraph, Decision, Place
from mxamp.compiler.lowering import (
    Call,
    Kept,
    Lowering,
    Operand,
    Substitute,
    ValueType,
    rounded,
    stored,
)
from mxamp.compiler.options import (
    LAYER_ATTR,
    SCOPE_ATTR,
    Options,
    depends_on_shapes,
    without_storage_casts,
)
from mxamp.compiler.passes.fusion import Part
from mxamp.compiler.passes.gradient_sums import APART_ATTR, with_private_inputs
from mxamp.compiler.passes.repairs import with_whole_control_flow_gradients
from mxamp.compiler.policy import Policy
from mxamp.compiler.rules import lower
from mxamp.compiler.rules.compiled import Compiled
from mxamp.compiler.rules.layouts import moving_channels
from mxamp.compiler.rules.registry import PATTERNS, Match
from mxamp.compiler.surroundings import Surroundings
from mxamp.graph.analyses import (
    leaves_extent_open,
    user_counts,
)
from mxamp.graph.control_flow import subgraph_bindings
from mxamp.graph.ir import GROUP_ATTR, Entry, Graph, Node, typed_variable
from mxamp.graph.patterns import matches, uses_of_nodes
from mxamp.graph.rewrite import rewritten, wide_attrs, wide_dtype, widened
from mxamp.graph.shapes import Shape, infer_shapes

# MXNet sums a value's gradient in the value's dtype, where a long sum of low terms stalls.
_MAX_LOW_TERMS = 7


class Value(NamedTuple):
    """What an entry of the old graph has become."""

    entry: Entry
    type: ValueType
    sparse: bool = False
    is_blocked: bool = False
    is_channels_last: bool = False
    is_rounded: bool = True  # False leaves the rounding to the ReLU that uses it
    origin: Entry | None = None  # the entry of the old graph


class CastPass:
    def __init__(self, graph: Graph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._outputs, self._users = graph.used_outputs(), user_counts(graph)
        self._uses = uses_of_nodes(graph)
        self._values: dict[Entry, Value] = {}
        self._decisions: dict[Node, list[Decision]] = {}
        self._parts: dict[Node, tuple[Part, Place]] = {}
        self._casts: dict[Hashable, Entry] = {}
        self._shares: Counter[Hashable] = Counter()
        self._numbers = count()
        self._around = Surroundings(graph, options)
        self._places: dict[Node, Place] = {
            node: (len(graph.nodes), position) for position, node in enumerate(graph.nodes)
        }
        self._kept = dict(sorted(options.kept, key=itemgetter(1)))
        self._names = {node.name for node in graph.nodes}
        self._name_counts: Counter[str] = Counter()
        # Inference on the all-float32 twin tells floats from indices whatever the mix of types.
        self._twin = widened(graph, options.dtypes)
        self._twins = dict(zip(graph.used_entries(), self._twin.used_entries()))
        self._wide_types = self._twin.infer_types()
        dtypes = {options.policy.dtype, *(node.attrs.get(SCOPE_ATTR) for node in graph.nodes)}
        self._needs_shapes = options.is_explained or depends_on_shapes(dtypes)

    @cached_property
    def _shapes(self) -> dict[Entry, Shape]:
        if self._needs_shapes and self._options.shapes:
            with suppress(mx.MXNetError):  # running the graph will report it
                return infer_shapes(self._twin, list(self._wide_types), self._options.shapes)
        return {}

    def result(self) -> CastGraph:
        graph = rewritten(self._graph, self._replace, self._head)
        decisions = [each for found in self._decisions.values() for each in found]
        return CastGraph(graph, decisions, self._twin, self._shapes, self._parts)

    def _replace(self, old: Entry, _: Node) -> Entry:
        node = old.node
        if old not in self._values:
            values = [self._variable(node)] if node.is_variable else self._operator(node)
            for entry, value in zip(self._outputs[node], values):
                value = value._replace(origin=entry)
                if self._options.training and self._users[entry] > _MAX_LOW_TERMS:
                    value = self._widened(value, node)
                elif value.type.storage in LOW:
                    self._keep_apart(value.entry.node)
                self._values[entry] = value
        return self._values[old].entry

    def _head(self, old: Entry, _: Entry) -> Entry:
        value, asked = self._values[old], old.node.attrs.get("dtype")
        if asked in LOW and value.type.dtype in CASTABLE:
            return self._as(value, stored(asked), old.node)
        return self._widened(value, old.node).entry

    def _variable(self, node: Node) -> Value:
        options = self._options
        dtype = options.dtypes.get(node.name) or node.declared_dtype
        dtype = dtype or self._wide_types[self._twins[Entry(node)]]
        sparse = node.name in options.sparse or int(node.attrs.get("__storage_type__", 0)) > 0
        return Value(Entry(typed_variable(node, dtype)), stored(dtype), sparse)

    def _operator(self, node: Node) -> list[Value]:
        inputs = [self._values[entry] for entry in node.inputs]
        if node.op in ("Cast", "amp_cast", "amp_multicast") and (casts := self._cast(node, inputs)):
            return casts
        attrs = {key: value for key, value in node.attrs.items() if key != SCOPE_ATTR}
        inputs, lowering = self._lowered(node, attrs)
        if any(lowering.inputs) or lowering.output.emulated:
            attrs = wide_attrs(attrs)
        elif attrs.get("dtype") in LOW:  # zeros(dtype='float16') and the like
            lowering = Lowering(lowering.inputs, stored(attrs["dtype"]))
        sources = [
            self._as(value, want, node, i in lowering.takes_channels_last)
            for i, (value, want) in enumerate(zip(inputs, lowering.inputs))
        ]
        new = Node(node.op, node.name, attrs, sources, self._subgraphs(node, inputs))
        results = self._carried_out(node, new, lowering.substitute)
        sparse = any(value.sparse for value in inputs) and node.op not in table.DENSE_FROM_SPARSE
        if node.op == "cast_storage":
            sparse = attrs["stype"] != "default"
        if inputs and not inputs[0].is_rounded:
            owed = inputs[0].type
            entry = self._as(Value(results(0), stored(FLOAT32)), owed, node)
            return [Value(entry, owed if lowering.output.dtype in LOW else rounded(owed.precision))]
        kept = _precision_kept(node, inputs, lowering)
        return [
            self._result(entry, results(entry.output), lowering, kept)._replace(
                sparse=sparse,
                is_blocked=lowering.is_blocked,
                is_channels_last=lowering.is_channels_last,
            )
            for entry in self._outputs[node]
        ]

    def _lowered(self, node: Node, attrs: Mapping[str, str]) -> tuple[list[Value], Lowering]:
        """By the first pattern that ends here and has a native operator, or else by itself."""
        decisions = self._decisions[node] = []
        for match, inner in chain(self._matches(node), [(Match(node.op, attrs, node.inputs), [])]):
            decision = self._decide(node, match, inner)
            # A decomposition knows nothing of the nodes that a pattern has absorbed.
            is_compiled = isinstance(decision.lowering.substitute, Compiled)
            is_taken = (decision.lowering.is_native and not is_compiled) or not inner
            decisions.append(decision if is_taken else decision._replace(nodes=()))
            if is_taken:
                break
        for absorbed in inner:
            earlier = self._decisions.get(absorbed, ())
            self._decisions[absorbed] = [each._replace(nodes=()) for each in earlier]
        return [self._values[entry] for entry in match.inputs], decision.lowering

    def _matches(self, node: Node) -> Iterator[tuple[Match, list[Node]]]:
        """Each with the nodes before `node` that it absorbs, in the graph's order."""
        options = self._options
        is_wanted = node.op in PATTERNS and options.runs("patterns")
        scope = options.merging_scope(node) if is_wanted else None
        for pattern, replacement in PATTERNS[node.op] if scope else ():
            for found in matches(pattern, Entry(node)):
                inner = sorted(found.inner, key=self._places.__getitem__)
                is_fit = {*map(options.merging_scope, inner)} == {scope}
                if (
                    is_fit
                    and not found.read_elsewhere(self._uses)
                    and (match := replacement(found))
                ):
                    yield match, inner

    def _decide(self, node: Node, match: Match, inner: Sequence[Node]) -> Decision:
        options, operands = self._options, list(map(self._operand, match.inputs))
        backend, policy = options.placement(node)
        if not options.shapes_flow_forward:
            backend = backend.portable()
        covered = (*inner, node)
        places = [self._places[each] for each in covered]
        call = Call(
            match.op,
            match.attrs,
            operands,
            options.training,
            train_mode=options.train_mode,
            feeds_products=node in self._around.feeding_products,
            feeds_normalization=node in self._around.feeding_normalization,
            feeds_images=node in self._around.feeding_images,
            feeds_layers=node in self._around.feeding_layers,
            has_other_ranks_convolved=self._around.has_other_ranks_convolved,
            may_need_second_derivative=options.is_inlined and options.training,
            declares_states=options.declares_states,
            is_attention=node in self._around.attention,
            kept=max(self._kept.get(place, Kept.NOTHING) for place in places),
        )
        nodes = [(each.name, each.op) for each in covered]
        twins = [self._twins[entry] for entry in match.inputs]
        lowering = self._lower(node, backend, policy, call)
        return Decision(backend, policy, call, lowering, nodes, twins, places)

    def _lower(self, node: Node, backend: Backend, policy: Policy, call: Call) -> Lowering:
        return lower(backend, policy, call)

    def _operand(self, old: Entry) -> Operand:
        value, node = self._values[old], old.node
        return Operand(
            value.type.dtype,
            self._shapes.get(self._twins[old]),
            has_fixed_shape=node in self._around.weights,
            is_weight=node in self._around.learnt,
            is_sparse=value.sparse,
            # `diagnose` gets gradients by `autograd.grad`, for which no weight is like a variable.
            is_computed=self._options.marks_layers or not value.entry.node.is_variable,
            is_blocked=value.is_blocked,
            is_channels_last=value.is_channels_last,
            may_need_gradient=self._options.training and node not in self._around.constant,
            may_be_frozen=node in self._around.frozen,
            awaits_shape=node in self._around.awaiting,
            is_first_state=leaves_extent_open(node),
        )

    def _output_type(self, old: Entry, lowering: Lowering) -> ValueType:
        return lowering.output_type(old.output)

    def _result(self, old: Entry, entry: Entry, lowering: Lowering, kept: str) -> Value:
        dtype = self._wide_types[self._twins[old]]
        if dtype != FLOAT32:
            return Value(entry, stored(dtype))
        want = self._output_type(old, lowering)
        if want.precision == FLOAT32:
            return Value(entry, rounded(kept))
        if want.storage in LOW:
            return Value(entry, want)
        if want.emulated and kept != want.precision and old in self._around.before_relu:
            return Value(entry, want, is_rounded=False)
        return Value(self._as(Value(entry, rounded(kept), origin=old), want, old.node), want)

    def _carried_out(
        self, old: Node, node: Node, substitute: Substitute | None
    ) -> Callable[[int], Entry]:
        """What stands for each output of `node`, by its number."""

        def apply(op: str, *inputs: Entry, **attrs: object) -> Entry:
            return self._new_node(op, node.name, attrs, inputs, node)

        if isinstance(substitute, Compiled):
            self._parts[node] = substitute.part, self._places[old]
            return partial(
                Entry, apply("make_loss", Entry(node)).node if substitute.is_loss else node
            )
        if substitute is None:
            return partial(Entry, node)
        result = substitute(apply, node.inputs, node.attrs)
        if isinstance(result, list):
            return result.__getitem__
        return partial(Entry, replace(result.node, name=node.name))

    def _cast(self, node: Node, inputs: list[Value]) -> list[Value] | None:
        """The user's own cast between float32 and a low type is honoured, by our operators."""
        if node.op == "amp_multicast":  # each user of these values equalises them itself
            return [inputs[entry.output] for entry in self._outputs[node]]
        (value,), dtype = inputs, node.attrs["dtype"]
        if value.type.dtype not in CASTABLE:
            return inputs if node.op == "amp_cast" else None
        if dtype == FLOAT32:
            return [self._widened(value, node)]
        if dtype in LOW:
            return [Value(self._as(value, stored(dtype), node), stored(dtype))]
        return None

    def _widened(self, value: Value, user: Node) -> Value:
        if value.type.dtype not in LOW and not value.is_channels_last:
            return value
        entry, wide = self._as(value, stored(FLOAT32), user), rounded(value.type.precision)
        return value._replace(entry=entry, type=wide, is_channels_last=False)

    def _as(
        self, value: Value, want: ValueType | None, user: Node, is_channels_last: bool = False
    ) -> Entry:
        if want is None:
            return value.entry
        options, source = self._options, value.entry.node
        backend, origin = options.placement(user)[0], value.origin and value.origin.node
        has_shape = source.is_variable or (
            options.shapes_flow_forward and origin not in self._around.awaiting
        )
        if value.sparse or not has_shape:
            backend = backend.portable()
        shape = self._shapes.get(self._twins[value.origin], ()) if value.origin else ()
        is_computed = not (source.is_variable or origin in self._around.weights or value.sparse)
        # amp_cast fails on a view whose axes are not those of the oneDNN array behind it.
        is_reshaped = origin in self._around.before_view
        is_viewed = is_reshaped or origin in self._around.after_view
        if value.is_channels_last == is_channels_last:
            is_activation = is_computed and 1 <= len(shape) <= 5 and not is_viewed
            steps = backend.steps(value.type, want, is_activation)
        else:
            steps = moving_channels(backend, value.type, want, len(shape), is_channels_last)
        if options.training and shape and is_reshaped:
            steps = before_reshape(steps, has_shape)
        entry, group = value.entry, user.attrs.get(GROUP_ATTR) if options.groups else None
        for op, attrs in steps:
            key = (entry, op, tuple(attrs.items()), group)
            is_full = options.training and self._shares[key] >= _MAX_LOW_TERMS
            if key not in self._casts or is_full:
                stem = f"{source.name}_{attrs.get('dtype', want.precision)}"
                self._casts[key] = self._new_node(op, stem, attrs, [entry], user)
                self._shares[key] = 0
                self._keep_apart(self._casts[key].node)
            self._shares[key] += 1
            entry = self._casts[key]
        return entry

    def _keep_apart(self, node: Node) -> None:
        """MXNet would merge it with an equal node, and so give it that one's users too."""
        if self._options.training and node.inputs and node.op != "Custom":
            node.attrs.setdefault(APART_ATTR, str(next(self._numbers)))

    def _new_node(
        self,
        op: str,
        stem: str,
        attrs: Mapping[str, object],
        inputs: Collection[Entry],
        beside: Node,
    ) -> Entry:
        name = stem
        while name in self._names:
            self._name_counts[stem] += 1
            name = f"{stem}_{self._name_counts[stem]}"
        self._names.add(name)
        text = {key: str(value) for key, value in attrs.items()}
        if self._options.groups and GROUP_ATTR in beside.attrs:
            text[GROUP_ATTR] = beside.attrs[GROUP_ATTR]
        if self._options.marks_layers:
            text[LAYER_ATTR] = beside.name
        return Entry(Node(op, name, text, list(inputs)))

    def _subgraphs(self, node: Node, inputs: list[Value]) -> list[Graph]:
        """Control flow takes and returns float32, and is cast on the inside."""
        result = list(node.subgraphs)
        for number, positions in enumerate(subgraph_bindings(node)):
            names = [variable.name for variable in result[number].variables]
            options = Options(
                self._options.placement(node)[1],
                self._options.backends.portable(),
                {name: wide_dtype(inputs[i].type.dtype) for name, i in zip(names, positions)},
                self._options.sparse,
                accumulating=names,
                frozen=self._options.frozen,
                training=self._options.training,
            )
            inner = without_storage_casts(result[number])
            if options.training:
                inner = with_whole_control_flow_gradients(inner, options.dtypes)
            cast = CastPass(inner, options).result().graph
            result[number] = with_private_inputs(cast, names, ()) if options.training else cast
        return result


def _precision_kept(node: Node, inputs: list[Value], lowering: Lowering) -> str:
    """Values that are only moved stay rounded, which saves rounding them again."""
    precisions = {
        want.precision if want and want.precision in LOW else value.type.precision
        for value, want in zip(inputs, lowering.inputs)
    }
    if len(precisions) == 1 and precisions < set(LOW) and table.is_exact(node.op, node.attrs):
        return precisions.pop()
    return FLOAT32
