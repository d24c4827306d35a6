"""A single call is a plan of one node. Its operands are arrays, whose shapes are all known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mxamp._mxnet.descriptions import Circumstances, Description
from mxamp._mxnet.dtypes import FASTEST, FLOAT32, LOW
from mxamp.compiler import table
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.lowering import Call, Kept, Operand, stored
from mxamp.compiler.policy import Policy, Role
from mxamp.compiler.programs.fragments import DECOMPOSITIONS
from mxamp.compiler.rules import lower
from mxamp.compiler.rules.digits import NO_LAYER
from mxamp.compiler.rules.registry import FASTER_ALONE, REPAIRED_ALONE
from mxamp.kernels.operators import NATIVE_PREFIX

# The operators that a rule may change even if their inputs are float32.
CHANGED_IN_FLOAT32 = frozenset({*table.PRODUCTS, *FASTER_ALONE, *REPAIRED_ALONE})


class CallPlan:
    def __init__(self, backend: Backend, policy: Policy, call: Call) -> None:
        self.backend, self.policy, self.call = backend, policy, call
        self.lowering = lowering = lower(backend, policy, call)
        dtypes = {operand.dtype for operand in call.operands}
        named = policy.with_dtype(backend.dtype) if policy.dtype == FASTEST else policy
        self.role = named.role(call.op, call.attrs)
        self.has_low_inputs = not dtypes.isdisjoint(LOW)
        is_wide = lowering.output == stored(FLOAT32) and not self.has_low_inputs
        # Moving float16 values works on a CPU too.
        moves = self.role is Role.FOLLOW and dtypes == {"float16"}
        self.runs_as_called = (is_wide and not lowering.substitute) or (
            moves and table.is_exact(call.op, call.attrs)
        )
        is_repaired = call.op in REPAIRED_ALONE and lowering.substitute is not None
        # MXNet's float16 kernels lose digits in sums, so such operators are still widened.
        needs_rule = is_repaired or call.op in policy.low or not table.is_plain(call.op, call.attrs)
        is_all_float16 = dtypes & {FLOAT32, *LOW} == {"float16"}
        self.is_plain_float16_on_cpu = is_all_float16 and backend.runs_on_cpu and not needs_rule
        is_fastest_product = policy.dtype == FASTEST and call.op in table.PRODUCTS
        self.depends_on_weights = is_fastest_product and (
            lowering.is_low or lowering.reason == NO_LAYER
        )
        may_be_low = self.has_low_inputs or lowering.is_low or call.op in table.PRODUCTS
        is_float16 = policy.dtype != FLOAT32 and backend.dtype == "float16"
        self.records_float16 = call.training and is_float16 and may_be_low
        self.depends_on_penalty = False
        self._variants: dict[object, CallPlan] = {}

    def given(
        self, weights: Sequence[bool] = (), kept: Kept = Kept.NOTHING, has_penalty: bool = False
    ) -> CallPlan:
        """The plan for what only the arrays' origins and values tell."""
        key = *weights, kept, has_penalty
        if key not in self._variants:
            flags = weights or [x.is_weight for x in self.call.operands]
            call = self.call._replace(
                operands=[x._replace(is_weight=y) for x, y in zip(self.call.operands, flags)],
                kept=kept,
                may_need_second_derivative=has_penalty or self.call.may_need_second_derivative,
            )
            self._variants[key] = CallPlan(self.backend, self.policy, call)
        return self._variants[key]


def plan_call(
    backend: Backend,
    policy: Policy,
    op: str,
    attrs: Mapping[str, str],
    circumstances: Circumstances,
    is_tapped: bool = False,
) -> CallPlan:
    is_recording, is_training, inputs = circumstances
    operands = [_operand(each, is_recording, is_tapped) for each in inputs]
    makers = {each.made_by or "" for each in inputs if each.is_differentiated}
    makers = {op for op in makers if not _is_past_first_order(op)}
    call = Call(
        op,
        attrs,
        operands,
        is_recording,
        in_graph=False,
        train_mode=is_training,
        may_need_second_derivative=op in table.TWICE_DIFFERENTIABLE and not makers <= table.PROBED,
    )
    plan = CallPlan(backend, policy, call)
    if makers and op not in table.PROBED:
        plan.depends_on_penalty = plan.given(has_penalty=True).lowering != plan.lowering
    return plan


def _operand(array: Description, is_recording: bool, is_tapped: bool) -> Operand:
    is_frozen = not array.is_differentiated
    return Operand(
        array.dtype,
        None if 0 in array.shape else array.shape,
        has_fixed_shape=True,
        is_sparse=array.is_sparse or array.has_sparse_gradient,
        # `diagnose` gets gradients by `autograd.grad`, for which no weight is like a variable.
        is_computed=is_tapped or not (array.has_gradient or is_frozen),
        may_need_gradient=is_recording and not is_frozen,
        may_be_frozen=is_frozen,
    )


def _is_past_first_order(op: str) -> bool:
    """Whether this operator has no second derivative, so that none is lost after it."""
    is_compiled = op in DECOMPOSITIONS and op not in table.TWICE_DIFFERENTIABLE
    return is_compiled or op.startswith(NATIVE_PREFIX) or op in table.FIRST_ORDER
