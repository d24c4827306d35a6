"""`export_torch`: the written module, as its user runs and trains it."""

import json

import mxamp
from mxamp.cli import main
from mxamp.export.torch import operators, samplers

import mxnet as mx
import numpy as np
import pytest
from checkpoint.cases import normal
from export.torch_runs import assert_passes_ruff, exported, in_torch, needs_torch
from mxnet import gluon
from mxnet.gluon import nn, rnn
from mxnet.gluon.contrib import nn as contrib
from mxnet.gluon.contrib import rnn as contrib_rnn

slow, S = pytest.mark.slow, mx.sym


def chain(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    net.initialize(mx.init.Uniform(0.4))
    return net


def checkpoint(prefix, symbol, **shapes):
    args, _, aux = symbol.infer_shape(**shapes)
    params = [
        {k: mx.nd.random.uniform(0.1, 1, s) for k, s in zip(names, each) if k not in shapes}
        for names, each in ((symbol.list_arguments(), args), (symbol.list_auxiliary_states(), aux))
    ]
    mx.model.save_checkpoint(str(prefix), 0, symbol, *params)
    return prefix


class Branches(gluon.HybridBlock):
    def __init__(self, *branches):
        super().__init__()
        for branch in branches:
            self.register_child(branch)

    def hybrid_forward(self, F, x):
        return [branch(x) for branch in self._children.values()]


class Unrolled(gluon.HybridBlock):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def hybrid_forward(self, F, x):
        self.cell.reset()
        return self.cell.unroll(3, x, merge_outputs=True)[0]


def reshaped(*shape):
    return nn.HybridLambda(lambda F, x: x.reshape(shape))


@slow
@needs_torch
def test_gluons_layers_become_pytorchs_and_run_under_autocast_and_compile(tmp_path):
    activations = nn.PReLU(in_channels=4), nn.ELU(), nn.SELU(), nn.GELU(), nn.Swish()
    norms = nn.BatchNorm(), nn.BatchNorm(axis=3), nn.InstanceNorm(), nn.GroupNorm(2), nn.LayerNorm()
    pools = nn.MaxPool2D(3, 2, ceil_mode=True), nn.AvgPool2D(2, 1, 1, count_include_pad=False)
    cells = [
        rnn.BidirectionalCell(rnn.LSTMCell(3), rnn.GRUCell(3)),
        rnn.ResidualCell(rnn.RNNCell(48)),
        rnn.ZoneoutCell(rnn.GRUCell(3), 0.2, 0.2),
        contrib_rnn.VariationalDropoutCell(contrib_rnn.LSTMPCell(4, 2), 0.1, 0.1, 0.1),
    ]
    fused = rnn.LSTM(3, 2, "NTC", 0.2, True), rnn.GRU(3, layout="NTC"), rnn.RNN(3, layout="NTC")
    net = Branches(
        *(chain(nn.Conv2D(4, 3, padding=1), each) for each in (*activations, *norms, *pools)),
        chain(nn.ReflectionPad2D(1), nn.Conv2DTranspose(4, 3, 2, 1, 1), contrib.PixelShuffle2D(2)),
        chain(nn.Conv2D(4, 1), contrib.SyncBatchNorm(num_devices=2), nn.GlobalMaxPool2D()),
        chain(reshaped(0, 0, -1), nn.Conv1D(2, 3), nn.Conv1DTranspose(2, 3), nn.AvgPool1D()),
        chain(reshaped(0, 1, 3, 6, 8), nn.Conv3D(2, 2), nn.MaxPool3D(), nn.GlobalAvgPool3D()),
        chain(nn.Dropout(0.3, (2, 3)), nn.Flatten(), nn.Dense(5, "softrelu"), nn.LeakyReLU(0.2)),
        *(chain(reshaped(0, 0, -1), each) for each in (*fused, *map(Unrolled, cells))),
    )
    report, source = exported(net, tmp_path, normal(4, 3, 6, 8))
    for kind in ("Conv2d", "BatchNorm2d", "PReLU", "LSTM", "GRU", "RNN", "LayerNorm", "Dropout"):
        assert f"= nn.{kind}(" in source
    trained = {k for k, v in net.collect_params().items() if v.grad_req != "null"}
    assert {x["source"] for x in report["torch"]["parameters"] if x["trainable"]} == trained
    assert_passes_ruff(tmp_path)
    x = normal(7, 3, 6, 8)
    code = """
        plain = net(*given)
        torch._dynamo.config.allow_rnn = True
        compiled = torch.compile(net, backend="eager", fullgraph=True)(*given)
        torch.backends.mkldnn.enabled = False  # its LSTM has no bfloat16 on every CPU
        with torch.autocast("cpu", torch.bfloat16):
            low = net(*given)
        result = [[y.float().tolist() for y in each] for each in (plain, compiled, low)]
    """
    expected = [each.asnumpy() for each in net(mx.nd.array(x))]
    for outputs, tolerance in zip(in_torch(tmp_path, code, x), (1e-5, 1e-5, 0.05)):
        for found, wanted in zip(outputs, expected):
            assert np.linalg.norm(found - wanted) < tolerance * np.linalg.norm(wanted)


class Tied(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 6)
        self.norm = nn.BatchNorm(momentum=0.7, epsilon=0.01, scale=False)
        self.fixed = nn.BatchNorm(use_global_stats=True)
        self.frozen, self.twice, self.teacher = nn.Dense(6), nn.Dense(6), nn.Dense(6)
        self.drop = nn.Dropout(0.25)
        self.scores = nn.Dense(9, in_units=6, params=self.embedding.params, use_bias=False)
        self.offset = self.params.get_constant("offset", normal(1, 9))
        self.frozen.collect_params().setattr("grad_req", "null")

    def hybrid_forward(self, F, ids, offset):
        x = self.fixed(self.norm(self.embedding(ids).mean(axis=1)))
        x = self.twice(self.twice(self.frozen(x)).tanh()) + F.stop_gradient(self.teacher(x))
        return F.broadcast_add(self.scores(x), offset), self.drop(F.ones_like(x))


@slow
@needs_torch
def test_a_step_of_training_changes_what_it_changes_in_mxnet(tmp_path):
    net, ids = Tied(), np.random.randint(0, 9, (200, 3)).astype("float32")
    net.initialize(mx.init.Uniform(0.5))
    report, _ = exported(net, tmp_path, ids)
    code = """
        scores, mask = net.train()(*given)
        scores.square().mean().backward()
        for param in net.parameters():
            param.data -= 0 if param.grad is None else 0.5 * param.grad
        state = {key: value.tolist() for key, value in net.state_dict().items()}
        result = state, float((mask == 0).float().mean()), len(list(net.parameters()))
    """
    state, dropped, count = in_torch(tmp_path, code, ids)
    with mx.autograd.record():
        loss = net(mx.nd.array(ids))[0].square().mean()
    loss.backward()
    gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.5}).step(1, True)
    params, rows = net.collect_params(), report["torch"]["parameters"]
    assert abs(dropped - 0.25) < 0.06 and count == len(rows) == 11
    for row in rows:
        expected = params[row["source"]].data().asnumpy() if row["source"] else 1
        np.testing.assert_allclose(state[row["name"]], expected, atol=1e-5, err_msg=row["name"])
    for layer in (net.norm, net.fixed):
        for key in ("running_mean", "running_var"):
            expected = getattr(layer, key).data().asnumpy()
            np.testing.assert_allclose(state[f"{layer.name}.{key}"], expected, 1e-3, 1e-6)


@slow
@needs_torch
def test_names_show_the_blocks_of_a_file_and_never_become_code(tmp_path, capsys):
    x, evil = S.var("class"), 'x"\n);raise SystemExit#'
    for number, width in enumerate((4, 6)):
        name = f"stage1_unit{number}"
        y = S.BatchNorm(
            S.Convolution(x, kernel=(1, 1), num_filter=width, name=f"{name}_conv"),
            name=f"{name}_bn",
        )
        x = y + S.Convolution(x, kernel=(1, 1), num_filter=width, name=f"{name}_skip")
    for name in ("forward", "0", "名前", "EVIL", "a.b", "a_b"):
        x = S.FullyConnected(x, num_hidden=3, name=name) / 3
    prefix = checkpoint(tmp_path / "m", S.Group([x, x.argmax(1)]), **{"class": (4, 2, 3, 3)})
    graph, params = tmp_path / "m-symbol.json", str(tmp_path / "m-0000.params")
    graph.write_text(graph.read_text().replace("EVIL", json.dumps(evil)[1:-1]))
    mx.nd.save(params, {k.replace("EVIL", evil): v for k, v in mx.nd.load(params).items()})
    np.save(tmp_path / "x.npy", normal(4, 2, 3, 3))
    words = ["export", str(prefix), "--to", "torch", "--data", str(tmp_path / "x.npy")]
    words += ["-o", str(tmp_path / "out"), "--report", str(tmp_path / "page.html")]
    assert main(words) == 0 and "Exported to PyTorch" in capsys.readouterr().out
    source = (tmp_path / "out" / "model.py").read_text()
    assert "self.stage1_unit1 = Unit(in_channels=4, out_channels=6)" in source
    assert "self.x_raise_SystemExit = nn.Linear(3, 3)" in source
    assert_passes_ruff(tmp_path / "out")
    (tmp_path / "out" / "model.py").write_text(edited := source + "# mine\n")
    assert main(words) == 2 and "would be lost" in capsys.readouterr().err
    assert (tmp_path / "out" / "model.py").read_text() == edited


@slow
@needs_torch
@pytest.mark.parametrize(
    ("op", "wrong", "verdict"),
    [
        ("_copy", "{}", "PyTorch's gradient for"),
        ("tanh", "torch.sin({})", "PyTorch does not agree with the original: "),
        ("tanh", "torch.tanh({})[:200]", "does not agree with the original at batch=201"),
    ],
)
def test_a_wrong_translation_writes_nothing(op, wrong, verdict, tmp_path, monkeypatch):
    monkeypatch.setitem(operators.RULES, op, lambda _, step: wrong.format(step.x))
    net = Tied()
    net.initialize(mx.init.Uniform(0.5))
    report = mxamp.export_torch(net, tmp_path / "out", data=np.random.randint(0, 9, (200, 3)))
    assert not report["passed"] and verdict in report["verdict"] and not list(tmp_path.iterdir())


class Imperative(gluon.Block):
    def __init__(self):
        super().__init__()
        self.dense = nn.Dense(3, flatten=False)

    def forward(self, x):
        return self.dense(x).sum(axis=1) / x.shape[1] * mx.nd.array([1, 2, 3])


@slow
@needs_torch
def test_what_python_code_decided_is_neither_trained_nor_resized(tmp_path):
    net, x = Imperative(), normal(4, 5, 2)
    net.initialize(mx.init.Uniform(0.5))
    exported(chain(nn.Dense(2)), tmp_path, x)  # an unedited export is replaced
    facts = exported(net, tmp_path, x)[0]["torch"]
    assert facts["inputs"][0]["shape"] == ["batch", 5, 2]
    assert [each["trainable"] for each in facts["parameters"]] == [True, True, False]
    code = """
        try:
            result = net(*given).tolist()
        except ValueError as error:
            result = str(error)
    """
    assert in_torch(tmp_path, code, normal(4, 6, 2)) == "data must have size 5 on axis 1"


class Sampling(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Dense(3, "softrelu"), nn.Dense(4)

    def hybrid_forward(self, F, x):
        code = self.encoder(x)
        noisy = code * F.random.normal_like(code, 1, 2) + F.sample_uniform(-code, code)
        others = F.sample_gamma(code, code, shape=2), F.random.poisson(3, (5,))
        return self.decoder(noisy), *others, F.sample_exponential(code)


@slow
@needs_torch
def test_a_model_that_samples_is_checked_on_the_originals_draws(tmp_path, monkeypatch):
    net, x = Sampling(), normal(64, 5)
    net.initialize(mx.init.Uniform(0.3))
    facts = exported(net, tmp_path, x)[0]["torch"]
    assert len(facts["draws"]) == 5 and [x["trainable"] for x in facts["parameters"]] == [True] * 4
    assert_passes_ruff(tmp_path)
    wrong = "(torch.randn({size}) * {0} + {1})"
    monkeypatch.setitem(samplers._SAMPLERS, "normal", ("loc scale", wrong))
    verdict = mxamp.export_torch(net, tmp_path / "other", data=x)["verdict"]
    assert "draws from another distribution" in verdict


def test_all_that_has_no_translation_is_refused_at_once(tmp_path):
    x = S.FullyConnected(S.var("data"), num_hidden=6)
    x = S.reshape(x, (0, 1, 6), name="boxes")
    heads = [S.contrib.box_nms(x, name="nms"), S.shuffle(x, name="noise")]
    prefix = checkpoint(tmp_path / "m", S.Group(heads), data=(2, 3))
    with pytest.raises(ValueError, match="no translation to PyTorch") as refusal:
        mxamp.export_torch(prefix, output=tmp_path / "out", data=normal(2, 3))
    assert all(each in str(refusal.value) for each in ("'nms'", "'noise'", "--until boxes"))
    assert not (tmp_path / "out").exists()


def test_a_python_without_pytorch_is_named_as_the_cause(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import no_such_torch")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(mxamp.AmpError, match=r"pip install 'mxamp\[torch\]'"):
        mxamp.export_torch(chain(nn.Dense(2)), tmp_path / "out", data=normal(2, 3))
    assert not (tmp_path / "out").exists()


@slow
@needs_torch
def test_one_sample_is_too_few_for_batch_norm(tmp_path):
    with pytest.raises(mxamp.AmpError, match="at least two samples"):
        exported(chain(nn.Dense(3), nn.BatchNorm()), tmp_path, normal(1, 4))
