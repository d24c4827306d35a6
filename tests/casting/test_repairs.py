"""Faults of stock MXNet give the right number wherever casting is on, or a clear error."""

import mxamp
from mxamp.compiler import table

import mxnet as mx
import numpy as np
import pytest
from compiler.compiling import Formula, normal, results
from model_cases import chain
from mxnet import autograd, nd, sym
from mxnet.gluon import nn
from support import needs_operators, relative_error, values_of


@pytest.fixture(autouse=True, params=["fastest", "float16", "excluded"])
def tolerance(request, monkeypatch):
    """The switch is on in each test. Its results are as exact as this."""
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    excluded = "*" if request.param == "excluded" else ()
    mxamp.init("fastest" if excluded else request.param, auto=True, exclude=excluded)
    return 1e-2 if request.param == "float16" else 1e-4


hybrid = pytest.mark.parametrize("hybrid", [False, True])


def block_of(function, hybrid=True, **flags):
    block = Formula(function)
    block.hybridize(hybrid, inline_limit=0, **flags)
    return block


def in_float64(function, inputs):
    with mxamp.autocast(enabled=False):
        return results(lambda *arrays: function(nd, *arrays), inputs, "float64")


def assert_agree(found, expected, tolerance):
    assert len(found) == len(expected)
    for a, b in zip(found, expected):
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


@hybrid
@pytest.mark.parametrize("rows", [1, 4096])
def test_the_slope_of_selu(rows, hybrid, tolerance):
    x = nd.arange(-8, 8, 0.25).tile((rows, 1))
    x.attach_grad()
    with autograd.record():
        y = block_of(lambda F, x: F.LeakyReLU(x, act_type="selu"), hybrid)(x)
    y.backward()
    values = values_of(x)
    slopes = 1.0507009873554805 * np.where(values > 0, 1, 1.6732632423543772 * np.exp(values))
    np.testing.assert_allclose(values_of(x.grad), slopes, atol=tolerance)


@hybrid
@pytest.mark.parametrize("shape", [(5, 4), (5, 4, 3)])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_last_step_of_sequences_of_two_lengths(axis, shape, hybrid):
    def last_steps(F, x):
        shorter = F.slice_axis(x, axis=axis, begin=0, end=2)
        return F.SequenceLast(x, axis=axis) + 2 * F.SequenceLast(shorter, axis=axis)

    x, expected = nd.array(normal(*shape)), np.zeros(shape)
    x.attach_grad()
    with autograd.record():
        y = block_of(last_steps, hybrid)(x)
    y.backward()
    expected.swapaxes(0, axis)[1], expected.swapaxes(0, axis)[-1] = 2, 1
    np.testing.assert_array_equal(values_of(x.grad), expected)
    np.testing.assert_allclose(values_of(y), (values_of(x) * expected).sum(axis), atol=1e-2)


@hybrid
def test_three_recurrent_layers_in_float64(hybrid):
    net = mx.gluon.rnn.RNN(8, 3, input_size=6, dtype="float64")
    net.initialize(mx.init.Normal(0.4))
    net.hybridize(hybrid)
    cells, x, gradients = net._unfuse(), nd.array(normal(5, 4, 6), dtype="float64"), []
    first = cells.begin_state(batch_size=4, dtype="float64")
    for run in (net, lambda x: cells.unroll(5, x, first, "TNC", merge_outputs=True)[0]):
        with autograd.record():
            y = run(x).sin()
        y.backward()
        gradients.append([values_of(p.grad()) for p in net.collect_params().values()])
    assert_agree(*gradients, 1e-6)


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("form", ["single", "inlined", "hybridized", "static_alloc", "Module"])
def test_a_term_of_a_sum_whose_gradient_accumulates(form, is_last, tolerance):
    def function(F, h, x):
        total = F.elemwise_add(F.sin(h), x)
        return total if is_last else total * 1

    h, x, head = (nd.array(normal(3, 4, seed=seed)) for seed in range(3))
    for array in (h, x):
        array.attach_grad("add")
    block = block_of(function, form != "single", static_alloc=form == "static_alloc")
    if form == "inlined":
        block.hybridize(inline_limit=9)
    module = mx.mod.Module(function(sym, sym.var("h"), sym.var("x")), ["h", "x"], None)
    module.bind([("h", h.shape), ("x", x.shape)], inputs_need_grad=True, grad_req="add")
    module.init_params()
    for _ in range(2):
        if form == "Module":
            module.forward(mx.io.DataBatch([h, x]))
            module.backward([head])
        else:
            with autograd.record():
                y = block(h, x) * 1
            y.backward(head)
    expected = [2 * values_of(head) * np.cos(values_of(h)), 2 * values_of(head)]
    found = module.get_input_grads() if form == "Module" else [h.grad, x.grad]
    assert_agree(list(map(values_of, found)), expected, tolerance)


@pytest.mark.parametrize("api", ["cell", "gluon"])
def test_a_module_infers_the_shapes_of_recurrent_layers_with_dropout(api, tolerance):
    def symbol(steps):
        data = sym.var("data")
        if api == "gluon":
            y = mx.gluon.rnn.LSTM(8, 2, "NTC", 1e-7, input_size=6, prefix="l_")(data)
        else:
            cell = mx.rnn.FusedRNNCell(8, 2, dropout=1e-7, bidirectional=True)
            y = cell.unroll(steps, data.swapaxes(0, 1), layout="TNC", merge_outputs=True)[0]
            y = y.swapaxes(0, 1)
        return y, ["data"], None

    def gradients():
        mx.random.seed(0)
        module, found = mx.mod.BucketingModule(symbol, 5), []
        module.bind([("data", (4, 5, 6))], inputs_need_grad=True)
        module.init_params(mx.init.Mixed([".*"], [mx.init.Constant(0.1)]))
        for rows, steps in ((4, 5), (4, 3), (2, 5)):
            x = nd.array(normal(rows, steps, 6))
            module.forward(mx.io.DataBatch([x], bucket_key=steps, provide_data=[("data", x.shape)]))
            module.backward([nd.ones_like(module.get_outputs()[0])])
            found.append(values_of(module.get_input_grads()[0]))
        return found

    found = gradients()
    mxamp.deinit()
    assert_agree(found, gradients(), tolerance)


def branching(F, flag, a, b):
    return F.contrib.cond(F.sum(flag) > 0, lambda: a * flag, lambda: F.sin(b))


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign, tolerance):
    inputs = [np.full(4, sign, "float32"), normal(4), normal(4, seed=1)]
    assert_agree(results(block_of(branching), inputs), in_float64(branching, inputs), tolerance)


def test_cond_inside_cond(tolerance):
    def function(F, flag, a, b):
        return F.contrib.cond(F.sum(flag) < 0, lambda: branching(F, flag, a, b), lambda: a * b)

    inputs = [np.full(4, -1, "float32"), normal(4), normal(4, seed=1)]
    assert_agree(results(block_of(function), inputs), in_float64(function, inputs), tolerance)


def looping(F, steps, w):
    first = [F.zeros(1), F.ones(4)]
    return (
        F.contrib.while_loop(
            lambda i, s: i < steps, lambda i, s: ([], [i + 1, s * w + w]), first, 5
        )[1][1]
        * w
    )


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_while_loop(steps, tolerance):
    def unrolled(F, _, w):
        s = F.ones_like(w)
        for _ in range(steps):
            s = s * w + w
        return s * w

    inputs = [np.float32([steps]), normal(4)]
    found = results(block_of(looping), inputs)
    assert_agree(found, in_float64(unrolled, inputs), tolerance)


@hybrid
@pytest.mark.parametrize("shape", [(2, 3, 4, 1, 1), (2, 16, 4, 4, 4)])
def test_a_convolution_in_three_dimensions(shape, hybrid, tolerance, kernel_set):
    def function(F, x, w):
        window = {"kernel": (3, 3, 3), "pad": (1, 1, 1), "stride": (3, 3, 3)}
        return F.Convolution(x, w, num_filter=16, no_bias=True, **window)

    inputs = [normal(*shape), normal(16, shape[1], 3, 3, 3)]
    assert_agree(
        results(block_of(function, hybrid), inputs), in_float64(function, inputs), tolerance
    )


IMAGE_FORMULAS = {
    "concat of odd channels": (
        lambda F, x, a, b, c: F.Convolution(
            F.concat(
                *(
                    F.Convolution(x, w, kernel=(1, 1), num_filter=n, no_bias=True)
                    for w, n in ((a, 12), (b, 20))
                )
            ),
            c,
            kernel=(3, 3),
            num_filter=16,
            no_bias=True,
        ),
        [(2, 16, 8, 8), (12, 16, 1, 1), (20, 16, 1, 1), (16, 32, 3, 3)],
    ),
    "a transposed convolution used twice": (
        lambda F, x, w: F.Deconvolution(
            F.Deconvolution(x, w, kernel=(3, 3), num_filter=4), w, kernel=(3, 3), num_filter=4
        ),
        [(2, 4, 5, 5), (4, 4, 3, 3)],
    ),
}


@hybrid
@pytest.mark.parametrize("name", IMAGE_FORMULAS)
def test_images(name, hybrid, tolerance):
    function, shapes = IMAGE_FORMULAS[name]
    inputs = [normal(*shape) / 4 for shape in shapes]
    assert_agree(
        results(block_of(function, hybrid), inputs), in_float64(function, inputs), tolerance
    )


@hybrid
@pytest.mark.parametrize("rank", [1, 3])
def test_batch_norm_between_convolutions_of_other_ranks(rank, hybrid, tolerance):
    convolution, pooling = (getattr(nn, f"{kind}{rank}D") for kind in ("Conv", "AvgPool"))
    net = chain(convolution(16, 1), nn.BatchNorm(), pooling(), convolution(16, 1))
    net.initialize(mx.init.Xavier())
    inputs = [normal(4, 16, *[6] * rank)]
    net.hybridize(hybrid)
    found = results(net, inputs)
    assert np.isfinite(values_of(net(nd.array(inputs[0])))).all()
    mxamp.deinit()
    net.cast("float64")
    net.hybridize(False)
    assert_agree(found, results(net, inputs, "float64"), tolerance)


@needs_operators
@hybrid
def test_cross_attention(hybrid, tolerance, kernel_set):
    def interleaved(F, q, kv):
        weights = F.contrib.interleaved_matmul_encdec_qk(q, kv, heads=1)
        return F.contrib.interleaved_matmul_encdec_valatt(kv, weights, heads=1)

    def written_out(F, q, kv):
        k, v = F.split(kv.swapaxes(0, 1), 2, axis=2)
        weights = F.batch_dot(q.swapaxes(0, 1), k, transpose_b=True) / 2
        return F.batch_dot(weights, v).swapaxes(0, 1)

    inputs = [normal(3, 2, 4), normal(5, 2, 8)]
    assert_agree(
        results(block_of(interleaved, hybrid), inputs), in_float64(written_out, inputs), tolerance
    )


@hybrid
@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize("blank", ["first", "last"])
def test_ctc_of_a_clip_that_is_too_short(blank, lengths, hybrid):
    """Five frames do not fit the two rows in the middle, whose equal labels need blanks between."""
    labels = np.int32([[1, 2, 1, 2, 1], [1, 2, 1, 2, 2], [1, 1, 1, 2, 0], [1, 1, 1, 0, 0]]) - (
        blank == "last"
    )
    counts = [np.int32([5, 5, 5, 5]), np.int32([5, 5, 4, 3])] * lengths

    def function(F, x, labels, *counts):
        labels, *counts = (F.cast(each, "float32") for each in (labels, *counts))
        flags = dict.fromkeys(("use_data_lengths", "use_label_lengths"), lengths)
        return F.CTCLoss(x, labels, *counts, blank_label=blank, **flags)

    x = normal(5 + 2 * lengths, 4, 3)
    loss, gradient = results(block_of(function, hybrid), [x, labels, *counts])
    mxamp.deinit()
    expected = results(lambda *arrays: function(nd, *arrays), [x, labels, *counts])
    assert np.isposinf(loss[1:3]).all() and not gradient[:, 1:3].any()
    assert_agree([loss[::3], gradient[:, ::3]], [expected[0][::3], expected[1][:, ::3]], 1e-5)


@hybrid
@pytest.mark.parametrize("rows", [8, 8192])
def test_dropout_in_a_second_backward_pass(rows, hybrid):
    x = nd.ones((rows, 16))
    x.attach_grad()
    with autograd.record():
        y = block_of(lambda F, x: F.Dropout(x * 2, 0.5) * 3, hybrid)(x)
    for retains in (True, False):
        y.backward(retain_graph=retains)
        assert set(np.unique(values_of(y))) == {0, 12} and (values_of(x.grad) == values_of(y)).all()


def stacked_rnn(F, x, parameters, *states, p):
    settings = {"mode": "lstm", "state_size": 8, "num_layers": 3, "bidirectional": True}
    return list(F.RNN(x, parameters, *states, state_outputs=True, p=p, **settings))


@pytest.mark.parametrize("form", ["single", "hybridized", "Module"])
def test_dropout_between_recurrent_layers(form, tolerance):
    shapes = [(5, 4, 6), (2 * 32 * (6 + 8 + 2) + 4 * 32 * (16 + 8 + 2),), (6, 4, 8), (6, 4, 8)]
    inputs = [nd.array(normal(*shape, seed=i) / 3) for i, shape in enumerate(shapes)]

    def outputs(p, is_train):
        if form != "Module":
            with autograd.record(is_train):
                return list(
                    map(
                        values_of,
                        block_of(lambda *a: stacked_rnn(*a, p=p), form != "single")(*inputs),
                    )
                )
        module = mx.mod.Module(
            sym.Group(stacked_rnn(sym, *map(sym.var, "abcd"), p=p)), list("abcd"), None
        )
        shapes = [mx.io.DataDesc(k, x.shape, layout="C") for k, x in zip("abcd", inputs)]
        module.bind(shapes, inputs_need_grad=True)
        module.init_params()
        module.forward(mx.io.DataBatch(inputs), is_train)
        return list(map(values_of, module.get_outputs()))

    expected = outputs(0, True)
    assert_agree(outputs(0.5, False), expected, tolerance)
    assert_agree(outputs(1e-7, True), expected, tolerance)
    dropped = outputs(0.5, True)
    assert relative_error(dropped[:1], expected[:1]) > 0.1
    assert_agree([dropped[1][:2]], [expected[1][:2]], tolerance)  # nothing precedes the first layer


@hybrid
def test_a_bias_by_itself_from_autograd_grad(hybrid):
    layer = nn.Dense(4, in_units=4)
    layer.initialize()
    layer.hybridize(hybrid, inline_limit=0)
    with autograd.record():
        loss = layer(nd.ones((8, 4))).sum()
    (gradient,) = autograd.grad(loss, [layer.bias.data()])
    assert (values_of(gradient) == 8).all()


def critic():
    layers = chain(nn.Dense(5, in_units=5), nn.Dense(5, in_units=5), nn.Dense(1, in_units=5))
    layers.initialize(mx.init.Normal(0.7))
    layers.cast("float64")

    def judge(x):
        mx.random.seed(0)
        hidden = nd.Dropout(layers[0](x.tanh()), 0.25).tanh()
        return layers[2](nd.elemwise_add(layers[1](hidden).sigmoid(), hidden))

    return judge, [p for layer in layers for p in (layer.weight, layer.bias)][:-1]


@pytest.mark.parametrize("of", ["input", "weights"])
def test_a_gradient_penalty_reaches_every_layer(of):
    (judge, params), x = critic(), nd.array(normal(3, 5), dtype="float64")
    x.attach_grad()
    leaves = [x, *(param.data() for param in params)]

    def penalty(creates_graph):
        with mxamp.autocast("fastest", exclude="*"), autograd.record():
            slopes = autograd.grad(
                judge(x), leaves[:1] if of == "input" else leaves[1:], create_graph=creates_graph
            )
            return nd.add_n(*(each.square().sum() for each in slopes))

    penalty(True).backward()
    for leaf, found in [(leaf, values_of(leaf.grad)) for leaf in leaves]:
        direction, start, ends = normal(*leaf.shape), leaf.asnumpy(), []
        for step in (1e-6, -1e-6, 0):
            leaf[:] = start + step * direction.astype(float)
            ends.append(penalty(False).asscalar())
        assert (found * direction).sum() == pytest.approx((ends[0] - ends[1]) / 2e-6, 1e-6)


def test_a_second_derivative_that_cannot_be_repaired_is_refused():
    judge, params = critic()
    with mxamp.autocast(enabled=False), autograd.record():
        (slope,) = autograd.grad(
            judge(nd.ones((3, 5), dtype="float64")), [params[0].data()], create_graph=True
        )
    with pytest.raises(mxamp.AmpError, match="call attach_grad"):
        slope.backward()


def test_a_state_that_was_carried_without_detach():
    layer, state = nn.Dense(4, in_units=4), nd.ones((2, 4))
    layer.initialize()
    with pytest.raises(mxamp.AmpError, match=r"detach\(\)"):
        for _ in range(2):
            with autograd.record():
                hidden = layer(state)
                state = hidden * 1
            hidden.backward()


class Product(autograd.Function):
    def forward(self, a, b):
        self.save_for_backward(a, b)
        return a * b

    def backward(self, head):
        return head * self.saved_tensors[1], head * self.saved_tensors[0]


@pytest.mark.parametrize("auto", [False, True])
def test_a_function_after_a_constant_and_before_a_convolution(auto):
    if not auto:
        mxamp.deinit()
        mxamp.init("fastest")
    x, weight = nd.ones((2, 16, 4, 4)), nd.array(normal(16, 16, 1, 1))
    x.attach_grad("add")
    for _ in range(2):
        with autograd.record():
            y = Product()(nd.full(x.shape, 3), x)
            y = nd.Convolution(y, weight, kernel=(1, 1), num_filter=16, no_bias=True)
        y.backward()
    expected = np.broadcast_to(6 * values_of(weight).sum(0), x.shape)
    assert relative_error([values_of(x.grad)], [expected]) < 1e-2


CANNOT_ADD = {
    "clip": lambda F, x: F.clip(x, -1, 1),
    "mean": lambda F, x: F.mean(x, 0),
    "moments": lambda F, x: F.moments(x, axes=(0,))[1],
    "_np_cumsum": lambda F, x: F.cumsum(x, axis=0),
    "reverse": lambda F, x: F.reverse(x, 0),
    "_linalg_gemm2": lambda F, x: F.linalg.gemm2(x, x),
}


@pytest.mark.parametrize("op", CANNOT_ADD)
@pytest.mark.parametrize("form", ["single", "hybridized", "eight users"])
def test_an_operator_that_cannot_add_to_a_gradient(op, form, tolerance):
    assert op in table.CANNOT_ADD
    users = 9 if form == "eight users" else 1

    def function(F, x):
        rest = [F.sum(F.sin(x * (i + 1))) for i in range(users - 1)]
        return F.add_n(*rest[:4], F.sum(F.sin(CANNOT_ADD[op](F, x))), *rest[4:])

    x = nd.array(normal(4, 4))
    x.attach_grad("add")
    block = block_of(function, form != "single", static_alloc=users > 1)
    for _ in range(2):
        with autograd.record():
            y = block(x)
        y.backward(nd.ones(1))
    with mxamp.autocast(enabled=False), autograd.record():
        wide = x.astype("float64")
        wide.attach_grad()
        y = function(nd, wide)
    y.backward()
    assert_agree([values_of(x.grad)], [2 * values_of(wide.grad)], tolerance)


@pytest.mark.parametrize("convolves", [False, True])
@pytest.mark.parametrize("shares", [False, True])
def test_a_module_for_inference_sees_new_weights(shares, convolves, tolerance):
    x = sym.var("data")
    x = (
        sym.BatchNorm(sym.Convolution(x, kernel=(1, 1), num_filter=16), fix_gamma=False)
        if convolves
        else x
    )
    symbol, batch = (
        sym.FullyConnected(x, num_hidden=4),
        mx.io.DataBatch([nd.array(normal(4, 16, 3, 3))]),
    )
    trained, judge = (mx.mod.Module(symbol, label_names=None) for _ in range(2))
    trained.bind([("data", (4, 16, 3, 3))])
    trained.init_params(mx.init.Xavier())
    trained.init_optimizer(optimizer_params={"learning_rate": 0.1})
    judge.bind(trained.data_shapes, for_training=False, shared_module=trained if shares else None)
    for _ in range(3):
        trained.forward(batch)
        trained.backward([nd.array(normal(4, 4))])
        trained.update()
        params = trained.get_params()
        if not shares:
            judge.set_params(*params)
        for module in (trained, judge):
            module.forward(batch, is_train=False)
        assert_agree(*([values_of(x.get_outputs()[0])] for x in (judge, trained)), tolerance)


def test_a_weight_that_is_set_right_after_inference():
    layer, x = nn.Conv2D(32, 3, in_channels=32), nd.ones((2, 32, 5, 5))
    layer.initialize()
    for value in range(1, 20):
        layer(x)
        layer.weight.data()[:] = np.full((32, 32, 3, 3), value, "float32")
        assert values_of(layer(x))[0, 0, 0, 0] == 288 * value
        layer.weight.set_data(nd.ones((32, 32, 3, 3)))


def test_a_sparse_array_that_is_still_being_computed_is_saved_whole(tmp_path):
    dense = nd.ones((300, 300))
    for _ in range(5):
        dense = nd.dot(dense, dense) / 300
    nd.save(f"{tmp_path}/sparse", [dense.tostype("row_sparse")])
    assert (nd.load(f"{tmp_path}/sparse")[0].asnumpy() > 0.9).all()


@pytest.mark.parametrize("asked", [[1], [0, 1], [1, 2, 3]])
def test_a_penalty_on_one_of_the_gradients_that_were_asked_for(asked):
    judge, parameters = critic()
    x = nd.array(normal(4, 5), dtype="float64")
    x.attach_grad()

    def penalty(creates_graph):
        with autograd.record():
            variables = [parameters[i].data() for i in asked]
            found = autograd.grad(judge(x), variables, create_graph=creates_graph)
            return found[asked.index(1)].square().sum()

    penalty(True).backward()
    weight, step = parameters[2], nd.array(normal(5, 5), dtype="float64") * 1e-6
    found, sides = (weight.grad() * step).sum().asscalar(), []
    for change in (step, -2 * step):
        weight.set_data(weight.data() + change)
        sides.append(penalty(False).asscalar())
    assert found == pytest.approx((sides[0] - sides[1]) / 2, rel=1e-4)
