"""The table of lowering rules: for a device and an operator, how it runs, and why.

Each module here adds the rules of one family of operators. The graph pass and the imperative hook
only carry out the answers of `lower`.
"""

from __future__ import annotations

from dataclasses import replace

from mxamp._mxnet.dtypes import FASTEST, FLOAT32, LOW
from mxamp.compiler import table
from mxamp.compiler.backends.cpu import Cpu
from mxamp.compiler.backends.emulation import Emulation
from mxamp.compiler.backends.interface import Backend, Platform
from mxamp.compiler.lowering import Call, Kept, Lowering, ValueType
from mxamp.compiler.policy import Policy
from mxamp.compiler.rules import (  # noqa: F401 (importing a family registers its rules)
    attention,
    batch_norm,
    convolution,
    deconvolution,
    defaults,
    dense,
    digits,
    elementwise,
    faults,
    gpu,
    layer_norm,
    layouts,
    leaky_relu,
    products,
    recurrent,
    resampling,
    shuffle,
)
from mxamp.compiler.rules.compiled import as_program
from mxamp.compiler.rules.float16_sums import product_with_float16_sums
from mxamp.compiler.rules.registry import GPU_REPAIRS, REPAIRS, RULES
from mxamp.compiler.rules.site import Site, lowered


def lower(backend: Backend, policy: Policy, call: Call) -> Lowering:
    if policy.dtype != FASTEST:
        return _in_named_dtype(backend, policy, call)
    policy = policy.with_dtype(backend.dtype)
    lowering = _in_named_dtype(backend, policy, call)
    if not lowering.is_low:
        return lowering
    reason = digits.why_float32(policy, call)
    if reason is None and call.kept is Kept.NOTHING:
        return lowering
    if reason or not lowering.is_native:
        if isinstance(backend, Cpu):  # its float32 operators still serve
            lowering = _in_named_dtype(replace(backend, has_bfloat16=False), policy, call)
        else:
            lowering = _in_named_dtype(backend, policy.with_dtype(FLOAT32), call)
    advice = digits.CENTRE_IT if call.kept else ""
    return digits.with_wide_result(lowering)._replace(
        reason=reason or digits.HIGH_RESULT, advice=advice
    )


def _in_named_dtype(backend: Backend, policy: Policy, call: Call) -> Lowering:
    is_sparse = any(operand.is_sparse for operand in call.operands)
    if is_sparse:
        policy = policy.with_dtype(FLOAT32)
    if isinstance(backend, Emulation):
        lowering = emulated(_by_rules(Site(backend.device, policy, call)), call)
    else:
        lowering = _in_the_same_layout(call, _by_rules(Site(backend, policy, call)))
    if is_sparse:
        return lowering._replace(reason="a cast would make its sparse values or gradients dense")
    return repaired(backend, policy, call, lowering)


def repaired(backend: Backend, policy: Policy, call: Call, lowering: Lowering) -> Lowering:
    """`lowering`, clear of the faults that MXNet's kernels have in any dtype."""
    repairs = REPAIRS if backend.runs_on_cpu else GPU_REPAIRS
    repair = None if lowering.is_native else repairs.get(call.op)
    return (repair and repair(Site(backend, policy, call), lowering)) or lowering


def emulated(lowering: Lowering, call: Call) -> Lowering:
    """Float32 sums are what a device's kernels form too, but for those that sum in float16."""
    sums_low = lowering.output.dtype == "float16" and call.op in table.FLOAT16_SUMS
    # A substitute may narrow its inputs itself, and is not run here.
    inputs = lowered(lowering.output, call).inputs if lowering.substitute else lowering.inputs
    return lowering._replace(
        inputs=[each and emulated_type(each) for each in inputs],
        output=emulated_type(lowering.output),
        substitute=product_with_float16_sums if sums_low else None,
        is_blocked=False,
    )


def emulated_type(value_type: ValueType) -> ValueType:
    return value_type._replace(emulated=value_type.dtype in LOW)


def _in_the_same_layout(call: Call, lowering: Lowering) -> Lowering:
    """An operator that takes each value by itself need not have the channels moved back."""
    ranks = {len(operand.shape or ()) for operand in call.operands}
    are_all_last = len(ranks) == 1 and all(operand.is_channels_last for operand in call.operands)
    if are_all_last and table.is_pointwise(call.op, call.attrs):
        positions = tuple(range(len(call.operands)))
        return lowering._replace(takes_channels_last=positions, is_channels_last=True)
    return lowering


def _by_rules(site: Site) -> Lowering:
    for rule in RULES.get((site.backend.platform, site.call.op), ()):
        if lowering := rule(site):
            return lowering
    on_cpu = site.backend.platform is Platform.CPU
    return (on_cpu and as_program(site)) or defaults.by_role(site)
