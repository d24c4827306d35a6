"""GluonTS's forecasters and a Sockeye translator, unedited, give MXNet's answers in onnxruntime."""

import mxamp

import mxnet as mx
import numpy as np
import pytest
from checkpoint.cases import as_numpy
from ecosystem.recipes import recipes
from export.onnx_runs import worst_error

pytestmark = pytest.mark.ecosystem
HORIZON, PATHS = 6, 2000


def estimator(name):
    from gluonts import mx as models
    from gluonts.mx.distribution import NegativeBinomialOutput

    trainer = models.Trainer(epochs=1, num_batches_per_epoch=20)
    common = {"freq": "D", "prediction_length": HORIZON, "trainer": trainer, "batch_size": 8}
    sampling = {**common, "num_parallel_samples": 100}
    return {
        "DeepAR": lambda: models.DeepAREstimator(num_cells=16, **sampling),
        "DeepAR for counts": lambda: models.DeepAREstimator(
            num_cells=16, distr_output=NegativeBinomialOutput(), **sampling
        ),
        "Transformer": lambda: models.TransformerEstimator(**sampling),
        "MQ-CNN": lambda: models.MQCNNEstimator(**common),
        "N-BEATS": lambda: models.NBEATSEstimator(num_stacks=3, widths=[32], **common),
    }[name]()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    "name", ["DeepAR", "DeepAR for counts", "Transformer", "MQ-CNN", "N-BEATS"]
)
def test_a_predictor_forecasts_the_same_quantiles(name, dtype, tmp_path):
    from gluonts.dataset.common import ListDataset

    rates = [size * (2 + np.sin(np.arange(120) / n)) for n, size in ((2, 3), (3, 20), (5, 90))]
    series = ListDataset(
        [{"start": "2020-01-01", "target": np.random.poisson(x)} for x in rates], "D"
    )
    predictor = estimator(name).train(series)

    path = str(tmp_path / "model.onnx")
    report = recipes().export_predictor(predictor, series, path, dtype=dtype)
    assert report["passed"], report["verdict"]
    run, arrays = recipes().load(path), recipes().inputs_of(predictor, series, 3)
    levels = [0.1, 0.5, 0.9]
    is_random = report["outputs"][0]["is_random"]
    assert is_random == (name not in ("MQ-CNN", "N-BEATS"))
    found = np.concatenate([run(*arrays)[0] for _ in range(PATHS // 100 * is_random or 1)], 1)
    forecasts = list(predictor.predict(series, num_samples=PATHS if is_random else None))
    expected = np.array([[each.quantile(level) for level in levels] for each in forecasts])
    if name == "MQ-CNN":
        found = found[:, [forecasts[0].forecast_keys.index(str(x)) for x in levels]]
    else:
        found = np.quantile(found, levels, axis=1, method="nearest").swapaxes(0, 1)
    # Two sets of paths differ by about a fortieth of this band, and counts by a whole number.
    band = (expected[:, 2:] - expected[:, :1]) * 0.15 + ("counts" in name)
    assert (abs(found - expected) <= (band if is_random else 0.01 * abs(expected).max())).all()


def translator():
    from sockeye import constants, data_io, encoder, model, transformer

    words = {"vocab_size": 40, "num_embed": 32, "dropout": 0.0}
    sizes = {"model_size": 32, "attention_heads": 4, "feed_forward_num_hidden": 64, "num_layers": 2}
    config = transformer.TransformerConfig(
        **sizes,
        **dict.fromkeys(("dropout_attention", "dropout_act", "dropout_prepost"), 0.0),
        act_type="relu",
        positional_embedding_type=constants.FIXED_POSITIONAL_EMBEDDING,
        preprocess_sequence="n",
        postprocess_sequence="dr",
        max_seq_len_source=30,
        max_seq_len_target=30,
    )
    embedding = encoder.EmbeddingConfig(**words)
    data = data_io.DataConfig(None, 30, 30, 1, 1)
    whole = model.ModelConfig(
        data, 40, 40, embedding, embedding, config, config, weight_tying_type="none"
    )
    net = model.SockeyeModel(whole, inference_only=True)
    net.initialize(mx.init.Xavier(magnitude=6))
    return net


def greedy(step, states, length):
    """The words, the scores of each step, and the last states."""
    words, scores = [np.full((len(states[0]), 1), 2, "float32")], []
    for _ in range(length):
        last, *states = step(words[-1], *states)
        words.append(last.argmax(axis=1)[:, None].astype("float32"))
        scores.append(last)
    return np.hstack(words[1:]), np.array(scores), states


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_encoder_and_a_cached_decoder_step_give_the_greedy_translation(dtype, tmp_path):
    net = translator()

    def sentences(count, length):
        words = np.random.randint(4, 40, (count, length, 1))
        return [np.float32(words), np.float32(length - np.arange(count))]

    def first_states(*source):
        return as_numpy(net.encode_and_initialize(*map(mx.nd.array, source))[0])

    def step_in_mxnet(word, *states):
        scores, states, _ = net.decode_step(mx.nd.array(word), list(map(mx.nd.array, states)))
        return as_numpy([scores, *states])

    source = sentences(3, 7)
    # After four steps, the length of the cache is unlike any other extent.
    words, _, states = greedy(step_in_mxnet, first_states(*source), 4)
    for name, block, data in (
        ("encoder", recipes().Encoder, source),
        ("step", recipes().Step, [words[:, -1:], *states]),
    ):
        report = mxamp.export_onnx(block(net), tmp_path / name, data=data, dtype=dtype)
        assert report["passed"], report["verdict"]
    encoder, step = (recipes().load(str(tmp_path / name)) for name in ("encoder", "step"))
    source = sentences(5, 11)
    empty_caches = [np.zeros((1, 5, 64), "float32")] * 2
    states = [np.zeros((5, 1), "float32"), source[1], *encoder(*source), *empty_caches]
    found = greedy(step, states, 12)
    expected = greedy(step_in_mxnet, first_states(*source), 12)
    assert np.array_equal(found[0], expected[0]) and len(np.unique(expected[0])) > 3
    assert worst_error(found[1], expected[1]) < (1e-4 if dtype == "float32" else 0.01)
