"""A better message for a backward pass through which nothing was recorded."""

from __future__ import annotations

from dataclasses import dataclass

from mxamp._mxnet import mx
from mxamp._mxnet.patches.autograd import _PLAIN_BACKWARD
from mxamp._util.runtime import Patch, runtime
from mxamp.errors import AmpError


class NothingRecordedError(AmpError, mx.MXNetError):
    """Code that catches MXNet's own refusal catches this too."""

    __str__ = Exception.__str__


@dataclass
class _Explanation:
    cause: str = ""


_explanation = runtime.process_state(_Explanation)


def explain_next_backward(cause: str) -> None:
    """If MXNet refuses the next backward pass for lack of a record, it raises with `cause`."""
    _explanation.cause = cause
    runtime.hold(_PATCH)


def _check(status: int, *_: object) -> int:
    """ctypes shows this each result of the C function, under whichever hooks that is called."""
    runtime.release(_PATCH)
    if status and b"not in a computational graph" in mx.base._LIB.MXGetLastError():
        raise NothingRecordedError(_explanation.cause)
    return status


_PATCH = Patch(lambda: [(_PLAIN_BACKWARD, "errcheck", _check)])
