"""Reading a model from a Gluon block, which is left as it was."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Union, cast

from mxamp._mxnet import Block, NDArray, Symbol, containers, mx
from mxamp._mxnet.arrays import as_nd, in_current_front_end
from mxamp._mxnet.dtypes import dtype_of
from mxamp._mxnet.operators import Invocation, Run
from mxamp._mxnet.patches.hooks import Handlers, hook_replacements
from mxamp._util.runtime import Patch, runtime
from mxamp.casting import scope
from mxamp.casting.control import autocast
from mxamp.checkpoint.model import Model, declaring
from mxamp.graph.ir import Entry, Graph, Node
from mxamp.graph.types import fully_typed

import numpy

AnyArray = Union[NDArray, numpy.ndarray]

_RECORDED = (
    "The block is not hybrid, so it was followed through one call. Whatever its Python code "
    "decides from shapes or values is fixed at what the samples gave."
)


class _WithoutDicts:
    """Calls a block, and gives its outputs as nested lists, which is all that Gluon can trace."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self._names: list[str] = []  # of each output: the keys that lead to it, if any

    def __call__(self, *inputs: object) -> object:
        self._names = []
        return self._listed(self.block(*inputs), "")

    def with_named_outputs(self, graph: Graph) -> Graph:
        if not any(self._names):
            return graph
        pairs = zip(self._names, graph.heads)
        heads = [Entry(Node("_copy", name, {}, [head])) if name else head for name, head in pairs]
        return Graph(heads, graph.attrs)

    def _listed(self, value: object, name: str) -> object:
        if isinstance(value, (mx.nd.NDArray, mx.sym.Symbol)):
            count = len(value.list_outputs()) if isinstance(value, mx.sym.Symbol) else 1
            self._names += [name] * count
            return value
        if isinstance(value, Mapping):
            items = [(f"{name}_{key}" if name else str(key), x) for key, x in value.items()]
        elif isinstance(value, (list, tuple)):
            items = [(name and f"{name}_{number}", x) for number, x in enumerate(value)]
        else:
            raise TypeError(
                f"the block returns a value of type {type(value).__name__}; it has to return "
                "arrays, or lists and dicts of them"
            )
        return [self._listed(each, key) for key, each in items if each is not None]


def read_block(
    block: Block, input_count: int, example: Sequence[AnyArray] | None, labels: Collection[str] = ()
) -> tuple[Model, containers.Nesting]:
    """Any block's graph and parameters on the CPU, and how it nests its outputs.

    `example` is one array for each input. An imperative block needs it, as do deferred shapes.
    """
    trace = containers.cached_trace(block)
    constants: dict[str, NDArray] = {}
    call, is_recorded = _WithoutDicts(block), False
    with autocast(enabled=False):
        if example is not None and _is_deferred(block):
            with containers.unhybridized(block):
                block(*_on_device_of(block, example))
        if trace is None:
            try:
                trace = containers.fresh_trace(cast(Block, call), input_count)
            except Exception as error:  # imperative code, which can fail on symbols in any way
                if example is None:
                    raise ValueError("this block is not hybrid, so give arrays as data") from error
                trace, constants = _recorded_trace(call, _on_device_of(block, example))
                is_recorded = True
    model = model_of_block(block, trace, constants)
    model = replace(model, graph=call.with_named_outputs(model.graph))
    params = {name: array.as_in_context(mx.cpu()) for name, array in model.params.items()}
    if is_recorded and example is not None:
        named = dict(zip(trace.input_names, example))
        fingerprint, is_numpy = _fingerprint(trace, constants), mx.util.is_np_array()
        holds_for = partial(_records_alike, block, named, fingerprint, is_numpy)
        model = replace(model, notes=(*model.notes, _RECORDED), holds_for=holds_for)
    order = tuple(name for name in trace.input_names if name not in labels)
    return replace(model, params=params, input_order=order), trace.structure.outputs


def model_of_block(block: Block, trace: containers.Trace, constants: dict[str, NDArray]) -> Model:
    """The traced graph with the block's parameters, which are shared and not copied."""
    graph = Graph.from_symbol(trace.symbol)
    used = {node.name for node in graph.variables}
    params = dict(constants)
    for name, param in block.collect_params().items():
        if name in used:
            try:
                params[name] = as_nd(param.list_data()[0])
            except (RuntimeError, mx.gluon.parameter.DeferredInitializationError) as error:
                raise ValueError(
                    f"{name} has no value yet; initialise the block and call it once first"
                ) from error
    return Model(fully_typed(declaring(graph, params)), params, mx.util.is_np_shape(), block=block)


def cpu_array(values: AnyArray) -> NDArray:
    if isinstance(values, mx.nd.NDArray):
        return as_nd(values).as_in_context(mx.cpu())
    return mx.nd.array(values, mx.cpu())


def _is_deferred(block: Block) -> bool:
    return any(map(containers.is_deferred, block.collect_params().values()))


def _on_device_of(block: Block, inputs: Sequence[AnyArray]) -> list[NDArray]:
    """The inputs as arrays on the block's first device."""
    contexts = (ctx for param in block.collect_params().values() for ctx in param.list_ctx())
    ctx = next(contexts, mx.cpu())
    return [in_current_front_end(cpu_array(each).copyto(ctx)) for each in inputs]


def _recorded_trace(
    call: _WithoutDicts, inputs: Sequence[NDArray]
) -> tuple[containers.Trace, dict[str, NDArray]]:
    """What autograd records during one call, and the constants that the block's code made."""
    block = call.block
    for array in inputs:
        array.attach_grad()  # only what depends on such an array is recorded
    recording, unhybridized = mx.autograd.record(train_mode=False), containers.unhybridized(block)
    with unhybridized, _without_probes(), _operands() as (operands, copies), recording:
        outputs, nesting = containers.flatten(call(*inputs))
    input_names = containers.default_input_names(len(inputs))
    params = {name: param.list_data()[0] for name, param in block.collect_params().items()}
    named = {**params, **dict(zip(input_names, inputs))}
    names = {_variable_of(array): name for name, array in named.items()}
    others = {_variable_of(array): as_nd(array) for array in operands}
    problem = "cannot follow this block's code; write it as a HybridBlock"
    try:
        graph = Graph.from_symbol(mx.sym.Group([_symbol_of(output) for output in outputs]))
    except mx.MXNetError as error:
        raise ValueError(problem) from error
    constants, copied = {}, {_variable_of(array): dtype_of(array) for array in copies}
    for node in graph.nodes:
        if node.op == "_copyto" and node.name in copied:  # `astype` copies into another dtype
            node.op, node.attrs = "Cast", {"dtype": copied[node.name]}
        if node.op in ("_CachedOp", "_CustomFunction"):
            raise ValueError(problem)
        if not node.is_variable:
            weights = [source.name for source, _ in node.inputs if source.name in params]
            node.name = (
                f"{weights[0].rpartition('_')[0] or weights[0]}_fwd" if weights else node.name
            )
        elif node.name in names:
            node.name = names[node.name]
        elif node.name in others:
            constants[node.name] = others[node.name].detach()
        else:
            raise ValueError(problem)
    structure = containers.Structure([0] * len(inputs), nesting)
    return containers.Trace(input_names, graph.to_symbol(), structure), constants


def _fingerprint(trace: containers.Trace, constants: Mapping[str, NDArray]) -> list[object]:
    """All of a recorded graph but its names, which are new in each call."""
    nodes = Graph.from_symbol(trace.symbol).nodes
    steps = [(node.op, node.attrs) for node in nodes if not node.is_variable]
    return [*steps, *((x.shape, x.asnumpy().tobytes()) for x in constants.values())]


def _records_alike(
    block: Block,
    example: Mapping[str, AnyArray],
    fingerprint: list[object],
    is_numpy: bool,
    inputs: Mapping[str, numpy.ndarray],
) -> bool:
    try:
        with autocast(enabled=False), mx.util.np_array(is_numpy):
            arrays = _on_device_of(block, [inputs.get(name, x) for name, x in example.items()])
            return _fingerprint(*_recorded_trace(_WithoutDicts(block), arrays)) == fingerprint
    except Exception:  # the block's own code, which may refuse a size in any way
        return False


def _symbol_of(array: NDArray) -> Symbol:
    return mx.autograd.get_symbol(as_nd(array))


def _variable_of(array: NDArray) -> str | None:
    try:
        return _symbol_of(array).name
    except mx.MXNetError:  # it took no part
        return None


@contextmanager
def _without_probes() -> Iterator[None]:
    """After `attach_grad`, the hooks expect a gradient penalty and would add to the record."""
    before, scope.process.has_attached_gradients = scope.process.has_attached_gradients, False
    try:
        yield
    finally:
        scope.process.has_attached_gradients = before


@contextmanager
def _operands() -> Iterator[tuple[list[NDArray], list[NDArray]]]:
    """Collects every operator's inputs and every copy, since the record holds their names only."""
    arrays: list[NDArray] = []
    copies: list[NDArray] = []

    def note(invocation: Invocation, inputs: Sequence[NDArray], out: object, run: Run) -> object:
        arrays.extend(inputs)
        if invocation.op == "_copyto" and isinstance(out, mx.nd.NDArray):
            copies.append(out)
        return run(inputs, out)

    handlers = Handlers(note, lambda block, op, inputs: op(*inputs), lambda *call: call[-1]())
    with runtime.holding(Patch(lambda: hook_replacements(handlers))):
        yield arrays, copies
