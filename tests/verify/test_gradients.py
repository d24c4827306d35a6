"""The ranges of gradients, and the loss scale that `audit` recommends."""

import math

import mxamp
from mxamp import audit

import mxnet as mx
import numpy as np
import pytest
from checkpoint.cases import hybrid_mlp, normal
from mxnet import gluon


class Imperative(gluon.Block):
    def __init__(self):
        super().__init__()
        self.inner = hybrid_mlp()

    def forward(self, x):
        return self.inner(x.reshape(x.shape[0], -1)) * mx.nd.ones((1, 3))


@pytest.mark.filterwarnings("ignore:All children")
@pytest.mark.parametrize("build", [hybrid_mlp, Imperative])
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


@pytest.mark.parametrize("dtype", ["float16", "fastest"])
def test_a_block_is_followed_while_casting_is_on(dtype):
    net, x = Imperative(), mx.nd.array(normal(32, 8))
    net.initialize(mx.init.Xavier())
    net(x)
    expected = [row["op"] for row in audit(net, data=x)["layers"]]
    mxamp.init(dtype)
    assert [row["op"] for row in audit(net, data=x)["layers"]] == expected
