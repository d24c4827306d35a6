"""Models, data and calls on which a wrong or misleading answer is easy to give."""

import warnings

from mxamp import ModelFileError
from mxamp.cli import main
from mxamp.migration import audit, convert_model, load_model, migrate

import mxnet as mx
import numpy as np
import pytest
from migration.cases import forward, mlp, normal, random_weights, save, split_params, written
from support import relative_error


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(**options):
    return migrate("model", output="out", **{"data": "model.npy", **options})


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_float64_is_refused(tmp_path, target):
    symbol, weights = mlp()
    save(tmp_path, symbol, {k: v.astype("float64") for k, v in weights.items()})
    with pytest.raises(ValueError, match="is float64"):
        convert(target=target)
    with pytest.raises(ValueError, match="is float64"):
        audit("model", data="model.npy", target=target)


@pytest.mark.parametrize("target", ["gpu", "cpu"])
def test_converting_nothing_is_no_success(tmp_path, target):
    save(tmp_path, *mlp(2))
    report = convert(exclude=["fc0", "fc1"], target=target)
    assert "exclusions leave no layer" in report["verdict"]
    assert not report["passed"] and not list(tmp_path.glob("out*"))
    report = audit("model", data="model.npy", exclude=["fc0", "fc1"], target=target)
    assert not report["passed"] and report["verdict"].startswith("Nothing")


@pytest.mark.parametrize(
    ("token", "fault"), [(9, None), (10, "outside 0 to 9"), (-1, "outside"), (0.5, "not whole")]
)
def test_bad_token_ids_get_a_note(tmp_path, token, fault):
    ids = mx.sym.slice_axis(mx.sym.var("data"), axis=1, begin=0, end=1)
    symbol = mx.sym.Embedding(ids, input_dim=10, output_dim=32, name="emb")
    data = np.array([[1, 77.5], [token, -3]])  # the second column holds no ids
    save(tmp_path, symbol, random_weights(symbol, data=(2, 2)), data)
    assert [fault in note for note in convert()["notes"]] == [True] * bool(fault)


def test_another_checkpoints_graph_is_not_replaced(tmp_path):
    save(tmp_path, *mlp())
    other = save(tmp_path, *mlp(2), name="out")
    graph, epoch = other.symbol.read_bytes(), tmp_path / "out-0007.params"
    epoch.write_bytes(other.params.read_bytes())
    with pytest.raises(ValueError, match=r"out-0007\.params needs"):
        convert()
    assert other.symbol.read_bytes() == graph
    epoch.unlink()
    assert convert()["passed"]  # over a mere pair
    epoch.write_bytes(other.params.read_bytes())
    assert convert()["passed"]  # over an earlier output


@pytest.mark.parametrize(("step", "is_low"), [(1e-6, True), (0.1, False)])
def test_low_agreement_gets_a_note(tmp_path, step, is_low):
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8, no_bias=True, name="fc")
    weights = {"fc_weight": (1 + step * np.arange(8, dtype="float32"))[:, None]}
    save(tmp_path, mx.sym.argmax(scores, axis=1), weights, np.ones((4, 1)))
    report = convert()
    assert report["passed"] and any("Only 0.0%" in note for note in report["notes"]) == is_low


@pytest.mark.parametrize(
    "make",
    [
        lambda: mx.rnn.FusedRNNCell(8, 2, "lstm", prefix="f_"),
        lambda: mx.rnn.FusedRNNCell(8, 2, "gru", bidirectional=True),
        lambda: mx.rnn.LSTMCell(8),
        lambda: mx.rnn.GRUCell(8),
    ],
)
def test_per_gate_weights_are_packed(make):
    cell, data = make(), normal(2, 3, 4)
    symbol, _ = cell.unroll(3, mx.sym.var("data"), merge_outputs=True)
    weights = {k: normal(*v.shape) / 3 for k, v in random_weights(symbol, data=data.shape).items()}
    mx.rnn.save_rnn_checkpoint(cell, "model", 0, symbol, *split_params(symbol, weights))
    (expected,) = forward(symbol, weights, data=data)
    assert relative_error(load_model(*written("model"))(data).asnumpy(), expected) < 1e-5
    assert convert(data=data)["passed"]


@pytest.mark.parametrize("prefix", ["model", "out"])
def test_a_loaded_block_casts_its_input(tmp_path, prefix):
    symbol = mx.sym.FullyConnected((mx.sym.var("data") - 128) / 64, num_hidden=4, name="fc")
    weights, data = random_weights(symbol, data=(2, 8)), np.arange(0, 256, 16).reshape(2, 8)
    save(tmp_path, symbol, weights, data)
    convert()
    block, (expected,) = load_model(*written(prefix)), forward(symbol, weights, data=data)
    for dtype in ("uint8", "int64", "float64", "float32"):
        for given in (data.astype(dtype), mx.nd.array(data, dtype=dtype)):
            assert relative_error(block(given).asnumpy(), expected) < 2e-3
    with pytest.raises(TypeError, match="got str"):
        block("model.npy")


def test_training_a_converted_block_warns(tmp_path):
    save(tmp_path, *mlp())
    convert()
    block, x = load_model(*written("out")), mx.nd.ones((1, 32))
    with pytest.warns(UserWarning, match="for inference"), mx.autograd.record():
        block(x)
    with warnings.catch_warnings(), mx.autograd.record(), mx.autograd.pause():
        warnings.simplefilter("error", UserWarning)
        block(x)


def test_a_built_in_batch_size(tmp_path):
    symbol = mx.sym.FullyConnected(mx.sym.var("data").reshape((4, 8)), num_hidden=3, name="fc")
    save(tmp_path, symbol, random_weights(symbol, data=(4, 8)))
    for rows in (16, 10):
        report = convert(data=normal(rows, 8))
        assert (report["samples"], report["batch_shapes"]) == (rows, {"data": [4, 8]})
    data = normal(10, 8)
    data[-1] = 1e6  # the odd rows at the end are run too
    assert convert(data=data)["target"] == "cpu"
    with pytest.raises(ValueError, match="at least 4 samples"):
        convert(data=normal(3, 8))
    with pytest.raises(ValueError, match="give 4 samples"):
        load_model(*written("model"))(normal(10, 8))


def test_messages_say_what_to_do(tmp_path, capsys):
    symbol, weights = mlp()
    save(tmp_path, symbol, weights)
    with pytest.raises(ModelFileError, match=r"model-0003\.params"):
        migrate("model", "3", "out", data="model.npy")
    assert migrate("model", "model-0000.params", "out", data="model.npy")["passed"]
    with pytest.raises(ValueError, match="--shape data=SIZE"):
        convert(data=None)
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
