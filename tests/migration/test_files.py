"""Files as people have them: what must load, and the cause that each broken one is given."""

import json
import pickle
import struct

from mxamp import ModelFileError
from mxamp.migration import graph_file, load_model, migrate

import mxnet as mx
import numpy as np
import pytest
from migration import cases
from migration.cases import forward, mlp, normal, old_params, save, written
from support import relative_error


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
    mx.nd.save(str(files.params), params)
    assert_gives_the_mlp(files.symbol, files.params)
    assert migrate(files.symbol, files.params, tmp_path / "out", data=files.data)["passed"]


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
        lambda f: f.symbol.write_text('{"nodes": [' + '{"op":0},' * (graph_file.MAX_NODES + 1)),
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


@pytest.fixture
def pictures(tmp_path):
    symbol = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=4)
    symbol = mx.sym.FullyConnected(symbol, num_hidden=5)
    picture = np.random.default_rng(0).integers(256, size=(1, 1, 6, 6)).astype("float32")
    files = save(tmp_path, symbol, cases.random_weights(symbol, data=picture.shape), picture)

    def convert(data=None, **options):
        return migrate(files.symbol, files.params, tmp_path / "out", data=data, **options)

    return picture, convert


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype("uint8"),
        lambda x: x.astype(">f8"),
        lambda x: np.asfortranarray(x[0]),
        lambda x: x[0, 0],
    ],
)
def test_sample_data_in_any_form(pictures, change, tmp_path):
    picture, convert = pictures
    expected = convert(picture)["worst_error"]
    np.save(tmp_path / "a=b.npy", change(picture))
    np.savez(tmp_path / "named.npz", data=change(picture), labels=[1])
    np.savez_compressed(tmp_path / "bare.npz", change(picture))
    paths = [str(tmp_path / name) for name in ("a=b.npy", "named.npz", "bare.npz")]
    report = convert([*paths, f"data={paths[2]}"])
    assert report["samples"] == 4 and report["worst_error"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "--data data=FILE.npy, or --shape"),
        ({"data": np.ones((2, 6, 6, 1))}, r"input shape data=\(2, 6, 6, 1\).*channels come last"),
        ({"shapes": {"data": (1, 1, 7, 7)}}, "input shape"),
        ({"shapes": {"dta": (1, 1, 6, 6)}}, "did you mean 'data'"),
        ({"shapes": (10**5, 10**5)}, "limit"),
        ({"data": np.full((1, 1, 6, 6), 1e300)}, "NaN or infinite"),
        ({"data": np.ones((0, 1, 6, 6))}, "empty"),
        ({"data": np.array(["a"])}, "not real numbers"),
    ],
)
def test_unusable_samples(pictures, options, cause):
    with pytest.raises(ValueError, match=cause):
        pictures[1](**options)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_data_files_are_not_unpickled_or_trusted(pictures, tmp_path):
    picture, convert = pictures
    objects = np.array([Trap(tmp_path / "sprung")])
    np.save(tmp_path / "x.npy", objects)
    np.savez(tmp_path / "x.npz", objects)
    for name in ("x.npy", "x.npz"):
        with pytest.raises(ModelFileError, match="pickled"):
            convert(tmp_path / name)
    assert not (tmp_path / "sprung").exists()
    np.save(tmp_path / "x.npy", picture)
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:-9])
    with pytest.raises(ModelFileError, match="truncated"):
        convert(tmp_path / "x.npy")


def test_several_inputs_and_a_built_in_batch_size(tmp_path):
    joined = mx.sym.reshape(mx.sym.concat(mx.sym.var("a"), mx.sym.var("b")), (1, 8))
    symbol = mx.sym.FullyConnected(joined, num_hidden=3)
    files = save(tmp_path, symbol, cases.random_weights(symbol, a=(1, 3), b=(1, 5)))
    np.savez(tmp_path / "both.npz", b=normal(4, 5), a=normal(4, 3))
    report = migrate(*files[:2], tmp_path / "out", data=tmp_path / "both.npz")
    assert report["passed"] and report["samples"] == 4
    assert report["batch_shapes"] == {"a": [1, 3], "b": [1, 5]}
    with pytest.raises(ValueError, match="cannot reshape"):  # MXNet alone would abort
        load_model(*files[:2])(mx.nd.ones((4, 3)), mx.nd.ones((4, 5)))
    with pytest.raises(ValueError, match="say which"):
        migrate(*files[:2], tmp_path / "out", data=files.data)
