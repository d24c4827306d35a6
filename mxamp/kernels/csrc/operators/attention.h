// A product, a softmax and a product: (queries, keys, values[, mask]). See support/softmaxing.h.
//
// It takes a few queries at a time, whose scores stay in the cache and are never stored. The
// backward pass computes them again.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : softmax(attrs, /*saves_memory=*/true),
        transposes_keys(attrs.integer("transposes_keys")),
        transposes_values(attrs.integer("transposes_values")),
        score_scale(attrs.number("score_scale", 1)),
        context_scale(attrs.number("context_scale", 1)),
        type(attrs.dtype("product_type")) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() == 3u + softmax.has_mask() && in[0].size() >= 2, "it takes three matrices");
    const Shape heads(in[0].begin(), in[0].end() - 2);
    for (int i : {1, 2}) {
      const bool fits =
          in[i].size() == in[0].size() && std::equal(heads.begin(), heads.end(), in[i].begin());
      require(fits, "the batches differ");
    }
    const auto q = in[0].end() - 2, k = in[1].end() - 2, v = in[2].end() - 2;
    batch = product_of(heads), queries = q[0], depth = q[1];
    keys = k[!transposes_keys], width = v[!transposes_values];
    require(k[transposes_keys] == depth && v[transposes_values] == keys, "the matrices do not fit");
    const int64_t blocks = (queries + kMostQueries - 1) / kMostQueries;
    block = (queries + blocks - 1) / blocks;
    Shape scores = in[0], out = in[0];
    scores.back() = keys, out.back() = width;
    softmax.fit(scores, in.back());
    return {out};
  }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    softmax.draw(generators);
    each_head(in, [&](const Head& head) {
      for (int64_t first = 0; first < queries; first += block) {
        const int64_t n = score(head, first), row = head.index * queries + first;
        for (int64_t i = 0; i < n; ++i) {
          softmax.forward(row + i, head.scores + i * keys, in.back(), head.scratch.floats(),
                          head.weights + i * keys);
        }
        multiply_scaled({1, n, width, keys}, plain(head.weights), {head.v, transposes_values},
                        plain(Values(out[0]) + row * width), context_scale);
      }
    });
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    if (softmax.has_mask() && grads.of_inputs[3].data) {
      fill_zeros(grads.of_inputs[3], product_of(in[3].shape));
    }
    each_head(in, [&](const Head& head) {
      const Buffer weight_grads(block * keys), score_grads = in_product_type(weight_grads);
      const Sum key_grads(Values(grads.of_inputs[1]) + head.index * keys * depth, keys * depth);
      const Sum value_grads(Values(grads.of_inputs[2]) + head.index * keys * width, keys * width);
      const Matrices v = {head.v, transposes_values};
      for (int64_t first = 0; first < queries; first += block) {
        const int64_t n = score(head, first), row = head.index * queries + first;
        const Buffer context_grads =
            converted(Values(grads.of_outputs[0]) + row * width, n * width, type);
        const Extents of_context = {1, n, width, keys};
        multiply_backward(of_context, plain(head.weights), v, context_grads, weight_grads, {},
                          context_scale);
        for (int64_t i = 0, at = 0; i < n; ++i, at += keys) {
          softmax.backward(row + i, head.scores + at, in.back(), weight_grads + at,
                           head.scratch.floats(), score_grads + at, head.weights + at);
        }
        multiply_backward(of_context, plain(head.weights), v, context_grads, {}, value_grads.term,
                          context_scale);
        multiply_backward({1, n, keys, depth}, plain(head.q + first * depth),
                          {head.k, transposes_keys}, score_grads,
                          Values(grads.of_inputs[0]) + row * depth, key_grads.term, score_scale);
        for (const Sum* each : {&key_grads, &value_grads})
          each->add(first == 0, first + n == queries);
      }
    });
  }

  bool takes(int input, int dtype) const override {
    return input == 3 ? softmax.takes_mask(dtype) : Operator::takes(input, dtype);
  }

  // One head of one sample, and room for the scores of one block.
  struct Head {
    int64_t index;
    Buffer q, k, v, scores, weights, scratch;
  };

  // A gradient to which each block gives a term, unless nothing needs it.
  struct Sum {
    Sum(Values result, int64_t size) : result(result), size(size) {
      if (result) term = Buffer(size), total = Buffer(size);
    }
    void add(bool is_first, bool is_last) const {
      if (!result) return;
      is_first ? copy_run(term, total, size) : add_to(total.floats(), term.floats(), size);
      if (is_last) copy_run(total, result, size);
    }
    Values result;
    int64_t size;
    Buffer term, total;
  };

  template <class Body>
  void each_head(const Tensors& in, const Body& body) const {
    in_parallel_or_throw(batch, queries * keys * 8, [&](int64_t index, int64_t end) {
      const Buffer scores(block * keys), weights = in_product_type(scores), scratch(3 * keys);
      for (; index < end; ++index) {
        const auto part = [&](int i, int64_t size) {
          return converted(Values(in[i]) + index * size, size, type);
        };
        body(Head{index, part(0, queries * depth), part(1, keys * depth), part(2, keys * width),
                  scores, weights, scratch});
      }
    });
  }

  // Returns the number of queries in the block that begins at `first`.
  int64_t score(const Head& head, int64_t first) const {
    const int64_t n = std::min(block, queries - first);
    multiply_scaled({1, n, keys, depth}, plain(head.q + first * depth), {head.k, transposes_keys},
                    plain(head.scores), score_scale);
    return n;
  }

  // Where values of a block go that a product reads next. In float32 they stay in place.
  Buffer in_product_type(const Buffer& wide) const {
    return type == kFloat32 ? wide : Buffer(block * keys, type);
  }

  static const int64_t kMostQueries = 128;
  RowSoftmax softmax;
  const bool transposes_keys, transposes_values;
  float score_scale;
  const float context_scale;
  const int type;
  int64_t batch, queries, keys, depth, width, block;
};
