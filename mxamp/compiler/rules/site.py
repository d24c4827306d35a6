"""What a rule is given, with the few ways in which it can answer."""

from __future__ import annotations

from collections.abc import Sequence

from mxamp._mxnet.dtypes import CASTABLE, FLOAT32, LOW
from mxamp.compiler import table
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.lowering import Call, Lowering, Native, ValueType, rounded, stored
from mxamp.compiler.policy import Policy, Role, wide_positions
from mxamp.graph.ir import integers, is_set
from mxamp.graph.shapes import Shape

BFLOAT16 = "bfloat16"
REAL, ROUNDED, WIDE = stored(BFLOAT16), rounded(BFLOAT16), stored(FLOAT32)

# Below this many multiplications a layer takes no time either way.
NEGLIGIBLE_WORK = 2**21
# Below this many values, calling one of mxamp's operators costs more than it saves.
MIN_VALUES = 2**11
MIN_VALUES_ALONE = 2**15  # a single call has Python's time to win back too

NO_BFLOAT16 = "this CPU has no bfloat16 instructions"
TOO_SMALL = "it is too small to gain"
SLOWER_WITH_AMX = "MXNet's bfloat16 kernel cannot use AMX, and is slower than float32"
FASTER_IN_FLOAT32 = "it computes in float32, where mxamp's kernel is faster than MXNet's"
LARGER_BATCH = "use a larger batch"


class Site:
    """One call under one policy on one device."""

    def __init__(self, backend: Backend, policy: Policy, call: Call) -> None:
        self.backend, self.policy, self.call = backend, policy, call
        self.attrs, self.operands = call.attrs, call.operands
        self.role = _low_role(policy, call)
        # Empty unless all are known.
        shapes = [operand.shape for operand in call.operands if operand.shape]
        self.shapes: Sequence[Shape] = shapes if len(shapes) == len(call.operands) else ()

    def flag(self, key: str) -> bool:
        return is_set(self.attrs, key)

    def numbers(self, key: str) -> list[int]:
        return integers(str(self.attrs.get(key, "")))

    def has(self, key: str) -> bool:
        return str(self.attrs.get(key)) != "None"

    def is_last_axis(self, key: str) -> bool:
        return int(self.attrs.get(key, -1)) in (-1, len(self.shapes[0]) - 1)

    @property
    def is_channels_first(self) -> bool:
        return str(self.attrs.get("layout")) in ("None", "NCW", "NCHW", "NCDHW")

    @property
    def is_product(self) -> bool:
        """Whether the policy wants this call in low precision whatever its inputs are."""
        return self.role is Role.LOW and bool(self.shapes)

    @property
    def reads_bfloat16(self) -> bool:
        """Whether its data is a bfloat16 activation that may stay so."""
        data = self.operands[0]
        return self.call.in_graph and data.dtype == BFLOAT16 and not data.has_fixed_shape

    def has_values_for_native(
        self, in_graph: int = MIN_VALUES, alone: int = MIN_VALUES_ALONE
    ) -> bool:
        return self.operands[0].size >= (in_graph if self.call.in_graph else alone)

    def can_be_native(self, multiplies: bool = False, indices: Sequence[int] = ()) -> bool:
        """`indices` are the positions of operands that need not be floats."""
        operators = self.backend.kernels.operators
        if operators.missing_products if multiplies else operators.missing:
            return False
        is_excluded = self.policy.dtype == FLOAT32 or self.call.op in self.policy.float32
        # An override that makes another operator low asks for roundings that ours would not make.
        is_overridden = self.role is Role.LOW and self.call.op not in table.PRODUCTS
        floats = (x for i, x in enumerate(self.operands) if i not in indices)
        completes_states = self.call.op == "RNN"
        waits = any(
            x.awaits_shape and not (completes_states and x.is_first_state) for x in self.operands
        )
        is_fit = bool(self.shapes) and all(x.dtype in CASTABLE for x in floats)
        return is_fit and not (is_excluded or is_overridden or waits)

    # The answers.

    def run_in(self, value_type: ValueType, reason: str, advice: str = "") -> Lowering:
        return lowered(value_type, self.call)._replace(reason=reason, advice=advice)

    def without_kernel(self, reason: str, advice: str = "") -> Lowering:
        """Float32 arithmetic, on rounded values if the user has asked for bfloat16 by name."""
        return self.run_in(ROUNDED if self.backend.rounds else WIDE, reason, advice)

    def faster_in_float32(self, work: int, reason: str, advice: str = "") -> Lowering:
        if work < NEGLIGIBLE_WORK:
            return self.without_kernel(reason, advice)
        return self.run_in(WIDE, reason, advice)

    def native(
        self,
        name: str,
        output: ValueType,
        reason: str,
        order: Sequence[int] = (),
        **settings: object,
    ) -> Lowering:
        """By csrc/operators/`name`.h, which is given the operands in `order`."""
        # Python is never handed bfloat16, which numpy cannot read.
        output = ROUNDED if output == REAL and not self.call.in_graph else output
        order = order or range(len(self.operands))
        needs = "".join(str(int(self.operands[i].may_need_gradient)) for i in order)
        settings.update(out_type=output.storage, rounds=output == ROUNDED, needs_gradient=needs)
        inputs = [
            None if x.dtype not in CASTABLE else REAL if x.dtype == BFLOAT16 else WIDE
            for x in self.operands
        ]
        substitute = Native(name, tuple(settings.items()), tuple(order))
        return Lowering(inputs, output, reason, substitute=substitute)

    def native_product(self, name: str, work: int, what: str, **settings: object) -> Lowering:
        """In bfloat16 if that is asked for by name, or is faster."""
        backend = self.backend
        gains = work >= NEGLIGIBLE_WORK or any(x.dtype == BFLOAT16 for x in self.operands)
        if backend.has_bfloat16 and (backend.rounds or gains):
            reason = f"{what} sums bfloat16 products in float32"
            output = WIDE if self.call.feeds_normalization else REAL
            return self.native(name, output, reason, (), product_type=BFLOAT16, **settings)
        reason = f"{TOO_SMALL} from bfloat16" if backend.has_bfloat16 else NO_BFLOAT16
        lowering = self.native(name, WIDE, reason, (), product_type=FLOAT32, **settings)
        return lowering._replace(advice=LARGER_BATCH if backend.has_bfloat16 else "")


def lowered(value_type: ValueType, call: Call) -> Lowering:
    """Run `call` on values of this type. Indices, labels and statistics stay float32."""
    wide = wide_positions(call.op, call.attrs) if value_type.precision in LOW else ()
    inputs = [
        None if operand.dtype not in CASTABLE else WIDE if i in wide else value_type
        for i, operand in enumerate(call.operands)
    ]
    return Lowering(inputs, value_type, widens_the_rest=call.op in table.BATCH_NORMS)


def _low_role(policy: Policy, call: Call) -> Role | None:
    """The role by which the policy wants this call in its low dtype, if it does."""
    role = policy.role(call.op, call.attrs)
    if role is Role.FLOAT32:
        return None
    wide = wide_positions(call.op, call.attrs)
    floats = {x.dtype for i, x in enumerate(call.operands) if "float" in x.dtype and i not in wide}
    is_low = floats == {policy.dtype} if role is Role.FOLLOW else floats and "float64" not in floats
    return role if is_low else None
