// The ways to make the three passes of a convolution in bfloat16, on images that have their
// channels last.

struct Convolution {
  Images data, result;
  Window window;
  int64_t groups;
  int type;                      // of both batches of images
  bool weight_is_channels_last;  // only in inference, which then need not move it in each call

  int64_t taps() const { return product_of(window.kernel); }
  int64_t weights() const { return result.channels * data.channels / groups * taps(); }
  bool is_depthwise() const {
    return groups > 1 && groups == data.channels && groups == result.channels;
  }
};

// A backward pass reads `y` as the result's gradient, and writes that of `x` or of `weight`.
struct ConvolutionOperands {
  Values x, weight, y;
  float* bias;
};

void add_bias(const Images& result, Values sums, const float* bias) {
  const int64_t width = result.channels;
  in_parallel(result.count * result.area(), width, [&](int64_t row, int64_t end) {
    for (std::vector<float> sum(width); row < end; ++row) {
      copy_run(sums + row * width, sum.data(), width);
      add_to(sum.data(), bias, width);
      (sums + row * width).write(sum.data(), width);
    }
  });
}

ConvolutionForm form_of(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o) {
  ConvolutionForm f = {c.data.count, c.data.channels, c.result.channels, c.groups, c.data.axes};
  for (int i = 0; i < 3; ++i) {
    f.data[i] = c.data.extents[i], f.result[i] = c.result.extents[i], f.pad[i] = c.window.pad[i];
    f.kernel[i] = c.window.kernel[i], f.dilate[i] = c.window.dilate[i];
  }
  f.operand_type = c.type, f.weight_type = o.weight.dtype, f.pass = pass,
  f.has_bias = o.bias != nullptr;
  f.weight_is_channels_last = c.weight_is_channels_last;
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

// For one position of the result, calls `visit(a tap, the position of the data under it, a count)`
// for each run of taps that lie on neighbours in the data. Taps in the padding are passed over.
template <class Visit>
MXAMP_INLINE void each_line(const Convolution& c, int64_t position, const Visit& visit) {
  const Window& w = c.window;
  const Shape& extents = c.data.extents;
  int64_t start[3];
  for (int i = 2; i >= 0; position /= c.result.extents[i--]) {
    start[i] = position % c.result.extents[i] * w.stride[i] - w.pad[i];
  }
  const int64_t length = w.dilate[2] == 1 ? w.kernel[2] : 1;
  for (int64_t i = 0, z = start[0]; i < w.kernel[0]; ++i, z += w.dilate[0]) {
    for (int64_t j = 0, y = start[1]; j < w.kernel[1]; ++j, y += w.dilate[1]) {
      if (z < 0 || z >= extents[0] || y < 0 || y >= extents[1]) continue;
      for (int64_t k = 0, x = start[2]; k < w.kernel[2]; k += length, x += w.dilate[2]) {
        const int64_t begin = std::max<int64_t>(x, 0), end = std::min(x + length, extents[2]);
        const int64_t tap = (i * w.kernel[1] + j) * w.kernel[2] + k + begin - x;
        if (begin < end) visit(tap, (z * extents[1] + y) * extents[2] + begin, end - begin);
      }
    }
  }
}

// The same, for one tap at a time.
template <class Visit>
MXAMP_INLINE void each_tap(const Convolution& c, int64_t position, const Visit& visit) {
  each_line(c, position, [&](int64_t tap, int64_t at, int64_t count) {
    for (int64_t i = 0; i < count; ++i) visit(tap + i, at + i);
  });
}

// A matrix whose rows are the windows of `count` positions, which are counted through all images.
Buffer windows_of(const Convolution& c, Values images, int64_t first, int64_t count) {
  const int64_t channels = c.data.channels, area = c.result.area(), width = c.taps() * channels;
  const int64_t image = c.data.area() * channels;
  const Buffer rows(count * width, c.type);
  in_parallel(count, width, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      const Values from = images + (first + row) / area * image, to = rows + row * width;
      int64_t filled = 0;
      each_line(c, (first + row) % area, [&](int64_t tap, int64_t at, int64_t n) {
        if (tap > filled) fill_zeros(to + filled * channels, (tap - filled) * channels);
        copy_run(from + at * channels, to + tap * channels, n * channels);
        filled = tap + n;
      });
      if (width > filled * channels) fill_zeros(to + filled * channels, width - filled * channels);
    }
  });
  return rows;
}

// The data's gradient, from those of `block` windows at a time.
void add_windows(const Convolution& c, Values heads, Values weight, Values to, int64_t block) {
  const int64_t channels = c.data.channels, filters = c.result.channels, area = c.result.area();
  const int64_t width = c.taps() * channels, image = c.data.area() * channels;
  // A block is some whole images, or a part of one.
  const int64_t images = std::min(std::max<int64_t>(block / area, 1), c.data.count),
                part = std::min(block, area);
  const Buffer sums(images * image), windows(images * part * width);
  for (int64_t first = 0, n; (n = std::min(images, c.data.count - first)) > 0; first += n) {
    each_run(n * image, [&](int64_t at, int64_t size) { fill_zeros(sums + at, size); });
    for (int64_t start = 0, count; (count = std::min(part, area - start)) > 0; start += count) {
      multiply({1, n * count, width, filters}, plain(heads + (first * area + start) * filters),
               plain(weight), windows);
      in_parallel(n, count * width, [&](int64_t number, int64_t end) {
        for (int64_t row = number * count; row < end * count; ++row) {
          float *sum = sums.floats() + row / count * image,
                *window = windows.floats() + row * width;
          each_line(c, start + row % count, [&](int64_t tap, int64_t at, int64_t taps) {
            add_to(sum + at * channels, window + tap * channels, taps * channels);
          });
        }
      });
    }
    copy(sums, to + first * image, n * image);
  }
}

// For one group.
void convolve_by_products(const Convolution& c, ConvolutionPass pass,
                          const ConvolutionOperands& o) {
  const int64_t filters = c.result.channels, channels = c.data.channels, taps = c.taps();
  const int64_t width = taps * channels, rows = c.result.count * c.result.area();
  const bool is_pointwise =
      taps == 1 && c.window.pad == Shape(3, 0) && c.window.stride == Shape(3, 1);
  // So many windows stay in the cache, unless it takes more to pay for reading the weights again.
  const int64_t block =
      is_pointwise ? rows : std::max((1 << 19) / width, std::min<int64_t>(4 * filters, 1024));
  Buffer weight;  // each filter's channels come last, as in a window
  if (pass == kWeightGradient) {
    const bool is_in_place = taps == 1 && o.weight.dtype == kFloat32;
    weight = is_in_place ? converted(o.weight, c.weights(), kFloat32) : Buffer(c.weights());
  } else if (taps == 1 || c.weight_is_channels_last) {
    weight = converted(o.weight, c.weights(), c.type);
  } else {
    transpose_each(o.weight, weight = Buffer(c.weights(), c.type), filters, channels, taps);
  }
  if (pass == kDataGradient) {
    if (!is_pointwise) return add_windows(c, o.y, weight, o.x, block);
    return multiply({1, rows, width, filters}, plain(o.y), plain(weight), o.x);
  }
  for (int64_t first = 0, n; (n = std::min(block, rows - first)) > 0; first += n) {
    const Buffer windows =
        is_pointwise ? converted(o.x, c.data.size(), c.type) : windows_of(c, o.x, first, n);
    const Values y = o.y + first * filters;
    if (pass == kForward) {
      multiply({1, n, filters, width}, plain(windows), transposed(weight), y, o.bias);
      continue;
    }
    const Buffer term = first ? Buffer(c.weights()) : weight;
    multiply({1, filters, width, n}, transposed(y), plain(windows), term);
    if (first)
      each_run(c.weights(), [&](int64_t at, int64_t size) {
        add_to(weight.floats() + at, term.floats() + at, size);
      });
  }
  if (pass == kWeightGradient && weight.data != o.weight.data) {
    transpose_each(weight, o.weight, filters, taps, channels);
  }
}

// For one filter of one channel in each group, which leaves nothing for AMX to multiply.
void convolve_depthwise(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o) {
  const int64_t channels = c.data.channels, area = c.result.area(), work = c.weights();
  const int64_t image = c.data.area() * channels, rows = c.data.count * area;
  using Item = uint16_t;
  const auto value = [](Item x)
                         __attribute__((always_inline)) { return from_bits(uint32_t(x) << 16); };
  const Item *x = static_cast<Item*>(o.x.data), *y = static_cast<Item*>(o.y.data);
  if (pass == kWeightGradient) {
    const Buffer sums =
        summed_over_rows(rows, work, work, [&](int64_t row, int64_t end, float* all) {
          for (; row < end; ++row) {
            const Item *head = y + row * channels, *first = x + row / area * image;
            each_tap(c, row % area, [&](int64_t tap, int64_t at) {
              float* sum = all + tap * channels;
              MXAMP_EACH(i, channels)
              sum[i] += value(head[i]) * value(first[at * channels + i]);
            });
          }
        });
    return transpose_each(sums, o.weight, 1, c.taps(), channels);
  }
  const Buffer by_tap(work);
  transpose_each(converted(o.weight, work, c.type), by_tap, 1, channels, c.taps());
  if (pass == kForward) {
    return in_parallel(rows, work, [&](int64_t row, int64_t end) {
      for (const Buffer sums(channels); row < end; ++row) {
        const Item* first = x + row / area * image;
        float* sum = sums.floats();
        o.bias ? copy_run(o.bias, sums, channels) : fill_zeros(sums, channels);
        each_tap(c, row % area, [&](int64_t tap, int64_t at) {
          const float* weight = by_tap.floats() + tap * channels;
          MXAMP_EACH(i, channels)
          sum[i] += weight[i] * value(first[at * channels + i]);
        });
        (o.y + row * channels).write(sum, channels);
      }
    });
  }
  in_parallel(c.data.count, area * work, [&](int64_t number, int64_t end) {
    for (const Buffer sums(image); number < end; ++number) {
      fill_zeros(sums, image);
      for (int64_t position = 0; position < area; ++position) {
        const Item* head = y + (number * area + position) * channels;
        each_tap(c, position, [&](int64_t tap, int64_t at) {
          float *sum = sums.floats(), *weight = by_tap.floats() + tap * channels;
          MXAMP_EACH(i, channels) sum[at * channels + i] += weight[i] * value(head[i]);
        });
      }
      (o.x + number * image).write(sums.floats(), image);
    }
  });
}

// Each group as a convolution of its own, on copies of its channels.
void convolve_by_groups(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o) {
  Convolution one = c;
  one.groups = 1, one.data.channels /= c.groups, one.result.channels /= c.groups;
  const Buffer x(one.data.size(), c.type), y(one.result.size(), c.type);
  for (int64_t group = 0; group < c.groups; ++group) {
    const auto move = [&](const Images& part, Values dense, Values whole, bool is_back) {
      const Strided a = {whole + group * part.channels, {c.groups * part.channels, 1}},
                    b = {dense, {part.channels, 1}};
      copy_strided({part.count * part.area(), part.channels}, is_back ? b : a, is_back ? a : b);
    };
    if (pass != kDataGradient) move(one.data, x, o.x, false);
    if (pass != kForward) move(one.result, y, o.y, false);
    float* bias = o.bias ? o.bias + group * one.result.channels : nullptr;
    convolve_by_products(one, pass, {x, o.weight + group * one.weights(), y, bias});
    if (pass == kDataGradient) move(one.data, x, o.x, true);
    if (pass == kForward) move(one.result, y, o.y, true);
  }
}

// With a stride, much padding or a map smaller than the kernel, oneDNN 3.2's direct kernels give
// wrong sums for some shapes, and write past their arrays for others.
bool is_ordinary(const Convolution& c) {
  const Window& w = c.window;
  bool fits = c.groups == 1 || c.data.channels > c.groups;
  for (int i = 0; i < 3; ++i) {
    const int64_t reach = w.dilate[i] * (w.kernel[i] - 1) + 1;
    fits = fits && w.stride[i] == 1 && 2 * w.pad[i] <= reach && c.data.extents[i] >= reach &&
           (w.kernel[i] > 1 || w.dilate[i] == 1);
  }
  return fits;
}

void convolve_in_bfloat16(const Convolution& c, ConvolutionPass pass,
                          const ConvolutionOperands& o) {
  if (c.is_depthwise()) return convolve_depthwise(c, pass, o);
  // The direct kernels fill AMX's tiles from one line of a map, which is slow where that is short.
  const int64_t narrow = c.taps() == 1 || pass == kWeightGradient ? 11 : 5;
  const int64_t line = c.data.channels * c.window.kernel[2];
  const bool is_narrow = c.groups == 1 && line >= 32 && c.result.extents[2] <= narrow;
  // For a very large kernel they have been seen to take a hundred times as long as MXNet's.
  const bool is_huge = c.groups == 1 && std::min(c.window.kernel[1], c.window.kernel[2]) > 11;
  if (is_ordinary(c) && !is_narrow && !is_huge) return convolve_directly(c, pass, o);
  (c.groups == 1 ? convolve_by_products : convolve_by_groups)(c, pass, o);
}
