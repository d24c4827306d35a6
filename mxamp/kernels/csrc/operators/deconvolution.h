// Deconvolution of one to three axes, channels first: (data, weight[, bias]).
//
// One matrix product gives what each input position contributes through each kernel position, and
// these contributions are then added into place. The backward pass gathers them from there.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : stride(three(attrs.integers("stride"), 1)),
        dilate(three(attrs.integers("dilate"), 1)),
        pad(three(attrs.integers("pad"), 0)),
        adjust(three(attrs.integers("adj"), 0)),
        groups(std::max<int64_t>(attrs.integer("num_group"), 1)),
        type(attrs.dtype("product_type")) {}

  Shapes shapes(Shapes& in) override {
    require(
        in.size() >= 2 && in[0].size() >= 3 && in[0].size() <= 5 && in[1].size() == in[0].size(),
        "the data and the weight must have three to five axes");
    images = in[0][0], channels = in[0][1], filters = in[1][1] * groups;
    require(in[1][0] == channels && channels % groups == 0, "the weight does not fit the data");
    require(in.size() == 2 || in[2] == Shape{filters}, "the bias does not fit the weight");
    small = three(Shape(in[0].begin() + 2, in[0].end()), 1);
    kernel = three(Shape(in[1].begin() + 2, in[1].end()), 1);
    large.clear();
    for (int i = 0; i < 3; ++i) {
      large.push_back(stride[i] * (small[i] - 1) + dilate[i] * (kernel[i] - 1) + 1 - 2 * pad[i] +
                      adjust[i]);
      require(large[i] > 0, "the padding leaves no output");
    }
    area = product_of(small), large_area = product_of(large), taps = product_of(kernel);
    Shape out = {images, filters};
    out.insert(out.end(), large.end() - (in[0].size() - 2), large.end());
    return {out};
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    const Buffer weight = converted(in[1], type);
    const Buffer bias = in.size() > 2 ? converted(in[2], kFloat32) : Buffer();
    const Buffer shares(filters * taps * chunk() * area);
    for (int64_t first = 0, n; (n = std::min(chunk(), images - first)) > 0; first += n) {
      multiply(extents(n), transposed(weight), plain(by_channel(in[0], first, n)), shares);
      in_parallel(n * filters, taps * area, [&](int64_t map, int64_t end) {
        for (std::vector<float> scratch(large_area); map < end; ++map) {
          const Values to = Values(out[0]) + (first * filters + map) * large_area;
          float* sum = to.target(scratch.data());
          std::fill(sum, sum + large_area, bias ? bias.floats()[map % filters] : 0.f);
          each_line(map, n, [&](int64_t at, int64_t place, int64_t count, int64_t step) {
            for (int64_t i = 0; i < count; ++i) sum[place + i * step] += shares.floats()[at + i];
          });
          to.write(sum, large_area);
        }
      });
    }
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const int64_t weights = product_of(in[1].shape);
    const Values data_grad = grads.of_inputs[0], weight_grad = grads.of_inputs[1];
    const Buffer weight = converted(in[1], type), shares(filters * taps * chunk() * area, type);
    const Buffer weight_sum(weights), map_sums(images * filters);
    const Buffer weight_term = weight_grad ? Buffer(weights) : Buffer();
    const Buffer data_term =
        data_grad ? Buffer(channels * chunk() * area, data_grad.dtype) : Buffer();
    fill_zeros(weight_sum, weights);
    for (int64_t first = 0, n; (n = std::min(chunk(), images - first)) > 0; first += n) {
      // Contributions that fell into the padding have no gradient.
      if (pad != Shape{0, 0, 0}) fill_zeros(shares, filters * taps * n * area);
      in_parallel(n * filters, taps * area, [&](int64_t map, int64_t end) {
        for (std::vector<float> scratch(large_area), line(small[2]); map < end; ++map) {
          const Values from = Values(grads.of_outputs[0]) + (first * filters + map) * large_area;
          const float* head = from.read(large_area, scratch.data());
          float total = 0;
          MXAMP_EACH(i, large_area, reduction(+ : total)) total += head[i];
          map_sums.floats()[first * filters + map] = total;
          each_line(map, n, [&](int64_t at, int64_t place, int64_t count, int64_t step) {
            float* to = (shares + at).target(line.data());
            gather<float>(head + place, step, to, count);
            (shares + at).write(to, count);
          });
        }
      });
      multiply_backward(extents(n), transposed(weight), plain(by_channel(in[0], first, n)), shares,
                        weight_term, data_term);
      if (weight_grad) add_to(weight_sum.floats(), weight_term.floats(), weights);
      if (data_grad) {
        copy_strided({channels, n, area}, {data_term, {n * area, area, 1}},
                     by_image(data_grad, first));
      }
    }
    if (weight_grad) copy(weight_sum, weight_grad, weights);
    if (in.size() > 2) sum_rows(map_sums, images, filters, grads.of_inputs[2]);
  }

  // Images are taken a few at a time, so that their contributions stay in the cache.
  int64_t chunk() const {
    const int64_t cached = (1 << 19) / std::max<int64_t>(filters * taps * area, 1);
    return std::min(images, std::max(cached, (255 + area) / std::max<int64_t>(area, 1)));
  }

  Extents extents(int64_t n) const {
    return {groups, filters / groups * taps, n * area, channels / groups};
  }

  Strided by_image(Values data, int64_t first) const {
    return {data + first * channels * area, {area, channels * area, 1}};
  }

  // `n` images as a (channels, n * area) matrix.
  Buffer by_channel(Values data, int64_t first, int64_t n) const {
    const Buffer matrix(channels * n * area, type);
    copy_strided({channels, n, area}, by_image(data, first), {matrix, {n * area, area, 1}});
    return matrix;
  }

  // For one output map among those of `n` images, calls `visit(where a line of contributions
  // starts, where the first of them falls in the map, their number, how far apart they fall)`.
  template <class Visit>
  void each_line(int64_t map, int64_t n, const Visit& visit) const {
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t z0 = tap / (kernel[1] * kernel[2]) * dilate[0] - pad[0];
      const int64_t y0 = tap / kernel[2] % kernel[1] * dilate[1] - pad[1];
      const int64_t x0 = tap % kernel[2] * dilate[2] - pad[2], step = stride[2];
      const int64_t begin = x0 < 0 ? (step - 1 - x0) / step : 0;
      const int64_t end = std::min(small[2], (large[2] - x0 + step - 1) / step);
      const int64_t start = ((map % filters * taps + tap) * n + map / filters) * area + begin;
      for (int64_t i = 0, z = z0; i < small[0] && begin < end; ++i, z += stride[0]) {
        for (int64_t j = 0, y = y0; j < small[1]; ++j, y += stride[1]) {
          if (z < 0 || z >= large[0] || y < 0 || y >= large[1]) continue;
          visit(start + (i * small[1] + j) * small[2],
                (z * large[1] + y) * large[2] + x0 + begin * step, end - begin, step);
        }
      }
    }
  }

  const Shape stride, dilate, pad, adjust;
  const int64_t groups;
  const int type;
  Shape small, large, kernel;  // the extents of an input map, an output map and the kernel
  int64_t images, channels, filters, area, large_area, taps;
};
