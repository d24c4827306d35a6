"""Following the loss scale from a scaled gradient into whatever the program computes from it.

A program may start a second backward pass from the gradient of a first one: as the head gradient,
or as a factor of a surrogate loss. That pass is scaled too, and its step has to know.

Notes are kept by storage, so all views of an array share one. Operators are looked at only between
a scaled pass and the next step, or while an array that carries a scale is alive.
"""

from __future__ import annotations

import math
import warnings
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, NamedTuple
from weakref import WeakValueDictionary

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import as_nd, at_least_float32, dense, same_kind, value_count
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches import autograd, flow, waits
from mxamp._mxnet.patches.hooks import around
from mxamp._mxnet.patches.leaves import Leaf
from mxamp._mxnet.storage import Held, NotesOnArrays, storage_of
from mxamp._util.runtime import Patch, runtime
from mxamp.casting import control, scope
from mxamp.training.step import carried_rules as rules
from mxamp.training.step.carried_rules import Carried, Doubt, Kind, Operands
from mxamp.training.step.gradients import Gradient
from mxamp.training.step.precise import PreciseGradients
from mxamp.training.step.step_state import StepGroup

import numpy

_UNMISTAKABLE_SCALE = 1024  # a smaller divisor that equals the scale may well be a batch size
_REMEMBERED = 256  # how many exports, and how many divisors


class _Export(NamedTuple):
    shape: tuple[int, ...]
    magnitude: float
    carried: Carried

    def may_have_become(self, array: NDArray) -> bool:
        """Allows for a reshape, and for splitting or joining batches."""
        has_same_rows = len(self.shape) > 1 and self.shape[1:] == array.shape[1:]
        return has_same_rows or math.prod(self.shape) == value_count(array)


class _FunctionCall:
    """A recorded `autograd.Function`, whose `backward` MXNet calls later with scaled gradients."""

    carried: Carried | None = None


class _Follower:
    def __init__(self) -> None:
        self.is_following = self.expects_imports = False
        self.precise = PreciseGradients()
        self.gradients: WeakValueDictionary[int, Gradient] = WeakValueDictionary()  # by storage
        self._notes: NotesOnArrays[int, Carried] = NotesOnArrays()  # by storage
        self._open: StepGroup | None = None  # of the last scaled pass, until the next step
        self._has_scalar_leaf = False  # a pass of the latest scaled step has scaled one
        self._exports: deque[_Export] = deque(maxlen=_REMEMBERED)  # of the latest scaled step
        # Those of any step, by their number of values and then by their magnitude.
        self._fingerprints: dict[int, OrderedDict[float, Carried]] = {}
        self._factor_by_divisor: OrderedDict[float, float] = OrderedDict()
        self._functions: WeakValueDictionary[str, _FunctionCall] = WeakValueDictionary()
        self._reported: set[Doubt] = set()

    def close(self) -> None:
        self._reported.clear()
        self._factor_by_divisor.clear()

    def forget_all(self) -> None:
        self._notes.clear()
        self._exports.clear()
        self._fingerprints.clear()
        self.precise.clear()
        self.expects_imports = False
        self.end_step()

    # Notes.

    def of(self, array: NDArray | None) -> Carried | None:
        if array is None or not self.is_following:
            return None
        storage = storage_of(array)
        if self._open and (gradient := self.gradients.get(storage)):
            is_scaled = gradient.is_current and gradient.scale != 1
            return Carried(gradient.scale, self._open, None, True) if is_scaled else None
        found = self._notes.get(storage)
        return None if found is None else found[1]

    def note(self, array: NDArray, carried: Carried | None) -> None:
        """`array` has been overwritten. A scale in a view is noted for its whole storage."""
        if (storage := storage_of(array)) in self.gradients:
            return  # its Stepper knows its scale
        before = self._notes.get(storage)
        is_part = before is not None and value_count(array) < value_count(before[0].array)
        if carried is not None:
            self._notes[storage] = before[0] if before and is_part else Held(array), carried
            self.is_following = True
            self._notes.sweep()
        elif not is_part:
            self._notes.pop(storage, None)

    # Backward passes and steps.

    def start_of(
        self, head: NDArray | None, gradient: NDArray | None, is_marked: bool
    ) -> Carried | None:
        """The scale that a pass from this head already has. It warns if that is a guess."""
        operands = [self.of(head), self.of(gradient)]
        if self._open is None and operands[0] and operands[0].doubt in _GUESSES_OF_SCALED:
            if operands[0].doubt is Doubt.EXPORTED and not is_marked:
                self._warn(Doubt.RETURNED)
            operands[0] = None  # data that was made from the gradients of a finished step
        if is_marked:
            operands = [each if each and each.is_likely else None for each in operands]
        carried = rules.product(operands, [1, 1])
        if carried and carried.doubt:
            self._warn(carried.doubt)
        return carried if carried and carried.factor != 1 else None

    def _warn(self, doubt: Doubt) -> None:
        if doubt not in self._reported:
            self._reported.add(doubt)
            warnings.warn(
                f"this backward pass starts from a scaled gradient {doubt.value}; or use "
                "mxamp.init(auto=True) in place of scale_loss, which leaves true gradients.",
                RuntimeWarning,
                stacklevel=3,
            )

    def begin_scaled_pass(self, group: StepGroup) -> None:
        if self._open is None:  # a new step begins, so the guesses of the last one are dropped
            self._exports.clear()
            self._has_scalar_leaf = False
            for storage, (_, carried) in self._notes.snapshot():
                if carried.doubt:
                    self._notes.pop(storage, None)
        self._open, self.is_following = group, True

    def keep_precise(self, gradient: Gradient, values: NDArray) -> None:
        """Give a float16 gradient a float32 copy, and repeat the script's edits on it."""
        gradient.keep_copy(values)
        self.precise[storage_of(gradient.array)], self.is_following = gradient, True

    def note_leaves(self, leaves: Iterable[Leaf], carried: Carried | None) -> None:
        """A pass is about to write these gradients, which no Trainer has."""
        for gradient, accumulates in leaves:
            self._has_scalar_leaf |= carried is not None and value_count(gradient) == 1
            operands = [carried, self.of(gradient)]
            if accumulates and _factors(operands[:1]) != _factors(operands[1:]):
                operands = operands if _magnitude(gradient) else operands[:1]
                self.note(gradient, rules.carried_by_result(Kind.SUM, "add", operands, {}))
            else:
                self.note(gradient, carried)

    def note_functions(self, heads: Iterable[NDArray], carried: Carried | None) -> None:
        """A pass is about to start from `heads`."""
        for name in autograd.recorded_operators(heads) if self._functions else ():
            if function := self._functions.get(name):
                function.carried = carried

    def end_step(self) -> None:
        if self.is_following:
            self._notes.sweep()
            is_precise = any(each.is_precise for each in self.precise.values())
            self._open, self.is_following = None, bool(self._notes) or is_precise

    # What the hooks show.

    def computing(
        self, op: str, inputs: Sequence[NDArray], attrs: Mapping[str, Any], out: Any, run: flow.Run
    ) -> Any:
        operands: Operands = [self.of(array) for array in inputs]
        carried = None
        if any(operands):
            kind = rules.kind_of(op, len(inputs), attrs)
            if kind is Kind.SUM:
                inputs, operands = _at_one_scale(op, inputs, operands)
            carried = rules.carried_by_result(kind, op, operands, attrs)
            if carried and (divisor := _divisor(op, kind, inputs, operands, attrs)):
                carried = self._divided(carried, divisor)
        result = (
            self.precise.computing(op, inputs, attrs, out, run) if self.precise else run(inputs)
        )
        if carried or out is not None:
            for array in result if isinstance(result, (list, tuple)) else [result]:
                # An array with a gradient of its own is a variable that is being updated.
                is_variable = out is not None and array.grad is not None
                self.note(array, None if is_variable else carried)
        return result

    def exported(self, array: NDArray) -> None:
        carried = self.of(array)
        # Programs log norms all the time, and hardly ever hand them on.
        is_norm = value_count(array) == 1 and not self._has_scalar_leaf
        if not (carried and carried.is_likely) or is_norm or not (magnitude := _magnitude(array)):
            return
        known = self._fingerprints.setdefault(value_count(array), OrderedDict())
        known[_rounded(magnitude)], self.expects_imports = carried, True
        if len(known) > _REMEMBERED:
            known.popitem(last=False)
        if not carried.is_of_parameters:  # those are mostly logged, so their shape is no evidence
            self._exports.append(_Export(array.shape, magnitude, carried))

    def imported(self, array: NDArray) -> None:
        """An exported gradient's very values have its scale. Others of its shape may have it."""
        self.precise.overwritten(array, is_copy=True)
        known = self._fingerprints.get(value_count(array), OrderedDict())
        sources = [each for each in list(self._exports) if each.may_have_become(array)]
        magnitude = _magnitude(array) if sources or known else 0.0
        if same := known.get(_rounded(magnitude)):
            self.note(array, same)
            return
        is_unscaled = any(
            math.isclose(magnitude * each.carried.factor, each.magnitude, rel_tol=1e-3)
            for each in sources
        )
        is_suspect = sources and magnitude != 0 and not is_unscaled
        self.note(array, sources[-1].carried._replace(doubt=Doubt.EXPORTED) if is_suspect else None)

    def call_function(self, plain: Callable[..., Any], function: Any, *inputs: NDArray) -> Any:
        """Gradient checkpointing runs a pass of its own inside `backward`, from what that gets."""
        if scope.process.is_automatic or not mx.autograd.is_recording():
            return plain(function, *inputs)  # the switch hands a Function true gradients
        this_call, own_backward = _FunctionCall(), function.backward

        def backward(*gradients: NDArray) -> Any:
            for gradient in gradients if this_call.carried else ():
                self.note(gradient, this_call.carried)
            try:
                return own_backward(*gradients)
            finally:
                for gradient in gradients if this_call.carried else ():
                    self.note(gradient, None)  # MXNet may use their memory again

        function.backward = backward
        result = plain(function, *inputs)
        if name := autograd.recorded_name(
            result if isinstance(result, mx.nd.NDArray) else result[0]
        ):
            self._functions[name] = this_call
        return result

    def _divided(self, carried: Carried, divisor: float) -> Carried | None:
        """A program that divides by the scale is unscaling the gradient itself."""
        first_factor = self._factor_by_divisor.setdefault(divisor, carried.factor)
        if len(self._factor_by_divisor) > _REMEMBERED:
            self._factor_by_divisor.popitem(last=False)
        if carried.factor == 1 or first_factor != carried.factor:  # it is a constant
            return carried
        is_unmistakable, times = carried.factor >= _UNMISTAKABLE_SCALE, divisor / carried.factor
        if math.isclose(times, 1, rel_tol=1e-6):
            return None if is_unmistakable else carried._replace(factor=1.0, doubt=Doubt.DIVIDED)
        if is_unmistakable and times > 1 and times.is_integer():  # perhaps times the batch size
            return carried._replace(doubt=Doubt.ALTERED)
        return carried


_GUESSES_OF_SCALED = (Doubt.ALTERED, Doubt.EXPORTED)


def _at_one_scale(
    op: str, inputs: Sequence[NDArray], operands: Operands
) -> tuple[Sequence[NDArray], Operands]:
    """The inputs to give a sum, and the scales of those inputs that affect the result's scale.

    If a surrogate loss is added to a plain one, the plain one's derivative is scaled to match.
    """
    counted = range(1 if rules.stem(op) == "where" else 0, len(inputs))
    present = [each for i in counted if (each := operands[i])]
    if len(_factors([operands[i] for i in counted])) == 1:
        return inputs, [operands[i] for i in counted]
    is_recording = mx.autograd.is_recording()
    recorded = [i for i in counted if is_recording and autograd.has_derivative(inputs[i])]
    if not any(operands[i] for i in recorded):
        return inputs, [operands[i] for i in counted if operands[i] or _magnitude(inputs[i])]
    if not any(each.is_likely for each in present):
        is_loss = all(value_count(inputs[i]) == 1 for i in counted)
        return inputs, present if is_loss else []
    common, raised = rules.merged(present, rules.largest_factor(present)), list(inputs)
    for i in recorded:
        if (ratio := common.factor / (each.factor if (each := operands[i]) else 1.0)) != 1:
            multiplied = call("_contrib_gradientmultiplier", inputs[i], scalar=ratio)
            raised[i] = same_kind(multiplied, inputs[i])
    return raised, [common]


def _divisor(
    op: str, kind: Kind, inputs: Sequence[NDArray], operands: Operands, attrs: Mapping[str, Any]
) -> float | None:
    """The number that the operator divides a gradient by, if that is all it does."""
    name = rules.stem(op)
    if name in ("div_scalar", "true_divide_scalar"):
        return float(attrs["scalar"])
    if name in ("mul_scalar", "multiply_scalar"):
        return 1 / scalar if (scalar := float(attrs["scalar"])) else None
    if kind is Kind.QUOTIENT and operands[1] is None and value_count(inputs[1]) == 1:
        return None if autograd.has_derivative(inputs[1]) else _magnitude(inputs[1])
    return None


def _factors(operands: Operands) -> set[float]:
    return {each.factor if each else 1.0 for each in operands}


def _magnitude(array: NDArray) -> float:
    """The sum of the absolute values. It waits for them."""
    with mx.autograd.pause():
        values = at_least_float32(dense(as_nd(array))).asnumpy()
    return float(numpy.abs(values).sum(dtype=numpy.float64))


def _rounded(magnitude: float) -> float:
    """To twelve digits, so that the order in which the values were summed does not matter."""
    return float(f"{magnitude:.11e}")


follower = runtime.process_state(_Follower)
# It goes in after the hooks that cast, so it sees the program's own calls and not their casts.
runtime.put_beneath(
    control.HOOKS,
    waits.PATCH,  # first, since it replaces some of the same functions, and may stay longer
    Patch(
        lambda: [
            *flow.flow_replacements(follower),
            around(mx.autograd.Function, "__call__", follower.call_function),
        ],
        after_removal=follower.forget_all,
    ),
)
