import gc

import mxamp
from mxamp._mxnet.runtime import onednn_bfloat16
from mxamp._util.runtime import runtime
from mxamp.casting.control import HOOKS
from mxamp.compiler import backends
from mxamp.kernels import cpu_choice, native

import mxnet as mx
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def clean_process():
    mx.random.seed(0)
    np.random.seed(0)
    yield
    mxamp.deinit()
    if runtime.is_installed(HOOKS):  # a cast block keeps them until it is collected
        gc.collect()
        mxamp.deinit()
    mx.npx.reset_np()


@pytest.fixture(params=["native", "portable"])
def kernel_set(request, monkeypatch):
    """Runs a test once on each kernel set."""
    if request.param == "native" and isinstance(native.load(), str):
        pytest.skip(native.load())
    monkeypatch.setenv("MXAMP_KERNELS", request.param)
    return request.param


@pytest.fixture(params=["real", "amx", "emulated"])
def bfloat16_mode(request, monkeypatch):
    """Runs a test once on each bfloat16 backend. Without its instructions, one is only slow."""
    is_real, support = request.param != "emulated", onednn_bfloat16()
    if is_real and not support.runs:
        pytest.skip(support.reason)
    monkeypatch.setenv("MXAMP_BFLOAT16", "real" if is_real else "emulated")
    support = support._replace(has_amx=request.param == "amx")
    monkeypatch.setattr(backends, "onednn_bfloat16", lambda: support)
    return request.param


@pytest.fixture
def own_bfloat16(monkeypatch):
    """The choices of a CPU with AMX, where mxamp's operators give the same numbers on any CPU."""
    if reason := cpu_choice()[0].operators.missing_products:
        pytest.skip(reason)
    support = onednn_bfloat16()._replace(runs=True, is_fast=True, has_amx=True)
    monkeypatch.setattr(backends, "onednn_bfloat16", lambda: support)
    monkeypatch.delenv("MXAMP_BFLOAT16", raising=False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and mx.context.num_gpus() == 0:
        pytest.skip("needs a GPU and a CUDA build of MXNet")


def pytest_collection_modifyitems(items):
    """The tests that start several processes go first, while the test processes are small."""
    items.sort(key=lambda item: item.path.name != "test_distributed.py")


def pytest_collection_finish():
    """Collecting garbage, as each `init(auto=True)` does, need not go through all the imports."""
    gc.collect()
    gc.freeze()
