import json
import os
from pathlib import Path

import mxamp
from mxamp import ModelFileError, audit, convert_model, load_model, migrate
from mxamp.cli import main

import mxnet as mx
import numpy as np
import pytest
from checkpoint import cases
from checkpoint.cases import (
    SHARED,
    convert,
    convert_here,
    forward,
    kept,
    mlp,
    normal,
    overflowing_weight,
    run_written,
    save,
    split_params,
    stored_dtypes,
    written,
)
from support import relative_error, rounded


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


WRONG_IF_FUSED = "lffd-plate"  # MXNet's MKLDNN fusion gets even the original wrong


def original_outputs(entry):
    params = mx.nd.load(str(SHARED / entry["params"]))
    weights = {k.split(":")[-1]: v.asnumpy() for k, v in params.items()}
    symbol, data = mx.sym.load(str(SHARED / entry["symbol"])), np.load(SHARED / entry["sample"])
    with pytest.MonkeyPatch.context() as patch:
        if entry["name"] == WRONG_IF_FUSED:
            patch.setenv("MXNET_SUBGRAPH_BACKEND", "NONE")
        return forward(symbol, weights, data=data)


@pytest.mark.parametrize("entry", cases.shared_models(with_weights=True))
def test_real_models_convert_for_both_targets(entry, tmp_path):
    symbol, params, sample = (SHARED / entry[key] for key in ("symbol", "params", "sample"))
    original, data = mx.sym.load(str(symbol)), np.load(sample)
    expected = original_outputs(entry)
    for target in ("gpu", "cpu"):
        report = migrate(symbol, params, tmp_path / target, data=sample, target=target)
        assert report["passed"] and not report["float32_layers"] and not report["random_input"]
        sizes = [os.path.getsize(path) for path in written(tmp_path / target)]
        assert sum(sizes) <= 0.55 * (symbol.stat().st_size + params.stat().st_size)
        assert sizes[1] <= 0.55 * params.stat().st_size
        new = mx.sym.load(written(tmp_path / target)[0])
        assert new.list_inputs() == original.list_inputs()
        assert new.list_outputs() == original.list_outputs()
        model = load_model(*written(tmp_path / target))
        fused = cases.as_numpy(model(mx.nd.array(data)))
        with mxamp.autocast("float16"):
            outputs = cases.as_numpy(model(mx.nd.array(data)))
        for output, fast, want, claim in zip(outputs, fused, expected, report["outputs"]):
            error = relative_error([output], [want])
            assert 0 < error < 0.01 and 0 < relative_error([fast], [want]) < 0.01
            assert claim["relative_l2"] == pytest.approx(error, rel=0.05)


@pytest.mark.slow
@pytest.mark.skipif(not cases.INDEX, reason="../shared/legacy_models is absent")
def test_plain_mxnet_loads_both_targets_of_real_models_and_runs_the_cpu_one(tmp_path):
    entries, jobs = [entry for entry in cases.INDEX if entry["params"]], []
    for entry in entries:
        symbol, params, sample = (SHARED / entry[key] for key in ("symbol", "params", "sample"))
        on_cpu = "unfused" if entry["name"] == WRONG_IF_FUSED else True
        for target, runs in (("gpu", False), ("cpu", on_cpu)):
            prefix = tmp_path / f"{entry['name']}-{target}"
            migrate(symbol, params, prefix, data=sample, target=target)
            jobs.append((prefix, sample, runs))
    for entry, plain in zip(entries, cases.in_plain_mxnet(*jobs)[1::2]):
        expected = original_outputs(entry)
        assert len(plain) == len(expected), entry["name"]
        assert all(relative_error([a], [b]) < 0.01 for a, b in zip(plain, expected)), entry["name"]


@pytest.mark.parametrize("entry", cases.shared_models(with_weights=False))
@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_real_graphs_convert_with_random_weights(entry, target, tmp_path):
    shapes = {name: tuple(shape) for name, shape in entry["inputs"].items()}
    symbol = mx.sym.load(str(SHARED / entry["symbol"]))
    files = save(tmp_path, symbol, cases.random_weights(symbol, **shapes))
    report = migrate(
        SHARED / entry["symbol"], files.params, tmp_path / "b", shapes=shapes, target=target
    )
    assert report["passed"] and report["size_ratio"] < 0.6 and report["worst_error"] > 0
    assert "weak evidence" in report["notes"][0]


def test_gpu_arithmetic_is_that_of_float16(tmp_path, kernel_set):
    symbol, weights = mlp(2)
    files = save(tmp_path, symbol, weights)
    convert(files)
    values = rounded(np.load(files.data), "float16")
    values = rounded(values @ rounded(weights["fc0_weight"], "float16").T, "float16")
    values = rounded(np.where(values > 0, values, values * np.float32(0.9)), "float16")
    expected = rounded(values @ rounded(weights["fc1_weight"], "float16").T, "float16")
    with mxamp.autocast("float16"):
        (actual,) = run_written(tmp_path, np.load(files.data))
    assert actual.dtype == np.float32
    assert (actual == expected).mean() > 0.97  # the order of summation flips a few roundings
    assert "_mxamp_round" not in Path(written(tmp_path / "out")[0]).read_text()


def test_no_model_is_written_if_nothing_meets_the_tolerance(tmp_path):
    files = save(tmp_path, *mlp())
    for path in written(tmp_path / "out"):
        Path(path).write_text("earlier")
    before = set(tmp_path.iterdir())
    report = convert(files, tolerance=1e-7)
    assert not report["passed"] and report["files"] == [] and report["worst_error"] > 1e-7
    assert set(tmp_path.iterdir()) == before
    assert {Path(path).read_text() for path in written(tmp_path / "out")} == {"earlier"}


def test_weights_are_still_halved_when_every_layer_overflows(tmp_path):
    report = convert(save(tmp_path, *mlp(2), data=normal(8, 32) * 1e6))
    assert report["passed"] and report["target"] == "cpu" and "Every layer" in report["notes"][0]
    assert set(stored_dtypes(tmp_path / "out").values()) == {"float16"}


def test_exclusions_hold_through_a_second_conversion(tmp_path):
    files = save(tmp_path, *mlp())
    assert kept(convert(files, exclude=["fc1", "fc3_weight"])).keys() == {"fc1", "fc3"}
    migrate(tmp_path / "out", output=tmp_path / "again", data=files.data)
    first, second = (Path(written(tmp_path / n)[0]).read_text() for n in ("out", "again"))
    assert json.loads(first) == json.loads(second)
    assert stored_dtypes(tmp_path / "again") == stored_dtypes(tmp_path / "out")
    with pytest.raises(ValueError, match=r"'fc01'.*the nearest are 'fc"):
        convert(files, exclude=["fc01"])


def test_embeddings_are_halved_and_token_numbers_are_not_rounded(tmp_path):
    symbol = mx.sym.Embedding(mx.sym.var("tokens"), input_dim=5000, output_dim=16, name="embed")
    symbol = mx.sym.RNN(
        symbol, state=mx.sym.zeros((1, 3, 8)), state_size=8, num_layers=1, mode="gru", name="rnn"
    )
    weights = cases.random_weights(symbol, tokens=(7, 3))
    weights["rnn_parameters"] = normal(*weights["rnn_parameters"].shape) / 4
    report = convert(save(tmp_path, symbol, weights), shapes={"tokens": (7, 3)})
    assert report["passed"] and not kept(report) and report["size_ratio"] < 0.55


@pytest.mark.parametrize("runner", ["mxamp", pytest.param("plain MXNet", marks=pytest.mark.slow)])
def test_bfloat16_weights_run_on_a_cpu(tmp_path, runner):
    symbol, weights = overflowing_weight(1, 2)
    files = save(tmp_path, symbol, weights)
    report = convert(files, dtype="bfloat16", tolerance=0.05)
    assert report["passed"] and report["target"] == "cpu" and not kept(report)
    data = np.load(files.data)
    expected = forward(
        symbol, {k: rounded(v, "bfloat16").astype("f") for k, v in weights.items()}, data=data
    )
    if runner == "mxamp":
        outputs = run_written(tmp_path, data)
    else:
        (outputs,) = cases.in_plain_mxnet((tmp_path / "out", files.data, True))
    assert relative_error(outputs, expected) < 1e-5
    with pytest.raises(ValueError, match="no bfloat16 operators on a GPU"):
        convert(files, dtype="bfloat16", target="gpu")


@pytest.mark.parametrize("length", [1200, pytest.param(4000, marks=pytest.mark.slow)])
def test_a_chain_deeper_than_the_recursion_limit(tmp_path, length):
    net, weights = mx.sym.var("data"), {}
    for i in range(length):
        if i % 100:
            net = mx.sym.negative(net, name=f"n{i}")
        else:
            net = mx.sym.FullyConnected(net, num_hidden=32, no_bias=True, name=f"fc{i}")
            weights[f"fc{i}_weight"] = np.eye(32, dtype="float32")
    files = save(tmp_path, net, weights)
    assert convert(files)["passed"]
    data = np.load(files.data)
    assert np.array_equal(run_written(tmp_path, data)[0], data)
    with mxamp.autocast("float16"):
        assert np.array_equal(run_written(tmp_path, data)[0], rounded(data, "float16"))


def test_the_result_does_not_depend_on_init_or_numpy_mode(tmp_path):
    files = save(tmp_path, *mlp())
    expected = convert(files)["worst_error"]
    mxamp.init("bfloat16")
    mx.npx.set_np()
    assert convert(files)["worst_error"] == expected
    assert mx.npx.is_np_array() and mx.npx.is_np_shape()


@pytest.mark.parametrize("target", ["gpu", "cpu"])
@pytest.mark.usefixtures("in_tmp_path")
def test_float64_is_refused(tmp_path, target):
    symbol, weights = mlp()
    save(tmp_path, symbol, {k: v.astype("float64") for k, v in weights.items()})
    with pytest.raises(ValueError, match="is float64"):
        convert_here(target=target)
    with pytest.raises(ValueError, match="is float64"):
        audit("model", data="model.npy", target=target)


@pytest.mark.parametrize("target", ["gpu", "cpu"])
@pytest.mark.usefixtures("in_tmp_path")
def test_converting_nothing_is_no_success(tmp_path, target):
    save(tmp_path, *mlp(2))
    report = convert_here(exclude=["fc0", "fc1"], target=target)
    assert "exclusions leave no layer" in report["verdict"]
    assert not report["passed"] and not list(tmp_path.glob("out*"))
    report = audit("model", data="model.npy", exclude=["fc0", "fc1"], target=target)
    assert not report["passed"] and report["verdict"].startswith("Nothing")


@pytest.mark.usefixtures("in_tmp_path")
def test_messages_say_what_to_do(tmp_path, capsys):
    symbol, weights = mlp()
    save(tmp_path, symbol, weights)
    with pytest.raises(ModelFileError, match=r"model-0003\.params"):
        migrate("model", "3", "out", data="model.npy")
    assert migrate("model", "model-0000.params", "out", data="model.npy")["passed"]
    with pytest.raises(ValueError, match="--shape data=SIZE"):
        convert_here(data=None)
    loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    with pytest.raises(ValueError, match=r"`label` of shape \(5,\)"):
        audit("model", data="model.npy", loss=loss, label=np.zeros(5))
    for target in ("gpu", "cpu"):
        main(f"convert model -o out --data model.npy --shape 1,32 --target {target}".split())
        text = capsys.readouterr().out
        assert "model-0000.params" in text and "'data' is ignored" in text
        assert ("on a GPU only" in text) == (target == "gpu")
    weights["fc0_weight"][0, 0] = 1e5
    with pytest.warns(UserWarning, match=r"mxamp\.migrate"):
        convert_model(symbol, *split_params(symbol, weights))
