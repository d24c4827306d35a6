"""Keeping track of whose code is running. The innermost owner decides whether it is cast."""

from __future__ import annotations

import weakref
from collections.abc import Generator
from functools import wraps
from types import GeneratorType

from mxamp._mxnet import Block, NDArray, Parameter, mx
from mxamp._mxnet.gluon import (
    descendants,
    forget_graph,
    has_graph,
    has_parameters,
    is_overwritten_by_backward,
    opens_name_scope,
    own_parameters,
)
from mxamp._mxnet.patches import leaves
from mxamp._mxnet.patches.hooks import name_given_to_operator
from mxamp._mxnet.patches.subclasses import Method, MethodPatch
from mxamp._mxnet.record import recorded_operator
from mxamp._util.runtime import Replacement, runtime
from mxamp.casting import scope
from mxamp.casting.exclusion import Exclusion
from mxamp.casting.frontends.stock_graphs import run_as_graph
from mxamp.casting.scope import Owner
from mxamp.compiler import table

_NOT_MODEL = Owner(is_model=False)


class _Repairs(weakref.WeakKeyDictionary[Parameter, Exclusion]):
    """Layers that stay float32 in any block that has this parameter."""


class _Retypings:
    """A block knows no parent, so the parent finds out at its next call that its graph is stale."""

    def __init__(self) -> None:
        self.count = 0
        self._changed: weakref.WeakKeyDictionary[Block, int] = weakref.WeakKeyDictionary()
        self._checked: weakref.WeakKeyDictionary[Block, int] = weakref.WeakKeyDictionary()

    def note(self, block: Block) -> None:
        self.count += 1
        self._changed[block] = self.count

    def refresh(self, block: Block) -> None:
        if self.count and (checked := self._checked.get(block, 0)) != self.count:
            self._checked[block] = self.count
            changes = (self._changed.get(each, 0) for each in descendants(block))
            if has_graph(block) and max(changes) > checked:
                forget_graph(block)


repairs = runtime.process_state(_Repairs)
retypings = runtime.process_state(_Retypings)


def owning_calls() -> Replacement:
    """A block owns the code that runs during its call. Small models feel each line of this."""
    plain, thread, process = mx.gluon.Block.__call__, scope.thread, scope.process

    @wraps(plain)
    def call(block: Block, *args: object) -> object:
        outer, exclusions = thread.owner, thread.exclusions
        if retypings.count:
            retypings.refresh(block)
        # One without parameters, such as an image transform or a loss, is whatever its caller is.
        is_model = outer.is_model or has_parameters(block) or outer.is_model
        if is_model is False:
            return plain(block, *args)
        try:
            if not outer.counts and repairs:
                thread.exclusions = _with_repairs_of(block, exclusions)
            in_force = process.exclusions + thread.exclusions
            matches = in_force and [each.has_block(block) for each in in_force]
            if opens_name_scope(block):
                prefix, counts = block.prefix, {"": 0}  # that key marks the inside of a block
            else:
                prefix, counts = outer.prefix, outer.counts or {"": 0}
            thread.owner = Owner(is_model, outer.is_excluded or any(matches), prefix, counts, block)
            result = run_as_graph(block, args)
            return plain(block, *args) if result is None else result
        finally:
            thread.owner, thread.exclusions = outer, exclusions

    return mx.gluon.Block, "__call__", call


def _with_repairs_of(block: Block, exclusions: tuple[Exclusion, ...]) -> tuple[Exclusion, ...]:
    params = (param for each in descendants(block) for param in own_parameters(each))
    return tuple(dict.fromkeys([*exclusions, *filter(None, map(repairs.get, params))]))


def may_accumulate(array: NDArray) -> bool:
    """Whether a backward pass may be asked to add to the gradient of a recorded array.

    MXNet does not tell an array's grad_req, but the running block's parameters do, and so does
    the hook that saw it being given its gradient.
    """
    if (gradient := array.grad) is None:
        return recorded_operator(array) in table.HANDS_GRADIENT_ON
    if leaves.is_overwritten(array):
        return False
    block = scope.thread.owner.block
    params = own_parameters(block) if block is not None else ()
    return not any(is_overwritten_by_backward(param, gradient) for param in params)


def name_of_operator() -> str:
    """What the operator call being handled would be named in a graph."""
    (name, function), owner = name_given_to_operator(), scope.thread.owner
    if name is None:
        name = function.lower()
        if owner.counts is not None:
            owner.counts[name] = owner.counts.get(name, -1) + 1
            name += str(owner.counts[name])
    return owner.prefix + name


def _outside_the_model(plain: Method) -> Method:
    @wraps(plain)
    def method(*args: object, **kwargs: object) -> object:
        thread = scope.thread
        outer, thread.owner = thread.owner, _NOT_MODEL
        try:
            result = plain(*args, **kwargs)
        finally:
            thread.owner = outer
        return _resumed_outside(result) if isinstance(result, GeneratorType) else result

    return method


def _resumed_outside(steps: Generator[object, object, object]) -> Generator[object, object, object]:
    send, sent = _outside_the_model(steps.send), None
    try:
        while True:
            sent = yield send(sent)
    except StopIteration as stop:
        return stop.value
    finally:
        steps.close()


_ITERATION = ("__iter__", "__next__", "next", "reset")
PATCH = MethodPatch(
    {
        mx.gluon.Parameter: (
            *("_finish_deferred_init", "_load_init", "_reduce"),
            *("reset_ctx", "set_data", "zero_grad"),
        ),
        mx.gluon.ParameterDict: ("zero_grad",),
        mx.gluon.Trainer: ("_allreduce_grads", "_update"),
        mx.gluon.data.DataLoader: _ITERATION,
        mx.gluon.data.Dataset: ("__init__", "__getitem__", "filter", "transform"),
        mx.image.Augmenter: ("__call__",),
        mx.init.Initializer: ("__call__",),
        mx.io.DataIter: _ITERATION,
        mx.metric.EvalMetric: ("update",),
        mx.mod.BaseModule: ("fit", "score", "update", "get_params"),
        mx.operator.CustomOp: (),
        mx.optimizer.Optimizer: ("update", "update_multi_precision"),
    },
    _outside_the_model,
)
