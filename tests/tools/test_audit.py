import math

import mxamp
from mxamp import audit

import mxnet as mx
import numpy as np
import pytest
from checkpoint import cases
from checkpoint.cases import forward, hybrid_mlp, mlp, normal, save
from mxnet import gluon
from support import rounded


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
    (found,), (original,) = forward(symbol, alone, data=data), forward(symbol, weights, data=data)
    spreads = np.maximum(original.std(axis=1), np.quantile(original.std(axis=1), 0.25))
    errors = np.sqrt(np.mean((found - original) ** 2, axis=1)) / spreads
    assert row["effect"] == pytest.approx(errors.max(), rel=0.01)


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


def test_with_a_loss_the_model_is_measured_in_train_mode():
    net = gluon.nn.HybridSequential(prefix="")
    net.add(gluon.nn.BatchNorm(prefix="bn_"), gluon.nn.Dense(4, prefix="hot_", in_units=64))
    net.initialize()
    net[1].weight.set_data(normal(4, 64) * 8000)
    x, y = normal(32, 64, seed=1) / 100, np.arange(32) % 4  # batch statistics blow x up
    assert audit(net, x)["verdict"].startswith("Safe")
    report = audit(net, x, loss=gluon.loss.SoftmaxCELoss(), label=y)
    assert report["train_mode"] and not report["passed"] and "'hot_fwd'" in report["verdict"]
    assert report["layers"][0]["activations"]["overflow_share"] > 0
    assert (net[0].running_var.data().asnumpy() == 1).all()


def test_a_block_that_has_never_run_and_a_label_among_the_data():
    net = hybrid_mlp()
    net.initialize()
    mxamp.init()
    report = audit(net, (normal(4, 8), np.zeros(4)), loss=gluon.loss.SoftmaxCELoss())
    assert report["passed"] and report["recommended_loss_scale"] > 1
    assert "recommended_loss_scale" not in audit(net, shapes=(4, 8))
    with pytest.raises(ValueError, match="loss is not finite"):
        audit(net, normal(4, 8), loss=lambda output: output / 0)
