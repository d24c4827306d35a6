// Concat along the last axis: (parts...).
struct Op : Operator {
  explicit Op(const Attributes&) {}

  Shapes shapes(Shapes& in) override {
    require(!in.empty() && !in[0].empty(), "it takes arrays with at least one axis");
    Shape out(in[0].begin(), in[0].end() - 1);
    rows = product_of(out), starts = {0};
    for (const Shape& part : in) {
      require(part.size() == in[0].size() && std::equal(out.begin(), out.end(), part.begin()),
              "the parts' shapes do not match");
      starts.push_back(starts.back() + part.back());
    }
    out.push_back(starts.back());
    return {out};
  }

  bool reads_input(int, const std::string&) const override { return false; }
  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    each_piece(in, out[0], [](Values part, Values whole, int64_t n) { copy_run(part, whole, n); });
  }

  void backward(const Tensors&, const Tensors&, const Gradients& grads) override {
    each_piece(grads.of_inputs, grads.of_outputs[0], [](Values part, Values whole, int64_t n) {
      if (part) copy_run(whole, part, n);
    });
  }

  // Calls `visit(a row of a part, its place in the whole, its length)`.
  template <class Visit>
  void each_piece(const Tensors& parts, Values whole, const Visit& visit) const {
    in_parallel(rows, starts.back(), [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        for (size_t i = 0; i < parts.size(); ++i) {
          const int64_t n = starts[i + 1] - starts[i];
          visit(Values(parts[i]) + row * n, whole + (row * starts.back() + starts[i]), n);
        }
      }
    });
  }

  int64_t rows;
  Shape starts;
};
