"""Scaling backward passes, and noting on each gradient the scale that it was written with.

A scaled loss has the value of the loss times the scale, but the derivative of the loss itself. It
carries a mark, and a pass that starts from a marked loss gets the scale as its head gradient. So a
whole pass has one known scale, whatever was added to the loss. A pass that starts from a scaled
gradient has that gradient's scale (see carried.py), and any other has 1.
"""

from __future__ import annotations

import warnings
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Callable, NamedTuple
from weakref import WeakSet, WeakValueDictionary

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, dense, scaled
from mxamp._mxnet.dtypes import FLOAT32, dtype_of
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches import autograd, leaves
from mxamp._mxnet.storage import storage_of
from mxamp._util.runtime import runtime
from mxamp._util.signals import signals_deferred
from mxamp.casting import loss_layers, scope
from mxamp.casting.control import keep_hooks
from mxamp.training import advice
from mxamp.training.step.carried import follower
from mxamp.training.step.carried_rules import Carried
from mxamp.training.step.failures import errors, fail_steps
from mxamp.training.step.gradients import Gradient
from mxamp.training.step.stages import Idle
from mxamp.training.step.statistics import models
from mxamp.training.step.step_state import StepGroup
from mxamp.training.step.stepper import Stepper
from mxamp.training.step.unseen import UnseenPass

# The most scaled losses that wait for their backward pass. A loss whose mark has been dropped gets
# a pass with no scale, and so still the right update.
_MAX_MARKS = 4096


class Mark(NamedTuple):
    """Says that a backward pass which reaches it is to run at the scale of `group`."""

    group: StepGroup
    losses: list[NDArray]  # that the step has to check
    is_unscaled_by_caller: bool = False


class Pass(NamedTuple):
    """A backward pass, or a part of one that shares no gradient with the rest."""

    gradients: list[Gradient]
    marks: list[Mark]
    losses: Sequence[NDArray] = ()  # that the step has to check, besides those of the marks
    unowned: Collection[str] = ()  # the names of the leaves whose gradients no Stepper has

    @property
    def mark(self) -> Mark | None:
        """Of several scales the lowest is used, which overflows least."""
        return min(self.marks, key=lambda mark: mark.group.scale, default=None)

    @property
    def scale(self) -> float:
        return self.mark.group.scale if self.mark else 1.0

    @property
    def carried(self) -> Carried | None:
        """The scale in the gradients that this pass leaves to the program."""
        mark = self.mark
        if mark is None or mark.is_unscaled_by_caller or self.scale == 1:
            return None
        return Carried(self.scale, mark.group)


@dataclass
class _Known:
    """Marks and gradients go by the names that arrays have in MXNet's record."""

    marks: OrderedDict[str, Mark] = field(default_factory=OrderedDict)
    gradients: WeakValueDictionary[str, Gradient] = field(default_factory=WeakValueDictionary)
    parameter_changes: int | None = None  # as of the last time that all Steppers were asked
    steppers: WeakSet[Stepper] = field(default_factory=WeakSet)

    def close(self) -> None:
        for stepper in list(self.steppers):
            if stepper.needs_to_see_passes:
                _watch_until_settled(stepper)


_known = runtime.process_state(_Known)


def watch(stepper: Stepper) -> None:
    """Tell `stepper` of the backward passes that write its gradients, until `deinit`."""
    autograd.set_handler(on_backward)
    with runtime.lock:
        runtime.hold(autograd.PATCH)
        _known.steppers.add(stepper)
        _known.parameter_changes = None
        models.start()


def watch_while_alive(owner: object) -> Callable[[], object]:
    """See backward passes while `owner` lives, even after `deinit`. The result ends that sooner."""
    autograd.set_handler(on_backward)
    return runtime.hold_while_alive(autograd.PATCH, owner)


def _watch_until_settled(stepper: Stepper) -> None:
    release = watch_while_alive(stepper)

    def after_step(stepped: Stepper, _: object) -> None:
        if not stepped.needs_to_see_passes:
            stepped.observers.remove(after_step)
            release()

    stepper.observers.append(after_step)


def gradient_of(weight: NDArray, array: NDArray, accumulates: bool, owner: Stepper) -> Gradient:
    name = autograd.recorded_name(weight)
    with runtime.lock:
        gradient = Gradient(array, accumulates, name)
        gradient = gradient if name is None else _known.gradients.setdefault(name, gradient)
        follower.gradients[storage_of(gradient.array)] = gradient
    others = (ref for ref in gradient.owners if ref() not in (None, owner))
    gradient.owners = [*others, weakref.ref(owner)]
    return gradient


def marked(loss: NDArray, mark: Mark, factor: float) -> NDArray:
    """`loss * factor`, widened first, since in float16 the product would overflow."""
    keep_hooks()
    advice.note_loss_scale()
    carried, is_spoilt = follower.of(loss), errors.may_have_spoilt([loss])
    with mx.autograd.record(train_mode=mx.autograd.is_training()):
        if dtype_of(loss) not in (FLOAT32, "float64"):
            loss = call("Cast", loss, dtype=FLOAT32)
        shape, dtype = (1,) * len(loss.shape), dtype_of(loss)
        carrier = call("_full", shape=shape, value=factor, ctx=loss.context, dtype=dtype)
        product = call("broadcast_mul", loss, carrier)
        result = call("_contrib_gradientmultiplier", product, scalar=1 / factor)
    if is_spoilt:
        errors.note_failed([result])
    if carried and not carried.doubt:  # a surrogate loss, which holds a scale already
        follower.note(result, carried)
    if name := autograd.recorded_name(carrier):
        with runtime.lock:
            _known.marks[name] = mark
            if len(_known.marks) > _MAX_MARKS:
                _known.marks.popitem(last=False)
    return result


def run_passes(passes: Collection[Pass], run: Callable[[], object]) -> None:
    """Call `run`, which writes the gradients of `passes`, and keep their Steppers informed."""
    written = [_by_owner(each.gradients) for each in passes]
    for stepper in {stepper for owners in written for stepper in owners}:
        stepper.reopen("backward()")
    with signals_deferred():
        before, adding = [], []
        with autograd.unrecorded():
            for each, owners in zip(passes, written):
                mark = each.mark
                losses = [*each.losses, *(loss for mark in each.marks for loss in mark.losses)]
                for stepper, gradients in owners.items():
                    stepper.note_pass(gradients, mark and mark.group, losses)
                scale = 1.0 if mark and mark.is_unscaled_by_caller else each.scale
                for gradient in each.gradients:
                    if not gradient.accumulates:
                        before.append((gradient, gradient.scale, gradient.is_current))
                    elif gradient.prepare_to_add(scale):
                        adding.append(gradient)
                    gradient.begin_pass(scale)
        try:
            run()
        except mx.MXNetError:  # it refuses before it writes
            for gradient, scale, is_current in before:
                gradient.scale, gradient.is_current = scale, is_current
            raise
        finally:
            with autograd.unrecorded():
                for gradient in adding:
                    gradient.finish_adding()


def on_backward(backward: autograd.Backward) -> None:
    names, is_spoilt = set().union(*backward.inputs), errors.may_have_spoilt(backward.heads)
    _run_backward(backward, names)
    if is_spoilt:
        fail_steps(list(_by_owner(_pass_over(names, [], backward.writes_gradients).gradients)))


def _run_backward(backward: autograd.Backward, names: set[str]) -> None:
    buffers = loss_layers.take_scale_buffers(names, is_last_pass=not backward.retains_graph)
    if stepper := _stepper_if_plain(backward, names):
        _run_plain(backward, stepper)
        return
    starts = [
        follower.start_of(head, given, is_marked=not _known.marks.keys().isdisjoint(inputs))
        if follower.is_following
        else None
        for head, given, inputs in zip(backward.heads, backward.head_gradients, backward.inputs)
    ]

    def pass_over(part: set[str], heads: list[int]) -> Pass:
        handed_on = [Mark(start.group, []) for i in heads if (start := starts[i])]
        return _pass_over(part, handed_on, backward.writes_gradients)

    parts = _independent_parts([names.intersection(each) for each in backward.inputs])
    passes = [pass_over(*part) for part in parts]
    if buffers and len({each.scale for each in passes}) > 1:  # loss layers all read one scale
        parts = [(names, list(range(len(backward.heads))))]
        passes = [pass_over(*parts[0])]
    for each, (_, heads) in zip(passes, parts):
        _follow(each, [backward.heads[i] for i in heads])
    if any(each.marks for each in passes):
        held = [start.factor if start else 1.0 for start in starts]
        _run_marked(backward, passes, [heads for _, heads in parts], held, buffers)
    else:
        _run_unmarked(backward, passes, buffers)
    if not backward.retains_graph:
        leaves.forget_unused()
        with runtime.lock:
            for name in _known.marks.keys() & names:
                del _known.marks[name]


def _stepper_if_plain(backward: autograd.Backward, names: set[str]) -> Stepper | None:
    """The commonest pass under bfloat16, which small models need to be cheap.

    It has no scale, is the first of its step, and overwrites all of one Stepper's gradients and no
    others.
    """
    if follower.is_following or not backward.writes_gradients:
        return None
    if not _known.marks.keys().isdisjoint(names):
        return None
    leaf_names = autograd.with_gradient_arrays(names)
    first = _known.gradients.get(next(iter(leaf_names), ""))
    stepper: Stepper | None = first.owners[0]() if first and first.owners else None
    if stepper is None or not isinstance(stepper.stage, Idle) or stepper.callers_scale():
        return None
    scaler = stepper.scaler
    if scope.process.is_automatic and scaler.enabled and (scaler.dynamic or scaler.loss_scale != 1):
        return None
    return stepper if stepper.gradients().are_only_overwritten_by(leaf_names) else None


def _run_plain(backward: autograd.Backward, stepper: Stepper) -> None:
    is_unseen = scope.process.is_automatic and not backward.creates_graph
    if is_unseen:
        advice.note_loss_scale()
    follower.note_functions(backward.heads, None)
    stepper.note_plain_pass(_losses(backward) if is_unseen else None)
    backward.run(backward.head_gradients, backward.retains_graph)


def _losses(backward: autograd.Backward) -> list[NDArray]:
    """The heads that were given no gradient. Holding them must not hold a graph that is kept."""
    losses = [head for head, given in zip(backward.heads, backward.head_gradients) if given is None]
    return [loss.detach() for loss in losses] if backward.retains_graph else losses


def _follow(this: Pass, heads: list[NDArray]) -> None:
    """Note the scale on the arrays that the pass will hand to the program."""
    if carried := this.carried:
        follower.begin_scaled_pass(carried.group)
    if follower.is_following:
        follower.note_leaves(filter(None, map(leaves.named, this.unowned)), carried)
    follower.note_functions(heads, carried)


def _run_marked(
    backward: autograd.Backward,
    passes: list[Pass],
    parts: list[list[int]],
    held: list[float],
    buffers: list[NDArray],
) -> None:
    """`held` is the scale that each head has without help, from a gradient that was handed on."""
    head_gradients = list(backward.head_gradients)
    for each, heads in zip(passes, parts):
        for i in heads:
            factor = each.scale / held[i]
            head_gradients[i] = _scaled_head(backward.heads[i], head_gradients[i], factor)
        for mark in each.marks:
            mark.group.has_run = True
    # A loss layer ignores its head gradient, but a surrogate beneath it brings a scale along.
    beneath = min(carried.factor if (carried := follower.of(x)) else 1.0 for x in backward.heads)

    def run() -> None:
        with loss_layers.scaled_by(passes[0].scale / beneath, buffers):
            returned = backward.run(head_gradients, backward.retains_graph)
        if len({each.scale for each in passes}) == 1 and not backward.creates_graph:
            for gradient in returned:
                follower.note(gradient, passes[0].carried)

    run_passes(passes, run)


def _run_unmarked(backward: autograd.Backward, passes: list[Pass], buffers: list[NDArray]) -> None:
    gradients = [gradient for each in passes for gradient in each.gradients]
    heads, steppers = list(zip(backward.heads, backward.head_gradients)), _by_owner(gradients)

    def attempt(scale: float, keeps_graph: bool, callers_scale: float = 1.0) -> list[NDArray]:
        with loss_layers.scaled_by(scale * callers_scale, buffers):
            given = [_scaled_head(*pair, scale) for pair in heads]
            return backward.run(given, keeps_graph or backward.retains_graph)

    scales = {each: scale for each in steppers if (scale := each.callers_scale()) is not None}
    is_unseen = scope.process.is_automatic and not (scales or backward.creates_graph)
    others = _other_gradients(passes) if is_unseen else None
    if others is None:
        run_passes([Pass(gradients, [])], partial(attempt, 1.0, False, max(scales.values() or [1])))
        for stepper, scale in scales.items():
            stepper.note_outside_scale(scale)
        return
    advice.note_loss_scale()
    losses = _losses(backward)
    unseen = UnseenPass(steppers, gradients, others if backward.writes_gradients else None, losses)
    run_passes([Pass(gradients, [], losses)], partial(unseen.run, attempt))
    if unseen.is_repeatable and not backward.retains_graph:
        autograd.free_record(backward.heads)


def _other_gradients(passes: list[Pass]) -> list[NDArray] | None:
    """The gradients that no Stepper has. None if one is unknown, and so cannot be unscaled."""
    found = [leaves.named(name) for each in passes for name in each.unowned]
    if all(found):
        return [leaf.gradient for leaf in found if leaf]
    if scope.process.has_recorded_float16:
        warnings.warn(
            "this backward pass runs without a loss scale, so small gradients may become zero: it "
            "reaches an array that was given its gradient before mxamp.init. Call init first.",
            RuntimeWarning,
            stacklevel=2,
        )
    return None


def _independent_parts(inputs: list[set[str]]) -> list[tuple[set[str], list[int]]]:
    """The heads, grouped where they reach the same gradient; each group with all of its inputs."""
    parts: list[tuple[set[str], list[int]]] = []
    for head, names in enumerate(inputs):
        trained = set(filter(autograd.has_gradient_array, names)) if parts else set()
        joined, heads = set(names), [head]
        for part in [part for part in parts if not trained.isdisjoint(part[0])]:
            parts.remove(part)
            part[0].update(joined)
            joined, heads = part[0], part[1] + heads
        parts.append((joined, heads))
    return parts


def _pass_over(names: set[str], handed_on: list[Mark], writes_gradients: bool) -> Pass:
    with runtime.lock:
        marks = [*(_known.marks[name] for name in sorted(_known.marks.keys() & names)), *handed_on]
    if not writes_gradients:
        return Pass([], marks)
    trained = list(filter(autograd.has_gradient_array, names))
    found = list(map(_known.gradients.get, trained))
    if None in found and _known.parameter_changes != leaves.parameter_changes():
        # They may be a Trainer's parameters that have been initialised or unfrozen since it looked.
        with runtime.lock:
            steppers, changes = list(_known.steppers), leaves.parameter_changes()
        for stepper in steppers:
            stepper.gradients()
        found, _known.parameter_changes = list(map(_known.gradients.get, trained)), changes
    unowned = [name for name, gradient in zip(trained, found) if gradient is None]
    return Pass(list(filter(None, found)), marks, unowned=unowned)


def _by_owner(gradients: Iterable[Gradient]) -> Mapping[Stepper, set[Gradient]]:
    written: dict[Stepper, set[Gradient]] = defaultdict(set)
    for gradient in gradients:
        for reference in gradient.owners:
            if owner := reference():
                written[owner].add(gradient)
    return written


def _scaled_head(head: NDArray, gradient: NDArray | None, scale: float) -> NDArray | None:
    if scale == 1:
        return gradient
    if gradient is None:
        with autograd.unrecorded():
            gradient = call("ones_like", dense(head).detach())
    return scaled(as_nd(gradient), scale, dtype_of(gradient))
