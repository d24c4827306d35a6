"""Importing MXNet, and the parts of its private API that mxamp relies on."""

from typing import Any

from mxamp._mxnet.loader import import_mxnet

mx: Any = import_mxnet()

# MXNet ships no type information; these names only document signatures.
NDArray = Any
Symbol = Any
Context = Any
