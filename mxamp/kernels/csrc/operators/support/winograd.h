// Windows of 3x3 or 1x3 and stride 1 by Winograd's F(2x2, 3x3), which takes 16 products for the 36
// of four results (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").
//
// Larger tiles would save more, but lose digits. And only with this size does each result depend on
// its own window alone, so that zeros stay zeros and a NaN does not spread. A third axis is summed
// in the ordinary way, like further channels.

// So many transformed values of each channel stay in the second cache.
const int64_t kBoxPoints = 1536;

// A sweep by tiles of 2x2 results that each read 4x4 values. For a kernel of one row they are 1x2.
struct TiledSweep : Sweep {
  TiledSweep(const Convolution& c, bool is_backward)
      : Sweep(c, is_backward),
        is_flat(c.window.kernel[1] == 1),
        points(is_flat ? 4 : 16),
        taps(is_flat ? 3 : 9),
        dilate(c.window.dilate) {
    for (int i = 1; i < 4; ++i) {
      // The sweep leaves out a tap that meets padding alone.
      const int64_t kernel = c.window.kernel[i - 1], gap = dilate[i - 1];
      SweptAxis& axis = phases[i][0];
      fits = fits && c.window.stride[i - 1] == 1 && phases[i].size() == 1 &&
             int64_t(axis.offsets.size()) == kernel;
      if (i == 1 || (i == 2 && is_flat) || !(fits = fits && kernel == 3)) continue;
      // With a dilation, the results of a tile lie that far apart, and tiles interlock.
      axis.count = axis.count / (2 * gap) * gap + std::min(axis.count % (2 * gap), gap);
      axis.step = axis.spacing = 2, axis.abreast = gap;
      axis.offsets.push_back(axis.offsets.back() + gap);
    }
  }

  // Calls `visit(tile, its rows in the target, its columns)`. A tile at an edge may have only one.
  template <class Visit>
  MXAMP_INLINE void each_tile(const Patch& patch, const Visit& visit) const {
    for (size_t tile = 0; tile < patch.targets.size();) {
      for (int64_t y : patch.positions[2]) {
        for (int64_t x : patch.positions[3]) {
          visit(tile++, 1 + (y + dilate[1] < to.extents[1]), 1 + (x + dilate[2] < to.extents[2]));
        }
      }
    }
  }

  // Between the results of a tile, in the target.
  int64_t across() const { return dilate[2] * to.channels; }
  int64_t down() const { return dilate[1] * to.extents[2] * to.channels; }

  const bool is_flat;
  const int64_t points, taps;  // of a transformed tile, and of one layer of a kernel
  const Shape dilate;
  bool fits = true;
};

// Whether the saved products pay for the transforms, and for the results past an edge.
bool suits_winograd(const Convolution& c, bool is_backward) {
  if (c.groups > 1 || c.window.kernel[2] != 3) return false;
  const TiledSweep sweep(c, is_backward);
  double tiles = 1;
  for (const auto& phases : sweep.phases) tiles *= phases[0].count;
  const double inputs = sweep.from.channels * c.window.kernel[0], outputs = sweep.to.channels;
  // To transform a value or a weight takes about as long as this many products.
  const double kForValue = 8, kForWeight = 24;
  const double cost =
      inputs * outputs * (tiles + kForWeight) + kForValue * tiles * (inputs + outputs);
  return sweep.fits && sweep.points * cost < 0.9 * sweep.to.count * sweep.to.area() * c.weights();
}

// Applies `transform(from, to)` to the rows and then to the columns of a square that
// `read(row, column)` gives, and hands the new square to `write(row, column, value)`.
template <int kFrom, int kTo, class Transform, class Read, class Write>
MXAMP_INLINE void transform_square(bool is_flat, const Transform& transform, const Read& read,
                                   const Write& write) {
  Pack halfway[kFrom][kTo], from[kFrom], to[kTo];
  if (is_flat) {
    MXAMP_UNROLLED(j, kFrom) from[j] = read(0, j);
    transform(from, to);
    MXAMP_UNROLLED(j, kTo) write(0, j, to[j]);
    return;
  }
  MXAMP_UNROLLED(i, kFrom) {
    MXAMP_UNROLLED(j, kFrom) from[j] = read(i, j);
    transform(from, halfway[i]);
  }
  MXAMP_UNROLLED(j, kTo) {
    MXAMP_UNROLLED(i, kFrom) from[i] = halfway[i][j];
    transform(from, to);
    MXAMP_UNROLLED(i, kTo) write(i, j, to[i]);
  }
}

#define MXAMP_TRANSFORM(...) \
  [](const Pack* x, Pack* y) __attribute__((always_inline)) { __VA_ARGS__; }
#define MXAMP_READ [=](int i, int j) __attribute__((always_inline))
#define MXAMP_WRITE [=](int i, int j, Pack x) __attribute__((always_inline))

// For each point, a matrix with a row for each tile, and a column for each channel of each layer.
struct TransformedData {
  void fill(const TiledSweep& sweep, const Patch& patch, int64_t channels) {
    const int64_t layers = patch.taps.size() / sweep.points, tiles = patch.windows.size();
    const int64_t pitch = pitch_for(layers * channels + kPack),
                  apart = stride = pitch_for(tiles * pitch);
    values = workspace.of(sweep.points * stride);
    rows = multiples(tiles, pitch), columns = multiples(layers * channels, 1);
    const int64_t down = patch.taps[sweep.is_flat ? 0 : 4] - patch.taps[0],
                  across = patch.taps[1] - patch.taps[0];
    for (int64_t tile = 0; tile < tiles; ++tile) {
      for (int64_t layer = 0; layer < layers; ++layer) {
        for (int64_t first = 0; first < channels; first += kPack) {
          const float* from =
              patch.values + patch.windows[tile] + patch.taps[layer * sweep.points] + first;
          float* to = values + tile * pitch + layer * channels + first;
          transform_square<4, 4>(
              sweep.is_flat,
              MXAMP_TRANSFORM(y[0] = x[0] - x[2], y[1] = x[1] + x[2], y[2] = x[2] - x[1],
                              y[3] = x[3] - x[1]),
              MXAMP_READ { return load_pack(from + i * down + j * across); },
              MXAMP_WRITE { store_pack(x, to + (4 * i + j) * apart); });
        }
      }
    }
  }

  Workspace workspace;
  float* values;
  int64_t stride;  // between points
  Shape rows, columns;
};

// For each point, the panels of a matrix whose rows match the columns of TransformedData.
Buffer transformed_weights(const TiledSweep& sweep, const Kernels& kernels, const Shape& taps,
                           const float* weights, int64_t stride) {
  const int64_t layers = taps.size() / sweep.taps, inputs = kernels.inputs,
                together = std::max<int64_t>(kDepth / taps.size(), 1);
  const Shape rows = kernels.rows(taps);
  const Unpacked plain = {weights, rows, kernels.output_stride};
  const Buffer all(sweep.points * stride);
  in_parallel(
      parts_of(kernels.outputs, kPanel), rows.size() * kPanel, [&](int64_t panel, int64_t end) {
        for (const Buffer scratch(together * taps.size() * kPanel); panel < end; ++panel) {
          const int64_t column = panel * kPanel, width = std::min(kPanel, kernels.outputs - column);
          for (int64_t first = 0, n; (n = std::min(together, inputs - first)) > 0; first += n) {
            plain.panel(first * taps.size(), n * taps.size(), column, width, scratch.floats());
            for (int64_t pack = 0; pack < 2 * n * layers; ++pack) {
              const int64_t kernel = pack / 2,
                            row = kernel % layers * inputs + first + kernel / layers;
              const float* from =
                  scratch.floats() + kernel * sweep.taps * kPanel + pack % 2 * kPack;
              float* to = all.floats() + column * layers * inputs + row * kPanel + pack % 2 * kPack;
              transform_square<3, 4>(
                  sweep.is_flat,
                  MXAMP_TRANSFORM(y[0] = x[0], y[1] = (x[0] + x[2] + x[1]) * .5f,
                                  y[2] = (x[0] + x[2] - x[1]) * .5f, y[3] = x[2]),
                  MXAMP_READ { return load_pack(from + (3 * i + j) * kPanel); },
                  MXAMP_WRITE { store_pack(x, to + (4 * i + j) * stride); });
            }
          }
        }
      });
  return all;
}

// The result, or the data's gradient.
void sweep_winograd(const Convolution& c, bool is_backward, const float* from, const float* weights,
                    const float* bias, float* to) {
  TiledSweep sweep(c, is_backward);
  const Kernels kernels(c, is_backward);
  const int64_t boxes = sweep.divide(kBoxPoints / sweep.points),
                panels = parts_of(kernels.outputs, kPanel);
  const int64_t terms = kernels.inputs * c.window.kernel[0],
                stride = pitch_for(terms * panels * kPanel);
  Patch any(sweep);
  any.select(0);
  const Buffer transformed = transformed_weights(sweep, kernels, any.kernel_taps, weights, stride);
  const int64_t work = work_of(c), shares = shares_of_box(boxes, threads_for(work), panels);
  const int64_t across = sweep.across(), down = sweep.down();
  in_parallel(shares * boxes, parts_of(work, shares * boxes), [&](int64_t task, int64_t end) {
    TransformedData data;
    Workspace workspace;
    for (Patch patch(sweep); task < end; ++task) {
      patch.select(task % boxes), patch.copy_from(from, kernels.inputs),
          data.fill(sweep, patch, kernels.inputs);
      const int64_t share = task / boxes, first = panels * share / shares * kPanel;
      const int64_t width =
          std::min(panels * (share + 1) / shares * kPanel, kernels.outputs) - first;
      const int64_t pitch = pitch_for(width), apart = pitch_for(data.rows.size() * pitch);
      const Shape rows = multiples(data.rows.size(), pitch);
      float* sums = workspace.of(sweep.points * apart);
      for (int64_t point = 0; point < sweep.points; ++point) {
        multiply_tiles({data.values + point * data.stride, data.rows, data.columns},
                       Packed{transformed.floats() + point * stride + first * terms, terms},
                       {sums + point * apart, rows, nullptr, false}, 0, width);
      }
      sweep.each_tile(patch, [&](int64_t tile, int height, int length) {
        for (int64_t at = 0, n = width; n > 0; at += kPack, n -= kPack) {
          const float* sum = sums + tile * pitch + at;
          float* target = to + patch.targets[tile] + first + at;
          const Pack start = bias ? load_pack(bias + first + at, n) : Pack{};
          transform_square<4, 2>(
              sweep.is_flat, MXAMP_TRANSFORM(y[0] = x[0] + x[1] + x[2], y[1] = x[1] - x[2] + x[3]),
              MXAMP_READ { return load_pack(sum + (4 * i + j) * apart); },
              MXAMP_WRITE {
                if (i < height && j < length)
                  store_pack(x + start, target + i * down + j * across, n);
              });
        }
      });
    }
  });
}

// The weights' gradient takes the transposes of the result's and the weights' transforms.
void sum_winograd(const Convolution& c, const float* values, const float* heads, float* to) {
  TiledSweep sweep(c, false);
  const int64_t layers = c.window.kernel[0], filters = c.result.channels,
                kernels = layers * c.data.channels;
  const int64_t width = kPanel * parts_of(filters, kPanel), stride = pitch_for(kernels * filters);
  const int64_t across = sweep.across(), down = sweep.down();
  const auto add = [&](int64_t begin, int64_t end, int64_t first, int64_t count, float* sums) {
    TransformedData data;
    Workspace workspace;
    const Shape rows = all_sums(multiples(layers, filters),
                                multiples(count, layers * filters, first * layers * filters));
    Patch patch(sweep);
    for (int64_t box = begin; box < end; ++box) {
      patch.select(box), patch.copy_from(values + first, count), data.fill(sweep, patch, count);
      const int64_t tiles = data.rows.size(), apart = pitch_for(tiles * width);
      float* panels = workspace.of(sweep.points * apart);
      sweep.each_tile(patch, [&](int64_t tile, int height, int length) {
        for (int64_t at = 0; at < width; at += kPack) {
          const float* head = heads + patch.targets[tile] + at;
          float* target = panels + (at / kPanel * tiles + tile) * kPanel + at % kPanel;
          transform_square<2, 4>(
              sweep.is_flat,
              MXAMP_TRANSFORM(y[0] = x[0], y[1] = x[0] + x[1], y[2] = x[0] - x[1], y[3] = x[1]),
              MXAMP_READ {
                return i < height && j < length
                           ? load_pack(head + i * down + j * across, filters - at)
                           : Pack{};
              },
              MXAMP_WRITE { store_pack(x, target + (4 * i + j) * apart); });
        }
      });
      for (int64_t point = 0; point < sweep.points; ++point) {
        multiply_tiles({data.values + point * data.stride, data.columns, data.rows},
                       Packed{panels + point * apart, tiles},
                       {sums + point * stride, rows, nullptr, box > begin}, 0, filters);
      }
    }
  };
  const Buffer sums(sweep.points * stride), by_tap(c.weights());
  sum_over_boxes(sweep.divide(kBoxPoints / sweep.points), c.data.channels, 256, work_of(c),
                 sums.floats(), sweep.points * stride, add);
  in_parallel(kernels, sweep.points * filters, [&](int64_t kernel, int64_t end) {
    for (; kernel < end; ++kernel) {
      for (int64_t at = 0, n = filters; n > 0; at += kPack, n -= kPack) {
        const float* sum = sums.floats() + kernel * filters + at;
        float* target = by_tap.floats() + kernel * sweep.taps * filters + at;
        transform_square<4, 3>(
            sweep.is_flat,
            MXAMP_TRANSFORM(y[0] = x[0] + (x[1] + x[2]) * .5f, y[1] = (x[1] - x[2]) * .5f,
                            y[2] = x[3] + (x[1] + x[2]) * .5f),
            MXAMP_READ { return load_pack(sum + (4 * i + j) * stride, n); },
            MXAMP_WRITE { store_pack(x, target + (3 * i + j) * filters, n); });
      }
    }
  });
  transpose_each(by_tap, to, 1, kernels * sweep.taps, filters);
}

#undef MXAMP_WRITE
#undef MXAMP_READ
#undef MXAMP_TRANSFORM
