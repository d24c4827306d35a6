"""Keeping large results in bfloat16 for the backward pass, where a model is not hybridized.

MXNet keeps every result of one of mxamp's operators until then, even one that is never read. So a
large result is made in bfloat16, and Python is handed a float32 copy, which MXNet does not keep. If
the next such layer takes that copy, it is narrowed back into the kept array, so that the two layers
share it. Its values come from the copy, so whatever Python has done to that still counts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from mxamp._mxnet import NDArray
from mxamp._mxnet.dtypes import FLOAT32
from mxamp._mxnet.operators import call
from mxamp._mxnet.patches.autograd import recording_notes
from mxamp.casting import scope
from mxamp.compiler.backends.interface import Backend
from mxamp.compiler.lowering import Call, Lowering, Native
from mxamp.compiler.policy import Policy
from mxamp.compiler.rules import lower
from mxamp.compiler.rules.site import BFLOAT16, REAL

MIN_VALUES = 2**19  # on fewer, the casts would cost more time than the memory is worth
_MAX_AXES = 4  # amp_cast fails on some arrays with more
# The backward passes of these do not read their result, so the next layer may overwrite it.
_LENDERS = ("dense", "matmul", "fused", "dropout")


class _Latest(NamedTuple):
    copy: NDArray
    kept: NDArray


def _notes() -> dict[Any, Any]:
    """They end with the recording, or with the scope where MXNet's recording is not watched."""
    notes, scopes = recording_notes(), scope.thread.scopes
    return notes if notes is not None else scopes[-1].notes if scopes else {}


def kept_array_of(inputs: Sequence[NDArray]) -> NDArray | None:
    """The one that the first of `inputs` was widened from, if that was the latest to be."""
    latest: _Latest | None = _notes().get(_Latest) if scope.process.has_low_results else None
    if not (latest and inputs and latest.copy is inputs[0]):
        return None
    # Python may have given the copy a gradient of its own, which amp_cast could not add to.
    return latest.kept if latest.copy.grad is None else None


def widened(result: NDArray) -> NDArray:
    """Of the casts that round to the nearest, only a bare amp_cast keeps nothing for backward.

    Given a gradient that is known to be zero it reads its input, but MXNet has kept that anyway.
    """
    copy = call("amp_cast", result, dtype=FLOAT32)
    _notes()[_Latest] = _Latest(copy, result.detach())  # so the last one is never lent again
    scope.process.has_low_results = True
    return copy


def narrowed_into(kept: NDArray, copy: NDArray) -> NDArray:
    return call("amp_cast", copy, dtype=BFLOAT16, out=kept)


def lowering_for(backend: Backend, policy: Policy, use: Call, takes_kept: bool) -> Lowering | None:
    """None unless one of mxamp's operators can give this call's result in bfloat16."""
    data, *others = use.operands
    is_large = takes_kept or data.size >= MIN_VALUES
    has_few_axes = 1 < len(data.shape or ()) <= _MAX_AXES
    if not (use.training and backend.has_bfloat16 and is_large and has_few_axes):
        return None
    if takes_kept:
        data = data._replace(dtype=BFLOAT16, has_fixed_shape=False)
    lowering = lower(backend, policy, use._replace(operands=[data, *others], is_widened=True))
    substitute = lowering.substitute
    is_fit = isinstance(substitute, Native) and substitute.name in _LENDERS
    return lowering if is_fit and lowering.output == REAL else None
