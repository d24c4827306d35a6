"""`cast_model`: a block with low-precision parameters that takes and returns float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, TypeVar, cast

from mxamp._mxnet import Block, LowDtype, NDArray, Parameter, Symbol, mx
from mxamp._mxnet.arrays import (
    as_nd,
    assign,
    at_least_float32,
    converted,
    in_current_front_end,
    is_numpy,
    is_sparse,
)
from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW, dtype_of, low_dtype, name_of, numpy_dtype
from mxamp._mxnet.gluon import (
    attach_gradients,
    cached_symbol,
    descendants,
    forget_graph,
    forget_kvstore_copy,
    has_graph,
    has_sparse_grad,
    is_differentiable,
    own_parameters,
    replace_symbol,
    retype,
    stored_arrays,
)
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.hooks import around
from mxamp._mxnet.record import map_outputs
from mxamp._util.mixins import Mixin, mix_in, original_class
from mxamp._util.runtime import Patch, runtime
from mxamp.casting import scope
from mxamp.casting.control import HOOKS, keep_hooks, keep_hooks_for, precision
from mxamp.casting.exclusion import Excluded, Exclusion, as_list
from mxamp.casting.frontends import owners
from mxamp.casting.frontends.imperative import low_statistics
from mxamp.compiler import table
from mxamp.compiler.options import STORAGE_ATTR, stored_entry
from mxamp.graph.ir import Entry, Graph, Node, typed_variable
from mxamp.graph.rewrite import rewritten
from mxamp.kernels import scan

AnyBlock = TypeVar("AnyBlock", bound=Block)
_nn = mx.gluon.nn
_NORMALISATION_LAYERS = (
    _nn.BatchNorm,
    _nn.BatchNormReLU,
    _nn.GroupNorm,
    _nn.InstanceNorm,
    _nn.LayerNorm,
)


def cast_model(
    block: AnyBlock, target_dtype: LowDtype = "float16", exclude: Excluded = ()
) -> AnyBlock:
    """Store the parameters of a block in low precision, and cast whenever it runs.

    Normalisation layers, statistics, constants and sparse parameters stay float32. The block
    takes and returns float32, and needs no `init`.

    Args:
        block: A Gluon block, initialised or not. It is changed in place.
        target_dtype: "float16" or "bfloat16".
        exclude: Blocks, layer names or `*` patterns that are stored and computed in float32.

    Returns:
        `block`.

    Raises:
        TypeError: `block` is no Gluon block.
        ValueError: A weight is too large for the dtype, or an excluded name fits no layer.
            Nothing has been changed.

    Example:
        >>> net = mxamp.cast_model(mx.gluon.nn.Dense(1, in_units=2))
        >>> net.initialize()
        >>> net.weight.data().dtype.__name__, net(mx.nd.ones((1, 2))).dtype.__name__
        ('float16', 'float32')
    """
    if not isinstance(block, mx.gluon.Block):
        raise TypeError(f"cast_model takes a Gluon Block, got {type(block).__name__}")
    dtype = low_dtype(target_dtype)
    blocks, excluded = list(dict.fromkeys(descendants(block))), as_list(exclude)
    wide = {name for each in blocks for name in _float32_parameters(each)}
    wide |= _excluded_parameters(block, excluded)
    params = [p for p in block.collect_params().values() if p.name not in wide and _is_castable(p)]
    narrowed = [[_narrowed(p.name, array, dtype) for array in stored_arrays(p)] for p in params]
    for param, arrays in zip(params, narrowed):
        mix_in(param, _LowParameter)
        retype(param, numpy_dtype(dtype), arrays)
    for each in blocks:
        mix_in(each, _CastBlock)
        vars(each).update(_mxamp_dtype=dtype, _mxamp_excluded=_Excluded(excluded))
        forget_graph(each)
        if isinstance(each, mx.gluon.SymbolBlock):
            replace_symbol(each, _with_low_storage(cached_symbol(each), params, dtype))
        owners.retypings.note(each)
    keep_hooks()  # for weights that are used many times
    _guard(block, dtype)
    return block


def _cast_by_name(plain: Callable[..., object], block: Block, dtype: object) -> object:
    """Gluon's `cast` knows no "bfloat16", and most operators could not take what it would make."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        cast_model(block, "bfloat16")
        return None
    return plain(block, dtype)


_CASTS = (mx.gluon.Block, mx.gluon.SymbolBlock, _nn.BatchNorm.__base__, mx.gluon.rnn.LSTM.__base__)
runtime.put_beneath(HOOKS, Patch(lambda: [around(kind, "cast", _cast_by_name) for kind in _CASTS]))


def is_cast(param: Parameter) -> bool:
    return isinstance(param, _LowParameter) and name_of(param.dtype) in LOW


def _guard(block: Block, dtype: str) -> None:
    """Its weights can be used outside it too, by a plain Trainer or by any operator."""
    keep_hooks_for(block)
    scope.process.has_bfloat16_weights |= dtype == "bfloat16"


@dataclass
class _Excluded:
    """No plain list, in which Gluon would take Blocks for children that were not registered."""

    items: Sequence[str | Block] = ()


class _CastBlock(Mixin):
    _mxamp_dtype: str | None = None  # None in a slice of a cast Sequential: its layers have one
    _mxamp_excluded = _Excluded()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        call_block = super().__call__  # type: ignore[misc]
        scopes, dtype = scope.thread.scopes, self._mxamp_dtype
        is_inside = bool(scopes and scopes[-1].in_cast_model)
        if dtype is None or is_inside == (dtype in LOW):
            return call_block(*args, **kwargs)
        _guard(cast(Block, self), dtype)  # it may have been unpickled
        if scopes and not is_inside:  # an autocast around the call decides how it computes
            dtype = scopes[-1].policy.dtype if scopes[-1].policy else None
        exclusion = Exclusion(self._mxamp_excluded.items)
        with precision(dtype, exclusion, cast_model=True):
            try:
                return _as_float32(call_block(*args, **kwargs))
            except mx.MXNetError as error:
                # Tracing has met a widened parameter where an operator updates its input.
                if "Mutation target can only be Variable" in str(error):
                    raise low_statistics(cast(Block, self).name) from error
                raise

    def cast(self, dtype: object) -> None:
        super().cast(dtype)  # type: ignore[misc]
        self._mxamp_dtype = name_of(dtype) if name_of(dtype) in LOW else FLOAT32
        owners.retypings.note(cast(Block, self))


class _LowParameter(Mixin):
    """Is initialised in float32, accepts float32 values, and is widened in a traced graph."""

    name: str
    dtype: Any
    shape: Any
    list_data: Any
    _dtype: Any

    def var(self) -> Symbol:
        # With this Cast, the block's own graph, which `export` writes, runs in plain MXNet.
        variable = super().var()  # type: ignore[misc]
        if name_of(self._dtype) not in LOW:
            return variable
        attr = {STORAGE_ATTR: "1"}
        if is_numpy(variable):
            wide = mx.sym.Cast(variable.as_nd_ndarray(), dtype=FLOAT32, attr=attr)
            return wide.as_np_ndarray()
        return mx.sym.Cast(variable, dtype=FLOAT32, attr=attr, name=f"{self.name}_wide")

    def cast(self, dtype: object) -> None:
        name, arrays = name_of(dtype), map(as_nd, stored_arrays(self))
        with mx.autograd.pause():
            retype(self, numpy_dtype(name), [converted(at_least_float32(x), name) for x in arrays])

    # mx.np's copies and casts know no bfloat16, so values come and go as classic arrays.

    def set_data(self, data: NDArray) -> None:
        data = self._own_type(data)
        if not stored_arrays(self) or not isinstance(data, mx.nd.NDArray):
            super().set_data(data)  # type: ignore[misc]
            return
        self.shape = data.shape  # Gluon's check
        forget_kvstore_copy(self)
        with mx.autograd.pause():
            for array in stored_arrays(self):
                assign(array, data)

    def _load_init(self, data: NDArray, ctx: object, *args: object, **kwargs: object) -> None:
        if name_of(self._dtype) in LOW:
            args, kwargs = (), {}  # whatever `cast_dtype` says, it is cast
        super()._load_init(self._own_type(data), ctx, *args, **kwargs)  # type: ignore[misc]

    def _reduce(self) -> NDArray:
        # Gluon averages over devices, which hold the same values; in low precision that rounds.
        return in_current_front_end(as_nd(self.list_data()[0]).copyto(mx.cpu()))

    def _finish_deferred_init(self) -> None:
        # MXNet's initializers cannot write bfloat16.
        self._storage_dtype, self._dtype = self._dtype, numpy_dtype(FLOAT32)
        try:
            super()._finish_deferred_init()  # type: ignore[misc]
        finally:
            self._dtype = vars(self).pop("_storage_dtype")

    def _init_impl(self, data: NDArray, ctx_list: object) -> None:
        super()._init_impl(self._own_type(data), ctx_list)  # type: ignore[misc]

    def _init_grad(self) -> None:
        attach_gradients(self)  # Gluon's own way, mx.np.zeros, knows no bfloat16

    def _own_type(self, data: NDArray) -> NDArray:
        dtype = name_of(vars(self).get("_storage_dtype", self._dtype))
        if dtype in LOW and isinstance(data, mx.nd.NDArray) and not is_sparse(data):
            return _narrowed(self.name, as_nd(data), dtype)
        return data


def _float32_parameters(block: Block) -> set[str]:
    if isinstance(block, mx.gluon.SymbolBlock):
        symbol = cached_symbol(block)
        layers = (x for x in Graph.from_symbol(symbol).all_nodes() if x.op in table.NORMALISATION)
        names = {entry.node.name for node in layers for entry in node.inputs[1:]}
        return names.union(symbol.list_auxiliary_states())
    params = own_parameters(block)
    if isinstance(block, _NORMALISATION_LAYERS):
        return {param.name for param in params}
    # In a layer of the user's own, what gets no gradient may be a statistic that it updates.
    frozen = (param.name for param in params if param.grad_req == "null")
    return {name for name in frozen if not name.endswith(("weight", "bias"))}


def _excluded_parameters(block: Block, excluded: list[str | Block]) -> set[str]:
    exclusion = Exclusion(excluded)
    if not exclusion:
        return set()
    walk, names = list(exclusion.walk(block)), set()
    for each, prefix, is_excluded in walk:
        if isinstance(each, mx.gluon.SymbolBlock) or has_graph(each):
            graph = Graph.from_symbol(cached_symbol(each))
            nodes = exclusion.nodes_in(graph, each)
            layers = (node for node in graph.all_nodes() if node.name in nodes)
            names |= nodes | {stored_entry(x).node.name for node in layers for x in node.inputs}
        # Its operators have no names until it runs, but Gluon's own layers call theirs "fwd".
        elif is_excluded or (own_parameters(each) and exclusion.has_name(f"{prefix}fwd")):
            names.update(param.name for param in own_parameters(each))
    # Those of other layers can only be told by their prefix.
    own_code = [(x, prefix) for x, prefix, _ in walk if not _is_stock(x) and not has_graph(x)]
    for name in exclusion.unmatched():
        holders = [
            (len(prefix), i) for i, (_, prefix) in enumerate(own_code) if name.startswith(prefix)
        ]
        if holders and not any(name.startswith(p) and len(p) > max(holders)[0] for _, p, _ in walk):
            exclusion.has_name(name)
            names.update(param.name for param in own_parameters(own_code[max(holders)[1]][0]))
    if complaint := exclusion.complaint():
        raise ValueError(complaint)
    return names


def _is_stock(block: Block) -> bool:
    kind = original_class(block) if isinstance(block, Mixin) else type(block)
    is_plain_layer = kind.__module__.startswith("mxnet.gluon.nn")
    return is_plain_layer and not isinstance(block, (_nn.Lambda, _nn.HybridLambda))


def _is_castable(param: Parameter) -> bool:
    # A constant may hold indices, and a CPU has no low-precision sparse gradients.
    is_special = isinstance(param, mx.gluon.Constant) or has_sparse_grad(param)
    is_statistic = not is_differentiable(param)
    return name_of(param.dtype) in CASTABLE and not (is_special or is_statistic)


def _narrowed(name: str, array: NDArray, dtype: str) -> NDArray:
    if dtype_of(array) == dtype:
        return array
    with mx.autograd.pause():
        wide = array if dtype_of(array) == FLOAT32 else converted(array, FLOAT32)
        low = converted(wide, dtype)
    if scan([low, array]).non_finite() == [0]:
        raise ValueError(f"{name} holds values too large for {dtype}; use bfloat16, or mxamp.init")
    return low


def _with_low_storage(symbol: Symbol, params: list[Parameter], dtype: str) -> Symbol:
    names = {param.name for param in params}

    def replace(_: Entry, node: Node) -> Entry | None:
        if not (node.is_variable and node.name in names):
            return None
        attrs = {"dtype": FLOAT32, STORAGE_ATTR: "1"}
        return Entry(Node("Cast", f"{node.name}_wide", attrs, [Entry(typed_variable(node, dtype))]))

    return rewritten(Graph.from_symbol(symbol), replace).to_symbol()


def _as_float32(result: Any) -> Any:
    def widened(array: NDArray) -> NDArray:
        return call("Cast", array, dtype=FLOAT32) if dtype_of(array) in LOW else array

    return map_outputs(widened, result)
