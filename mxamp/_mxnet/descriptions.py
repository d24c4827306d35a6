"""All that the plan of a single call may depend on, of its inputs and of autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mxamp._mxnet import NDArray
from mxamp._mxnet.arrays import device_of, is_sparse
from mxamp._mxnet.dtypes import dtype_of
from mxamp._mxnet.patches.autograd import autograd_modes, is_differentiated
from mxamp._mxnet.record import recorded_operator


class Description(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    device_type: str
    is_sparse: bool
    # These are filled in only while recording.
    has_gradient: bool = False
    has_sparse_gradient: bool = False
    is_differentiated: bool = False
    made_by: str | None = None  # the recorded operator


class Circumstances(NamedTuple):
    is_recording: bool
    is_training: bool
    inputs: tuple[Description, ...]


def circumstances(inputs: Sequence[NDArray]) -> Circumstances:
    is_recording, is_training = autograd_modes()
    return Circumstances(
        is_recording, is_training, tuple(_described(x, is_recording) for x in inputs)
    )


def _described(array: NDArray, is_recording: bool) -> Description:
    plain = dtype_of(array), array.shape or (), device_of(array)[0], is_sparse(array)
    if not is_recording:
        return Description(*plain)
    if (gradient := array.grad) is not None:
        return Description(*plain, True, is_sparse(gradient), True)
    return Description(*plain, False, False, is_differentiated(array), recorded_operator(array))
