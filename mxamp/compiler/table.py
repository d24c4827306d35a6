"""The default precision of MXNet's operators. Whatever is not named here runs in float32.

An operator earns a place only if low precision cannot hurt it. Summing many terms in float16,
forward or backward, disqualifies, and most of MXNet's CUDA kernels sum in their input's dtype. So
reductions, LayerNorm, softmax and losses stay in float32, and so do broadcasts, `take`, `Embedding`
and `tile`, whose gradients are sums. So do operators with a scalar, which MXNet would first round
to float16. A backend may keep more in float32: see rules/.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Matrix products: they take low inputs and sum in float32.
PRODUCTS = names("""
    FullyConnected Convolution Convolution_v1 Deconvolution RNN
    dot batch_dot _linalg_gemm _linalg_gemm2
    _contrib_interleaved_matmul_selfatt_qk _contrib_interleaved_matmul_selfatt_valatt
    _contrib_interleaved_matmul_encdec_qk _contrib_interleaved_matmul_encdec_valatt
    _np_dot _npi_matmul _npi_tensordot _npi_tensordot_int_axes _npi_einsum
""")

# But on a GPU these two sum in float16, by cublasHgemmStridedBatched (dot_engine-inl.h).
FLOAT16_SUMS = names("batch_dot _npi_matmul")
# So they stay float32 there, as do the products that have no float16 kernel (la_op.h).
LOW_IN_BFLOAT16_ONLY = FLOAT16_SUMS | names("_linalg_gemm _linalg_gemm2")

# These only move, select or zero values: the result is the same in any precision.
EXACT = names("""
    Reshape Flatten expand_dims squeeze transpose SwapAxis depth_to_space space_to_depth reverse
    slice slice_axis SliceChannel _split_v2 _copy BlockGrad zeros_like ones_like
    relu abs negative clip Activation Pooling
    _np_reshape _npx_reshape _np_transpose _np_squeeze _np_moveaxis _np_roll _np_copy
    _npi_flip _npi_rot90 _npi_hsplit _npi_dsplit _npi_absolute _npi_negative _npx_relu
    Concat stack _rnn_param_concat _maximum _minimum
    _npi_concatenate _npi_stack _npi_hstack _npi_vstack _npi_dstack _npi_column_stack
""")

SUMS = names("elemwise_add broadcast_add _npi_add")

# These keep the order of the values, and MXNet may make their output a view of their input.
RESHAPES = names("Reshape expand_dims squeeze _np_reshape _npx_reshape _np_squeeze")

# A value that only reaches matrix products, through these, may as well be low already.
PASSES_ON = RESHAPES | names("transpose SwapAxis _np_transpose Dropout")
# A product's sums need no rounding if they only reach the first of these, through the second.
NORMALIZING = names("softmax LayerNorm")
BEFORE_NORMALIZING = names("""
    elemwise_add broadcast_add _npi_add Dropout where ones_like
    _mul_scalar _div_scalar _npi_multiply_scalar _npi_true_divide_scalar
""")

# Attention is a product, a softmax and a product, with scales, masks and dropout between them.
SOFTMAX = names("softmax SoftmaxActivation")
AFTER_SOFTMAX = PASSES_ON | names("elemwise_mul broadcast_mul _npi_multiply where _npi_where Cast")
BEFORE_SOFTMAX = AFTER_SOFTMAX | BEFORE_NORMALIZING | names("SequenceMask _contrib_div_sqrt_dim")

# These work on each value by itself, so the order of the axes is nothing to them.
_POINTWISE = names("""
    Activation LeakyReLU Dropout relu _npx_relu clip sigmoid hard_sigmoid tanh _copy
    _plus_scalar _minus_scalar _rminus_scalar _mul_scalar _div_scalar
    _npi_add_scalar _npi_multiply_scalar _npi_true_divide_scalar
    elemwise_add elemwise_sub elemwise_mul broadcast_add broadcast_mul _npi_add _npi_multiply
""")
# mxamp's forms of these take images that have their channels last.
ON_IMAGES = names("""
    Convolution Deconvolution BatchNorm Pooling Concat Pad UpSampling _contrib_BilinearResize2D
""")
# These read images as rows, for which the channels have to come first.
FLATTENING = names("Flatten FullyConnected")

# Of the operators that mxamp can compile, MXNet differentiates only these twice.
TWICE_DIFFERENTIABLE = names("""
    relu sigmoid tanh exp expm1 log log2 log10 log1p sqrt rsqrt square reciprocal negative abs sin
    cos clip _copy elemwise_add add_n _plus_scalar _minus_scalar _rminus_scalar
    _npx_relu _npx_sigmoid _npi_tanh _npi_exp _npi_expm1 _npi_log _npi_log2 _npi_log10 _npi_log1p
    _npi_sqrt _npi_square _npi_reciprocal _npi_negative _npi_absolute _npi_sin _npi_cos
    _npi_add_scalar _npi_subtract_scalar _npi_rsubtract_scalar _contrib_div_sqrt_dim
    tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh _npi_tan _npi_arcsin _npi_arccos
    _npi_arctan _npi_sinh _npi_cosh _npi_arcsinh _npi_arccosh _npi_arctanh depth_to_space
    space_to_depth
""")

# These have none either, so no second derivative is lost by what comes after them.
FIRST_ORDER = names("_CachedOp Convolution Deconvolution BatchNorm Pooling RNN Reshape")

# MXNet's second derivative of these is right only with the probes of dense_gradients.py, which they
# get if a penalty may follow. So what comes after them needs one only then.
PROBED = names("FullyConnected")

# These have no backward operator: the gradient of their result is also that of their inputs.
HANDS_GRADIENT_ON = names("elemwise_add _contrib_round_ste _contrib_sign_ste")

# The backward passes of these overwrite or spoil a gradient that they are asked to add to.
CANNOT_ADD = names("""
    amp_cast clip mean _npi_mean moments _npi_var _npi_std _np_cumsum reverse _npi_flip Crop
    SpatialTransformer _contrib_DeformableConvolution _contrib_ModulatedDeformableConvolution
    SoftmaxOutput SVMOutput LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput
    _linalg_gemm _linalg_gemm2 _linalg_trmm _linalg_trsm _linalg_inverse
""")

# Their result is dense, whatever their inputs are.
DENSE_FROM_SPARSE = names("dot Embedding _contrib_SparseEmbedding FullyConnected take")

# One rounding for each value, and no growth beyond a small factor.
ROUND_ONCE = names("Dropout LeakyReLU elemwise_add elemwise_sub _contrib_div_sqrt_dim")

# These sum in float32 (cudnn_batch_norm-inl.h, pool.cuh), to a result the size of their terms.
SUM_IN_FLOAT32 = names("BatchNorm Pooling")

# Of the three sets above, those with several inputs, which must agree on the widest type.
SEVERAL_INPUTS = names("""
    Concat stack _rnn_param_concat _maximum _minimum elemwise_add elemwise_sub
    _npi_concatenate _npi_stack _npi_hstack _npi_vstack _npi_dstack _npi_column_stack
""")

# (operator, attribute, values) for which an operator above needs float32 after all.
CONDITIONAL_FLOAT32 = (
    ("Activation", "act_type", ("sigmoid", "softrelu", "softsign", "tanh")),
    ("LeakyReLU", "act_type", ("elu", "prelu", "rrelu", "selu")),
    ("Pooling", "pool_type", ("lp", "sum")),
)

# Loss layers that ignore the gradient that reaches them, or add their own to it.
LOSS_LAYERS = names("""
    SoftmaxOutput LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput
    SVMOutput MakeLoss make_loss IdentityAttachKLSparseReg
""")

# Explicit casts and copies, checks, and updates that write into their inputs: a cast would
# undo what the caller asked for. Optimizer operators are recognised by their suffix.
_AS_CALLED = names("""
    Cast amp_cast amp_multicast cast_storage _copyto _sparse_retain _set_value
    all_finite multi_all_finite multi_sum_sq reset_arrays shape_array size_array
    lamb_update_phase1 lamb_update_phase2 mp_lamb_update_phase1 mp_lamb_update_phase2
""")

BATCH_NORMS = names("BatchNorm BatchNorm_v1 _contrib_SyncBatchNorm _contrib_BatchNormWithReLU")

# These write to an input, make a gradient of their own, or run code that is not MXNet's.
WITH_EFFECTS = BATCH_NORMS | LOSS_LAYERS | names("Custom _Native _NDArray")

# The positions of inputs that choose among values, and may be integers.
INDEX_INPUTS = {
    "pick": (1,),
    "SoftmaxOutput": (1,),
    "softmax_cross_entropy": (1,),
    "SequenceMask": (1,),
    "where": (0,),
    "_npi_where": (0,),
}

# Inputs that are never narrowed, even when an override makes their operator low.
_WIDE_INPUT_NAMES = names("""
    label labels index indices condition rois length sequence_length data_lengths label_lengths
    valid_length moving_mean moving_var
""")
_WIDE_INPUTS_OF = {
    "Embedding": ("data",),
    "_contrib_SparseEmbedding": ("data",),
    **dict.fromkeys(BATCH_NORMS, ("gamma", "beta")),
}

# The operators that have parameters.
LAYERS = BATCH_NORMS | names("""
    FullyConnected Convolution Convolution_v1 Deconvolution RNN Embedding LeakyReLU
    LayerNorm GroupNorm InstanceNorm
""")

# Their parameters stay float32 under `cast_model`.
NORMALISATION = BATCH_NORMS | names("LayerNorm GroupNorm InstanceNorm")


def is_exact(op: str, attrs: Mapping[str, Any]) -> bool:
    if op == "Activation":
        return attrs["act_type"] == "relu"
    if op == "Pooling":
        return attrs.get("pool_type", "max") == "max"
    return has_exact_bounds(attrs) if op == "clip" else op in EXACT


def is_pointwise(op: str, attrs: Mapping[str, Any]) -> bool:
    has_axes = any(map(str.isdigit, str(attrs.get("axes", ""))))  # Dropout of whole maps
    return op in _POINTWISE and not has_axes and attrs.get("act_type") != "prelu"


def is_plain(op: str, attrs: Mapping[str, Any]) -> bool:
    """Whether it only moves values, or does simple arithmetic on each."""
    is_arithmetic = op.startswith(("elemwise_", "broadcast_")) or op.endswith("_scalar")
    is_repetition = op in ("tile", "repeat")
    return is_arithmetic or is_repetition or is_exact(op, attrs) or is_pointwise(op, attrs)


def has_exact_bounds(attrs: Mapping[str, Any]) -> bool:
    """Whether both low dtypes hold the bounds of a `clip`: 1e-8 would become 0, and 0.9999 be 1."""
    bounds = (abs(float(attrs.get(key, 0))) for key in ("a_min", "a_max"))
    return all(
        bound in (0, math.inf) or (2**-14 <= bound < 2**16 and math.frexp(bound)[0] * 256 % 1 == 0)
        for bound in bounds
    )


def runs_as_called(op: str) -> bool:
    return op in _AS_CALLED or op.endswith("_update")


def stays_wide(op: str, input_name: str) -> bool:
    return input_name in _WIDE_INPUT_NAMES or input_name in _WIDE_INPUTS_OF.get(op, ())
