// The choice among the float32 kernels of a convolution.

// So few channels would leave a register mostly empty.
const int64_t kFewChannels = 4;

void convolve_in_float32(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o);

// With stride 1, a convolution is the data's gradient of its mirror image: the one that has the
// channels and filters exchanged, and each kernel reversed. Few filters become few channels there.
bool convolve_mirrored(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o) {
  Convolution mirror = {c.result, c.data, c.window, 1, kFloat32};
  for (int i = 0; i < 3; ++i) {
    const Window& w = c.window;
    mirror.window.pad[i] = w.dilate[i] * (w.kernel[i] - 1) - w.pad[i];
    if (w.stride[i] != 1 || mirror.window.pad[i] < 0) return false;
  }
  if (c.data.area() > 2 * c.result.area()) return false;  // most of its windows would be padding
  const int64_t taps = c.taps(), channels = c.data.channels, filters = c.result.channels;
  const Buffer weights(c.weights());
  if (pass == kWeightGradient) convolve_in_float32(mirror, pass, {o.y, weights, o.x});
  for (int64_t kernel = 0; kernel < filters * channels; ++kernel) {
    float* own = o.weight.floats() + kernel * taps;
    float* other = weights.floats() + (kernel % channels * filters + kernel / channels) * taps;
    pass == kForward ? std::reverse_copy(own, own + taps, other)
                     : std::reverse_copy(other, other + taps, own);
  }
  if (pass == kForward) convolve_in_float32(mirror, kDataGradient, {o.y, weights, o.x});
  if (o.bias) add_bias(c.result, o.y, o.bias);
  return true;
}

void convolve_in_float32(const Convolution& c, ConvolutionPass pass, const ConvolutionOperands& o) {
  require(!c.weight_is_channels_last, "a float32 weight must have its channels first");
  if (o.weight.dtype != kFloat32) {
    const Buffer wide =
        pass == kWeightGradient ? Buffer(c.weights()) : converted(o.weight, c.weights(), kFloat32);
    convolve_in_float32(c, pass, {o.x, wide, o.y, o.bias});
    return copy(wide, o.weight, pass == kWeightGradient ? c.weights() : 0);
  }
  const bool is_backward = pass == kDataGradient, has_windows = c.groups == 1 && c.taps() > 1;
  // The gradients of whole windows fill the registers.
  if (has_windows && is_backward && c.data.channels <= kFewChannels)
    return convolve_by_products(c, pass, o);
  const bool narrows = c.result.channels <= kFewChannels && c.data.channels >= 4 * kFewChannels;
  if (has_windows && !is_backward && narrows && convolve_mirrored(c, pass, o)) return;

  const bool by_tiles = suits_winograd(c, is_backward);
  if (pass == kWeightGradient) {
    const auto sum = c.is_depthwise() ? sum_depthwise : by_tiles ? sum_winograd : sum_products;
    return sum(c, o.x.floats(), o.y.floats(), o.weight.floats());
  }
  const auto sweep = c.is_depthwise() ? sweep_depthwise
                     : by_tiles       ? sweep_winograd
                                      : sweep_products;
  sweep(c, is_backward, (is_backward ? o.y : o.x).floats(), o.weight.floats(), o.bias,
        (is_backward ? o.x : o.y).floats());
}
