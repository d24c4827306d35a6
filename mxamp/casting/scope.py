"""Which policy is in force: the process's, or that of this thread's innermost scope."""

from __future__ import annotations

import sys
import threading
from contextlib import AbstractContextManager
from types import CodeType, FrameType
from typing import NamedTuple

from mxamp._mxnet import mx
from mxamp.casting.policy import Policy

# Code in a method of one of these is no part of the model, and is not cast.
_NOT_MODEL = (
    mx.gluon.Parameter,
    mx.gluon.ParameterDict,
    mx.gluon.Trainer,
    mx.gluon.data.DataLoader,
    mx.gluon.data.Dataset,
    mx.image.Augmenter,
    mx.init.Initializer,
    mx.io.DataIter,
    mx.metric.EvalMetric,
    mx.mod.BaseModule,
    mx.operator.CustomOp,
    mx.optimizer.Optimizer,
)
_NOT_MODEL_MODULES = ("mxnet.gluon.data", "mxnet.gluon.utils", "mxnet.image", "mxnet.io")


class Scope(NamedTuple):
    policy: Policy | None  # None turns casting off
    opener: FrameType | None
    in_cast_model: bool


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.open_autocasts: list[AbstractContextManager[None]] = []


process_policy: Policy | None = None
thread = _ThreadState()
_is_exempt: dict[CodeType, bool] = {}


def current_policy() -> Policy | None:
    return thread.scopes[-1].policy if thread.scopes else process_policy


def in_model_code() -> bool:
    """False under a data loader, metric, initializer or optimizer, unless it opened the scope.

    Reading the stack covers users' subclasses too, and needs no hook into any of them.
    """
    opener = thread.scopes[-1].opener if thread.scopes else None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not opener:
        exempt = _is_exempt.get(frame.f_code)
        if exempt is None:
            exempt = _is_exempt[frame.f_code] = _exempts(frame)
        if exempt:
            return False
        frame = frame.f_back
    return True


def _exempts(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").startswith(_NOT_MODEL_MODULES):
        return True
    code = frame.f_code
    is_method = code.co_argcount > 0 and code.co_varnames[0] == "self"
    return is_method and isinstance(frame.f_locals.get("self"), _NOT_MODEL)
