"""Who sums the gradient of a value that has several users.

MXNet may ask any backward pass to add to a gradient in place: when the value has many users, by a
count that the environment sets, or when it is a variable with grad_req='add'. mxamp's operators are
not told of that request and would overwrite the sum, and so do some of MXNet's. So each of
them reads only values that nothing else reads, and MXNet's copy does the adding for it.

MXNet also merges equal nodes before it runs a graph, which gives a value users that no pass has
seen. It never merges nodes whose attributes differ, so a number of its own keeps a node apart.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterable
from itertools import count

from mxamp.compiler import table
from mxamp.graph.analyses import made_of, user_counts
from mxamp.graph.ir import GROUP_ATTR, Entry, Graph, Node, integers
from mxamp.graph.merging import uses_of_entries
from mxamp.graph.rewrite import rewritten
from mxamp.kernels.operators import NATIVE_PREFIX

APART_ATTR = "__mxamp_apart__"
_MAX_TERMS = 7  # one below the default of MXNET_EXEC_INPLACE_GRAD_SUM_CAP


def can_add(op: str) -> bool:
    """Whether its backward pass honours a request to add to a gradient."""
    return not (op in table.CANNOT_ADD or op.startswith(NATIVE_PREFIX))


def with_private_inputs(
    graph: Graph, accumulating: Collection[str], constant: Collection[str]
) -> Graph:
    """`graph`, in which no gradient of an operator that cannot add is ever a term of a sum.

    The variables in `accumulating` may have grad_req='add', and those in `constant` no gradient.
    """
    users, without_gradient, numbers = user_counts(graph), made_of(graph, constant), count()
    reads = [(node, i) for node in graph.nodes for i in _inputs_that_cannot_be_added_to(node)]
    reads = [(node, i) for node, i in reads if node.inputs[i].node not in without_gradient]
    copied = {
        (node, i) for node, i in reads if not _is_private(node.inputs[i], users, accumulating)
    }
    copied.update(_terms_that_accumulate(graph, accumulating))
    copies = Counter(node.inputs[i] for node, i in copied)
    sources = {node.inputs[i].node for node, i in reads if (node, i) not in copied}
    in_graph_memory: dict[Entry, Entry] = {}

    def copy_of(entry: Entry, user: Node) -> Entry:
        # A copy of a computed value shares its memory, and one of a variable does not.
        op, attrs = ("_copy", {})
        if entry.node.is_variable:
            op, attrs = "Cast", {"dtype": str(entry.node.declared_dtype)}
        attrs.update(user.hidden_attrs, **{APART_ATTR: f"copy{next(numbers)}"})
        return Entry(Node(op, f"{entry.node.name}_{attrs[APART_ATTR]}", attrs, [entry]))

    def separate(old: Entry, node: Node) -> None:
        if old.node in sources and not node.is_variable:
            node.attrs.setdefault(APART_ATTR, f"node{next(numbers)}")
        for i, source in enumerate(old.node.inputs):
            if (old.node, i) not in copied:
                continue
            copied.remove((old.node, i))  # a node comes here once for each of its outputs
            if source.node.is_variable and copies[source] > 1:
                if source not in in_graph_memory:
                    in_graph_memory[source] = copy_of(node.inputs[i], node)
                node.inputs[i] = in_graph_memory[source]
            node.inputs[i] = copy_of(node.inputs[i], node)

    return rewritten(graph, separate) if reads or copied else graph


def _inputs_that_cannot_be_added_to(node: Node) -> Iterable[int]:
    if can_add(node.op):
        return ()
    needs = node.attrs.get("needs_gradient", "")
    written = integers(node.attrs.get("writes", ""))  # these must not be copies
    return (i for i in range(len(node.inputs)) if needs[i : i + 1] != "0" and i not in written)


def _terms_that_accumulate(graph: Graph, names: Collection[str]) -> Iterable[tuple[Node, int]]:
    """A sum would keep its gradient in such a term's array, on top of earlier passes'."""
    for node in graph.nodes:
        for i, entry in enumerate(node.inputs if node.op in table.HANDS_GRADIENT_ON else ()):
            if entry.node.is_variable and entry.node.name in names:
                yield node, i


def _is_private(entry: Entry, users: Counter[Entry], accumulating: Collection[str]) -> bool:
    source = entry.node
    if source.is_variable:
        return users[entry] == 1 and source.name not in accumulating
    # A Custom operator hands each of its attributes to Python, so it cannot take a number.
    return users[entry] == 1 and source.op not in table.HANDS_GRADIENT_ON and source.op != "Custom"


def with_short_sums(graph: Graph, weights: Collection[str], constant: Collection[str]) -> Graph:
    """`graph`, in which no activation has so many users that MXNet sums their gradients in place.

    Such a sum is garbage if a term is in one of oneDNN's layouts, and it overwrites a term that a
    residual sum has also handed to another operator. So the users read a tree of copies, which
    share the activation's memory.
    """
    new = rewritten(graph, lambda *_: None)
    left, numbers = made_of(new, weights) | made_of(new, constant), count()
    for entry, uses in uses_of_entries(new).items():
        readers = deque((node, place) for node, place in uses if node is not None)
        while entry.node not in left and len(readers) + (entry in new.heads) > _MAX_TERMS:
            attrs = {k: v for k, v in entry.node.attrs.items() if k == GROUP_ATTR}
            attrs[APART_ATTR] = f"share{next(numbers)}"
            copy = Node("_copy", f"{entry.node.name}_{attrs[APART_ATTR]}", attrs, [entry])
            for node, place in [readers.popleft() for _ in range(_MAX_TERMS)]:
                node.inputs[place] = Entry(copy)
            readers.append((copy, 0))
    return Graph(new.heads, new.attrs)
