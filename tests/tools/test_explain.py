import mxamp
from mxamp.compiler import backends

import mxnet as mx
import numpy as np
import pytest
from model_cases import chain
from mxnet import autograd, nd
from mxnet.gluon import nn
from support import needs_operators, run_python, values_of


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("mxamp.tools.explain._SECONDS", 0)


def model(hybrid):
    net = chain(nn.Conv2D(40, 3, prefix="odd_"), nn.BatchNorm(prefix="norm_"), nn.Dropout(0.5))
    net.add(nn.Dense(64, prefix="dense_"), nn.LayerNorm(prefix="last_"))
    net.initialize()
    net.hybridize(hybrid)
    x = nd.random.normal(shape=(16, 24, 8, 8))
    net(x)
    return net, x


def by_name(explanation):
    return {row["name"]: row for row in explanation["layers"]}


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("bfloat16_mode", ["real", "emulated"], indirect=True)
def test_each_layer_has_its_precision_and_reason(hybrid, bfloat16_mode):
    net, x = model(hybrid)
    with mxamp.autocast("bfloat16"):
        found = mxamp.explain(net, x)
    rows = by_name(found)
    assert (rows["odd_fwd"]["op"], rows["odd_fwd"]["dtype"]) == ("Convolution", "float32")
    assert "multiples of 16" in rows["odd_fwd"]["advice"] and "16" in rows["odd_fwd"]["reason"]
    assert rows["dense_fwd"]["dtype"] == "bfloat16" and rows["norm_fwd"]["dtype"] == "float32"
    convolution, dense = 8 * 8 * 40 * 24 * 9, 6 * 6 * 40 * 64
    assert found["low_share"] == rows["dense_fwd"]["share"] == dense / (dense + convolution)
    assert all(row["reason"] for row in rows.values()) and 0 < found["speedup"] < 100
    assert any("hybridize" in line for line in found["advice"]) != hybrid
    lines = str(found).splitlines()
    assert lines[0].split()[:3] == ["Layer", "Operator", "Dtype"] and "odd_fwd" in lines[1]


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("dtype", ["fastest", "float16"])
def test_nothing_changes_even_in_the_middle_of_a_step(dtype, hybrid):
    def step(explains):
        mxamp.deinit()
        mx.random.seed(0)
        net, x = model(hybrid)
        mxamp.init(dtype, auto=True)
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
        x.attach_grad()
        with autograd.record():
            x = x * 2
            if explains:
                mxamp.explain(net, x)
            loss = net(x)[:, 0] * 1e-3
        loss.backward()
        assert trainer.step(1).applied
        nd.waitall()
        return [values_of(param.data()) for param in net.collect_params().values()]

    for found, expected in zip(step(True), step(False)):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("hybrid", [False, True])
def test_exclusions_and_no_scope_are_named(hybrid):
    net, x = model(hybrid)
    rows = mxamp.explain(net, x)["layers"]
    assert len(rows) == 5 and all("casting is off" in row["reason"] for row in rows)
    with mxamp.autocast("float16", exclude="dense"):
        rows = by_name(mxamp.explain(net, x))
    assert "excluded" in rows["dense_fwd"]["reason"] and rows["odd_fwd"]["dtype"] == "float16"
    assert by_name(mxamp.explain(mxamp.cast_model(net), x))["dense_fwd"]["dtype"] == "float16"


@needs_operators
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_fastest_names_its_kernels(has_bfloat16, monkeypatch):
    monkeypatch.setattr(backends, "bfloat16_choice", lambda: (has_bfloat16, "set by a test"))
    net = chain(mx.gluon.rnn.LSTM(128, input_size=128), nn.Dense(2, flatten=False, prefix="small_"))
    net.initialize()
    net.hybridize()
    with mxamp.autocast("fastest"), autograd.record():
        rows = mxamp.explain(net, nd.ones((4, 8, 128)))["layers"]
    (rnn,) = (row for row in rows if row["op"] == "RNN")
    assert (rnn["kernel"], rnn["dtype"]) == ("mxamp rnn", "bfloat16" if has_bfloat16 else "float32")
    assert ("too small" if has_bfloat16 else "no bfloat16") in rows[-1]["reason"]


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_transposed_convolution_can_be_timed_and_diagnosed(hybrid):
    net, x = nn.Conv2DTranspose(16, 2, 2), nd.ones((2, 8, 4, 4))
    net.initialize()
    net.hybridize(hybrid)
    mxamp.init("fastest")
    with autograd.record():
        assert mxamp.explain(net, x)["speedup"] > 0
    assert not values_of(net.weight.grad()).any()
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
    assert mxamp.diagnose(trainer, lambda: net(x))["layer"] is None


@pytest.mark.parametrize("dtype", ["fastest", "float16"])
def test_a_cast_block_is_explained_as_it_runs_under_init(dtype):
    net, x = model(True)
    mxamp.init(dtype)
    net.cast("bfloat16")
    assert by_name(mxamp.explain(net, x))["dense_fwd"]["dtype"] == "bfloat16"


def test_a_product_with_a_vector_counts_once_for_each_value_of_the_matrix():
    layer, vector = nn.Dense(8, in_units=24, prefix="dense_"), nd.ones(8)
    net = nn.Sequential()
    net.add(layer, nn.Lambda(lambda x: nd.dot(x, vector)))
    net.initialize()
    with mxamp.autocast("float16"):
        rows = by_name(mxamp.explain(net, nd.ones((4, 24))))
    assert rows["dense_fwd"]["share"] == 24 / 25


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="Block and a batch"):
        mxamp.explain(nn.Dense(1))
    with pytest.raises(mxamp.AmpError, match="no operator"):
        mxamp.explain(nn.Lambda(lambda x: x), nd.ones(1))


SCRIPT = """
from mxnet import autograd, gluon, nd
net = gluon.nn.HybridSequential()
net.add(gluon.nn.Conv2D(40, 3, prefix="<b>odd_"), gluon.nn.Dense(64))
net.initialize()
trainer = gluon.Trainer(net.collect_params(), "sgd")
for _ in range(3):
    with autograd.record():
        loss = net(nd.ones((16, 24, 8, 8))).mean()
    loss.backward()
    gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 1)
    trainer.step(1)
"""


@pytest.mark.parametrize("dtype", ["bfloat16", "fastest"])
def test_a_run_says_what_ran_low_and_what_kept_the_rest(dtype, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    options = ["--amp", dtype, "--report", tmp_path / "run.html", tmp_path / "job.py"]
    done = run_python("-m", "mxamp", "run", *options, env={"MXAMP_BFLOAT16": "emulated"})
    share, cause = (14, "multiples of 16") if dtype == "bfloat16" else (0, "no bfloat16 instr")
    assert f"mxamp: {share}% of the work ran in low precision" in done.stderr
    assert cause in done.stderr.partition("largest obstacle")[2]
    assert "100% of the work: not hybridized" in done.stderr
    page = (tmp_path / "run.html").read_text()
    assert "&lt;b&gt;odd_" in page and "<b>odd" not in page and cause in page


def test_without_a_scope_it_says_how_to_open_one():
    net = nn.Dense(2, in_units=2)
    net.initialize()
    assert 'autocast("fastest")' in str(mxamp.explain(net, nd.ones((1, 2))))


@pytest.mark.parametrize(("units", "is_named"), [(8, True), (256, False)])
def test_an_obstacle_that_would_print_as_no_share_is_not_named(units, is_named):
    net = chain(nn.Dense(64, prefix="wide_"), nn.Dense(units), nn.Dense(units * 4))
    net.initialize()
    net.hybridize()
    with mxamp.autocast("float16", exclude="wide_"):
        advice = mxamp.explain(net, nd.ones((2, 16)))["advice"]
    assert any("excluded" in line for line in advice) == is_named
