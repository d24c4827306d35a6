"""`export_onnx` with `dtype="int8"`, judged on new data and by what the file holds."""

import mxamp
from mxamp.export.onnx.int8.rounding import balanced
from mxamp.report.text import as_text
from mxamp.report.verdicts import conversion_verdict

import mxnet as mx
import numpy as np
import onnx
import pytest
from checkpoint.cases import as_numpy, normal
from export.onnx_runs import run_onnx, worst_error
from mxnet.gluon import nn, rnn


def chain(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    net.initialize(mx.init.Xavier())
    return net


def convolutional():
    body = nn.Conv2D(16, 3), nn.BatchNorm(), nn.Activation("relu"), nn.MaxPool2D()
    return chain(*body, nn.Conv2D(32, 3, activation="relu"), nn.Dense(64))


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_cannot_saturate(path):
    weights = [onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer]
    largest = max(abs(x.astype(int)).max() for x in weights if x.dtype == "int8" and x.ndim > 1)
    assert largest > 60 and 2 * 255 * largest < 2**15


def test_random_input_cannot_set_the_ranges(tmp_path):
    net = convolutional()
    net(mx.nd.ones((1, 3, 12, 12)))
    with pytest.raises(ValueError, match="give real samples"):
        mxamp.export_onnx(net, tmp_path / "m.onnx", shapes=(1, 3, 12, 12), dtype="int8")
    assert not list(tmp_path.iterdir())


def test_convolutions_are_calibrated_on_half_of_the_samples(tmp_path):
    net, path, x = convolutional(), tmp_path / "m.onnx", normal(33, 3, 12, 12)
    report = mxamp.export_onnx(net, path, data=x, dtype="int8", report=tmp_path / "page.html")
    facts = report["int8"]
    assert report["passed"] and report["tolerance"] == 0.1 and report["float32_layers"] == []
    assert (facts["method"], facts["judged_samples"]) == ("static", 16)
    assert "calibrated on 17 others" in as_text(report) and "ms against" in report["verdict"]
    assert path.stat().st_size < 0.4 * facts["float32_bytes"]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "page.html"]
    assert [each.domain for each in onnx.load(path).opset_import] == [""]
    assert_cannot_saturate(path)
    new = normal(5, 3, 12, 12)
    assert 1e-3 < worst_error(run_onnx(path, new), as_numpy(net(mx.nd.array(new)))) < 0.06
    for milliseconds, words in ((2.0, "is no faster than"), (0.5, "is 4.0 times as fast as")):
        facts.update(milliseconds=milliseconds, float32_milliseconds=2.0)
        assert words in conversion_verdict(report)


def test_rounding_errors_cancel_in_each_filter_and_keep_its_scale():
    weight = normal(8, 20, 3, 3)
    weight[0] = 0
    steps = abs(weight[1:]).max(axis=(1, 2, 3), keepdims=True) / 64
    rounded = balanced(weight, 64)
    errors, grid = (rounded - weight)[1:] / steps, rounded[1:] / steps
    assert not rounded[0].any() and abs(grid - grid.round()).max() < 1e-4
    assert (abs(grid).max(axis=(1, 2, 3)).round() == 64).all() and abs(errors).max() < 1
    assert abs(errors.sum(axis=(1, 2, 3))).max() < 0.501 and abs(errors.sum(axis=(2, 3))).max() < 1


def test_a_held_out_sample_can_fail_the_file(tmp_path):
    net, x = convolutional(), normal(16, 3, 12, 12)
    x[1] *= 20  # past the calibrated range
    report = mxamp.export_onnx(net, tmp_path / "m.onnx", data=x, dtype="int8")
    assert "No conversion to int8 meets" in report["verdict"] and not list(tmp_path.iterdir())


def test_too_few_samples_to_hold_back_are_mentioned(tmp_path):
    report = mxamp.export_onnx(
        convolutional(), tmp_path / "m", data=normal(4, 3, 12, 12), dtype="int8"
    )
    assert not report["int8"]["is_held_out"] and "too few to hold any back" in as_text(report)


def test_a_sequence_model_is_quantized_dynamically_but_for_its_exclusions(tmp_path):
    layers = nn.Embedding(50, 32), rnn.LSTM(32, layout="NTC"), nn.Dense(32, flatten=False)
    net, path = chain(*layers[::2], nn.Dense(32, flatten=False), nn.Dense(32)), tmp_path / "m"
    ids = np.random.randint(0, 50, (8, 5)).astype("float32")
    report = mxamp.export_onnx(net, path, data=ids, dtype="int8", exclude=[net[2]])
    assert report["passed"] and report["int8"]["method"] == "dynamic"
    assert [operators(path).count(op) for op in ("MatMulInteger", "MatMul")] == [2, 1]
    assert_cannot_saturate(path)
    layers[1].initialize(mx.init.Uniform(0.2))
    assert mxamp.export_onnx(layers[1], path, data=normal(8, 5, 16), dtype="int8")["passed"]
    assert "DynamicQuantizeLSTM" in operators(path)
    assert_cannot_saturate(path)


def test_the_layer_that_reads_an_outlier_stays_in_float32(tmp_path):
    net, path = chain(*(nn.Dense(32, in_units=32) for _ in range(5))), tmp_path / "m"
    net[1].bias.data()[0] = 1000
    net[2].weight.data()[:, 0] = 0
    report = mxamp.export_onnx(net, path, data=normal(16, 32), dtype="int8")
    assert [each["name"] for each in report["float32_layers"]] == [f"{net[2].name}_fwd"]
    new = normal(5, 32)
    assert worst_error(run_onnx(path, new), as_numpy(net(mx.nd.array(new)))) < 0.06
    assert operators(path).count("MatMulInteger") == 4


def test_what_comes_before_a_selection_is_judged_in_int8(tmp_path):
    net = convolutional()
    net.add(nn.HybridLambda(lambda F, x: x.argmax(1)))
    report = mxamp.export_onnx(net, tmp_path / "m", data=normal(16, 3, 12, 12), dtype="int8")
    assert report["passed"] and report["worst_error"] > 1e-3


def test_a_float16_file_keeps_the_momentum_and_says_how_to_get_int8(tmp_path):
    net = chain(nn.Conv2D(4, 3), nn.BatchNorm(momentum=0.75))
    report = mxamp.export_onnx(net, tmp_path / "m", data=normal(2, 3, 5, 5))
    (norm,) = (x for x in onnx.load(tmp_path / "m").graph.node if x.op_type == "BatchNormalization")
    assert onnx.helper.get_node_attr_value(norm, "momentum") == 0.75
    assert any("--dtype int8" in note for note in report["notes"])
