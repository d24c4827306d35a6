"""`init(auto=True)`: programs that know nothing of mxamp get what they get in float32."""

import gc
import threading
import warnings

import mxamp

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd
from support import (
    batch,
    convnet,
    linear_loss,
    parameter,
    relative_error,
    slow_unless,
    value,
    values_of,
    weights_of,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
nn = gluon.nn
TWO = [mx.cpu(0), mx.cpu(1)]
TINY, HUGE = 1e-7, 1e4  # factors on the loss that float16 gradients cannot bear unaided


def mlp(hybrid, ctx=None, inputs=6, outputs=3):
    net = nn.HybridSequential()
    net.add(nn.Dense(8, "tanh", in_units=inputs), nn.Dense(outputs, in_units=8))
    net.initialize(mx.init.Xavier(), ctx=ctx)
    net.hybridize(hybrid, static_alloc=hybrid == "static")
    return net


def data(*shape, ctx=None):
    return nd.array(np.random.normal(size=shape or (4, 6)), ctx)


def sgd(net, factor, kind=gluon.Trainer, **options):
    return kind(net.collect_params(), "sgd", {"learning_rate": 0.05 / factor}, **options)


def gradients(net):
    params = net.collect_params().values()
    return [values_of(p.list_grad()[0]) for p in params if p.grad_req != "null"]


def stepped(net, trainer):
    before = [values_of(p.list_data()[0]) for p in net.collect_params().values()]
    result = trainer.step(4)
    assert result is None or result.applied
    return [values_of(p.list_data()[0]) - b for p, b in zip(net.collect_params().values(), before)]


def reads_gradients(hybrid, factor):
    net, x = mlp(hybrid), data()
    trainer = sgd(net, factor)
    x.attach_grad()
    with autograd.record():
        loss = net(x).square() * factor
    loss.backward()
    return [gradients(net), [values_of(x.grad)], stepped(net, trainer)]


def asks_for_gradients(hybrid, factor):
    net, x = mlp(hybrid), data()
    x.attach_grad()
    with autograd.record():
        y = net(x)
        found = autograd.grad(y, [x, net[0].weight.data()], data(4, 3) * factor, retain_graph=True)
    y.backward(data(4, 3) * factor)
    return [[values_of(each)] for each in (*found, x.grad)]


def has_no_trainer(hybrid, factor):
    net = mlp(hybrid)
    net.collect_params().setattr("grad_req", "add")
    for _ in range(3):
        with autograd.record():
            (net(data()).square() * factor).backward()
    return [gradients(net)]


def clips_by_itself(hybrid, factor):
    net = mlp(hybrid)
    trainer = sgd(net, factor)
    with autograd.record():
        loss = net(data()).square() * factor
    loss.backward()
    arrays = [p.grad() for p in net.collect_params().values()]
    own = sum(nd.dot(g.reshape(1, -1), g.reshape(-1, 1)) for g in arrays).sqrt()
    norm = gluon.utils.clip_global_norm(arrays, factor)
    return [[values_of(own)], [norm], stepped(net, trainer)]


def accumulates_on_two_devices(hybrid, factor):
    net, moves = mlp(hybrid, TWO), []
    net.collect_params().setattr("grad_req", "add")
    trainer = sgd(net, factor, update_on_kvstore=True)
    for _ in range(2):
        for ctx in TWO * 2:
            with autograd.record():
                loss = net(data(ctx=ctx)).square().mean() * factor
            loss.backward()
        moves.append(stepped(net, trainer))
        net.collect_params().zero_grad()
    return moves


def trains_a_gan(hybrid, factor):
    maker, critic, moves = mlp(hybrid, inputs=2, outputs=6), mlp(hybrid), []
    trainers = sgd(maker, factor), sgd(critic, factor)
    for _ in range(2):
        with autograd.record():
            fake = maker(data(4, 2))
            ((critic(data()) - critic(fake.detach())).tanh() * factor).backward()
        moves.append(stepped(critic, trainers[1]))
        with autograd.record():
            (critic(fake).square() * factor).backward()
        moves.append(stepped(maker, trainers[0]))
    return moves


def keeps_statistics(hybrid, factor):
    net, (x, y) = convnet(), batch(0)
    net.hybridize(hybrid, static_alloc=hybrid == "static")
    trainer = sgd(net, factor)
    with autograd.record():
        loss = gluon.loss.SoftmaxCELoss(weight=factor)(net(x), y)
    loss.backward()
    nd.waitall()
    return [[values_of(net[1].running_mean.data())], [stepped(net, trainer)[-2]]]


def is_recurrent(hybrid, factor):
    results = []
    for kind in (gluon.rnn.LSTM, gluon.rnn.GRU, gluon.rnn.RNN):
        net = kind(5, num_layers=2, input_size=3, bidirectional=True)
        net.initialize(mx.init.Xavier())
        net.hybridize(hybrid, static_alloc=hybrid == "static")
        with autograd.record():
            loss = net(data(4, 2, 3)).square() * factor
        loss.backward()
        results.append(gradients(net))
    return results


def has_sparse_gradients(hybrid, factor):
    net = nn.HybridSequential()
    net.add(nn.Embedding(9, 4, sparse_grad=True), nn.Dense(2, in_units=4))
    net.initialize(mx.init.Xavier())
    net.hybridize(bool(hybrid))
    trainer = sgd(net, factor)
    with autograd.record():
        loss = net(nd.array([1, 5, 1])).square() * factor
    loss.backward()
    return [gradients(net), stepped(net, trainer)]


class Clip(autograd.Function):
    def __init__(self, bound):
        super().__init__()
        self.bound = bound

    def forward(self, x):
        return x * 1

    def backward(self, gradient):
        return gradient.clip(-self.bound, self.bound)


@mx.operator.register("own_loss")
class OwnLoss(mx.operator.CustomOpProp):
    """Ignores the gradient that reaches it."""

    def __init__(self, factor):
        super().__init__(need_top_grad=False)
        self.factor = float(factor)

    def create_operator(self, *_):
        factor = self.factor

        class Operator(mx.operator.CustomOp):
            def forward(self, is_train, req, in_data, out_data, aux):
                self.assign(out_data[0], req[0], in_data[0])

            def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
                self.assign(in_grad[0], req[0], in_data[0] * factor)

        return Operator()


def has_its_own_backward_code(hybrid, factor):
    results = []
    heads = [
        lambda F, x: F.Custom(x, op_type="own_loss", factor=factor),
        lambda F, x: F.LinearRegressionOutput(x, F.ones_like(x), grad_scale=factor),
    ]
    for head in heads:
        net = nn.HybridSequential()
        net.add(mlp(hybrid), nn.HybridLambda(head))
        net.hybridize(bool(hybrid))
        for _ in range(2):
            with autograd.record():
                net(data()).backward()
            results.append(gradients(net))
    with autograd.record():
        (Clip(factor / 2)(net[0](data())).square() * factor).backward()
    return [*results, gradients(net)]


def has_a_trainer_subclass_and_threads(hybrid, factor):
    class Halving(gluon.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self._scale /= 2

    net = mlp(hybrid, TWO)
    trainer, inputs = sgd(net, factor, Halving), [data(ctx=ctx) for ctx in TWO]

    def work(x):
        with autograd.record():
            (net(x).square() * factor).backward()

    for x in inputs:
        (thread := threading.Thread(target=work, args=(x,))).start()
        thread.join()
    return [stepped(net, trainer)]


def uses_numpy_mode(hybrid, factor):
    mx.npx.set_np()
    net, x = mlp(hybrid), mx.np.array(np.random.normal(size=(4, 6)), "float32")
    trainer = sgd(net, factor)
    x.attach_grad()
    with autograd.record():
        loss = (net(x) ** 2).sum() * factor
    loss.backward()
    return [[values_of(x.grad)], stepped(net, trainer)]


def drives_a_module(bucketing, factor):
    def generate(_):
        hidden = mx.sym.tanh(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=8, name="a"))
        scores = mx.sym.FullyConnected(hidden, num_hidden=3, name="b")
        symbol = mx.sym.SoftmaxOutput(scores, name="softmax", grad_scale=factor)
        return symbol, ["data"], ["softmax_label"]

    module = mx.mod.BucketingModule(generate, 0) if bucketing else mx.mod.Module(generate(0)[0])
    shapes = [("data", (4, 6))], [("softmax_label", (4,))]
    module.bind(*shapes, inputs_need_grad=True)
    module.init_params(mx.init.Xavier())
    module.init_optimizer(optimizer_params={"learning_rate": 0.1 / factor})
    results, before = [], values_of(module.get_params()[0]["a_weight"])
    for key in (0, 1):
        given = mx.io.DataBatch([data()], [nd.arange(4) % 3], 0, None, key, *shapes)
        module.forward_backward(given)
        worker = module._curr_module if bucketing else module
        results.append([values_of(each[0]) for each in worker._exec_group.grad_arrays])
        results.append([values_of(module.get_input_grads()[0])])
        module.update()
    return [*results, [values_of(module.get_params()[0]["a_weight"]) - before]]


def drops_many_leaves(hybrid, factor):
    net, total = mlp(hybrid is True), 0
    with autograd.record():
        for _ in range(40):
            x = data()
            x.attach_grad()
            kept, total = x.grad, total + net(x).square() * factor
    del x
    total.backward()
    return [gradients(net), [values_of(kept)]]


def carries_its_state_without_detach(hybrid, factor):
    net = gluon.rnn.GRU(5, input_size=3)
    net.initialize(mx.init.Xavier())
    net.hybridize(bool(hybrid))
    trainer, state, moves = sgd(net, factor), net.begin_state(batch_size=2), []
    for _ in range(3):
        with autograd.record():
            out, state = net(data(4, 2, 3), state)
            loss = (out - 1).square().mean() * factor
        loss.backward()
        moves.append(stepped(net, trainer))
    return moves


PROGRAMS = [
    *(reads_gradients, asks_for_gradients, has_no_trainer, clips_by_itself, trains_a_gan),
    *(accumulates_on_two_devices, keeps_statistics, is_recurrent, has_sparse_gradients),
    *(has_its_own_backward_code, has_a_trainer_subclass_and_threads, uses_numpy_mode),
    *(drives_a_module, drops_many_leaves, carries_its_state_without_detach),
]


def run(program, *arguments):
    mx.random.seed(1)
    np.random.seed(1)
    return program(*arguments)


@pytest.mark.parametrize("factor", [TINY, HUGE])
@pytest.mark.parametrize("hybrid", [False, True, slow_unless(False, "static")])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_cannot_tell(program, hybrid, factor):

    expected = run(program, hybrid, factor)
    mxamp.init(auto=True)
    errors = [relative_error(*pair) for pair in zip(run(program, hybrid, factor), expected)]
    assert 1e-6 < max(errors) < (0.05 if factor == TINY else 0.01), errors


@pytest.mark.parametrize("program", [reads_gradients, trains_a_gan, drives_a_module])
def test_bfloat16_needs_no_scale(program, kernel_set):
    expected = run(program, True, TINY)
    mxamp.init("bfloat16", auto=True)
    errors = [relative_error(*pair) for pair in zip(run(program, True, TINY), expected)]
    assert 1e-4 < max(errors) < 0.03


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("kind", [gluon.rnn.LSTM, gluon.rnn.GRU])
@pytest.mark.parametrize("way", ["bfloat16", "fastest", "cast to bfloat16", "cast to float16"])
def test_a_state_may_be_carried_in_every_precision(way, kind, hybrid):
    def losses(prepare):
        mx.random.seed(0)
        net = kind(16, input_size=4)
        net.initialize()
        prepare(net)
        net.hybridize(hybrid)
        trainer, state = sgd(net, 1), net.begin_state(batch_size=2, dtype="float32")
        for _ in range(3):
            with autograd.record():
                out, state = net(nd.ones((3, 2, 4)), state)
                loss = (out - 1).square().mean()
            loss.backward()
            trainer.step(1)
            yield loss.asscalar()

    expected = list(losses(lambda net: None))
    mxamp.init(dtype := way.split()[-1], auto=True)
    found = losses(lambda net: way != dtype and mxamp.cast_model(net, dtype))
    assert list(found) == pytest.approx(expected, rel=0.01)


def test_the_float16_outputs_of_a_cast_model_may_be_carried_too():
    class Halves(gluon.Block):
        def __init__(self):
            super().__init__()
            self.weight = self.params.get("weight", shape=(2, 1), init="ones")

        def forward(self):
            first, second = self.weight.data().split(2, axis=0)
            return first, [second]

    net, carried = mxamp.cast_model(Halves()), nd.ones((1, 1))
    net.initialize()
    for _ in range(2):
        with autograd.record():
            used, (state,) = net()
            (used * carried * 3).backward()
        carried = state
        assert values_of(net.weight.grad()).tolist() == [[3], [0]]


def test_a_functions_outputs_may_be_carried_into_the_next_pass():
    class Twice(autograd.Function):
        def forward(self, x):
            return x * 1, x * 1

        def backward(self, first, second):
            return first + second

    mxamp.init("bfloat16", auto=True)
    x, carried = nd.array([2]), nd.array([3])
    x.attach_grad()
    for expected in (3, 6):
        with autograd.record():
            used, carried = Twice()(x * carried)
        used.backward()
        assert x.grad.asscalar() == expected


def test_bfloat16_steps_skip_bad_batches_and_notice_stale_gradients(kernel_set):
    mxamp.init("bfloat16", auto=True)
    first, second = parameter(1, name="first"), parameter(1, name="second")
    with mxamp.autocast(enabled=False):
        trainer = gluon.Trainer([first, second], "sgd", {"learning_rate": 0.25})

    def backward(slope=1.0, offset=0.0):
        with autograd.record():
            (linear_loss(first, slope) + linear_loss(second, 2) + offset).backward()

    for batch_of_step, reason in [({"slope": np.inf}, "gradient"), ({"offset": np.nan}, "loss")]:
        backward(**batch_of_step)
        assert trainer.step(1)[1:3] == (1, reason)
    backward()
    assert trainer.step(1).applied and (value(first), value(second)) == (0.75, 0.5)
    backward()
    second.data()._fresh_grad = False
    with pytest.raises(UserWarning, match="`second`"):
        trainer.step(1)
    trainer.step(1, ignore_stale_grad=True)
    assert (value(first), value(second)) == (0.5, 0.5)


def test_what_was_made_before_the_switch_is_served_too(kernel_set):
    net, x = mlp(True), data()
    x.attach_grad()
    trainer, found = sgd(net, TINY), []
    for _ in range(2):
        with autograd.record():
            (net(x).square() * TINY * 10).backward()
        found.append([*gradients(net), values_of(x.grad)])
        mxamp.init(auto=True)
    assert relative_error(*found) < 0.01 and trainer.step(4).loss_scale == 65536


@pytest.mark.parametrize("way", ["set_states", "clear"])
def test_states_that_a_script_replaces_in_the_updater_take_effect(way, kernel_set):
    mxamp.init("bfloat16", auto=True)
    weight = gluon.Parameter("weight", shape=(1,), init="zeros")
    weight.initialize()
    trainer = gluon.Trainer([weight], "sgd", {"learning_rate": 1, "momentum": 0.5})

    def change():
        before = weight.data().asscalar()
        with autograd.record():
            loss = weight.data() + 0
        loss.backward()
        trainer.step(1)
        return before - weight.data().asscalar()

    assert change() == 1
    (updater,) = trainer._updaters
    saved = updater.get_states()
    assert [change(), change()] == [1.5, 1.75]
    updater.set_states(saved) if way == "set_states" else updater.states.clear()
    assert change() == (1.5 if way == "set_states" else 1)


def test_the_first_scale_is_found_in_three_passes_and_costs_no_step():
    passes = []

    class Counted(autograd.Function):
        def forward(self, x):
            return x * 1

        def backward(self, gradient):
            passes.append(1)
            return gradient

    mxamp.init(auto=True)
    net = nn.Dense(1, in_units=1)
    net.initialize()
    trainer = sgd(net, 1e6)
    with autograd.record():
        loss = Counted()(net(nd.ones((1, 1)))) * 1e6
    loss.backward()
    assert trainer.step(1) == (True, 2**-4, None, ()) and len(passes) == 3
    with pytest.raises(mx.MXNetError, match="retain_graph"):  # the graph is not kept
        loss.backward()


def test_code_that_scales_its_loss_is_not_scaled_twice():
    mxamp.init(auto=True)
    mxamp.init()  # as a script for mxnet.contrib.amp does
    net = nn.Dense(1, in_units=1, use_bias=False)
    net.initialize(mx.init.One())
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.25})
    trainer.loss_scaler.loss_scale = 8
    with autograd.record(), mxamp.scale_loss(net(nd.ones((1, 1))), trainer) as scaled:
        scaled.backward()
    assert gradients(net) == [8] and trainer.step(1).applied and weights_of(net) == 0.75


def test_a_later_init_keeps_the_switch_until_deinit():
    mxamp.init("bfloat16", auto=True, exclude="kept")
    mxamp.init()
    layers = [nn.Dense(1, in_units=1, prefix=prefix) for prefix in ("kept_", "other_")]
    for layer in layers:
        layer.initialize(mx.init.Constant(1.001))
    assert [layer(nd.ones((1, 1))).asscalar() for layer in layers] == [np.float32(1.001), 1]
    mxamp.deinit()
    assert not hasattr(sgd(layers[0], 1), "loss_scaler")


@pytest.mark.parametrize("contexts", [TWO[:1], TWO])
def test_an_infinity_that_the_script_clips_away_still_skips_the_step(contexts, kernel_set):
    mxamp.init(auto=True)
    net = nn.Dense(1, in_units=1, use_bias=False)
    net.initialize(mx.init.One(), ctx=contexts)
    trainer, applied = sgd(net, 1), []
    for factor in (1e-3, 1e30, 1e-3):
        for ctx in contexts:
            with autograd.record():
                (net(nd.ones((1, 1), ctx)) * factor).backward()
            nd.clip(net.weight.grad(ctx), -1, 1, out=net.weight.grad(ctx))
        applied.append(trainer.step(1).applied)
    assert applied == [True, False, True]


def test_a_batch_whose_loss_is_not_finite_is_skipped_and_leaves_the_scale():
    mxamp.init(auto=True)
    net = mlp(True)
    trainer, before = sgd(net, 1), weights_of(net)
    with autograd.record():
        net(data() * np.nan).backward()
    assert trainer.step(4).reason == "loss" and trainer.loss_scaler.loss_scale == 65536
    np.testing.assert_array_equal(weights_of(net), before)


def test_gradients_that_no_scale_can_save_leave_the_scale_too():
    mxamp.init(auto=True)
    net = mlp(True)
    trainer = sgd(net, 1)
    with autograd.record():
        (net(data()) * 0).sqrt().backward()
    assert trainer.step(4).reason == "gradient" and trainer.loss_scaler.loss_scale == 65536


def test_what_cannot_be_made_safe_is_refused_with_the_remedy():
    net = mlp(False)
    trainer = sgd(net, 1, kvstore="dist_async")
    with pytest.raises(mxamp.AmpError, match="Use dist_sync"):
        mxamp.init(auto=True)
    assert nd.dot(nd.array([[300]]), nd.array([[300]])).asscalar() == 90_000
    del net, trainer
    mxamp.init(auto=True)
    with pytest.raises(mxamp.AmpError, match="Use dist_sync"):
        sgd(mlp(False), 1, kvstore="dist_async")
    gc.collect()


def test_a_gradient_penalty_works_in_float32_and_otherwise_names_its_cause():
    def penalty(net):
        x = nd.ones((4, 6))
        x.attach_grad()
        with autograd.record():
            (slope,) = autograd.grad(net(x), [x], create_graph=True)
            slope.square().backward()
        return [values_of(net.weight.grad())]

    net = nn.Dense(3, in_units=6)
    net.initialize()
    expected = penalty(net)
    mxamp.init(auto=True)
    with pytest.raises(mxamp.AmpError, match=r"gradient penalty.*exclude"):
        penalty(net)
    mxamp.init(exclude=net)
    assert relative_error(penalty(net), expected) < 1e-6


def test_float16_with_no_loss_scale_warns_once_and_so_do_repeated_skips():
    def train(trainer, x, steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            for _ in range(steps):
                with mxamp.autocast(), autograd.record():
                    loss = net(x)
                loss.backward()
                trainer.step(4)
        return [str(each.message) for each in caught]

    net = mlp(True)
    (message,) = train(sgd(net, 1), data(), 3)
    assert "no loss scale" in message
    (message,) = train(mxamp.init_trainer(sgd(net, 1)), data() * np.nan, 30)
    assert "10 of the last 10 steps were skipped" in message
