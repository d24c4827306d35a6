// Batches of images with one to three spatial axes, and the windows that slide over them.

// One item for each of three spatial axes; the missing first ones get `filler`.
Shape three(Shape items, int64_t filler) {
  require(items.size() <= 3, "it takes at most three spatial axes");
  items.insert(items.begin(), 3 - items.size(), filler);
  return items;
}

struct Images {
  Images() = default;
  Images(const Shape& shape, bool is_channels_last) : is_channels_last(is_channels_last) {
    require(shape.size() >= 3 && shape.size() <= 5, "images have three to five axes");
    axes = shape.size() - 2, count = shape[0],
    channels = is_channels_last ? shape.back() : shape[1];
    const auto first = shape.begin() + (is_channels_last ? 1 : 2);
    extents = three(Shape(first, first + axes), 1);
  }

  int64_t area() const { return product_of(extents); }
  int64_t size() const { return count * channels * area(); }
  Shape shape() const {
    Shape all(extents.end() - axes, extents.end());
    all.insert(is_channels_last ? all.end() : all.begin(), channels);
    all.insert(all.begin(), count);
    return all;
  }

  // Such images with their channels last, in `dtype`. It owns a copy only if they were not so.
  Buffer channels_last(Values values, int dtype) const {
    if (is_channels_last) return converted(values, size(), dtype);
    const Buffer moved(size(), dtype);
    transpose_each(values, moved, count, channels, area());
    return moved;
  }

  // Fills `to` by `compute(where to put the images, with their channels last)`, through `dtype`.
  template <class Compute>
  void fill(Values to, int dtype, const Compute& compute) const {
    if (is_channels_last && to.dtype == dtype) return compute(to);
    const Buffer computed(size(), dtype);
    compute(computed);
    transpose_each(computed, to, count, area() * (is_channels_last ? channels : 1),
                   is_channels_last ? 1 : channels);
  }

  bool is_channels_last;
  int64_t axes, count, channels;
  Shape extents;
};

// A ReLU or a clip that is fused into an operator. Without the attributes it changes nothing.
struct Clipping {
  explicit Clipping(const Attributes& attrs)
      : low(attrs.number("low", -INFINITY)),
        high(attrs.number("high", INFINITY)),
        // At its bound a ReLU has no slope, and a clip has.
        lowest_passed(attrs.integer("rectifies") ? FLT_MIN : low) {}

  explicit operator bool() const { return low > -INFINITY || high < INFINITY; }
  // Both let a NaN through.
  MXAMP_INLINE float operator()(float x) const { return x < low ? low : x > high ? high : x; }
  MXAMP_INLINE float gradient(float x, float head) const {
    return (x < lowest_passed) | (x > high) ? 0.f : head;
  }

  float low, high, lowest_passed;
};

struct Window {
  explicit Window(const Attributes& attrs)
      : kernel(three(attrs.integers("kernel"), 1)),
        stride(three(attrs.integers("stride"), 1)),
        dilate(three(attrs.integers("dilate"), 1)),
        pad(three(attrs.integers("pad"), 0)) {}

  // With `overhangs`, a last window that only partly fits counts too.
  Shape positions(const Shape& extents, bool overhangs = false) const {
    Shape found;
    for (int i = 0; i < 3; ++i) {
      const int64_t room = extents[i] + 2 * pad[i] - dilate[i] * (kernel[i] - 1) - 1;
      require(room >= 0 && stride[i] > 0, "the kernel is larger than the padded data");
      found.push_back((room + (overhangs ? stride[i] - 1 : 0)) / stride[i] + 1);
    }
    return found;
  }

  // The reverse: the extents that so many positions cover, and `adjust` more.
  Shape covered(const Shape& positions, const Shape& adjust) const {
    Shape found;
    for (int i = 0; i < 3; ++i) {
      found.push_back(stride[i] * (positions[i] - 1) + dilate[i] * (kernel[i] - 1) + 1 -
                      2 * pad[i] + adjust[i]);
      require(found[i] > 0, "the padding leaves no output");
      require(adjust[i] < stride[i], "adj must be smaller than the stride");
    }
    return found;
  }

  Shape kernel, stride, dilate, pad;
};
