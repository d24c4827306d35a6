"""A valid call of each operator, for any shape of images `s`."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, Union

import numpy as np

Shape = tuple[int, ...]
# A shape stands for random values that get a gradient, and an array for indices or labels.
Operands = Callable[[Shape], list[Union[Shape, np.ndarray]]]


class Call(NamedTuple):
    op: str
    operands: Operands
    attrs: dict[str, Any]
    values: tuple[float, float]
    multiplies: bool  # so its limit is arithmetic, and not memory


CALLS: dict[str, Call] = {}


def add(
    ops: str,
    operands: Operands = lambda s: [s],
    variant: str = "",
    values: tuple[float, float] = (-2, 2),
    multiplies: bool = False,
    **attrs: Any,
) -> None:
    for op in ops.split():
        CALLS[f"{op}:{variant}" if variant else op] = Call(op, operands, attrs, values, multiplies)


def ids(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(limit, size=shape)


def two(s: Shape) -> list[Any]:
    return [s, s]


def rows(s: Shape) -> Shape:
    return s[0] * s[1], s[2] * s[3]


def normed(s: Shape) -> list[Any]:
    return [s, s[1:2], s[1:2]]


def regions(s: Shape) -> list[Any]:
    return [s, np.array([[i % s[0], 0, 0, s[2] - 1, s[3] - 1] for i in range(32)])]


FRACTIONS = 0.1, 0.9
add("abs negative square exp expm1 sin cos tan arctan sinh cosh tanh arcsinh erf degrees radians")
add("sign relu sigmoid softsign hard_sigmoid _copy _contrib_div_sqrt_dim Flatten Dropout make_loss")
add("sqrt rsqrt cbrt rcbrt reciprocal log log2 log10 log1p", values=FRACTIONS)
add("arcsin arccos arctanh erfinv gamma gammaln", values=FRACTIONS)
add("arccosh", values=(1.5, 3))
add("clip", a_min=0, a_max=1)
add("_contrib_quadratic", a=1, b=2, c=3)
for kind in ("relu", "sigmoid", "tanh", "softrelu", "softsign"):
    add("Activation", variant=kind, act_type=kind)
for kind in ("leaky", "elu", "selu", "gelu"):
    add("LeakyReLU", variant=kind, act_type=kind)
add("LeakyReLU", lambda s: [s, s[1:2]], "prelu", act_type="prelu")

for name in ("plus", "minus", "rminus", "mul", "div", "rdiv", "mod", "rmod", "power", "rpower"):
    add(f"_{name}_scalar", values=FRACTIONS, scalar=0.3)
add("_maximum_scalar _minimum_scalar _hypot_scalar smooth_l1", scalar=1)
add("elemwise_add elemwise_sub elemwise_mul _maximum _minimum _hypot add_n", two)
add("elemwise_div _power _mod", two, values=FRACTIONS)
for name in ("add", "sub", "mul", "div", "mod", "power", "maximum", "minimum", "hypot"):
    add(f"broadcast_{name}", lambda s: [s, (1, s[1], 1, 1)], values=FRACTIONS)
add("where", lambda s: [ids(2, *s), s, s])

for variant, axis in (("channels", 1), ("last", -1)):
    add("sum mean max min nansum norm softmax log_softmax softmin", variant=variant, axis=axis)
    add("prod nanprod", variant=variant, values=(0.9, 1.1), axis=axis)
    add("LayerNorm", lambda s, axis=axis: [s, (s[axis],), (s[axis],)], variant, axis=axis)
add("sum mean", variant="all")
add("moments", axes=(2, 3))
add("cumsum sort", axis=3)
add("topk", k=4, ret_typ="value")
add("L2Normalization SoftmaxActivation", mode="channel")
add("InstanceNorm", normed)
add("GroupNorm", lambda s: [s, (8,), (8,)], num_groups=8)
add("BatchNorm", lambda s: [*normed(s), np.zeros(s[1]), np.ones(s[1])], fix_gamma=False)
add("LRN", nsize=5)
add("SoftmaxOutput SVMOutput softmax_cross_entropy", lambda s: [rows(s), ids(8, rows(s)[0])])
for name in ("Linear", "Logistic", "MAE"):
    add(f"{name}RegressionOutput", lambda s: [rows(s), ids(2, *rows(s))])
add("MakeLoss")
add("CTCLoss", lambda s: [(s[1], s[0], rows(s)[1]), 1 + ids(8, s[0], 4)])

add("Reshape", shape=(0, -1))
add("expand_dims", axis=1)
add("squeeze")
add("transpose", axes=(0, 2, 3, 1))
add("SwapAxis", dim1=1, dim2=2)
add("reverse", axis=3)
add("slice", begin=(0, 0, 1, 1), end=(None, None, -1, -1))
add("slice_axis", axis=1, begin=4, end=None)
add("slice_like", lambda s: [s, np.zeros((*s[:3], 4))])
add("SliceChannel", num_outputs=2)
add("Concat stack", two)
add("tile", reps=(1, 2, 1, 1))
add("repeat", repeats=2, axis=1)
add("broadcast_axis", lambda s: [(s[0], 1, *s[2:])], axis=1, size=32)
add("broadcast_to", lambda s: [(s[0], 1, *s[2:])], shape=(0, 32, 0, 0))
add("broadcast_like", lambda s: [(*s[:2], 1, 1), np.zeros(s)])
add("depth_to_space space_to_depth", block_size=2)
add("diag", axis1=2, axis2=3)
for mode in ("constant", "edge", "reflect"):
    add("Pad", variant=mode, mode=mode, pad_width=(0, 0, 0, 0, 1, 1, 1, 1))
for name in ("Mask", "Last", "Reverse"):
    add(f"Sequence{name}", lambda s: [s, 1 + ids(s[0], s[1])], use_sequence_length=True)
add("pick", lambda s: [s, ids(s[1], s[0], *s[2:])], axis=1)
add("take", lambda s: [rows(s), ids(rows(s)[0], rows(s)[0])])
add("gather_nd", lambda s: [s, ids(s[0], 2, rows(s)[0])])
add("Embedding", lambda s: [ids(9000, prod(s) // 64), (9000, 64)], input_dim=9000, output_dim=64)

for kind in ("max", "avg", "sum"):
    add("Pooling", variant=kind, pool_type=kind, kernel=(3, 3), stride=(2, 2), pad=(1, 1))
    add("Pooling", variant=f"global-{kind}", pool_type=kind, global_pool=True)
add("UpSampling", scale=2, sample_type="nearest")
add("_contrib_BilinearResize2D", scale_height=2, scale_width=2)
add("_contrib_AdaptiveAvgPooling2D", output_size=6)
add("BilinearSampler", lambda s: [s, (s[0], 2, *s[2:])], values=(-1, 1))
add("ROIPooling _contrib_ROIAlign", regions, pooled_size=(7, 7), spatial_scale=1)
add("im2col", kernel=(2, 2), stride=(2, 2))
add("Crop", h_w=(6, 6), center_crop=True)
add("GridGenerator", lambda s: [(s[0] * s[1] // 2, 2, *s[2:])], transform_type="warp")
AFFINE = {"transform_type": "affine", "sampler_type": "bilinear", "target_shape": (32, 32)}
add("SpatialTransformer", lambda s: [s, (s[0], 6)], **AFFINE)
add("Correlation", two, max_displacement=1, pad_size=1)
add("_linalg_extractdiag _linalg_extracttrian _linalg_sumlogdiag", values=FRACTIONS)


def product(ops: str, operands: Operands, variant: str = "", **attrs: Any) -> None:
    add(ops, operands, variant, (-0.1, 0.1), multiplies=True, **attrs)


product("FullyConnected", lambda s: [rows(s), (256, rows(s)[1]), (256,)], num_hidden=256)
product("dot", lambda s: [rows(s), (rows(s)[1], 256)])
product("batch_dot _linalg_gemm2", lambda s: [(s[0] * s[1], *s[2:])] * 2)
product("_linalg_gemm", lambda s: [s] * 3)
product("_linalg_trmm", two)
product("_linalg_syrk _linalg_det _linalg_slogdet _linalg_inverse", lambda s: [s])
WINDOW = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 32, "no_bias": True}
product("Convolution", lambda s: [s, (32, s[1], 3, 3)], **WINDOW)
product("Convolution", lambda s: [s, (32, s[1] // 16, 3, 3)], "grouped", num_group=16, **WINDOW)
product(
    "_contrib_DeformableConvolution", lambda s: [s, (s[0], 18, *s[2:]), (32, s[1], 3, 3)], **WINDOW
)
product("Deconvolution", lambda s: [s, (s[1], 32, 3, 3)], stride=(2, 2), **WINDOW)
for mode, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1)):

    def recurrent(s: Shape, gates: int = gates) -> list[Any]:
        weights = gates * 128 * (rows(s)[1] + 128 + 2)
        return [(s[1], s[0], rows(s)[1]), (weights,), *[(1, s[0], 128)] * (1 + (gates == 4))]

    product("RNN", recurrent, mode, mode=mode, state_size=128, num_layers=1)
