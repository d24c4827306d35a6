"""Operators that are joined compute what they compute one by one."""

import random

import mxamp
from mxamp.compiler import pipeline
from mxamp.compiler.passes.fusion import FUSED

import mxnet as mx
import numpy as np
import pytest
from compiler.compiling import (  # noqa: F401
    Formula,
    assert_close,
    by_compiler,
    by_single_calls,
    compile_everything,
    normal,
    results,
)
from mxnet import autograd, nd, sym
from mxnet.gluon import nn
from support import (
    ROOT,
    needs_operators,
    operators_run,
    relative_error,
    run_python,
    slow_unless,
    values_of,
)

pytestmark = needs_operators
everything = pytest.mark.usefixtures("compile_everything")

# On both sides of a vector, of a tile, and of what is worth a second thread.
EXTENTS = [1, 1, 2, 3, 7, 8, 9, 16, 21, 64, 100, 511, 513, 1500, 20_000]
UNARY = [
    lambda F, x: F.tanh(x),
    lambda F, x: x * F.sigmoid(x),
    lambda F, x: F.Activation(x, "softrelu"),
    lambda F, x: F.sin(x) * 0.5 + 1,
    lambda F, x: F.sqrt(x * x + 1),
    lambda F, x: F.BlockGrad(x) * x,
]
BINARY = [
    lambda F, a, b: F.broadcast_add(a, b),
    lambda F, a, b: F.broadcast_sub(a, b),
    lambda F, a, b: F.broadcast_mul(F.tanh(a), b),
    lambda F, a, b: F.broadcast_div(a, b * b + 1),
]


def random_formula(seed):
    """A function of several arrays, all of whose values broadcast together, and its inputs."""
    dice = random.Random(seed)
    while np.prod(shape := dice.choices(EXTENTS, k=dice.randint(1, 5)), dtype=float) > 300_000:
        pass
    others = [[dice.choice([1, n, n]) for n in shape[dice.randrange(len(shape)) :]] for _ in "abc"]
    inputs = [normal(*each, seed=i) for i, each in enumerate([shape, *others])]

    def function(F, *arrays):
        dice, values = random.Random(seed), [(x, y.ndim) for x, y in zip(arrays, inputs)]
        unread = list(range(len(values)))
        for _ in range(dice.randint(3, 14)):
            places = [dice.choice([*unread, *range(len(values))]) for _ in range(2)]
            (a, rank), (b, other_rank) = (values[place] for place in places)
            kind, axis = dice.randrange(6), dice.randrange(rank)
            axes = tuple({axis, dice.randrange(rank)})
            if kind < 2:
                values.append((dice.choice(BINARY)(F, a, b), max(rank, other_rank)))
            elif kind < 4:
                values.append((dice.choice(UNARY)(F, a), rank))
            elif kind == 4:
                values.append((dice.choice([F.mean, F.max])(a, axes, keepdims=True), rank))
            else:
                values.append(
                    (F.broadcast_add(F.log_softmax(a, axis=axis) * 0.1, b), max(rank, other_rank))
                )
            read = places[: 1 + (kind in (0, 1, 5))]
            unread = [i for i in [*unread, len(values) - 1] if i not in read]
        return [F.cos(values[i][0]) for i in {*unread, dice.randrange(len(values))}]

    return function, inputs


@everything
@pytest.mark.parametrize("seed", [slow_unless(seed < 30, seed) for seed in range(300)])
def test_random_formulas(seed):
    function, inputs = random_formula(seed)
    found, ran = by_compiler(function, inputs, static_alloc=seed % 4 == 3)
    assert seed % 4 == 3 or ran[FUSED]
    expected, stock = (by_single_calls(function, inputs, x) for x in ("float64", "float32"))
    for ours, exact, theirs in zip(found, expected, stock):
        # Sums of terms that cancel are as far off in MXNet, and a maximum may change places.
        allowed = 1e-5 * (np.linalg.norm(exact) + 1) + 5 * np.linalg.norm(theirs - exact)
        assert ours.shape == exact.shape and np.linalg.norm(ours - exact) <= allowed


def gated(F, x):
    a, b = F.split(x, 2, axis=1)
    return F.tanh(a) * F.sigmoid(b)


def part_and_whole(F, x):
    first = F.split(x, 4, axis=1)[1]
    return F.broadcast_mul(F.exp(x), F.mean(F.tanh(first), 1, keepdims=True))


def root_mean_square(F, x):
    return F.broadcast_mul(x, F.rsqrt(F.mean(x * x, -1, keepdims=True) + 1e-6))


def normalized(F, x, groups):
    return F.GroupNorm(x, F.arange(1, groups + 1), F.ones(groups), num_groups=groups)


ONE_OPERATOR = {
    "gated": gated,
    "part and whole": part_and_whole,
    "root mean square": root_mean_square,
    "written-out GELU": lambda F, u: 0.5 * u * (1 + F.tanh(0.8 * (u + 0.04 * u * u * u))),
    "twenty users": lambda F, x: F.add_n(*(F.sin(x * i) for i in range(20))),
    "squeeze and excite": lambda F, x: F.broadcast_mul(
        x, F.sigmoid(F.mean(x, (2, 3), keepdims=True))
    ),
    "cross-entropy": lambda F, x: -F.pick(F.log_softmax(x, axis=1), F.sum(x > 0, 1), axis=1),
    "a scaled softmax across": lambda F, x: F.softmax(x * 3, axis=1),
    "the same groups twice": lambda F, x: normalized(F, x, 4) * normalized(F, F.tanh(x), 4),
    "an output that is read too": lambda F, x: [y := F.tanh(x), y * x, F.sum(y, 0)],
}


@pytest.mark.parametrize("name", ONE_OPERATOR)
def test_what_becomes_one_operator(name, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    inputs = [normal(6, 8, 32, 22)]
    found, ran = by_compiler(ONE_OPERATOR[name], inputs)
    assert ran[FUSED] == ran[f"_backward_{FUSED}"] == 1
    assert_close(found, by_single_calls(ONE_OPERATOR[name], inputs), 3e-5)


def alternating(F, x):
    for turn in range(12):
        x = F.log_softmax(x, axis=turn % 2)
    return x


SEVERAL_OPERATORS = {
    "row sums on columns": lambda F, x: F.broadcast_add(F.tanh(x), F.mean(F.tanh(x), -1)),
    "other groups": lambda F, x: normalized(F, x, 4) * normalized(F, F.tanh(x), 2),
    "a product between": lambda F, x: (y := F.tanh(x)) * F.batch_dot(y, y),
    "a split of a result": lambda F, x: gated(F, F.sin(x)),
    "many reductions": alternating,
}


@everything
@pytest.mark.parametrize("name", SEVERAL_OPERATORS)
def test_what_has_to_be_several(name):
    inputs = [normal(8, 8, 8)]
    found, ran = by_compiler(SEVERAL_OPERATORS[name], inputs)
    assert ran[FUSED] > 1
    assert_close(found, by_single_calls(SEVERAL_OPERATORS[name], inputs), 3e-5)


@everything
def test_a_chain_of_thousands():
    def chain(F, x):
        for _ in range(1500):
            x = F.sin(x) * 1.001
        return x

    assert_close(by_compiler(chain, [normal(9)])[0], by_single_calls(chain, [normal(9)]), 1e-3)


def test_a_long_sum_loses_no_digits():
    x = 1 + np.abs(normal(2_000_000, 2))
    (total, _), _ = by_compiler(lambda F, x: F.sum(x, 0), [x])
    np.testing.assert_allclose(total, x.astype(float).sum(0), 1e-7)


@everything
def test_an_output_that_no_loss_reads_spoils_no_gradient():
    block, x = Formula(lambda F, x: [y := x * x, F.log(y), F.sqrt(y)]), nd.zeros(5)
    block.hybridize()
    x.attach_grad()
    with mxamp.autocast("fastest"), autograd.record():
        loss = block(x)[0]
    loss.backward()
    assert not values_of(x.grad).any()


def test_nor_does_a_single_call_below_a_stopped_gradient():
    x = nd.zeros((400, 400))
    x.attach_grad()
    with mxamp.autocast("fastest"), autograd.record(), operators_run() as ran:
        loss = x + nd.BlockGrad(nd.log(nd.broadcast_mul(x, x)))
    loss.backward()
    assert ran[FUSED] and not ran["log"] and (values_of(x.grad) == 1).all()


@everything
def test_a_module_needs_no_gradient_for_outputs_that_have_none():
    scores = sym.sigmoid(sym.var("data"))
    outputs = sym.Group([sym.MakeLoss(scores * 2), sym.BlockGrad(scores), scores > 0.5])
    module, x = mx.mod.Module(outputs, label_names=None), normal(4, 3)
    with mxamp.autocast("fastest"):
        module.bind([("data", x.shape)], inputs_need_grad=True)
    module.init_params()
    module.forward_backward(mx.io.DataBatch([nd.array(x)]))
    y = 1 / (1 + np.exp(-x))
    assert_close(
        [*map(values_of, module.get_outputs()), values_of(module.get_input_grads()[0])],
        [2 * y, y, x > 0, 2 * y * (1 - y)],
    )


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_gradient_penalty_through_a_large_activation_still_works(hybrid, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    block, x = Formula(lambda F, x: F.tanh(F.sigmoid(x))), nd.array(normal(400, 400))
    block.hybridize(hybrid)
    x.attach_grad()
    found = []
    for enabled in (False, True):
        with mxamp.autocast("fastest", enabled), autograd.record():
            penalty = autograd.grad(block(x), [x], create_graph=True)[0].square()
        penalty.backward()
        found.append([values_of(x.grad)])
    assert_close(*found)


def test_one_program_serves_all_shapes_that_broadcast_alike(monkeypatch):
    plans, plain = [], pipeline.fused
    monkeypatch.setattr(pipeline, "fused", lambda *a, **k: plans.append(1) or plain(*a, **k))

    def function(F, x, y):
        return F.broadcast_mul(root_mean_square(F, x), y)

    block = Formula(function)
    block.hybridize()
    shapes = [(70, 80, 70), (99, 64, 99), (64, 65, 1), (200, 99, 1), (300, 33, 300)]
    for rows, width, other_rows in shapes:
        inputs = [normal(rows, width), normal(other_rows, width, seed=1)]
        with mxamp.autocast("fastest"):
            found = results(block, inputs)
        assert_close(found, by_single_calls(function, inputs, "float64"))
    assert len(plans) <= 3  # a second input of one row is small at first, and then large


@pytest.mark.usefixtures("own_bfloat16")
@pytest.mark.parametrize(
    "name", [x for x in ONE_OPERATOR if x not in ("cross-entropy", "an output that is read too")]
)
def test_images_keep_their_channels_last_and_stay_in_bfloat16(name):
    net = nn.HybridSequential()
    net.add(nn.Conv2D(32, 3), Formula(ONE_OPERATOR[name]), nn.Conv2D(32, 3))
    net.initialize(mx.init.Xavier(magnitude=0.1 if "twenty" in name else 3))
    inputs = [normal(8, 32, 18, 22)]
    expected = results(net, inputs)
    net.hybridize()
    with mxamp.autocast("bfloat16"), operators_run() as ran:
        found = results(net, inputs)
    assert all(relative_error([a], [b]) < 3e-2 for a, b in zip(found, expected))
    assert (
        ran[FUSED] == 1
        and ran["_mxamp_transpose"] <= 2 + 2 * ("twenty" in name)
        and not ran["amp_cast"]
    )


def test_explain_says_which_layers_are_fused(monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    block = Formula(lambda F, x: F.tanh(F.mean(F.sigmoid(x), 1).reshape((2, -1))))
    block.hybridize()
    with mxamp.autocast("fastest"):
        layers = mxamp.explain(block, nd.ones((100, 100)))["layers"]
    assert [(x["op"], x["kernel"]) for x in layers] == [
        ("sigmoid", "mxamp fused"),
        ("mean", "mxamp fused"),
        ("Reshape", "MXNet"),
        ("tanh", "MXNet"),
    ]


DIGEST = """
import hashlib, sys
sys.path.insert(0, "tests")
from compiler.test_fusion import by_compiler, random_formula
digest = hashlib.sha1()
for seed in range(40):
    for values in by_compiler(*random_formula(seed))[0]:
        digest.update(values.tobytes())
print(digest.hexdigest())
"""


@pytest.mark.slow
def test_the_results_do_not_depend_on_the_number_of_threads():
    runs = [run_python("-c", DIGEST, env={"OMP_NUM_THREADS": n}, cwd=ROOT) for n in "13"]
    assert runs[0].stdout and runs[0].stdout == runs[1].stdout


@pytest.mark.slow
def test_the_same_holds_with_avx2_alone():
    done = run_python(
        "-m", "pytest", "-q", "-m", "not slow", ROOT / "tests/compiler", env={"MXAMP_ISA": "avx2"}
    )
    assert done.returncode == 0, done.stdout[-2000:]
