"""Models of GluonCV and GluonNLP, with random weights, agree in onnxruntime and OpenCV."""

import mxamp

import mxnet as mx
import numpy as np
import onnx
import pytest
from checkpoint.cases import SHARED, as_numpy, normal, shared_models
from ecosystem.recipes import recipes
from export.onnx_runs import run_onnx, worst_error

pytestmark = pytest.mark.ecosystem
OPTIONS = [{"dtype": "float32"}, {}, {"target": "gpu"}]


def vision_model(name, images, **settings):
    from gluoncv import model_zoo

    net = model_zoo.get_model(name, pretrained_base=False, **settings)
    if name.startswith("faster_rcnn"):  # its head takes minutes for the usual 300 regions
        net._rpn_test_post_nms = net.rpn._test_post_nms = 12
    net.initialize()
    net(mx.nd.array(images))
    for param in net.collect_params(".*_var$").values():
        param.data()[:] = 1  # SSD draws some variances at random, and so below zero
    return net


def exported(net, path, data, options):
    report = recipes().export_detector(net, data, path, **options)
    assert report["passed"], report["verdict"]
    assert "dtype" in options or report["size_ratio"] < 0.6
    return report


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("ssd_512_resnet18_v1_voc", 2),
        ("yolo3_mobilenet0.25_voc", 2),
        ("faster_rcnn_resnet50_v1b_voc", 1),
    ],
)
def test_a_detector(name, batch, options, tmp_path, monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)  # for GluonCV's anchors
    images = normal(batch, 3, 128, 128)
    net = vision_model(name, images)
    exported(net, tmp_path / "model.onnx", images, options)
    _, expected, _ = as_numpy(net(mx.nd.array(images)))
    _, scores, _ = run_onnx(tmp_path / "model.onnx", images)
    assert scores.shape == expected.shape and expected.max() > 0
    np.testing.assert_allclose(scores.max(1), expected.max(1), rtol=0.01)


def test_mask_rcnn_with_a_feature_pyramid(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)
    images = normal(1, 3, 128, 128)
    settings = {"rcnn_max_dets": 20, "rpn_test_pre_nms": 300, "rpn_test_post_nms": 50}
    net = vision_model("mask_rcnn_fpn_resnet18_v1b_coco", images, **settings)
    for options in OPTIONS[:2]:
        report = exported(net, tmp_path / "model.onnx", images, options)
        _, scores, _, masks = run_onnx(tmp_path / "model.onnx", images)
        assert len(report["outputs"]) == 4 and scores.max() > 0 and np.isfinite(masks).all()


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_a_deformable_centernet(options, tmp_path):
    images = normal(2, 3, 128, 128)
    net = vision_model("center_net_resnet18_v1b_dcnv2_voc", images)
    # As the model starts, its offsets are zeros and its scores are all 1.
    offsets = net.collect_params(".*offset_weight").values()
    net.collect_params(".*weight").setattr("init", None)
    net.collect_params(".*weight").initialize(
        mx.init.Xavier("gaussian", "in", 1.5), force_reinit=True
    )
    exported(net, tmp_path / "model.onnx", images, options)
    _, expected, _ = as_numpy(net(mx.nd.array(images[:1])))
    _, scores, _ = run_onnx(tmp_path / "model.onnx", images[:1])
    assert all(param.data().abs().max() > 0 for param in offsets) and offsets
    assert expected.std() > 1e-3 and worst_error([scores], [expected]) < 0.01


def in_opencv(path, images):
    outputs = [each.name for each in onnx.load(path).graph.output]
    return list(recipes().in_opencv(str(path), images, outputs))


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "resnet18_v2",
        "mobilenetv2_0.25",
        "mobilenetv3_small",
        "squeezenet1.1",
        "se_resnet18_v1",
        "shufflenet_v2",
    ],
)
def test_a_classifier_runs_in_opencv(name, options, tmp_path):
    from gluoncv import model_zoo

    net, images = model_zoo.get_model(name), normal(2, 3, 224, 224)
    net.initialize(mx.init.Xavier(magnitude=4), force_reinit=True)
    # OpenCV cannot follow these two through a picture whose size it does not know.
    fixed_size = name in ("se_resnet18_v1", "shufflenet_v2")
    exported(net, tmp_path / "model.onnx", images[:1], {**options, "fixed_size": fixed_size})
    for x in (images[:1], images):
        assert (
            worst_error(in_opencv(tmp_path / "model.onnx", x), as_numpy(net(mx.nd.array(x)))) < 0.01
        )


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
@pytest.mark.parametrize("entry", shared_models(with_weights=True))
def test_a_public_checkpoint_runs_in_opencv(entry, options, tmp_path):
    path, images = tmp_path / "model.onnx", np.load(SHARED / entry["sample"])
    report = mxamp.export_onnx(
        SHARED / entry["symbol"], SHARED / entry["params"], path, data=images, **options
    )
    assert report["passed"], report["verdict"]
    assert worst_error(in_opencv(path, images), run_onnx(path, images)) < 1e-3


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_a_face_model_with_prelu_and_upsampling_runs_in_opencv(options, tmp_path):
    nn = mx.gluon.nn
    net, images = nn.HybridSequential(), normal(2, 3, 24, 24)
    net.add(nn.Conv2D(32, 3, 2, 1), nn.BatchNorm(), nn.PReLU(in_channels=32))
    net.add(nn.HybridLambda(lambda F, x: F.UpSampling(x, scale=2, sample_type="nearest")))
    net.add(nn.Conv2D(32, 3, 2, groups=32), nn.PReLU(in_channels=32), nn.Dense(64))
    net.add(nn.HybridLambda(lambda F, x: F.L2Normalization(x)))
    net.initialize(mx.init.Xavier())
    exported(net, tmp_path / "model.onnx", images, options)
    assert (
        worst_error(in_opencv(tmp_path / "model.onnx", images), as_numpy(net(mx.nd.array(images))))
        < 0.01
    )


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_deeplab(options, tmp_path):
    images = normal(2, 3, 64, 64)
    net = vision_model("deeplab_resnet50_ade", images, crop_size=64)
    exported(net, tmp_path / "model.onnx", images, options)
    expected = as_numpy(net(mx.nd.array(images[:1])))
    assert worst_error(run_onnx(tmp_path / "model.onnx", images[:1]), expected) < 0.01


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_bert(options, tmp_path):
    from gluonnlp import model

    def batch(size, length):
        words = np.random.randint(0, 5000, (size, length))
        return [x.astype("float32") for x in (words, words % 2, length - np.arange(size))]

    sizes = {"num_layers": 2, "units": 64, "hidden_size": 128, "num_heads": 4, "max_length": 32}
    heads = {"use_decoder": False, "use_classifier": False}
    net = model.BERTModel(model.BERTEncoder(**sizes), 5000, 2, 64, 64, **heads)
    net.initialize(mx.init.Normal(0.05))
    report = exported(net, tmp_path / "model.onnx", batch(2, 12), options)
    assert report["onnx"]["inputs"][0]["shape"] == ["batch", "length"]
    other = batch(3, 20)
    expected = as_numpy(net(*map(mx.nd.array, other)))
    assert worst_error(run_onnx(tmp_path / "model.onnx", *other), expected) < 0.01


@pytest.mark.parametrize("entry", shared_models(with_weights=True))
def test_a_public_checkpoint_in_int8_is_right_or_refused(entry, tmp_path):
    files, x = (
        [SHARED / entry[key] for key in ("symbol", "params")],
        np.load(SHARED / entry["sample"]),
    )
    report = mxamp.export_onnx(*files, tmp_path / "m", data=x, dtype="int8")
    assert report["passed"] == (tmp_path / "m").exists() and (
        report["passed"] or "face" in entry["name"]
    )
    if report["passed"]:
        expected = as_numpy(mxamp.load_model(*files)(x))
        assert worst_error(run_onnx(tmp_path / "m", x), expected) < 0.1
