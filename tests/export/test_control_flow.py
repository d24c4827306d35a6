"""Loops, branches, masks and draws in whole models, against stock MXNet at other sizes."""

from mxamp import export_onnx
from mxamp.export.operators import samplers

import mxnet as mx
import numpy as np
import onnxruntime
import pytest
from checkpoint.cases import as_numpy, normal
from export.onnx_runs import Wrapped, run_onnx, worst_error

nn = mx.gluon.nn
pytestmark = pytest.mark.usefixtures("in_tmp_path")
OPTIONS = [{"dtype": "float32"}, {}, {"target": "gpu"}]


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(compute, *data, **options):
    net = Wrapped(compute, nn.Dense(4, in_units=4, flatten=False))
    report = export_onnx(net, "model.onnx", data=list(data), **(options or OPTIONS[0]))
    assert report["passed"], report["verdict"]
    return net, report


def error_at(net, *inputs):
    return worst_error(run_onnx("model.onnx", *inputs), as_numpy(net(*map(mx.nd.array, inputs))))


def nested_loops(F, dense, x, weights, state):
    def inner(row, total):
        return row * 2, total + F.sum(row)

    def outer(data, states):
        hidden = F.tanh(dense(F.broadcast_mul(data[0], data[1]) + states[0]))
        doubled, total = F.contrib.foreach(inner, hidden, states[1])
        return [hidden, doubled], [hidden, total]

    outputs, states = F.contrib.foreach(outer, [x, weights], [state, F.zeros(1)])
    return [*outputs, *states]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_foreach_takes_any_length_and_batch(options):
    net, report = exported(nested_loops, normal(6, 2, 4), normal(6), normal(2, 4), **options)
    assert report["onnx"]["outputs"][0]["shape"] == ["length", "batch", 4]
    assert error_at(net, normal(9, 3, 4), normal(9), normal(3, 4)) < 0.01


def until_small(F, dense, x, limit):
    def step(count, hidden):
        hidden = F.tanh(dense(hidden))
        return [hidden], [count + 1, hidden]

    rows, states = F.contrib.while_loop(
        lambda n, _: n < limit, step, [F.zeros(1), x], max_iterations=5
    )
    return [*rows, *states]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_loop_that_ends_early_has_zeros_after_its_last_step(options):
    net, _ = exported(until_small, normal(3, 4), np.float32([2]), **options)
    x = normal(6, 4)
    for limit in (0, 1, 4, 9):
        rows, count, last = run_onnx("model.onnx", x, np.float32([limit]))
        hidden, expected = mx.nd.array(x), np.zeros((5, 6, 4))
        for step in range(min(limit, 5)):
            expected[step] = (hidden := net.layer(hidden).tanh()).asnumpy()
        assert count == min(limit, 5) and abs(last - hidden.asnumpy()).max() < 0.01
        np.testing.assert_allclose(rows, expected, atol=0.01)


def test_both_branches_are_there_and_their_shapes_may_differ():
    def branch(F, dense, x):
        return F.contrib.cond(F.sum(x) > 0, lambda: dense(x), lambda: F.concat(x, x))

    net, report = exported(branch, abs(normal(3, 4)))
    assert report["onnx"]["outputs"][0]["shape"][0] == "batch"
    assert isinstance(report["onnx"]["outputs"][0]["shape"][1], str)
    assert max(error_at(net, sign * abs(normal(5, 4))) for sign in (1, -1)) < 1e-5


def test_a_mask_gives_an_axis_with_a_name_of_its_own():
    def masked(F, dense, x, keep):
        return dense(F.contrib.boolean_mask(x, keep))

    net, report = exported(masked, normal(4, 4), np.float32([1, 0, 1, 1]))
    rows, width = report["onnx"]["outputs"][0]["shape"]
    assert isinstance(rows, str) and rows != "batch" and width == 4
    assert error_at(net, normal(6, 4), np.float32([0, 1, 0, 0, 1, 0])) < 1e-5


def test_an_obstacle_inside_a_loop_is_named_with_the_loop():
    def solving(F, dense, x):
        return F.contrib.foreach(lambda row, _: (F.linalg.inverse(row), []), dense(x), [])[0]

    with pytest.raises(ValueError, match=r"_linalg_inverse, which factorizes.*foreach.*--until"):
        exported(solving, normal(3, 4, 4))


def forecast(F, dense, x):
    """Each step's draw is the next one's input, as in DeepAR."""
    for _ in range(3):
        mean = dense(x)
        x = F.sample_normal(mean, F.sample_gamma(F.exp(mean) + 1, F.ones_like(mean) / 10))
    return x


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_forecaster_is_exact_between_its_draws_and_alike_in_distribution(options):
    net, report = exported(forecast, normal(16, 4), **options)
    assert [each["op"] for each in report["onnx"]["draws"]] == ["_sample_gamma", "_sample_normal"]
    assert report["outputs"][0]["is_random"] and report["outputs"][0]["relative_l2"] < 0.01
    x = np.tile(normal(1, 4), (20000, 1))
    (found,), (expected,) = run_onnx("model.onnx", x), as_numpy(net(mx.nd.array(x)))
    found, expected, spread = (
        *(np.quantile(y, [0.1, 0.5, 0.9], 0) for y in (found, expected)),
        expected.std(0),
    )
    assert (abs(found - expected) / spread).max() < 0.15


def test_a_wrong_sampler_writes_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(samplers, "gamma", lambda op, shape, alpha: op("Expand", alpha, shape))
    net = Wrapped(forecast, nn.Dense(4, in_units=4))
    report = export_onnx(net, "model.onnx", data=normal(16, 4))
    assert "draws from another distribution" in report["verdict"]
    assert not report["passed"] and not list(tmp_path.iterdir())


def test_draws_in_two_loops_differ_from_step_to_step_and_from_each_other():
    def walk(F, dense, x):
        def step(row, _):
            return F.sample_normal(dense(row) * 0, F.ones_like(row)), []

        return [F.contrib.foreach(step, rows, [])[0] for rows in (x, -x)]

    _, report = exported(walk, normal(3, 5, 4))
    assert any("were not compared" in note for note in report["notes"])
    steps = np.concatenate(run_onnx("model.onnx", normal(3, 2000, 4))).reshape(6, -1)
    assert abs(np.cov(steps) - np.eye(6)).max() < 0.1


def half(F, x):
    return F.ones_like(x) * 0.5


COINS = {  # each is true half of the time
    "dropout": lambda F, x: F.Dropout(half(F, x), p=0.5, mode="always"),
    "uniform": lambda F, x: F.sample_uniform(x * 0, F.ones_like(x)) > 0.5,
    "normal": lambda F, x: F.sample_normal(x * 0, F.ones_like(x)) > 0,
    "exponential": lambda F, x: F.sample_exponential(F.ones_like(x)) > np.log(2),
    "multinomial": lambda F, x: F.sample_multinomial(
        F.stack(half(F, x), half(F, x), axis=-1), dtype="float32"
    ),
}


@pytest.mark.parametrize("kind", COINS)
@pytest.mark.parametrize("in_loop", [False, True])
def test_draws_are_independent_between_nodes_and_runs(kind, in_loop):
    """Each pattern of four draws in each of two runs is as frequent as the others."""

    def four(F, _, x):
        return F.stack(*(COINS[kind](F, x + i) for i in range(4)), axis=-1)

    def looped(F, _, x):
        return F.contrib.foreach(lambda row, _: (four(F, _, row), []), x, [])[0]

    exported(looped if in_loop else four, normal(3, 50))
    session, x = onnxruntime.InferenceSession("model.onnx"), {"data": normal(512, 50)}
    tosses = np.concatenate([session.run(None, x)[0] for _ in range(2)], -1).reshape(-1, 8)
    counts = np.bincount((tosses @ 2 ** np.arange(8)).astype(int), minlength=256)
    assert ((counts - 100) ** 2 / 100).sum() < 420  # chi-squared, which chance passes once in 10^9


def test_each_process_draws_other_numbers_inside_a_loop_too():
    def walk(F, _, x):
        return F.contrib.foreach(lambda row, _: (COINS["uniform"](F, row), []), x, [])[0]

    exported(walk, normal(3, 50))
    runs = []
    for seed in (1, 2):  # a process starts with one from the clock
        onnxruntime.set_seed(seed)
        runs += run_onnx("model.onnx", normal(200, 50))
    assert abs((runs[0] == runs[1]).mean() - 0.5) < 0.04


def test_multinomial_draws_have_their_chances_at_any_number_of_classes():
    chances = np.float32([[0, 0.5, 0, 0.125, 0.375, 0], [0.25, 0, 0, 0, 0, 0.75]])
    exported(lambda F, _, x: F.sample_multinomial(x, shape=20000), chances)
    for rows in (chances, np.pad(chances, ((0, 0), (70, 3)))):
        for picks, row in zip(*run_onnx("model.onnx", rows), rows):
            shares = np.bincount(picks, minlength=len(row)) / len(picks)
            assert abs(shares - row).max() < 0.025 and not shares[row == 0].any()


@pytest.mark.parametrize("layer", [mx.gluon.rnn.LSTM, mx.gluon.rnn.GRU])
def test_a_padded_sequence_gives_what_it_gives_alone(layer):
    """MXNet runs this form only on a GPU, so the reference is each sequence without padding."""
    sizes = {"hidden_size": 5, "num_layers": 2, "bidirectional": True, "input_size": 4}
    plain = layer(**sizes)
    plain.initialize(mx.init.Xavier())
    padded = layer(**sizes, use_sequence_length=True, params=plain.collect_params())
    x, lengths = normal(6, 3, 4), np.float32([6, 2, 4])
    states = as_numpy(plain.begin_state(3))

    def compute(F, rnn, x, lengths, *states):
        return rnn(x, list(states), sequence_length=lengths)

    net = Wrapped(compute, padded)
    assert export_onnx(net, "model.onnx", data=[x, lengths, *states], dtype="float32")["passed"]
    y, *last = run_onnx("model.onnx", x, lengths, *states)
    for i, length in enumerate(lengths.astype(int)):
        alone, ends = plain(mx.nd.array(x[:length, i : i + 1]), plain.begin_state(1))
        found = [y[:length, i : i + 1], *(each[:, i : i + 1] for each in last)]
        assert worst_error(found, as_numpy([alone, *ends])) < 1e-5 and not y[length:, i].any()
