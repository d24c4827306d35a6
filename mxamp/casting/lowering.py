"""One plan, two lowerings: how an operator's role becomes casts on a given device.

With real low-precision kernels (a GPU), a low operator gets low inputs. Without (a CPU), it gets
float32 inputs rounded to low precision and has its output rounded. Graphs and imperative calls
both go through `Lowering.plan`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxamp._mxnet import Context
from mxamp._mxnet.arrays import Step
from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW
from mxamp.casting import table
from mxamp.casting.policy import Policy, Role, wide_positions
from mxamp.errors import AmpError
from mxamp.kernels import PORTABLE, kernels_for
from mxamp.kernels.interface import Kernels


class Form(NamedTuple):
    """How a value is held: its array's dtype, and the precision that it has been rounded to."""

    dtype: str
    precision: str


def plain(dtype: str) -> Form:
    return Form(dtype, dtype)


class Plan(NamedTuple):
    inputs: list[Form | None]  # None leaves an input alone
    compute: Form  # the form of the floating-point outputs


@dataclass(frozen=True)
class Lowering:
    low_kernels: bool
    kernels: Kernels = PORTABLE

    def plan(
        self, policy: Policy, op: str, attrs: Mapping[str, Any], dtypes: Sequence[str]
    ) -> Plan:
        role = policy.role(op, attrs)
        floats = {dtype for dtype in dtypes if "float" in dtype}
        compute, wide = plain(FLOAT32), []
        if role is Role.LOW and floats and "float64" not in floats:
            is_real = self.low_kernels and op not in table.NO_LOW_KERNEL
            compute = Form(policy.dtype if is_real else FLOAT32, policy.dtype)
            wide = wide_positions(op, attrs)
        elif role is Role.FOLLOW and self.low_kernels and len(floats) == 1 and floats < set(LOW):
            compute = plain(floats.pop())
        inputs = [
            None if dtype not in CASTABLE else plain(FLOAT32) if position in wide else compute
            for position, dtype in enumerate(dtypes)
        ]
        return Plan(inputs, compute)

    def steps(self, have: Form, want: Form) -> list[Step]:
        """The operators that turn a value held as `have` into `want`."""
        if have.dtype == want.dtype and want.precision in (FLOAT32, have.precision):
            return []
        if have.dtype in LOW and want.precision not in (FLOAT32, have.dtype):
            return self.steps(have, plain(FLOAT32)) + self.steps(plain(FLOAT32), want)
        via = have.dtype if have.dtype in LOW else want.precision
        if self.low_kernels:
            # Not amp_cast: MXNet strips that on saving, and it loses gradients under 'add'.
            legs = [(have.dtype, via), (via, want.dtype)]
            return [("Cast", {"dtype": b}) for a, b in legs if a != b]
        return self.kernels.conversion(have.dtype, via, want.dtype)


GPU = Lowering(low_kernels=True)
PORTABLE_CPU = Lowering(low_kernels=False)


def lowering_for(ctx: Context, policy: Policy) -> Lowering:
    if ctx.device_type != "gpu":
        return Lowering(False, kernels_for(ctx))
    if policy.dtype == "bfloat16":
        raise AmpError("MXNet 1.9 has no bfloat16 operators on a GPU; use float16 there")
    return GPU


def guarded(steps: list[Step], dtype: str) -> list[Step]:
    """`steps`, safe for a value whose gradient MXNet adds to and does not overwrite.

    Of the conversions, only Cast honours that request: amp_cast zeroes the gradient, and an
    extension operator is never told. A Cast to the same type does the adding for them.
    """
    if steps and steps[0][0] != "Cast":
        return [("Cast", {"dtype": dtype}), *steps]
    return steps
