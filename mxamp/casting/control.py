"""Scopes of casting, and the hooks that stay in MXNet while any is needed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, TypeVar, cast

from mxamp._mxnet import Block, ScopeDtype, mx
from mxamp._mxnet.dtypes import FASTEST, FLOAT32, scope_dtype
from mxamp._mxnet.patches import autograd, repairs
from mxamp._mxnet.patches.hooks import Handlers, around, block_being_traced, hook_replacements
from mxamp._util.heap import keep_freed_pages
from mxamp._util.runtime import Patch, Replacement, runtime
from mxamp.casting import scope
from mxamp.casting.exclusion import Excluded, Exclusion
from mxamp.casting.frontends import (
    array_casts,
    blocks,
    executors,
    functions,
    imperative,
    owners,
    weights,
)
from mxamp.compiler.options import SCOPE_ATTR
from mxamp.compiler.policy import Policy

Function = TypeVar("Function", bound=Callable[..., Any])


def _entry_points() -> list[Replacement]:
    handlers = Handlers(
        imperative.run_operator,
        blocks.run_cached_graph,
        executors.bind_executor,
    )
    call_function = functools.partial(functions.call_function, hooks_held)
    return [
        *hook_replacements(handlers),
        owners.owning_calls(),
        around(mx.nd.NDArray, "attach_grad", array_casts.attach_grad),
        around(mx.np.ndarray, "attach_grad", array_casts.attach_grad),
        around(mx.sym.Symbol, "bind", executors.bind_symbol),
        around(mx.sym.Symbol, "simple_bind", executors.bind_symbol),
        around(mx.gluon.Parameter, "data", weights.parameter_data),
        around(mx.autograd.Function, "__call__", call_function),
    ]


# The patch that tells whose code is running wraps whatever it finds, so the others lie beneath it.
HOOKS = owners.PATCH
runtime.put_beneath(HOOKS, repairs.PATCH, Patch(_entry_points))


@dataclass(eq=False)
class _DependentBlocks:
    """Blocks with low parameters, or with scopes in their graphs, need the hooks after `deinit`."""

    alive: weakref.WeakSet[Block] = field(default_factory=weakref.WeakSet)

    def close(self) -> None:
        if not self.alive:
            runtime.release(HOOKS, self)
            scope.process.has_bfloat16_weights = False


_dependent_blocks = runtime.process_state(_DependentBlocks)


def hooks_held() -> AbstractContextManager[None]:
    return runtime.holding(HOOKS)


def keep_hooks() -> None:
    """Leave the hooks in until `deinit`. With casting off, they serve loss layers and bfloat16."""
    imperative.call_plans.read_settings_again()
    runtime.hold(HOOKS)
    runtime.hold(autograd.PATCH)


def keep_hooks_for(block: Block) -> None:
    if block not in _dependent_blocks.alive:
        _dependent_blocks.alive.add(block)
        runtime.hold(HOOKS, _dependent_blocks)


class autocast:
    """Cast inside a `with` block or a decorated function, in this thread only.

    It nests, and overrides the dtype of `init` while keeping its operator overrides.

    Args:
        target_dtype: "fastest", "float16" or "bfloat16".
        enabled: False turns casting off, also for part of a `hybrid_forward`.
        exclude: Blocks, layer names or `*` patterns that stay float32, besides those of the scopes
            around it. A name that has matched nothing by the end of the scope gives a warning.

    Returns:
        A context manager that is also a decorator.

    Raises:
        TypeError: It is used as a decorator without parentheses.
        ValueError: The dtype is another one.

    Example:
        >>> with mxamp.autocast("bfloat16"):
        ...     mx.nd.dot(mx.nd.array([[1.001]]), mx.nd.ones((1, 1))).asnumpy().item()
        1.0
    """

    def __init__(
        self, target_dtype: ScopeDtype = "float16", enabled: bool = True, exclude: Excluded = ()
    ) -> None:
        if callable(target_dtype) and not isinstance(target_dtype, type):
            raise TypeError("write @autocast(), with parentheses, to decorate a function")
        self._dtype = scope_dtype(target_dtype)
        self._enabled = bool(enabled)
        self._exclusion = Exclusion(exclude)
        if self._dtype == FASTEST and self._enabled:
            keep_freed_pages()

    def __enter__(self) -> autocast:
        opened = precision(self._dtype if self._enabled else None, self._exclusion)
        opened.__enter__()
        scope.thread.open_autocasts.append(opened)
        return self

    def __exit__(self, *exception: object) -> None:
        scope.thread.open_autocasts.pop().__exit__(None, None, None)
        if exception[0] is None and block_being_traced() is None:
            self._exclusion.warn_of_unmatched()

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def cast_function(*args: object, **kwargs: object) -> Any:
            with self:
                return function(*args, **kwargs)

        return cast(Function, cast_function)


def base_policy() -> Policy:
    return scope.process.policy or Policy()


@contextmanager
def precision(
    dtype: str | None, exclusion: Exclusion | None = None, cast_model: bool = False
) -> Iterator[None]:
    """Open a scope of `dtype`, or with None one without casting."""
    thread = scope.thread
    imperative.call_plans.read_settings_again()
    cast_model = cast_model or bool(thread.scopes and thread.scopes[-1].in_cast_model)
    if dtype is None and cast_model:
        dtype = FLOAT32  # low parameters still have to be widened
    with hooks_held(), excluding(exclusion), ExitStack() as stack:
        if (block := block_being_traced()) is not None:
            keep_hooks_for(block)
            stack.enter_context(mx.AttrScope(**{SCOPE_ATTR: dtype or FLOAT32}))
        policy = None if dtype is None else base_policy().with_dtype(dtype)
        stack.callback(setattr, thread, "owner", thread.owner)
        thread.owner = thread.owner._replace(is_model=True)
        thread.scopes.append(scope.Scope(policy, cast_model))
        stack.callback(thread.scopes.pop)
        yield
        if scope.process.has_recorded_float16:
            keep_hooks()  # to see whether the step that follows has a loss scale


@contextmanager
def excluding(*exclusions: Exclusion | None) -> Iterator[None]:
    thread, before, added = scope.thread, scope.thread.exclusions, list(filter(None, exclusions))
    thread.exclusions = (*before, *added)
    if added and (block := block_being_traced()) is not None:
        blocks.graphs.traced_exclusions.setdefault(block, []).extend(added)
    try:
        yield
    finally:
        thread.exclusions = before
