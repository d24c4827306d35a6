// How a convolution's windows move over images that have their channels last, in boxes of positions
// that stay in the cache.

// Position i of `count` reads the source at `i * step` plus each offset, and writes the target at
// `first + i * spacing`.
struct SweptAxis {
  int64_t count, step, first, spacing;
  Shape offsets;  // ascending
  Shape taps;     // where in a kernel the weight of each offset is
  // With more than one, that many neighbours come first, and then they take the step together.
  int64_t abreast = 1;

  // Where `n` positions from `begin` on are, if a step is `by` long.
  Shape places(int64_t begin, int64_t n, int64_t by) const {
    Shape all = multiples(n, 1, begin);
    for (int64_t& i : all) i = abreast == 1 ? i * by : i / abreast * abreast * by + i % abreast;
    return all;
  }
};

// The gradient of strided data is a convolution of stride 1 for each remainder of its position by
// the stride. So an axis has that many phases, and no product with an inserted zero is formed.
struct Sweep {
  Sweep(const Convolution& c, bool is_backward)
      : from(is_backward ? c.result : c.data), to(is_backward ? c.data : c.result) {
    phases[0] = {{from.count, 1, 0, 1, {0}, {0}}};
    const Window& w = c.window;
    for (int i = 0; i < 3; ++i) {
      // A single window has any stride, and a long one saves the products with its padding.
      const int64_t stride = c.result.extents[i] == 1 ? c.data.extents[i] + w.pad[i] : w.stride[i];
      const int64_t spacing = is_backward ? stride : 1, step = stride / spacing;
      for (int64_t first = 0; first < std::min(spacing, to.extents[i]); ++first) {
        SweptAxis axis = {parts_of(to.extents[i] - first, spacing), step, first, spacing};
        for (int64_t k = 0; k < w.kernel[i]; ++k) {
          const int64_t tap = is_backward ? w.kernel[i] - 1 - k : k;
          const int64_t reach = tap * w.dilate[i] - w.pad[i];
          const int64_t offset = is_backward ? (first - reach) / spacing : reach;
          const bool meets_data = offset < from.extents[i] && (axis.count - 1) * step + offset >= 0;
          if ((first - reach) % spacing != 0 || !meets_data) continue;
          axis.offsets.push_back(offset), axis.taps.push_back(tap * product_of(w.kernel, i + 1));
        }
        phases[i + 1].push_back(axis);
      }
    }
  }

  // Returns the number of boxes, each of which has one phase and at most so many positions.
  int64_t divide(int64_t positions) {
    int64_t boxes = 1;
    for (int i = 3; i >= 0; --i) {
      const int64_t count = phases[i][0].count;
      parts[i] = parts_of(count, std::max<int64_t>(positions, 1));
      positions /= count, boxes *= parts[i] * phases[i].size();
    }
    return boxes;
  }

  Images from, to;
  std::vector<SweptAxis> phases[4];  // the batch is the first axis
  int64_t parts[4];
};

// Memory that one thread uses again and again.
class Workspace {
 public:
  // A pack that is read at its end may reach past it.
  float* of(int64_t size) {
    if (size > size_) buffer_ = Buffer(), buffer_ = Buffer((size_ = size) + kPack);
    return buffer_.floats();
  }

 private:
  Buffer buffer_;
  int64_t size_ = -1;
};

// Rows that lie a large power of two apart would compete for a few sets of the cache.
int64_t pitch_for(int64_t width) { return width % 64 ? width : width + 16; }

// One box of a sweep, and what its windows read.
class Patch {
 public:
  explicit Patch(const Sweep& sweep) : sweep_(sweep) {}

  // Returns whether the box has any position.
  bool select(int64_t box) {
    for (int i = 3; i >= 0; box /= sweep_.phases[i--].size()) {
      axes_[i] = &sweep_.phases[i][box % sweep_.phases[i].size()];
    }
    targets = kernel_taps = {0};
    const Shape strides = dense_strides(shape_of(sweep_.to));
    for (int i = 3; i >= 0; box /= sweep_.parts[i--]) {
      const SweptAxis& axis = *axes_[i];
      const int64_t parts = sweep_.parts[i], part = box % parts;
      begin_[i] = axis.count * part / parts;
      count_[i] = axis.count * (part + 1) / parts - begin_[i];
      positions[i] = scaled(axis.places(begin_[i], count_[i], axis.spacing), 1, -axis.first);
      targets = all_sums(scaled(positions[i], strides[i]), targets);
      kernel_taps = all_sums(axis.taps, kernel_taps);
    }
    return !targets.empty();
  }

  // Copies `channels` channels from `source` on, with zeros for the padding.
  void copy_from(const float* source, int64_t channels) {
    const Shape shape = shape_of(sweep_.from), strides = dense_strides(shape);
    const int64_t pitch = pitch_for(channels);
    const int64_t kPadding = -(int64_t(1) << 60);  // any sum of offsets with it is negative
    Shape lines = {0}, pixels;
    int64_t size = pitch;
    windows = taps = {0};
    for (int i = 3; i >= 0; --i) {
      const SweptAxis& axis = *axes_[i];
      const Shape starts = axis.places(begin_[i], count_[i], axis.step);
      const int64_t n = count_[i], reads = axis.offsets.size(), least = reads ? axis.offsets[0] : 0;
      const int64_t span = reads ? starts.back() - starts[0] + axis.offsets.back() - least + 1 : 1;
      // Where the windows do not overlap, each tap gets its own copy and the gaps are left out.
      const bool overlaps = span <= reads * n;
      Shape places =
          overlaps ? multiples(span, 1, starts[0] + least) : all_sums(axis.offsets, starts);
      taps =
          all_sums(overlaps ? scaled(axis.offsets, size, least) : multiples(reads, n * size), taps);
      windows = all_sums(overlaps ? scaled(starts, size, starts[0]) : multiples(n, size), windows);
      size *= places.size();
      for (int64_t& x : places) x = x >= 0 && x < shape[i] ? x * strides[i] : kPadding;
      i == 3 ? pixels = places : lines = all_sums(places, lines);
    }
    float* to = workspace_.of(size);
    values = to;
    const bool joins = pitch == sweep_.from.channels && pitch == channels;
    std::vector<std::pair<int64_t, int64_t>> runs;  // of neighbours in a line: start and length
    for (size_t x = 0; x < pixels.size(); ++x) {
      if (!(joins && x && pixels[x] == pixels[x - 1] + pitch)) runs.push_back({pixels[x], 0});
      ++runs.back().second;
    }
    for (int64_t line : lines) {
      for (const auto& run : runs) {
        const int64_t at = line + run.first, bytes = run.second * channels * sizeof(float);
        at < 0 ? memset(to, 0, bytes) : memcpy(to, source + at, bytes);
        to += run.second * pitch;
      }
    }
  }

  // For windows of one position and no padding, which can be read where they are.
  void point_at(const float* source) {
    const Shape strides = dense_strides(shape_of(sweep_.from));
    values = source, windows = {0}, taps = Shape(kernel_taps.size(), 0);
    for (int i = 3; i >= 0; --i) {
      const int64_t step = axes_[i]->step * strides[i];
      windows = all_sums(multiples(count_[i], step, begin_[i] * step), windows);
    }
  }

  Shape positions[4];  // in the target, on each axis
  Shape targets;       // where each position's channels are in the target
  Shape kernel_taps;   // where each tap's weight is in a kernel
  // A position's tap has its channels at `values[windows[position] + taps[tap]]`.
  const float* values;
  Shape windows, taps;

 private:
  static Shape shape_of(const Images& x) {
    return {x.count, x.extents[0], x.extents[1], x.extents[2], x.channels};
  }

  const Sweep& sweep_;
  const SweptAxis* axes_[4];
  int64_t begin_[4], count_[4];
  Workspace workspace_;
};
