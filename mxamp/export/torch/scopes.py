"""Which blocks a node lies in, as the Gluon block or else the node's name shows."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mxamp._mxnet import Block, containers, mx
from mxamp._mxnet.gluon import named_children
from mxamp.casting.control import autocast
from mxamp.checkpoint.model import Model
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.rewrite import rewritten

_SCOPE_ATTR = "__mxamp_blocks__"
_ROLE = re.compile(r"[._](weight|bias|gamma|beta|alpha|parameters|rnn_param)$")


class Level(NamedTuple):
    """One call of a block."""

    label: str  # in its parent
    kind: str
    call: int = -1  # where only a name shows the block
    prefix: str = ""  # of the names that the block makes


Scope = tuple[Level, ...]


def scope_of(node: Node) -> Scope:
    if _SCOPE_ATTR in node.attrs:
        return tuple(Level(*each) for each in json.loads(node.attrs[_SCOPE_ATTR]))
    # A numbered part of a name, as in stage1_unit2_conv1, is a block unless it comes last.
    parts = re.findall(r"(.*?\d)_(?=.)", layer_name(node))
    return tuple(Level(part, re.sub(r"\d+$", "", part).split("_")[-1]) for part in parts)


def layer_name(node: Node, parameters: Sequence[str] = ()) -> str:
    """Its parameters name a layer best, since each call of it has another node."""
    stems = [_ROLE.sub("", name) for name in parameters if _ROLE.search(name)]
    stem = stems[0] if stems else ""
    if node.op == "RNN":
        stem = re.sub(r"[._]l0_i2h$", "", stem)
    return stem or node.name.removesuffix("_fwd")


def with_block_scopes(model: Model) -> Model:
    """Trace the model's block again, and note on each node the blocks that were being called."""
    if model.block is None or model.holds_for is not None:
        return model
    try:
        traced = _traced(model.block, len(model.input_order))
    except Exception:  # its code takes nested inputs, say; the names then show what they can
        return model
    if [node.op for node in traced.nodes] != [node.op for node in model.graph.nodes]:
        return model
    twins = dict(zip(model.graph.nodes, traced.nodes))

    def mark(old: Entry, node: Node) -> None:
        if not node.is_variable:
            node.attrs[_SCOPE_ATTR] = twins[old.node].attrs.get(_SCOPE_ATTR, "[]")

    return replace(model, graph=rewritten(model.graph, mark))


def _traced(root: Block, input_count: int) -> Graph:
    levels: list[Level] = []
    calls, seen = itertools.count(), {root}

    def before(label: str, block: Block, _: object) -> None:
        levels.append(Level(label, type(block).__name__, next(calls), block.prefix))
        exits.append(stack.enter_context(ExitStack()))
        exits[-1].enter_context(mx.AttrScope(**{_SCOPE_ATTR: json.dumps(levels)}))

    def after(*_: object) -> None:
        levels.pop()
        exits.pop().close()

    def watch(parent: Block) -> None:
        for label, block in named_children(parent):
            if block not in seen:
                seen.add(block)
                stack.callback(block.register_forward_pre_hook(partial(before, label)).detach)
                stack.callback(block.register_forward_hook(after).detach)
                watch(block)

    exits: list[ExitStack] = []
    with ExitStack() as stack, autocast(enabled=False):
        watch(root)
        return Graph.from_symbol(containers.fresh_trace(root, input_count).symbol)
