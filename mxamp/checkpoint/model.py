"""A graph with its parameters, and which of its variables are inputs and labels."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Callable, Literal, NamedTuple

from mxamp._mxnet import Block, NDArray
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._util.messages import some
from mxamp.checkpoint import upgrade
from mxamp.checkpoint.deployment import cut_at, for_inference
from mxamp.checkpoint.labels import is_label, state_names, without_loss_layers
from mxamp.checkpoint.unfolding import is_fused, unfolded
from mxamp.graph.ir import Graph
from mxamp.graph.rewrite import with_dtypes, with_shapes

import numpy

Pooling = Literal["valid", "full"]


class Reading(NamedTuple):
    """How a checkpoint is read: the options --until, --inference and --pooling."""

    until: tuple[str, ...] = ()
    inference: bool = False
    pooling: Pooling | None = None

    def after_cut(self, graph: Graph, params: Collection[str]) -> tuple[Graph, list[str]]:
        """The graph that the other two options ask for, with notes."""
        if self.pooling:
            graph = upgrade.with_pooling(graph, self.pooling)
        return for_inference(graph, params) if self.inference else (graph, [])


AS_SAVED = Reading()


def checked_reading(
    until: str | Iterable[str], inference: bool, pooling: Pooling | None
) -> Reading:
    layers = (until,) if isinstance(until, str) else tuple(until)
    if not all(isinstance(name, str) for name in layers):
        raise TypeError(f"until takes names of layers, got {type(until).__name__}")
    if pooling not in (None, "valid", "full"):
        raise ValueError(f"pooling must be 'valid' or 'full', got {pooling!r}")
    return Reading(layers, bool(inference), pooling)


@dataclass(frozen=True)
class Model:
    graph: Graph  # its parameters declare their dtype and shape
    params: dict[str, NDArray]
    numpy_shapes: bool = False
    version: int = field(default_factory=upgrade.current_version)  # of the MXNet that saved it
    notes: tuple[str, ...] = ()
    input_order: tuple[str, ...] = ()  # known for a block, and guessed for a file
    zero_states: tuple[str, ...] = ()  # states that nobody gave, and that are treated as labels
    block: Block | None = None  # that the graph was traced from
    as_saved: Graph | None = None  # with its fused layers, if `graph` has them unfolded
    # For a block that is not hybrid: whether its code makes the same graph for these inputs.
    holds_for: Callable[[Mapping[str, numpy.ndarray]], bool] | None = None

    @cached_property
    def inference_graph(self) -> Graph:
        return without_loss_layers(self.graph)

    @cached_property
    def inputs(self) -> list[str]:
        """The data inputs in the graph's order, or by number if Gluon's `export` named them."""
        if self.input_order:
            absent = (*self.zero_states, *self.unused_inputs)
            return [name for name in self.input_order if name not in absent]
        free = [name for name in self._free(self.inference_graph) if name not in self.zero_states]
        names = [name for name in free if not is_label(name)] or free
        if all(re.fullmatch(r"data\d+", name) for name in names):
            names.sort(key=lambda name: int(name[4:]))
        return names

    @cached_property
    def unused_inputs(self) -> list[str]:
        """What a block is called with, though no output depends on it."""
        used = {node.name for node in self.graph.variables}
        return [name for name in self.input_order if name not in used]

    @cached_property
    def call_order(self) -> list[str]:
        """The inputs that a list of arrays stands for."""
        return [name for name in self.input_order if name not in self.zero_states] or self.inputs

    @cached_property
    def states(self) -> list[str]:
        """The inputs that are recurrent states, and so may be left out."""
        names = state_names(self.inference_graph)
        states = [name for name in self.inputs if name in names]
        return states if len(states) < len(self.inputs) else []

    @cached_property
    def labels(self) -> list[str]:
        return [name for name in self._free(self.graph) if name not in self.inputs]

    @cached_property
    def read_labels(self) -> list[str]:
        """The labels that an output depends on."""
        return [name for name in self._free(self.inference_graph) if name not in self.inputs]

    @cached_property
    def input_dtypes(self) -> dict[str, str]:
        return {node.name: node.declared_dtype or FLOAT32 for node in self.graph.variables}

    def pooling_variants(self) -> list[Model]:
        """This model and, if its age leaves that open, the same with the older pooling default."""
        graph = upgrade.with_old_pooling(self.graph, self.version)
        if graph is None:
            return [self]
        note = "Set pooling_convention='full', the old default: the shapes fit only with that."
        return [self, replace(self, graph=graph, notes=(*self.notes, note))]

    def unfolded(self) -> Model:
        """This model with plain layers in place of fused ones, which stay the reference."""
        if not (fused := [node.name for node in self.graph.nodes if is_fused(node)]):
            return self
        note = f"The fused layers {some(fused, 2)} were unfolded."
        graph, notes = unfolded(self.graph), (*self.notes, note)
        return replace(self, graph=graph, as_saved=self.graph, notes=notes)

    def read_as(self, reading: Reading) -> Model:
        """For a model that comes from a block, and so was not read with these options."""
        if reading == AS_SAVED:
            return self
        graph, notes = reading.after_cut(cut_at(self.graph, reading.until), self.params)
        used = {node.name for node in graph.variables}
        return replace(
            self,
            graph=graph,
            params={name: array for name, array in self.params.items() if name in used},
            notes=(*self.notes, *notes),
        )

    def _free(self, graph: Graph) -> list[str]:
        return list(dict.fromkeys(v.name for v in graph.variables if v.name not in self.params))


def declaring(graph: Graph, params: Mapping[str, NDArray]) -> Graph:
    """A copy of `graph` that states the dtype and shape of each of `params`."""
    graph = with_dtypes(graph, {name: dtype_of(array) for name, array in params.items()})
    return with_shapes(graph, {name: array.shape for name, array in params.items()})
