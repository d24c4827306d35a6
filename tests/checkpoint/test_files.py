"""Files as people have them: what must load, and the cause that each broken one is given."""

import json
import pickle
import struct
from pathlib import Path

from mxamp import ModelFileError, autocast, load_model, migrate
from mxamp._mxnet.arrays import save_arrays
from mxamp.checkpoint.params_file import read_params

import mxnet as mx
import numpy as np
import pytest
from checkpoint import cases
from checkpoint.cases import (
    convert_here,
    dense_block,
    forward,
    mlp,
    normal,
    old_params,
    random_weights,
    save,
    split_params,
    written,
)
from support import relative_error

DATA = Path(__file__).parent / "data"


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def files(tmp_path):
    return save(tmp_path, *mlp(2))


def assert_gives_the_mlp(symbol_path, params_path):
    data = normal(3, 32)
    output = load_model(symbol_path, params_path)(mx.nd.array(data)).asnumpy()
    assert np.allclose(output, forward(*mlp(2), data=data)[0], atol=1e-5)


def edit_graph(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def aged(document, key="attr", version=905):
    document["attrs"] = {"mxnet_version": ["int", version]} if version else {}
    for node in document["nodes"]:
        node[key] = node.pop("attrs", {})


@pytest.mark.parametrize("layout", ["legacy", "v1"])
@pytest.mark.parametrize("prefix", ["", "arg:"])
@pytest.mark.skipif(
    mx.runtime.Features().is_enabled("CUDA") and not mx.context.num_gpus(),
    reason="a CUDA build without a GPU aborts when it loads arrays that were saved from one",
)
def test_old_parameter_layouts(files, layout, prefix):
    weights = {prefix + k: v for k, v in {**mlp(2)[1], "unused": normal(3)}.items()}
    files.params.write_bytes(old_params(weights, layout))
    assert set(mx.nd.load(str(files.params))) == set(weights)  # the fixture is a real one
    assert_gives_the_mlp(files.symbol, files.params)


@pytest.mark.parametrize(("key", "version"), [("param", None), ("attr", 905), ("attrs", 10200)])
def test_old_graphs_load_without_a_word(files, key, version, capfd):
    edit_graph(files.symbol, lambda document: aged(document, key, version))
    load_model(files.symbol, files.params)
    assert capfd.readouterr().err == ""
    assert_gives_the_mlp(files.symbol, files.params)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_text_and_awkward_names(tmp_path, encoding):
    folder = tmp_path / "mes modèles [été]"
    folder.mkdir()
    files = save(folder, *mlp(2), name="réseau 1")
    text = files.symbol.read_text().replace("\n", "\r\n").replace('"fc1"', '"sortie é"')
    files.symbol.write_bytes(text.encode(encoding))
    report = migrate(folder / "réseau 1", output=folder / "ça va", data=files.data)
    assert report["passed"]
    assert mx.sym.load(written(folder / "ça va")[0]).list_outputs() == ["sortie é_output"]


def test_a_prefix_means_its_last_epoch(files, tmp_path):
    files.params.rename(tmp_path / "model-0012.params")
    (tmp_path / "model-0003.params").write_bytes(b"earlier")
    report = migrate(tmp_path / "model", output=tmp_path / "out", data=files.data)
    assert report["passed"] and report["source"]["params"].endswith("0012.params")


def test_names_that_lost_the_block_prefix(files):
    edit_graph(files.symbol, lambda d: [n.update(name="net0_" + n["name"]) for n in d["nodes"][1:]])
    assert_gives_the_mlp(files.symbol, files.params)


def test_a_batch_that_was_saved_with_the_weights(tmp_path):
    symbol, weights = mlp(2)
    extra = {"data": normal(7, 32), "out_label": normal(7, 32)}
    files = save(tmp_path, mx.sym.LinearRegressionOutput(symbol, name="out"), {**weights, **extra})
    assert_gives_the_mlp(files.symbol, files.params)
    report = migrate(*files[:2], tmp_path / "out", data=files.data)
    assert report["passed"] and "2 unused parameters" in report["notes"][0]


def test_sparse_parameters(files, tmp_path):
    params = mx.nd.load(str(files.params))
    params["arg:fc0_weight"] = params["arg:fc0_weight"].tostype("row_sparse")
    set_node(1, attrs={"__storage_type__": "1"})(files)
    params["arg:spare"] = mx.nd.eye(3).tostype("csr")
    mx.nd.waitall()  # or MXNet may write a damaged file
    mx.nd.save(str(files.params), params)
    assert_gives_the_mlp(files.symbol, files.params)
    assert migrate(files.symbol, files.params, tmp_path / "out", data=files.data)["passed"]


def test_a_sparse_array_that_is_still_being_computed_is_saved_whole(tmp_path):
    ones, path = mx.nd.ones((400, 400)), tmp_path / "w.params"
    for _ in range(5):  # it is a race
        save_arrays(path, {"w": mx.nd.dot(ones, ones).tostype("row_sparse")})
        assert (read_params(path).arrays["w"].asnumpy() == 400).all()


def test_operators_that_moved(tmp_path):
    image = mx.sym.var("data")
    anchors = mx.sym.contrib.MultiBoxPrior(image, sizes=(0.2, 0.3))
    scores, boxes = (mx.sym.Convolution(image, kernel=(1, 1), num_filter=n) for n in (6, 8))
    scores = mx.sym.softmax(mx.sym.reshape(scores, (0, 3, -1)), axis=1)
    symbol = mx.sym.contrib.MultiBoxDetection(scores, mx.sym.flatten(boxes), anchors)
    files = save(
        tmp_path, symbol, cases.random_weights(symbol, data=(2, 4, 6, 6)), normal(2, 4, 6, 6)
    )
    files.symbol.write_text(files.symbol.read_text().replace('"_contrib_', '"'))
    report = migrate(files.symbol, files.params, tmp_path / "out", data=files.data)
    assert report["passed"] and report["outputs"][0]["selection_agreement"] > 0.9
    assert "Upgraded operator MultiBoxPrior to _contrib_MultiBoxPrior." in report["notes"]
    assert len(mx.sym.load(written(tmp_path / "out")[0]).list_outputs()) == 1


def test_the_old_pooling_default(tmp_path):
    pooled = mx.sym.Pooling(
        mx.sym.var("data"), kernel=(3, 3), stride=(2, 2), pool_type="max", pooling_convention="full"
    )
    symbol = mx.sym.FullyConnected(pooled, num_hidden=4)
    weights, data = cases.random_weights(symbol, data=(2, 3, 8, 8)), normal(2, 3, 8, 8)
    files = save(tmp_path, symbol, weights, data)
    edit_graph(files.symbol, lambda d: (d["nodes"][1]["attrs"].pop("pooling_convention"), aged(d)))
    report = migrate(files.symbol, files.params, tmp_path / "out", data=files.data)
    assert "pooling_convention" in report["notes"][0]
    for paths in (files[:2], written(tmp_path / "out")):
        output = load_model(*paths)(mx.nd.array(data)).asnumpy()
        assert relative_error([output], forward(symbol, weights, data=data)) < 0.003


def overwrite(path, at, content):
    old = path.read_bytes()
    path.write_bytes(old[:at] + content + old[at + len(content) :])


def nested(depth):
    graph = {"nodes": [{"op": "null", "name": "x", "inputs": []}], "heads": [[0, 0, 0]]}
    for _ in range(depth):
        graph = {**graph, "nodes": [{"op": "_foreach", "name": "f", "subgraphs": [graph]}]}
    return json.dumps(graph)


def set_node(number, **fields):
    return lambda f: edit_graph(f.symbol, lambda d: d["nodes"][number].update(fields))


def other_params(weights):
    return lambda f: mx.nd.save(str(f.params), {k: mx.nd.array(v) for k, v in weights.items()})


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
BROKEN = {
    "missing": (lambda f: f.params.unlink(), "does not exist"),
    "folder": (lambda f: (f.params.unlink(), f.params.mkdir()), "is a folder"),
    "empty params": (lambda f: f.params.write_bytes(b""), "is empty"),
    "empty graph": (lambda f: f.symbol.write_text("\r\n"), "is empty"),
    "cut graph": (lambda f: f.symbol.write_text(f.symbol.read_text()[:300]), "truncated"),
    "LFS params": (lambda f: f.params.write_text(LFS), "Git LFS pointer"),
    "LFS graph": (lambda f: f.symbol.write_text(LFS), "Git LFS pointer"),
    "web page": (lambda f: f.params.write_text("<!DOCTYPE html>"), "web page"),
    "pickle": (lambda f: f.params.write_bytes(pickle.dumps({})), "pickle"),
    "other JSON": (lambda f: f.symbol.write_text('{"class_name": "Model"}'), "not an MXNet graph"),
    "line ends": (
        lambda f: f.params.write_bytes(f.params.read_bytes().replace(b"\n", b"\r\n")),
        "line ends",
    ),
    "huge count": (lambda f: overwrite(f.params, 16, struct.pack("<Q", 2**60)), "declares"),
    "huge array": (lambda f: overwrite(f.params, 36, struct.pack("<q", 2**40)), "declares"),
    "no names": (lambda f: mx.nd.save(str(f.params), [mx.nd.ones(2)]), "without names"),
    "other names": (other_params({"arg:conv_weight": normal(2)}), "another model's"),
    "other shapes": (other_params(mlp(2, 16)[1]), "another model's.*fc0_weight"),
    "one lacking": (other_params(mlp(1)[1]), "lacks 'fc1_weight'"),
    "save_parameters": (other_params({"0.weight": normal(2)}), "save_parameters"),
    "fork's operator": (set_node(4, op="Swish9"), "'Swish9' of 'act0' is not registered"),
    "custom": (set_node(4, op="Custom", attrs={"op_type": "mine"}), "custom operator 'mine'"),
    "cycle": (set_node(4, inputs=[[7, 0, 0]]), "damaged"),
    "no such output": (set_node(4, inputs=[[3, 5, 0]]), "has no output 5"),
    "too few inputs": (set_node(3, inputs=[[0, 0, 0]]), "has 1 inputs and needs 3"),
    "bad setting": (set_node(4, attrs={"slop": "1"}), "slop"),
    "not a node": (lambda f: edit_graph(f.symbol, lambda d: d["nodes"].insert(0, 3)), "damaged"),
    "deep JSON": (lambda f: f.symbol.write_text("[" * 10**6), "nested too deeply"),
    "deep subgraphs": (lambda f: f.symbol.write_text(nested(17)), "limit of 16"),
    "many nodes": (
        lambda f: f.symbol.write_text('{"nodes": [' + '{"op":0},' * 200_001),
        "limit of 200,000",
    ),
    "newer format": (
        lambda f: edit_graph(f.symbol, lambda d: d["attrs"].update(mxamp_format=["int", 2])),
        "newer mxamp",
    ),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_gets_one_line_with_the_cause(files, name, capfd):
    damage, cause = BROKEN[name]
    damage(files)
    with pytest.raises(ModelFileError, match=cause) as caught:
        load_model(files.symbol, files.params)
    assert "\n" not in str(caught.value) and "Traceback" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_every_truncation_is_recognised(tmp_path):
    files = save(tmp_path, *mlp(1, 2))
    content = files.params.read_bytes()
    for length in range(1, len(content)):
        files.params.write_bytes(content[:length])
        with pytest.raises(ModelFileError, match="truncated"):
            load_model(files.symbol, files.params)


def test_swapped_arguments_and_parameters_alone(files, tmp_path):
    with pytest.raises(ModelFileError, match="swapped"):
        load_model(files.params, files.symbol)
    files.symbol.unlink()
    with pytest.raises(ModelFileError, match="without a graph"):
        migrate(files.params, output=tmp_path / "out", data=files.data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: mx.rnn.FusedRNNCell(8, 2, "lstm", prefix="f_"),
        lambda: mx.rnn.FusedRNNCell(8, 2, "gru", bidirectional=True),
        lambda: mx.rnn.LSTMCell(8),
        lambda: mx.rnn.GRUCell(8),
    ],
)
@pytest.mark.usefixtures("in_tmp_path")
def test_per_gate_weights_are_packed(make):
    cell, data = make(), normal(2, 3, 4)
    symbol, _ = cell.unroll(3, mx.sym.var("data"), merge_outputs=True)
    weights = {k: normal(*v.shape) / 3 for k, v in random_weights(symbol, data=data.shape).items()}
    mx.rnn.save_rnn_checkpoint(cell, "model", 0, symbol, *split_params(symbol, weights))
    (expected,) = forward(symbol, weights, data=data)
    assert relative_error(load_model(*written("model"))(data).asnumpy(), expected) < 1e-5
    assert convert_here(data=data)["passed"]


@pytest.mark.parametrize("keep_casts", [True, False])
def test_files_from_mxnets_own_converter(tmp_path, keep_casts):
    from mxnet.contrib import amp

    symbol, weights = mlp(2)
    symbol = symbol + mx.sym.softmax(symbol)
    theirs = amp.convert_model(symbol, *split_params(symbol, weights), cast_optional_params=True)
    mx.model.save_checkpoint(str(tmp_path / "m"), 0, *theirs, remove_amp_cast=not keep_casts)
    data = normal(4, 32)
    output = load_model(*written(tmp_path / "m"))(mx.nd.array(data)).asnumpy()
    assert output.dtype == np.float32
    assert 0 < relative_error([output], forward(symbol, weights, data=data)) < 0.003
    assert migrate(tmp_path / "m", output=tmp_path / "out", data=data)["passed"]


def test_a_model_that_was_trained_in_float16(tmp_path):
    net, x = dense_block()
    net.hybridize()
    expected = net(x).asnumpy()
    net.export(str(tmp_path / "m"))
    params = mx.nd.load(written(tmp_path / "m")[1])
    halved = {k: v if "batchnorm" in k else v.astype("float16") for k, v in params.items()}
    mx.nd.save(written(tmp_path / "m")[1], halved)
    output = load_model(*written(tmp_path / "m"))(x).asnumpy()
    assert output.dtype == np.float32 and relative_error([output], [expected]) < 0.003
    assert migrate(tmp_path / "m", output=tmp_path / "out", data=x, target="cpu")["passed"]


def test_a_model_converted_by_the_first_release_loads():
    graph = json.loads((DATA / "format1-symbol.json").read_text())
    assert graph["attrs"]["mxamp_format"] == ["int", 1]
    model, x = load_model(*written(DATA / "format1")), mx.nd.array([[1, 2]])
    assert model(x).asnumpy().tolist() == [[2049, 2**20]]
    with autocast("float16"):
        assert model(x).asnumpy().tolist() == [[2048, 2**20]]  # float16 has no 2049
