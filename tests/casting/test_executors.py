"""Under "fastest", an executor that a script binds itself is planned as a Module's is."""

import mxamp

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd, sym
from support import needs_operators, operators_run, relative_error, values_of

pytestmark = needs_operators
ROWS, WIDTH = 256, 256


def network():
    """The plan meets `gate` before `shift`, and the symbol after it."""
    x = sym.FullyConnected(sym.var("data"), num_hidden=WIDTH, name="first")
    x = sym.tanh(x) * sym.var("shift") + sym.sigmoid(sym.BatchNorm(sym.var("gate"), name="norm"))
    return sym.Group([sym.SoftmaxOutput(x, name="softmax"), sym.BlockGrad(x, name="scores")])


def bound(how, grad_req):
    symbol, dice = network(), np.random.RandomState(0)
    given = dict.fromkeys(("data", "gate"), (ROWS, WIDTH))
    shapes, _, state_shapes = symbol.infer_shape(**given)
    if how == "simple_bind":
        executor = symbol.simple_bind(mx.cpu(), grad_req, **given)
        arrays, gradients = executor.arg_arrays, executor.grad_arrays
    else:
        arrays, gradients = ([nd.zeros(shape) for shape in shapes] for _ in range(2))
        states = [nd.zeros(shape) for shape in state_shapes]
        executor = symbol.bind(mx.cpu(), arrays, gradients, grad_req, states)
    for name, array in zip(symbol.list_arguments(), arrays):
        array[:] = (
            np.abs(dice.randn(*array.shape))
            * (dice.choice([-1, 1], array.shape) if "label" not in name else 1)
            / (16 if "weight" in name else 1)
        )
    return executor, gradients


def results(how, grad_req):
    executor, gradients = bound(how, grad_req)
    for _ in range(2):
        executor.forward(True)
        executor.backward()
    nd.waitall()
    found = [*executor.output_dict.values(), *gradients, *executor.aux_arrays]
    assert list(executor.output_dict) == ["softmax_output", "scores_output"]
    smaller = executor.reshape(True, **dict.fromkeys(("data", "gate"), (3, WIDTH)))
    found = [values_of(array) for array in found]
    return [
        *found,
        values_of(
            smaller.forward(
                True, data=nd.ones((3, WIDTH)), gate=nd.eye(3, WIDTH), shift=nd.ones((3, WIDTH))
            )[0]
        ),
    ]


@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("how", ["simple_bind", "bind"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_gives_stock_results_in_the_scripts_own_arrays(
    dtype, how, grad_req, request, monkeypatch
):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    if dtype == "bfloat16":
        request.getfixturevalue("own_bfloat16")
    expected = results(how, grad_req)
    with mxamp.autocast("fastest"), operators_run() as ran:
        found = results(how, grad_req)
    names = " ".join(ran)  # operators that run in bulk share a name
    assert "_mxamp_fused" in names and "_mxamp_dense" in names
    for a, b in zip(found, expected):
        assert np.linalg.norm(a - b) <= (1e-5 if dtype == "float32" else 2e-2) * np.linalg.norm(b)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_dtype_that_is_asked_for_by_name_leaves_it_alone(dtype):
    with mxamp.autocast(dtype):
        found = results("bind", "write")
    assert relative_error(found, results("bind", "write")) == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_feed_forward_learns_what_it_learns_in_stock_mxnet(monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    hidden = sym.tanh(sym.FullyConnected(sym.var("data"), num_hidden=WIDTH, name="first"))
    symbol = sym.SoftmaxOutput(
        sym.FullyConnected(hidden, num_hidden=4, name="last"), name="softmax"
    )
    x = np.random.RandomState(0).randn(2 * ROWS, 8)

    def trained():
        mx.random.seed(0)
        model = mx.model.FeedForward(symbol, num_epoch=2, learning_rate=0.5)
        model.fit(mx.io.NDArrayIter(x, x[:, :4].argmax(1), ROWS))
        return [*map(values_of, model.arg_params.values()), model.predict(x)]

    expected = trained()
    mxamp.init("fastest", auto=True)
    with operators_run() as ran:
        assert relative_error(trained(), expected) < 1e-5
    assert "_mxamp_fused" in " ".join(ran)


def test_reshaping_to_another_plan_keeps_the_arrays_and_the_checks():
    mxamp.init("fastest", auto=True)
    layer = sym.tanh(sym.FullyConnected(sym.var("data"), num_hidden=WIDTH, name="first")) * 2
    large = layer.simple_bind(mx.cpu(), data=(ROWS, WIDTH))
    small = large.reshape(data=(2, WIDTH))
    assert small.mxamp_bound.plan.runnable is not large.mxamp_bound.plan.runnable
    large.arg_dict["data"][:], large.arg_dict["first_weight"][:] = 1, 1 / WIDTH
    assert np.allclose(values_of(small.forward()[0]), 2 * np.tanh(1))
    with pytest.raises(mx.MXNetError, match="allow_up_sizing"):
        small.reshape(data=(ROWS, WIDTH))
    with pytest.raises(mx.MXNetError, match="partial_shaping"):
        large.reshape(data=(2, WIDTH // 2))
