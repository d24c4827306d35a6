// The three passes of a convolution in float32, as sums over each window.

// So many positions pay for packing the weights again in each box.
const int64_t kBoxPositions = 384;

int64_t work_of(const Convolution& c) {
  return c.data.size() + c.result.size() + c.result.count * c.result.area() * c.weights() / 16;
}

bool is_pointwise(const Convolution& c) { return c.taps() == 1 && c.window.pad == Shape(3, 0); }

// A group's weights, as the forward pass or the data's gradient reads them.
struct Kernels {
  Kernels(const Convolution& c, bool is_backward)
      : inputs((is_backward ? c.result : c.data).channels / c.groups),
        outputs((is_backward ? c.data : c.result).channels / c.groups),
        input_stride(c.taps() * (is_backward ? outputs : 1)),
        output_stride(c.taps() * (is_backward ? 1 : inputs)) {}

  Shape rows(const Shape& taps) const { return all_sums(multiples(inputs, input_stride), taps); }

  const int64_t inputs, outputs, input_stride, output_stride;
};

// Too few boxes to keep the threads equally busy are each shared among them.
int64_t shares_of_box(int64_t boxes, int64_t threads, int64_t panels) {
  return boxes % threads && boxes < 8 * threads ? std::min(threads, panels) : 1;
}

// The result, or the data's gradient.
void sweep_products(const Convolution& c, bool is_backward, const float* from, const float* weights,
                    const float* bias, float* to) {
  Sweep sweep(c, is_backward);
  const Kernels kernels(c, is_backward);
  const int64_t boxes = sweep.divide(kBoxPositions), panels = parts_of(kernels.outputs, kPanel);
  const int64_t all_panels = c.groups * panels, work = work_of(c);
  const int64_t shares = shares_of_box(boxes, threads_for(work), all_panels);
  in_parallel(shares * boxes, parts_of(work, shares * boxes), [&](int64_t task, int64_t end) {
    for (Patch patch(sweep); task < end; ++task) {
      if (!patch.select(task % boxes)) continue;
      is_pointwise(c) ? patch.point_at(from) : patch.copy_from(from, sweep.from.channels);
      const Shape terms = all_sums(multiples(kernels.inputs, 1), patch.taps);
      const Shape rows = kernels.rows(patch.kernel_taps);
      const int64_t share = task / boxes, last = all_panels * (share + 1) / shares;
      for (int64_t panel = all_panels * share / shares, next; panel < last; panel = next) {
        const int64_t group = panel / panels, first = group * kernels.outputs;
        next = std::min(last, (group + 1) * panels);
        multiply_tiles(
            {patch.values + group * kernels.inputs, patch.windows, terms},
            Unpacked{weights + group * (c.weights() / c.groups), rows, kernels.output_stride},
            {to + first, patch.targets, bias ? bias + first : nullptr, false},
            panel % panels * kPanel, std::min((next - group * panels) * kPanel, kernels.outputs));
      }
    }
  });
}

// Calls `sum(first box, end, first channel, channels, sums)` so as to cover all boxes and all
// `channels`. It sets those channels' share of the `size` sums, whose total ends up in `total`. Few
// sums are formed apart for each thread's boxes. Many are shared out, `together` channels at a
// time.
template <class Sum>
void sum_over_boxes(int64_t boxes, int64_t channels, int64_t together, int64_t work, float* total,
                    int64_t size, const Sum& sum) {
  const int64_t threads = threads_for(work), kMaxSums = 1 << 20, kUnit = channels > 32 ? 8 : 1;
  const bool is_uneven = boxes % threads && boxes < 4 * threads && channels > 32;
  const int64_t parts =
      is_uneven ? 1 : std::max<int64_t>(std::min({threads, boxes, kMaxSums / size}), 1);
  const int64_t team = parts_of(threads, parts), units = parts_of(channels, kUnit);
  const int64_t slices = std::min(team * parts_of(parts_of(channels, together), team), units);
  const Buffer others((parts - 1) * size);
  in_parallel(parts * slices, parts_of(work, parts * slices), [&](int64_t task, int64_t end) {
    for (; task < end; ++task) {
      const int64_t part = task / slices, slice = task % slices,
                    first = units * slice / slices * kUnit;
      const int64_t last = std::min(units * (slice + 1) / slices * kUnit, channels);
      float* sums = part ? others.floats() + (part - 1) * size : total;
      sum(boxes * part / parts, boxes * (part + 1) / parts, first, last - first, sums);
    }
  });
  each_run(parts > 1 ? size : 0, [&](int64_t at, int64_t n) {
    for (int64_t i = 0; i < parts - 1; ++i) add_to(total + at, others.floats() + i * size + at, n);
  });
}

// The weights' gradient, with the filters of each group last.
void sum_windows(const Convolution& c, const float* data, const float* heads, float* to) {
  Sweep sweep(c, false);
  const Kernels kernels(c, false);
  const int64_t taps = c.taps(), filters = kernels.outputs, inputs = kernels.inputs;
  const auto add = [&](int64_t box, int64_t end, int64_t first, int64_t count, float* sums) {
    fill_zeros(sums + first * taps * filters, count * taps * filters);
    for (Patch patch(sweep); box < end; ++box) {
      patch.select(box), patch.copy_from(data + first, count);
      for (int64_t& tap : patch.kernel_taps) tap *= filters;
      for (int64_t channel = first, n; channel < first + count; channel += n) {
        n = std::min(first + count - channel, inputs - channel % inputs);
        const Shape rows = all_sums(patch.taps, multiples(n, 1, channel - first));
        const Shape targets = all_sums(patch.kernel_taps, multiples(n, taps * filters));
        multiply_tiles({patch.values, rows, patch.windows},
                       Unpacked{heads + channel / inputs * filters, patch.targets, 1},
                       {sums + channel * taps * filters, targets, nullptr, true}, 0, filters);
      }
    }
  };
  const int64_t together = std::max<int64_t>(std::min<int64_t>(1152 / taps, 256), 1);
  sum_over_boxes(sweep.divide(kDepth), c.data.channels, together, work_of(c), to, c.weights(), add);
}

void sum_products(const Convolution& c, const float* data, const float* heads, float* to) {
  const int64_t inputs = c.data.channels / c.groups, filters = c.result.channels / c.groups;
  if (is_pointwise(c) && c.window.stride == Shape(3, 1) &&
      inputs >= std::min(filters, 4 * kPanel)) {
    // With the two exchanged, the sums come out in the order of the weights.
    return sum_windows({c.result, c.data, c.window, c.groups}, heads, data, to);
  }
  const Buffer sums(c.weights());
  sum_windows(c, data, heads, sums.floats());
  transpose_each(sums, to, c.groups, inputs * c.taps(), filters);
}

// With one channel and one filter in each group, a pack holds the same sum of several groups.

int64_t depthwise_positions(const Convolution& c, bool is_backward) {
  const int64_t kCached = 1 << 15, reads = is_backward ? 1 : product_of(c.window.stride);
  return std::max<int64_t>(kCached / (c.groups * reads), 64);
}

// `kCount` sums at once, of `terms` products: factor(term) times what is at `starts[i] +
// offsets[term]`.
template <int kCount, class Factor, class Store>
MXAMP_INLINE void sum_packs(const float* values, const int64_t* starts, const Shape& offsets,
                            const Factor& factor, const Store& store) {
  Pack sums[kCount];
  const float* rows[kCount];
  MXAMP_UNROLLED(i, kCount) sums[i] = Pack{}, rows[i] = values + starts[i];
  for (int64_t term = 0, terms = offsets.size(); term < terms; ++term) {
    const Pack by = factor(term);
    const int64_t at = offsets[term];
    MXAMP_UNROLLED(i, kCount) sums[i] += by * load_pack(rows[i] + at);
  }
  MXAMP_UNROLLED(i, kCount) store(i, sums[i]);
}

// Calls `visit(first, how many as a type)` for runs that cover `count` items.
template <class Visit>
MXAMP_INLINE void in_unrolled_runs(int64_t count, const Visit& visit) {
  int64_t at = 0;
  for (; at + 9 <= count; at += 9) visit(at, std::integral_constant<int, 9>());
  for (; at + 4 <= count; at += 4) visit(at, std::integral_constant<int, 4>());
  for (; at < count; ++at) visit(at, std::integral_constant<int, 1>());
}

void sweep_depthwise(const Convolution& c, bool is_backward, const float* from,
                     const float* weights, const float* bias, float* to) {
  Sweep sweep(c, is_backward);
  const int64_t channels = c.groups, boxes = sweep.divide(depthwise_positions(c, is_backward));
  const Buffer by_tap(c.weights() + kPack);
  fill_zeros(by_tap + c.weights(), kPack),
      transpose_each(const_cast<float*>(weights), by_tap, 1, channels, c.taps());
  in_parallel(boxes, parts_of(work_of(c), boxes), [&](int64_t box, int64_t end) {
    for (Patch patch(sweep); box < end; ++box) {
      if (!patch.select(box)) continue;
      patch.copy_from(from, channels);
      for (int64_t& tap : patch.kernel_taps) tap *= channels;
      in_unrolled_runs(patch.windows.size(), [&](int64_t at, auto count) {
        const int64_t *targets = patch.targets.data() + at, *taps = patch.kernel_taps.data();
        for (int64_t first = 0, n = channels; n > 0; first += kPack, n -= kPack) {
          const Pack start = bias ? load_pack(bias + first, n) : Pack{};
          const float* weight = by_tap.floats() + first;
          float* target = to + first;
          sum_packs<count.value>(
              patch.values + first, patch.windows.data() + at, patch.taps,
              [=](int64_t tap) { return load_pack(weight + taps[tap]); },
              [=](int i, Pack sum) { store_pack(sum + start, target + targets[i], n); });
        }
      });
    }
  });
}

void sum_depthwise(const Convolution& c, const float* data, const float* heads, float* to) {
  Sweep sweep(c, false);
  const int64_t channels = c.groups, boxes = sweep.divide(depthwise_positions(c, false));
  const auto add = [&](int64_t box, int64_t end, int64_t begin, int64_t width, float* sums) {
    for (int64_t tap = 0; tap < c.taps(); ++tap) fill_zeros(sums + tap * channels + begin, width);
    Workspace workspace;
    for (Patch patch(sweep); box < end; ++box) {
      patch.select(box), patch.copy_from(data + begin, width);
      // The loop below steps across rows, which is slow unless they are in the cache already.
      const int64_t pitch = pitch_for(width), positions = patch.targets.size();
      float* near = workspace.of(positions * pitch);
      for (int64_t i = 0; i < positions; ++i) {
        memcpy(near + i * pitch, heads + patch.targets[i] + begin, width * sizeof(float));
      }
      for (int64_t first = 0, n = width; n > 0; first += kPack, n -= kPack) {
        in_unrolled_runs(patch.taps.size(), [&](int64_t at, auto count) {
          sum_packs<count.value>(
              patch.values + first, patch.taps.data() + at, patch.windows,
              [=](int64_t position) { return load_pack(near + first + position * pitch); },
              [&](int i, Pack sum) {
                float* total = sums + patch.kernel_taps[at + i] * channels + begin + first;
                store_pack(sum + load_pack(total, n), total, n);
              });
        });
      }
    }
  };
  const Buffer sums(c.weights());
  sum_over_boxes(boxes, channels, channels, work_of(c), sums.floats(), c.weights(), add);
  transpose_each(sums, to, 1, c.taps(), channels);
}
