"""Models of GluonCV, GluonNLP and GluonTS go to PyTorch, and train there as they do in MXNet."""

import re

import mxamp

import mxnet as mx
import numpy as np
import pytest
from checkpoint.cases import SHARED, normal, random_weights, save, shared_models
from ecosystem.recipes import recipes
from ecosystem.test_export import vision_model
from export.torch_runs import assert_passes_ruff, exported, in_torch, needs_torch
from mxnet import gluon
from mxnet.gluon import nn

pytestmark = [pytest.mark.ecosystem, needs_torch]
STEPS, BATCH = 50, 16


def bert(dropout):
    from gluonnlp import model

    sizes = {"num_layers": 2, "units": 32, "hidden_size": 64, "num_heads": 4, "max_length": 32}
    heads = {"use_decoder": False, "use_classifier": False}
    return model.BERTModel(model.BERTEncoder(**sizes, dropout=dropout), 50, 2, 32, 32, **heads)


def sentences(count, length=12):
    words = np.random.randint(0, 50, (count, length))
    return [np.float32(x) for x in (words, words % 2, length - np.arange(count) % 5)]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((x, 64) for x in ("resnet18_v2", "mobilenetv2_0.25", "mobilenetv3_small", "alexnet")),
        *((x, 64) for x in ("se_resnet18_v1", "resnest14", "resnext50_32x4d", "shufflenet_v2")),
        ("squeezenet1.1", 224),
    ],
)
def test_a_classifier(name, size, tmp_path):
    from gluoncv import model_zoo

    net = model_zoo.get_model(name)
    net.initialize(mx.init.Xavier(magnitude=4), force_reinit=True)
    exported(net, tmp_path, normal(2, 3, size, size))
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize("name", ["deeplab_resnet50_ade", "psp_resnet50_ade", "fcn_resnet50_ade"])
def test_a_segmenter(name, tmp_path):
    images = normal(2, 3, 64, 64)
    exported(vision_model(name, images, crop_size=64), tmp_path, images)
    assert_passes_ruff(tmp_path)


@pytest.mark.parametrize(
    "name", ["ssd_512_resnet18_v1_voc", "yolo3_mobilenet0.25_voc", "faster_rcnn_resnet50_v1b_voc"]
)
def test_a_detector_up_to_where_its_refusal_says(name, tmp_path, monkeypatch):
    monkeypatch.setattr(np, "float", float, raising=False)  # for GluonCV's anchors
    images = normal(1 + ("rcnn" not in name), 3, 128, 128)
    net = vision_model(name, images)
    net.hybridize()  # so that its layers keep their names from one export to the next
    net(mx.nd.array(images))
    with pytest.raises(ValueError, match="box_nms") as refusal:
        mxamp.export_torch(net, tmp_path, data=images)
    exported(net, tmp_path, images, until=re.findall(r"--until (\S+)", str(refusal.value)))
    assert_passes_ruff(tmp_path)


def test_bert(tmp_path):
    net = bert(0.1)
    net.initialize(mx.init.Normal(0.05))
    report, source = exported(net, tmp_path, sentences(3))
    assert report["torch"]["inputs"][0]["shape"] == ["batch", "length"]
    assert source.count("= BERTEncoderCell(") == 2 and "self.query_weight" in source
    assert_passes_ruff(tmp_path)


def test_deepar_with_its_loss_and_as_a_sampler(tmp_path):
    from gluonts.dataset.common import ListDataset
    from gluonts.mx import DeepAREstimator
    from gluonts.mx.util import get_hybrid_forward_input_names

    estimator = DeepAREstimator("D", 6, num_cells=16, batch_size=8)
    targets = [np.random.poisson(size, 150) for size in (3, 20, 90)]
    series = ListDataset([{"start": "2020-01-01", "target": x} for x in targets], "D")
    transformed = estimator.create_transformation().apply(series)
    batch = next(iter(estimator.create_training_data_loader(transformed)))
    net = estimator.create_training_network()
    net.initialize(mx.init.Xavier())
    exported(net, tmp_path, [batch[name] for name in get_hybrid_forward_input_names(type(net))])
    assert_passes_ruff(tmp_path)
    predictor = estimator.create_predictor(estimator.create_transformation(), net)
    inputs = recipes().inputs_of(predictor, series, 3)
    report, _ = exported(predictor.prediction_net, tmp_path / "sampler", inputs)
    assert report["torch"]["draws"]


class Classifier(gluon.HybridBlock):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.scores = encoder, nn.Dense(4)

    def hybrid_forward(self, F, *inputs):
        return self.scores(self.encoder(*inputs)[1])


def task(kind):
    """A network without Dropout, whose draws would differ, and data that it can learn."""
    from gluoncv import model_zoo

    count = STEPS * BATCH
    labels, words = np.random.randint(0, 4, count), sentences(count)
    words[0][:, :6] = labels[:, None]
    if kind == "convolutional":
        images = normal(count, 3, 16, 16) + 0.5 * normal(4, 3, 1, 1)[labels]
        return model_zoo.get_model("cifar_resnet20_v1", classes=4), [images], labels, 0.002
    if kind == "attention":
        return Classifier(bert(0.0)), words, labels, 0.01
    net = nn.HybridSequential()
    net.add(nn.Embedding(50, 16), gluon.rnn.LSTM(16, 2, "NTC", bidirectional=True), nn.Dense(4))
    return net, words[:1], labels, 0.3


@pytest.mark.parametrize("kind", ["convolutional", "recurrent", "attention"])
def test_fine_tuning_from_one_file_gives_the_same_losses(kind, tmp_path):
    net, inputs, labels, rate = task(kind)
    net.initialize(mx.init.Uniform(0.2))
    first = [mx.nd.array(each[:BATCH]) for each in inputs]
    net(*first)
    net.hybridize()
    net(*first)
    net.export(str(tmp_path / "m"))
    report, _ = exported(tmp_path / "m", tmp_path, first)
    names = [each["name"] for each in report["torch"]["inputs"]]
    stock = gluon.SymbolBlock.imports(
        f"{tmp_path}/m-symbol.json", names, f"{tmp_path}/m-0000.params"
    )
    trainer = gluon.Trainer(stock.collect_params(), "sgd", {"learning_rate": rate, "momentum": 0.9})
    expected = []
    for start in range(0, STEPS * BATCH, BATCH):
        *x, y = (mx.nd.array(each[start : start + BATCH]) for each in (*inputs, labels))
        with mx.autograd.record():
            loss = gluon.loss.SoftmaxCELoss()(stock(*x), y).mean()
        loss.backward()
        trainer.step(1)
        expected.append(loss.asscalar())
    code = f"""
        optimizer, result = torch.optim.SGD(net.train().parameters(), {rate}, 0.9), []
        for *x, y in zip(*(each.split({BATCH}) for each in given)):
            loss = torch.nn.functional.cross_entropy(net(*x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            result.append(loss.item())
    """
    found = in_torch(tmp_path, code, *inputs, labels)
    difference = np.abs(np.subtract(found, expected)).max()
    print(f"{kind}: from {expected[0]:.3f} to {expected[-1]:.3f}, differing by {difference:.2g}")
    assert np.mean(expected[-5:]) < 0.7 * np.mean(expected[:5])
    # Rounding moves a few values across the kink of a ReLU, and training amplifies that.
    assert difference < (0.05 if kind == "convolutional" else 1e-3)


@pytest.mark.parametrize("entry", shared_models(with_weights=False))
def test_a_public_checkpoint(entry, tmp_path):
    graph, until = SHARED / entry["symbol"], []
    if entry["params"]:
        params, data = SHARED / entry["params"], np.load(SHARED / entry["sample"])
    else:
        symbol, shape = mx.sym.load(str(graph)), (2, *entry["inputs"]["data"][1:])
        params, data = (
            save(tmp_path, symbol, random_weights(symbol, data=shape)).params,
            normal(*shape),
        )
    if "box_nms" in graph.read_text():
        with pytest.raises(ValueError, match="box_nms") as refusal:
            mxamp.export_torch(graph, params, tmp_path, data=data)
        until = re.findall(r"--until (\S+)", str(refusal.value))
    exported(graph, tmp_path, data, params=params, until=until)
    assert_passes_ruff(tmp_path)
