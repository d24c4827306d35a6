"""Cases for the operators of `mx.np`."""

import math

import numpy as np
from export import tensor_cases
from export.draws import CASES, case


def numpy_names(names, pattern="_npi_{}"):
    return [pattern.format(name) for name in names.split()]


CLASSIC = {"_npi_absolute": "abs", "_npx_relu": "relu", "_npx_sigmoid": "sigmoid"}
CLASSIC.update(_npi_stack="stack", _np_copy="_copy", _np_transpose="transpose")


@case(
    *CLASSIC,
    *numpy_names("arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil cos cosh degrees exp"),
    *numpy_names("expm1 fix floor log log10 log1p log2 logical_not negative radians reciprocal"),
    *numpy_names("rint sign sin sinh sqrt square tan tanh trunc"),
)
def like_the_classic_one(r, op):
    classic = CLASSIC.get(op) or op.removeprefix("_npi_")
    if classic == "transpose":
        shape = r.shape()
        order = tuple(int(axis) for axis in r.generator.permutation(len(shape)))
        return [r.normal(*shape)], {"axes": r.maybe(order)}
    return CASES[classic](r, classic)


@case(*numpy_names("isnan isinf isfinite isposinf isneginf nan_to_num"))
def special_values(r, op):
    values = r.generator.choice([np.nan, np.inf, -np.inf, 0, 2], r.shape()).astype("float32")
    attrs = {"nan": r.maybe(3), "posinf": r.maybe(4), "neginf": r.maybe(5), "copy": r.maybe(True)}
    return [values], attrs if op.endswith("num") else {}


@case("_npi_around")
def around(r, op):
    return [r.whole(-999, 999, *r.shape()) / 8], {"decimals": r.maybe(-1, 1, 2)}


COMPARISONS = "equal not_equal less less_equal greater greater_equal"
REVERSIBLE = "subtract true_divide power mod arctan2 ldexp"


@case(*numpy_names(f"add multiply hypot copysign {REVERSIBLE} {COMPARISONS}"))
def binary(r, op):
    shape = r.shape()
    other = [r.pick(n, 1) for n in shape[r.int(0, len(shape) - 1) :]]
    first, second = (tensor_cases.operand(r, op, each) for each in (shape, other))
    is_mixed = op in ("_npi_add", "_npi_multiply") and r.pick(False, True)
    return [first + np.float32(0), (second + 0).astype("int32" if is_mixed else "float32")], {}


@case(
    *numpy_names(f"add multiply {REVERSIBLE} {COMPARISONS}", "_npi_{}_scalar"),
    *numpy_names(REVERSIBLE, "_npi_r{}_scalar"),
)
def with_scalar(r, op):
    scalar, is_int = r.pick((1.5, False), (2, r.maybe(True)))
    values = tensor_cases.operand(r, op, r.shape())
    if op.removeprefix("_npi_").removesuffix("_scalar") in f"add multiply {COMPARISONS}".split():
        values = values.astype(r.pick("float32", "int32", "int64"))
    return [values], {"scalar": scalar, "is_int": is_int}


@case(*numpy_names("where where_lscalar where_rscalar where_scalar2"))
def where(r, op):
    shape = r.shape()
    count = {"_npi_where": 2, "_npi_where_scalar2": 0}.get(op, 1)
    attrs = [{"x": 2.5, "y": -1}, {"scalar": 2.5}, {}][count]
    flags = r.whole(0, 1, *shape).astype(r.pick("bool", "float32"))
    return [flags, *(r.normal(*(r.pick(n, 1) for n in shape)) for _ in range(count))], attrs


@case("_np_sum _np_prod _np_max _np_min _np_any _np_all _npi_mean _npi_var _npi_std")
def reduction(r, op):
    shape = r.ints(r.int(1, 4), 2, 4)
    attrs = {"axis": r.maybe(r.axes(len(shape))), "keepdims": r.flag()}
    if op in ("_np_any", "_np_all"):
        return [r.whole(0, 1, *shape).astype(r.pick("bool", "float32"))], attrs
    attrs["dtype"] = None if op in ("_np_max", "_np_min") else r.maybe("float32")
    attrs["ddof"] = r.maybe(1) if op in ("_npi_var", "_npi_std") else None
    return [r.normal(*shape)], attrs


@case("_npi_argmax _npi_argmin _np_cumsum _npi_diff")
def along_one_axis(r, op):
    shape = r.ints(r.int(1, 3), 3, 5)
    more = {"_np_cumsum": {"dtype": r.maybe("float64")}, "_npi_diff": {"n": r.maybe(2)}}
    return [r.normal(*shape)], {
        "axis": r.maybe(r.axis(len(shape))),
        **more.get(op, {"keepdims": r.flag()}),
    }


@case("_npi_norm")
def norm(r, op):
    vectors = (-1, r.pick(1, 2, 3), (r.axis(3),))
    flag, order, axis = r.pick((-2, 2, None), (1, 2, (0, 2)), vectors, vectors)
    return [r.normal(*r.shape(3, 3))], {
        "flag": flag,
        "ord": order,
        "axis": axis,
        "keepdims": r.flag(),
    }


@case("_npi_matmul")
def matmul(r, op):
    a = r.shape(2, 4)
    return [r.normal(*a), r.normal(*r.pick(a[:-2], ()), a[-1], r.int(1, 4))], {}


@case("_np_dot")
def dot(r, op):
    a = r.shape(1, 3)
    return [r.normal(*a), r.normal(*r.pick((a[-1],), (a[-1], 3), (2, a[-1], 3)))], {}


@case("_npi_tensordot _npi_tensordot_int_axes")
def tensordot(r, op):
    a = r.shape(2, 3)
    if op.endswith("int_axes"):
        count = r.int(1, 2)
        return [r.normal(*a), r.normal(*a[-count:], *r.shape(0, 2))], {"axes": count}
    axes = r.axes(len(a))
    attrs = {"a_axes_summed": axes, "b_axes_summed": tuple(range(1, len(axes) + 1))}
    return [r.normal(*a), r.normal(2, *(a[axis] for axis in axes))], attrs


@case("_npi_einsum")
def einsum(r, op):
    equation = r.pick("ij,jk->ik", "bQd,bkd->bQk", "ji,jk", "ii->i", "ij,j,k->ki", "ij->")
    sizes = {letter: r.int(2, 4) for letter in "ijkbQd"}
    terms = equation.partition("->")[0].split(",")
    attrs = {"subscripts": equation, "num_args": len(terms), "optimize": r.maybe(0)}
    return [r.normal(*map(sizes.get, term)) for term in terms], attrs


@case("_np_reshape")
def reshape(r, op):
    shape = r.shape(2, 4)
    wanted = r.pick((-1,), (-1, shape[-1]), (shape[0], math.prod(shape[1:])))
    return [r.normal(*shape)], {"newshape": wanted, "order": r.maybe("C")}


@case("_npx_reshape")
def reshape_by_codes(r, op):
    codes, is_reversed = r.pick(
        ((-2, -3, -4), None),
        ((-5, -1), None),
        ((-2, -2, -6, -1, 2, -2), False),
        ((-1, -5), True),
        ((-4, -2), True),
    )
    return [r.normal(r.int(2, 3), 1, 4, 3)], {"newshape": codes, "reverse": is_reversed}


@case("_np_squeeze")
def squeeze(r, op):
    return [r.normal(1, r.int(1, 2), 1)], {"axis": r.maybe((0,), (0, -1))}


@case("_npi_concatenate")
def concatenate(r, op):
    shape, count = r.shape(2, 4), r.int(1, 3)
    axis = r.maybe(r.axis(len(shape)), "None")
    return [r.normal(*shape) for _ in range(count)], {"num_args": count, "axis": axis}


@case(*numpy_names("vstack hstack dstack column_stack"), *numpy_names("1d 2d 3d", "_np_atleast_{}"))
def stack(r, op):
    shape, count = r.shape(1, 3), r.int(1, 3)
    return [r.normal(*shape) for _ in range(count)], {"num_args": count}


@case("_npi_hsplit _npi_dsplit")
def split(r, op):
    indices, sections = r.pick(((0, 1, 4), 0), ((), 2))
    attrs = {"indices": indices, "sections": sections, "axis": 1 + (op == "_npi_dsplit")}
    return [r.normal(r.int(1, 3), 6, 6)], attrs


@case("_np_moveaxis _npi_flip _npi_rot90 _np_roll")
def move(r, op):
    shape = r.shape(3)
    axes = r.axes(len(shape), negative=op != "_npi_flip")
    attrs = {
        "_np_moveaxis": {"source": axes, "destination": tuple(range(len(axes)))[::-1]},
        "_npi_flip": {"axis": axes},
        "_npi_rot90": {"k": r.maybe(2, 3, 4, -1), "axes": r.pick((0, 1), (2, 0), (-1, 1))},
        "_np_roll": r.pick({"shift": (3,)}, {"shift": r.ints(len(axes), -7, 7), "axis": axes}),
    }
    return [r.normal(*shape)], attrs[op]


@case("_npi_broadcast_to")
def broadcast_to(r, op):
    return [r.normal(3, 1)], {"shape": r.pick((3, 4), (2, 3, 2))}


@case("_npi_pad")
def pad(r, op):
    rank, mode = r.int(2, 3), r.maybe("constant", "edge", "reflect")
    widths = tuple(r.ints(2, 0, 2) for _ in range(rank))
    attrs = {"pad_width": widths, "mode": mode, "constant_value": r.maybe(2)}
    return [r.normal(*r.ints(rank, 3, 5))], attrs


@case("_npi_full_like")
def full_like(r, op):
    return [r.normal(*r.shape())], {"fill_value": 2, "dtype": r.maybe("int32")}


@case("_npi_zeros _npi_ones _zeros_without_dtype")
def filled(r, op):
    return [], {"shape": r.shape(), "dtype": 0 if "without" in op else r.maybe("int32")}


@case(
    *numpy_names("arange eye identity indices logspace blackman hamming hanning"), "_eye _linspace"
)
def tables(r, op):
    attrs = {
        "arange": {"start": 1, "stop": 9, "step": r.maybe(2), "repeat": 1, "infer_range": False},
        "eye": {"N": 3, "M": 4, "k": r.maybe(1)},
        "identity": {"shape": (3, 3)},
        "indices": {"dimensions": (2, 3)},
        "logspace": {"start": 0, "stop": 2, "num": 5, "endpoint": r.flag(), "base": r.maybe(2)},
        "linspace": {"start": 0, "stop": 2, "num": 5, "endpoint": r.pick(True, False)},
    }.get(op.rpartition("_")[2], {"M": 7})
    return [], {**attrs, "dtype": r.maybe("int64" if op == "_npi_indices" else "float64")}
