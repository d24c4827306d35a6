// batch_dot, matmul, gemm2 and dot: (a, b), where `b` is one matrix or as many as `a` has.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : transposes_a(attrs.integer("transpose_a")),
        transposes_b(attrs.integer("transpose_b")),
        scale(attrs.number("scale", 1)),
        type(attrs.dtype("product_type")) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() == 2 && in[0].size() >= 2 && in[1].size() >= 2, "it takes two matrices");
    const auto a = in[0].end() - 2, b = in[1].end() - 2;
    Shape out(in[0].begin(), a);
    extents = {product_of(out), a[transposes_a], b[!transposes_b], a[!transposes_a]};
    require(extents.k == b[transposes_b], "the matrices do not fit");
    const bool shares_b = in[1].size() == 2 && !transposes_a;
    require(shares_b || out == Shape(in[1].begin(), b), "the batches differ");
    out.insert(out.end(), {extents.m, extents.n});
    if (shares_b) extents = {1, extents.batch * extents.m, extents.n, extents.k};
    return {out};
  }

  // Each factor is read only for the other one's gradient.
  bool reads_input(int input, const std::string& needs_gradient) const override {
    return input < 2 && needs_gradient[1 - input] == '1';
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    const Buffer a = converted(in[0], type), b = converted(in[1], type);
    multiply_scaled(extents, {a, transposes_a}, {b, transposes_b}, plain(out[0]), scale);
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const Buffer a = converted(in[0], type), b = converted(in[1], type);
    multiply_backward(extents, {a, transposes_a}, {b, transposes_b},
                      converted(grads.of_outputs[0], type), grads.of_inputs[0], grads.of_inputs[1],
                      scale);
  }

  const bool transposes_a, transposes_b;
  const float scale;
  const int type;
  Extents extents;
};
