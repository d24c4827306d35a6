// BatchNorm over the last axis, plus a residual, through a rectifier:
// (data, gamma, beta, running mean, running variance[, residual], further inputs...).
//
// `statistics` is "batch" or "running". Without it, a last input of zero asks for the batch's.
// As in MXNet's CPU kernel, it is the backward pass that updates the running statistics.
struct Op : Operator {
  enum { kData, kGamma, kBeta, kMean, kVariance, kResidual };

  explicit Op(const Attributes& attrs)
      : eps(attrs.number("eps")),
        momentum(attrs.number("momentum")),
        clipping(attrs),
        fixes_gamma(attrs.integer("fix_gamma")),
        has_residual(attrs.integer("has_residual")),
        statistics(attrs.text("statistics")) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() >= size_t(kResidual + has_residual) && !in[kData].empty(),
            "an input is missing");
    channels = in[kData].back(), size = product_of(in[kData]);
    for (int i = kGamma; i < kResidual; ++i) {
      require(in[i] == Shape{channels}, "a parameter does not fit the data");
    }
    require(!has_residual || in[kResidual] == in[kData], "the residual does not fit the data");
    width = channels * std::max<int64_t>(256 / std::max<int64_t>(channels, 1), 1);
    runs = size ? (size + width - 1) / width : 0;
    for (size_t i = 0; i < in.size(); ++i) sizes.push_back(product_of(in[i]));
    return {in[kData]};
  }

  bool takes(int input, int dtype) const override {
    if (input >= kResidual + has_residual) return true;
    return input == kMean || input == kVariance ? dtype == kFloat32 : Operator::takes(input, dtype);
  }

  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    uses_batch = statistics.empty() ? *Values(in.back()).floats() == 0 : statistics == "batch";
    if (uses_batch) {
      measure(in[kData]);
    } else {
      mean = repeated(in[kMean]), variance = repeated(in[kVariance]);
    }
    // MXNet's kernel overwrites a fixed gamma too, and saved files show it.
    if (fixes_gamma) Values(in[kGamma]).write(Floats(channels, 1.f).data(), channels);
    scale = repeated(in[kGamma]), shift = repeated(in[kBeta]);
    for (int64_t i = 0; i < width; ++i) scale[i] /= sqrtf(variance[i] + eps);
    repeat(in, out);
  }

  void repeat(const Tensors& in, const Tensors& out) override {
    in_parallel(runs, width, [&](int64_t run, int64_t end) {
      for (Scratch scratch(width); run < end; ++run) {
        const Run r = read(in, run, scratch);
        const Values to = Values(out[0]) + r.at;
        float* y = to.target(scratch.result());
        const Clipping clipped = clipping;
        MXAMP_EACH(i, r.n) y[i] = clipped(r.unclipped(i));
        to.write(y, r.n);
      }
    });
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const Tensors& to = grads.of_inputs;
    const Buffer sums =
        summed_over_rows(runs, 2 * width, 2 * width, [&](int64_t run, int64_t end, float* sum) {
          for (Scratch scratch(width); run < end; ++run) {
            const Run r = read(in, run, scratch);
            const float* head = passed(grads.of_outputs[0], r, scratch);
            float* moment = sum + width;
            MXAMP_EACH(i, r.n) sum[i] += head[i], moment[i] += head[i] * (r.x[i] - r.mean[i]);
            if (has_residual && to[kResidual].data) (Values(to[kResidual]) + r.at).write(head, r.n);
          }
        });
    Floats of_beta = by_channel(sums.floats()), of_gamma = by_channel(sums.floats() + width);
    Floats offset(width), tilt(width);  // what reaches the data through the batch's statistics
    for (int64_t i = 0; i < width && uses_batch; ++i) {
      offset[i] = of_beta[i] / rows(), tilt[i] = of_gamma[i] / rows() / (variance[i] + eps);
    }
    in_parallel(to[kData].data ? runs : 0, width, [&](int64_t run, int64_t end) {
      const float *a = offset.data(), *b = tilt.data();
      for (Scratch scratch(width); run < end; ++run) {
        const Run r = read(in, run, scratch);
        const float* head = passed(grads.of_outputs[0], r, scratch);
        float* grad = (Values(to[kData]) + r.at).target(scratch.result());
        MXAMP_EACH(i, r.n) grad[i] = r.scale[i] * (head[i] - a[i] - b[i] * (r.x[i] - r.mean[i]));
        (Values(to[kData]) + r.at).write(grad, r.n);
      }
    });
    for (int64_t i = 0; i < channels; ++i) {
      of_gamma[i] = fixes_gamma ? 0.f : of_gamma[i] / sqrtf(variance[i] + eps);
    }
    for (size_t i = kGamma; i < to.size(); ++i) {
      if (!to[i].data || (i == kResidual && has_residual)) continue;
      if (i <= kBeta) {
        Values(to[i]).write((i == kGamma ? of_gamma : of_beta).data(), channels);
      } else {
        fill_zeros(to[i], sizes[i]);
      }
    }
    if (uses_batch && size) update(in[kMean], mean), update(in[kVariance], variance);
  }

  using Floats = std::vector<float>;

  struct Scratch : Floats {
    explicit Scratch(int64_t width) : Floats(4 * width), width(width) {}
    float* part(int number) { return data() + number * width; }
    float* result() { return part(3); }
    const int64_t width;
  };

  // Several whole rows, so that a loop is long even where the channels are few.
  struct Run {
    int64_t at, n;
    const float *x, *residual, *mean, *scale, *shift;
    MXAMP_INLINE float unclipped(int64_t i) const {
      return (x[i] - mean[i]) * scale[i] + shift[i] + residual[i];
    }
  };

  Run read(const Tensors& in, int64_t run, Scratch& scratch) const {
    const int64_t at = run * width, n = std::min(width, size - at);
    float* zeros = scratch.part(1);
    const float* residual = has_residual ? (Values(in[kResidual]) + at).read(n, zeros) : zeros;
    const float* x = (Values(in[kData]) + at).read(n, scratch.part(0));
    return {at, n, x, residual, mean.data(), scale.data(), shift.data()};
  }

  // The result's gradient, where the result was not clipped.
  const float* passed(Values heads, const Run& r, Scratch& scratch) const {
    float* kept = scratch.part(2);
    const float* head = (heads + r.at).read(r.n, kept);
    const Clipping clip = clipping;
    if (!clip) return head;
    MXAMP_EACH(i, r.n) kept[i] = clip.gradient(r.unclipped(i), head[i]);
    return kept;
  }

  // Sums of distances from the first row do not cancel when the mean is large.
  void measure(Values data) {
    mean = variance = Floats(width);
    if (size == 0) return;
    mean = repeated(data);
    const Buffer sums =
        summed_over_rows(runs, width, 2 * width, [&](int64_t run, int64_t end, float* sum) {
          float* squares = sum + width;
          const float* first = mean.data();
          for (Floats scratch(width); run < end; ++run) {
            const int64_t n = std::min(width, size - run * width);
            const float* x = (data + run * width).read(n, scratch.data());
            MXAMP_EACH(i, n)
            sum[i] += x[i] - first[i], squares[i] += (x[i] - first[i]) * (x[i] - first[i]);
          }
        });
    const Floats distance = by_channel(sums.floats()), square = by_channel(sums.floats() + width);
    for (int64_t i = 0; i < width; ++i) {
      mean[i] += distance[i] / rows();
      variance[i] = rectified((square[i] - distance[i] * (distance[i] / rows())) / rows());
    }
  }

  void update(Values running, const Floats& batch) const {
    float* value = running.floats();
    for (int64_t i = 0; i < channels; ++i)
      value[i] = value[i] * momentum + batch[i] * (1 - momentum);
  }

  // One value for each channel, again for each row of a run.
  Floats repeated(Values row) const {
    Floats all(width);
    for (int64_t at = 0; at < width; at += channels) copy_run(row, all.data() + at, channels);
    return all;
  }

  Floats by_channel(float* sums) const {
    for (int64_t at = channels; at < width; at += channels) add_to(sums, sums + at, channels);
    return repeated(sums);
  }

  float rows() const { return std::max<int64_t>(size / std::max<int64_t>(channels, 1), 1); }

  const float eps, momentum;
  const Clipping clipping;
  const bool fixes_gamma, has_residual;
  const std::string statistics;
  int64_t channels, size, width, runs;
  Shape sizes;  // of the inputs
  bool uses_batch;
  Floats mean, variance, scale, shift;
};
