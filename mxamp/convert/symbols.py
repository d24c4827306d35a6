"""`convert_symbol` and `convert_model`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar, cast

from mxamp._mxnet import LowDtype, NDArray, Symbol, mx
from mxamp._mxnet.arrays import same_kind
from mxamp._mxnet.dtypes import LOW
from mxamp._util.messages import suggestion
from mxamp.checkpoint.model import declaring
from mxamp.checkpoint.parameters import parameter_names
from mxamp.compiler.policy import make_policy
from mxamp.convert.arguments import Arrays, Conditions, Names, copied_params, merged_params
from mxamp.convert.converter import Converter, convert_safely
from mxamp.graph.ir import Graph

SymbolT = TypeVar("SymbolT", bound=Symbol)


def convert_symbol(
    sym: SymbolT,
    target_dtype: LowDtype = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Conditions = None,
    excluded_sym_names: Names = None,
    data_names: Names = None,
    cast_optional_params: bool = False,
) -> SymbolT:
    """Make a mixed-precision copy of a symbol, for inference.

    float16 is for a GPU. bfloat16 is for a CPU, and goes only to operators that oneDNN runs.

    Args:
        sym: The symbol, which is left unchanged.
        target_dtype: "float16" or "bfloat16".
        target_dtype_ops: Operators to run in `target_dtype`, besides the default ones.
        fp32_ops: Operators to run in float32, besides the default ones.
        conditional_fp32_ops: `(operator, attribute, values)` triples; the operator runs in float32
            where the attribute has one of the values.
        excluded_sym_names: Layer names or `*` patterns that stay float32.
        data_names: The inputs; all other variables are then parameters. By default the parameters
            are the variables that layers use as weights and biases.
        cast_optional_params: Expect the weights in `target_dtype`, and not in float32.

    Returns:
        A symbol with the same inputs and outputs, which are float32.

    Raises:
        TypeError: `sym` is not a Symbol, or a list of names is a string.
        ValueError: The dtype, an operator, an excluded name or an input is unknown.

    Example:
        >>> sym = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, no_bias=True, name="fc")
        >>> low = mxamp.convert_symbol(sym)
        >>> low.list_inputs(), low.list_outputs()
        (['data', 'fc_weight'], ['fc_output'])
        >>> "float16" in low.tojson()
        True
    """
    graph = _graph_of(sym)
    policy = make_policy(target_dtype, target_dtype_ops, conditional_fp32_ops, fp32_ops)
    variables = [node.name for node in graph.variables]
    if isinstance(data_names, str):
        raise TypeError(f"data_names must be a list of names, got the string {data_names!r}")
    if data_names is None:
        low = [node.name for node in graph.variables if node.declared_dtype in LOW]
        names = [*parameter_names(graph), *low]
    else:
        data = set(data_names)
        for name in sorted(data.difference(variables)):
            raise ValueError(f"the symbol has no input {name!r}{suggestion(name, variables)}")
        names = [name for name in variables if name not in data]
    converter = Converter(graph, dict.fromkeys(names), policy, narrow_storage=cast_optional_params)
    return _symbol_like(converter.convert(converter.resolve(excluded_sym_names)).graph, sym)


def convert_model(
    sym: SymbolT,
    arg_params: Mapping[str, NDArray],
    aux_params: Mapping[str, NDArray],
    target_dtype: LowDtype = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Conditions = None,
    excluded_sym_names: Names = None,
    cast_optional_params: bool = False,
) -> tuple[SymbolT, Arrays, Arrays]:
    """Convert a symbol as `convert_symbol` does, together with its parameters.

    A layer with a weight too large for `target_dtype` stays in float32, with a warning.

    Args:
        sym: The symbol, which is left unchanged.
        arg_params: Its weights by name.
        aux_params: Its auxiliary states by name.
        target_dtype: "float16" or "bfloat16".
        target_dtype_ops: Operators to run in `target_dtype`, besides the default ones.
        fp32_ops: Operators to run in float32, besides the default ones.
        conditional_fp32_ops: `(operator, attribute, values)` triples; the operator runs in float32
            where the attribute has one of the values.
        excluded_sym_names: Layer names or `*` patterns that stay float32.
        cast_optional_params: Store the weights in `target_dtype`, and not in float32.

    Returns:
        A new symbol, and new `arg_params` and `aux_params` that share no memory with the old.

    Raises:
        TypeError: `sym` is not a Symbol, the parameters are not dicts of NDArrays, or a list of
            names is a string.
        ValueError: The dtype, an operator or an excluded name is unknown.

    Example:
        >>> sym = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, no_bias=True, name="fc")
        >>> weights = {"fc_weight": mx.nd.ones((4, 8))}
        >>> low, args, aux = mxamp.convert_model(sym, weights, {}, cast_optional_params=True)
        >>> args["fc_weight"].dtype
        <class 'numpy.float16'>
    """
    graph, params = _graph_of(sym), merged_params(arg_params, aux_params)
    policy = make_policy(target_dtype, target_dtype_ops, conditional_fp32_ops, fp32_ops)
    converter = Converter(
        declaring(graph, params), params, policy, narrow_storage=cast_optional_params
    )
    result = convert_safely(converter, converter.resolve(excluded_sym_names))
    arrays = converter.storage.arrays(result.dtypes)
    return (
        _symbol_like(result.graph, sym),
        copied_params(arg_params, arrays),
        copied_params(aux_params, arrays),
    )


def _graph_of(sym: Symbol) -> Graph:
    if not isinstance(sym, mx.sym.Symbol):
        raise TypeError(f"expected a Symbol, got {type(sym).__name__}")
    return Graph.from_symbol(sym)


def _symbol_like(graph: Graph, model: SymbolT) -> SymbolT:
    return cast(SymbolT, same_kind(graph.to_symbol(), model))
