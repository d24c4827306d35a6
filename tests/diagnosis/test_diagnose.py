"""`diagnose`, and `run_step(repair=True)`."""

import random

import mxamp

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from support import values_of, weights_of

nn = gluon.nn
hybrid_or_not = pytest.mark.parametrize("hybrid", [False, True])


def hot(hybrid, prefix="", scaler=None):
    """Overflows in `hot`, in train mode only: BatchNorm blows its small input up."""
    mx.random.seed(0)
    net = nn.HybridSequential(prefix=prefix)
    with net.name_scope():
        net.add(nn.BatchNorm(prefix="bn_"), nn.Dropout(0.1), nn.Dense(4, prefix="hot_"))
        net.add(nn.LayerNorm(prefix="ln_"), nn.Dense(3, prefix="out_"))
    net.initialize()
    x, y = nd.random.normal(scale=0.01, shape=(32, 64)), nd.arange(32) % 3
    net(x)
    net[2].weight.set_data(nd.random.normal(scale=8000, shape=(4, 64)))
    net.hybridize(hybrid)
    trainer = mxamp.init_trainer(gluon.Trainer(net.collect_params(), "sgd"), scaler)
    loss = gluon.loss.SoftmaxCELoss()
    return net, trainer, lambda: loss(net(x), y)


def chain(weights, hybrid, scaler=None):
    net = nn.HybridSequential()
    for number, weight in enumerate(weights):
        constant = mx.init.Constant(weight)
        net.add(
            nn.Dense(1, None, False, in_units=1, weight_initializer=constant, prefix=f"l{number}_")
        )
    net.initialize()
    net.hybridize(hybrid)
    return net, mxamp.init_trainer(gluon.Trainer(net.collect_params(), "sgd"), scaler)


@hybrid_or_not
@pytest.mark.parametrize("way", ["init", "auto", "cast_model"])
def test_it_names_the_layer_that_overflows_in_train_mode(way, hybrid):
    net, trainer, compute_loss = hot(hybrid)
    mxamp.cast_model(net) if way == "cast_model" else mxamp.init(auto=way == "auto")
    found = mxamp.diagnose(trainer, compute_loss)
    keys = "phase", "layer", "operator", "float32_fails", "exclude"
    assert [found[key] for key in keys] == [
        "forward",
        "hot_fwd",
        "FullyConnected",
        False,
        ["hot_fwd"],
    ]
    assert 1e5 < found["range"][1] < 1e6 and "exclude=['hot_fwd']" in str(found)
    with mxamp.autocast(exclude=found["exclude"]):
        assert mxamp.run_step(trainer, compute_loss, 32).applied


@hybrid_or_not
def test_it_changes_nothing(hybrid):
    def state(diagnoses):
        net, trainer, compute_loss = hot(hybrid)
        np.random.seed(0), random.seed(0)
        with autograd.record(), mxamp.autocast(enabled=False):
            loss = compute_loss()
        with mxamp.scale_loss(loss, trainer) as scaled:
            scaled.backward()
        nd.waitall()

        def noisy():
            noise = (
                nd.random.normal(shape=32)
                + nd.random.uniform_like(loss)
                + nd.shuffle(loss.detach())
            )
            return compute_loss() + noise + np.random.rand() + random.random()

        if diagnoses:
            assert mxamp.diagnose(trainer, noisy)["exclude"]
        draws = [nd.random.normal().asscalar(), np.random.rand(), random.random()]
        with autograd.train_mode():
            draws += list(nd.Dropout(nd.ones(32)).asnumpy())
        gradient = values_of(net[2].weight.grad()).ravel()
        assert trainer.step(32).applied
        return [*draws, *gradient, *weights_of(net), trainer.loss_scaler.state_dict()]

    mxamp.init()
    assert state(diagnoses=True) == state(diagnoses=False)


@hybrid_or_not
def test_the_list_has_every_layer_that_is_needed_and_no_other(hybrid):
    net, trainer = chain([1, 300, 300, 1, 1e-4, 1, 1], hybrid)
    mxamp.init()
    found = mxamp.diagnose(trainer, lambda: net(nd.ones((1, 1))))
    assert found["layer"] == "l2_fwd" and found["range"] == (90_000, 90_000)
    assert found["exclude"] == ["l2_fwd", "l3_fwd", "l4_fwd"]


@hybrid_or_not
def test_it_follows_an_underflow_back_from_the_operator_that_it_breaks(hybrid):
    net, trainer = chain([1, 1e-4, 1e-4], hybrid)
    mxamp.init()
    found = mxamp.diagnose(trainer, lambda: net(nd.ones((1, 1))).log())
    assert (found["operator"], found["exclude"]) == ("log", ["l2_fwd"])


@hybrid_or_not
def test_an_overflow_of_the_backward_pass_needs_a_lower_scale_or_else_float32(hybrid):
    mxamp.init()
    for dynamic, scale, layers in [(True, 64, []), (False, None, ["l0_fwd", "l1_fwd"])]:
        net, trainer = chain([1, 1000, 1], hybrid, mxamp.LossScaler(1024, dynamic=dynamic))
        found = mxamp.diagnose(trainer, lambda: net(nd.array([[0.01]])))  # noqa: B023
        assert (found["phase"], found["layer"]) == ("backward", "l1_fwd")
        assert (found["fitting_scale"] or 0) >= (scale or 0) and found["exclude"] == layers
        assert found["range"][1] == pytest.approx(1024e3)


@hybrid_or_not
def test_it_tells_when_float32_fails_too(hybrid):
    net, trainer = chain([1, 0], hybrid)
    mxamp.init()
    bad_data = mxamp.diagnose(trainer, lambda: net(nd.array([[np.nan]])))
    assert bad_data["float32_fails"] and bad_data["layer"] == "l0_fwd" and not bad_data["exclude"]
    assert "not finite already" in str(bad_data)
    root = mxamp.diagnose(trainer, lambda: net(nd.ones((1, 1))).sqrt())
    assert (root["float32_fails"], root["phase"], root["operator"]) == (True, "backward", "sqrt")
    sound = mxamp.diagnose(trainer, lambda: net(nd.ones((1, 1))) * 0.1)
    assert (sound["phase"], sound["float32_fails"], sound["exclude"]) == (None, False, [])


@hybrid_or_not
def test_masks_recurrences_and_nested_losses_do_not_mislead_it(hybrid):
    class Model(gluon.HybridBlock):
        def __init__(self):
            super().__init__(prefix="")
            self.cell, self.fused = gluon.rnn.LSTMCell(3), gluon.rnn.GRU(3)
            self.last = nn.Dense(2, weight_initializer=mx.init.Constant(100), prefix="last_")

        def hybrid_forward(self, F, x):
            steps, _ = self.cell.unroll(2, x, merge_outputs=True)
            looped, _ = F.contrib.foreach(lambda row, _: (row * 2, []), self.fused(steps), [])
            masked = F.exp(F.log(F.zeros_like(F.BlockGrad(looped))))
            return self.last(looped + masked + 1000), F.argmax(steps, 1)

    net = Model()
    net.initialize()
    net(nd.ones((2, 2, 3)))
    net.hybridize(hybrid)
    mxamp.init()
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    found = mxamp.diagnose(trainer, lambda: [net(nd.ones((2, 2, 3))), nd.ones(1)])
    assert (found["layer"], found["exclude"]) == ("last_fwd", ["last_fwd"])


@hybrid_or_not
def test_repair_repeats_the_batch_and_survives_a_restart(hybrid, tmp_path, caplog):
    mxamp.init()
    _, trainer, compute_loss = hot(hybrid, "net0_", mxamp.LossScaler(max_consecutive_skips=2))
    assert mxamp.run_step(trainer, compute_loss, 32).reason == "loss"
    with pytest.raises(mxamp.DivergenceError, match=r"mxamp\.diagnose"):
        mxamp.run_step(trainer, compute_loss, 32)
    assert mxamp.run_step(trainer, compute_loss, 32, repair=True).applied
    assert "net0_hot_fwd kept in float32" in caplog.text
    trainer.save_states(tmp_path / "states")
    _, resumed, again = hot(hybrid, "net1_")
    with autograd.train_mode():
        assert np.isfinite(compute_loss().asnumpy()).all()  # outside run_step too
        assert not np.isfinite(again().asnumpy()).all()
    resumed.load_states(tmp_path / "states")
    assert mxamp.run_step(resumed, again, 32).applied


def test_repair_skips_a_batch_that_fails_in_float32_too():
    net, trainer = chain([1], True)
    mxamp.init()
    assert (
        mxamp.run_step(trainer, lambda: net(nd.array([[np.nan]])), 1, repair=True).reason == "loss"
    )
    assert net(nd.array([[1e5]])).asscalar() == np.inf


def test_a_nan_in_the_data_is_found_though_a_relu_hides_it_from_the_loss():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(16, 3, prefix="first_"), nn.BatchNorm(), nn.Activation("relu"))
    net.initialize()
    x = nd.random.normal(shape=(2, 16, 6, 6))
    net(x).wait_to_read()
    x[0, 0, 0, 0] = np.nan
    mxamp.init()
    found = mxamp.diagnose(gluon.Trainer(net.collect_params(), "sgd"), lambda: net(x).mean())
    assert (found["phase"], found["layer"]) == ("forward", "first_fwd") and found["float32_fails"]


def test_a_graph_with_a_mask_made_from_its_activations_can_be_run_stepwise():
    net = nn.HybridSequential()
    net.add(chain([300, 300], True)[0], nn.HybridLambda(lambda F, x: x * ((x + 1) * 2 + 1 > 0)))
    net.hybridize()
    mxamp.init()
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    assert mxamp.diagnose(trainer, lambda: net(nd.ones((1, 1))))["layer"] == "l1_fwd"
