import mxamp
from mxamp import kernels
from mxamp._mxnet.operators import call
from mxamp.kernels import native

import mxnet as mx
import numpy as np
import pytest
from support import (
    IS_CUDA_BUILD,
    LOW,
    ROOT,
    array,
    parameter,
    rounded,
    run_python,
    trainer_for,
    values_of,
)

pytestmark = pytest.mark.usefixtures("kernel_set")
FLOATS = [*LOW, "float32", "float64"]
LENGTHS = [1, 7, 8, 9, 33, 65_537, 200_003]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_bad_value_is_found_wherever_it_is(dtype, bad):
    arrays = [array(np.ones(n), dtype) for n in LENGTHS]
    assert kernels.scan(arrays).all_finite()
    for which, n in enumerate(LENGTHS):
        for place in {0, n // 2, n - 1}:
            values = np.ones(n)
            values[place] = bad
            scan = kernels.scan([*arrays[:which], array(values, dtype), *arrays[which + 1 :]])
            assert not scan.all_finite()
            assert scan.non_finite() == [which]
            assert not np.isfinite(scan.sum_of_squares())


def test_the_largest_values_are_finite():
    largest = {"float16": 65504, "bfloat16": 3.38e38, "float32": 3.4e38, "float64": 1e300}
    assert kernels.scan([array([x, -x], dtype) for dtype, x in largest.items()]).all_finite()


def test_any_number_of_arrays_of_mixed_kinds():
    arrays = [array([1, 2, 3], FLOATS[i % 4], mx.cpu(i % 2)) for i in range(1700)]
    with mx.np_shape():
        arrays += [mx.nd.zeros((0, 3)), mx.nd.array([1], dtype="int32")]
        scan = kernels.scan(arrays)
        assert scan.all_finite() and scan.non_finite() == []
        assert not scan.all_finite([array([np.nan])])
        arrays[1698][2] = np.inf
        assert not scan.all_finite() and scan.non_finite() == [1698]
    assert kernels.scan([]).all_finite() and kernels.scan([]).sum_of_squares() == 0


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_sparse_array_is_read_anew_each_time(dtype):
    gradient = mx.nd.sparse.zeros("row_sparse", (5, 2), dtype=dtype)
    scan = kernels.scan([gradient])
    assert scan.all_finite() and scan.sum_of_squares() == 0
    for last, finite in ((4, True), (np.inf, False)):
        array([[0, 0], [3, 0], [0, 0], [0, 0], [0, last]], dtype).copyto(gradient)
        assert scan.all_finite() == finite
        assert scan.sum_of_squares() == 9 + last**2


@pytest.mark.parametrize("dtype", FLOATS)
def test_sum_of_squares_is_accumulated_in_float64(dtype):
    values = [rounded(np.random.randn(n) * 1e4, dtype) for n in LENGTHS]
    total = kernels.scan([array(v, dtype) for v in values]).sum_of_squares()
    assert total == pytest.approx(sum((v**2).sum() for v in values), rel=1e-11)


@pytest.mark.parametrize("dtype", LOW)
def test_rounding_is_to_nearest_even(dtype):
    every = np.arange(2**16, dtype=np.uint32)
    if dtype == "float16":
        exact = every.astype(np.uint16).view(np.float16).astype(np.float32)
    else:
        exact = (every << 16).view(np.float32)
    exact = np.sort(exact[np.isfinite(exact) & ((np.abs(exact) > 1e-37) | (exact == 0))])
    ties = (exact[:-1] / 2 + exact[1:] / 2)[np.abs(exact[1:] * np.sign(exact[:-1])) > 0]
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    edges = np.float32([65519.996, 65520, 3.4e38, 2**-25, 1.01 * 2**-25, np.inf, -np.inf, np.nan])
    values = np.concatenate([edges, exact, ties, *near, edges])
    chosen = kernels.kernels_for(mx.cpu())
    narrow = chosen.convert(mx.nd.array(values), dtype, dtype)
    wide = chosen.convert(narrow, dtype, "float32")
    for result in (narrow, wide, chosen.convert(mx.nd.array(values), dtype, "float32")):
        np.testing.assert_array_equal(values_of(result), rounded(values, dtype))


def test_a_check_sees_work_that_is_still_queued():
    x, big = mx.nd.ones((300, 300)), mx.nd.ones((300, 300))
    scan = kernels.scan([x])
    for _ in range(20):  # 300^20 overflows only near the end of the queue
        mx.nd.dot(x.copy(), big, out=x)
    assert not scan.all_finite()


def test_an_update_is_ordered_with_inference_and_its_mkldnn_layouts():
    nets = [mx.gluon.nn.Conv2D(32, 3, in_channels=32, use_bias=False) for _ in range(2)]
    start, x = np.random.randn(32, 32, 3, 3), mx.nd.random.normal(shape=(2, 32, 9, 9))
    outputs = []
    for net, wrap in zip(nets, (mxamp.init_trainer, lambda trainer: trainer)):
        net.initialize(mx.init.Constant(mx.nd.array(start)))
        trainer = wrap(mx.gluon.Trainer(net.collect_params(), "adagrad", {"learning_rate": 0.1}))
        seen = []
        for _ in range(10):
            with mx.autograd.record():
                loss = net(x) ** 2
            loss.backward()
            seen.append(net(x))  # queues a reordering of the weight; nothing waits for it
            trainer.step(1)
            seen.append(net(x))
        outputs.append(np.stack([y.asnumpy() for y in seen]))
    np.testing.assert_allclose(*outputs, atol=2e-2)


def test_an_error_in_queued_work_is_raised_and_changes_nothing():
    weight = parameter([1.0, 1.0])
    trainer = trainer_for(weight, "adagrad")
    with mx.autograd.record():
        loss = weight.data() * call("take", mx.nd.ones(2), mx.nd.array([0, 7]), mode="raise")
    loss.backward()
    with pytest.raises((mx.MXNetError, IndexError), match="out of bound"):
        trainer.step(1)
    with pytest.raises((mx.MXNetError, IndexError)):  # drains what the failure left queued
        call("take", mx.nd.ones(2), mx.nd.array([7]), mode="raise")
        mx.nd.waitall()
    assert values_of(weight.data()).tolist() == [1, 1]


def test_the_choice_of_kernels_can_be_forced(kernel_set, monkeypatch):
    assert kernels.kernels_for(mx.cpu()).name == kernel_set
    assert kernels.kernels_for(mx.gpu()) is kernels.CUDA
    monkeypatch.setenv("MXAMP_KERNELS", "fast")
    with pytest.raises(mxamp.AmpError, match="'native' or 'portable', got 'fast'"):
        kernels.cpu_choice()


@pytest.mark.slow
@pytest.mark.parametrize("kernel_set", ["native"], indirect=True)
@pytest.mark.parametrize("env", [{"MXAMP_ISA": "scalar"}, {"OMP_NUM_THREADS": "3"}], ids=str)
def test_native_kernels_without_vectors_and_with_threads(env):
    assert not isinstance(native.load(), str)
    files = ["tests/kernels/test_kernels.py", "tests/optim/test_optimizers.py"]
    chosen = "native and not without_vectors and not every_optimizer and not threads"
    result = run_python(
        "-m", "pytest", "-q", *files, "-k", chosen, "-m", "not slow", env=env, cwd=ROOT
    )
    assert result.returncode == 0, result.stdout[-3000:]


@pytest.mark.skipif(
    IS_CUDA_BUILD and not mx.context.num_gpus(),
    reason="a CUDA build without a GPU aborts when such an array is freed",
)
def test_an_array_on_a_gpu_never_reaches_native_code():
    # Memory is allocated on first use, so such an array can exist without a GPU.
    on_gpu = mx.nd.NDArray(mx.nd.ndarray._new_alloc_handle((4,), mx.gpu(), True))
    on_cpu = kernels.scan([mx.nd.ones(4)])
    if mx.context.num_gpus():
        on_gpu[:] = np.inf
        assert not on_cpu.all_finite([on_gpu])
    else:  # MXNet's own operator is asked, and has no GPU
        with pytest.raises(mx.MXNetError, match=r"GPU|gpu"):
            on_cpu.all_finite([on_gpu])
    if not isinstance(native.load(), str):
        with pytest.raises(mxamp.AmpError, match=r"given an array on gpu\(0\)"):
            native.load().scan([on_gpu])
