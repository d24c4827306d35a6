"""Applying an optimizer to scaled gradients, through float32 master weights."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Callable, NamedTuple

from mxamp._mxnet import Context, NDArray, Optimizer, mx
from mxamp._mxnet.arrays import as_nd, assign, converted, dense, is_sparse, scaled
from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW, dtype_of
from mxamp._mxnet.optimizers import count_restorer, select_device
from mxamp._util.agenda import Action, Agenda
from mxamp.errors import ModelFileError
from mxamp.kernels import kernels_for, scan
from mxamp.kernels.interface import Guard, StepChecks, Update, Verdict
from mxamp.kernels.rule import Tensor
from mxamp.optim.fused import FusedOptimizer
from mxamp.optim.rules import OptimizerRule, rule_of
from mxamp.optim.stock_states import State, arrays_in

Index = Any  # a Trainer's and a Module's are numbers; a kvstore's may be names


class _Item(NamedTuple):
    key: Index
    grad: NDArray
    weight: NDArray


@dataclass(frozen=True, eq=False)
class _Plan:
    """How a list of arrays is updated. It is kept for as long as the same arrays come."""

    rule: OptimizerRule | None
    indices: tuple[Index, ...]
    grads: list[NDArray]
    weights: list[NDArray]
    states: list[State]  # None for one that the optimizer has yet to make
    update: Update | None
    fused: dict[Index, NDArray]  # the weights of `update`
    others: list[_Item]
    has_float16: bool

    @cached_property
    def guard(self) -> Guard | None:
        """Only a fused update can be held back, and Python must watch float16 weights' range."""
        is_fit = not (self.others or self.has_float16)
        return self.update.guard() if self.update and is_fit else None

    def overflow_suspects(self) -> dict[Index, NDArray]:
        found = {x.key: x.weight for x in self.others if dtype_of(x.weight) == "float16"}
        if self.update is not None and (positions := self.update.overflow_suspects()):
            fused = list(self.fused.items())
            found.update(fused[position] for position in positions)
        return found


class GuardedUpdate(NamedTuple):
    actions: list[Action]  # they queue the update, and count it in the optimizer
    verdict: Verdict
    reset_counts: Callable[[], None]  # for a skip: gives the optimizer its earlier update counts


class MasterUpdater(mx.optimizer.Updater):
    """An Updater whose optimizer sees only true gradients and float32 weights and states."""

    # Set by the Stepper while a subclass's code runs, so that it can track what has been updated.
    on_call: Callable[..., None] | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)
        self.masters: dict[Index, NDArray] = {}
        self.gradient_factor = 1.0  # undoes the loss scale, and clips by norm
        self._plans: dict[Context, _Plan] = {}
        self._unchecked: dict[Hashable, _Plan] = {}  # plans run since the last `overflowed`

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_plans": {}, "_unchecked": {}, "on_call": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update({"_unchecked": {}, **state})

    def __call__(self, index: Index, grad: Any, weight: Any) -> None:
        """For code that calls the updater itself, with one weight or with lists."""
        if not isinstance(index, (list, tuple)):
            index, grad, weight = [index], [grad], [weight]
        if self.on_call is None:
            Agenda(self.actions(index, grad, weight)).run()
        else:
            self.on_call(self, index, grad, weight)

    def actions(
        self, index: Sequence[Index], grad: Sequence[NDArray], weight: Sequence[NDArray]
    ) -> list[Action]:
        """The update of these weights, for an `Agenda`."""
        return [partial(self._updating, tuple(index), grad, weight)] if index else []

    def guarded_update(
        self,
        index: Sequence[Index],
        grad: Sequence[NDArray],
        weight: Sequence[NDArray],
        checks: StepChecks,
    ) -> GuardedUpdate | None:
        """An update by unscaled gradients that checks them itself. None if there can be none."""
        ctx, optimizer = weight[0].context, self.optimizer
        plan = self._plan_for(ctx, tuple(index), grad, weight)
        if not (plan and plan.rule and plan.guard and plan.guard.can_make(checks)):
            return None
        select_device(optimizer, ctx)
        actions = plan.rule.actions(partial(plan.guard.actions, checks), optimizer, index)
        return GuardedUpdate(actions, plan.guard.verdict, count_restorer(optimizer, index))

    def overflowed(self) -> list[Index]:
        """The indices of float16 weights that an update left not finite, and that still are."""
        found: list[Index] = []
        for key, plan in list(self._unchecked.items()):
            suspects = plan.overflow_suspects()
            if suspects and not (check := scan(list(suspects.values()))).all_finite():
                indices = list(suspects)
                found += [indices[position] for position in check.non_finite()]
            else:
                del self._unchecked[key]
        return list(dict.fromkeys(found))

    def restore(self, states: dict[Index, State], masters: dict[Index, NDArray]) -> None:
        self.states, self.masters, self._plans = states, masters, {}
        self.states_synced = dict.fromkeys(states, False)

    def current_master(self, index: Index, weight: NDArray) -> NDArray:
        """The float32 value of a low-precision weight, with any change by the user taken in."""
        plan = self._plans.get(weight.context)
        if plan and plan.update is not None and index in plan.fused:
            plan.update.note_masters_changed()
        master = self._master(index, weight)
        if master.size:
            kernels_for(weight.context).adopt_weight(master, dense(weight))
        return master

    def _plan_for(
        self,
        ctx: Context,
        indices: tuple[Index, ...],
        grads: Sequence[NDArray],
        weights: Sequence[NDArray],
    ) -> _Plan | None:
        """None if the weights are on several devices."""
        plan = self._plans.get(ctx)
        is_same_rule = plan and plan.rule and plan.rule.applies_to(self.optimizer)
        rule = plan.rule if plan and is_same_rule else rule_of(self.optimizer)
        if not (
            plan
            and (plan.rule, plan.indices) == (rule, indices)
            and all(map(operator.is_, plan.grads, grads))
            and all(map(operator.is_, plan.weights, weights))
            # A script may have replaced the states, as with `set_states`.
            and all(map(operator.is_, plan.states, map(self.states.get, indices)))
        ):
            if any(weight.context != ctx for weight in weights):
                return None
            plan = self._plans[ctx] = self._make_plan(rule, indices, grads, weights)
        return plan

    def _updating(
        self, indices: tuple[Index, ...], grads: Sequence[NDArray], weights: Sequence[NDArray]
    ) -> list[Action]:
        ctx = weights[0].context
        if (plan := self._plan_for(ctx, indices, grads, weights)) is None:
            # A Module with `group2ctxs` spreads its layers over devices.
            by_device: dict[Context, list[_Item]] = defaultdict(list)
            for item in map(_Item, indices, grads, weights):
                by_device[item.weight.context].append(item)
            return [partial(self._updating, *zip(*items)) for items in by_device.values()]
        select_device(self.optimizer, ctx)
        actions: list[Action] = []
        if plan.rule is not None and plan.update is not None:
            actions = plan.rule.actions(
                plan.update.actions, self.optimizer, list(plan.fused), self.gradient_factor
            )
        size = max(self.optimizer.aggregate_num, 1)
        for start in range(0, len(plan.others), size):
            actions.append(partial(self._by_optimizer, plan.others[start : start + size]))
        if plan.has_float16:
            actions.append(partial(self._unchecked.update, {(ctx, indices): plan}))
        return actions

    def _master(self, index: Index, weight: NDArray) -> NDArray:
        if index not in self.masters:
            self.masters[index] = converted(dense(weight), FLOAT32)
        if self.masters[index].shape != weight.shape:
            raise ModelFileError(f"the loaded master weight {index} is not of shape {weight.shape}")
        self.masters[index] = self.masters[index].as_in_context(weight.context)
        return self.masters[index]

    def _state(self, index: Index, wide_weight: NDArray) -> State:
        if index not in self.states:
            self.states[index] = self.optimizer.create_state(index, wide_weight)
        # Syncing makes a new tuple, which would look like a new state to a plan.
        if any(each.context != wide_weight.context for each in arrays_in(self.states[index])):
            self.states[index] = self.sync_state_context(self.states[index], wide_weight.context)
        self.states_synced[index] = True
        return self.states[index]

    def _make_plan(
        self,
        rule: OptimizerRule | None,
        indices: tuple[Index, ...],
        grads: Sequence[NDArray],
        weights: Sequence[NDArray],
    ) -> _Plan:
        tensors: dict[Index, Tensor] = {}
        others = []
        for item in map(_Item, indices, map(as_nd, grads), map(as_nd, weights)):
            if rule is not None and (tensor := self._fusable(rule, item)):
                tensors[item.key] = tensor
            else:
                others.append(item)
        kernels = kernels_for(weights[0].context)
        update = kernels.update(rule, list(tensors.values())) if rule and tensors else None
        fused = {index: tensor.weight for index, tensor in tensors.items()}
        has_float16 = "float16" in map(dtype_of, weights)
        arrays = list(grads), list(weights), list(map(self.states.get, indices))
        return _Plan(rule, indices, *arrays, update, fused, others, has_float16)

    def _fusable(self, rule: OptimizerRule, item: _Item) -> Tensor | None:
        index, grad, weight = item
        dtype = dtype_of(weight)
        if dtype not in CASTABLE or is_sparse(weight):
            return None
        master = self._master(index, weight) if dtype in LOW else None
        state = self._state(index, weight if master is None else master)
        states = () if state is None else state if isinstance(state, tuple) else (state,)
        tensor = Tensor(weight, grad, master, states)
        return None if tensor.mismatch(rule) else tensor

    def _by_optimizer(self, items: list[_Item]) -> list[Action]:
        # Not every optimizer honours rescale_grad throughout, so it is given true gradients.
        indices, grads, targets = [item.key for item in items], [], []
        for index, grad, weight in items:
            dtype = dtype_of(weight)
            if dtype in LOW or self.gradient_factor != 1:
                grad = scaled(grad, self.gradient_factor, FLOAT32 if dtype in LOW else dtype)
            grads.append(grad)
            targets.append(self.current_master(index, weight) if dtype in LOW else weight)
        optimizer = self.optimizer
        updates: list[Action]
        if isinstance(optimizer, FusedOptimizer) and optimizer.keeps_its_update():
            updates = [
                partial(optimizer.actions, i, target, grad, None, self._state(i, target))
                for i, target, grad in zip(indices, targets, grads)
            ]
        else:
            stock_update = partial(super().__call__, indices, grads, targets)
            updates = [partial(_attempt, stock_update, count_restorer(optimizer, indices))]
        pairs = [(item.weight, target) for item, target in zip(items, targets)]
        return [*updates, *(partial(_round, *pair) for pair in pairs if pair[0] is not pair[1])]


def _attempt(update: Callable[[], None], restore_counts: Callable[[], None]) -> None:
    """An optimizer counts an update before it asks its schedule, which may raise."""
    try:
        return update()
    except BaseException:
        restore_counts()
        raise


def _round(weight: NDArray, master: NDArray) -> None:
    dtype = dtype_of(weight)
    if is_sparse(weight):
        assign(weight, converted(master, dtype))
    elif weight.size:
        kernels_for(weight.context).convert(master, dtype, dtype, out=weight)
