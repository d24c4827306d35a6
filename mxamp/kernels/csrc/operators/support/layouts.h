// Moving values between layouts, and finding those of an operand that is broadcast.

// Values that lie `strides` apart along each axis.
struct Strided {
  Values values;
  Shape strides;
};

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) strides[axis] = product_of(shape, axis + 1);
  return strides;
}

// Where item number `index` of the first `axes` axes of `shape` lies.
int64_t offset_of(int64_t index, const Shape& shape, const Shape& strides, size_t axes) {
  int64_t offset = 0;
  for (size_t axis = axes; axis-- > 0; index /= shape[axis]) {
    offset += index % shape[axis] * strides[axis];
  }
  return offset;
}

// Strides by which `part` is read as if it had the shape `whole`.
Shape broadcast_strides(Shape part, const Shape& whole) {
  require(part.size() <= whole.size(), "an operand has too many axes to be broadcast");
  part.insert(part.begin(), whole.size() - part.size(), 1);
  Shape strides = dense_strides(part);
  for (size_t axis = 0; axis < whole.size(); ++axis) {
    require(part[axis] == 1 || part[axis] == whole[axis], "the operands' shapes do not match");
    if (part[axis] == 1) strides[axis] = 0;
  }
  return strides;
}

// Drops axes of size 1, and joins neighbours that both layouts step through as one.
void merge_axes(Shape& shape, Shape& a, Shape& b) {
  size_t kept = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t extent = shape[axis];
    if (extent == 1) continue;
    const bool joins =
        kept > 0 && a[kept - 1] == a[axis] * extent && b[kept - 1] == b[axis] * extent;
    kept += !joins;
    shape[kept - 1] = joins ? shape[kept - 1] * extent : extent;
    a[kept - 1] = a[axis];
    b[kept - 1] = b[axis];
  }
  for (Shape* each : {&shape, &a, &b})
    *each = kept ? Shape(each->begin(), each->begin() + kept) : Shape{1};
}

template <class Item>
void gather(const void* from, int64_t stride, void* to, int64_t n) {
  for (int64_t i = 0; i < n; ++i)
    static_cast<Item*>(to)[i] = static_cast<const Item*>(from)[i * stride];
}

// The last axis of `to` must be dense.
void copy_strided(Shape shape, Strided from, Strided to) {
  if (product_of(shape) == 0) return;
  merge_axes(shape, from.strides, to.strides);
  if (to.strides.back() != 1) {  // the dense axis had size 1
    for (Shape* each : {&shape, &from.strides, &to.strides}) each->push_back(1);
  }
  const size_t outer = shape.size() - 1;
  const int64_t width = shape.back(), stride = from.strides.back();
  // Strided values are taken a few at a time from all rows, so that their cache lines are reused.
  const int64_t run = stride == 1 ? width : 128;
  in_parallel(product_of(shape, 0, outer), width, [&](int64_t begin, int64_t end) {
    float scratch[128];
    for (int64_t at = 0; at < width; at += run) {
      const int64_t n = std::min(run, width - at);
      for (int64_t row = begin; row < end; ++row) {
        Values source = from.values + (offset_of(row, shape, from.strides, outer) + at * stride);
        if (stride != 1) {
          (source.dtype == kFloat32 ? gather<float> : gather<uint16_t>)(source.data, stride,
                                                                        scratch, n);
          source.data = scratch;
        }
        copy_run(source, to.values + (offset_of(row, shape, to.strides, outer) + at), n);
      }
    }
  });
}
