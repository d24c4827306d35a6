"""Translating a whole graph into a program, or listing everything that stands in the way."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NoReturn

import mxamp.export.torch.primitives
import mxamp.export.torch.recurrent  # noqa: F401 (both fill a table)
from mxamp._mxnet import NDArray
from mxamp.export.axes import Axes
from mxamp.export.builder import Builder, OnnxNode
from mxamp.export.inference import all_types
from mxamp.export.obstacles import first_ones, obstacles, refusal
from mxamp.export.operation import HINTS, Operation, Surroundings, UnknownShape
from mxamp.export.registry import TRANSLATORS
from mxamp.export.torch.operators import RULES
from mxamp.export.torch.program import Code, Program, Value, Weight, live
from mxamp.export.torch.reference import WITHOUT_GRADIENT
from mxamp.export.torch.samplers import DISTRIBUTIONS
from mxamp.export.torch.scopes import Scope
from mxamp.export.torch.steps import PRIMITIVES, Step
from mxamp.graph.attributes import Unsupported
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.randomness import is_random
from mxamp.graph.running import to_numpy
from mxamp.verify.selections import Cut

_LONGEST_EXPRESSION = 60  # characters; a longer one gets a line of its own


class _NoPrimitive(Exception):
    """The operator's decomposition has a step that PyTorch lacks."""


def torch_obstacles(graph: Graph) -> dict[Node, str]:
    """The nodes that are known, without any shapes, to have no translation."""
    draws = (node for node in graph.nodes if is_random(node.op, node.attrs))
    return {
        **obstacles(graph),
        **{x: f"the control flow {x.op}" for x in graph.nodes if x.subgraphs},
        **{x: f"the random operator {x.op}" for x in draws if x.op not in DISTRIBUTIONS},
    }


def translated(
    graph: Graph,
    params: Mapping[str, NDArray],
    inputs: Sequence[str],
    axes: Axes,
    cuts: Sequence[Cut] = (),
) -> Program:
    """The arguments mean what they do for the ONNX `Translation`."""
    # Gluon names the initializer of a `Constant` after it.
    constants = (x.name for x in graph.variables if x.attrs.get("__init__", "")[:9] == "Constant_")
    program = Program({name: to_numpy(array) for name, array in params.items()}, constants)
    writer = _Writer(graph, program, inputs, axes)
    choices = {entry: name for cut in cuts for name, entry in cut.entries.items()}
    computed: dict[Entry, Value] = {}
    problems, unshaped = torch_obstacles(graph), dict[Node, str]()
    for node, outputs in graph.used_outputs().items():
        values = {entry: writer.typed(program.token(), entry) for entry in outputs}
        try:
            computed.update(values)
            if node not in problems:
                computed.update(writer.write(outputs))
        except _NoPrimitive:
            problems[node] = f"the operator {node.op}"
        except Unsupported as problem:
            kind = unshaped if isinstance(problem, UnknownShape) else problems
            kind[node] = f"{'an input' if node.is_variable else node.op} with {problem}"
        for entry in outputs:
            writer.values[entry] = values[entry] if entry in choices else computed[entry]
            if entry in choices:
                program.inputs[values[entry].text] = choices[entry]
    if problems or unshaped:
        problems.update(first_ones(graph, unshaped, problems))
        raise ValueError(refusal(graph, problems, "PyTorch"))
    heads = [writer.values[head] for head in graph.heads]
    for cut in cuts:
        heads += [writer.values[entry] for entry in cut.node.inputs]
        heads += [computed[entry] for entry in cut.entries.values()]
    program.enter(Node("null", ""), ())
    program.outputs = [program.named(each).text for each in heads]
    program.statements = live(program.statements, program.outputs)
    return program


class _Writer:
    def __init__(self, graph: Graph, program: Program, inputs: Sequence[str], axes: Axes) -> None:
        self._program, self._axes, self._types = program, axes, all_types(graph)
        self._scopes: dict[Node, Scope] = {}
        self._places = {node: place for place, node in enumerate(graph.nodes)}
        self.values: dict[Entry, Value] = {}
        variables = {node.name: Entry(node) for node in graph.variables}
        self._inputs = {
            x: self.typed(program.token(), variables[x]) for x in inputs if x in variables
        }
        program.inputs = {code.text: name for name, code in self._inputs.items()}

    def typed(self, text: str, entry: Entry) -> Code:
        rank = len(self._axes.shape(entry)) if self._axes.is_known(entry) else 0
        return Code(text, rank, self._types[entry])

    def write(self, outputs: Sequence[Entry]) -> dict[Entry, Value]:
        """The statements of one node. Returns the values of its used outputs."""
        first, program = outputs[0], self._program
        node = first.node
        if node.is_variable and node.name in program.params:
            return {first: Weight(node.name, program.params[node.name].ndim, self._types[first])}
        if node.is_variable and node.name in self._inputs:
            return {first: self._inputs[node.name]}
        # An unnamed sum, as in a residual block, belongs where its last operand was computed.
        sources = [entry.node for entry in node.inputs if entry.node.inputs]
        latest = max(sources, key=self._places.__getitem__) if len(sources) > 1 else None
        self._scopes[node] = program.enter(node, self._scopes[latest] if latest else ())
        for entry in (*node.inputs, *outputs):
            self._axes.shape(entry)  # ranks decide how a step is written
        results = self._results(first)
        found: dict[Entry, Value] = {}
        for entry in outputs:
            value = results[entry.output]
            if not isinstance(value, Weight):
                text = value if isinstance(value, str) else program.code(value).text
                text += ".detach()" * (node.op in WITHOUT_GRADIENT)
                value = program.named(self.typed(text, entry))
            found[entry] = value
        return found

    def _results(self, output: Entry) -> Sequence[Value | str]:
        node, builder = output.node, Builder(self._inputs)
        operands = [self.values[entry] for entry in node.inputs]
        names = [builder.unique("operand") for _ in operands]
        op = Operation(output, names, Surroundings(builder, self._axes, self._types, _inline, {}))
        results: Sequence[Value | str] | None = None
        if node.op in RULES:
            text = RULES[node.op](op, Step(self._program, node.op, operands, {}))
            results = [text] if isinstance(text, str) else text
        if results is None:
            known = dict(zip(names, operands), **self._inputs)
            if node.is_variable:  # a state or label that nobody gave
                made: str | list[str] = op("Expand", 0.0, op.inferred_shape())
            else:
                made = TRANSLATORS[node.op].translate(op)
            results = self._decomposed(builder, known, [made] if isinstance(made, str) else made)
        if not node.is_variable:
            op.without_effect(*HINTS)
            op.refuse_unread()
        return results

    def _decomposed(
        self, builder: Builder, known: dict[str, Value], ends: list[str]
    ) -> list[Value]:
        program = self._program
        known.update({k: program.constant(x.values) for k, x in builder.initializers.items()})
        uses = Counter([*ends, *(name for node in builder.nodes for name in node.inputs)])
        for node in builder.nodes:
            for name, value in zip(node.outputs, self._step(node, known)):
                is_long = isinstance(value, Code) and len(value.text) > _LONGEST_EXPRESSION
                is_shared = isinstance(value, Code) and uses[name] > 1
                known[name] = program.named(value) if is_long or is_shared else value
        return [known[name] for name in ends]

    def _step(self, node: OnnxNode, known: Mapping[str, Value]) -> list[Value]:
        if node.op not in PRIMITIVES:
            raise _NoPrimitive
        inputs = [known[name] if name else None for name in node.inputs]
        step = Step(self._program, node.op, inputs, node.attrs, len(node.outputs))
        result = PRIMITIVES[node.op](step)
        if isinstance(result, list):
            return result
        return [step.result(result) if isinstance(result, str) else result]


def _inline(graph: Graph, values: Sequence[str]) -> NoReturn:
    raise _NoPrimitive
