// softmax or log_softmax over the last axis: (scores[, mask]). See support/softmaxing.h.
struct Op : Operator {
  explicit Op(const Attributes& attrs) : softmax(attrs) {}

  Shapes shapes(Shapes& in) override {
    require(!in[0].empty() && in.size() == 1u + softmax.has_mask(), "the mask is missing");
    softmax.fit(in[0], in.back());
    return {in[0]};
  }

  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    softmax.draw(generators);
    each_row([&](int64_t row, int64_t at, float* scratch) {
      softmax.forward(row, Values(in[0]) + at, in.back(), scratch, Values(out[0]) + at);
    });
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const Values heads = grads.of_outputs[0], result = grads.of_inputs[0];
    if (softmax.has_mask() && grads.of_inputs[1].data) {
      fill_zeros(grads.of_inputs[1], product_of(in[1].shape));
    }
    if (!result) return;
    each_row([&](int64_t row, int64_t at, float* scratch) {
      softmax.backward(row, Values(in[0]) + at, in.back(), heads + at, scratch, result + at);
    });
  }

  template <class Body>
  void each_row(const Body& body) const {
    in_parallel(softmax.rows, 4 * softmax.width, [&](int64_t row, int64_t end) {
      const Buffer scratch(3 * softmax.width);
      for (; row < end; ++row) body(row, row * softmax.width, scratch.floats());
    });
  }

  bool takes(int input, int dtype) const override {
    return input == 1 ? softmax.takes_mask(dtype) : Operator::takes(input, dtype);
  }

  RowSoftmax softmax;
};
