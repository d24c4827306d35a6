"""The front end for single operator calls. Each is planned once for arrays of its kind."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Callable

from mxamp._mxnet import NDArray, mx
from mxamp._mxnet.arrays import (
    as_nd,
    converted,
    same_kind,
)
from mxamp._mxnet.descriptions import circumstances
from mxamp._mxnet.dtypes import CASTABLE, FASTEST, FLOAT32, LOW, dtype_of
from mxamp._mxnet.operators import Invocation, Run, call
from mxamp._mxnet.runtime import is_built_with
from mxamp._util.runtime import runtime
from mxamp.casting import scope
from mxamp.casting.frontends import owners, weights
from mxamp.casting.frontends.array_casts import as_one_operator, cast_array, shared_weight
from mxamp.casting.frontends.call_repairs import CALL_REPAIRS, Request
from mxamp.compiler import table
from mxamp.compiler.backends import Backends, backends_for
from mxamp.compiler.decisions import Decision, Form, Layer
from mxamp.compiler.lowering import Substitute, stored
from mxamp.compiler.plans import Recent
from mxamp.compiler.policy import Policy, Role, wide_positions
from mxamp.compiler.single_calls import CHANGED_IN_FLOAT32, CallPlan, plan_call
from mxamp.errors import AmpError
from mxamp.graph.ir import is_set
from mxamp.kernels import kernels_for

_LOW = frozenset(LOW)


class _CallPlans(Recent[Hashable, CallPlan]):
    def __init__(self) -> None:
        super().__init__()
        self._backends: Backends | None = None
        self.may_be_low = True  # False if "fastest" keeps float32 on every device
        self.signature: Callable[[Sequence[NDArray]], Hashable] = self._first_signature

    def read_settings_again(self) -> None:
        """Reading the environment's variables at each call would take as long as the call."""
        self.signature, self.may_be_low = self._first_signature, True

    def _first_signature(self, inputs: Sequence[NDArray]) -> Hashable:
        if (backends := backends_for(mx.cpu())) != self._backends:
            self.clear()
        self._backends, self.signature = backends, kernels_for(mx.cpu()).signature
        self.may_be_low = backends.has_real_bfloat16 or is_built_with("CUDA")
        return self.signature(inputs)

    def close(self) -> None:
        self.clear()
        self.read_settings_again()


call_plans = runtime.process_state(_CallPlans)


def run_operator(invocation: Invocation, inputs: Sequence[NDArray], out: Any, run: Run) -> Any:
    policy, thread, process = scope.policy_for_owner(), scope.thread, scope.process
    is_watched = thread.tap or thread.observer or thread.exclusions or process.exclusions
    proceed = _run_watched if is_watched else _run_under
    if invocation.op in CALL_REPAIRS:
        result = CALL_REPAIRS[invocation.op](proceed, Request(policy, invocation, inputs, out, run))
    else:
        result = proceed(policy, invocation, inputs, out, run)
    if call_plans.may_be_low and policy and policy.dtype == FASTEST and out is None:
        weights.note_result(inputs, result)
    return result


def _run_watched(
    policy: Policy | None, invocation: Invocation, inputs: Sequence[NDArray], out: Any, run: Run
) -> Any:
    thread = scope.thread
    tap = thread.tap if out is None and thread.owner.is_model is not False else None
    if not (tap or policy):
        return _run_under(policy, invocation, inputs, out, run)
    layer, op, attrs = owners.name_of_operator(), invocation.op, invocation.attrs
    if policy and [each for each in scope.current_exclusions() if each.has_name(layer)]:
        policy = scope.WIDENING
    if tap is None:
        return _run_under(policy, invocation, inputs, out, run, layer)
    results = []

    def run_listed(given: Sequence[NDArray]) -> list[NDArray]:
        results.append(result := _run_under(policy, invocation, given, None, run))
        return result if isinstance(result, list) else [result]

    is_low = policy is not None and policy.role(op, attrs) is Role.LOW
    outputs = tap(scope.Operation(layer, op, attrs, is_low, op), inputs, run_listed)
    return outputs if results and isinstance(results[0], list) else outputs[0]


def _run_under(
    policy: Policy | None,
    invocation: Invocation,
    inputs: Sequence[NDArray],
    out: Any,
    run: Run,
    layer: str = "",
) -> Any:
    op, thread, process = invocation.op, scope.thread, scope.process
    if policy is None:
        if not process.has_bfloat16_weights or "bfloat16" not in map(dtype_of, inputs):
            return run(inputs, out)
        policy = scope.WIDENING  # given bfloat16, some operators corrupt the heap
    may_change = op in CHANGED_IN_FLOAT32 or op in policy.low or thread.observer
    if not (may_change and inputs) and _LOW.isdisjoint(map(dtype_of, inputs)):
        return run(inputs, out)
    key = call_plans.signature(inputs), invocation, policy, thread.tap is None
    if (plan := call_plans.get(key)) is None:
        if table.runs_as_called(op):
            return run(inputs, out)
        backend = backends_for(inputs[0].context).of(policy.dtype)
        is_tapped = thread.tap is not None
        plan = plan_call(backend, policy, op, invocation.attrs, circumstances(inputs), is_tapped)
        call_plans.add(key, plan)
    if plan.is_plain_float16_on_cpu and (scope.current_policy() or policy).dtype == FASTEST:
        return run(inputs, out)  # that setting makes no such array, so the script chose the dtype
    if plan.records_float16:
        process.has_recorded_float16 = True
    if op in table.BATCH_NORMS and any(x.dtype in LOW for x in plan.call.operands[3:]):
        refuse_low_statistics(op, invocation.attrs)
    if out is not None and plan.role is not Role.LOW and not _is_bfloat16(out):
        return run(_like_output(plan, inputs, out), out)
    if plan.depends_on_penalty and any(map(weights.follows_input_gradient, inputs)):
        plan = plan.given(has_penalty=True)
    if plan.depends_on_weights:
        plan = weights.judged(plan, inputs)
    # The summary of a run counts products, and whatever was changed.
    observer = thread.observer or process.observer
    if observer and (thread.observer or op in table.PRODUCTS or not plan.runs_as_called):
        observer(_layers(plan, layer or thread.owner.prefix + op.lower()))
    return run(inputs, out) if plan.runs_as_called else run_plan(plan, inputs, out, run)


@lru_cache(maxsize=4096)
def _layers(plan: CallPlan, name: str) -> list[Layer]:
    decision = Decision(plan.backend, plan.policy, plan.call, plan.lowering, [(name, plan.call.op)])
    return decision.layers(Form.SINGLE)


def run_plan(plan: CallPlan, inputs: Sequence[NDArray], out: Any, run: Run) -> Any:
    backend, lowering = plan.backend, plan.lowering
    if plan.call.training and plan.has_low_inputs:
        # It was lowered for the low weights that these stand for, so that every use runs alike.
        inputs = [shared_weight(backend, x) for x in inputs]
    wanted = zip(inputs, lowering.inputs)
    inputs = [cast_array(backend, x, want, lowering.is_native) for x, want in wanted]
    if lowering.substitute:
        result = _run_substitute(lowering.substitute, plan.call.attrs, inputs)
    else:
        result = run(inputs, None)
    outputs = result if isinstance(result, list) else [result]
    for number, y in enumerate(() if lowering.is_native else outputs):
        want = lowering.output_type(number)
        # numpy cannot read bfloat16, and most operators cannot take it, so Python gets float32.
        if want.precision in LOW and want.storage != "float16" and dtype_of(y) in CASTABLE:
            want = stored(FLOAT32) if want.storage == "bfloat16" else want
            outputs[number] = cast_array(backend, y, want)
    if out is None:
        return outputs if isinstance(result, list) else outputs[0]
    for y, target in zip(outputs, out if isinstance(out, (list, tuple)) else [out]):
        is_narrowed = (dtype_of(y), dtype_of(target)) == (FLOAT32, "bfloat16")
        call("_copyto", converted(y, "bfloat16") if is_narrowed else y, out=target)
    return out


def _run_substitute(
    substitute: Substitute, attrs: Mapping[str, Any], inputs: Sequence[NDArray]
) -> Any:
    def apply(op: str, *arrays: NDArray, **attrs: Any) -> NDArray:
        if op in ("Cast", "amp_cast") and mx.autograd.is_recording():
            return as_one_operator(((op, *attrs.items()),))(*arrays)
        return call(op, *arrays, **attrs) if arrays else call(op, ctx=inputs[0].context, **attrs)

    result = substitute(apply, [as_nd(x) for x in inputs], attrs)
    if isinstance(result, list):
        return [same_kind(each, inputs[0]) for each in result]
    return same_kind(result, inputs[0])


def _is_bfloat16(out: Any) -> bool:
    return isinstance(out, mx.nd.NDArray) and dtype_of(out) == "bfloat16"


def _like_output(plan: CallPlan, inputs: Sequence[NDArray], out: Any) -> Sequence[NDArray]:
    """An operator that writes into a given array (`+=`, `out=`) runs in that array's dtype."""
    dtype = dtype_of(out[0] if isinstance(out, (list, tuple)) else out)
    if dtype not in CASTABLE or not (plan.has_low_inputs or dtype in LOW):
        return inputs
    wide = wide_positions(plan.call.op, plan.call.attrs) if dtype in LOW else ()
    wanted = (
        stored(dtype) if dtype_of(x) in CASTABLE and i not in wide else None
        for i, x in enumerate(inputs)
    )
    return [cast_array(plan.backend, x, want) for x, want in zip(inputs, wanted)]


def refuse_low_statistics(layer: str, attrs: Mapping[str, Any]) -> None:
    """The operator would update a widened copy."""
    if mx.autograd.is_training() and not is_set(attrs, "use_global_stats"):
        raise low_statistics(layer)


def low_statistics(layer: str) -> AmpError:
    return AmpError(
        f"{layer} has running statistics in low precision, where they cannot be updated. "
        "Keep them float32: give them grad_req='null' before cast_model, or exclude the layer."
    )
