// ShuffleNet's order of the last axis, which takes one value from each of its `groups` in turn:
// (data).
struct Op : Operator {
  explicit Op(const Attributes& attrs) : groups(attrs.integer("groups")) {}

  Shapes shapes(Shapes& in) override {
    require(!in[0].empty() && groups > 0 && in[0].back() % groups == 0,
            "the groups do not fit the data");
    width = in[0].back(), rows = product_of(in[0], 0, in[0].size() - 1);
    return {in[0]};
  }

  bool reads_input(int, const std::string&) const override { return false; }
  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    interleave(in[0], groups, out[0]);
  }

  void backward(const Tensors&, const Tensors&, const Gradients& grads) override {
    if (grads.of_inputs[0].data)
      interleave(grads.of_outputs[0], width / groups, grads.of_inputs[0]);
  }

  void interleave(Values from, int64_t parts, Values to) const {
    if (width == 0) return;
    const Shape order = all_sums(multiples(width / parts, 1), multiples(parts, width / parts));
    in_parallel(rows, width, [&](int64_t row, int64_t end) {
      for (std::vector<float> scratch(2 * width); row < end; ++row) {
        const float* x = (from + row * width).read(width, scratch.data());
        float* y = (to + row * width).target(scratch.data() + width);
        for (int64_t i = 0, n = width; i < n; ++i) y[i] = x[order[i]];
        (to + row * width).write(y, width);
      }
    });
  }

  const int64_t groups;
  int64_t rows, width;
};
