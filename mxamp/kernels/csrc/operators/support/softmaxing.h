// softmax or log_softmax of one row, with what attention puts around it:
//
//   dropout(softmax(masked(scores * scale) / temperature)), where `masking` is
//   "add":    the mask is added
//   "where":  scores are replaced by `fill` where the mask is 0
//   "zero":   the same, and the result is multiplied by the mask
//   "length": the mask has the number of scores that count in each row; the others give 0
//
// The mask gets no gradient. The backward pass computes the probabilities again, in float32.
class RowSoftmax {
 public:
  explicit RowSoftmax(const Attributes& attrs, bool saves_memory = false)
      : masking(attrs.text("masking")),
        is_log(attrs.integer("log")),
        scale(attrs.number("scale", 1)),
        coldness(1 / attrs.number("temperature", 1)),
        fill(attrs.number("fill")),
        dropout(attrs.number("p"), saves_memory) {}

  bool has_mask() const { return !masking.empty(); }
  bool takes_mask(int dtype) const {
    const bool is_integer = dtype == kInt32 || dtype == kInt64;
    return masking == "length" ? is_integer : dtype == kFloat32 || dtype == kBfloat16;
  }

  void fit(const Shape& scores, const Shape& mask) {
    shape = scores, width = shape.back(), rows = product_of(shape, 0, shape.size() - 1);
    if (masking == "length") {
      require(product_of(mask) == rows, "there must be one length for each row");
    } else if (has_mask()) {
      mask_strides = broadcast_strides(mask, shape);
      require(mask.back() == width, "the mask must be as wide as the scores");
    }
  }

  void draw(Generators generators) { dropout.draw(rows * width, generators); }

  // In both, `scratch` has room for three rows, and the last argument may be the scores.
  void forward(int64_t row, Values scores, Values mask, float* scratch, Values result) const {
    float *logits = scratch, *p = logits + width;
    const Row r = probabilities(row, scores, mask, logits, p, p + width);
    if (is_log) {
      const float log_sum = logf(r.sum);
      MXAMP_EACH(i, r.length) p[i] = logits[i] - log_sum;
    }
    thin_out(row, r, p);
    result.write(p, width);
  }

  // `result` may be null, and else gets the forward pass's result again, if that is no logarithm.
  void backward(int64_t row, Values scores, Values mask, Values head, float* scratch,
                Values gradient, Values result = {}) const {
    float *g = scratch, *p = g + width;
    const Row r = probabilities(row, scores, mask, g, p, p + width);
    copy_run(head, g, width);
    thin_out(row, r, g);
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
    if (selects) MXAMP_EACH(i, width) g[i] = r.mask[i] != 0.f ? g[i] : 0.f;
    gradient.write(g, width);
    if (!result) return;
    thin_out(row, r, p);
    result.write(p, width);
  }

  int64_t rows, width;

 private:
  struct Row {
    int64_t length;
    const float* mask;
    float sum;  // of the exponentials of the logits
  };

  // Also writes the logits, less their largest.
  Row probabilities(int64_t row, Values scores, Values masks, float* logits, float* p,
                    float* scratch) const {
    const float* x = scores.read(width, logits);
    const int64_t n = masking == "length" ? length_of(masks, row) : width;
    const float* mask = nullptr;
    if (!mask_strides.empty()) {
      mask = (masks + offset_of(row, shape, mask_strides, shape.size() - 1)).read(n, scratch);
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

  void thin_out(int64_t row, const Row& r, float* values) const {
    if (zeroes) MXAMP_EACH(i, width) values[i] *= r.mask[i];
    if (dropout.drops()) dropout.apply(row * width, width, values, values);
  }

  int64_t length_of(Values lengths, int64_t row) const {
    const int64_t length = lengths.dtype == kInt64 ? static_cast<int64_t*>(lengths.data)[row]
                                                   : static_cast<int32_t*>(lengths.data)[row];
    return std::min(std::max<int64_t>(length, 0), width);
  }

  const std::string masking;
  const bool is_log, zeroes = masking == "zero", selects = zeroes || masking == "where";
  const float scale, coldness, fill;
  DropoutMask dropout;
  Shape shape, mask_strides;
};
