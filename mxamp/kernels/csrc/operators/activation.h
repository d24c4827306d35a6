// A function of each value: (data). `function` is "gelu", "relu", or "scale", which multiplies by
// `scale`. Unlike oneDNN's ReLU, this one lets a NaN through.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : function(attrs.text("function")), scale(attrs.number("scale")) {}

  Shapes shapes(Shapes& in) override {
    size = product_of(in[0]);
    return {in[0]};
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    with_function([&](auto value, auto) {
      each_run(size, [&](int64_t at, int64_t n) {
        const Values to = Values(out[0]) + at;
        float scratch[kRun], *y = to.target(scratch);
        const float* x = (Values(in[0]) + at).read(n, scratch);
        MXAMP_EACH(i, n) y[i] = value(x[i]);
        to.write(y, n);
      });
    });
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    if (!grads.of_inputs[0].data) return;
    with_function([&](auto, auto slope) {
      each_run(size, [&](int64_t at, int64_t n) {
        const Values to = Values(grads.of_inputs[0]) + at;
        float scratch[kRun], heads[kRun], *grad = to.target(scratch);
        const float* x = (Values(in[0]) + at).read(n, scratch);
        const float* head = (Values(grads.of_outputs[0]) + at).read(n, heads);
        MXAMP_EACH(i, n) grad[i] = head[i] * slope(x[i]);
        to.write(grad, n);
      });
    });
  }

#define MXAMP_OF_X(result) [=](float x) __attribute__((always_inline)) { return result; }
  // Calls `use(the function, its derivative)`.
  template <class Use>
  void with_function(const Use& use) const {
    const float by = scale;
    if (function == "gelu") {
      use(MXAMP_OF_X(x * standard_normal(x).cumulative),
          MXAMP_OF_X(standard_normal(x).cumulative + x * standard_normal(x).density));
    } else if (function == "relu") {
      use(MXAMP_OF_X(rectified(x)), MXAMP_OF_X(x > 0.f ? 1.f : rectified(x)));
    } else {
      require(function == "scale", "there is no such function");
      use(MXAMP_OF_X(x * by), MXAMP_OF_X(by));
    }
  }
#undef MXAMP_OF_X

  const std::string function;
  const float scale;
  int64_t size;
};
