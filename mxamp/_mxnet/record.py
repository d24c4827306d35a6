"""Keeping MXNet's record of a computation in a state that a later backward pass can use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any, Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import is_sparse, same_kind
from mxamp._mxnet.dtypes import dtype_of
from mxamp._mxnet.patches.autograd import (
    _input_names,
    _recorded_symbol,
    has_derivative,
    recorded_name,
    with_gradient_arrays,
)


def as_outputs_of_one_operator(outputs: Sequence[NDArray]) -> list[NDArray]:
    """For the outputs of one operator, behind which mxamp may have put casts.

    A backward pass frees the operators that it reaches, and their outputs become constants. So a
    script may carry an RNN's state into its next step. But the cast behind that state is not
    reached, and the next pass would crash on the freed operator beneath it.
    """
    tied = list(outputs)
    if len(outputs) > 1 and mx.autograd.is_recording() and _are_apart(outputs[0], outputs[-1]):
        chosen = [
            i
            for i, y in enumerate(outputs)
            if "float" in dtype_of(y) and not is_sparse(y) and y.size and has_derivative(y)
        ]
        copies = _copying(len(chosen))(*(outputs[i] for i in chosen)) if len(chosen) > 1 else ()
        for i, copy in zip(chosen, copies):
            tied[i] = same_kind(copy, outputs[i])
    return tied


def map_outputs(function: Callable[[NDArray], NDArray], outputs: Any) -> Any:
    """Apply `function` to each array in nested lists, keeping one operator's outputs together."""
    if isinstance(outputs, mx.nd.NDArray):
        return function(outputs)
    by_operator: dict[object, list[NDArray]] = defaultdict(list)

    def walk(value: Any, visit: Callable[[NDArray], object]) -> Any:
        if type(value) in (list, tuple):
            return type(value)(walk(each, visit) for each in value)
        return visit(value) if isinstance(value, mx.nd.NDArray) else value

    walk(outputs, lambda array: by_operator[recorded_name(array) or id(array)].append(array))
    results: dict[int, NDArray] = {}
    for arrays in by_operator.values():
        results.update(zip(map(id, arrays), as_outputs_of_one_operator([*map(function, arrays)])))
    return walk(outputs, lambda array: results[id(array)])


def recorded_operator(array: NDArray) -> str | None:
    """The operator that made an array, if that call was recorded."""
    symbol = _recorded_symbol(array.handle)
    return None if symbol is None else symbol.attr("op_name")


def leaves_of(array: NDArray) -> set[str]:
    """The recorded names of the arrays with gradients that `array` was computed from."""
    symbol = _recorded_symbol(array.handle)
    return set() if symbol is None else with_gradient_arrays(_input_names(symbol))


def _are_apart(first: NDArray, last: NDArray) -> bool:
    return recorded_name(first) != recorded_name(last)


@cache
def _copying(count: int) -> Any:
    copies = [mx.sym.identity(mx.sym.var(f"input{i}")) for i in range(count)]
    return mx.nd.CachedOp(mx.sym.Group(copies), [("inline_limit", 0)])
