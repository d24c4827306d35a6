// Two ways to make the three passes of a convolution, on images that have their channels last.

struct Convolution {
  Images data, result;
  Window window;
  int64_t groups;
  int type;  // of both batches of images

  int64_t taps() const { return product_of(window.kernel); }
  int64_t weights() const { return result.channels * data.channels / groups * taps(); }
};

// A backward pass reads `y` as the result's gradient, and writes that of `x` or of `weight`.
struct ConvolutionOperands {
  Values x, weight, y;
  float* bias;
};

ConvolutionForm form_of(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o) {
  ConvolutionForm f = {c.data.count, c.data.channels, c.result.channels, c.groups, c.data.axes};
  for (int i = 0; i < 3; ++i) {
    f.data[i] = c.data.extents[i], f.result[i] = c.result.extents[i], f.pad[i] = c.window.pad[i];
    f.kernel[i] = c.window.kernel[i], f.stride[i] = c.window.stride[i], f.dilate[i] = c.window.dilate[i];
  }
  f.operand_type = c.type, f.weight_type = o.weight.dtype, f.pass = pass, f.has_bias = o.bias != nullptr;
  f.threads = threads_for(c.result.size() + c.result.count * c.result.area() * c.weights() / 32);
  return f;
}

void convolve_directly(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o) {
  require(products() != nullptr, "it needs oneDNN, which is not installed");
  ConvolutionForm form = form_of(c, pass, o);
  const TeamSize team(form.threads);
  if (products()->supports_convolution(form)) {
    return check(products()->convolve(form, {o.x.data, o.weight.data, o.bias, o.y.data}));
  }
  // This CPU has no bfloat16 kernel. Widened operands give the same numbers.
  form.operand_type = form.weight_type = kFloat32;
  require(products()->supports_convolution(form), "oneDNN has no kernel for this convolution");
  const Values given[] = {o.y, o.x, o.weight};  // in the order of the passes that write them
  const int64_t sizes[] = {c.result.size(), c.data.size(), c.weights()};
  Buffer wide[3];
  for (int i = 0; i < 3; ++i) {
    wide[i] = Buffer(sizes[i]);
    if (i != pass) copy(converted(given[i], sizes[i], c.type), wide[i], sizes[i]);
  }
  check(products()->convolve(form, {wide[1].data, wide[2].data, o.bias, wide[0].data}));
  copy(wide[pass], given[pass], sizes[pass]);
}

// For one position of the result, calls `visit(a tap, the position of the data under it or -1)`.
template <class Visit>
void each_tap(const Convolution& c, int64_t position, const Visit& visit) {
  const Window& w = c.window;
  const Shape& extents = c.data.extents;
  int64_t start[3];
  for (int i = 2; i >= 0; position /= c.result.extents[i--]) {
    start[i] = position % c.result.extents[i] * w.stride[i] - w.pad[i];
  }
  for (int64_t i = 0, tap = 0; i < w.kernel[0]; ++i) {
    for (int64_t j = 0; j < w.kernel[1]; ++j) {
      for (int64_t k = 0; k < w.kernel[2]; ++k) {
        const int64_t z = start[0] + i * w.dilate[0], y = start[1] + j * w.dilate[1], x = start[2] + k * w.dilate[2];
        const bool is_inside = std::min({z, y, x}) >= 0 && z < extents[0] && y < extents[1] && x < extents[2];
        visit(tap++, is_inside ? (z * extents[1] + y) * extents[2] + x : -1);
      }
    }
  }
}

// A matrix with the window of each position of `n` images as a row.
Buffer windows_of(const Convolution& c, Values images, int64_t n) {
  const int64_t channels = c.data.channels, area = c.result.area(), width = c.taps() * channels;
  const int64_t image = c.data.area() * channels;
  const Buffer rows(n * area * width, c.type);
  in_parallel(n * area, width, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      each_tap(c, row % area, [&](int64_t tap, int64_t at) {
        const Values to = rows + (row * width + tap * channels);
        if (at < 0) return fill_zeros(to, channels);
        copy_run(images + (row / area * image + at * channels), to, channels);
      });
    }
  });
  return rows;
}

// The reverse of `windows_of`, which sums where windows overlap.
void add_windows(const Convolution& c, const float* rows, Values images, int64_t n) {
  const int64_t channels = c.data.channels, area = c.result.area(), width = c.taps() * channels;
  const int64_t image = c.data.area() * channels;
  in_parallel(n, area * width, [&](int64_t number, int64_t end) {
    for (const Buffer sums(image); number < end; ++number) {
      fill_zeros(sums, image);
      for (int64_t position = 0; position < area; ++position) {
        const float* row = rows + (number * area + position) * width;
        each_tap(c, position, [&](int64_t tap, int64_t at) {
          if (at >= 0) add_to(sums.floats() + at * channels, row + tap * channels, channels);
        });
      }
      (images + number * image).write(sums.floats(), image);
    }
  });
}

// For one group. oneDNN's direct kernels fill AMX's tiles from one line of a map, so on narrow maps
// they are several times as slow as this.
void convolve_by_products(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o) {
  const int64_t filters = c.result.channels, channels = c.data.channels, taps = c.taps();
  const int64_t width = taps * channels, area = c.result.area();
  const bool is_pointwise = taps == 1 && c.data.extents == c.result.extents && c.window.pad == Shape(3, 0) && c.window.stride == Shape(3, 1);
  // The windows of a few images at a time are a bounded copy.
  const int64_t chunk = is_pointwise ? c.data.count : std::max<int64_t>((1 << 22) / (area * width), 1);
  Buffer weight;  // each filter's channels come last, as in a window
  if (pass == kWeightGradient) {
    const bool is_in_place = taps == 1 && o.weight.dtype == kFloat32;
    weight = is_in_place ? converted(o.weight, c.weights(), kFloat32) : Buffer(c.weights());
  } else if (taps == 1) {
    weight = converted(o.weight, c.weights(), c.type);
  } else {
    transpose_each(o.weight, weight = Buffer(c.weights(), c.type), filters, channels, taps);
  }
  for (int64_t first = 0, n; (n = std::min(chunk, c.data.count - first)) > 0; first += n) {
    const Values x = o.x + first * c.data.area() * channels, y = o.y + first * area * filters;
    if (pass == kDataGradient) {
      const Buffer rows = is_pointwise ? Buffer() : Buffer(n * area * width);
      multiply({1, n * area, width, filters}, plain(y), plain(weight), rows ? Values(rows) : x);
      if (rows) add_windows(c, rows.floats(), x, n);
      continue;
    }
    const Buffer rows = is_pointwise ? converted(x, 0, c.type) : windows_of(c, x, n);
    if (pass == kForward) {
      multiply({1, n * area, filters, width}, plain(rows), transposed(weight), y, o.bias);
      continue;
    }
    const Buffer term = first ? Buffer(c.weights()) : weight;
    multiply({1, filters, width, n * area}, transposed(y), plain(rows), term);
    if (first) add_to(weight.floats(), term.floats(), c.weights());
  }
  if (pass == kWeightGradient && weight.data != o.weight.data) {
    transpose_each(weight, o.weight, filters, taps, channels);
  }
}
