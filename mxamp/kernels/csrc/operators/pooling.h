// Pooling of images that have their channels last: (data). It takes the maximum unless `averages`.
// Without a `kernel` the window is the whole image. Unlike MXNet's, this maximum keeps a NaN.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : window(attrs),
        is_global(attrs.text("kernel").empty()),
        averages(attrs.integer("averages")),
        counts_padding(attrs.integer("count_include_pad")),
        overhangs(attrs.integer("overhangs")) {}

  Shapes shapes(Shapes& in) override {
    result = data = Images(in[0], true);
    if (is_global) window.kernel = data.extents;
    result.extents = window.positions(data.extents, overhangs);
    channels = data.channels, area = result.area(), image = data.area() * channels;
    work = product_of(window.kernel) * channels;
    return {result.shape()};
  }

  bool reads_input(int, const std::string&) const override { return !averages; }
  bool reads_results() const override { return !averages; }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    in_parallel(result.count * area, work, [&](int64_t at, int64_t end) {
      for (std::vector<float> scratch(2 * channels); at < end; ++at) {
        const Values from = Values(in[0]) + at / area * image, to = Values(out[0]) + at * channels;
        float* y = to.target(scratch.data() + channels);
        const Place place = find(at % area);
        const float share = place.share;
        std::fill(y, y + channels, averages ? 0.f : -INFINITY);
        each_value(place, [&](int64_t offset) {
          const float* x = (from + offset).read(channels, scratch.data());
          if (averages) {
            MXAMP_EACH(i, channels) y[i] += x[i] * share;
          } else {
            MXAMP_EACH(i, channels) y[i] = (x[i] > y[i]) | (x[i] != x[i]) ? x[i] : y[i];
          }
        });
        to.write(y, channels);
      }
    });
  }

  // The first of several equal maxima gets the gradient, as in MXNet.
  void backward(const Tensors& in, const Tensors& out, const Gradients& grads) override {
    if (!grads.of_inputs[0].data) return;
    in_parallel(result.count, area * work, [&](int64_t number, int64_t end) {
      const Buffer wide(image), scratch(3 * channels);
      for (float* left = scratch.floats(); number < end; ++number) {
        const Values from = Values(in[0]) + number * image;
        const Values to = Values(grads.of_inputs[0]) + number * image;
        float* sums = to.target(wide.floats());
        fill_zeros(sums, image);
        for (int64_t at = number * area; at < (number + 1) * area; ++at) {
          copy_run(Values(grads.of_outputs[0]) + at * channels, left, channels);
          const float* y =
              averages ? nullptr : (Values(out[0]) + at * channels).read(channels, left + channels);
          const Place place = find(at % area);
          const float share = place.share;
          each_value(place, [&](int64_t offset) {
            float* sum = sums + offset;
            if (averages) {
              MXAMP_EACH(i, channels) sum[i] += left[i] * share;
              return;
            }
            const float* x = (from + offset).read(channels, left + 2 * channels);
            MXAMP_EACH(i, channels) {
              const bool is_maximum = (x[i] == y[i]) | (x[i] != x[i]);
              const float head = left[i];
              sum[i] += is_maximum ? head : 0.f, left[i] = is_maximum ? 0.f : head;
            }
          });
        }
        to.write(sums, image);
      }
    });
  }

  // The part of a window that lies inside the image.
  struct Place {
    int64_t begin[3], end[3];
    float share;  // of each value in an average
  };

  Place find(int64_t position) const {
    Place place;
    int64_t count = 1;
    for (int i = 2; i >= 0; position /= result.extents[i--]) {
      const int64_t start = position % result.extents[i] * window.stride[i] - window.pad[i];
      place.begin[i] = std::max<int64_t>(start, 0);
      place.end[i] = std::min(start + window.kernel[i], data.extents[i]);
      count *= counts_padding ? window.kernel[i] : place.end[i] - place.begin[i];
    }
    place.share = 1.f / count;
    return place;
  }

  // Calls `visit(where in the image a position's channels start)`.
  template <class Visit>
  MXAMP_INLINE void each_value(const Place& place, const Visit& visit) const {
    for (int64_t z = place.begin[0]; z < place.end[0]; ++z) {
      for (int64_t y = place.begin[1]; y < place.end[1]; ++y) {
        for (int64_t x = place.begin[2]; x < place.end[2]; ++x) {
          visit(((z * data.extents[1] + y) * data.extents[2] + x) * channels);
        }
      }
    }
  }

  Window window;
  const bool is_global, averages, counts_padding, overhangs;
  Images data, result;
  int64_t channels, area, image, work;
};
