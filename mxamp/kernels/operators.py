"""The operators of csrc/operators/: which of them this machine has, and their attributes."""

from __future__ import annotations

import ctypes
import importlib.util
import struct
from importlib import metadata
from typing import NamedTuple

NATIVE_PREFIX = "_mxamp_"  # of every operator that csrc/extension.cc registers
_ONEDNN = "onednn-cpu-gomp"


class Operators(NamedTuple):
    """For each of the two groups, why it is missing; None if it is there."""

    missing: str | None
    missing_products: str | None  # those that multiply matrices, which takes oneDNN
    description: str = ""

    @classmethod
    def none(cls, reason: str) -> Operators:
        return cls(reason, reason)


def connect(library: ctypes.CDLL) -> Operators:
    """Give the native library its matrix products, if they can be had."""
    library.mxamp_operator_instruction_set.restype = ctypes.c_char_p
    instructions = library.mxamp_operator_instruction_set()
    if instructions is None:
        return Operators.none("mxamp's operators need x86-64 Linux with AVX2")
    description = f"{instructions.decode()} instructions"
    spec = importlib.util.find_spec("mxamp.kernels._libmxamp_onednn")
    if spec is None or spec.origin is None:
        return Operators(None, "the library for oneDNN was not built at install", description)
    try:
        # It lies in the environment's lib/, where the dynamic loader does not look by itself.
        for file in metadata.files(_ONEDNN) or ():
            if file.name == "libdnnl.so.3":
                ctypes.CDLL(str(file.locate()))
        second = ctypes.CDLL(spec.origin)
    except (OSError, metadata.PackageNotFoundError):
        reason = f"oneDNN is not installed (pip install {_ONEDNN}==2023.2.0)"
        return Operators(None, reason, description)
    second.mxamp_onednn_products.restype = ctypes.c_void_p
    second.mxamp_onednn_version.restype = ctypes.POINTER(ctypes.c_int)
    library.mxamp_use_products(ctypes.c_void_p(second.mxamp_onednn_products()))
    major, minor = second.mxamp_onednn_version()[:2]
    return Operators(None, None, f"{description}, oneDNN {major}.{minor}")


def is_operator(op: str) -> bool:
    """Whether it is one of csrc/operators/, and neither a conversion nor one of MXNet's."""
    return op.startswith(NATIVE_PREFIX) and not op.endswith("float16")


def attribute_text(value: object) -> str:
    """A setting as csrc/operator.h reads it."""
    if isinstance(value, float):
        return struct.pack(">d", value).hex()
    if isinstance(value, (tuple, list)):
        return " ".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value)
