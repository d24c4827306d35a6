"""What counts as an error in an output, and what only gets a note."""

from mxamp import AmpError, autocast

import mxnet as mx
import numpy as np
import pytest
from checkpoint import cases
from checkpoint.cases import (
    convert,
    convert_here,
    forward,
    kept,
    mlp,
    normal,
    random_weights,
    run_written,
    save,
)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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
    (expected,) = forward(symbol, weights, data=data)
    with autocast("float16"):
        (actual,) = run_written(tmp_path, data)
    share = (expected.argmax(1) == actual.argmax(1)).mean()
    assert share < 1 and report["outputs"][0]["top1_agreement"] == pytest.approx(share, abs=1e-4)
    assert report["samples"] == 40000


@pytest.mark.parametrize("spelling", ["True", "true", "1"])
def test_scores_by_channel_are_recognised_however_true_is_spelt(tmp_path, spelling, kernel_set):
    scores = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=3, name="conv")
    symbol = mx.sym.SoftmaxOutput(scores, multi_output=spelling, name="softmax")
    weights, data = cases.random_weights(scores, data=(1, 2, 4, 1)), normal(8, 2, 4, 1)
    report = convert(save(tmp_path, symbol, weights, data=data))
    assert report["outputs"][0]["top1_agreement"] > 0.9


def test_an_original_that_gives_nan_is_refused(tmp_path):
    symbol, weights = mlp(2)
    weights["fc0_bias"][0] = np.nan
    with pytest.raises(AmpError, match="original model's output 'fc1_output' is NaN"):
        convert(save(tmp_path, symbol, weights))


@pytest.mark.parametrize(
    ("token", "fault"), [(9, None), (10, "outside 0 to 9"), (-1, "outside"), (0.5, "not whole")]
)
@pytest.mark.usefixtures("in_tmp_path")
def test_bad_token_ids_get_a_note(tmp_path, token, fault):
    ids = mx.sym.slice_axis(mx.sym.var("data"), axis=1, begin=0, end=1)
    symbol = mx.sym.Embedding(ids, input_dim=10, output_dim=32, name="emb")
    data = np.array([[1, 77.5], [token, -3]])  # the second column holds no ids
    save(tmp_path, symbol, random_weights(symbol, data=(2, 2)), data)
    assert [fault in note for note in convert_here()["notes"]] == [True] * bool(fault)


@pytest.mark.parametrize(("step", "is_low"), [(1e-6, True), (0.1, False)])
@pytest.mark.usefixtures("in_tmp_path")
def test_near_ties_that_change_places_get_a_note(tmp_path, step, is_low):
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, no_bias=True, name="fc")
    weights = {"fc_weight": np.float32([[1], [1 + step], [0]])}
    save(tmp_path, mx.sym.argmax(scores, axis=1), weights, np.arange(1.0, 5)[:, None])
    report = convert_here()
    assert report["passed"] and any("Only 0.0%" in note for note in report["notes"]) == is_low
