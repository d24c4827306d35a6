"""Cases for the operators on plain tensors."""

import math

import numpy as np
from export.draws import case

ARITHMETIC = ["add", "sub", "mul", "div"]
OTHER_BINARY = [
    "power",
    "maximum",
    "minimum",
    "mod",
    "hypot",
    "equal",
    "not_equal",
    "greater",
    "greater_equal",
]
OTHER_BINARY += ["lesser", "lesser_equal", "logical_and", "logical_or", "logical_xor"]


@case(
    "abs cos cosh erf exp relu sigmoid sin sinh softsign tanh arctan arcsinh negative square cbrt",
    "expm1 degrees radians _copy BlockGrad make_loss Flatten zeros_like ones_like shape_array",
    "size_array _contrib_div_sqrt_dim",
)
def any_number(r, op):
    return [r.normal(*r.shape()) * r.pick(1, 1e-4, 5)], {}


@case("ceil floor sign trunc fix round rint logical_not")
def steps(r, op):
    return [r.whole(-12, 12, *r.shape()) / 4], {}


@case("log log2 log10 log1p sqrt rsqrt reciprocal arccosh arcsin arccos arctanh tan")
def limited_domain(r, op):
    return [r.uniform(0.05, 0.95, *r.shape()) + (op == "arccosh")], {}


def operand(r, op, shape):
    if "power" in op:
        return r.uniform(0.5, 2, *shape)
    values = r.whole(-4, 4, *shape) / 2  # with ties and zeros
    return np.where(values == 0, 3, values) if "div" in op else values


@case(*(f"broadcast_{name}" for name in ARITHMETIC + OTHER_BINARY))
def broadcasting(r, op):
    shape = r.shape()
    shapes = [[r.pick(n, n, 1) for n in shape[r.pick(0, r.int(0, len(shape) - 1)) :]] for _ in "ab"]
    return [operand(r, op, each) for each in shapes], {}


@case(*(f"elemwise_{name}" for name in ARITHMETIC), *(f"_{name}" for name in OTHER_BINARY))
def elementwise(r, op):
    shape = r.shape()
    return [operand(r, op, shape) for _ in "ab"], {}


@case(
    *(f"_{name}_scalar" for name in ["plus", "minus", "mul", "div", *OTHER_BINARY]),
    "_rminus_scalar _rdiv_scalar _rpower_scalar _rmod_scalar",
)
def with_scalar(r, op):
    x, scalar = operand(r, op, r.shape()), float(operand(r, op, ()))
    if r.int(0, 3) == 0 and "power" not in op and "hypot" not in op:
        return [(2 * x).astype("int32")], {"scalar": int(2 * scalar), "is_int": True}
    return [x], {"scalar": scalar, "is_int": r.maybe(False)}


@case("add_n stack")
def several_alike(r, op):
    shape, count = r.shape(), r.int(1, 3)
    axis = r.maybe(r.axis(len(shape) + 1)) if op == "stack" else None
    return [r.normal(*shape) for _ in range(count)], {"num_args": count, "axis": axis}


@case("clip")
def clip(r, op):
    return [r.normal(*r.shape())], {"a_min": r.real(-1, 0), "a_max": r.pick(r.real(0, 1), math.inf)}


@case("where")
def where(r, op):
    shape = r.shape()
    return [r.whole(-1, 1, *r.pick(shape, shape[:1])) / 2, r.normal(*shape), r.normal(*shape)], {}


@case("smooth_l1")
def smooth_l1(r, op):
    return [r.normal(*r.shape())], {"scalar": r.real(0.5, 2)}


@case("hard_sigmoid")
def hard_sigmoid(r, op):
    return [3 * r.normal(*r.shape())], {"alpha": r.maybe(0.4), "beta": r.maybe(0.1)}


@case("MakeLoss")
def make_loss(r, op):
    attrs = {
        "grad_scale": r.maybe(2),
        "valid_thresh": r.maybe(1),
        "normalization": r.maybe("batch"),
    }
    return [r.normal(*r.shape())], attrs


@case("Cast amp_cast")
def cast(r, op):
    others = ["int32", "int64", "uint8", "float64"] if op == "Cast" else []
    return [r.uniform(0, 99, *r.shape())], {"dtype": r.pick("float32", "float16", *others)}


@case("amp_multicast")
def multicast(r, op):
    count = r.int(1, 3)
    attrs = {"num_outputs": count, "cast_narrow": r.maybe(False)}  # a CPU has no float16 for it
    return [r.normal(*r.shape()) for _ in range(count)], attrs


@case("_zeros _ones _full")
def filled(r, op):
    value = r.int(-3, 3) if op == "_full" else None
    return [], {"shape": r.shape(), "dtype": r.maybe("int32", "float64"), "value": value}


@case("_arange")
def arange(r, op):
    attrs = {"start": r.int(2, 4), "stop": r.maybe(7, 9.5), "step": r.maybe(2)}
    return [], {**attrs, "repeat": r.maybe(3), "dtype": r.maybe("int32"), "infer_range": r.maybe(0)}


@case("_contrib_arange_like")
def arange_like(r, op):
    shape = r.shape()
    attrs = {"start": r.maybe(1.5), "step": r.maybe(-2), "repeat": r.maybe(2)}
    return [r.normal(*shape)], {**attrs, "axis": r.maybe(r.axis(len(shape)))}


@case("slice")
def slice_(r, op):
    shape, rows = r.shape(), []
    has_steps = r.flag()
    for n in shape[: r.int(1, len(shape))]:
        step = r.maybe(2, -1, -2) if has_steps else None
        low, high = sorted(r.ints(2, 0, n - 1))
        if (step or 1) > 0:
            rows.append((r.maybe(low, low - n), r.maybe(high + 1), step))
        else:
            rows.append((r.maybe(high, high - n), r.maybe(low - 1) if low else None, step))
    begin, end, steps = zip(*rows)
    return [r.normal(*shape)], {"begin": begin, "end": end, "step": steps if has_steps else None}


@case("slice_axis")
def slice_axis(r, op):
    shape = r.shape()
    axis = r.axis(len(shape))
    n = shape[axis]
    low, high = sorted(r.ints(2, 0, n - 1))
    end = r.pick("None", high + 1, high + 1 - n or "None")
    return [r.normal(*shape)], {"axis": axis, "begin": r.pick(low, low - n), "end": end}


@case("slice_like")
def slice_like(r, op):
    shape = r.shape()
    operands = [r.weight(*(n + 6 for n in shape)), r.normal(*shape)]
    return operands, {"axes": r.maybe(r.axes(len(shape)))}


@case("reverse")
def reverse(r, op):
    shape = r.shape()
    return [r.normal(*shape)], {"axis": tuple(sorted(r.axes(len(shape), negative=False)))}


@case("take")
def take(r, op):
    shape = r.shape()
    attrs = {"axis": r.maybe(r.axis(len(shape))), "mode": r.maybe("clip", "wrap")}
    return [r.normal(*shape), r.whole(-7, 7, *r.shape(1, 2))], attrs


@case("pick")
def pick(r, op):
    shape = list(r.shape(2))
    x, axis = r.normal(*shape), r.maybe(r.axis(len(shape)))
    del shape[-1 if axis is None else axis]
    attrs = {"axis": axis, "keepdims": r.flag(), "mode": r.maybe("clip", "wrap")}
    return [x, r.whole(-7, 7, *shape)], attrs


@case("gather_nd")
def gather_nd(r, op):
    shape, places = r.shape(), r.shape(1, 2)
    indices = [r.whole(0, n - 1, *places) for n in shape[: r.int(1, len(shape))]]
    return [r.normal(*shape), np.stack(indices)], {}


@case("one_hot")
def one_hot(r, op):
    attrs = {"on_value": r.maybe(3), "off_value": r.maybe(-1), "dtype": r.maybe("int32")}
    return [r.whole(-1, 5, *r.shape(1, 3))], {"depth": r.int(1, 5), **attrs}


@case("sum mean prod max min norm")
def reduction(r, op):
    shape = r.shape()
    attrs = {"axis": r.maybe(r.axis(len(shape)), r.axes(len(shape))), "keepdims": r.flag()}
    more = {"ord": r.maybe(1, 2)} if op == "norm" else {"exclude": r.flag()}
    return [r.normal(*shape)], {**attrs, **more}


@case("argmax argmin")
def arg_extreme(r, op):
    shape = r.shape()
    return [r.whole(0, 3, *shape)], {"axis": r.axis(len(shape)), "keepdims": r.flag()}


@case("topk sort argsort")
def ordering(r, op):
    shape = r.ints(r.int(1, 3), 3, 5)
    attrs = {"axis": r.maybe("None", r.axis(len(shape))), "is_ascend": r.flag()}
    if op == "sort":  # as reading a file does
        attrs["axis"] = -1 if attrs["axis"] is None else attrs["axis"]
    else:
        attrs["dtype"] = r.maybe("int32")
    if op == "topk":
        attrs.update(k=r.maybe(0, 2, 3), ret_typ=r.maybe("value", "indices", "mask", "both"))
    return [r.normal(*shape)], attrs


@case("Reshape")
def reshape(r, op):
    shape, codes = [], []
    if r.int(0, 7) == 0:
        keeps = r.flag()
        return [r.normal(2, 3, 4)], {"target_shape": (2, r.pick(0, 6), 2), "keep_highest": keeps}
    for _ in range(r.int(1, 3)):
        a, b = r.ints(2, 1, 4)
        split = (-4, *r.pick((a, b), (-1, b), (a, -1)))
        options = [((a,), (0,)), ((a,), (a,)), ((a, b), (-3,)), ((a * b,), split)]
        extents, code = r.pick(*options)
        shape, codes = [*shape, *extents], [*codes, *code]
    # After a -4, MXNet writes what it infers for a -1 past the end of the shape.
    if ending := r.maybe(-2 if -4 in codes else -1, -2):
        shape, codes = [*shape, *r.shape(1, 2)], [*codes, ending]
    is_reversed = r.flag()
    order = slice(None, None, -1 if is_reversed else 1)
    return [r.normal(*shape[order])], {"shape": tuple(codes[order]), "reverse": is_reversed}


@case("reshape_like")
def reshape_like(r, op):
    if r.flag():
        return [r.normal(2, 6), r.normal(3, 2, 2)], {}
    attrs = {"lhs_begin": r.pick(1, -2), "lhs_end": r.pick(2, -1), "rhs_begin": r.pick(1, -2)}
    return [r.normal(2, 6, 5), r.normal(4, 3, 2)], {**attrs, "rhs_end": r.maybe(3)}


@case("expand_dims")
def expand_dims(r, op):
    shape = r.shape()
    return [r.normal(*shape)], {"axis": r.axis(len(shape) + 1)}


@case("squeeze")
def squeeze(r, op):
    shape = list(r.shape())
    axes = r.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    return [r.normal(*shape)], {"axis": r.maybe(axes, axes[0])}


@case("transpose")
def transpose(r, op):
    shape = r.shape()
    return [r.normal(*shape)], {
        "axes": r.maybe(tuple(r.generator.permutation(len(shape)).tolist()))
    }


@case("SwapAxis")
def swap_axes(r, op):
    shape = r.shape()
    return [r.normal(*shape)], {key: r.maybe(r.axis(len(shape))) for key in ("dim1", "dim2")}


@case("depth_to_space space_to_depth")
def blocks(r, op):
    size = r.int(1, 3)
    return [r.normal(2, 2 * size**2, size, 2 * size)], {"block_size": size}


@case("Concat _rnn_param_concat")
def concat(r, op):
    shape, operands = list(r.shape(2)), []
    dim = r.maybe(r.axis(len(shape)))
    for _ in range(r.int(1, 3)):
        shape[1 if dim is None else dim] = r.int(1, 3)
        operands.append(r.normal(*shape))
    return operands, {"dim": dim, "num_args": len(operands)}


@case("SliceChannel _split_v2")
def split(r, op):
    shape, count, squeezes = list(r.shape(2)), r.int(1, 3), r.flag()
    axis = r.maybe(r.axis(len(shape)))
    shape[1 if axis is None else axis] = count * (1 if squeezes else 3)
    if op == "SliceChannel":
        how = {"num_outputs": count}
    elif squeezes or r.flag():
        how = {"sections": count, "indices": ()}
    else:
        how = {"indices": r.pick((0, 1), (0, 1, 2))}
    return [r.normal(*shape)], {"axis": axis, "squeeze_axis": squeezes, **how}


@case("tile")
def tile(r, op):
    return [r.normal(*r.shape(1, 3))], {"reps": r.ints(r.int(1, 3), 1, 3)}


@case("repeat")
def repeat(r, op):
    shape = r.shape()
    return [r.normal(*shape)], {"repeats": r.int(1, 3), "axis": r.maybe(r.axis(len(shape)))}


@case("broadcast_to broadcast_axis broadcast_like")
def broadcast(r, op):
    shape = r.shape()
    axes = r.axes(len(shape), negative=False)
    x = r.normal(*(1 if i in axes else n for i, n in enumerate(shape)))
    sizes = tuple(shape[axis] for axis in axes)
    if op == "broadcast_axis":
        return [x], {"axis": axes, "size": sizes}
    if op == "broadcast_to":
        return [x], {"shape": tuple(n if i in axes else r.pick(0, n) for i, n in enumerate(shape))}
    if r.flag():
        return [x, r.normal(*sizes)], {"lhs_axes": axes, "rhs_axes": tuple(range(len(axes)))}
    return [x, r.normal(*shape)], {}


@case("Pad")
def pad(r, op):
    rank = r.int(2, 3)
    attrs = {"mode": r.pick("constant", "edge", "reflect"), "constant_value": r.maybe(1.5)}
    widths = (0, 0, 0, 0, *r.ints(2 * rank, 0, 2))
    return [r.normal(2, 2, *r.ints(rank, 3, 5))], {"pad_width": widths, **attrs}


@case("dot")
def dot(r, op):
    k, turns = r.int(1, 4), {"transpose_a": r.flag(), "transpose_b": r.flag()}
    if r.int(0, 5) == 0:
        return [r.normal(k), r.normal(k)], {}
    a, b = r.shape(1, 2), r.shape(1, 2)
    a, b = (
        (k, *a) if turns["transpose_a"] else (*a, k),
        (*b, k) if turns["transpose_b"] else (k, *b),
    )
    return [r.normal(*a), r.normal(*b)], turns


@case("batch_dot _linalg_gemm2")
def batch_dot(r, op):
    batch, (m, k, n) = r.shape(1, 2), r.ints(3, 1, 4)
    attrs = {"transpose_a": r.flag(), "transpose_b": r.flag()}
    a, b = (k, m) if attrs["transpose_a"] else (m, k), (n, k) if attrs["transpose_b"] else (k, n)
    if op != "batch_dot":
        attrs.update(alpha=r.maybe(0.5), axis=r.maybe(-2))
    return [r.normal(*batch, *a), r.normal(*batch, *b)], attrs
