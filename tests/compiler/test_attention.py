"""Long attention runs as one operator, and gives what its three operators give."""

import mxamp

import mxnet as mx
import numpy as np
import pytest
from compiler.compiling import Formula, assert_close, by_single_calls, normal, results
from support import needs_operators, operators_run, relative_error

pytestmark = needs_operators
KEYS = 259


WEIGHTS = {
    "plain": lambda F, s, mask: F.softmax(s),
    "scaled": lambda F, s, mask: F.softmax(s / 4, temperature=0.5),
    "added mask": lambda F, s, mask: F.softmax(
        F.broadcast_add(s * 0.3, (flags(F, mask) - 1) * 1e9)
    ),
    "chosen": lambda F, s, mask: (
        F.softmax(F.where(m := flags(F, mask), s, F.ones_like(s) * -1e18)) * m
    ),
    "lengths": lambda F, s, mask: F.softmax(s, F.sum(mask, -1), use_length=True),
    "dropout": lambda F, s, mask: F.Dropout(F.softmax(s), 0.3),
}
PRODUCTS = {
    "batch_dot": lambda F, q, k, v, weigh: F.batch_dot(
        weigh(F.batch_dot(q, k, transpose_b=True)), v
    ),
    "gemm2": lambda F, q, k, v, weigh: F.linalg.gemm2(
        weigh(F.linalg.gemm2(q, k, transpose_b=True, alpha=0.5)), v, alpha=3
    ),
    "transposed": lambda F, q, k, v, weigh: F.batch_dot(
        weigh(F.batch_dot(q, k)), v, transpose_b=True
    ),
}


def flags(F, mask):
    return F.cast(mask, "float32")


def attention(weights, products, heads, queries):
    def function(F, q, k, v, mask):
        return PRODUCTS[products](F, q, k, v, lambda scores: WEIGHTS[weights](F, scores, mask))

    q, k, v = normal(*heads, queries, 24), normal(*heads, KEYS, 24), normal(*heads, KEYS, 40)
    if products == "transposed":
        k, v = k.swapaxes(-1, -2), v.swapaxes(-1, -2)
    lengths = np.random.RandomState(0).randint(1, KEYS, (*heads, queries, 1))
    return function, [q / 4, k, v, (np.arange(KEYS) < lengths).astype("int32")]


def hybridized(function, inputs, dtype, **flags):
    block = Formula(function)
    block.hybridize(**flags)
    mx.random.seed(0)
    with mxamp.autocast(dtype), operators_run() as ran:
        return results(block, inputs), ran


CASES = [(weights, "batch_dot", (3,), 300) for weights in WEIGHTS]
CASES += [("scaled", "gemm2", (2, 2), 77), ("chosen", "transposed", (1,), 129)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_float32(case, monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    function, inputs = attention(*case)
    mx.random.seed(0)
    expected = by_single_calls(
        function, inputs, "float32" if case[0] in ("dropout", "added mask", "chosen") else "float64"
    )
    found, ran = hybridized(function, inputs, "fastest")
    assert ran["_mxamp_attention"] == 1 and not ran["_mxamp_matmul"]
    assert_close(found, expected, 3e-5)
    assert_close(hybridized(function, inputs, "fastest", static_alloc=True)[0], found, 0)


@pytest.mark.usefixtures("own_bfloat16")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_bfloat16(case):
    function, inputs = attention(*case)
    mx.random.seed(0)
    expected = by_single_calls(function, inputs)
    found, ran = hybridized(function, inputs, "bfloat16")
    assert ran["_mxamp_attention"] == 1
    assert all(1e-4 < relative_error([a], [b]) < 2e-2 for a, b in zip(found, expected))


def test_weights_that_the_script_reads_are_still_stored(monkeypatch):
    def function(F, q, k, v, _):
        weights = F.softmax(F.batch_dot(q, k, transpose_b=True))
        return F.batch_dot(weights, v), weights

    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    inputs = attention("plain", "batch_dot", (2,), 50)[1]
    found, ran = hybridized(function, inputs, "fastest")
    assert not ran["_mxamp_attention"]
    assert_close(found, by_single_calls(function, inputs, "float64"), 3e-5)


def test_a_large_dropout_mask_is_drawn_again_and_is_still_mxnets(monkeypatch):
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")

    def function(F, q, k, v):
        return PRODUCTS["batch_dot"](F, q, k, v, lambda s: WEIGHTS["dropout"](F, s, None))

    inputs = [normal(3, length, 8, seed=i) for i, length in enumerate((1801, 1951, 1951))]
    mx.random.seed(0)
    expected = [*by_single_calls(function, inputs), mx.nd.random.uniform(shape=99999).asnumpy()]
    found, ran = hybridized(function, inputs, "fastest")
    assert ran["_mxamp_attention"] == 1
    assert_close([*found, mx.nd.random.uniform(shape=99999).asnumpy()], expected, 3e-4)


def by_head(F, x, parts, part):
    x = F.slice_axis(x.reshape((0, 0, 3, parts, -1)), 3, part, part + 1)
    return x.transpose((1, 2, 0, 3, 4)).reshape((-3, 0, -3))


@pytest.mark.parametrize("dtype", ["fastest", "bfloat16"])
@pytest.mark.parametrize("weights", ["plain", "lengths", "dropout"])
@pytest.mark.parametrize("kind", ["selfatt", "encdec"])
def test_interleaved_projections(kind, weights, dtype, request, monkeypatch):
    """The reference is written out, since MXNet's gradients of cross-attention are wrong."""
    monkeypatch.setenv("MXAMP_BFLOAT16", "emulated")
    if dtype == "bfloat16":
        request.getfixturevalue("own_bfloat16")
    parts, queries = (3, KEYS) if kind == "selfatt" else (2, 70)

    def function(F, mask, *x):
        scores = getattr(F.contrib, f"interleaved_matmul_{kind}_qk")(*x, heads=3)
        mix = getattr(F.contrib, f"interleaved_matmul_{kind}_valatt")
        return mix(x[-1], WEIGHTS[weights](F, scores, mask), heads=3)

    def written_out(F, mask, *x):
        q = by_head(F, x[0], 3 if parts == 3 else 1, 0) / 4
        k, v = (by_head(F, x[-1], parts, parts - i) for i in (2, 1))
        y = PRODUCTS["batch_dot"](F, q, k, v, lambda s: WEIGHTS[weights](F, s, mask))
        return y.reshape((2, 3, queries, 16)).transpose((2, 0, 1, 3)).reshape((0, 0, -3))

    inputs = [attention("plain", "batch_dot", (6,), queries)[1][-1]]
    inputs += [normal(queries, 2, 48)] * (parts == 2) + [normal(KEYS, 2, parts * 48)]
    mx.random.seed(0)
    expected = by_single_calls(written_out, inputs)
    found, ran = hybridized(function, inputs, dtype)
    assert ran["_mxamp_interleaved_attention"] == 1 and not ran["_mxamp_interleaved"]
    for ours, stock in zip(found, expected):
        assert relative_error([ours], [stock]) < (2e-2 if dtype == "bfloat16" else 1e-5)
