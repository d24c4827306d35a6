"""Each gradient is divided by the scale that it was written with, whoever wrote it and when."""

import copy
import gc
import weakref

import mxamp
from mxamp import LossScaler

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from pytest import approx
from support import (
    LOW,
    backward,
    parameter,
    relative_error,
    trainer_for,
    value,
    values_of,
)

pytestmark = pytest.mark.usefixtures("kernel_set")
TWO = [mx.cpu(0), mx.cpu(1)]


def test_a_left_out_trainer_is_right_however_long_it_was_idle_and_whenever_it_was_initialised():
    weight, late = parameter(1), gluon.nn.Dense(1, use_bias=False)
    late.initialize(mx.init.One())
    busy, idle = trainer_for(weight), trainer_for(late.weight)
    for _ in range(1100):
        with mxamp.scale_loss(nd.ones(1), busy):
            pass
    with autograd.record(), mxamp.scale_loss(late(weight.data().reshape(1, 1)), busy) as scaled:
        pass
    scaled.backward()
    assert idle.step(1) == (True, 65536, None, ()) and value(late.weight) == approx(0.9)


def test_a_copy_of_a_trainer_knows_scales_too():
    weight, twin = parameter(1), copy.deepcopy(trainer_for(parameter(1)))
    twin._params[0]._init_grad()  # MXNet's copies of arrays forget their gradients
    backward(trainer_for(weight), (weight, 1), (twin._params[0], 1))
    assert twin.step(1).applied and value(twin._params[0]) == approx(0.9)


def test_an_unscaled_term_beside_a_scaled_loss():
    weight = parameter(1)
    trainer = trainer_for(weight)
    with autograd.record(), mxamp.scale_loss(weight.data() * 2, trainer) as scaled:
        assert scaled.asscalar() == 2 * 65536
        (scaled + weight.data() * 3).backward(nd.array([0.5]))
    assert trainer.step(1).applied and value(weight) == approx(0.75)


def test_heads_that_share_nothing_keep_their_own_scales():
    a, b, plain = parameter(1, name="a"), parameter(1, name="b"), parameter(1, name="plain")
    first, second = trainer_for(a, scaler=LossScaler(4)), trainer_for(b, scaler=LossScaler(64))
    with autograd.record(), mxamp.scale_loss(a.data() * 1, first) as x:
        plain_loss = plain.data() * 1
        with mxamp.scale_loss(b.data() * 1, second) as y:
            autograd.backward([x, y, plain_loss])
    assert [p.grad().asscalar() for p in (a, b, plain)] == [4, 64, 1]


def test_autograd_grad_of_a_scaled_loss_is_scaled_and_leaves_the_step_alone():
    weight = parameter(1)
    trainer = trainer_for(weight, scaler=LossScaler(8))
    with autograd.record():
        (weight.data() * 3).backward()
        with mxamp.scale_loss(weight.data() * 2, trainer) as scaled:
            assert autograd.grad(scaled, [weight.data()])[0].asscalar() == 16
    assert trainer.step(1).loss_scale == 1 and value(weight) == approx(0.7)


@pytest.mark.parametrize("is_mid_step", [False, True])
@pytest.mark.parametrize("grad_req", ["write", "add"])
def test_a_plain_pass_after_deinit_is_not_taken_for_a_scaled_one(grad_req, is_mid_step):
    weight = parameter(1, grad_req=grad_req)
    trainer = trainer_for(weight)
    backward(trainer, (weight, 5))
    if not is_mid_step:
        trainer.step(1)
    before = value(weight)
    mxamp.deinit()
    with autograd.record():
        (weight.data() * 1).backward()
    assert trainer.step(1).applied
    assert before - value(weight) == approx({"write": 0.1, "add": 0.6}[grad_req])
    stepper = weakref.ref(trainer.mxamp_stepper)
    del trainer, weight
    gc.collect()
    assert stepper() is None


def test_a_gradient_that_is_kept_across_a_change_of_scale():
    weight = parameter(1, grad_req="add")
    trainer = trainer_for(weight, scaler=LossScaler(8, scale_seq_len=1))
    for _ in range(2):
        backward(trainer, (weight, 1))
        trainer.step(1)
    assert value(weight) == approx(0.7)


@pytest.mark.parametrize("is_zeroed", [False, True])
def test_a_nan_micro_batch_counts_unless_zero_grad_dropped_it(is_zeroed):
    weight = parameter(1, grad_req="add")
    trainer = trainer_for(weight)
    backward(trainer, (weight, 1), offset=np.nan)
    if is_zeroed:
        weight.zero_grad()
    backward(trainer, (weight, 1))
    assert trainer.step(1).reason == (None if is_zeroed else "loss")


def test_a_gradient_that_two_trainers_share_is_summed_once():
    weight = parameter(1, ctx=TWO)
    first, second = trainer_for(weight), trainer_for(weight)
    backward(first, (weight, 1, TWO[0]), (weight, 2, TWO[1]))
    first.allreduce_grads()
    assert second.step(1).applied and value(weight, TWO[1]) == approx(0.7)


@pytest.mark.parametrize("dtype", LOW)
def test_micro_batches_add_up_in_float32(dtype):
    weight = parameter(0, dtype, grad_req="add")
    trainer = trainer_for(weight, settings={"learning_rate": 1}, scaler=LossScaler(1))
    for slope in [9, "zero_grad", 2048, *[1] * 32]:
        weight.zero_grad() if slope == "zero_grad" else backward(trainer, (weight, slope))
    assert trainer.step(1).applied and value(weight) == -2080


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("dtype", LOW)
def test_the_uses_of_a_weight_add_up_in_float32(dtype, hybrid):
    def gradient(cast):
        mx.random.seed(0)
        cell = gluon.rnn.LSTMCell(4, input_size=4)
        cell.initialize()
        cast(cell).hybridize(hybrid)
        with autograd.record():
            outputs, _ = cell.unroll(400, nd.ones((1, 400, 4)), merge_outputs=True)
        outputs.backward()
        return values_of(cell.i2h_weight.grad())

    low = gradient(lambda cell: mxamp.cast_model(cell, dtype))
    assert relative_error([low], [gradient(lambda cell: cell)]) < {"float16": 2e-3}.get(dtype, 2e-2)


def test_a_weight_that_changes_between_two_recordings_is_read_anew():
    net = mxamp.cast_model(gluon.nn.Dense(1, in_units=1, use_bias=False))
    for weight in (1, 2):
        net.initialize(mx.init.Constant(weight), force_reinit=True)
        with autograd.record():
            assert {values_of(net(nd.ones((1, 1)))).item() for _ in range(8)} == {weight}


def test_a_float16_weight_stops_at_the_largest_value_and_is_named():
    weight = parameter([65000, 1], "float16", name="runaway")
    trainer = trainer_for(weight, settings={"learning_rate": 1000}, scaler=LossScaler(1))
    backward(trainer, (weight, -1))
    with pytest.warns(RuntimeWarning, match="'runaway' grew past 65,504"):
        assert trainer.step(1).applied
    assert value(weight).tolist() == [65504, 1001]


@pytest.mark.parametrize("contexts", [TWO[:1], TWO])
def test_a_row_sparse_weight_with_rows_of_zeros(contexts):
    kinds = {"stype": "row_sparse", "grad_stype": "row_sparse"}
    weight = gluon.Parameter("x_weight", shape=(3, 2), init="zeros", **kinds)
    weight.initialize(ctx=contexts)
    trainer, rows = trainer_for(weight), nd.arange(3)
    for each in weight.list_row_sparse_data(rows):
        with autograd.record():
            (each + 1).backward()
    assert trainer.step(1).applied
    assert values_of(weight.row_sparse_data(rows)) == approx(np.full((3, 2), -0.1 * len(contexts)))


def test_a_head_that_needs_no_gradient_is_accepted_as_in_stock():
    net, x = gluon.nn.Dense(1, in_units=1, use_bias=False), nd.array([[3]])
    net.initialize()
    mxamp.init()
    with autograd.record():
        autograd.backward([net(x), x * x])
    assert net.weight.grad().asscalar() == 3
    with pytest.raises(mx.MXNetError, match="not in a computational graph"):
        nd.ones(1).backward()


def test_observers_hear_of_every_step():
    weight, seen = parameter(1), []
    trainer = trainer_for(weight)
    trainer.mxamp_stepper.observers.append(lambda _, result: seen.append(result))
    results = [backward(trainer, (weight, slope)) or trainer.step(1) for slope in (1, np.inf)]
    assert seen == results and [each.applied for each in seen] == [True, False]


@pytest.mark.parametrize("contexts", [TWO[:1], TWO])
def test_a_module_can_be_unscaled_and_clipped(contexts):
    scores = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=1, no_bias=True, name="fc")
    module = mx.mod.Module(mx.sym.MakeLoss(scores), label_names=None, context=contexts)
    with pytest.raises(mxamp.AmpError, match=r"before init_module\(\) for this Module"):
        mxamp.unscale(module)
    mxamp.init_module(module, LossScaler(8)).bind([("data", (2, 2))])
    module.init_params(mx.init.Zero())
    module.init_optimizer(optimizer_params={"learning_rate": 1, "rescale_grad": 1})
    module.forward_backward(mx.io.DataBatch([nd.array([[3, 4], [3, 4]])]))
    mxamp.unscale(module)
    assert sum(map(values_of, module._exec_group.grad_arrays[0])).tolist() == [[6, 8]]
    assert mxamp.clip_grad_norm(module, 5) == 10
    assert module.update().applied
    assert module.get_params()[0]["fc_weight"].asnumpy().tolist() == [[-3, -4]]


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    net = gluon.nn.Dense(1, in_units=1)
    net.initialize()
    trainer = trainer_for(list(net.collect_params().values()))
    for save in (trainer.save_states, lambda path: mxamp.save_float32(net, trainer, path)):
        for path in ("/proc/model", tmp_path):  # not even root can write either
            with pytest.raises(OSError, match=f"'{path}'$") as caught:
                save(path)
            assert "full" not in str(caught.value) and ".tmp" not in str(caught.value)
