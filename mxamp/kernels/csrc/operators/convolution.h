// Convolution of one to three axes, through a rectifier: (data, weight[, bias]).
//
// It computes with the channels last. Data or a result in MXNet's order is moved inside, so that no
// second copy of it is kept for the backward pass.
struct Op : Operator {
  explicit Op(const Attributes& attrs, bool is_transposed = false)
      : window(attrs),
        adjust(three(attrs.integers("adj"), 0)),
        groups(std::max<int64_t>(attrs.integer("num_group"), 1)),
        is_transposed(is_transposed),
        takes_channels_last(attrs.integer("takes_channels_last")),
        gives_channels_last(attrs.integer("gives_channels_last")),
        weight_is_channels_last(attrs.integer("weight_is_channels_last")),
        clipping(attrs),
        type(attrs.dtype("product_type")) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() >= 2 && in[1].size() == in[0].size(), "the weight does not fit the data");
    result = data = Images(in[0], takes_channels_last);
    const Images weight(in[1], weight_is_channels_last);
    const int64_t first = weight.count, second = weight.channels * groups;
    require(data.channels == (is_transposed ? first : second) && first % groups == 0,
            "the weight does not fit the data");
    result.is_channels_last = gives_channels_last, result.channels = is_transposed ? second : first;
    require(in.size() == 2 || in[2] == Shape{result.channels}, "the bias does not fit the weight");
    window.kernel = weight.extents, weights = weight.size();
    result.extents =
        is_transposed ? window.covered(data.extents, adjust) : window.positions(data.extents);
    return {result.shape()};
  }

  // Each factor is read only for the other one's gradient.
  bool reads_input(int input, const std::string& needs_gradient) const override {
    return input < 2 && needs_gradient[1 - input] == '1';
  }
  bool reads_results() const override { return bool(clipping); }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    const Buffer bias = in.size() > 2 ? converted(in[2], kFloat32) : Buffer();
    const bool adds_later = is_transposed && bias;
    result.fill(out[0], type, [&](Values sums) {
      run(kForward, data.channels_last(in[0], type), in[1], sums,
          adds_later ? nullptr : bias.floats());
      if (adds_later) add_bias(result, sums, bias.floats());
      if (clipping) rectify(sums);
    });
  }

  void backward(const Tensors& in, const Tensors& out, const Gradients& grads) override {
    const Values data_grad = grads.of_inputs[0], weight_grad = grads.of_inputs[1];
    const Buffer kept = clipping ? passed(out[0], grads.of_outputs[0]) : Buffer();
    const Buffer heads = result.channels_last(kept ? Values(kept) : grads.of_outputs[0], type);
    require(!(weight_grad && weight_is_channels_last), "such a weight gets no gradient");
    if (weight_grad) run(kWeightGradient, data.channels_last(in[0], type), weight_grad, heads);
    if (data_grad)
      data.fill(data_grad, type, [&](Values to) { run(kDataGradient, to, in[1], heads); });
    if (in.size() > 2) {
      sum_rows(heads, result.count * result.area(), result.channels, grads.of_inputs[2]);
    }
  }

  void rectify(Values sums) const {
    each_run(result.size(), [&](int64_t at, int64_t n) {
      const Clipping clipped = clipping;
      float scratch[kRun], *y = (sums + at).target(scratch);
      const float* x = (sums + at).read(n, scratch);
      MXAMP_EACH(i, n) y[i] = clipped(x[i]);
      (sums + at).write(y, n);
    });
  }

  // The gradient before a ReLU, whose result tells where it has a slope.
  Buffer passed(Values results, Values heads) const {
    require(clipping.lowest_passed > clipping.low, "only a ReLU can be fused for training");
    const Buffer kept(result.size(), type);
    each_run(result.size(), [&](int64_t at, int64_t n) {
      const Clipping clip = clipping;
      float first[kRun], second[kRun], *grad = (kept + at).target(second);
      const float *y = (results + at).read(n, first), *head = (heads + at).read(n, second);
      MXAMP_EACH(i, n) grad[i] = clip.gradient(y[i], head[i]);
      (kept + at).write(grad, n);
    });
    return kept;
  }

  void run(ConvolutionPass pass, Values x, Values weight, Values y, float* bias = nullptr) const {
    if (data.count == 0) return fill_zeros(weight, pass == kWeightGradient ? weights : 0);
    const auto convolve = type == kFloat32 ? convolve_in_float32 : convolve_in_bfloat16;
    if (!is_transposed)
      return convolve({data, result, window, groups, type, weight_is_channels_last}, pass,
                      {x, weight, y, bias});
    pass = pass == kForward ? kDataGradient : pass == kDataGradient ? kForward : pass;
    convolve({result, data, window, groups, type, weight_is_channels_last}, pass,
             {y, weight, x, nullptr});
  }

  Window window;
  const Shape adjust;
  const int64_t groups;
  const bool is_transposed, takes_channels_last, gives_channels_last, weight_is_channels_last;
  const Clipping clipping;
  const int type;
  Images data, result;
  int64_t weights;
};
