"""The private side of Gluon's blocks and parameters."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from mxamp._mxnet import Block, NDArray, Parameter, Symbol, mx
from mxamp._mxnet.arrays import in_current_front_end, same_kind
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches import leaves
from mxamp._mxnet.storage import storage_of

import numpy

_FOR_NAMES = frozenset({"_scope", "_cached_graph", "_counter", "_init_counter"})
dtype_and_request = attrgetter("_dtype", "_grad_req")  # of a parameter


def children(block: Any) -> Iterable[Any]:
    return block._children.values()


def named_children(block: Any) -> Iterable[tuple[str, Any]]:
    return block._children.items()


def descendants(block: Block) -> Iterator[Block]:
    """`block` first. One that is used in several places comes several times."""
    yield block
    for child in children(block):
        yield from descendants(child)


def own_parameters(block: Any) -> list[Parameter]:
    return [*block.params.values(), *block._reg_params.values()]


def has_parameters(block: Any) -> bool:
    """Of its own, or in any block inside it."""
    is_owner = block._params._params or block._reg_params
    return bool(is_owner) or any(map(has_parameters, block._children.values()))


def opens_name_scope(block: Any) -> bool:
    """If not, its operators are named as its caller's are."""
    return not block._empty_prefix


def has_graph(block: Any) -> bool:
    return bool(vars(block).get("_cached_graph"))


def attributes_of(block: Block) -> list[object]:
    """The values of its attributes, but for those that only naming and shape inference use."""
    return [value for name, value in vars(block).items() if name not in _FOR_NAMES]


def is_hybridized_or_hooked(block: Any) -> bool:
    is_watched = block._forward_hooks or block._forward_pre_hooks or vars(block).get("_callback")
    return bool(is_watched or vars(block).get("_active"))


class TracedBlock(mx.gluon.HybridBlock):
    """A hybridized stand-in for a block, which it neither changes nor keeps alive."""

    def __init__(self, block: Block) -> None:
        super().__init__(prefix="")
        self._source, self._active = weakref.ref(block), True
        self._params.update(block.collect_params())

    def trace_and_run(self, *inputs: Any) -> Any:
        # Tracing uses up names, and leaves each parameter a variable that `cast` does not renew.
        variables = {param: param._var for param in self._params.values()}
        try:
            for param in variables:
                param._var = None
            with mx.name.NameManager():
                return self.forward(*inputs)
        finally:
            for param, variable in variables.items():
                param._var = variable

    def hybrid_forward(self, F: object, *inputs: Any) -> Any:
        source: Any = self._source()
        return source.forward(*inputs)


class TracedCell(TracedBlock):
    """For a cell whose output is its first state. A graph would give a copy of that."""

    def forward(self, *inputs: Any) -> Any:
        source: Any = self._source()
        step = source._counter + 1  # it names its operators by the step
        states = super().forward(*inputs)
        source._counter = step
        return states[0], states

    def hybrid_forward(self, F: object, *inputs: Any) -> Any:
        return super().hybrid_forward(F, *inputs)[1]


def parameters_by_path(block: Any) -> dict[str, Any]:
    """The parameters under the names that `save_parameters` gives them."""
    return block._collect_params_with_prefix()


def cached_symbol(block: Any) -> Symbol:
    return block._cached_graph[1]


def replace_symbol(block: Any, symbol: Symbol) -> None:
    inputs, old = block._cached_graph
    block._cached_graph = inputs, same_kind(symbol, old)


def forget_graph(block: Any) -> None:
    if isinstance(block, mx.gluon.HybridBlock):
        block._clear_cached_op()


def cached_inputs(block: Any) -> list[Any]:
    """For each input of the block's graph, its Parameter, or None for data."""
    return [None if is_data else source for is_data, source in block._cached_op_args]


def make_cached_op(block: Any, symbol: Symbol, is_data: Sequence[bool], may_be_static: bool) -> Any:
    """A CachedOp for `symbol` with the settings that the block was hybridized with."""
    places = [
        ("data_indices", [i for i, data in enumerate(is_data) if data]),
        ("param_indices", [i for i, data in enumerate(is_data) if not data]),
    ]
    flags = [x for x in block._flags if may_be_static or x[0] != "static_shape"]
    return mx.nd.CachedOp(same_kind(symbol, cached_symbol(block)), places + flags)


def inlines(block: Any, operators: int) -> bool:
    """Whether its CachedOp records a graph of so many operators as single calls (cached_op.cc)."""
    flags = dict(block._flags)
    return not flags.get("static_alloc") and operators <= int(flags.get("inline_limit", 2))


def forward_op_hook(block: Any, cached_op: Any) -> None:
    if block._callback:
        cached_op._register_op_hook(block._callback, block._monitor_all)


def has_sparse_grad(param: Any) -> bool:
    return param._grad_stype != "default" or param._stype != "default"


def is_row_sparse(param: Any) -> bool:
    return param._stype != "default"


def is_differentiable(param: Any) -> bool:
    return param._differentiable


def whole_value(param: Any) -> NDArray:
    """On a CPU, and with all of its rows."""
    return param._reduce()


def storage_identity(params: Sequence[Any]) -> list[Any]:
    """Objects that Gluon replaces whenever a parameter's arrays or `grad_req` change."""
    return [*map(attrgetter("_data"), params), *map(attrgetter("_grad"), params)]


def stored_arrays(param: Any) -> list[NDArray]:
    """The value on each device, sparse or not; none before initialisation."""
    return param._data or []


def gradient_arrays(param: Any) -> list[NDArray]:
    """The gradient on each device; none for a frozen or uninitialised parameter."""
    return param._grad or []


def is_overwritten_by_backward(param: Any, gradient: NDArray) -> bool:
    """Whether `gradient` is the parameter's own, with grad_req='write'.

    A script may have attached another one to the parameter's array, with any request.
    """
    own = map(storage_of, gradient_arrays(param))
    return param._grad_req == "write" and storage_of(gradient) in own


def retype(param: Any, dtype: Any, arrays: list[NDArray]) -> None:
    """Like `Parameter.cast`, with the new values given, and forgetting the stale variable."""
    param._dtype, param._var = dtype, None
    if arrays:
        param._data = arrays
        attach_gradients(param)


def attach_gradients(param: Any) -> None:
    """Give a dense parameter zero gradients of its own dtype."""
    param._data, param._grad = [in_current_front_end(array) for array in param._data], None
    if param.grad_req != "null":
        with mx.autograd.pause():
            param._grad = [call("zeros_like", array) for array in param._data]
        mx.autograd.mark_variables(param._data, param._grad, param.grad_req)
        leaves.note_parameter_change()


@contextmanager
def spare_gradients(params: Iterable[Any]) -> Iterator[list[NDArray]]:
    """Meanwhile the parameters are views with gradients of their own, which this yields."""
    own = {param: param._data for param in params if param._grad}
    try:
        for param, arrays in own.items():
            param._data = [array.detach() for array in arrays]
            spares = [call("zeros_like", grad) for grad in param._grad]
            mx.autograd.mark_variables(param._data, spares)
        yield [array for param in own for array in param._data]
    finally:
        for param, arrays in own.items():
            param._data = arrays


def forget_kvstore_copy(param: Any) -> None:
    """What `set_data` does for a plain Trainer whose kvstore holds the weights."""
    trainer = param._trainer
    if trainer and trainer._update_on_kvstore and param not in trainer._params_to_init:
        trainer._reset_kvstore()


class FreshFlags:
    """For each weight, whether a backward pass has written its gradient since the last step."""

    def __init__(self, weights: Sequence[NDArray]) -> None:
        self._weights = list(weights)  # keeps the handles alive
        self._handles = [weight.handle for weight in weights]
        self._flags = numpy.zeros(len(weights), numpy.intc)
        start, stride = self._flags.ctypes.data, self._flags.itemsize
        self._places = [ctypes.c_void_p(start + i * stride) for i in range(len(weights))]

    def read(self) -> numpy.ndarray:
        mx.base.check_call(
            any(map(mx.base._LIB.MXNDArrayGetGradState, self._handles, self._places))
        )
        return self._flags.astype(bool)

    def write(self, fresh: Iterable[int]) -> None:
        mx.base.check_call(any(map(mx.base._LIB.MXNDArraySetGradState, self._handles, fresh)))
