"""A training call of a block or a Module, with copies of all that it read, to be run again."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Callable, NamedTuple, Protocol

from mxamp._mxnet import Block, NDArray, mx
from mxamp._mxnet.arrays import as_nd, assign, is_sparse
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.gluon import cached_symbol, gradient_arrays, has_graph, stored_arrays
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.autograd import recorded_name
from mxamp._mxnet.replays import module_settings, quietened
from mxamp._mxnet.trainers import ModuleParts
from mxamp.graph.ir import Graph
from mxamp.tools.skip_advice import arrays_in, copied

import numpy


class Results(NamedTuple):
    outputs: dict[str, NDArray]
    gradients: dict[str, NDArray]


class Replay(Protocol):
    def prepared(
        self, drops_out: bool, noise: float
    ) -> AbstractContextManager[Callable[[], Results]]:
        """Gives a function that runs the forward and the backward pass.

        `noise` is added to the inputs, as a share of their standard deviation.
        """


class BlockReplay:
    def __init__(self, block: Block, arguments: Sequence[object]) -> None:
        self._block, self._arguments = block, arguments
        self._params = [each for each in block.collect_params().values() if stored_arrays(each)]
        self._weights = [stored_arrays(each)[0] for each in self._params]
        self._values, self._heads = copied(self._weights), _HeadGradients()

    @contextmanager
    def prepared(self, drops_out: bool, noise: float) -> Iterator[Callable[[], Results]]:
        # A function that runs at exit may still save the trained weights.
        trained = copied(self._weights)
        for gradient in (x for param in self._params for x in gradient_arrays(param)):
            call("zeros_like", gradient, out=gradient)
        arguments = copied(self._arguments)
        for array in arrays_in(arguments):
            _disturb(array, noise)
        try:
            self._load(self._values)
            with quietened(self._block, drops_out):
                yield partial(self._run, arguments)
        finally:
            self._load(trained)

    def _load(self, values: Sequence[NDArray]) -> None:
        mx.nd.waitall()  # oneDNN writes running statistics in backward, unknown to the engine
        for weight, value in zip(self._weights, values):
            assign(weight, value)

    def _run(self, arguments: Sequence[object]) -> Results:
        block, arguments = self._block, copied(arguments)
        with mx.autograd.record():
            outputs = arrays_in(block(*arguments))
        trained = [each for each in self._params if each.grad_req != "null"]
        floats = [as_nd(each) for each in outputs if "float" in dtype_of(each)]
        if heads := [each for each in floats if trained and recorded_name(each)]:
            mx.autograd.backward(heads, self._heads.like(heads))
        names = cached_symbol(block).list_outputs() if has_graph(block) else []
        if len(set(names)) != len(outputs):
            names = [f"output {number} of {block.name}" for number in range(len(outputs))]
        gradients = {each.name: gradient_arrays(each)[0] for each in trained if heads}
        return Results(dict(zip(names, outputs)), gradients)


class ModuleReplay:
    def __init__(self, module: Any, has_head_gradients: bool) -> None:
        (executor,) = ModuleParts(module).executor_group.execs
        self._symbol, self._settings = module.symbol, module_settings(module)
        self._shapes = module.data_shapes, module.label_shapes
        self._args, self._aux = (
            {name: array.copy() for name, array in arrays.items()}
            for arrays in (executor.arg_dict, executor.aux_dict)
        )
        self._heads = _HeadGradients() if has_head_gradients else None

    @contextmanager
    def prepared(self, drops_out: bool, noise: float) -> Iterator[Callable[[], Results]]:
        symbol = self._symbol if drops_out else _without_dropout(self._symbol)
        module = mx.mod.Module(symbol, **self._settings)
        module.bind(*self._shapes)
        module.set_params(self._args, self._aux, allow_extra=True)
        if states := self._settings["state_names"]:
            module.set_states([self._args[name] for name in states])
        data, labels = ([self._args[x.name] for x in descs or ()] for descs in self._shapes)
        for array in (data := copied(data)):
            _disturb(array, noise)
        batch = mx.io.DataBatch(data, labels, provide_data=self._shapes[0])
        group = ModuleParts(module).executor_group

        def run() -> Results:
            module.forward(batch, is_train=True)
            outputs = module.get_outputs()
            module.backward(self._heads and self._heads.like(outputs))
            found = group.execs[0].grad_dict
            gradients = {x: found[x] for x in group.param_names if found[x] is not None}
            return Results(dict(zip(module.output_names, outputs)), gradients)

        yield run


class _HeadGradients:
    """Stand-ins for those of a loss that the script computes outside its model."""

    def __init__(self) -> None:
        self._made: dict[object, NDArray] = {}

    def like(self, outputs: Sequence[NDArray]) -> list[NDArray]:
        keys = [(number, y.shape, y.context, dtype_of(y)) for number, y in enumerate(outputs)]
        for key in set(keys).difference(self._made):
            number, shape, ctx, dtype = key
            values = numpy.random.RandomState(number).standard_normal(shape)
            self._made[key] = mx.nd.array(values, ctx, dtype)
        return [self._made[key] for key in keys]


def _disturb(array: NDArray, noise: float) -> None:
    if noise and dtype_of(array) == FLOAT32 and not is_sparse(array):
        values = array.asnumpy()
        if (values != values.round()).any():  # whole numbers may be indices
            draws = numpy.random.RandomState(0).standard_normal(values.shape)
            array[:] = values + noise * values.std() * draws


def _without_dropout(symbol: Any) -> Any:
    graph = Graph.from_symbol(symbol)
    for node in graph.all_nodes():
        if node.op in ("Dropout", "RNN"):
            node.attrs["p"] = "0"
    return graph.to_symbol()
