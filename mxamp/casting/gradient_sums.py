"""Keeping the sums of bfloat16 gradients from MXNet, which is slow at them and rounds towards zero.

MXNet sums where a value has several users. So one of mxamp's operators gives each user a copy of
its result, and sums their gradients itself (csrc/operators/support/copies.h).
"""

from __future__ import annotations

from collections import Counter

from mxamp.graph.analyses import user_counts
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten
from mxamp.kernels.operators import NATIVE_PREFIX


def with_a_copy_for_each_user(graph: Graph) -> Graph:
    users = {x.node: n for x, n in user_counts(graph).items() if n > 1 and _can_copy(x.node)}
    handed_out: Counter[Node] = Counter()
    met: set[Node] = set()

    def hand_out(old: Entry, node: Node) -> None:
        if old.node in met:
            return
        met.add(old.node)
        if count := users.get(old.node):
            node.attrs.update(num_outputs=str(count), copies=str(count - 1))
        for place, source in enumerate(old.node.inputs):
            if source.node in users:
                node.inputs[place] = Entry(node.inputs[place].node, handed_out[source.node])
                handed_out[source.node] += 1

    def head(old: Entry, new: Entry) -> Entry:
        if old.node not in users:
            return new
        handed_out[old.node] += 1
        return Entry(new.node, handed_out[old.node] - 1)

    return rewritten(graph, hand_out, head) if users else graph


def _can_copy(node: Node) -> bool:
    is_low = node.attrs.get("out_type") == "bfloat16"
    return node.op.startswith(NATIVE_PREFIX) and is_low and "num_outputs" not in node.attrs
