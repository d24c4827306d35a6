import json

from mxamp._mxnet.arrays import save_arrays
from mxamp.cli import main

import pytest
from checkpoint import cases, training_graphs
from checkpoint.cases import SHARED, mlp, save
from mxnet import nd, sym


@pytest.fixture
def inspect(capfd):
    def run(*words):
        assert main(["inspect", *map(str, words)]) == 0
        text = capfd.readouterr().out
        assert main(["inspect", *map(str, words), "--json"]) == 0
        return text, json.loads(capfd.readouterr().out)

    return run


def test_a_plain_model(tmp_path, inspect):
    trunk, weights = mlp(2)
    files = save(tmp_path, sym.SoftmaxOutput(trunk, name="softmax"), weights)
    text, found = inspect(*files[:2])
    assert (found["mxnet_version"], found["inputs"]) == ("1.9.1", ["data"])
    assert (found["labels"], found["outputs"]) == (["softmax_label"], ["softmax_output"])
    assert [layer["name"] for layer in found["layers"]] == ["fc0", "act0", "fc1", "softmax"]
    assert found["parameters"] == {"float32": 2 * 33 * 32}
    assert found["bytes"] == files.symbol.stat().st_size + files.params.stat().st_size
    assert not found["convert_obstacles"] and not found["export_obstacles"]
    assert "softmax_label" in text and "2,112" in text
    assert inspect(*files[:2], "--until", "fc0")[1]["outputs"] == ["fc0_output"]


def test_a_sparse_weight_counts_by_its_shape(tmp_path, inspect):
    files = save(tmp_path, *mlp(1))
    params = {name: x.tostype("row_sparse") for name, x in nd.load(str(files.params)).items()}
    save_arrays(files.params, params)
    assert inspect(*files[:2])[1]["parameters"] == {"float32": 33 * 32}


def test_what_stands_in_the_way(tmp_path, inspect):
    training, _, weights = training_graphs.ssd(has_detection=False)
    files = training_graphs.checkpoint(tmp_path, training, weights)
    text, found = inspect(*files)
    assert "--inference" in found["convert_obstacles"][0] in text and not found["export_obstacles"]
    assert not inspect(*files, "--inference")[1]["convert_obstacles"]

    trunk, weights = mlp(2)
    text, found = inspect(*save(tmp_path, sym.contrib.fft(trunk), weights)[:2])
    assert "fft" in found["export_obstacles"][0] in text and not found["convert_obstacles"]


@pytest.mark.parametrize("entry", cases.shared_models(with_weights=False))
def test_real_graphs_with_or_without_weights(entry, inspect):
    _, found = inspect(*(SHARED / entry[key] for key in ("symbol", "params") if entry[key]))
    assert (found["inputs"], found["labels"]) == (list(entry["inputs"]), entry["label_inputs"])
    assert len(found["export_obstacles"]) == (0 if entry["params"] else 1)


def test_one_cause_is_stated_once(tmp_path, inspect):
    files = save(tmp_path, *mlp(8))
    document = json.loads(files.symbol.read_text())
    for node in document["nodes"]:
        if node["op"] == "LeakyReLU":
            node["op"] = "Mish9" if node["name"] == "act3" else "Swish9"
    files.symbol.write_text(json.dumps(document))
    (problem,) = inspect(*files[:2])[1]["export_obstacles"]
    assert [problem.count(x) for x in ("from a fork", "Swish9", "Mish9", "--until")] == [1] * 4
