import json
import os
from pathlib import Path

import mxamp
from mxamp import AmpError
from mxamp.migration import load_model, migrate

import mxnet as mx
import numpy as np
import pytest
from migration import cases
from migration.cases import SHARED, forward, mlp, normal, save, stored_dtypes, written
from support import relative_error, rounded


def convert(files, **options):
    options.setdefault("data", None if "shapes" in options else files.data)
    return migrate(files.symbol, files.params, files.symbol.parent / "out", **options)


def kept(report):
    return {layer["name"]: layer["cause"] for layer in report["float32_layers"]}


def run_written(folder, data):
    outputs = load_model(*written(folder / "out"))(mx.nd.array(data))
    return [each.asnumpy() for each in (outputs if isinstance(outputs, list) else [outputs])]


@pytest.mark.parametrize("entry", cases.shared_models(with_weights=True))
def test_real_models_convert_for_both_targets(entry, tmp_path, monkeypatch):
    if entry["name"] == "lffd-plate":  # MXNet's MKLDNN fusion gets even the original wrong
        monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", "NONE")
    symbol, params, sample = (SHARED / entry[key] for key in ("symbol", "params", "sample"))
    original, data = mx.sym.load(str(symbol)), np.load(sample)
    weights = {k.split(":")[-1]: v.asnumpy() for k, v in mx.nd.load(str(params)).items()}
    expected = forward(original, weights, data=data)
    for target in ("gpu", "cpu"):
        report = migrate(symbol, params, tmp_path / target, data=sample, target=target)
        assert report["passed"] and not report["float32_layers"] and not report["random_input"]
        sizes = [os.path.getsize(path) for path in written(tmp_path / target)]
        assert sum(sizes) <= 0.55 * (symbol.stat().st_size + params.stat().st_size)
        assert sizes[1] <= 0.55 * params.stat().st_size
        new = mx.sym.load(written(tmp_path / target)[0])
        assert new.list_inputs() == original.list_inputs()
        assert new.list_outputs() == original.list_outputs()
        outputs = load_model(*written(tmp_path / target))(mx.nd.array(data))
        outputs = outputs if isinstance(outputs, list) else [outputs]
        for output, want, claim in zip(outputs, expected, report["outputs"]):
            error = relative_error([output.asnumpy()], [want])
            assert 0 < error < 0.01
            assert claim["error"] == pytest.approx(error, rel=0.05)
    _, plain = cases.in_plain_mxnet(
        (tmp_path / "gpu", sample, False), (tmp_path / "cpu", sample, True)
    )
    assert len(plain) == len(expected)
    assert all(relative_error([a], [b]) < 0.01 for a, b in zip(plain, expected))


@pytest.mark.parametrize("entry", cases.shared_models(with_weights=False))
@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_real_graphs_convert_with_random_weights(entry, target, tmp_path):
    shapes = {name: tuple(shape) for name, shape in entry["inputs"].items()}
    symbol = mx.sym.load(str(SHARED / entry["symbol"]))
    files = save(tmp_path, symbol, cases.random_weights(symbol, **shapes))
    report = migrate(
        SHARED / entry["symbol"], files.params, tmp_path / "b", shapes=shapes, target=target
    )
    assert report["passed"] and not report["float32_layers"] and report["worst_error"] > 0
    assert "weak evidence" in report["notes"][0]


def test_gpu_arithmetic_is_that_of_float16(tmp_path, kernel_set):
    symbol, weights = mlp(2)
    files = save(tmp_path, symbol, weights)
    convert(files)
    values = rounded(np.load(files.data), "float16")
    values = rounded(values @ rounded(weights["fc0_weight"], "float16").T, "float16")
    values = rounded(np.where(values > 0, values, values * np.float32(0.9)), "float16")
    expected = rounded(values @ rounded(weights["fc1_weight"], "float16").T, "float16")
    (actual,) = run_written(tmp_path, np.load(files.data))
    assert actual.dtype == np.float32
    assert (actual == expected).mean() > 0.97  # the order of summation flips a few roundings
    assert "_mxamp_round" not in Path(written(tmp_path / "out")[0]).read_text()


def overflowing_weight(layer, depth):
    symbol, weights = mlp(depth)
    weights[f"fc{layer}_weight"][0, 0] = 1e5
    weights[f"fc{layer - 1}_weight"][0] *= 1e-3
    return symbol, weights


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_a_weight_that_overflows_stays_float32(tmp_path, target):
    symbol, weights = overflowing_weight(2, 4)
    files = save(tmp_path, symbol, weights)
    report = convert(files, target=target)
    assert kept(report) == {"fc2": "weight_overflow"} and report["runs"] == 1
    assert "fc2_weight reaches 100000" in report["float32_layers"][0]["reason"]
    dtypes = stored_dtypes(tmp_path / "out")
    assert (dtypes["fc2_weight"], dtypes["fc1_weight"]) == ("float32", "float16")
    data = np.load(files.data)
    assert relative_error(run_written(tmp_path, data), forward(symbol, weights, data=data)) < 0.01


@pytest.mark.parametrize("layer", [0, 6, 14])
def test_an_activation_that_overflows(tmp_path, layer):
    symbol, weights = mlp(16)
    weights[f"fc{layer}_weight"] *= 6e4
    weights[f"fc{layer + 1}_weight"] /= 6e4
    files = save(tmp_path, symbol, weights)
    report = convert(files)
    assert kept(report) == {f"fc{i}": "activation_overflow" for i in (layer, layer + 1)}
    assert report["runs"] == 2
    data = np.load(files.data)
    assert relative_error(run_written(tmp_path, data), forward(symbol, weights, data=data)) < 0.01


def test_a_running_variance_that_overflows(tmp_path):
    symbol, weights = mlp(2)
    symbol = mx.sym.BatchNorm(symbol, name="bn")
    weights = {**cases.random_weights(symbol, data=(1, 32)), **weights}
    weights["fc1_weight"] *= 360
    weights["bn_moving_var"][:] = 130243
    files = save(tmp_path, symbol, weights)
    report = convert(files)
    assert report["passed"] and not kept(report)
    assert (mx.nd.load(written(tmp_path / "out")[1])["aux:bn_moving_var"].asnumpy() == 130243).all()
    data = np.load(files.data)
    assert relative_error(run_written(tmp_path, data), forward(symbol, weights, data=data)) < 0.01


def test_weights_that_flush_to_zero(tmp_path):
    symbol, weights = mlp(16)
    weights["fc9_weight"] *= 1e-7
    weights["fc8_weight"] *= 1e4
    weights["fc10_weight"] *= 1e3
    report = convert(save(tmp_path, symbol, weights))
    assert kept(report) == {"fc9": "underflow"} and report["runs"] <= 3


def cancelling(depth, culprits):
    """Each culprit adds 300, which a float32 operator takes off again: only its digits are lost."""
    net, weights = mx.sym.var("data"), mlp(depth)[1]
    for i in range(depth):
        net = mx.sym.FullyConnected(net, num_hidden=32, name=f"fc{i}")
        if i in culprits:
            weights[f"fc{i}_bias"] += 300
            net = net - 300
    return net, weights


@pytest.mark.parametrize(
    ("depth", "culprits"), [(16, [0]), (16, [5]), (16, [15]), (64, [7, 50]), (64, [3, 30, 31])]
)
def test_layers_that_no_range_gives_away_are_found_in_few_runs(tmp_path, depth, culprits):
    report = convert(save(tmp_path, *cancelling(depth, culprits)))
    assert kept(report) == {f"fc{i}": "sensitive" for i in culprits}
    assert report["passed"] and report["runs"] <= 0.4 * depth


def test_error_that_adds_up_over_all_layers(tmp_path):
    files = save(tmp_path, *mlp(32))
    tolerance = 0.7 * convert(files)["worst_error"]
    report = convert(files, tolerance=tolerance)
    assert report["passed"] and report["worst_error"] <= tolerance
    assert 0 < len(kept(report)) < 26 and report["runs"] <= 16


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
    with pytest.raises(ValueError, match=r"'fc01'.*did you mean 'fc"):
        convert(files, exclude=["fc01"])


def detector():
    symbol, weights = mlp(2, 600)
    rows = mx.sym.reshape(symbol, shape=(0, 100, 6))
    scores = mx.sym.sigmoid(mx.sym.slice_axis(rows, axis=2, begin=0, end=1) / 50)
    corner = mx.sym.slice_axis(rows, axis=2, begin=1, end=3) * 100
    boxes = mx.sym.concat(scores, corner, corner + 30, dim=2)
    return mx.sym.contrib.box_nms(boxes, score_index=0, coord_start=1, name="nms"), weights


def test_detections_that_change_places_are_no_error(tmp_path):
    report = convert(save(tmp_path, *detector(), data=normal(16, 600)))
    (output,) = report["outputs"]
    assert output["relative_l2"] > 0.01  # what a plain comparison would have said
    assert output["error"] < 0.002 and output["selection_agreement"] > 0.98
    assert output["selected_by"] == ["nms"] and report["passed"] and not kept(report)


def test_a_broken_detector_is_still_caught(tmp_path):
    symbol, weights = detector()
    weights["fc0_weight"] *= 1e-6
    weights["fc1_weight"] *= 1e5
    assert "fc0" in kept(convert(save(tmp_path, symbol, weights, data=normal(4, 600) * 10)))


def test_layers_after_region_proposals(tmp_path):
    features = mx.sym.Convolution(
        mx.sym.var("data"), kernel=(16, 16), stride=(16, 16), num_filter=8
    )
    scores, deltas = (mx.sym.Convolution(features, kernel=(1, 1), num_filter=n) for n in (2, 4))
    anchors = {"scales": (2,), "ratios": (1,), "rpn_post_nms_top_n": 20, "rpn_min_size": 2}
    regions = mx.sym.contrib.Proposal(
        mx.sym.softmax(scores, axis=1), deltas / 4, mx.sym.var("im_info"), name="rois", **anchors
    )
    pooled = mx.sym.ROIPooling(features, regions, pooled_size=(2, 2), spatial_scale=1 / 16)
    symbol = mx.sym.Group([regions, mx.sym.FullyConnected(pooled, num_hidden=3, name="head")])
    weights = cases.random_weights(symbol, data=(1, 3, 128, 128), im_info=(1, 3))
    weights["head_weight"] *= 1e-7
    weights["head_bias"] *= 0
    data = {"data": normal(3, 3, 128, 128), "im_info": np.tile([128, 128, 1], (3, 1))}
    report = convert(save(tmp_path, symbol, weights), data=data)
    assert report["passed"] and kept(report) == {"head": "underflow"}
    assert report["outputs"][0]["selection_agreement"] > 0.9


def test_class_numbers_and_what_follows_them(tmp_path):
    symbol, weights = mlp(2)
    picked = mx.sym.one_hot(mx.sym.argmax(symbol, axis=1, name="best"), depth=32)
    after = mx.sym.FullyConnected(picked, num_hidden=32, no_bias=True, name="after")
    weights["after_weight"] = normal(32, 32) * 1e-8
    report = convert(save(tmp_path, after, weights, data=normal(4000, 32)))
    assert kept(report) == {"after": "underflow"}
    assert 0.99 < report["outputs"][0]["selection_agreement"] < 1


def test_top1_agreement_is_counted_over_all_batches(tmp_path):
    symbol, weights = mlp(2)
    symbol = mx.sym.SoftmaxOutput(symbol, name="softmax")
    data = normal(40000, 32)  # more than one run takes
    report = convert(save(tmp_path, symbol, weights, data=data))
    (expected,), (actual,) = forward(symbol, weights, data=data), run_written(tmp_path, data)
    share = (expected.argmax(1) == actual.argmax(1)).mean()
    assert share < 1 and report["outputs"][0]["top1_agreement"] == pytest.approx(share, abs=1e-4)
    assert report["samples"] == 40000


def test_embeddings_are_halved_and_token_numbers_are_not_rounded(tmp_path):
    symbol = mx.sym.Embedding(mx.sym.var("tokens"), input_dim=5000, output_dim=16, name="embed")
    symbol = mx.sym.RNN(
        symbol, state=mx.sym.zeros((1, 3, 8)), state_size=8, num_layers=1, mode="gru", name="rnn"
    )
    weights = cases.random_weights(symbol, tokens=(7, 3))
    weights["rnn_parameters"] = normal(*weights["rnn_parameters"].shape) / 4
    report = convert(save(tmp_path, symbol, weights), shapes={"tokens": (7, 3)})
    assert report["passed"] and not kept(report) and report["size_ratio"] < 0.55


def test_bfloat16_runs_in_plain_mxnet(tmp_path):
    symbol, weights = overflowing_weight(1, 2)
    files = save(tmp_path, symbol, weights)
    report = convert(files, dtype="bfloat16")
    assert report["passed"] and report["target"] == "cpu" and not kept(report)
    data = np.load(files.data)
    expected = forward(
        symbol, {k: rounded(v, "bfloat16").astype("f") for k, v in weights.items()}, data=data
    )
    (plain,) = cases.in_plain_mxnet((tmp_path / "out", files.data, True))
    assert relative_error(plain, expected) < 1e-5
    assert relative_error(run_written(tmp_path, data), expected) < 1e-5
    with pytest.raises(ValueError, match="no bfloat16 operators on a GPU"):
        convert(files, dtype="bfloat16", target="gpu")


def test_a_chain_of_ten_thousand_nodes(tmp_path):
    net, weights = mx.sym.var("data"), {}
    for i in range(10_000):
        if i % 100:
            net = mx.sym.negative(net, name=f"n{i}")
        else:
            net = mx.sym.FullyConnected(net, num_hidden=32, no_bias=True, name=f"fc{i}")
            weights[f"fc{i}_weight"] = np.eye(32, dtype="float32")
    files = save(tmp_path, net, weights)
    assert convert(files)["passed"]
    data = np.load(files.data)
    assert np.array_equal(run_written(tmp_path, data)[0], rounded(data, "float16"))


def test_inputs_are_never_overwritten(tmp_path):
    files = save(tmp_path, *mlp())
    before = [path.read_bytes() for path in files]
    (tmp_path / "link-symbol.json").symlink_to(files.symbol)
    for output, report in [("model", None), ("link", None), ("out", files.data)]:
        with pytest.raises(ValueError, match="would overwrite an input"):
            migrate(files.symbol, files.params, tmp_path / output, data=files.data, report=report)
    assert [path.read_bytes() for path in files] == before


def test_an_original_that_gives_nan_proves_nothing(tmp_path):
    symbol, weights = mlp(2)
    weights["fc0_bias"][0] = np.nan
    with pytest.raises(AmpError, match="original model's output 'fc1_output' is NaN"):
        convert(save(tmp_path, symbol, weights))


def test_the_result_does_not_depend_on_init_or_numpy_mode(tmp_path):
    files = save(tmp_path, *mlp())
    expected = convert(files)["worst_error"]
    mxamp.init("bfloat16")
    mx.npx.set_np()
    assert convert(files)["worst_error"] == expected
    assert mx.npx.is_np_array() and mx.npx.is_np_shape()


@pytest.mark.parametrize("spelling", ["True", "true", "1"])
def test_scores_by_channel_are_recognised_however_true_is_spelt(tmp_path, spelling, kernel_set):
    scores = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=3, name="conv")
    symbol = mx.sym.SoftmaxOutput(scores, multi_output=spelling, name="softmax")
    weights, data = cases.random_weights(scores, data=(1, 2, 4, 1)), normal(8, 2, 4, 1)
    report = convert(save(tmp_path, symbol, weights, data=data))
    assert report["outputs"][0]["top1_agreement"] > 0.9
