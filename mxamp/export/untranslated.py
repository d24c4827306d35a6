"""Each operator of MXNet that has no translator, and why. A test holds this to the registry."""

from __future__ import annotations

from fnmatch import fnmatchcase

# Each reason continues the sentence "The operator ...".
REASONS = {
    "is replaced by its prediction before the translation": """
        CTCLoss LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput SoftmaxOutput
        SVMOutput softmax_cross_entropy
    """,
    "is unfolded into its layers first, unless it is quantized": "_CachedOp _sg_mkldnn_*",
    "updates weights or checks gradients, and so has no place in inference": """
        *_update *_update_phase[12] all_finite multi_all_finite multi_lars multi_sum_sq reset_arrays
    """,
    "makes targets, samples or losses for training": """
        _contrib_MultiBoxTarget _contrib_bipartite_matching _contrib_box_encode _contrib_hawkesll
        _random_pdf_* _sample_unique_zipfian
    """,
    "augments pictures for training": "_image_random_* _image_adjust_lighting",
    "runs Python or other code that the graph does not hold": """
        Custom _CustomFunction _NDArray _Native
    """,
    "is a part of MXNet's engine, or works on arrays only and cannot run in a graph": """
        _CachedOpThreadSafe _CrossDeviceCopy _NoGradient _copyto _cv* _imdecode _onehot_encode
        _set_value fill_element_0index _scatter_set_nd _npi_boolean_mask_assign_* _npi_share_memory
        _npi_copysign_scalar _npi_rcopysign_scalar
    """,
    "computes in int8 with scales that ONNX rounds differently; export the float32 model": """
        _contrib_calibrate_entropy _contrib_dequantize _contrib_quantize* _contrib_requantize
    """,
    "needs sparse arrays, which ONNX does not compute with": """
        _contrib_dgl_* _contrib_edge_id _contrib_getnnz _sparse_retain _square_sum
    """,
    "runs only on a GPU, so that there is nothing to check it against": """
        _contrib_count_sketch _contrib_fft _contrib_ifft
    """,
    "factorizes a matrix or solves a system, which ONNX cannot": """
        _linalg_gelqf _linalg_inverse _linalg_potr[fi] _linalg_slogdet _linalg_syevd _linalg_trsm
        _npi_cholesky _npi_eig* _npi_pinv* _npi_solve _npi_svd _npi_tensorinv _npi_tensorsolve
    """,
    "needs bit operations or a loop on integers, which opset 17 lacks": "_npi_bitwise_* _npi_lcm*",
    "raises an error or compares for a test, and ONNX has no assertions": """
        _contrib_allclose _npx_constraint_check
    """,
    "is rare in a forward pass, and has no translator yet": """
        _contrib_RROIAlign _histogram _linalg_extracttrian _linalg_maketrian _npi_average
        _npi_bincount _npi_choice _npi_delete _npi_diag_indices_from _npi_ediff1d _npi_insert_*
        _npi_multinomial _npi_percentile _npi_polyval _npi_unique
    """,
}


def reason_for(op: str) -> str | None:
    """None for an operator that is translated, or that comes from a plug-in."""
    for reason, patterns in REASONS.items():
        if any(fnmatchcase(op, pattern) for pattern in patterns.split()):
            return reason
    return None
