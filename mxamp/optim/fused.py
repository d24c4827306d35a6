"""The base of mxamp's own optimizers, which run their rule in a plain Trainer too."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import ClassVar, Union

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, assign, converted, dense, is_sparse
from mxamp._mxnet.dtypes import FLOAT32, LOW, dtype_of
from mxamp._util.agenda import Action, Agenda
from mxamp.kernels import PORTABLE, kernels_for
from mxamp.kernels.rule import Tensor
from mxamp.optim.rules import OptimizerRule
from mxamp.scaling.schedule import NOT_NEGATIVE, Default, checked

State = Union[NDArray, tuple[NDArray, ...]]


class FusedOptimizer(mx.optimizer.Optimizer):
    rule: ClassVar[OptimizerRule]

    def __init__(self, learning_rate: float | None, **optimizer_args: object) -> None:
        if isinstance(learning_rate, Default):
            has_schedule = optimizer_args.get("lr_scheduler") is not None
            learning_rate = None if has_schedule else float(learning_rate)  # None keeps base_lr
        elif learning_rate is not None:
            learning_rate = checked("learning_rate", learning_rate, *NOT_NEGATIVE)
        super().__init__(learning_rate=learning_rate, **optimizer_args)

    def create_state_multi_precision(
        self, index: Hashable, weight: NDArray
    ) -> State | tuple[NDArray, State]:
        state: State = self.create_state(index, weight)
        if self.multi_precision and dtype_of(weight) in LOW:
            return converted(dense(weight), FLOAT32), state
        return state

    def update(self, index: Hashable, weight: NDArray, grad: NDArray, state: State) -> None:
        master = converted(dense(weight), FLOAT32) if dtype_of(weight) in LOW else None
        Agenda(self.actions(index, weight, grad, master, state)).run()

    def update_multi_precision(
        self, index: Hashable, weight: NDArray, grad: NDArray, state: tuple[NDArray, ...]
    ) -> None:
        is_pair = isinstance(state, tuple) and len(state) == 2
        if is_pair and (self.rule.states == 1 or isinstance(state[1], tuple)):
            Agenda(self.actions(index, weight, grad, *state)).run()
        else:
            self.update(index, weight, grad, state)

    def keeps_its_update(self) -> bool:
        """Whether `actions` is all that an update does: a subclass may have added to it."""
        names = ("update", "update_multi_precision", "create_state_multi_precision")
        methods = ((getattr(self, name), getattr(FusedOptimizer, name)) for name in names)
        return all(getattr(bound, "__func__", None) is ours for bound, ours in methods)

    def actions(
        self, index: Hashable, weight: NDArray, grad: NDArray, master: NDArray | None, state: State
    ) -> list[Action]:
        """The update of one weight of any dtype and storage type, for an `Agenda`."""
        rule = self.rule
        grad = as_nd(grad) if rule.lazy_rows and grad.stype == "row_sparse" else dense(grad)
        grad = grad.as_in_context(weight.context)  # a kvstore keeps its weights in pinned memory
        states = state if isinstance(state, tuple) else (state,)
        tensor = Tensor(dense(weight), grad, master, states)
        if problem := tensor.mismatch(rule):
            raise ValueError(f"cannot update parameter {index}: {problem}")
        kernels = PORTABLE if dtype_of(weight) == "float64" else kernels_for(weight.context)
        actions = rule.actions(kernels.update(rule, [tensor]).actions, self, [index])
        return [*actions, partial(assign, weight, tensor.weight)] if is_sparse(weight) else actions


def filled_like(weight: NDArray, value: float) -> NDArray:
    """A dense state for `weight`, in float32 or wider."""
    dtype = "float64" if dtype_of(weight) == "float64" else FLOAT32
    return mx.nd.full(weight.shape, value, weight.context, dtype)
