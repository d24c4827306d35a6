import copy
import pickle

import mxamp
from mxamp.optim.updater import MasterUpdater

import mxnet as mx
import numpy as np
import pytest
from support import LOW, array, backward, parameter, rounded, trainer_for, value, values_of

pytestmark = pytest.mark.usefixtures("kernel_set")


def master_of(trainer, index=0):
    weight = trainer._params[index].data()
    return values_of(trainer._updaters[0].masters.get(index, weight))


def adagrad_reference(w, h, g, lr, wd=0.0, clip=np.inf, eps=1e-7, inside=True):
    g = np.clip(g, -clip, clip)
    h += g * g
    w -= lr * (g / (np.sqrt(h + eps) if inside else np.sqrt(h) + eps) + wd * w)


@pytest.mark.parametrize("dtype", [*LOW, "float32"])
@pytest.mark.parametrize("inside", [True, False])
def test_adagrad_against_float64(dtype, inside):
    random = np.random.RandomState(0)
    weights = [rounded(random.randn(n), dtype) for n in (1, 7, 9, 70_001, 33)]
    params = [
        parameter(w, dtype, name=f"w{i}", lr_mult=1 + i, wd_mult=i) for i, w in enumerate(weights)
    ]
    schedule = mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.05)
    settings = {"wd": 0.01, "clip_gradient": 0.2, "rescale_grad": 0.5, "lr_scheduler": schedule}
    optimizer = mxamp.AdaGrad(
        eps=1e-2, initial_accumulator_value=0.1, eps_inside_sqrt=inside, **settings
    )
    trainer = trainer_for(params, optimizer, scaler=mxamp.LossScaler(64))
    histories = [np.full(len(w), 0.1) for w in weights]
    for step in range(6):
        gradients = [rounded(random.randn(len(w)) * 64, dtype) / 64 for w in weights]
        backward(trainer, *zip(params, gradients))
        assert trainer.step(2).applied
        for i, (w, h, g) in enumerate(zip(weights, histories, gradients)):
            lr = 0.05 * 0.5 ** (step // 2) * (1 + i)
            adagrad_reference(w, h, g * 0.5 / 2, lr, 0.01 * i, 0.2, 1e-2, inside)
    for i, (param, w) in enumerate(zip(params, weights)):
        np.testing.assert_allclose(master_of(trainer, i), w, rtol=2e-6, atol=2e-7)
        np.testing.assert_array_equal(value(param), rounded(master_of(trainer, i), dtype))


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd", "adam", "rmsprop"])
def test_updates_too_small_for_float16_add_up(optimizer):
    weight = parameter([1.0], "float16")
    trainer = trainer_for(weight, optimizer, {"learning_rate": 5e-5}, mxamp.LossScaler(1))
    seen = []
    for _ in range(40):
        backward(trainer, (weight, 1.0))
        trainer.step(1)
        seen.append(value(weight)[0])
    assert seen[0] == 1 and seen[-1] < 1


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("wrapped", [True, False])
def test_adagrad_touches_only_the_rows_of_a_sparse_gradient(dtype, wrapped):
    random = np.random.RandomState(0)
    w, h = rounded(random.randn(40, 4099), dtype), np.full((40, 4099), 0.5)
    weight = parameter(w, dtype, grad_stype="row_sparse")
    optimizer = mxamp.AdaGrad(0.1, initial_accumulator_value=0.5, wd=0.1)
    trainer = mx.gluon.Trainer([weight], optimizer)
    if wrapped:
        mxamp.init_trainer(trainer)
    for rows in ([0, 39], [], list(range(1, 38, 2)), [39]):
        g = np.zeros(w.shape)
        g[rows] = rounded(random.randn(len(rows), 4099), dtype)
        array(g, dtype).copyto(weight.grad())
        weight.data()._fresh_grad = True
        trainer.step(1)
        for row in rows:
            adagrad_reference(w[row], h[row], g[row], 0.1, 0.1)
    np.testing.assert_allclose(
        value(weight), w, rtol=1e-3 if dtype == "float16" else 1e-5, atol=1e-6
    )
    np.testing.assert_array_equal(value(weight)[2:38:2], w[2:38:2])


@pytest.mark.slow
def test_adagrad_has_pytorchs_denominator_on_request():
    torch = pytest.importorskip("torch")
    theirs = torch.nn.Parameter(torch.ones(50))
    their_optimizer = torch.optim.Adagrad([theirs], 0.1, initial_accumulator_value=0.01, eps=0.1)
    ours, update = mx.nd.ones(50), mx.optimizer.get_updater(mxamp.AdaGrad(0.1, 0.1, 0.01, False))
    for gradient in np.random.randn(5, 50).astype("float32"):
        theirs.grad = torch.tensor(gradient)
        their_optimizer.step()
        update(0, mx.nd.array(gradient), ours)
    np.testing.assert_allclose(ours.asnumpy(), theirs.detach().numpy(), rtol=1e-6)


STOCK = [(name, {}) for name in sorted(mx.optimizer.Optimizer.opt_registry) if name != "ccsgd"]
STOCK += [(name, {"momentum": 0.9}) for name in ("sgd", "nag", "lars")]
STOCK += [(name, {"clip_gradient": 0.1}) for name in ("sgd", "adam", "adagrad")]


@pytest.mark.parametrize("dtype", [*LOW, "float32"])
@pytest.mark.parametrize(("name", "extra"), [case for case in STOCK if "group" not in case[0]])
def test_every_optimizer_gives_stocks_float32_numbers_and_ignores_a_skip(name, extra, dtype):
    def settings():
        schedule = mx.lr_scheduler.FactorScheduler(1, 0.8, base_lr=0.05)
        return {"learning_rate": 0.05, "wd": 0.01, "lr_scheduler": schedule, **extra}

    random = np.random.RandomState(0)
    start = rounded(random.randn(3, 11), dtype)
    ours, theirs = parameter(start, dtype), parameter(start)
    trainer = trainer_for(ours, name, settings(), mxamp.LossScaler(1024))
    stock = mx.gluon.Trainer([theirs], name, settings())
    for step in range(4):
        backward(trainer, (ours, np.nan))
        assert not trainer.step(4).applied
        gradient = rounded(random.randn(3, 11), dtype)
        backward(trainer, (ours, gradient))
        mx.random.seed(step)
        assert trainer.step(4).applied
        theirs.grad()[:] = gradient
        theirs.data()._fresh_grad = True
        mx.random.seed(step)
        stock.step(4)
    np.testing.assert_allclose(master_of(trainer), value(theirs), rtol=1e-5, atol=1e-6)
    assert trainer.optimizer.num_update == stock.optimizer.num_update
    assert trainer.learning_rate == stock.learning_rate


@pytest.mark.parametrize("dtype", [*LOW, "float32", "float64"])
def test_adagrad_works_in_a_plain_updater_and_survives_copying(dtype):
    optimizer = pickle.loads(pickle.dumps(copy.deepcopy(mxamp.AdaGrad(0.5, 0, 9))))
    weight = array([1, 2], dtype)
    mx.optimizer.get_updater(optimizer)(0, array([4, 0], dtype), weight)
    np.testing.assert_allclose(values_of(weight), rounded([0.6, 2], dtype), rtol=1e-6)


def test_a_subclass_keeps_its_own_update():
    class Frozen(mx.optimizer.AdaGrad):
        def update(self, index, weight, grad, state):
            weight[:] = grad

    weight = parameter([1.0], "float16")
    trainer = trainer_for(weight, Frozen(), scaler=mxamp.LossScaler(8))
    backward(trainer, (weight, 3.0))
    trainer.step(1)
    assert value(weight) == 3


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd", "adam"])
def test_an_empty_array_is_passed_over(optimizer):
    update = MasterUpdater(mx.optimizer.create(optimizer, learning_rate=0.5))
    with mx.np_shape():
        weights, grads = ([mx.nd.ones(n, dtype="float16") for n in (0, 2, 0)] for _ in range(2))
        update([0, 1, 2], grads, weights)
    assert values_of(weights[1]).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("name", ["learning_rate", "eps", "initial_accumulator_value"])
def test_adagrad_rejects_negative_settings(name):
    with pytest.raises(ValueError, match=name):
        mxamp.AdaGrad(**{name: -1})


def test_adagrad_refuses_a_gradient_of_another_shape():
    with pytest.raises(ValueError, match="gradient"):
        mx.optimizer.get_updater(mxamp.AdaGrad())(0, mx.nd.ones(9), mx.nd.ones(2))


@pytest.mark.parametrize("dtype", LOW)
def test_one_value_set_in_a_large_weight_wins_and_the_others_keep_their_masters(dtype):
    weight = parameter(np.ones(5001), dtype)
    trainer = trainer_for(weight, "adagrad", {"learning_rate": 2**-14}, mxamp.LossScaler(1))
    for slope in (1, 0, 0):
        backward(trainer, (weight, slope))
        trainer.step(1)
    weight.set_data(array([1] * 5000 + [3], dtype))
    backward(trainer, (weight, 0))
    trainer.step(1)
    np.testing.assert_allclose(master_of(trainer), [1 - 2**-14] * 5000 + [3], rtol=1e-7)


@pytest.mark.parametrize("kind", [mxamp.AdaGrad, mxamp.AdamW])
def test_our_optimizers_run_on_the_kvstore_of_a_plain_trainer(kind):
    devices = [mx.cpu(0), mx.cpu(1)]
    weight = parameter([1, 1], ctx=devices)
    trainer = mx.gluon.Trainer([weight], kind(learning_rate=0.25, wd=0), update_on_kvstore=True)
    with mx.autograd.record():
        losses = [weight.data(ctx) * 2 for ctx in devices]
    mx.autograd.backward(losses)
    trainer.step(1)
    np.testing.assert_allclose([value(weight, ctx) for ctx in devices], 0.75, rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", *LOW])
@pytest.mark.parametrize("name", ["nadam", "sgld"])
def test_devices_stay_equal_under_an_optimizer_whose_calls_differ(name, dtype):
    devices = [mx.cpu(0), mx.cpu(1)]
    weight = parameter([1, 1], dtype, devices)
    trainer = mx.gluon.Trainer([weight], name, {"learning_rate": 0.25})
    mxamp.init_trainer(trainer, mxamp.LossScaler(8))
    for _ in range(3):
        backward(trainer, *((weight, 2, ctx) for ctx in devices))
        trainer.step(1)
    first, second = (value(weight, ctx).tolist() for ctx in devices)
    assert first == second != [1, 1]


@pytest.mark.timeout(60, method="thread")
def test_weights_and_gradients_may_be_views_of_one_array(kernel_set):
    flat = mx.nd.ones((4, 8))
    updater = MasterUpdater(mx.optimizer.SGD(learning_rate=0.25))
    updater([0, 1], [flat[2], flat[3]], [flat[0], flat[1]])
    mx.optimizer.get_updater(mxamp.AdaGrad(0.5))(0, flat[2], flat[0])
    np.testing.assert_allclose(flat.asnumpy()[:, 0], [0.25, 0.75, 1, 1], rtol=1e-5)
