// A permutation of `axes`: (data). MXNet's own corrupts the heap in bfloat16.
struct Op : Operator {
  explicit Op(const Attributes& attrs) : axes(attrs.integers("axes")) {}

  Shapes shapes(Shapes& in) override {
    inverse.assign(in[0].size(), -1);
    require(axes.size() == inverse.size(), "the axes do not fit the data");
    for (size_t i = 0; i < axes.size(); ++i) {
      require(size_t(axes[i]) < axes.size() && inverse[axes[i]] < 0, "the axes are no permutation");
      inverse[axes[i]] = i;
    }
    return {permuted(in[0], axes)};
  }

  bool reads_input(int, const std::string&) const override { return false; }
  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    permute(in[0], axes, out[0]);
  }

  void backward(const Tensors&, const Tensors&, const Gradients& grads) override {
    if (grads.of_inputs[0].data) permute(grads.of_outputs[0], inverse, grads.of_inputs[0]);
  }

  static void permute(const Tensor& from, const Shape& order, const Tensor& to) {
    copy_strided(to.shape, {from, permuted(dense_strides(from.shape), order)},
                 {to, dense_strides(to.shape)});
  }

  const Shape axes;
  Shape inverse;
};
