"""`convert_hybrid_block`."""

from __future__ import annotations

from collections.abc import Sequence

from mxamp._mxnet import Block, Context, LowDtype, containers, mx
from mxamp._mxnet.arrays import context_list
from mxamp.casting.exclusion import Excluded
from mxamp.checkpoint.tracing import model_of_block
from mxamp.compiler.backends import backends_for
from mxamp.compiler.policy import make_policy
from mxamp.convert.arguments import Conditions, Names
from mxamp.convert.block import ModelBlock, label_names_of
from mxamp.convert.converter import Converter, convert_safely


def convert_hybrid_block(
    block: Block,
    target_dtype: LowDtype = "float16",
    target_dtype_ops: Names = None,
    fp32_ops: Names = None,
    conditional_fp32_ops: Conditions = None,
    excluded_sym_names: Excluded | None = None,
    ctx: Context | Sequence[Context] | None = None,
    cast_optional_params: bool = False,
) -> ModelBlock:
    """Make a mixed-precision copy of a HybridBlock, for inference on a CPU or GPU.

    A layer with a weight too large for `target_dtype` stays in float32, with a warning.

    Args:
        block: An initialised HybridBlock, which is left unchanged.
        target_dtype: "float16" or "bfloat16".
        target_dtype_ops: Operators to run in `target_dtype`, besides the default ones.
        fp32_ops: Operators to run in float32, besides the default ones.
        conditional_fp32_ops: `(operator, attribute, values)` triples; the operator runs in float32
            where the attribute has one of the values.
        excluded_sym_names: Blocks, layer names or `*` patterns that stay float32.
        ctx: The device or devices for the copy; by default those of `block`.
        cast_optional_params: Store the weights in `target_dtype`, and not in float32.

    Returns:
        A SymbolBlock with its own parameters. It is called as `block` is, and returns float32.

    Raises:
        TypeError: `block` is not a HybridBlock, or a list of names is a string.
        ValueError: The block has to be called once first, or the dtype, an operator or an
            excluded name is unknown.
        AmpError: bfloat16 is asked for on a GPU.

    Example:
        >>> net = mx.gluon.nn.Dense(1, in_units=2)
        >>> net.initialize(mx.init.One())
        >>> low = mxamp.convert_hybrid_block(net)
        >>> low(mx.nd.array([[2048, 1]])).asnumpy().tolist()  # float16 has no 2049
        [[2048.0]]
    """
    if not isinstance(block, mx.gluon.HybridBlock):
        raise TypeError(f"convert_hybrid_block takes a HybridBlock, got {type(block).__name__}")
    policy = make_policy(target_dtype, target_dtype_ops, conditional_fp32_ops, fp32_ops)
    trace = containers.cached_trace(block) or _trace(block)
    model = model_of_block(block, trace, {})
    if ctx is None and model.params:
        ctx = block.collect_params()[next(iter(model.params))].list_ctx()
    for each in context_list(ctx or []):
        backends_for(each).of(policy.dtype)  # refuses bfloat16 on a GPU
    labels = label_names_of(block)
    inputs = [name for name in trace.input_names if name not in labels]
    with mx.autograd.pause():
        converter = Converter(
            model.graph, model.params, policy, narrow_storage=cast_optional_params
        )
        result = convert_safely(converter, converter.resolve(excluded_sym_names, block))
        new = ModelBlock(result.graph, converter.storage.arrays(result.dtypes), inputs, ctx, labels)
    containers.set_structure(new, trace.structure)
    return new


def _trace(block: Block) -> containers.Trace:
    try:
        return containers.fresh_trace(block, containers.required_input_count(block))
    except (AssertionError, AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            "cannot tell how the block is called; hybridize it and call it once first"
        ) from error
