"""Raising an exception at a chosen line of mxamp's code."""

import os
import signal
import sys

import mxamp
from mxamp._util import signals

import mxnet as mx

PACKAGE = os.path.dirname(mxamp.__file__)


class Interrupt(BaseException):
    pass


def is_in_stock_update(frame):
    """mxamp's hooks may run around a stock optimizer's `update`, which is only repeated whole."""
    while frame and frame.f_code is not mx.optimizer.Updater.__call__.__code__:
        frame = frame.f_back
    return frame is not None


def is_in_finalizer(frame):
    """Python swallows an exception there, so it would stop nothing."""
    while frame and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame is not None


def interrupted(function, line):
    """Whether `function` was stopped just before the `line`-th line of mxamp that it ran."""
    count = 0
    handlers = {number: signal.getsignal(number) for number in signals._SIGNALS}

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "call" and (is_in_stock_update(frame) or is_in_finalizer(frame)):
            return None
        count += event == "line"
        if event == "line" and count == line:
            raise Interrupt
        return trace

    sys.settrace(trace)
    try:
        function()
    except Interrupt:
        return True
    finally:
        sys.settrace(None)
        # No real signal can stop the code that holds signals back, and so leave them held.
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return False
