"""Cases for matrices, scattering, special functions and the rarer reductions."""

import numpy as np
from export.draws import CASES, case


@case("diag _np_diag _np_diagflat _np_diagonal _np_trace _npi_tril")
def diagonals(r, op):
    ranks = {"diag": (1, 4), "_np_diagonal": (2, 4), "_np_trace": (2, 4)}.get(op, (1, 2))
    shape, key = r.ints(r.int(*ranks), 2, 4), "offset" if ranks == (2, 4) else "k"
    attrs = {key: r.maybe(1, -1)}
    if len(shape) > 2:
        attrs["axis1"], attrs["axis2"] = r.pick((0, 2), (-1, 1), (1, 0))
    return [r.normal(*shape)], attrs


@case("_linalg_extractdiag _linalg_makediag _linalg_sumlogdiag _linalg_det")
def square_matrices(r, op):
    attrs = {"offset": r.maybe(1, -2)} if op.endswith(("extractdiag", "makediag")) else {}
    return [r.uniform(0.5, 2, *r.shape(0, 2), 3, 3)], attrs


@case("_linalg_gemm _linalg_syrk _linalg_trmm")
def products(r, op):
    count, flags = {
        "_linalg_gemm": (3, "transpose_a transpose_b"),
        "_linalg_syrk": (1, "transpose"),
        "_linalg_trmm": (2, "transpose rightside lower"),
    }[op]
    attrs = {"alpha": r.maybe(0.5), **{key: r.flag() for key in flags.split()}}
    attrs["beta"], shape = r.maybe(2) if count == 3 else None, r.shape(0, 2)
    return [r.normal(*shape, 3, 3) for _ in range(count)], attrs


@case("khatri_rao")
def khatri_rao(r, op):
    count = r.int(2, 3)
    return [r.normal(r.int(1, 3), 4) for _ in range(count)], {"num_args": count}


def distinct(r, count, limit):
    return r.generator.permutation(limit)[:count].astype("float32")


@case("scatter_nd")
def scatter_nd(r, op):
    indices, rest = np.stack([distinct(r, 3, 4), r.whole(0, 4, 3)]), r.shape(0, 1)
    return [r.weight(3, *rest), indices], {"shape": (4, 5, *rest)}


@case("_contrib_index_copy")
def index_copy(r, op):
    return [r.normal(5, 3), distinct(r, 2, 5), r.weight(2, 3)], {}


@case("_slice_assign _slice_assign_scalar")
def slice_assign(r, op):
    attrs, shape = r.pick(
        ({"begin": (1, 0), "end": (3, 2)}, (2, 2)),
        ({"begin": (0, 3), "end": (3, 0), "step": (2, -1)}, (2, 3)),
    )
    if op == "_slice_assign":
        return [r.normal(4, 5), r.normal(*shape)], attrs
    return [r.normal(4, 5)], {**attrs, "scalar": r.maybe(2.5)}


@case("_contrib_boolean_mask _npx_nonzero")
def masks(r, op):
    flags = r.whole(0, 1, 6)
    flags[0] = 1
    return [flags.reshape(2, 3)] if "nonzero" in op else [r.normal(6, *r.shape(0, 2)), flags], {}


@case("_contrib_index_array")
def index_array(r, op):
    shape = r.shape()
    return [r.normal(*shape)], {"axes": r.maybe(r.axes(len(shape)))}


@case("_ravel_multi_index _unravel_index")
def flat_indices(r, op):
    indices = r.whole(0, 59, 7) if op == "_unravel_index" else r.whole(0, 2, 3, 7)
    return [indices], {"shape": (r.pick(3, -1), 4, 5)}


@case("batch_take")
def batch_take(r, op):
    return [r.normal(5, 3), r.whole(-1, 3, 5).astype("int32")], {}


@case("gamma gammaln")
def gamma_function(r, op):
    values = [r.uniform(-6, 6, 40), np.exp(r.uniform(-9, 3, 40)), r.whole(-3, 3, 40)]
    return [r.pick(*values, values[1] * (1e6 if op == "gammaln" else 1))], {}


@case("erfinv")
def erfinv(r, op):
    return [np.float32([*r.uniform(-1, 1, 30), *(1 - np.logspace(-7, -1, 7)), 0, 1, -1])], {}


@case("nansum nanprod")
def without_nan(r, op):
    (values,), attrs = CASES["sum"](r, "sum")
    return [np.where(values > 1, np.float32("nan"), values)], attrs


@case("moments")
def moments(r, op):
    shape = r.shape()
    return [r.normal(*shape)], {"axes": r.axes(len(shape)), "keepdims": r.flag()}


@case("argmax_channel")
def argmax_channel(r, op):
    return [r.normal(*r.shape(2, 3))], {}


SIMILAR = {
    "rcbrt": "cbrt",
    "_contrib_round_ste": "round",
    "_contrib_sign_ste": "sign",
    "_grad_add": "elemwise_add",
    "_identity_with_attr_like_rhs": "elemwise_add",
    "_scatter_elemwise_div": "elemwise_div",
    "_scatter_plus_scalar": "_plus_scalar",
    "_scatter_minus_scalar": "_minus_scalar",
    "_contrib_gradientmultiplier": "_mul_scalar",
}


@case(*SIMILAR)
def like_another(r, op):
    return CASES[SIMILAR[op]](r, SIMILAR[op])


@case("_contrib_quadratic cast_storage")
def with_attributes(r, op):
    attrs = {"stype": "default"} if op == "cast_storage" else {key: r.maybe(1.5) for key in "abc"}
    return [r.normal(*r.shape())], attrs


@case("IdentityAttachKLSparseReg")
def with_penalty(r, op):
    attrs = {key: r.maybe(0.2) for key in ("sparseness_target", "penalty", "momentum")}
    return [r.uniform(0, 1, 3, 4), r.positive_weight(4)], attrs
