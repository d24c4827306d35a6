// LayerNorm over the last axis: (data, gamma, beta[, branch]).
//
// With a branch it normalises data + dropout(branch), as the end of a residual block does. The
// backward pass forms that sum again, so that neither it nor the dropped branch is kept.
struct Op : Operator {
  explicit Op(const Attributes& attrs) : epsilon(attrs.number("eps")), mask(attrs.number("p")) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() >= 3 && !in[0].empty(), "it takes data, gamma and beta");
    width = in[0].back(), rows = product_of(in[0], 0, in[0].size() - 1);
    require(in[1] == Shape{width} && in[2] == in[1], "gamma and beta do not fit the data");
    require(in.size() == 3 || in[3] == in[0], "the branch does not fit the data");
    return {in[0]};
  }

  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    const Buffer gammas = converted(in[1], kFloat32), betas = converted(in[2], kFloat32);
    const float *gamma = gammas.floats(), *beta = betas.floats();
    mask.draw(rows * width, generators);
    in_parallel(rows, width, [&](int64_t row, int64_t end) {
      std::vector<float> scratch(2 * width);
      for (; row < end; ++row) {
        const Values to = Values(out[0]) + row * width;
        float *x = scratch.data(), *y = to.target(x);
        const float scale = centre(in, row, x, x + width);
        MXAMP_EACH(i, width) y[i] = x[i] * scale * gamma[i] + beta[i];
        to.write(y, width);
      }
    });
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const Buffer gammas = converted(in[1], kFloat32);
    const Values heads = grads.of_outputs[0], data_grad = grads.of_inputs[0];
    const Values branch_grad = in.size() > 3 ? Values(grads.of_inputs[3]) : Values();
    const Buffer sums =
        summed_over_rows(rows, 4 * width, 2 * width, [&](int64_t row, int64_t end, float* sum) {
          std::vector<float> scratch(2 * width);
          for (const float* gamma = gammas.floats(); row < end; ++row) {
            const int64_t at = row * width;
            float* x = scratch.data();
            const float scale = centre(in, row, x, x + width);
            const float* head = (heads + at).read(width, x + width);
            float total = 0, along = 0, *beta_sum = sum + width;
            MXAMP_EACH(i, width, reduction(+ : total, along)) {
              x[i] *= scale;
              sum[i] += head[i] * x[i];
              beta_sum[i] += head[i];
              total += head[i] * gamma[i];
              along += head[i] * gamma[i] * x[i];
            }
            total /= width, along /= width;
            MXAMP_EACH(i, width) x[i] = scale * (head[i] * gamma[i] - total - x[i] * along);
            if (data_grad) (data_grad + at).write(x, width);
            if (mask.drops()) mask.apply(at, width, x, x);
            if (branch_grad) (branch_grad + at).write(x, width);
          }
        });
    for (int i : {0, 1}) {
      const Values grad = grads.of_inputs[1 + i];
      if (grad) grad.write(sums.floats() + i * width, width);
    }
  }

  // Writes a row less its mean, and returns the reciprocal of its standard deviation.
  float centre(const Tensors& in, int64_t row, float* centred, float* scratch) const {
    const int64_t at = row * width;
    const float* x = (Values(in[0]) + at).read(width, centred);
    if (in.size() > 3) {
      const float* branch = (Values(in[3]) + at).read(width, scratch);
      if (mask.drops()) mask.apply(at, width, branch, scratch), branch = scratch;
      MXAMP_EACH(i, width) centred[i] = x[i] + branch[i];
      x = centred;
    }
    // Summing differences from the first value keeps the mean precise under a large offset.
    const float first = x[0];
    float mean = 0, squares = 0;
    MXAMP_EACH(i, width, reduction(+ : mean)) mean += x[i] - first;
    mean /= width;
    MXAMP_EACH(i, width, reduction(+ : squares)) {
      centred[i] = x[i] - first - mean;
      squares += centred[i] * centred[i];
    }
    return 1.f / sqrtf(squares / width + epsilon);
  }

  const float epsilon;
  DropoutMask mask;
  int64_t rows, width;
};
