"""What becomes of a call for which no rule has an answer: it goes by its role in the policy."""

from __future__ import annotations

from mxamp._mxnet.dtypes import FLOAT32
from mxamp.compiler.backends.interface import Platform
from mxamp.compiler.lowering import Lowering, stored
from mxamp.compiler.policy import Role
from mxamp.compiler.rules.site import NO_BFLOAT16, WIDE, Site

FOLLOWS = "it follows its input"
PRODUCT = "it sums low-precision products in float32"


def by_role(site: Site) -> Lowering:
    if site.role is None:
        return site.run_in(WIDE, _why_float32(site))
    if site.backend.platform is Platform.GPU:
        return site.run_in(stored("float16"), PRODUCT if site.role is Role.LOW else FOLLOWS)
    if not site.backend.has_bfloat16:
        return site.run_in(WIDE, NO_BFLOAT16)
    # Other operators refuse bfloat16, are many times slower in it, or corrupt the heap.
    reason = "there is no bfloat16 kernel for it with these shapes and attributes"
    return site.without_kernel(reason) if site.role is Role.LOW else site.run_in(WIDE, reason)


def _why_float32(site: Site) -> str:
    policy, op = site.policy, site.call.op
    if not site.operands:
        return "it makes a constant or a random draw"
    if policy.dtype == FLOAT32:
        return "it is excluded, or casting is off here"
    if op in policy.float32:
        return "it is in fp32_ops"
    if policy.role(op, site.attrs) is Role.FLOAT32:
        return "low precision could hurt its result"
    return "its input is not in low precision"
