import shutil
import subprocess

import mxamp
from mxamp.kernels import cuda

import mxnet as mx
import numpy as np
import pytest
from support import (
    IS_CUDA_BUILD,
    backward,
    batch,
    convnet,
    parameter,
    train_step,
    trainer_for,
    value,
)


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_the_kernels_compile_to_wide_loads(tmp_path):
    (tmp_path / "kernel.cu").write_text(cuda.source())
    subprocess.run(["nvcc", "--ptx", "-Werror=all-warnings", "kernel.cu"], cwd=tmp_path, check=True)
    code = (tmp_path / "kernel.ptx").read_text()
    assert ".entry adagrad_float16" in code and ".entry adagrad_float32" in code
    assert "ld.global.v4" in code and "st.global.v4" in code


@pytest.mark.skipif(not IS_CUDA_BUILD, reason="needs a CUDA build of MXNet: make test-cuda-build")
def test_mxnet_compiles_the_kernels():
    assert set(cuda.compile_kernels()) == {"float16", "float32"}
    with pytest.raises(mx.MXNetError, match="no_such_type"):  # so the compiler did run
        mx.rtc.CudaModule(cuda.source() + "no_such_type x;")


def test_a_kernel_that_does_not_compile_falls_back_with_a_warning(monkeypatch):
    monkeypatch.delenv("MXAMP_KERNELS", raising=False)
    monkeypatch.setattr("mxamp.optim.updater.kernels_for", lambda ctx: mxamp.kernels.CUDA)
    monkeypatch.setattr(cuda, "source", lambda: "no_such_type x;")
    cuda.verified_kernels.cache_clear()
    weight = parameter(1, "float16")
    trainer = trainer_for(weight, "adagrad", {"learning_rate": 0.25}, mxamp.LossScaler(8))
    backward(trainer, (weight, 1))
    with pytest.warns(RuntimeWarning, match="CUDA Adagrad is not used"):
        trainer.step(1)
    assert value(weight) == 0.75


@pytest.mark.gpu
def test_the_kernels_pass_their_own_check():
    assert cuda.verified_kernels(mxamp.AdaGrad.rule, mx.gpu()) is not None


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["init", "cast_model"])
@pytest.mark.parametrize("hybrid", [False, True])
def test_training_on_a_gpu(level, hybrid):
    net, (x, y) = convnet(ctx=mx.gpu()), (part.as_in_context(mx.gpu()) for part in batch(0))
    net.hybridize(hybrid)
    mxamp.init() if level == "init" else mxamp.cast_model(net)
    trainer = trainer_for(list(net.collect_params().values()), "adagrad")
    for _ in range(40):
        train_step(net, trainer, x, y)
    np.testing.assert_array_equal(net(x).asnumpy().argmax(1), y.asnumpy())
