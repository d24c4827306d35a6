"""The rule for any operator that decomposes into primitives. A graph then joins neighbours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mxamp._mxnet.dtypes import CASTABLE
from mxamp.compiler import (
    decompositions,  # noqa: F401 (importing them enters them)
    table,
)
from mxamp.compiler.lowering import Apply, Lowering, Native, ValueType
from mxamp.compiler.passes.fusion import FUSED, WORTHWHILE, Part, attributes_alone
from mxamp.compiler.programs.fragments import DECOMPOSITIONS, Fragment, Layout, Tensor, decomposed
from mxamp.compiler.rules.registry import FASTER_ALONE
from mxamp.compiler.rules.site import MIN_VALUES, MIN_VALUES_ALONE, WIDE, Site
from mxamp.kernels.operators import attribute_text

_REASON = "it computes in float32, in one pass with its neighbours"
_INDEX_TYPES = ("int32", "int64", "bool")
_MAX_INDEX = 2**24  # a program holds indices in float32

# What a program gains over MXNet's kernel is measured by benchmarks/operators.py.
# These take several times as long in MXNet, and so does any operator that broadcasts.
_SLOW = table.names("""
    exp expm1 log log2 log10 log1p sin cos erf rsqrt sigmoid tanh _power_scalar
    _npi_exp _npi_expm1 _npi_log _npi_log2 _npi_log10 _npi_log1p _npi_sin _npi_cos _npx_sigmoid
    _npi_tanh _npi_power_scalar sum mean max min norm _np_sum _npi_mean _np_max _np_min
    LayerNorm InstanceNorm GroupNorm L2Normalization softmax softmin log_softmax SoftmaxActivation
    SoftmaxOutput softmax_cross_entropy moments nansum abs clip where smooth_l1 _npi_absolute
    _npi_where _power broadcast_power _rpower_scalar _npi_power _npi_rpower_scalar
    tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh _npi_tan _npi_arcsin _npi_arccos
    _npi_arctan _npi_sinh _npi_cosh _npi_arcsinh _npi_arccosh _npi_arctanh
    tile repeat depth_to_space space_to_depth
""")
_SLOW_ACTIVATIONS = ("tanh", "selu", "prelu")
_BROADCASTING = ("broadcast_", "_npi_add", "_npi_subtract", "_npi_multiply", "_npi_true_divide")
# MXNet runs these on oneDNN's kernels, or without a pass over all values. They only join others.
_FAST = table.names("""
    Activation LeakyReLU elemwise_add pick BlockGrad _copy zeros_like ones_like SequenceMask
""")
# For inference, MXNet can do these inside the convolution before them.
_AFTER_CONVOLUTION = frozenset({"Activation", "LeakyReLU", "relu", "clip", "elemwise_add"})

FASTER_ALONE.update(_SLOW - table.LOSS_LAYERS, ["Activation", "LeakyReLU"])
FASTER_ALONE.update(x for x in DECOMPOSITIONS if x.startswith(_BROADCASTING) and "scalar" not in x)


@dataclass(frozen=True)
class Compiled(Native):
    """Called, it runs by itself. The graph pass takes it as a `part` instead."""

    fragment: Fragment
    gain: float
    is_loss: bool  # it needs a `make_loss` behind it, which gives it a gradient of 1

    @property
    def part(self) -> Part:
        settings = dict(self.settings)
        needs_gradient = tuple(flag == "1" for flag in str(settings["needs_gradient"]))
        return Part(self.fragment, str(settings["out_type"]), needs_gradient, self.gain)

    @cached_property
    def texts(self) -> dict[str, str]:
        rounds = attribute_text(dict(self.settings)["rounds"])
        return {"rounds": rounds, **attributes_alone(self.part)}

    def __call__(self, apply: Apply, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        return apply(FUSED, *inputs, **self.texts)


def as_program(
    site: Site, output: ValueType = WIDE, reason: str = _REASON, op: str = ""
) -> Lowering | None:
    """`op` names an operator with no attributes that does the same as the call."""
    call, operands = site.call, site.operands
    op, attrs = (op, {}) if op else (call.op, call.attrs)
    is_loss = op in table.LOSS_LAYERS
    if is_loss and not (call.in_graph and _gain(site, op) >= WORTHWHILE):
        return None
    if call.may_need_second_derivative and op in table.TWICE_DIFFERENTIABLE and output == WIDE:
        return None
    indices = table.INDEX_INPUTS.get(op, ())
    if "programs" in site.backend.passes_off:
        return None
    if op not in DECOMPOSITIONS or not site.can_be_native(indices=indices):
        return None
    if any(operands[i].dtype not in (*CASTABLE, *_INDEX_TYPES) for i in indices if operands[i:]):
        return None
    is_last = [x.is_channels_last for x in operands]
    if site.backend.fuses and op in _AFTER_CONVOLUTION and output == WIDE and not any(is_last):
        return None
    texts = tuple((key, str(value)) for key, value in attrs.items() if not key.startswith("__"))
    fragment = decomposed(op, texts, tuple(tuple(n > 1 for n in x) for x in site.shapes))
    if not (fragment and fragment.fits(site.shapes)) or (
        indices and max(map(max, site.shapes)) > _MAX_INDEX
    ):
        return None
    lowering = site.native("fused", output, reason)
    if output == WIDE:  # MXNet's cast reads oneDNN's layouts faster than it copies them for us
        lowering.inputs[:] = (
            WIDE if x.is_blocked else y for x, y in zip(operands, lowering.inputs)
        )
    gain = _gain(site, op)
    is_plain = all(each in (None, WIDE) for each in (output, *lowering.inputs))
    keeps_layout = not any(is_last) or (all(is_last) and table.is_pointwise(call.op, call.attrs))
    if not call.in_graph and output == WIDE and gain < WORTHWHILE:
        return None
    native = lowering.substitute
    assert isinstance(native, Native)
    rank = max((len(x) for x, last in zip(site.shapes, is_last) if last), default=0)
    # An image whose channels or places number 1 lies the same either way, so it needs no move.
    taken = tuple(
        i
        for i, x in enumerate(site.shapes)
        if is_last[i] or (len(x) == rank and x[1] > 1 and max(x[2:]) > 1)
    )
    gives_last = all(len(each.layout) == rank for each in fragment.results)
    substitute = Compiled(
        native.name,
        native.settings,
        native.order,
        _with_channels_last(fragment, taken, gives_last),
        gain if is_plain and keeps_layout else WORTHWHILE,
        is_loss,
    )
    return lowering._replace(
        substitute=substitute, takes_channels_last=taken, is_channels_last=gives_last
    )


def _gain(site: Site, op: str) -> float:
    """The other operators run near the speed of memory, so only two of them together gain."""
    call, kind = site.call, site.attrs.get("act_type")
    if call.in_graph and (kind == "prelu" or (kind == "selu" and call.training)):
        return WORTHWHILE  # MXNet's own gets a gradient wrong, and a part gets no repair
    size = max(operand.size for operand in site.operands)
    if size < (2 * MIN_VALUES if call.in_graph else 4 * MIN_VALUES_ALONE):
        return 0
    share = 1 if size >= MIN_VALUES_ALONE else 0.5
    if op in ("softmax", "log_softmax") and site.is_last_axis("axis"):
        # On oneDNN, only the backward pass of the logarithm is slow.
        return share * WORTHWHILE * (op == "log_softmax" and call.training)
    broadcasts = op.startswith(_BROADCASTING) and len(set(site.shapes)) > 1
    if op in _SLOW or kind in _SLOW_ACTIVATIONS or broadcasts:
        return share * WORTHWHILE
    return 0 if op in _FAST else share


def _with_channels_last(fragment: Fragment, operands: Sequence[int], results: bool) -> Fragment:
    def moved(layout: Layout, is_moved: bool) -> Layout:
        return (layout[0], *layout[2:], layout[1]) if is_moved else layout

    return fragment._replace(
        operands=tuple(moved(x, i in operands) for i, x in enumerate(fragment.operands)),
        results=tuple(Tensor(x.value, moved(x.layout, results)) for x in fragment.results),
    )
