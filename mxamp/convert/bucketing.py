"""`convert_bucketing_module`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

from mxamp._mxnet import LowDtype, Module, Symbol, containers, mx
from mxamp.casting.exclusion import Exclusion
from mxamp.checkpoint.model import declaring
from mxamp.compiler.backends import backends_for, cpu_backends
from mxamp.compiler.policy import make_policy
from mxamp.convert.arguments import Conditions, Names, copied_params, merged_params
from mxamp.convert.converter import Converter, convert_safely
from mxamp.graph.ir import Graph

ModuleT = TypeVar("ModuleT", bound=Module)


def convert_bucketing_module(
    bucketing_mod: ModuleT,
    target_dtype: LowDtype = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Conditions = None,
    excluded_sym_names: Names = None,
    cast_optional_params: bool = False,
) -> ModuleT:
    """Make a mixed-precision copy of a BucketingModule, for inference on the same devices.

    Buckets that are first met later are converted too. A layer with a weight too large for
    `target_dtype` stays in float32, with a warning.

    Args:
        bucketing_mod: A BucketingModule that has its parameters. It is left unchanged.
        target_dtype: "float16" or "bfloat16".
        target_dtype_ops: Operators to run in `target_dtype`, besides the default ones.
        fp32_ops: Operators to run in float32, besides the default ones.
        conditional_fp32_ops: `(operator, attribute, values)` triples; the operator runs in float32
            where the attribute has one of the values.
        excluded_sym_names: Layer names or `*` patterns that stay float32.
        cast_optional_params: Store the weights in `target_dtype`, and not in float32.

    Returns:
        A BucketingModule with its own parameters, ready to be bound.

    Raises:
        TypeError: `bucketing_mod` is not a BucketingModule, or a list of names is a string.
        ValueError: It has no parameters, or the dtype, an operator or an excluded name is unknown.
        AmpError: bfloat16 is asked for on a GPU.

    Example:
        >>> sym = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=4, no_bias=True, name="fc")
        >>> module = mx.mod.BucketingModule(lambda key: (sym, ["data"], []), default_bucket_key=8)
        >>> module.bind([("data", (2, 8))], for_training=False)
        >>> module.init_params()
        >>> low = mxamp.convert_bucketing_module(module, cast_optional_params=True)
        >>> low.bind([("data", (2, 8))], for_training=False)
        >>> low.get_params()[0]["fc_weight"].dtype
        <class 'numpy.float16'>
    """
    if not isinstance(bucketing_mod, mx.mod.BucketingModule):
        raise TypeError(f"expected a BucketingModule, got {type(bucketing_mod).__name__}")
    if not bucketing_mod.params_initialized:
        raise ValueError("the BucketingModule has no parameters; bind it and call init_params")
    policy = make_policy(target_dtype, target_dtype_ops, conditional_fp32_ops, fp32_ops)
    buckets = containers.buckets_of(bucketing_mod)
    contexts = buckets.settings["context"]
    ctx = contexts if isinstance(contexts, mx.Context) else contexts[0]
    # A module's symbols get saved, so they cannot hold the native operators.
    backends = backends_for(ctx) if ctx.device_type == "gpu" else cpu_backends()
    arg_params, aux_params = containers.bucket_parameters(bucketing_mod)
    params = copied_params(merged_params(arg_params, aux_params), {})

    def converter_of(symbol: Symbol) -> Converter:
        graph = declaring(Graph.from_symbol(symbol), params)
        return Converter(
            graph, params, policy, narrow_storage=cast_optional_params, backends=backends
        )

    converters = {key: converter_of(symbol) for key, symbol in buckets.symbols.items()}
    default = converters[buckets.default_key]
    exclusion = Exclusion(() if excluded_sym_names is None else excluded_sym_names)
    exclusion.check_blocks_are_in(None)
    for each in converters.values():  # a name has to fit a layer of only one bucket
        each.excluded_by(exclusion)
    if complaint := exclusion.complaint():
        raise ValueError(complaint)
    excluded = default.excluded_by(exclusion)
    dtypes = convert_safely(default, excluded).dtypes  # the buckets share their parameters

    def convert(converter: Converter) -> Symbol:
        kept = converter.excluded_by(exclusion).union(converter.overflowing())
        return converter.convert(kept, dtypes).graph.to_symbol()

    def generate(key: Hashable) -> containers.Bucket:
        with mx.name.NameManager():
            symbol, data_names, label_names = buckets.generate(key)
        return convert(converter_of(symbol)), data_names, label_names

    arrays = default.storage.arrays(dtypes)
    return mx.mod.BucketingModule.load_dict(
        {key: convert(converter) for key, converter in converters.items()},
        generate,
        buckets.default_key,
        copied_params(arg_params, arrays),
        copied_params(aux_params, arrays),
        **buckets.settings,
    )
