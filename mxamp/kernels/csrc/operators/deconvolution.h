// Deconvolution: (data, weight[, bias]). It is a convolution whose passes have changed places.
struct Op : convolution_operator::Op {
  explicit Op(const Attributes& attrs) : convolution_operator::Op(attrs, /*is_transposed=*/true) {}
};
