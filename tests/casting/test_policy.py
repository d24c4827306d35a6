"""The policy: its overrides, its lists, and the measurements that its table rests on."""

import mxamp
from mxamp._mxnet.operators import canonical_name, registered_names
from mxamp.compiler import table

import mxnet as mx
import numpy as np
import pytest
from model_cases import Function
from mxnet import autograd, nd
from support import rounded, values_of

X = 1 + 2**-9 + 2**-13


def run(function, *values, hybrid):
    block = Function(lambda F, _, *inputs: function(F, *inputs))
    block.hybridize(hybrid)
    return block(*map(nd.array, values)).asnumpy().ravel()[0]


@pytest.mark.parametrize("hybrid", [False, True])
def test_an_override_moves_an_operator(hybrid, kernel_set):
    mxamp.init(
        target_precision_ops=["sqrt", "take", "Embedding"],
        conditional_fp32_ops=[("batch_dot", "transpose_a", [True])],
        fp32_ops=["dot"],
    )
    assert run(lambda F, a, b: F.dot(a, b), [[X]], [[1]], hybrid=hybrid) == X
    assert run(lambda F, a: F.sqrt(a), [1e6], hybrid=hybrid) == np.inf
    for flag, expected in ((True, X), (False, 1 + 2**-9)):
        product = lambda F, a, b, flag=flag: F.batch_dot(a, b, transpose_a=flag)  # noqa: E731
        assert run(product, [[[X]]], [[[1]]], hybrid=hybrid) == expected
    rows = np.arange(4000)[:, None] % 2 * X  # index 2049 does not exist in float16
    for look_up in (lambda F, w, i: F.take(w, i), lambda F, w, i: F.Embedding(i, w, 4000, 1)):
        assert run(look_up, rows, [2049], hybrid=hybrid) == 1 + 2**-9
    assert "dot" in set(mxamp.list_fp32_ops("float16")) - set(mxamp.list_lp16_ops("float16"))
    assert mxamp.list_lp16_use_fp32_params("float16")["take"] == ["indices"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fp32_ops": ["Convolutoin"]}, ValueError, "did you mean 'Convolution'"),
        ({"fp32_ops": ["matmul"]}, ValueError, "did you mean '_npi_matmul'"),
        ({"conditional_fp32_ops": [("dot", "transposea", [1])]}, ValueError, "it has transpose_a"),
        ({"target_precision_ops": "dot"}, TypeError, "list"),
        ({"fp32_ops": ["concat"], "target_precision_ops": ["Concat"]}, ValueError, "Concat"),
        ({"conditional_fp32_ops": [("Pooling", "pool_type")]}, TypeError, "attribute"),
        ({"target_dtype": "float8"}, ValueError, "'float16' or 'bfloat16'"),
    ],
)
def test_a_bad_override_is_explained(arguments, error, message):
    with pytest.raises(error, match=message):
        mxamp.init(**arguments)


@pytest.mark.parametrize("hybrid", [False, True])
@pytest.mark.parametrize("condition", [("num_group", [1]), ("kernel", [[1]]), ("no_bias", ["1"])])
def test_a_condition_matches_defaults_and_other_spellings(condition, hybrid):
    def convolve(F, x, weight):
        return F.Convolution(x, weight, kernel=(1,), num_filter=1, no_bias=True)

    mxamp.init(conditional_fp32_ops=[("Convolution", *condition)])
    assert run(convolve, [[[X]]], [[[1]]], hybrid=hybrid) == X


def test_the_lists_hold_each_registered_operator_once():
    lists = [mxamp.list_lp16_ops, mxamp.list_fp32_ops, mxamp.list_lp16_fp32_ops]
    listed = [op for each in [*lists, mxamp.list_widest_type_cast] for op in each("float16")]
    listed += [op for op, _, _ in mxamp.list_conditional_fp32_ops("float16")]
    assert sorted(listed) == sorted(set(map(canonical_name, registered_names())))
    assert "SoftmaxOutput" in mxamp.list_loss_output_functions("bfloat16")


def test_the_table_names_real_operators():
    for names in (value for value in vars(table).values() if isinstance(value, frozenset)):
        if names is not table._WIDE_INPUT_NAMES:
            assert {op for op in names if canonical_name(op) != op} == set()


ATTRS = {
    "Reshape": {"shape": (-1,)},
    "expand_dims": {"axis": 0},
    "SwapAxis": {"dim2": 1},
    "depth_to_space": {"block_size": 2},
    "space_to_depth": {"block_size": 2},
    "reverse": {"axis": 1},
    "slice": {"begin": (1,), "end": (3,)},
    "slice_axis": {"axis": 1, "begin": 1, "end": 3},
    "SliceChannel": {"num_outputs": 1},
    "_split_v2": {"indices": (0,)},
    "clip": {"a_min": -100, "a_max": 6},
    "Activation": {"act_type": "relu"},
    "Pooling": {"kernel": (2, 2), "stride": (2, 2)},
    "_np_reshape": {"newshape": (-1,)},
    "_npx_reshape": {"newshape": (-1,)},
    "_np_moveaxis": {"source": (0,), "destination": (1,)},
    "_np_roll": {"shift": (1,)},
    "_npi_flip": {"axis": (1,)},
    "_npi_rot90": {"axes": (0, 1)},
    "_npi_hsplit": {"indices": (0,), "axis": 1},
    "_npi_dsplit": {"indices": (0,), "axis": 2},
    "_rnn_param_concat": {"dim": 0},
}
PAIRS = ("_maximum", "_minimum", "elemwise_add", "elemwise_sub")


@pytest.mark.parametrize("op", sorted(table.EXACT | table.ROUND_ONCE))
def test_a_following_operator_loses_at_most_one_rounding_in_float16(op):
    def result(dtype):
        mx.random.seed(0)
        random = np.random.RandomState(0)
        count = 2 if op in table.SEVERAL_INPUTS else 1
        inputs = [nd.array(random.randn(4, 4, 4, 4) * 300, dtype="float16") for _ in range(count)]
        attrs = ATTRS.get(op, {}) | ({"num_args": 2} if count == 2 and op not in PAIRS else {})
        with autograd.train_mode():
            y = mxamp._mxnet.operators.call(op, *(x.astype(dtype) for x in inputs), **attrs)
        assert y.dtype == np.dtype(dtype)
        return values_of(y)

    exact = result("float64")
    np.testing.assert_array_equal(
        result("float16"), exact if op in table.EXACT else rounded(exact, "float16")
    )


def gradient_of(function):
    def measure(x):
        source = x[:1, :1].copy()
        source.attach_grad()
        with autograd.record():
            function(source).backward()
        return source.grad

    return measure


HARMED = {
    "mean": lambda x: x.mean(),
    "softmax": lambda x: nd.softmax(x.reshape(-1) * 0).sum(),
    "GroupNorm": lambda x: nd.GroupNorm(x.expand_dims(1), *[nd.ones(1, dtype=x.dtype)] * 2),
    "L2Normalization": nd.L2Normalization,
    "_mul_scalar": lambda x: x * 1e-8,
    "exp": lambda x: nd.exp(x / 20),
    "take": gradient_of(lambda w: nd.take(w, nd.zeros(5000))),
    "tile": gradient_of(lambda w: nd.tile(w, (70000, 1))),
    "broadcast_add": gradient_of(
        lambda b: nd.broadcast_add(nd.zeros((70000, 1), dtype=b.dtype), b)
    ),
}


@pytest.mark.parametrize("op", HARMED)
def test_an_operator_that_float16_measurably_harms_runs_in_float32(op):
    x = nd.array(np.random.randn(8, 4096) * 300, dtype="float16").abs()
    expected = values_of(HARMED[op](x.astype("float32")))
    assert not np.allclose(values_of(HARMED[op](x)), expected, rtol=1e-2, atol=0)
    assert op in mxamp.list_fp32_ops()
    with mxamp.autocast():
        result = HARMED[op](x)
    np.testing.assert_allclose(
        values_of(result), rounded(expected, result.dtype.__name__), rtol=1e-6
    )
