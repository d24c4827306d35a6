// Dropout in training mode: (data).
struct Op : Operator {
  explicit Op(const Attributes& attrs) : mask(attrs.number("p")) {}

  Shapes shapes(Shapes& in) override {
    require(mask.drops(), "the rate must be above 0");
    size = product_of(in[0]);
    return {in[0]};
  }

  bool reads_input(int, const std::string&) const override { return false; }
  bool is_cheap() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    mask.draw(size, generators);
    mask.apply(in[0], out[0], size);
  }

  void backward(const Tensors&, const Tensors&, const Gradients& grads) override {
    if (grads.of_inputs[0].data) mask.apply(grads.of_outputs[0], grads.of_inputs[0], size);
  }

  DropoutMask mask;
  int64_t size;
};
