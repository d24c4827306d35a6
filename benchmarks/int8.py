"""int8 against float32 in onnxruntime, for two public models with their pretrained weights.

It needs huggingface_hub, safetensors, tokenizers, scikit-learn and pillow. The pictures are crops
of scikit-learn's two photographs, and the sentences are from Python's documentation. The picks are
counted on other samples than those that the export saw.
"""

import re
import tempfile
from argparse import Namespace
from pathlib import Path
from pydoc_data.topics import topics

import mxamp
from mxamp.report.text import as_text

import mxnet as mx
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from timing import chosen

S, GENERATOR = mx.sym, np.random.default_rng(0)
NEAR_TIE = 0.1  # the lead of the best score, over the median range of a sample's scores


def variables(weights, layer, *roles):
    return [S.var(f"{layer}.{role}", shape=weights[f"{layer}.{role}"].shape) for role in roles]


def dense(weights, x, layer):
    weight, bias = variables(weights, layer, "weight", "bias")
    size = len(weights[f"{layer}.bias"])
    return S.FullyConnected(x, weight, bias, num_hidden=size, flatten=False, name=layer)


def resnet18(count):
    from PIL import Image
    from sklearn.datasets import load_sample_images

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def unit(x, conv, norm, stride=1):
        filters, _, size, _ = weights[f"{conv}.weight"].shape
        window = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2,) * 2}
        (weight,) = variables(weights, conv, "weight")
        x = S.Convolution(x, weight, num_filter=filters, no_bias=True, name=conv, **window)
        others = variables(weights, norm, "weight", "bias", "running_mean", "running_var")
        return S.BatchNorm(x, *others, eps=1e-5, fix_gamma=False, name=norm)

    x = unit(S.var("data"), "conv1", "bn1", 2).relu()
    x = S.Pooling(x, kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = unit(x, f"{block}.conv1", f"{block}.bn1", 1 + halves).relu()
        x = unit(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = (unit(y, f"{block}.conv2", f"{block}.bn2") + x).relu()
    scores = dense(weights, S.Pooling(x, pool_type="avg", global_pool=True).flatten(), "fc")
    photographs, crops = list(map(Image.fromarray, load_sample_images().images)), []
    for number in GENERATOR.integers(2, size=count):
        side = GENERATOR.integers(200, 427)
        left, top = GENERATOR.integers(640 - side), GENERATOR.integers(427 - side)
        crops.append(
            photographs[number].resize((224, 224), box=(left, top, left + side, top + side))
        )
    pixels = (np.array(crops) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return scores, weights, pixels.transpose(0, 3, 1, 2).astype("float32")


def distilbert(count, length=64):
    from tokenizers import Tokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    weights = load_file(hf_hub_download(name, "model.safetensors"))

    def norm(x, layer):
        return S.LayerNorm(x, *variables(weights, layer, "weight", "bias"), eps=1e-12, name=layer)

    def looked_up(ids, layer):
        size = weights[f"{layer}.weight"].shape
        return S.Embedding(ids, *variables(weights, layer, "weight"), *size, name=layer)

    ids, stem = S.var("data"), "distilbert.embeddings"
    places = looked_up(S.contrib.arange_like(ids, axis=1), f"{stem}.position_embeddings")
    x = S.broadcast_add(looked_up(ids, f"{stem}.word_embeddings"), places.expand_dims(0))
    x = norm(x, f"{stem}.LayerNorm")
    for layer in (f"distilbert.transformer.layer.{number}" for number in range(6)):
        q, k, v = (
            dense(weights, x, f"{layer}.attention.{each}_lin")
            .reshape((0, 0, 12, 64))
            .swapaxes(1, 2)
            for each in "qkv"
        )
        y = S.batch_dot(S.softmax(S.batch_dot(q, k, transpose_b=True) / 8), v)
        y = dense(weights, y.swapaxes(1, 2).reshape((0, 0, 768)), f"{layer}.attention.out_lin")
        x = norm(x + y, f"{layer}.sa_layer_norm")
        y = S.LeakyReLU(dense(weights, x, f"{layer}.ffn.lin1"), act_type="gelu")
        x = norm(x + dense(weights, y, f"{layer}.ffn.lin2"), f"{layer}.output_layer_norm")
    first = dense(weights, x.slice_axis(1, 0, 1).flatten(), "pre_classifier").relu()
    vocabulary = hf_hub_download("distilbert/distilbert-base-uncased", "tokenizer.json")
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.enable_truncation(length)
    texts = [each for text in topics.values() for each in re.split(r"\n\n", text)]
    rows = sorted({tuple(x.ids) for x in tokenizer.encode_batch(texts) if len(x.ids) == length})
    return (
        dense(weights, first, "classifier"),
        weights,
        np.float32(GENERATOR.permutation(rows)[:count]),
    )


# Each has a tolerance; None is the default.
MODELS = {
    "resnet18": (resnet18, None),
    "resnet18-loose": (resnet18, 0.15),
    "distilbert": (distilbert, None),
}


def measure_model(build, tolerance):
    symbol, weights, samples = build(16 + 100)
    with tempfile.TemporaryDirectory() as folder:
        prefix, path = f"{folder}/model", Path(folder, "model.onnx")
        params = {k: mx.nd.array(weights[k]) for k in symbol.list_inputs() if k != "data"}
        mx.model.save_checkpoint(prefix, 0, symbol, params, {})
        options = {"data": samples[:16], "dtype": "int8", "tolerance": tolerance}
        report = mxamp.export_onnx(prefix, output=path, **options)
        print(as_text(report), flush=True)
        if report["passed"]:
            session, original = onnxruntime.InferenceSession(path), mxamp.load_model(prefix)
            picks = [session.run(None, {"data": x[None]})[0].argmax() for x in samples[16:]]
            scores = np.concatenate([original(x).asnumpy() for x in np.split(samples[16:], 10)])
            ordered, same = np.sort(scores), scores.argmax(1) == picks
            clear = ordered[:, -1] - ordered[:, -2] > NEAR_TIE * np.median(np.ptp(scores, axis=1))
            print(f"Unchanged picks: {same.sum()} of {len(same)}.")
            print(f"Without near ties: {same[clear].sum()} of {clear.sum()}.")
    return report


def measure(options: Namespace) -> dict[str, object]:
    return {name: measure_model(*MODELS[name]) for name in chosen(options.only, MODELS)}
