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

Shape permuted(const Shape& items, const Shape& order) {
  Shape result;
  for (int64_t axis : order) result.push_back(items[axis]);
  return result;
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

// Eight rows of eight values become eight columns. Each array has its stride between rows.
MXAMP_INLINE void transpose_eight(const float* from, int64_t stride, float* to, int64_t to_stride) {
  for (int half = 0; half < 2; ++half) {
    __m256 rows[4];  // half of a row, and beside it the same half of the fourth row below
    for (int i = 0; i < 4; ++i) {
      const float* row = from + i * stride + 4 * half;
      rows[i] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(row)),
                                     _mm_loadu_ps(row + 4 * stride), 1);
    }
    const __m256 pairs[] = {
        _mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3]),
        _mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])};
    for (int i = 0; i < 4; i += 2) {
      float* column = to + (4 * half + i) * to_stride;
      _mm256_storeu_ps(column, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0x44));
      _mm256_storeu_ps(column + to_stride, _mm256_shuffle_ps(pairs[i], pairs[i + 1], 0xee));
    }
  }
}

void transpose_floats(const float* from, int64_t stride, float* to, int64_t to_stride,
                      int64_t height, int64_t width) {
  if (height < 8 || width < 8) {
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t i = 0; i < height; ++i) to[j * to_stride + i] = from[i * stride + j];
    }
    return;
  }
  // The last squares overlap those before them.
  for (int64_t left = 0; left < width; left += 8) {
    for (int64_t top = 0; top < height; top += 8) {
      const int64_t i = std::min(top, height - 8), j = std::min(left, width - 8);
      transpose_eight(from + i * stride + j, stride, to + j * to_stride + i, to_stride);
    }
  }
}

// Transposes each of `count` dense matrices, in tiles that stay in the first cache.
void transpose_each(Values from, Values to, int64_t count, int64_t rows, int64_t columns) {
  if (rows == 1 || columns == 1) return copy(from, to, count * rows * columns);
  const int64_t kSide = 64, down = (rows + kSide - 1) / kSide,
                across = (columns + kSide - 1) / kSide;
  const int64_t work = std::min(kSide, rows) * std::min(kSide, columns);
  in_parallel(count * down * across, work, [&](int64_t tile, int64_t end) {
    alignas(64) float read[kSide * kSide] = {}, turned[kSide * kSide];
    for (; tile < end; ++tile) {
      const int64_t start = tile / (down * across) * rows * columns;
      const int64_t top = tile / across % down * kSide, left = tile % across * kSide;
      const int64_t height = std::min(kSide, rows - top), width = std::min(kSide, columns - left);
      if (from.dtype == kFloat32 && to.dtype == kFloat32) {
        transpose_floats(from.floats() + start + top * columns + left, columns,
                         to.floats() + start + left * rows + top, rows, height, width);
        continue;
      }
      for (int64_t i = 0; i < height; ++i) {
        copy_run(from + (start + (top + i) * columns + left), read + i * kSide, width);
      }
      transpose_floats(read, kSide, turned, kSide, (height + 7) / 8 * 8, (width + 7) / 8 * 8);
      for (int64_t j = 0; j < width; ++j) {
        (to + (start + (left + j) * rows + top)).write(turned + j * kSide, height);
      }
    }
  });
}

// The last axis of `to` must be dense.
void copy_strided(Shape shape, Strided from, Strided to) {
  if (product_of(shape) == 0) return;
  merge_axes(shape, from.strides, to.strides);
  if (to.strides.back() != 1) {  // the dense axis had size 1
    for (Shape* each : {&shape, &from.strides, &to.strides}) each->push_back(1);
  }
  if (shape.size() == 2 || shape.size() == 3) {
    const int64_t rows = shape.back(), columns = shape[shape.size() - 2];
    Shape swapped = {rows * columns, 1, columns};
    swapped.erase(swapped.begin(), swapped.end() - shape.size());
    if (from.strides == swapped && to.strides == dense_strides(shape)) {
      return transpose_each(from.values, to.values, product_of(shape, 0, shape.size() - 2), rows,
                            columns);
    }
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
