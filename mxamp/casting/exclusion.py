"""`exclude=`: which blocks, operator calls and graph nodes the user wants in float32."""

from __future__ import annotations

import difflib
import re
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Union

from mxamp._mxnet import Block, Symbol, mx
from mxamp._mxnet.gluon import cached_symbol, children, opens_name_scope, own_parameters
from mxamp._util.messages import some
from mxamp.graph.analyses import made_of
from mxamp.graph.ir import Graph

Excluded = Union[str, Block, Iterable[Union[str, Block]]]

_COMPLAINTS_SHOWN = 5


class Exclusion:
    """Remembers the names that it has been asked about, to report those that matched none."""

    def __init__(self, items: Excluded = ()) -> None:
        listed = as_list(items)
        self.patterns = tuple(dict.fromkeys(item for item in listed if isinstance(item, str)))
        self._blocks = frozenset(weakref.ref(x) for x in listed if not isinstance(x, str))
        self.key = self.patterns, self._blocks
        self._literals = frozenset(each for each in self.patterns if "*" not in each)
        self._wildcards = [each for each in self.patterns if "*" in each]
        self._matches: dict[str, list[str]] = {}  # for each name asked about, its patterns
        self._unreported = set(self.patterns)

    def __bool__(self) -> bool:
        return bool(self.patterns or self._blocks)

    def has_name(self, name: str) -> bool:
        return bool(self._patterns_of(name))

    def has_block(self, block: Block) -> bool:
        """By itself, by its name or prefix, or by the name of one of its own parameters."""
        # A SymbolBlock owns the parameters of all its layers, and one of them means only its own.
        params = () if isinstance(block, mx.gluon.SymbolBlock) else own_parameters(block)
        prefix = block.prefix if block.prefix in self._literals else None
        names = filter(None, [block.name, prefix, *(param.name for param in params)])
        return any([weakref.ref(block) in self._blocks, *map(self.has_name, names)])

    def nodes_in(self, graph: Graph, block: Block | None = None) -> set[str]:
        """The names of the excluded nodes of `graph`, which may be the one traced from `block`."""
        prefixes: dict[str, bool] = {}
        names: set[str] = set()
        nodes = list(graph.all_nodes())
        known = [node.name for node in nodes]
        saved = known.copy() if block is None else []
        for each, prefix, is_excluded in self.walk(block) if block is not None else ():
            prefixes[prefix] = prefixes.get(prefix, False) or is_excluded
            known.append(each.name)
            if is_excluded:
                names.update(param.name for param in own_parameters(each))
            if isinstance(each, mx.gluon.SymbolBlock):
                inner = _node_names(cached_symbol(each))
                saved += inner
                names.update(inner if is_excluded else ())
        lengths = sorted({len(prefix) for prefix in prefixes}, reverse=True)
        for node in nodes:
            owners = (node.name[:n] for n in lengths if node.name[:n] in prefixes)
            is_owned = not node.is_variable and prefixes.get(next(owners, "\0"), False)
            if self.has_name(node.name) or is_owned:
                names.add(node.name)
        names.update(self._in_former_blocks(saved, known))
        return names | _users_of(graph, names)

    def check_blocks_are_in(self, block: Block | None) -> None:
        """For a caller that has the whole model at hand, which is a file if `block` is None."""
        if not self._blocks:
            return
        if block is None:
            raise TypeError("a saved model has no Blocks; exclude its layers by name")
        inside = {weakref.ref(each) for each, _, _ in self.walk(block)}
        if strangers := sorted(each.name for ref in self._blocks - inside if (each := ref())):
            raise ValueError(f"exclude: the block {some(strangers)} is no part of the model")

    def walk(
        self, block: Block, prefix: str = "", is_excluded: bool = False
    ) -> Iterator[tuple[Block, str, bool]]:
        """Each block inside `block`, the prefix of its operators, and whether it is excluded."""
        prefix = block.prefix if opens_name_scope(block) else prefix
        is_excluded = self.has_block(block) or is_excluded
        yield block, prefix, is_excluded
        for child in children(block):
            yield from self.walk(child, prefix, is_excluded)

    def learn_from(self, equal: Exclusion) -> None:
        """Copy the names that an equal Exclusion has matched, so that they are not reported."""
        if self._unreported and equal is not self:
            self._matches.update(equal._matches)
            self._unreported.difference_update(*self._matches.values())

    def unmatched(self) -> list[str]:
        return [pattern for pattern in self.patterns if pattern in self._unreported]

    def complaint(self) -> str | None:
        """A message about the names that have matched nothing so far. Each is reported once."""
        missed, self._unreported = self.unmatched(), set()
        parts = [self._complaint_about(name) for name in missed[:_COMPLAINTS_SHOWN]]
        if rest := missed[_COMPLAINTS_SHOWN:]:
            parts.append(f"nor {some(rest)}")
        return "; ".join(parts) or None

    def warn_of_unmatched(self) -> None:
        if self._matches and (complaint := self.complaint()):
            warnings.warn(complaint, stacklevel=2)

    def _patterns_of(self, name: str) -> list[str]:
        if (matching := self._matches.get(name)) is None:
            matching = [each for each in self._wildcards if _regex(each).fullmatch(name)]
            matching += [name] * (name in self._literals)
            self._matches[name] = matching
            self._unreported.difference_update(matching)
        return matching

    def _in_former_blocks(self, saved: Iterable[str], known: Iterable[str]) -> Iterator[str]:
        """A saved graph has lost its blocks, but `hot_fwd` still shows that it was in `hot`.

        Only a pattern that fits none of the `known` names is read in that way, so that `conv1`
        does not take `conv1_bn` along where both are layers.
        """
        unused = set(self.patterns).difference(*map(self._patterns_of, known))
        for name in saved if unused else ():
            owners = [name[:end] for end, letter in enumerate(name) if letter == "_" and end]
            owners += self._literals.intersection(f"{each}_" for each in owners)
            if not unused.isdisjoint([each for x in owners for each in self._patterns_of(x)]):
                yield name

    def _complaint_about(self, name: str) -> str:
        nearest = difflib.get_close_matches(name, list(self._matches), n=3, cutoff=0)
        return f"exclude: no layer matches {name!r} (the nearest are {some(nearest)})"


def as_list(items: Excluded) -> list[str | Block]:
    is_one = isinstance(items, (str, mx.gluon.Block)) or not isinstance(items, Iterable)
    listed = [items] if is_one else list(items)  # type: ignore[arg-type]
    for item in listed:
        if not isinstance(item, (str, mx.gluon.Block)):
            raise TypeError(f"exclude takes Blocks and layer names, got {type(item).__name__}")
    return listed  # type: ignore[return-value]


def _node_names(symbol: Symbol) -> list[str]:
    return [node.name for node in Graph.from_symbol(symbol).all_nodes() if not node.is_variable]


def _users_of(graph: Graph, names: Collection[str]) -> set[str]:
    """The nodes that read one of these variables, perhaps after a cast or a reshape."""
    weights = made_of(graph, names, lambda node: bool(node.inputs))
    users = {node.name for node in graph.nodes if any(x.node in weights for x in node.inputs)}
    return users.union(*(_users_of(x, names) for node in graph.nodes for x in node.subgraphs))


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)
