"""A scaled gradient that starts a second backward pass takes its scale along."""

import gc
import pickle
import warnings
import weakref
from contextlib import contextmanager, nullcontext

import mxamp
from mxamp import LossScaler
from mxamp._mxnet.patches import leaves
from mxamp._mxnet.patches.autograd import recorded_name
from mxamp._mxnet.storage import Held, NotesOnArrays, storage_of
from mxamp.training.step.carried import follower

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from pytest import approx
from support import parameter, trainer_for, value, values_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
X = np.arange(8, dtype="float32").reshape(4, 2) / 8


class Stages:
    """Two layers, with the graph cut between them. With no scale, this is stock MXNet."""

    def __init__(self, scale, apart=False):
        mx.random.seed(0)
        self.layers = gluon.nn.Dense(3, "tanh", in_units=2), gluon.nn.Dense(1, in_units=3)
        for layer in self.layers:
            layer.initialize(mx.init.Xavier())
        owned = [list(layer.collect_params().values()) for layer in self.layers]
        self.params, self.scale = owned[0] + owned[1], scale
        self.trainers = [gluon.Trainer(each, "sgd") for each in (owned if apart else [self.params])]
        for trainer in self.trainers if scale else ():
            mxamp.init_trainer(trainer, LossScaler(scale))
        self.before = self.weights()

    def weights(self):
        return np.concatenate([value(param).ravel() for param in self.params])

    def scaled(self, loss):
        return mxamp.scale_loss(loss, self.trainers[-1]) if self.scale else nullcontext(loss)

    def first_pass(self):
        with autograd.record():
            self.middle = self.layers[0]((mx.np if mx.is_np_array() else nd).array(X))
            self.cut = self.middle.detach()
            self.cut.attach_grad()
            with self.scaled(self.layers[1](self.cut) ** 2) as loss:
                loss.backward()
        return self.cut.grad

    def change(self):
        for trainer in self.trainers:
            trainer.step(4)
        return self.weights() - self.before


def surrogate(make):
    def second_pass(stages, grad):
        with autograd.record():
            loss = make(stages.middle, grad)
        loss.backward()

    return second_pass


def as_head(make):
    return lambda stages, grad: stages.middle.backward(make(grad))


def gathered(grad):
    cache = nd.empty(grad.shape)
    cache[:2], cache[2], cache[3] = grad[:2], grad[2], 0
    return cache


def summed(grad):
    total = nd.zeros(grad.shape)
    total += grad
    total += grad * 2
    return total


def overwritten(grad):
    grad[:] = nd.ones(grad.shape)
    return grad


def beside_a_plain_head(stages, grad):
    with autograd.record():
        other = stages.middle.square()
    autograd.backward([stages.middle, other], [grad, None])


def beside_a_scaled_loss(stages, grad):
    with autograd.record(), stages.scaled(stages.middle.square().sum()) as other:
        (other + (stages.middle * grad).sum()).backward()


def scaled_again(stages, grad):
    with autograd.record(), stages.scaled((stages.middle * grad).sum()) as loss:
        loss.backward()


def through_a_third_stage(stages, grad):
    again = stages.middle.detach()
    again.attach_grad()
    with autograd.record():
        inner = again.sin()
        stages.middle.backward(autograd.grad(inner, [again], grad)[0])


def after_logging(stages, grad):
    assert grad.norm().asscalar() and stages.params[-1].grad().asnumpy().any()
    stages.middle.backward(grad.ones_like() * nd.array([0.5]))


FOLLOWED = {
    "plain, after logging": after_logging,
    "as it is": as_head(lambda g: g),
    "arithmetic": as_head(lambda g: -g * 3 / 5 + g * nd.ones((1, 3))),
    "views": as_head(lambda g: g.reshape(-1).detach().reshape(4, 3).T.T),
    "devices": as_head(lambda g: g.as_in_context(mx.cpu(1)).copyto(mx.cpu(0)).copy()),
    "split and joined": as_head(lambda g: nd.concat(*g.split(2, axis=0), dim=0)),
    "masked": as_head(lambda g: nd.where(g > 0, g, g.zeros_like())),
    "gathered": as_head(gathered),
    "summed": as_head(summed),
    "overwritten": as_head(overwritten),
    "its sign": as_head(nd.sign),
    "normalised": as_head(lambda g: g / (g.square().sum().sqrt() + 1e-12)),
    "squared": as_head(lambda g: g * g),
    "unrelated": as_head(lambda g: nd.array(np.ones(g.shape))),
    "surrogate": surrogate(lambda m, g: (m * g).sum()),
    "surrogate by dot": surrogate(lambda m, g: nd.dot(m.reshape(-1), g.reshape(-1)) * 2),
    "surrogate loss layer": surrogate(lambda m, g: nd.MakeLoss(m * g)),
    "surrogate and plain loss": surrogate(lambda m, g: m.square().mean() - (m * g).sum()),
    "adversarial": surrogate(lambda m, g: (m + 0.1 * g.sign()).exp()),
    "adversarial by numpy": surrogate(lambda m, g: (m + nd.array(np.sign(g.asnumpy()))).exp()),
    "beside a plain head": beside_a_plain_head,
    "beside a scaled loss": beside_a_scaled_loss,
    "scaled again": scaled_again,
    "third stage": through_a_third_stage,
}


def change_by(second_pass, scale, **options):
    stages = Stages(scale, **options)
    second_pass(stages, stages.first_pass())
    return stages.change()


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("way", FOLLOWED)
def test_the_update_is_that_of_stock_mxnet(way, apart):
    expected = change_by(FOLLOWED[way], None, apart=apart)
    assert change_by(FOLLOWED[way], 64, apart=apart) == approx(expected, rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize("way", ["as it is", "surrogate by dot", "surrogate and plain loss"])
def test_casts_do_not_lose_the_scale(way, auto):
    expected = change_by(FOLLOWED[way], None)
    mxamp.init(auto=auto)
    assert change_by(FOLLOWED[way], 64) == approx(expected, rel=0.02, abs=1e-5)


@pytest.mark.parametrize(
    "make", [lambda m, g: (m * (g / 3)).sum(), lambda m, g: mx.np.tensordot(m, g.T.T, 2)]
)
def test_numpy_mode(make):
    mx.npx.set_np()
    assert change_by(surrogate(make), 64) == approx(change_by(surrogate(make), None), rel=1e-3)


def test_the_gradient_of_a_leaf_stays_scaled_and_the_scale_outlives_its_step():
    changes, cuts = [], []
    for scale in (None, 64):
        stages = Stages(scale, apart=True)
        cuts.append(values_of(grad := stages.first_pass()))
        stages.trainers.pop().step(4)
        stages.middle.backward(grad)
        changes.append(stages.change())
    assert cuts[1] == approx(cuts[0] * 64) and changes[1] == approx(changes[0], rel=1e-3)


def hybridized(middle, grad):
    block = gluon.nn.HybridLambda(lambda F, a, b: (a * b).sum())
    block.hybridize()
    return block(middle, grad)


GUESSED = {
    "numpy": (as_head(lambda g: nd.array(g.asnumpy() * 2)), "through numpy"),
    "numpy surrogate": (surrogate(lambda m, g: (m * nd.array(g.asnumpy() / 3)).sum()), "numpy"),
    "clipped": (as_head(lambda g: g.clip(-1e9, 1e9)), "clipped"),
    "hybridized": (surrogate(hybridized), "hybridized block"),
    "as a target": (surrogate(lambda m, g: (m - (m - g).detach()).square()), "added to unscaled"),
}


@contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(each.message) for each in caught if each.category is RuntimeWarning)
    assert text in message and "auto=True" in message


@pytest.mark.parametrize("way", GUESSED)
def test_where_the_scale_cannot_be_followed_it_is_assumed_with_one_warning(way):
    second_pass, text = GUESSED[way]
    expected = change_by(second_pass, None)
    with one_warning(text):
        for _ in range(2):
            assert change_by(second_pass, 64) == approx(expected, rel=1e-3)


@pytest.mark.parametrize("steps_between", [0, 1, 3])
@pytest.mark.parametrize("is_surrogate", [False, True])
@pytest.mark.parametrize("way", ["numpy", "transposed", "pickle", "file"])
def test_a_gradient_that_comes_back_unchanged_has_its_scale(
    way, is_surrogate, steps_between, tmp_path
):
    """As in a pipeline, whose last stage goes on with other batches, at other scales."""
    path = str(tmp_path / "grad")
    send, receive = {
        "numpy": (lambda g: g.asnumpy(), nd.array),
        "transposed": (lambda g: g.T.asnumpy(), lambda sent: nd.array(sent.T)),
        "pickle": (pickle.dumps, pickle.loads),
        "file": (lambda g: nd.save(path, [g]), lambda _: nd.load(path)[0]),
    }[way]
    changes = []
    for scale in (None, 64):
        stages = Stages(scale, apart=True)
        sent, middle = send(stages.first_pass()), stages.middle
        for step in range(steps_between):
            if step:
                stages.first_pass().asnumpy()
            stages.trainers[1].step(4)
            if scale:
                stages.trainers[1].loss_scaler.loss_scale *= 2
        del stages.cut, stages.trainers[1 : 1 + steps_between]
        stages.middle = middle
        (FOLLOWED["surrogate"] if is_surrogate else FOLLOWED["as it is"])(stages, receive(sent))
        changes.append(stages.change())
    assert changes[1] == approx(changes[0], rel=1e-3)


def test_a_parameters_gradient_that_comes_back_from_numpy_after_its_step():
    source, target = parameter([1, 1], name="source"), parameter([1, 1], name="target")
    first, second = trainer_for(source, scaler=LossScaler(8)), trainer_for(target)
    with autograd.record(), mxamp.scale_loss(source.data() * 3, first) as scaled:
        scaled.backward()
    sent = source.grad().asnumpy()
    first.step(1)
    with autograd.record():
        (target.data() * 1).backward(nd.array(sent))
    assert second.step(1).applied and value(target) == approx([0.7, 0.7])


def test_a_gradient_that_comes_back_changed_after_the_step_gives_a_warning():
    def change(scale, second_pass):
        stages = Stages(scale, apart=True)
        sent = stages.first_pass().asnumpy() / 3
        stages.trainers.pop().step(4)
        second_pass(stages, nd.array(sent))
        return stages.change()

    expected = change(None, FOLLOWED["as it is"])
    with one_warning("taken to be still scaled"):
        assert change(64, FOLLOWED["as it is"]) == approx(expected, rel=1e-3)
    with one_warning("taken to be unscaled"):
        change(64, FOLLOWED["surrogate"])


@pytest.mark.parametrize(
    "unscale",
    [
        lambda g, scale: g / scale,
        lambda g, scale: g * (1 / scale),
        lambda g, scale: g / nd.array([scale]),
        lambda g, scale: nd.array((g / scale).asnumpy()),
        lambda g, scale: nd.array(g.asnumpy() / scale),
    ],
)
def test_a_program_may_unscale_the_gradient_itself(unscale):
    expected = change_by(FOLLOWED["as it is"], None)
    assert change_by(as_head(lambda g: unscale(g, 4096)), 4096) == approx(expected, rel=1e-3)


def test_a_divisor_that_equals_a_small_scale():
    quarter = as_head(lambda g: g / 4)
    whole, expected = change_by(FOLLOWED["as it is"], None), change_by(quarter, None)
    with one_warning("such as the batch size"):
        assert change_by(quarter, 4) == approx(whole, rel=1e-3)
    mxamp.deinit()
    for scale in (8, 4):  # once it has been seen at another scale, it is known to be a constant
        assert change_by(quarter, scale) == approx(expected, rel=1e-3)


def test_checkpointing_inside_a_function():
    class Recomputed(autograd.Function):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            self.x = x.detach()
            return self.layer(x)

        def backward(self, gradient):
            self.x.attach_grad()
            with autograd.record():
                y = self.layer(self.x)
            y.backward(gradient)
            return self.x.grad

    changes = []
    for scale in (None, 64):
        stages = Stages(scale)
        with autograd.record():
            loss = Recomputed(stages.layers[1])(stages.layers[0](nd.array(X))).square()
            with stages.scaled(loss) as loss:
                loss.backward()
        nd.waitall()
        changes.append(stages.change())
    assert changes[1] == approx(changes[0], rel=1e-3)


def test_a_leaf_that_is_older_than_the_trainer_and_accumulates():
    leaf, first, second = nd.ones(1), parameter(1, name="first"), parameter(1, name="second")
    leaf.attach_grad("add")
    held, trainer = leaf.grad, trainer_for([first, second], scaler=LossScaler(8))
    for _ in range(2):
        with autograd.record(), mxamp.scale_loss(leaf * second.data(), trainer) as scaled:
            scaled.backward()
    with autograd.record():
        (first.data() * 1).backward(held)
    assert trainer.step(1).applied and value(first) == approx(0.8)


def test_a_parameters_gradient_is_handed_on_before_and_after_unscale():
    for seal in (lambda trainer: None, mxamp.unscale):
        source, target = parameter(1, name="source"), parameter(1, name="target")
        first, second = trainer_for(source, scaler=LossScaler(8)), trainer_for(target)
        with autograd.record(), mxamp.scale_loss(source.data() * 3, first) as scaled:
            scaled.backward()
        seal(first)
        with autograd.record():
            (target.data() * source.grad()).backward()
        assert second.step(1).applied and value(target) == approx(0.7)


def test_a_module_takes_a_scaled_head_gradient():
    weight, x = parameter(3), nd.ones((1, 1))
    x.attach_grad()
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="fc")
    module = mxamp.init_module(mx.mod.Module(scores, label_names=None), LossScaler(4))
    module.bind([("data", (1, 1))])
    module.init_params(mx.init.Zero())
    module.init_optimizer(optimizer_params={"learning_rate": 1})
    module.forward(mx.io.DataBatch([x]))
    trainer = trainer_for(weight, scaler=LossScaler(8))
    with autograd.record(), mxamp.scale_loss(x * weight.data(), trainer) as scaled:
        scaled.backward()
    module.backward(x.grad)
    assert module.update().applied and module.get_params()[0]["fc_weight"].asscalar() == -3


def test_operators_are_no_longer_looked_at_once_the_scaled_arrays_have_gone():
    stages = Stages(64)
    grad = stages.first_pass()
    stages.middle.backward(grad)
    assert follower.is_following
    del grad, stages.cut
    gc.collect()
    nd.waitall()
    nd.ones(1).wait_to_read()  # the engine drops an operation's arrays only after it is done
    stages.change()
    assert not follower.is_following


def test_the_gradients_of_dropped_leaves_are_not_kept():
    mxamp.init(auto=True)
    weight, held = parameter(1), []
    trainer = trainer_for(weight, scaler=LossScaler(8))
    for _ in range(100):
        x = nd.ones(1)
        x.attach_grad()
        with autograd.record():
            (x * weight.data()).backward()
        trainer.step(1)
        held.append(weakref.ref(leaves.named(recorded_name(x)).gradient.handle))
    assert held[-1]() is not None and sum(each() is not None for each in held) < 5


def test_views_share_a_storage_that_is_abandoned_with_the_last_of_them():
    array = nd.empty((2, 3))
    row, held = array[1], [Held(array), Held(array)]
    assert storage_of(row) == storage_of(array) != storage_of(nd.empty((2, 3)))
    del array
    assert not held[0].is_abandoned
    del row
    assert held[0].is_abandoned and held[1].is_abandoned


def test_notes_may_be_added_while_they_are_swept():
    """A collection can start at any allocation, and let a Function's thread in."""
    kept, notes = nd.zeros(1), NotesOnArrays()
    notes.update(dict.fromkeys(range(5000), (Held(kept), None)))
    notes["gone"] = Held(nd.zeros(1)), None
    nd.waitall()
    gc.callbacks.append(lambda *_: notes.update({object(): notes[0]}))
    try:
        notes.sweep()
    finally:
        gc.callbacks.pop()
    assert "gone" not in notes and notes.keys() >= set(range(5000))
