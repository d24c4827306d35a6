// A float32 matrix product on one thread, whose operands are found through tables of offsets. So
// the windows of a convolution are multiplied where they lie, and a new shape costs nothing.

#ifdef __AVX512F__
const int64_t kPack = 16;
#else
const int64_t kPack = 8;
#endif
// As many values as one register holds.
using Pack = float __attribute__((vector_size(kPack * sizeof(float))));

// A tile of sums takes twelve registers. A panel is that many columns of the right operand, row
// after row, and kDepth rows of it stay in the first cache.
const int64_t kTileRows = 6, kPanel = 2 * kPack, kDepth = 4096 / kPanel;

#define MXAMP_UNROLLED(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); ++i)

int64_t parts_of(int64_t size, int64_t part) { return (size + part - 1) / part; }

// The first `n` values, or a whole pack if there are more.
MXAMP_INLINE Pack load_pack(const float* from, int64_t n = kPack) {
  Pack pack;
  if (n >= kPack) return memcpy(&pack, from, sizeof(pack)), pack;
  Pack part = {};
  MXAMP_UNROLLED(i, kPack - 1) part[i] = i < n ? from[i] : 0.f;
  return part;
}

MXAMP_INLINE void store_pack(Pack pack, float* to, int64_t n = kPack) {
  if (n >= kPack) return void(memcpy(to, &pack, sizeof(pack)));
  MXAMP_UNROLLED(i, kPack - 1) if (i < n) to[i] = pack[i];
}

Shape multiples(int64_t count, int64_t step, int64_t first = 0) {
  Shape all(count);
  for (int64_t i = 0; i < count; ++i) all[i] = first + i * step;
  return all;
}

// The distance of each from `origin`, times `factor`.
Shape scaled(Shape all, int64_t factor, int64_t origin = 0) {
  for (int64_t& each : all) each = (each - origin) * factor;
  return all;
}

// Each of `outer` plus each of `inner`, in row-major order.
Shape all_sums(const Shape& outer, const Shape& inner) {
  Shape all(outer.size() * inner.size());
  auto sum = all.begin();
  for (int64_t first : outer) {
    for (int64_t second : inner) *sum++ = first + second;
  }
  return all;
}

// Item (i, j) is at `values[rows[i] + columns[j]]`.
struct Scattered {
  const float* values;
  const Shape &rows, &columns;
};

// A right operand whose item (i, j) is at `values[rows[i] + j * stride]`.
struct Unpacked {
  const float* values;
  const Shape& rows;
  int64_t stride;

  // `depth` rows from `row` on, of the panel that starts at `column` and has `width` columns.
  const float* panel(int64_t row, int64_t depth, int64_t column, int64_t width, float* to) const {
    const float* from = values + column * stride;
    const int64_t* at = rows.data() + row;
    for (int64_t i = 0; i < depth;) {
      const int64_t step =
          stride > 1 && width % 8 == 0 && i + 8 <= depth ? step_of_eight(at + i) : 0;
      float* line = to + i * kPanel;
      if (step) {
        const int64_t lowest = step > 0 ? 0 : 7;
        for (int64_t j = 0; j < kPanel; j += 8) {
          // The spare columns repeat the first ones.
          transpose_eight(from + at[i + lowest] + (j < width ? j : 0) * stride, stride,
                          line + lowest * kPanel + j, step * kPanel);
        }
      } else if (stride == 1) {
        MXAMP_UNROLLED(j, 2)
        store_pack(load_pack(from + at[i] + j * kPack, width - j * kPack), line + j * kPack);
      } else {
        const float* value = from + at[i];
        MXAMP_UNROLLED(j, kPanel) line[j] = j < width ? value[j * stride] : 0.f;
      }
      i += step ? 8 : 1;
    }
    return to;
  }

  // 1 or -1 if eight offsets rise or fall by one, and else 0.
  static int64_t step_of_eight(const int64_t* at) {
    const int64_t step = at[1] - at[0];
    bool is_even = step == 1 || step == -1;
    for (int i = 2; i < 8 && is_even; ++i) is_even = at[i] - at[i - 1] == step;
    return is_even ? step : 0;
  }
};

// A right operand that is stored as whole panels of `rows` rows.
struct Packed {
  const float* values;
  int64_t rows;

  const float* panel(int64_t row, int64_t, int64_t column, int64_t, float*) const {
    return values + column * rows + row * kPanel;
  }
};

// Row i of the result starts at `values[rows[i]]`.
struct Sums {
  float* values;
  const Shape& rows;
  const float* bias;  // or null
  bool adds;          // to what is there, in place of the bias
};

// Sets `width` values in each of the rows `to` to those in `start` plus their sums.
template <int kPacks>
__attribute__((noinline)) void multiply_tile(const float* const* rows, const int64_t* columns,
                                             int64_t depth, const float* panel,
                                             const float* const* start, float* const* to,
                                             int64_t height, int64_t column, int64_t width) {
  Pack sums[kTileRows][kPacks];
  const float* row[kTileRows];
  MXAMP_UNROLLED(i, kTileRows) {
    row[i] = rows[i];
    __builtin_prefetch(to[i] + column), __builtin_prefetch(to[i] + column + width - 1);
    MXAMP_UNROLLED(j, kPacks) sums[i][j] = Pack{};
  }
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, panel += kPanel) {
    const int64_t at = columns[k];
    MXAMP_UNROLLED(i, kTileRows) {
      MXAMP_UNROLLED(j, kPacks) sums[i][j] += row[i][at] * load_pack(panel + j * kPack);
    }
  }
  MXAMP_UNROLLED(i, kTileRows) {
    MXAMP_UNROLLED(j, kPacks) {
      const int64_t at = column + j * kPack, n = j + 1 < kPacks ? kPack : width - j * kPack;
      if (i >= height) continue;
      store_pack(start[i] ? sums[i][j] + load_pack(start[i] + at, n) : sums[i][j], to[i] + at, n);
    }
  }
}

// The columns from `begin`, where a panel starts, to `end` of c = a b.
template <class Right>
void multiply_tiles(const Scattered& a, const Right& b, const Sums& c, int64_t begin, int64_t end) {
  const int64_t rows = a.rows.size(), terms = a.columns.size();
  const int64_t block = 8 * parts_of(terms, 8 * std::max<int64_t>(parts_of(terms, kDepth), 1));
  // With few terms several panels fit the cache, and the result is written in longer runs.
  const int64_t kMaxPanels = 16,
                together = std::min(kDepth / std::max<int64_t>(block, 1), kMaxPanels);
  alignas(64) float scratch[kDepth * kPanel];
  for (int64_t term = 0; term == 0 || term < terms; term += std::max<int64_t>(block, 1)) {
    const int64_t depth = std::min(block, terms - term);
    for (int64_t left = begin; left < end; left += together * kPanel) {
      const int64_t count = std::min(together, parts_of(end - left, kPanel));
      const float* panels[kMaxPanels];
      for (int64_t j = 0, column = left; j < count; ++j, column += kPanel) {
        panels[j] = b.panel(term, depth, column, std::min(kPanel, end - column),
                            scratch + j * depth * kPanel);
      }
      for (int64_t top = 0; top < rows; top += kTileRows) {
        const float *from[kTileRows], *start[kTileRows];
        float* to[kTileRows];
        MXAMP_UNROLLED(i, kTileRows) {
          const int64_t row = std::min(top + i, rows - 1);
          from[i] = a.values + a.rows[row], to[i] = c.values + c.rows[row];
          start[i] = term || c.adds ? to[i] : c.bias;
        }
        for (int64_t j = 0, column = left; j < count; ++j, column += kPanel) {
          const int64_t width = std::min(kPanel, end - column);
          (width > kPack ? multiply_tile<2> : multiply_tile<1>)(from, a.columns.data() + term,
                                                                depth, panels[j], start, to,
                                                                rows - top, column, width);
        }
      }
    }
  }
}
