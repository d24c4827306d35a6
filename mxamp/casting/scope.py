"""What is in force in this thread: the policy, the exclusions, and whose code is running."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, Protocol

from mxamp._mxnet import Block, NDArray, mx
from mxamp._mxnet.dtypes import FASTEST, FLOAT32
from mxamp._mxnet.runtime import gpus, is_built_with
from mxamp._util.runtime import runtime
from mxamp.casting.exclusion import Exclusion
from mxamp.compiler.decisions import Layer
from mxamp.compiler.policy import Policy


class Scope(NamedTuple):
    policy: Policy | None  # None turns casting off
    in_cast_model: bool


class Owner(NamedTuple):
    """The innermost block, scope, dataset, optimizer and so on that is running."""

    is_model: bool | None = None  # None outside all of them
    is_excluded: bool = False
    prefix: str = ""  # of the names of its operators
    counts: dict[str, int] | None = None  # of the operators that this call of a block has named
    block: Block | None = None


class Operation(NamedTuple):
    layer: str
    op: str
    attrs: Mapping[str, Any]
    is_low: bool  # by the policy, whatever its inputs are
    layer_op: str  # differs from `op` for the casts that serve a layer


class Tap(Protocol):
    """Stands between the model and each of its operators, hybridized or not."""

    def __call__(
        self,
        operation: Operation,
        inputs: Sequence[NDArray],
        run: Callable[[Sequence[NDArray]], list[NDArray]],
    ) -> list[NDArray]: ...


Observer = Callable[[Sequence[Layer]], None]  # is told how the layers of each call run


@dataclass
class _ProcessState:
    policy: Policy | None = None
    exclusions: tuple[Exclusion, ...] = ()
    is_automatic: bool = False
    has_recorded_float16: bool = False
    has_bfloat16_weights: bool = False
    has_attached_gradients: bool = False  # to an array that is no Parameter's
    observer: Observer | None = None  # of graphs, and of single calls that a rule could change

    def close(self) -> None:
        self.policy, self.exclusions = None, ()
        self.is_automatic = self.has_recorded_float16 = False


@dataclass
class _ThreadState:
    scopes: list[Scope] = field(default_factory=list)
    open_autocasts: list[AbstractContextManager[None]] = field(default_factory=list)
    owner: Owner = field(default_factory=Owner)
    exclusions: tuple[Exclusion, ...] = ()
    tap: Tap | None = None
    observer: Observer | None = None  # of every operator, by its exact name
    is_binding: bool = False  # a plan is being bound, which needs no other
    is_scaling_gradients: bool = False  # see `executors.scaling_gradients`


process = runtime.process_state(_ProcessState)
thread = runtime.thread_state(_ThreadState)
WIDENING = Policy(FLOAT32)


def current_policy() -> Policy | None:
    return thread.scopes[-1].policy if thread.scopes else process.policy


def low_dtype_in_use() -> str | None:
    """The dtype of the present scope. "fastest" counts as float16 wherever a GPU could use that."""
    policy = current_policy() or process.policy  # a scope that turns casting off is only a pause
    if policy is None or policy.dtype != FASTEST:
        return policy.dtype if policy else None
    return "float16" if is_built_with("CUDA") and gpus() else "bfloat16"


def current_observer() -> Observer | None:
    return thread.observer or process.observer


def current_exclusions() -> tuple[Exclusion, ...]:
    return process.exclusions + thread.exclusions


def policy_for_owner() -> Policy | None:
    """The policy for the code that is running now."""
    policy, owner = current_policy(), thread.owner
    if policy is None or owner.is_model is False:
        return None
    # An unedited script's own arithmetic, such as its gradient clipping, is no part of the model.
    is_script = process.is_automatic and not (owner.is_model or mx.autograd.is_recording())
    return WIDENING if owner.is_excluded or is_script else policy
