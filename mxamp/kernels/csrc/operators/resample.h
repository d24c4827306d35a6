// Padding and resizing of images in either layout: (data[, images whose extents the result takes]).
//
// Along each axis, a position of the result is a weighted sum of a few positions of the data. The
// gradient is the same with the two exchanged. `method` is "constant", "edge" or "reflect", with
// `before` and `after`; "nearest", with `factor`; or "bilinear", with `size` or the two scales.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : method(attrs.text("method")),
        before(three(attrs.integers("before"), 0)),
        after(three(attrs.integers("after"), 0)),
        factor(three(attrs.integers("factor"), 1)),
        size(three(attrs.integers("size"), 1)),
        scales{1, float(attrs.number("scale_height")), float(attrs.number("scale_width"))},
        constant(attrs.number("constant")),
        aligns_corners(attrs.integer("align_corners")),
        is_channels_last(attrs.integer("channels_last")),
        like_is_channels_last(attrs.integer("like_is_channels_last")) {}

  Shapes shapes(Shapes& in) override {
    result = data = Images(in[0], is_channels_last);
    for (int i = 0; i < 3; ++i) {
      const int64_t n = data.extents[i];
      int64_t& extent = result.extents[i] = before[i] + n * factor[i] + after[i];
      if (method == "bilinear") extent = scales[1] ? int64_t(scales[i] * n) : size[i];
      if (in.size() > 1) extent = Images(in[1], like_is_channels_last).extents[i];
      require(n > 0 && extent > 0, "the images are empty");
      require(method != "reflect" || std::max(before[i], after[i]) < n,
              "a reflection must be smaller than the images");
    }
    return {result.shape()};
  }

  bool reads_input(int, const std::string&) const override { return false; }
  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    apply(data, in[0], result, out[0], false);
  }

  void backward(const Tensors&, const Tensors&, const Gradients& grads) override {
    const Tensors& to = grads.of_inputs;
    if (to[0].data) apply(result, grads.of_outputs[0], data, to[0], true);
    if (to.size() > 1 && to[1].data) fill_zeros(to[1], product_of(to[1].shape));
  }

  struct Term {
    int64_t position;
    float weight;
  };
  using Terms = std::vector<Term>;

  // Bilinear positions are found in float32, as in MXNet's bilinear_resize-inl.h.
  Terms terms_of(int axis, int64_t position) const {
    const int64_t n = data.extents[axis], m = result.extents[axis], at = position - before[axis];
    if (method == "bilinear" && n != m) {
      const float scale = m > 1 ? float(n - aligns_corners) / (m - aligns_corners) : 0.f;
      // It is volatile so that it is rounded, and not fused into the difference below.
      const volatile float exact =
          aligns_corners ? scale * at : std::max(scale * (at + .5) - .5, 0.);
      const int64_t first = std::min<int64_t>(exact, n - 1);
      return {{first, 1 - (exact - first)}, {std::min(first + 1, n - 1), exact - first}};
    }
    if (at >= 0 && at < n * factor[axis]) return {{at / factor[axis], 1}};
    if (method == "edge") return {{at < 0 ? 0 : n - 1, 1}};
    return method == "reflect" ? Terms{{at < 0 ? -at : 2 * (n - 1) - at, 1}} : Terms();
  }

  std::vector<Terms> table(int axis, bool is_backward) const {
    std::vector<Terms> all((is_backward ? data : result).extents[axis]);
    for (int64_t position = 0; position < result.extents[axis]; ++position) {
      for (Term term : terms_of(axis, position)) {
        all[is_backward ? term.position : position].push_back(
            {is_backward ? position : term.position, term.weight});
      }
    }
    return all;
  }

  // The values of a line that are the same sum of consecutive values, one run after another.
  struct Runs {
    Runs(const std::vector<Terms>& table, int64_t channels) {
      const auto follows = [](Term a, Term b) {
        return b.position == a.position + 1 && b.weight == a.weight;
      };
      for (size_t x = 0; x < table.size(); ++x) {
        const Terms &now = table[x], &last = table[x ? x - 1 : 0];
        if (x && std::equal(last.begin(), last.end(), now.begin(), now.end(), follows)) {
          lengths.back() += channels;
          continue;
        }
        lengths.push_back(channels), counts.push_back(now.size());
        for (Term term : now) terms.push_back({term.position * channels, term.weight});
      }
    }

    // It reads and writes up to a pack past the ends.
    void apply(const float* line, float* to, float filler) const {
      const Term* first = terms.data();
      for (size_t run = 0; run < lengths.size(); ++run) {
        const int64_t length = lengths[run], count = counts[run];
        for (int64_t at = 0; at < length; at += kPack) {
          Pack sum = Pack{} + (count ? 0.f : filler);
          for (int64_t i = 0; i < count; ++i)
            sum += first[i].weight * load_pack(line + first[i].position + at);
          store_pack(sum, to + at);
        }
        to += length, first += count;
      }
    }

    Shape lengths, counts;
    Terms terms;
  };

  // For each line of the target, whole lines of the source are summed, and then their values.
  void apply(const Images& from, Values source, const Images& to, Values target,
             bool is_backward) const {
    const int64_t channels = is_channels_last ? from.channels : 1;
    const int64_t width = from.extents[2] * channels, length = to.extents[2] * channels;
    const std::vector<Terms> layers = table(0, is_backward), rows = table(1, is_backward);
    const Runs runs(table(2, is_backward), channels);
    const float filler = is_backward ? 0.f : constant;
    const int64_t lines = to.size() / std::max<int64_t>(length, 1);
    in_parallel(lines, 2 * (width + length), [&](int64_t line, int64_t end) {
      std::vector<float> sums(width + kPack), scratch(width), resampled(length + kPack);
      for (float* sum = sums.data(); line < end; ++line) {
        const int64_t image = line / rows.size() / layers.size();
        bool is_first = true;
        for (Term z : layers[line / rows.size() % layers.size()]) {
          for (Term y : rows[line % rows.size()]) {
            const int64_t at =
                (image * from.extents[0] + z.position) * from.extents[1] + y.position;
            const float *x = (source + at * width).read(width, scratch.data()),
                        by = z.weight * y.weight;
            if (is_first) {
              MXAMP_EACH(i, width) sum[i] = by * x[i];
            } else {
              MXAMP_EACH(i, width) sum[i] += by * x[i];
            }
            is_first = false;
          }
        }
        is_first ? std::fill(resampled.begin(), resampled.end(), filler)
                 : runs.apply(sum, resampled.data(), filler);
        (target + line * length).write(resampled.data(), length);
      }
    });
  }

  const std::string method;
  const Shape before, after, factor, size;
  const float scales[3], constant;
  const bool aligns_corners, is_channels_last, like_is_channels_last;
  Images data, result;
};
