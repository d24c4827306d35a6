"""Whole models from MXNet to onnxruntime. Single operators are in tests/export."""

import json
import re

import mxamp
from mxamp import export_onnx
from mxamp.cli import main
from mxamp.export.onnx import onnx_file
from mxamp.export.registry import TRANSLATORS

import mxnet as mx
import numpy as np
import onnx
import pytest
from checkpoint import cases, training_graphs
from checkpoint.cases import SHARED, as_numpy, forward, mlp, normal, random_weights, save
from export.onnx_runs import Wrapped, run_onnx, worst_error
from model_cases import CASES
from mxnet import sym
from support import run_python, slow_unless

REFUSED = {"CustomOp"}
# An export gives CTC's prediction in place of the loss.
NAMES = [name for name, case in CASES.items() if case.traceable and name != "CTCLoss"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names_of(values):
    return [each.name for each in values]


def left_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", [slow_unless(not CASES[name].deep, name) for name in NAMES])
def test_every_layer_and_family_exports_or_is_refused(name):
    case = CASES[name]
    inputs, net = case.sample(), case.build()
    net.initialize(mx.init.Xavier(factor_type="in", magnitude=2))
    expected, arrays = as_numpy(net(*inputs)), as_numpy(inputs)
    if name in REFUSED:
        with pytest.raises(ValueError, match="no translation to ONNX for"):
            export_onnx(net, "model.onnx", data=arrays, dtype="float32")
        return
    report = export_onnx(net, "model.onnx", data=arrays, dtype="float32")
    assert report["passed"], report["verdict"]
    assert worst_error(run_onnx("model.onnx", *arrays), expected) < 1e-4


@pytest.mark.parametrize("entry", cases.shared_models(with_weights=False))
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="default"),
        pytest.param({"dtype": "float32"}, id="float32", marks=pytest.mark.slow),
        pytest.param({"target": "gpu"}, id="gpu", marks=pytest.mark.slow),
    ],
)
def test_real_models(entry, options, tmp_path, monkeypatch):
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", "NONE")  # which gets lffd-plate wrong
    symbol = mx.sym.load(str(SHARED / entry["symbol"]))
    shapes = {name: tuple(shape) for name, shape in entry["inputs"].items()}
    if entry["params"]:
        params, data = SHARED / entry["params"], {"data": np.load(SHARED / entry["sample"])}
        weights = {k.split(":")[-1]: v.asnumpy() for k, v in mx.nd.load(str(params)).items()}
    else:
        weights, data = random_weights(symbol, **shapes), {k: normal(*v) for k, v in shapes.items()}
        params = save(tmp_path, symbol, weights).params
    report = export_onnx(SHARED / entry["symbol"], params, "model.onnx", data=data, **options)
    assert report["passed"], report["verdict"]
    graph = onnx.load("model.onnx").graph
    assert names_of(graph.input) == list(data) and names_of(graph.output) == symbol.list_outputs()
    is_float32 = "dtype" in options
    assert is_float32 or not entry["params"] or report["size_ratio"] < 0.55
    if not any(output["selected_by"] for output in report["outputs"]):
        found = run_onnx("model.onnx", *data.values())
        assert worst_error(found, forward(symbol, weights, **data)) < (1e-4 if is_float32 else 0.01)


def test_batch_and_image_size_are_dynamic():
    nn = mx.gluon.nn
    net = nn.HybridSequential()
    net.add(nn.Conv2D(8, 3), nn.BatchNorm(), nn.MaxPool2D(ceil_mode=True), nn.GlobalAvgPool2D())
    net.initialize(mx.init.Xavier())
    report = export_onnx(net, "model.onnx", data=normal(2, 3, 12, 12))
    assert report["onnx"]["inputs"][0]["shape"] == ["batch", 3, "height", "width"]
    other = normal(5, 3, 17, 9)
    assert worst_error(run_onnx("model.onnx", other), as_numpy(net(mx.nd.array(other)))) < 0.01


def test_the_length_of_a_sequence_is_dynamic():
    net = mx.gluon.rnn.LSTM(6, 2, bidirectional=True)
    net.initialize(mx.init.Xavier())
    report = export_onnx(net, "model.onnx", data=normal(5, 2, 4))
    assert report["onnx"]["inputs"][0]["shape"] == ["length", "batch", 4]
    other = normal(9, 3, 4)
    assert worst_error(run_onnx("model.onnx", other), as_numpy(net(mx.nd.array(other)))) < 0.01


@pytest.mark.parametrize(("target", "computed_in"), [("cpu", "FLOAT"), ("gpu", "FLOAT16")])
def test_a_weight_that_overflows_stays_float32(target, computed_in, tmp_path):
    symbol, weights = mlp()
    weights["fc3_weight"][0, 0] = 1e5
    files = save(tmp_path, symbol, weights)
    report = export_onnx(*files[:2], "model.onnx", data=files.data, target=target)
    assert [layer["name"] for layer in report["float32_layers"]] == ["fc3"]
    graph = onnx.shape_inference.infer_shapes(onnx.load("model.onnx")).graph
    name_of = onnx.TensorProto.DataType.Name
    types = {each.name: name_of(each.data_type) for each in graph.initializer}
    assert (types["fc0_weight"], types["fc3_weight"]) == ("FLOAT16", "FLOAT")
    values = [*graph.value_info, *graph.output]
    types = {each.name: name_of(each.type.tensor_type.elem_type) for each in values}
    products = [types[node.output[0]] for node in graph.node if node.op_type == "Gemm"]
    assert products == [computed_in] * 3 + ["FLOAT"]


@pytest.mark.parametrize("has_detection", [False, True])
def test_a_training_graph_is_exported_as_deployed(has_detection, tmp_path):
    training, deployed, weights = training_graphs.ssd(has_detection)
    files, x = training_graphs.checkpoint(tmp_path, training, weights), normal(2, 3, 8, 8)
    assert export_onnx(*files, "model.onnx", data=x, dtype="float32")["passed"]
    (found,), (expected,) = run_onnx("model.onnx", x), forward(deployed, weights, data=x)
    kept = expected[..., 0] >= 0
    assert np.array_equal(found[..., 0] >= 0, kept) and kept.any()
    np.testing.assert_allclose(found[kept], expected[kept], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"target": "gpu"}, {"dtype": "bfloat16"}], ids=str)
def test_an_unrolled_cell_starts_from_zeros_at_any_batch_size(options, tmp_path):
    states = [sym.var("init_h"), sym.var("init_c")]
    net, _ = mx.rnn.LSTMCell(6).unroll(3, sym.var("data"), states, merge_outputs=True)
    weights = random_weights(net, data=(4, 3, 5), init_h=(4, 6), init_c=(4, 6))
    save(tmp_path, net, weights)
    report = export_onnx("model", output="model.onnx", data=normal(4, 3, 5), **options)
    assert report["passed"], report["verdict"]
    x, zeros = normal(7, 3, 5), np.zeros((7, 6), "float32")
    expected = forward(net, weights, data=x, init_h=zeros, init_c=zeros)
    assert worst_error(run_onnx("model.onnx", x), expected) < 0.01


@pytest.mark.parametrize("form", [list, lambda x: {f"data{i}": y for i, y in enumerate(x)}])
def test_an_input_that_a_block_ignores_is_left_out(form):
    net = Wrapped(lambda F, dense, a, _, c: dense(a) - c, mx.gluon.nn.Dense(3))
    a, b, c = normal(4, 5), normal(4, 2), normal(4, 3)
    report = export_onnx(net, "model.onnx", data=form([a, b, c]))
    assert report["samples"] == 4 and "'data1'" in " ".join(report["notes"])
    expected = as_numpy(net(*map(mx.nd.array, (a, b, c))))
    assert worst_error(run_onnx("model.onnx", a, c), expected) < 0.01
    assert mxamp.audit(net, data=form([a, b, c]))["samples"] == 4


def test_a_time_major_input_has_its_length_first():
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Embedding(9, 4), mx.gluon.rnn.GRU(4))
    net.initialize()
    report = export_onnx(net, "model.onnx", data=np.arange(21).reshape(7, 3) % 9)
    assert report["onnx"]["inputs"][0]["shape"] == ["length", "batch"]


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_masked_scores_hide_no_error(fill):
    def masked(F, dense, x, mask):
        return dense(x) + (1 - mask) * fill

    too_small = mx.gluon.nn.Dense(6, weight_initializer=mx.init.Normal(1e-9))
    data = [normal(4, 5) * 1e9, np.tile([0, 1, 1], (4, 2))]
    assert not export_onnx(Wrapped(masked, too_small), "model.onnx", data=data)["passed"]
    data[0] /= 1e9
    assert export_onnx(Wrapped(masked, mx.gluon.nn.Dense(6)), "model.onnx", data=data)["passed"]


def test_the_picks_of_topk_are_its_indices():
    net = Wrapped(lambda F, dense, x: F.topk(dense(x), k=2, ret_typ="both"), mx.gluon.nn.Dense(6))
    report = export_onnx(net, "model.onnx", data=normal(16, 5))
    assert [each["selection_agreement"] for each in report["outputs"]] == [1, 1]


def test_the_advised_cut_gives_all_that_the_obstacle_reads(tmp_path):
    trunk, weights = mlp(1, 8)
    halves = sym.split(trunk, 2, name="halves")
    save(
        tmp_path,
        sym.Group(
            [
                sym.linalg.trsm(halves[0], halves[1]),
                sym.linalg.inverse(sym.relu(halves[0], name="relu")),
            ]
        ),
        weights,
    )
    with pytest.raises(ValueError) as refusal:
        export_onnx("model", output="model.onnx", shapes=(4, 8))
    until = re.findall(r"--until (\S+)", str(refusal.value))
    report = export_onnx("model", output="model.onnx", shapes=(4, 8), until=until)
    names = [each["name"] for each in report["outputs"]]
    assert names == ["halves_output0", "halves_output1", "relu_output"]


def test_a_cut_before_the_first_weight_does_not_blame_the_file(tmp_path):
    net = sym.FullyConnected(sym.relu(sym.var("data"), name="first"), num_hidden=3)
    save(tmp_path, net, random_weights(net, data=(4, 5)))
    options = {"shapes": (4, 5), "until": "first", "dtype": "float32"}
    assert export_onnx("model", output="model.onnx", **options)["passed"]


def test_a_block_can_be_excluded():
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(3, prefix="hot_"), mx.gluon.nn.Dense(3))
    net.initialize()
    report = export_onnx(net, "model.onnx", data=normal(4, 5), exclude=net[0])
    assert report["passed"] and [layer["name"] for layer in report["float32_layers"]] == ["hot_fwd"]


def test_all_obstacles_are_listed_with_the_layer_to_cut_at(tmp_path, capfd):
    trunk, weights = mlp(2)
    odd = sym.Group([sym.contrib.fft(trunk, name="odd"), sym.contrib.getnnz(trunk, name="odder")])
    save(tmp_path, odd, weights)
    words = ["export", "model", "-o", "model.onnx", "--shape", "data=4,32"]
    before = left_in(tmp_path)
    assert main(words) == 2 and left_in(tmp_path) == before
    (line,) = capfd.readouterr().err.splitlines()
    assert all(word in line for word in ("fft", "only on a GPU", "getnnz", "odder", "--until fc1"))
    assert main([*words, "--until", "fc1", "--json", "--report", "page.html"]) == 0
    report = json.loads(capfd.readouterr().out)
    assert (
        report["files"] == ["model.onnx"] and "model.onnx" in (tmp_path / "page.html").read_text()
    )
    x = normal(3, 32)
    assert worst_error(run_onnx("model.onnx", x), forward(trunk, weights, data=x)) < 0.01


@pytest.mark.parametrize("fault", ["always", "at another batch size"])
def test_a_wrong_translation_leaves_the_old_file(fault, tmp_path, monkeypatch):
    def wrong(op):
        op.without_effect("act_type", "slope")
        right = op("LeakyRelu", op.x, alpha=0.9)
        return op("Neg", right) if fault == "always" else op("Slice", right, [0], [4], [0])

    monkeypatch.setitem(TRANSLATORS, "LeakyReLU", TRANSLATORS["relu"]._replace(translate=wrong))
    save(tmp_path, *mlp(2))
    (tmp_path / "model.onnx").write_text("old")
    before = left_in(tmp_path)
    assert main(["export", "model", "-o", "model.onnx", "--shape", "data=4,32"]) == 1
    assert left_in(tmp_path) == before and (tmp_path / "model.onnx").read_text() == "old"


def test_a_large_model_has_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "MAX_EMBEDDED_BYTES", 4096)
    symbol, weights = mlp()
    files = save(tmp_path, symbol, weights)
    (tmp_path / "out").mkdir()
    assert export_onnx(*files[:2], "out/model.onnx", data=files.data)["passed"]
    assert left_in(tmp_path / "out") == ["model.onnx", "model.onnx.data"]
    moved, x = (tmp_path / "out").rename(tmp_path / "moved"), normal(3, 32)
    assert worst_error(run_onnx(moved / "model.onnx", x), forward(symbol, weights, data=x)) < 0.01


def test_a_converted_model_exports_and_casting_changes_nothing(tmp_path):
    symbol, weights = mlp()
    files, x = save(tmp_path, symbol, weights), normal(3, 32)
    mxamp.migrate(*files[:2], "low", data=x)
    export_onnx("low", output="plain.onnx", data=x)
    mxamp.init("bfloat16")
    export_onnx("low", output="cast.onnx", data=x)
    mxamp.deinit()
    assert (tmp_path / "plain.onnx").read_bytes() == (tmp_path / "cast.onnx").read_bytes()
    assert worst_error(run_onnx("cast.onnx", x), forward(symbol, weights, data=x)) < 0.01


@pytest.mark.parametrize(
    ("output", "cause"),
    [("model-0000.params", "overwrite"), ("absent/model.onnx", "absent"), (".", "needs a name")],
)
def test_a_bad_output_is_named(output, cause, tmp_path, capfd):
    save(tmp_path, *mlp())
    assert main(["export", "model", "-o", output, "--shape", "data=4,32"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.slow
def test_without_the_extra_one_line_says_what_to_install(tmp_path):
    save(tmp_path, *mlp())
    script = "import sys; sys.modules['onnx'] = None; import mxamp.cli; sys.exit(mxamp.cli.main())"
    done = run_python("-c", script, "export", "model", "-o", "a.onnx", "--shape", "data=4,32")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "[onnx]" in done.stderr
    assert run_python("-c", script, "inspect", "model").returncode == 0
