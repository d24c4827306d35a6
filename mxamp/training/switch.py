"""`init` and `deinit`: mixed precision for the whole process."""

from __future__ import annotations

import atexit
from collections.abc import Iterable, Sequence
from typing import cast

from mxamp._mxnet import ScopeDtype
from mxamp._mxnet.dtypes import FASTEST
from mxamp._mxnet.patches import autograd
from mxamp._util.heap import keep_freed_pages
from mxamp._util.runtime import runtime
from mxamp.casting import control, scope
from mxamp.casting.exclusion import Excluded, Exclusion
from mxamp.compiler.policy import make_policy
from mxamp.training import advice, implicit
from mxamp.training.step import backward, late


class _Default(str):
    """A default that can be told from the same name given by the caller."""


_FLOAT16 = cast(ScopeDtype, _Default("float16"))
atexit.register(advice.report_unmatched_exclusions)


def init(
    target_dtype: ScopeDtype = _FLOAT16,
    target_precision_ops: Iterable[str] | None = None,
    conditional_fp32_ops: Iterable[Sequence[object]] | None = None,
    fp32_ops: Iterable[str] | None = None,
    auto: bool = False,
    exclude: Excluded = (),
) -> None:
    """Turn casting on for the process. Parameters stay float32. A later call replaces this one.

    Args:
        target_dtype: "float16", "bfloat16", or "fastest": float16 on a GPU, and on a CPU whichever
            of bfloat16 and float32 is faster for each layer.
        target_precision_ops: Further operators to run in `target_dtype`.
        conditional_fp32_ops: `(operator, attribute, [values])`: float32 for those values only.
        fp32_ops: Operators to keep in float32.
        auto: Also wrap every Trainer and Module, and scale every backward pass unseen. It lasts
            until `deinit`: a later call keeps it, with its exclusions, and with its dtype unless
            that call names one.
        exclude: Blocks, layer names or `*` patterns that stay float32. A name that has matched
            nothing by the first step, `deinit` or exit gives a warning.

    Returns:
        None.

    Raises:
        AmpError: With `auto`, a Trainer or Module has settings that cannot be made safe.
        ValueError: The dtype, an operator or an attribute is unknown, or the lists conflict.

    Example:
        >>> mxamp.init("float16")
        >>> mx.nd.dot(mx.nd.array([[300]]), mx.nd.array([[300]])).asnumpy().item()
        inf
        >>> mxamp.deinit()
    """
    process, exclusion = scope.process, Exclusion(exclude)
    if process.is_automatic and process.policy and isinstance(target_dtype, _Default):
        target_dtype = cast(ScopeDtype, process.policy.dtype)
    policy = make_policy(
        target_dtype, target_precision_ops, conditional_fp32_ops, fp32_ops, may_be_fastest=True
    )
    before = process.policy, process.exclusions
    kept = process.exclusions if process.is_automatic else ()
    process.policy, process.exclusions = policy, (*kept, *filter(None, [exclusion]))
    control.keep_hooks()
    if policy.dtype == FASTEST:
        keep_freed_pages()
    if auto:
        try:
            implicit.wrap_everything()
        except BaseException:
            process.policy, process.exclusions = before
            raise
        autograd.set_handler(backward.on_backward)
        process.is_automatic = True


def deinit() -> None:
    """Turn casting off and leave MXNet as it was found.

    A hook stays only for something that would go wrong without it: an open `autocast`, a live block
    with low-precision weights or with an `autocast` in its graph, or gradients that hold a loss
    scale and have not had their step.

    Returns:
        None.

    Example:
        >>> mxamp.init()
        >>> mxamp.deinit()
        >>> mx.nd.dot(mx.nd.array([[300]]), mx.nd.array([[300]])).asnumpy().item()
        90000.0
    """
    exclusions = scope.process.exclusions
    try:
        late.results.read_all()
    finally:
        runtime.close()
    for exclusion in exclusions:
        exclusion.warn_of_unmatched()
