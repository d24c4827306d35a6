// FullyConnected: (data, weight[, bias]). Operands are rounded to `product_type` inside, so a
// float32 weight gets its gradient straight from the float32 sums, and no low copy of it is kept.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : flattens(attrs.integer("flatten")), type(attrs.dtype("product_type")) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() >= 2 && !in[0].empty() && in[1].size() == 2, "the weight must be a matrix");
    Shape out(in[0].begin(), flattens ? in[0].begin() + 1 : in[0].end() - 1);
    extents = {1, product_of(out), in[1][0], product_of(in[0], out.size())};
    require(extents.k == in[1][1], "the weight does not fit the data");
    require(in.size() == 2 || product_of(in[2]) == extents.n, "the bias does not fit the weight");
    out.push_back(extents.n);
    return {out};
  }

  // Each factor is read only for the other one's gradient.
  bool reads_input(int input, const std::string& needs_gradient) const override {
    return input < 2 && needs_gradient[1 - input] == '1';
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    const Buffer data = converted(in[0], type), weight = converted(in[1], type);
    const Buffer bias = in.size() > 2 ? converted(in[2], kFloat32) : Buffer();
    multiply(extents, plain(data), transposed(weight), out[0], bias.floats());
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const Values data_grad = grads.of_inputs[0], weight_grad = grads.of_inputs[1];
    const Buffer head = converted(grads.of_outputs[0], type);
    const Buffer data = weight_grad ? converted(in[0], type) : Buffer();
    const Buffer weight = data_grad ? converted(in[1], type) : Buffer();
    multiply_backward(extents, plain(data), transposed(weight), head, data_grad, weight_grad);
    if (in.size() > 2) sum_rows(grads.of_outputs[0], extents.m, extents.n, grads.of_inputs[2]);
  }

  const bool flattens;
  const int type;
  Extents extents;
};
