"""Helpers shared by the tests. The numerical ones use numpy alone, as independent references."""

import os
import subprocess
import sys
from pathlib import Path

import mxamp  # noqa: F401

import mxnet as mx
import numpy as np

ROOT = Path(__file__).parent.parent
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
LOW = ["float16", "bfloat16"]


def mx_dtype(name):
    return BFLOAT16 if name == "bfloat16" else np.dtype(name).type


def rounded(values, dtype):
    """`values` rounded to nearest even in `dtype`, as float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.asarray(values, np.float64 if dtype == "float64" else np.float32)
        if dtype != "bfloat16":
            return values.astype(dtype).astype(np.float64)
        fraction, exponent = np.frexp(values.astype(np.float64))
        return np.ldexp(np.rint(fraction * 256), exponent - 8).astype(np.float32).astype(np.float64)


def array(values, dtype="float32", ctx=None):
    if dtype != "bfloat16":
        return mx.nd.array(rounded(values, dtype), ctx=ctx, dtype=dtype)
    return mx.nd.array(rounded(values, dtype), ctx=ctx).astype(BFLOAT16)


def values_of(x):
    """Any MXNet array as numpy float64."""
    raw = x.asnumpy()
    if raw.dtype == BFLOAT16:
        raw = (raw["bfloat16"].astype(np.uint32) << 16).view(np.float32)
    return raw.astype(np.float64)


def relative_error(actual, expected):
    actual, expected = (np.concatenate([np.ravel(a) for a in x]) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def run_python(*args, env=None, timeout=300, **options):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
