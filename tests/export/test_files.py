"""What the file declares and holds, the inputs that it is made from, and what a refusal says."""

import errno
import re
import shlex
from pathlib import Path

import mxamp
from mxamp import audit, export_onnx
from mxamp.cli import main
from mxamp.export.onnx import onnx_file
from mxamp.export.operators import elementwise
from mxamp.export.registry import TRANSLATORS

import mxnet as mx
import numpy as np
import onnx
import pytest
from checkpoint.cases import as_numpy, forward, mlp, normal, random_weights, save
from export.onnx_runs import Wrapped, run_onnx, worst_error
from mxnet import sym
from onnx.reference import ReferenceEvaluator

nn = mx.gluon.nn


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sequence(*layers):
    net = nn.HybridSequential()
    net.add(*(x if isinstance(x, nn.HybridBlock) else nn.HybridLambda(x) for x in layers))
    net.initialize(mx.init.Xavier())
    return net


def exported(net, data, **options):
    report = export_onnx(net, "model.onnx", data=data, **options)
    assert report["passed"], report["verdict"]
    return report


SHAPED = {
    "same size": lambda: [nn.Conv2D(2, 3, padding=1)],
    "down and up": lambda: [nn.Conv2D(2, 3, 2, 1), nn.Conv2DTranspose(2, 4, 2, 1)],
    "one window at first": lambda: [nn.MaxPool2D(1, 32)],
    "a limit that is not reached": lambda: [lambda F, x: F.slice(x, (0, 0, 0), (None, 2, 40))],
    "a limit that is reached": lambda: [lambda F, x: F.slice(x, (0, 0, 0), (None, 2, 6))],
    "a slice that must fit": lambda: [lambda F, x: F.slice_axis(x, 2, 1, 6)],
    "a crop": lambda: [lambda F, x: F.Crop(x, h_w=(6, 6))],
}


@pytest.mark.parametrize("name", SHAPED)
def test_the_declared_shape_holds_for_every_input_that_the_file_takes(name):
    facts = exported(sequence(*SHAPED[name]()), normal(2, 2, 8, 8), dtype="float32")["onnx"]
    assert facts["inputs"][0]["shape"][2:] == ["height", "width"]
    declared, session, taken = (
        facts["outputs"][0]["shape"],
        onnx_file.Session(Path("model.onnx")),
        0,
    )
    for height in (1, 3, 7, 8, 33, 70):
        try:
            (y,) = session({"data": normal(3, 2, height, 9)})
        except onnx_file.AmpError:
            continue
        named, taken = {"batch": 3, "height": height, "width": 9}, taken + 1
        promised = [named.get(x, n) if isinstance(x, str) else x for x, n in zip(declared, y.shape)]
        assert tuple(promised) == y.shape
    assert taken >= 4 and (name != "same size" or declared == ["batch", 2, "height", "width"])


def test_float16_is_checked_as_it_is_written(monkeypatch):
    net = sequence(nn.Dense(2, in_units=2, use_bias=False), nn.GELU())
    net[0].weight.set_data(mx.nd.array([[1, 1], [1, -1]]))
    x = np.float32([[20000, 21000], [1, 2]])
    exported(net, x, target="gpu")
    (y,) = ReferenceEvaluator("model.onnx").run(None, {"data": x})
    assert worst_error([y], as_numpy(net(mx.nd.array(x)))) < 0.01

    def overflowing(op):
        return op("Mul", op("Add", *[elementwise.leaky_relu(op)] * 2), 0.5)

    wrong = TRANSLATORS["LeakyReLU"]._replace(translate=overflowing)
    monkeypatch.setitem(TRANSLATORS, "LeakyReLU", wrong)
    assert export_onnx(net, "model.onnx", data=x, target="gpu")["worst_error"] == np.inf


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_classifier_has_no_node_that_only_rearranges_constants(dtype):
    layers = nn.Conv2D(8, 3), nn.PReLU(in_channels=8), nn.GlobalAvgPool2D(), nn.Flatten()
    net = sequence(*layers, lambda F, x: x.reshape((0, -4, 2, -1)), nn.Dense(3, flatten=False))
    exported(net, normal(2, 3, 6, 6), dtype=dtype)
    graph = onnx.load("model.onnx").graph
    ops = [node.op_type for node in graph.node if node.op_type != "Cast"]
    assert ops == ["Conv", "PRelu", "GlobalAveragePool", "Flatten", "Reshape", "MatMul", "Add"]
    assert (8, 1, 1) in [tuple(each.dims) for each in graph.initializer]


def test_unused_regions_are_zeros_and_harm_no_other_row():
    rois = np.float32([[0, 1, 2, 9, 7], [-1] * 5, [0, 3, 3, 8, 11]] * 4)
    x = normal(1, 3, 12, 12)

    def pooled(F, conv, x, rois):
        return F.contrib.ROIAlign(conv(x), rois, (2, 2), 1, sample_ratio=2)

    net = Wrapped(pooled, nn.Conv2D(4, 1))
    exported(net, [x, rois], dtype="float32")
    (found,), is_used = run_onnx("model.onnx", x, rois), rois[:, 0] == 0
    expected = as_numpy(net(mx.nd.array(x), mx.nd.array(rois[is_used])))
    assert not found[~is_used].any() and worst_error([found[is_used]], expected) < 1e-5


@pytest.mark.parametrize("backend", ["MKLDNN", "default"])
@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"target": "gpu"}], ids=str)
def test_a_fused_graph_is_unfolded(backend, options, tmp_path, capfd):
    def conv(x, name):
        x = sym.Convolution(x, num_filter=16, kernel=(3, 3), pad=(1, 1), name=name)
        return sym.BatchNorm(x, fix_gamma=False, name=f"{name}_bn")

    first = sym.Activation(conv(sym.var("data"), "a"), "relu")
    both = sym.Activation(sym.tanh(first) + conv(first, "b"), "relu")
    net = sym.Activation(sym.FullyConnected(both, num_hidden=6, name="fc"), "sigmoid")
    weights, x = random_weights(net, data=(2, 3, 5, 5)), normal(2, 3, 5, 5)
    save(tmp_path, net, weights)
    fused = net.get_backend_symbol("MKLDNN") if backend == "MKLDNN" else in_one_subgraph(net)
    fused.save("model-symbol.json")
    report = export_onnx("model", output="model.onnx", data=x, **options)
    assert report["passed"] and "unfolded" in " ".join(report["notes"])
    assert [each["name"] for each in report["onnx"]["outputs"]] == fused.list_outputs()
    assert worst_error(run_onnx("model.onnx", x), forward(net, weights, data=x)) < 0.01
    assert main(["inspect", "model"]) == 0 and "no translation" not in capfd.readouterr().out


def in_one_subgraph(symbol):
    """As a backend without operators of its own leaves a graph."""
    handle, names = mx.base.SymbolHandle(), ["Convolution", "BatchNorm", "elemwise_add"]
    arguments = mx.base.c_str("default"), len(names), mx.base.c_str_array(names)
    build = mx.base._LIB.MXBuildSubgraphByOpNames
    mx.base.check_call(build(symbol.handle, *arguments, mx.base.ctypes.byref(handle)))
    return sym.Symbol(handle)


@pytest.mark.parametrize("is_hybrid", [True, False])
def test_the_keys_of_a_dict_name_the_outputs(is_hybrid):
    def nested(F, dense, x):
        y = dense(x) if is_hybrid or x.shape else None
        return {"logits": y, "none": None, "states": [x + 1, {"cell": y * 2}]}

    net, x = Wrapped(nested, nn.Dense(3)), normal(4, 5)
    names = [each["name"] for each in exported(net, x)["onnx"]["outputs"]]
    assert names == ["logits_output", "states_0_output", "states_1_cell_output"]
    logits = net.layer(mx.nd.array(x)).asnumpy()
    assert worst_error(run_onnx("model.onnx", x), [logits, x + 1, logits * 2]) < 0.01


@pytest.mark.parametrize(
    ("given", "declared"), [("int64", "int64"), ("uint8", "uint8"), ("int16", "int64")]
)
def test_integer_samples_give_integer_inputs_on_request(given, declared):
    net = Wrapped(lambda F, embed, ids, x: embed(ids) + x, nn.Embedding(9, 64))
    ids, x = (np.arange(6).reshape(2, 3) + 1).astype(given), normal(2, 3, 64)
    assert exported(net, [ids, x])["onnx"]["inputs"][0]["dtype"] == "float32"
    ports = exported(net, [ids, x], integer_inputs=True)["onnx"]["inputs"]
    assert [each["dtype"] for each in ports] == [declared, "float32"]
    expected = as_numpy(net(mx.nd.array(ids), mx.nd.array(x)))
    assert worst_error(run_onnx("model.onnx", ids.astype(declared), x), expected) < 0.01


def test_gluons_transforms_take_pictures_of_bytes():
    transforms = mx.gluon.data.vision.transforms
    net = sequence(
        transforms.Resize(6), transforms.ToTensor(), transforms.Normalize(0.4, 0.2), nn.Conv2D(2, 3)
    )
    pictures = np.random.randint(0, 256, (2, 9, 11, 3), "uint8")
    exported(net, pictures, integer_inputs=True)
    expected = as_numpy(net(mx.nd.array(pictures[:1, :7])))
    assert worst_error(run_onnx("model.onnx", pictures[:1, :7]), expected) < 0.01


@pytest.mark.parametrize(
    "data", ["x.npz", "named.npz", ["a.npy", "b.npy"], ["data1=b.npy", "data0=a.npy"]], ids=str
)
def test_a_block_whose_shapes_are_not_known_takes_files(data):
    a, b = normal(4, 5), normal(4, 3)
    np.save("a.npy", a), np.save("b.npy", b)
    np.savez("x.npz", a, b), np.savez("named.npz", data1=b, data0=a)
    nets = [Wrapped(lambda F, dense, a, b: dense(a) * b, nn.Dense(3)) for _ in range(2)]
    assert audit(nets[0], data=data)["samples"] == exported(nets[1], data)["samples"] == 4
    assert (
        worst_error(run_onnx("model.onnx", a, b), as_numpy(nets[1](*map(mx.nd.array, (a, b)))))
        < 0.01
    )


def test_advice_can_be_followed_where_layers_share_a_name(capfd):
    def steps(F, dense, x):
        return F.linalg.inverse(F.concat(*(F.linalg.potrf(dense(y)) for y in (dense(x), x, -x))))

    net, x = Wrapped(steps, nn.Dense(4, in_units=4, prefix="head_")), normal(4, 4)
    symbol = net(sym.var("data"))
    save(Path(), symbol, {k: v.data().asnumpy() for k, v in net.collect_params().items()}, x)
    words = ["export", "model", "-o", "model.onnx", "--data", "model.npy"]
    assert main(words) == 2
    (line,) = capfd.readouterr().err.splitlines()
    advice = shlex.split(re.search(r"--until.*", line)[0])
    assert advice[1::2] == ["head_fwd@2", "head_fwd@3", "head_fwd@4"] and main(words + advice) == 0
    expected = [net.layer(mx.nd.array(y)) for y in (net.layer(mx.nd.array(x)), x, -x)]
    assert worst_error(run_onnx("model.onnx", x), as_numpy(expected)) < 0.01
    assert main([*words, "--until", "head_fwd"]) == 0 and len(run_onnx("model.onnx", x)) == 4


def test_what_follows_an_obstacle_is_not_blamed_as_well():
    def unique(F, dense, x):
        return F.np.sum(F.np.tanh(F.np.unique(dense(x))) * 2, axis=0)

    mx.npx.set_np()
    with pytest.raises(ValueError) as refusal:
        exported(Wrapped(unique, nn.Dense(3, in_units=5)), normal(4, 5))
    assert str(refusal.value).count("(in ") == 1 and "_npi_unique" in str(refusal.value)


@pytest.mark.parametrize("key", ["tolerance", "dtype", "target", "shapes", "until", "exclude"])
def test_a_message_never_holds_an_array(key):
    with pytest.raises((TypeError, ValueError)) as refusal:
        exported(sequence(nn.Dense(3)), normal(4, 5), **{key: np.full((40, 5), 7.25)})
    assert "7.25" not in str(refusal.value) and "ambiguous" not in str(refusal.value)


def test_a_failed_write_names_the_users_file(monkeypatch, tmp_path):
    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match=r"No space left on device: 'model.onnx'$"):
        exported(sequence(nn.Dense(3)), normal(4, 5))
    assert not list(tmp_path.iterdir())


def test_a_fixed_size_leaves_the_batch_dynamic_and_computes_no_shape(capfd):
    def shuffle(F, x):
        return x.reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2))

    net, x = sequence(nn.Conv2D(6, 1), shuffle), normal(3, 2, 4, 5)
    net.hybridize(), net(mx.nd.array(x)), net.export("model"), np.save("x.npy", x[:2])
    options = ["--data", "x.npy", "--dtype", "float32", "--fixed-size", "--integer-inputs"]
    assert main(["export", "model", "-o", "model.onnx", *options]) == 0
    assert "float32 (batch, 2, 4, 5)" in capfd.readouterr().out
    ops = [node.op_type for node in onnx.load("model.onnx").graph.node]
    assert ops == ["Conv", "Reshape", "Transpose", "Reshape"]
    assert worst_error(run_onnx("model.onnx", x), as_numpy(net(mx.nd.array(x)))) < 1e-5


def test_the_search_is_repeated_if_onnxruntime_only_just_misses(monkeypatch, tmp_path):
    """A translation that is a little off stands for a runtime that rounds differently."""
    files = save(tmp_path, *mlp(16))
    tolerance = 1.05 * export_onnx(*files[:2], "model.onnx", data=files.data)["worst_error"]

    def a_little_off(op):
        y = elementwise.leaky_relu(op)
        return op("Mul", y, 1 + tolerance / 2) if op.node.name == "act0" else y

    wrong = TRANSLATORS["LeakyReLU"]._replace(translate=a_little_off)
    monkeypatch.setitem(TRANSLATORS, "LeakyReLU", wrong)
    report = export_onnx(*files[:2], "model.onnx", data=files.data, tolerance=tolerance)
    assert report["passed"] and 0 < len(report["float32_layers"]) < 16


def test_astype_in_a_block_that_is_not_hybrid_is_a_cast():
    def whole(F, dense, x):
        return dense((x * x.shape[1]).astype("int32").astype("float32").copy())

    net, x = Wrapped(whole, nn.Dense(3)), normal(4, 5)
    assert "not hybrid" in exported(net, x, dtype="float32")["notes"][0]
    assert worst_error(run_onnx("model.onnx", x), as_numpy(net(mx.nd.array(x)))) < 1e-5


def test_an_extent_that_python_code_reads_is_not_dynamic():
    net = Wrapped(lambda F, dense, x: dense(x.sum(axis=1) / x.shape[1]), nn.Dense(3))
    (port,) = exported(net, normal(4, 6, 5), dtype="float32")["onnx"]["inputs"]
    assert port["shape"] == ["batch", 6, 5]


class Attention(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.before, self.after = mx.gluon.nn.LayerNorm(), mx.gluon.nn.LayerNorm()
        self.q, self.k, self.v, self.out = (mx.gluon.nn.Dense(32, flatten=False) for _ in range(4))

    def hybrid_forward(self, F, x, mask):
        x = self.before(x)
        q, k, v = (f(x).reshape((0, 0, 4, 8)).swapaxes(1, 2) for f in (self.q, self.k, self.v))
        scores = F.batch_dot(q, k, transpose_b=True) / 8**0.5
        scores = F.broadcast_add(scores, (1 - mask.expand_dims(1).expand_dims(2)) * -1e4)
        y = F.batch_dot(F.softmax(scores), v).swapaxes(1, 2).reshape((0, 0, 32))
        return self.after(x + self.out(y))


@pytest.mark.slow
def test_onnxruntimes_optimizer_fuses_attention_with_its_batch_first(tmp_path):
    pytest.importorskip("sympy")
    from onnxruntime.transformers.optimizer import optimize_model

    net, path = Attention(), tmp_path / "model.onnx"
    net.initialize(mx.init.Xavier())
    data = [np.random.randn(2, 5, 32).astype("float32"), np.float32(np.arange(5) < [[5], [3]])]
    assert mxamp.export_onnx(net, path, data=data)["passed"]
    fused = optimize_model(str(path))
    assert fused.get_fused_operator_statistics()["Attention"] == 1
    fused.save_model_to_file(str(path))
    expected = net(*map(mx.nd.array, data)).asnumpy()
    np.testing.assert_allclose(run_onnx(path, *data)[0], expected, atol=0.01)
