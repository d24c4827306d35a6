"""Importing MXNet, and adapters that hold every use of its private API."""

from typing import Any

from mxamp._mxnet.loader import import_mxnet

mx: Any = import_mxnet()  # first, since the modules below import MXNet

from mxamp._mxnet.protocols import (  # noqa: E402
    Block,
    Context,
    LowDtype,
    Module,
    NDArray,
    Optimizer,
    Parameter,
    ScopeDtype,
    Symbol,
    Trainer,
)

__all__ = [
    "Block",
    "Context",
    "LowDtype",
    "Module",
    "NDArray",
    "Optimizer",
    "Parameter",
    "ScopeDtype",
    "Symbol",
    "Trainer",
    "mx",
]
