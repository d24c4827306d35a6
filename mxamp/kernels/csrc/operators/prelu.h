// LeakyReLU with learnt slopes: (data, slopes). There is one slope, or one for each place along
// `axis`.
struct Op : Operator {
  explicit Op(const Attributes& attrs) : axis(attrs.integer("axis")) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() == 2 && size_t(axis) < in[0].size(), "the data has no such axis");
    size = product_of(in[0]), channels = product_of(in[1]);
    require(channels == 1 || channels == in[0][axis], "the slopes do not fit the data");
    span = channels == 1 ? size : product_of(in[0], axis + 1);
    return {in[0]};
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    const Buffer slopes = converted(in[1], kFloat32);
    each_run(size, [&](int64_t at, int64_t n) {
      const Values to = Values(out[0]) + at;
      float scratch[kRun], slope[kRun], *y = to.target(scratch);
      const float* x = (Values(in[0]) + at).read(n, scratch);
      spread(slopes.floats(), at, n, slope);
      MXAMP_EACH(i, n) y[i] = x[i] > 0.f ? x[i] : x[i] * slope[i];
      to.write(y, n);
    });
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const Values data_grad = grads.of_inputs[0], slope_grad = grads.of_inputs[1];
    const Buffer slopes = converted(in[1], kFloat32);
    const auto body = [&](int64_t run, int64_t end, float* sums) {
      for (; run < end; ++run) {
        const int64_t at = run * kRun, n = std::min(kRun, size - at);
        float scratch[kRun], heads[kRun], terms[kRun];
        const float* x = (Values(in[0]) + at).read(n, scratch);
        const float* head = (Values(grads.of_outputs[0]) + at).read(n, heads);
        if (slope_grad) {
          MXAMP_EACH(i, n) terms[i] = head[i] * (x[i] > 0.f ? 0.f : x[i]);
          gather(terms, at, n, sums);
        }
        if (data_grad) {
          spread(slopes.floats(), at, n, terms);
          MXAMP_EACH(i, n) terms[i] = x[i] > 0.f ? head[i] : head[i] * terms[i];
          (data_grad + at).write(terms, n);
        }
      }
    };
    const Buffer sums = summed_over_rows((size + kRun - 1) / kRun, kRun, channels, body);
    if (slope_grad) slope_grad.write(sums.floats(), channels);
  }

  // Calls `body(first, count, channel)` for the stretches of a run that share a channel, or, where
  // the span is 1, that go through the channels in order.
  template <class Body>
  void each_stretch(int64_t at, int64_t n, const Body& body) const {
    const int64_t length = span == 1 ? channels : span;
    for (int64_t i = 0, count; i < n; i += count) {
      count = std::min(n - i, length - (at + i) % length);
      body(i, count, (at + i) / span % channels);
    }
  }

  // Gives each value of a run its slope.
  void spread(const float* slopes, int64_t at, int64_t n, float* to) const {
    each_stretch(at, n, [&](int64_t first, int64_t count, int64_t channel) {
      if (span == 1) {
        std::copy_n(slopes + channel, count, to + first);
      } else {
        std::fill_n(to + first, count, slopes[channel]);
      }
    });
  }

  // Adds each term of a run to its channel's sum.
  void gather(const float* terms, int64_t at, int64_t n, float* sums) const {
    each_stretch(at, n, [&](int64_t first, int64_t count, int64_t channel) {
      if (span == 1) return add_to(sums + channel, terms + first, count);
      float sum = 0;
      MXAMP_EACH(i, count, reduction(+ : sum)) sum += terms[first + i];
      sums[channel] += sum;
    });
  }

  const int64_t axis;
  int64_t size, channels;
  int64_t span;  // how many neighbouring values share a slope
};
