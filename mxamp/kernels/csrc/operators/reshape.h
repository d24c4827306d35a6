// Reshape, with MXNet's codes in `shape`: (data). In a region its result is a view.
struct Op : Operator {
  enum { kSame = 0, kInferred = -1, kRest = -2, kMerged = -3, kSplit = -4 };

  explicit Op(const Attributes& attrs) : codes(attrs.integers("shape")) {}

  Shapes shapes(Shapes& in) override {
    const Shape& from = in[0];
    Shape out;
    size_t axis = 0;
    for (size_t i = 0; i < codes.size(); ++i) {
      if (codes[i] == kRest) {
        while (axis < from.size()) out.push_back(from[axis++]);
      } else if (codes[i] == kMerged) {
        out.push_back(from.at(axis) * from.at(axis + 1)), axis += 2;
      } else if (codes[i] == kSplit) {
        const Shape halves = completed({codes.at(i + 1), codes.at(i + 2)}, from.at(axis++));
        out.insert(out.end(), halves.begin(), halves.end()), i += 2;
      } else {
        out.push_back(codes[i] == kSame ? from.at(axis) : codes[i]), ++axis;
      }
    }
    return {completed(out, size = product_of(from))};
  }

  static Shape completed(Shape shape, int64_t size) {
    const auto open = std::find(shape.begin(), shape.end(), kInferred);
    if (open != shape.end()) *open = size / std::max<int64_t>(-product_of(shape), 1);
    require(product_of(shape) == size, "a reshape changes the number of values");
    return shape;
  }

  bool is_view() const override { return true; }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    copy(in[0], out[0], size);
  }

  void backward(const Tensors&, const Tensors&, const Gradients& grads) override {
    if (grads.of_inputs[0].data) copy(grads.of_outputs[0], grads.of_inputs[0], size);
  }

  const Shape codes;
  int64_t size;
};
