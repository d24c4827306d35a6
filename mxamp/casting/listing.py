"""The policy as lists. Each takes in the overrides given to `init`, and returns a new object."""

from __future__ import annotations

from mxamp._mxnet import LowDtype
from mxamp._mxnet.dtypes import low_dtype
from mxamp._mxnet.operators import canonical_name, declared_inputs, registered_names
from mxamp.casting.control import base_policy
from mxamp.compiler import table
from mxamp.compiler.policy import Role


def list_lp16_ops(target_dtype: LowDtype = "float16") -> list[str]:
    """The operators whose inputs are narrowed.

    Args:
        target_dtype: "float16" or "bfloat16". The overrides given to `init` are taken in.

    Returns:
        Their names, sorted.

    Raises:
        ValueError: The dtype is another one.

    Example:
        >>> "Convolution" in mxamp.list_lp16_ops("float16")
        True
    """
    return _with_role(Role.LOW, target_dtype)


def list_fp32_ops(target_dtype: LowDtype = "float16") -> list[str]:
    """The operators whose inputs are widened to float32.

    Args:
        target_dtype: "float16" or "bfloat16". The overrides given to `init` are taken in.

    Returns:
        Their names, sorted.

    Raises:
        ValueError: The dtype is another one.

    Example:
        >>> "softmax" in mxamp.list_fp32_ops("float16")
        True
    """
    return _with_role(Role.FLOAT32, target_dtype)


def list_lp16_fp32_ops(target_dtype: LowDtype = "float16") -> list[str]:
    """The operators that run in the type of their input, or exactly as they are called.

    Args:
        target_dtype: "float16" or "bfloat16". The overrides given to `init` are taken in.

    Returns:
        Their names, sorted.

    Raises:
        ValueError: The dtype is another one.

    Example:
        >>> "BatchNorm" in mxamp.list_lp16_fp32_ops("float16")
        True
    """
    conditional = {op for op, _, _ in base_policy().conditions}
    following = set(_with_role(Role.FOLLOW, target_dtype)) - table.SEVERAL_INPUTS - conditional
    return sorted(following | set(filter(table.runs_as_called, _all_operators())))


def list_widest_type_cast(target_dtype: LowDtype = "float16") -> list[str]:
    """The operators that run in low precision only if all of their several inputs are in it.

    Args:
        target_dtype: "float16" or "bfloat16". The overrides given to `init` are taken in.

    Returns:
        Their names, sorted.

    Raises:
        ValueError: The dtype is another one.

    Example:
        >>> "Concat" in mxamp.list_widest_type_cast("float16")
        True
    """
    return [op for op in _with_role(Role.FOLLOW, target_dtype) if op in table.SEVERAL_INPUTS]


def list_conditional_fp32_ops(
    target_dtype: LowDtype = "float16",
) -> list[tuple[str, str, list[str]]]:
    """The operators that run in float32 for some values of an attribute.

    Args:
        target_dtype: "float16" or "bfloat16". The overrides given to `init` are taken in.

    Returns:
        A list of `(operator, attribute, values)`.

    Raises:
        ValueError: The dtype is another one.

    Example:
        >>> mxamp.list_conditional_fp32_ops("float16")[-1]
        ('Pooling', 'pool_type', ['lp', 'sum'])
    """
    low_dtype(target_dtype)
    return [(op, key, list(values)) for op, key, values in base_policy().conditions]


def list_loss_output_functions(target_dtype: LowDtype = "float16") -> list[str]:
    """The loss layers: operators that make their own gradient, and are given the loss scale.

    Args:
        target_dtype: "float16" or "bfloat16". The overrides given to `init` are taken in.

    Returns:
        Their names, sorted.

    Raises:
        ValueError: The dtype is another one.

    Example:
        >>> "SoftmaxOutput" in mxamp.list_loss_output_functions("float16")
        True
    """
    low_dtype(target_dtype)
    return sorted(table.LOSS_LAYERS)


def list_lp16_use_fp32_params(target_dtype: LowDtype = "float16") -> dict[str, list[str]]:
    """The inputs that low operators leave as they are: indices, labels and lengths.

    Args:
        target_dtype: "float16" or "bfloat16". The overrides given to `init` are taken in.

    Returns:
        The names of those inputs, by operator.

    Raises:
        ValueError: The dtype is another one.

    Example:
        >>> mxamp.list_lp16_use_fp32_params("float16")
        {'RNN': ['sequence_length']}
    """
    wide = {
        op: [name for name in declared_inputs(op) if table.stays_wide(op, name)]
        for op in list_lp16_ops(target_dtype)
    }
    return {op: names for op, names in wide.items() if names}


def _all_operators() -> list[str]:
    return sorted({canonical_name(name) or name for name in registered_names()})


def _with_role(role: Role, target_dtype: LowDtype) -> list[str]:
    policy = base_policy().with_dtype(low_dtype(target_dtype))
    cast = (op for op in _all_operators() if not table.runs_as_called(op))
    return [op for op in cast if policy.role(op, {}) is role]
