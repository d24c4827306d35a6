"""Each decomposition gives the values and gradients of MXNet's operator in float64."""

from mxamp._mxnet.operators import call, handle_of
from mxamp.compiler import table
from mxamp.compiler.passes.fusion import FUSED
from mxamp.compiler.programs.fragments import DECOMPOSITIONS

import mxnet as mx
import numpy as np
import pytest
from compiler.compiling import (  # noqa: F401
    assert_close,
    by_compiler,
    by_single_calls,
    compile_everything,
    normal,
)
from mxnet import autograd
from support import needs_operators

pytestmark = [needs_operators, pytest.mark.usefixtures("compile_everything")]
SHAPE = (3, 6, 5, 7)
X, OTHER = normal(*SHAPE), normal(*SHAPE, seed=1)
POSITIVE = np.abs(X) + np.float32(0.1)
STEPS, OTHER_STEPS = np.round(X * 2), np.round(OTHER * 2)  # with ties, and values on every kink
CASES = []


def case(ops, *inputs, **attrs):
    CASES.extend((op, inputs, attrs) for op in ops.split())


case("negative abs sign floor ceil square exp expm1 sin cos erf logical_not _copy BlockGrad", X)
case("zeros_like ones_like relu sigmoid tanh softsign hard_sigmoid _contrib_div_sqrt_dim", X * 3)
case("_npi_negative _npi_absolute _npi_sign _npi_floor _npi_ceil _npi_square _npi_exp", X)
case("_npi_expm1 _npi_sin _npi_cos _npi_tanh _npx_relu _npx_sigmoid", X)
case("sqrt rsqrt reciprocal log log2 log10 log1p", POSITIVE)
case("_npi_sqrt _npi_reciprocal _npi_log _npi_log2 _npi_log10 _npi_log1p", POSITIVE)
for name, argument in [
    *((name, X) for name in ("arctan", "sinh", "cosh", "arcsinh", "degrees", "radians")),
    *((name, np.tanh(X)) for name in ("tan", "arcsin", "arccos", "arctanh")),
    ("arccosh", POSITIVE + 1),
]:
    case(f"{name} _npi_{name}", argument)
case("abs relu sign floor ceil logical_not", STEPS)
case("hard_sigmoid", STEPS, alpha=0.25, beta=0.5)
case("clip", STEPS, a_min=-1, a_max=2)
case("smooth_l1", STEPS, scalar=1)
case("smooth_l1", X, scalar=3)
for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
    case("Activation", STEPS * 3, act_type=kind)
for kind in ("leaky", "elu", "selu", "gelu"):
    case("LeakyReLU", STEPS, act_type=kind, slope=0.125)
for slopes in (6, 1):
    case("LeakyReLU", STEPS, normal(slopes), act_type="prelu")
case("LeakyReLU", X[:, :, 0, 0], normal(6), act_type="prelu")

TESTS = "equal not_equal greater greater_equal lesser lesser_equal logical_and logical_or"
for name in [*TESTS.split(), "maximum", "minimum"]:
    case(f"_{name}", STEPS, OTHER_STEPS)
    case(f"broadcast_{name}", STEPS[:, :1], OTHER_STEPS[0, :, :, :1])
    case(f"_{name}_scalar", STEPS, scalar=1)
case("elemwise_add elemwise_sub elemwise_mul elemwise_div", X, POSITIVE[::-1])
for other in (POSITIVE, POSITIVE[:1, :, :1, :1], POSITIVE[0, 0, 0], POSITIVE[:, :1, :, :1]):
    case("broadcast_add broadcast_sub broadcast_mul broadcast_div", OTHER[:, :, :1], other)
case("_npi_add _npi_subtract _npi_multiply _npi_true_divide", X, POSITIVE[0])
case("_plus_scalar _minus_scalar _rminus_scalar _mul_scalar _div_scalar", X, scalar=0.3)
case("_npi_add_scalar _npi_subtract_scalar _npi_rsubtract_scalar", X, scalar=0.3, is_int=False)
case("_npi_multiply_scalar _npi_true_divide_scalar", X, scalar=3, is_int=True)
case("_rdiv_scalar _npi_rtrue_divide_scalar", POSITIVE, scalar=3)
for exponent in (1, 2, 3, 4, 0.5):
    case("_power_scalar _npi_power_scalar", POSITIVE if exponent < 1 else X, scalar=exponent)
for exponent in (-0.75, 2.5, 9.3):
    case("_power_scalar", POSITIVE, scalar=exponent)
case("_power_scalar", X, scalar=-3)
case("_rpower_scalar _npi_rpower_scalar", X, scalar=10000)
case("_power _npi_power", POSITIVE, OTHER)
case("broadcast_power", POSITIVE, OTHER[:1, :, :1, :1])
case("add_n", X, OTHER, STEPS, num_args=3)
for flags in (STEPS, STEPS.astype("int32"), np.float32([1, 0, 2])):
    case("where", flags, X, OTHER)
case("_npi_where", STEPS[0] > 0, X, OTHER[:, :1])

for axis in (0, -1, (1, 3), (0, 2, 3), ()):
    for keepdims in (False, True):
        case("sum mean norm", X, axis=axis, keepdims=keepdims) if axis != (0, 2, 3) else None
        case("sum max min", STEPS, axis=axis, keepdims=keepdims)
case("sum mean max", X, axis=0, exclude=True)
case("sum", X, axis=(0, 1, 2, 3), exclude=True, keepdims=True)
case("norm", X, ord=1, axis=2)
case("nansum", np.where(STEPS == 1, np.float32("nan"), X), axis=1)
case("moments", X + 3, axes=(0, 2))
case("moments", X, axes=(0, 1, 2, 3), keepdims=True)
case("_np_sum _npi_mean _np_max _np_min", X, axis=(0, -1))
case("_np_sum _npi_mean", X, keepdims=True)
case("sum mean max", X[:, :1], axis=1)
for axis in (1, -1):
    labels = np.delete(np.indices(SHAPE).sum(0) % 9 - 1.5, slice(1, None), axis)
    case("pick", X, labels.astype("float32"), axis=axis, keepdims=True)
    case("pick", X, labels.squeeze(axis).astype("int32"), axis=axis)
case("pick", X[0, 0], np.int64([0, 6, 3, 2, 2]))

for axis in (0, 1, -1):
    case("softmax softmin log_softmax", X * 5, axis=axis)
for axis in (0, 1):  # the last has an operator of its own
    case("LayerNorm", X + 3, normal(SHAPE[axis]), normal(SHAPE[axis], seed=1), axis=axis)
case("softmax log_softmax", X, axis=1, temperature=0.25)
case("SoftmaxActivation", X, mode="channel")
case("SoftmaxActivation", X[0, 0])
case("InstanceNorm", X + 3, normal(6), normal(6, seed=1))
case("InstanceNorm", X[:1, :, 0], normal(6), normal(6, seed=1), eps=0.5)
for groups in (1, 2, 6):
    case("GroupNorm", X + 3, normal(groups), normal(groups, seed=1), num_groups=groups)
for mode in ("instance", "channel", "spatial"):
    case("L2Normalization", X, mode=mode)

for axis, parts in ((1, 2), (1, 6), (0, 3), (-1, 7)):
    case("SliceChannel", X, axis=axis, num_outputs=parts)
case("SliceChannel", X, axis=2, num_outputs=5, squeeze_axis=True)
case("_split_v2", X, axis=1, indices=(), sections=3)
case("broadcast_like", X[:, :1], OTHER)
case("broadcast_to", X[:1, :1], shape=(0, 4, 0, 7))
case("broadcast_axis", X[:1, :, :1], axis=(0, 2), size=(2, 9))
for reps in ((2,), (1, 3, 1, 2), (2, 2, 1, 1, 1)):
    case("tile", X[:1], reps=reps)
for axis in (0, 1, -1):
    case("repeat", X[:1], repeats=3, axis=axis)
for channels in (4, 12):
    case("depth_to_space", normal(2, channels, 3, 1), block_size=2)
for shape in ((2, 5, 6, 9), (1, 1, 3, 6)):
    case("space_to_depth", normal(*shape), block_size=3)
case("SequenceMask", X, np.float32([0, 1, 2.5, 3, 9, 2]), use_sequence_length=True, value=-2)
case("SequenceMask", X, np.int32([0, 4, 6]), use_sequence_length=True, axis=1)

for normalization in ("null", "batch", "valid"):
    LABELS = (np.indices(SHAPE).sum(0) % 7 - 1.25).astype("float32")
    scaled = {"normalization": normalization, "grad_scale": 0.3, "ignore_label": 2}
    case("SoftmaxOutput", X[0, 0], LABELS[0, 0, :, 0], **scaled)
    case("SoftmaxOutput", X, LABELS[:, 0], multi_output=True, use_ignore=True, **scaled)
    case("SoftmaxOutput", X, LABELS[..., 0], preserve_shape=True, smooth_alpha=0.1, **scaled)
case("SoftmaxOutput", X[0, 0], LABELS[0, 0, :, 0], use_ignore=True, smooth_alpha=0.2)
case("softmax_cross_entropy", X[0, 0] * 9, np.float32([0, 6, 3, 2, 2]))

WITHOUT_FLOAT64 = ("InstanceNorm", "SoftmaxActivation")


def applying(op, attrs):
    def function(F, *inputs):
        if F is mx.nd:
            return call(op, *inputs, **attrs)
        return created(op, inputs, attrs)

    return function


def created(op, inputs, attrs):
    """A symbol by the operator's own name, whichever module has its function."""
    handle = handle_of(op)
    texts = list(map(str, attrs.values()))
    symbol = mx.sym._internal._symbol_creator(
        handle, inputs, {}, list(attrs), texts, "op", False, False
    )
    return list(symbol) if len(symbol) > 1 else symbol


def reference(op, attrs):
    if attrs.get("act_type") == "selu":  # MXNet's own has a wrong slope
        return lambda F, x: 1.0507009873554805 * F.LeakyReLU(x, act_type="elu", slope=1.67326324235)
    if op == "softmax_cross_entropy":  # it refuses labels that need a gradient
        return lambda F, x, labels: F.softmax_cross_entropy(x, labels.detach())
    return applying(op, attrs)


def label(item):
    op, inputs, attrs = item
    return f"{op}-{'-'.join(f'{x.dtype.kind}{x.ndim}' for x in inputs)}-{attrs}".replace(" ", "")


@pytest.mark.parametrize(("op", "inputs", "attrs"), CASES, ids=map(label, CASES))
def test_values_and_gradients(op, inputs, attrs):
    found, ran = by_compiler(applying(op, attrs), inputs)
    assert ran[FUSED] == 1
    dtype = "float32" if op in WITHOUT_FLOAT64 else "float64"
    assert_close(found, by_single_calls(reference(op, attrs), inputs, dtype))


def test_every_decomposition_has_a_case():
    assert {op for op, *_ in CASES} == DECOMPOSITIONS.keys()


# Not the reductions, in which one wild value decides all.
POINTWISE = [x for x in CASES if {a.shape for a in x[1]} == {SHAPE} and "axis" not in x[2]]
POINTWISE = [x for x in POINTWISE if x[0] not in ("L2Normalization", "SoftmaxActivation", "add_n")]
POINTWISE = [x for x in POINTWISE if not {"keepdims", "axes"} & {*x[2]}]
SIZES = [0, 1e-44, 1e-39, 1e-30, 1e-8, 1e-3, 0.3, 1, 20, 87.5, 88.5, 95, 103, 110, 1e5, 1e7, 3e38]
WILD = np.float32([*SIZES, np.inf, *np.negative(SIZES), -np.inf, np.nan])


@pytest.mark.parametrize(("op", "inputs", "attrs"), POINTWISE, ids=map(label, POINTWISE))
def test_huge_and_tiny_arguments_infinity_and_nan(op, inputs, attrs):
    """As MXNet's own kernel has it in float32, or else as it has it in float64."""
    inputs = [x.ravel() for x in np.meshgrid(*[WILD] * len(inputs))]
    found = by_compiler(applying(op, attrs), inputs)[0]
    narrow, wide = (
        by_single_calls(reference(op, attrs), inputs, x) for x in ("float32", "float64")
    )
    for number, (ours, a, b) in enumerate(zip(found, narrow, wide)):
        with np.errstate(over="ignore"):
            b = b.astype("float32")
        # These differences from 1 have only the digits that are left, in MXNet too.
        cancels = op in ("LeakyReLU", "erf") or (
            number and ("tanh" in op or attrs.get("act_type") == "tanh")
        )
        agrees = sum(np.isclose(ours, x, 3e-6, 1e-6 if cancels else 3e-45, True) for x in (a, b))
        # Where MXNet multiplies a zero by infinity, the gradient may as well be zero.
        wrong = (agrees == 0) & ~(np.isnan(a + narrow[0]) & (number > 0))
        wrong &= ~((inputs[0] == -np.inf) & ("power" in op))  # its root is NaN here
        assert not wrong.any(), (number, [x[wrong] for x in inputs], ours[wrong], a[wrong])


@pytest.mark.parametrize("op", ["sum", "mean", "max", "min", "norm", "softmax", "log_softmax"])
def test_reductions_of_wild_values(op):
    rows = np.stack([x.ravel() for x in np.meshgrid(WILD, WILD)], 1).repeat(5, 1)[:, 4:]
    function = applying(op, {"axis": 0})
    ours = by_compiler(function, [rows.T])[0][0]
    stock = by_single_calls(function, [rows.T], "float64")[0]
    is_tame = np.isfinite(rows).all(1) & (np.abs(rows) < 1e38).all(1)
    np.testing.assert_allclose(
        ours[..., is_tame], stock[..., is_tame], 1e-5, 1e-6 if "soft" in op else 1e-44
    )
    assert np.isnan(ours[..., np.isnan(rows).any(1)]).all()


def test_the_table_knows_which_operators_mxnet_differentiates_twice():
    twice = set()
    for op, inputs, attrs in {each[0]: each for each in CASES}.values():
        arrays = [mx.nd.array(x, dtype=x.dtype) for x in inputs]
        x = arrays[op in ("where", "_npi_where")]
        x.attach_grad()
        try:
            with autograd.record():
                y = call(op, *arrays, **attrs)
                y = mx.nd.sin(y[0] if isinstance(y, list) else y)
                (slope,) = autograd.grad(y, [x], create_graph=True)
            slope.backward()
        except mx.MXNetError:
            continue
        twice.update([op] * bool(x.grad.asnumpy().any()))
    assert len(twice) > 30 and twice <= table.TWICE_DIFFERENTIABLE
