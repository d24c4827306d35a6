// softmax or log_softmax over the last axis: (scores[, mask]), with what attention puts around it.
//
//   dropout(softmax(masked(scores * scale) / temperature)), where `masking` is
//   "add":    the mask is added
//   "where":  scores are replaced by `fill` where the mask is 0
//   "zero":   the same, and the result is multiplied by the mask
//   "length": the mask has the number of scores that count in each row; the others give 0
//
// The mask gets no gradient. The backward pass computes the probabilities again, in float32.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : masking(attrs.text("masking")),
        is_log(attrs.integer("log")),
        scale(attrs.number("scale", 1)),
        coldness(1 / attrs.number("temperature", 1)),
        fill(attrs.number("fill")),
        dropout(attrs.number("p")) {}

  Shapes shapes(Shapes& in) override {
    require(!in[0].empty() && in.size() == 1u + !masking.empty(), "the mask is missing");
    shape = in[0], width = shape.back(), rows = product_of(shape, 0, shape.size() - 1);
    if (masking == "length") {
      require(product_of(in[1]) == rows, "there must be one length for each row");
    } else if (!masking.empty()) {
      mask_strides = broadcast_strides(in[1], shape);
      require(in[1].back() == width, "the mask must be as wide as the scores");
    }
    return {shape};
  }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    dropout.draw(rows * width, generators);
    in_parallel(rows, 4 * width, [&](int64_t row, int64_t end) {
      std::vector<float> scratch(3 * width);
      for (float *logits = scratch.data(), *p = logits + width; row < end; ++row) {
        const Row r = probabilities(in, row, logits, p, p + width);
        if (is_log) {
          const float log_sum = logf(r.sum);
          MXAMP_EACH(i, r.length) p[i] = logits[i] - log_sum;
        }
        if (zeroes)
          MXAMP_EACH(i, width) p[i] *= r.mask[i];
        if (dropout.drops()) dropout.apply(row * width, width, p, p);
        (Values(out[0]) + row * width).write(p, width);
      }
    });
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const Values heads = grads.of_outputs[0], result = grads.of_inputs[0];
    if (in.size() > 1 && grads.of_inputs[1].data) {
      fill_zeros(grads.of_inputs[1], product_of(in[1].shape));
    }
    if (!result) return;
    in_parallel(rows, 4 * width, [&](int64_t row, int64_t end) {
      std::vector<float> scratch(3 * width);
      for (float *g = scratch.data(), *p = g + width; row < end; ++row) {
        const Row r = probabilities(in, row, g, p, p + width);
        copy_run(heads + row * width, g, width);
        if (dropout.drops()) dropout.apply(row * width, width, g, g);
        if (zeroes)
          MXAMP_EACH(i, width) g[i] *= r.mask[i];
        const float factor = scale * coldness;
        float sum = 0;
        if (is_log) {
          MXAMP_EACH(i, r.length, reduction(+ : sum)) sum += g[i];
          MXAMP_EACH(i, r.length) g[i] = factor * (g[i] - p[i] * sum);
        } else {
          MXAMP_EACH(i, r.length, reduction(+ : sum)) sum += g[i] * p[i];
          MXAMP_EACH(i, r.length) g[i] = factor * p[i] * (g[i] - sum);
        }
        std::fill(g + r.length, g + width, 0.f);
        if (selects)
          MXAMP_EACH(i, width) g[i] = r.mask[i] != 0.f ? g[i] : 0.f;
        (result + row * width).write(g, width);
      }
    });
  }

  struct Row {
    int64_t length;
    const float* mask;
    float sum;  // of the exponentials of the logits
  };

  // Also writes the logits, less their largest.
  Row probabilities(const Tensors& in, int64_t row, float* logits, float* p, float* scratch) const {
    const float* x = (Values(in[0]) + row * width).read(width, logits);
    const int64_t n = in.size() > 1 && mask_strides.empty() ? length_of(in[1], row) : width;
    const float* mask = nullptr;
    if (!mask_strides.empty()) {
      mask =
          (Values(in[1]) + offset_of(row, shape, mask_strides, shape.size() - 1)).read(n, scratch);
    }
    const float by = scale, otherwise = fill, cold = coldness;
    if (selects) {
      MXAMP_EACH(i, n) {
        const float score = x[i] * by;
        logits[i] = mask[i] != 0.f ? score : otherwise;
      }
    } else if (mask) {
      MXAMP_EACH(i, n) logits[i] = x[i] * by + mask[i];
    } else {
      MXAMP_EACH(i, n) logits[i] = x[i] * by;
    }
    float largest = -INFINITY, sum = 0;
    MXAMP_EACH(i, n, reduction(max : largest)) largest = logits[i] > largest ? logits[i] : largest;
    MXAMP_EACH(i, n, reduction(+ : sum)) {
      logits[i] = (logits[i] - largest) * cold;
      sum += p[i] = exponential(logits[i]);
    }
    const float share = 1.f / sum;
    MXAMP_EACH(i, n) p[i] *= share;
    std::fill(p + n, p + width, 0.f);
    return {n, mask, sum};
  }

  int64_t length_of(const Tensor& lengths, int64_t row) const {
    const int64_t length = lengths.dtype == kInt64 ? static_cast<int64_t*>(lengths.data)[row]
                                                   : static_cast<int32_t*>(lengths.data)[row];
    return std::min(std::max<int64_t>(length, 0), width);
  }

  bool takes(int input, int dtype) const override {
    return input == 1 && masking == "length" ? dtype == kInt32 || dtype == kInt64
                                             : Operator::takes(input, dtype);
  }

  const std::string masking;
  const bool is_log, zeroes = masking == "zero", selects = zeroes || masking == "where";
  const float scale, coldness, fill;
  DropoutMask dropout;
  Shape shape, mask_strides;
  int64_t rows, width;
};
