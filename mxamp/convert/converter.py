"""Converting a graph and its parameters, around the one graph pass.

A graph is first reduced to plain float32, whoever cast it before. So converting twice gives what
converting once gave.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mxamp._mxnet import Block, NDArray
from mxamp._mxnet.arrays import as_nd
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._util.messages import some
from mxamp.casting.exclusion import Excluded, Exclusion
from mxamp.compiler.backends import SAVED, Backends
from mxamp.compiler.options import SCOPE_ATTR, STORAGE_ATTR, Options
from mxamp.compiler.pipeline import cast_graph
from mxamp.compiler.policy import Policy
from mxamp.convert.casts import (
    ADDED_ATTR,
    with_marked_casts,
    with_output_names,
    with_precision_marks,
    without_added_casts,
    without_idle_casts,
)
from mxamp.convert.layers import find_layers
from mxamp.convert.storage import Storage
from mxamp.graph.ir import Graph
from mxamp.graph.rewrite import widened
from mxamp.graph.types import fully_typed


class Converted(NamedTuple):
    graph: Graph
    dtypes: dict[str, str]  # in which each parameter is stored


class Converter:
    """Converts one graph, as often as a search needs. `params` may map names to None.

    `for_scope` says that the result may run in a bfloat16 scope, which rounds the products of
    every layer that is not kept, even without `compute_low`.
    """

    def __init__(
        self,
        graph: Graph,
        params: Mapping[str, NDArray | None],
        policy: Policy,
        *,
        narrow_storage: bool,
        compute_low: bool = True,
        for_scope: bool = False,
        backends: Backends = SAVED,
    ) -> None:
        self.policy, self.compute_low = policy, compute_low
        self._rounds_products = compute_low or for_scope
        self._backends, self._narrow_storage = backends, narrow_storage
        self._output_names = graph.to_symbol().list_outputs()
        values = {k: as_nd(v) for k, v in params.items() if v is not None}
        self._given = {
            node.name: dtype_of(values[node.name])
            if node.name in values
            else node.declared_dtype or FLOAT32
            for node in graph.variables
            if node.name in params
        }
        self.float64 = [name for name, dtype in self._given.items() if dtype == "float64"]
        self._given_nodes = {node.name for node in graph.all_nodes()}
        wide = widened(without_added_casts(graph), self._given)
        if not all(node.declared_dtype for node in wide.variables):
            wide = fully_typed(wide)
        self.plain = without_idle_casts(wide)
        self.layers = find_layers(self.plain, self._given, policy)
        self.storage = Storage(self.plain, self.layers, self._given, values, policy.dtype)

    def resolve(self, exclude: Excluded | None, block: Block | None = None) -> set[str]:
        """The nodes that `exclude` stands for. The graph may be the one traced from `block`."""
        exclusion = Exclusion(() if exclude is None else exclude)
        exclusion.check_blocks_are_in(block)
        names = self.excluded_by(exclusion, block)
        if complaint := exclusion.complaint():
            raise ValueError(complaint)
        return names

    def excluded_by(self, exclusion: Exclusion, block: Block | None = None) -> set[str]:
        """Like `resolve`, but a name that fits nothing here may belong to another graph."""
        if not exclusion:
            return set()
        for name in self._given_nodes:  # a cast of an earlier conversion may be named too
            exclusion.has_name(name)
        operators = {node.name for node in self.plain.all_nodes() if not node.is_variable}
        return exclusion.nodes_in(self.plain, block) & operators

    def already_kept(self) -> set[str]:
        """The nodes that an earlier conversion, or an `autocast` scope, left in float32."""
        return {n.name for n in self.plain.all_nodes() if n.attrs.get(SCOPE_ATTR) == FLOAT32}

    def convertible(self) -> list[str]:
        """The layers for which staying in float32 makes a difference."""
        kept, float64 = self.already_kept(), set(self.float64)
        return [
            layer.name
            for layer in self.layers.values()
            if layer.name not in kept
            and (
                (layer.computes_low and self._rounds_products and float64.isdisjoint(layer.weights))
                or (self._narrow_storage and not self.storage.narrowable.isdisjoint(layer.weights))
            )
        ]

    def overflowing(self) -> dict[str, str]:
        """The layers in which a finite weight would become inf, each with that weight."""
        found = {}
        for name in self.convertible():
            layer = self.layers[name]
            for weight in layer.weights:
                if weight in self.storage.too_large and weight not in layer.exact:
                    found[name] = weight
        return found

    def convert(
        self, excluded: Collection[str], dtypes: Mapping[str, str] | None = None
    ) -> Converted:
        """Keep `excluded` in float32. `dtypes` overrides how parameters are stored."""
        kept = set(excluded) | self.already_kept()
        stored = (
            dict(dtypes) if dtypes is not None else self.storage.dtypes(kept, self._narrow_storage)
        )
        policy = self.policy if self.compute_low else self.policy.with_dtype(FLOAT32)
        options = Options(policy, self._backends, stored, self.storage.sparse, training=False)
        graph = cast_graph(with_precision_marks(self.plain, kept, self.compute_low), options)
        graph = with_marked_casts(graph, ADDED_ATTR if self.compute_low else STORAGE_ATTR)
        return Converted(with_output_names(graph, self._output_names), stored)


def convert_safely(converter: Converter, excluded: set[str]) -> Converted:
    """Also keep the layers whose weights overflow, and warn the caller of `convert_*`."""
    if layers := [name for name in converter.overflowing() if name not in excluded]:
        warnings.warn(
            f"keeping {some(layers)} in float32: a weight overflows {converter.policy.dtype}. "
            "Activations may overflow too; mxamp.migrate checks the result against data",
            stacklevel=3,
        )
    return converter.convert(excluded.union(layers))
