import math
import shutil
import subprocess
from html.parser import HTMLParser

import mxamp
from mxamp.migration import audit, migrate
from mxamp.migration.effects import measure_effects

import mxnet as mx
import numpy as np
import pytest
from migration import cases
from migration.cases import forward, mlp, normal, save
from mxnet import gluon
from support import relative_error, rounded


def test_ranges_and_effects_match_numpy(tmp_path):
    symbol, weights = mlp(3)
    weights["fc1_weight"][:8] *= 1e-9
    files = save(tmp_path, symbol, weights)
    before, data = set(tmp_path.iterdir()), np.load(files.data)
    report = audit(files.symbol, files.params, data=files.data, target="cpu")
    assert report["passed"] and set(tmp_path.iterdir()) == before
    effects = [row["effect"] for row in report["layers"]]
    assert effects == sorted(effects, reverse=True) and len(effects) == 3
    row = next(row for row in report["layers"] if row["name"] == "fc1")
    assert row["weights"]["flush_share"] == 8 * 32 / (33 * 32)
    assert row["weights"]["max_abs"] == np.abs(weights["fc1_weight"]).max()
    first_two = {k: v for k, v in weights.items() if not k.startswith("fc2")}
    (hidden,) = forward(symbol.get_internals()["fc1_output"], first_two, data=data)
    exponents, counts = np.unique(np.frexp(hidden)[1] - 1, return_counts=True)
    assert row["activations"]["histogram"] == dict(zip(map(str, exponents), counts))
    alone = {**weights, "fc1_weight": rounded(weights["fc1_weight"], "float16").astype("f")}
    expected = relative_error(
        forward(symbol, alone, data=data), forward(symbol, weights, data=data)
    )
    assert row["effect"] == pytest.approx(expected, rel=0.01)


def test_the_worst_layer_comes_first(tmp_path):
    symbol, weights = mlp(5)
    weights["fc3_weight"][0, :4] = 1e5
    weights["fc2_weight"][:4] *= 1e-2
    report = audit(*save(tmp_path, symbol, weights)[:2], shapes=(8, 32))
    worst = report["layers"][0]
    assert not report["passed"] and "'fc3'" in report["verdict"]
    assert (worst["name"], worst["effect"]) == ("fc3", math.inf)
    assert worst["weights"]["overflow_share"] == 4 / (33 * 32)


def test_a_variance_that_would_overflow_is_pointed_out(tmp_path):
    symbol = mx.sym.BatchNorm(mlp(2)[0], name="bn")
    weights = cases.random_weights(symbol, data=(1, 32))
    weights["bn_moving_var"][0] = 130243
    report = audit(*save(tmp_path, symbol, weights)[:2], data=normal(4, 32))
    assert report["passed"] and "bn_moving_var" in report["notes"][0]
    assert report["layers"][0]["name"] == "bn"


def test_the_culprit_among_thousands_is_measured_alone():
    runs = []

    def error_of(low):
        runs.append(low)
        return 1.0 if "1234" in low else 1e-4 * len(low) ** 0.5

    effects = measure_effects([str(i) for i in range(5000)], error_of)
    assert len(runs) == 128 and len(effects) == 5000
    assert [name for name, effect in effects.items() if effect.error == 1] == ["1234"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


HOSTILE = "<img src=x onerror=\"document.title='hit'\"></td><script>document.title='hit'</script>"


@pytest.fixture(params=["audit", "convert"])
def page(request, tmp_path):
    symbol, weights = mlp(2)
    symbol = mx.sym.FullyConnected(symbol, num_hidden=2, no_bias=True, name=HOSTILE)
    files = save(
        tmp_path, symbol, {**weights, f"{HOSTILE}_weight": normal(2, 32) * 1e5}, name="<b>"
    )
    options = {"data": files.data, "report": tmp_path / "report.html"}
    if request.param == "audit":
        return options["report"], audit(*files[:2], **options)
    return options["report"], migrate(*files[:2], tmp_path / "out", **options)


def test_the_page_is_self_contained_and_names_stay_text(page):
    path, report = page
    parsed = Page(path.read_text(encoding="utf-8"))
    assert HOSTILE in parsed.text and {"svg", "table"} <= parsed.tags
    assert parsed.text.index(report["verdict"]) < parsed.text.index("Layers, worst first")
    assert not parsed.tags & {"script", "img", "link", "b"}
    assert not parsed.attributes & {"src", "href", "onerror"}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("page", ["audit"], indirect=True)
def test_the_page_in_a_browser(page, tmp_path):
    flags = (
        "--headless --no-sandbox --disable-gpu --disable-background-networking "
        "--disable-component-update --no-first-run --dump-dom"
    )
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'p'}", page[0].as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>mxamp audit" in dom and HOSTILE in Page(dom).text


class Imperative(gluon.Block):
    def __init__(self):
        super().__init__()
        self.inner = hybrid()

    def forward(self, x):
        return self.inner(x.reshape(x.shape[0], -1)) * mx.nd.ones((1, 3))


def hybrid():
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(16, activation="relu"), gluon.nn.BatchNorm(), gluon.nn.Dense(3))
    return net


@pytest.mark.filterwarnings("ignore:All children")
@pytest.mark.parametrize("build", [hybrid, Imperative])
@pytest.mark.parametrize("hybridize", [False, True])
def test_gradients_and_the_recommended_scale(build, hybridize, tmp_path):
    net, loss = build(), gluon.loss.SoftmaxCrossEntropyLoss(weight=1e-2)
    net.initialize(mx.init.Xavier())
    net.hybridize(hybridize)
    x, y = mx.nd.array(normal(32, 8)), mx.nd.arange(32) % 3
    expected = net(x).asnumpy()
    report = audit(net, data=x, loss=loss, label=y, report=tmp_path / "r.html")
    assert np.array_equal(net(x).asnumpy(), expected)  # running statistics included
    trained = [p for p in net.collect_params().values() if p.grad_req != "null"]
    assert not any(p.grad().asnumpy().any() for p in trained)

    def gradients(scale):
        with mx.autograd.record():
            scaled = loss(net(x), y) * scale
        scaled.backward()
        return [np.abs(p.grad().asnumpy()).max() for p in trained]

    rows = [row for row in report["layers"] if row["op"] == "FullyConnected"]
    dense = [g for g, p in zip(gradients(1), trained) if "dense" in p.name]
    assert max(row["weight_gradients"]["max_abs"] for row in rows) == pytest.approx(
        max(dense), 1e-3
    )
    assert len(rows) == 2 and all(row["activation_gradients"]["max_abs"] > 0 for row in rows)
    scale = report["recommended_loss_scale"]
    assert math.log2(scale).is_integer()
    assert "Start with a loss scale" in (tmp_path / "r.html").read_text()
    mxamp.init()
    assert np.isfinite(gradients(scale)).all() and not np.isfinite(gradients(scale * 16)).all()


def test_a_block_that_has_never_run_and_a_label_among_the_data():
    net = hybrid()
    net.initialize()
    mxamp.init()
    report = audit(net, (normal(4, 8), np.zeros(4)), loss=gluon.loss.SoftmaxCELoss())
    assert report["passed"] and report["recommended_loss_scale"] > 1
    assert "recommended_loss_scale" not in audit(net, shapes=(4, 8))
    with pytest.raises(ValueError, match="loss is not finite"):
        audit(net, normal(4, 8), loss=lambda output: output / 0)
