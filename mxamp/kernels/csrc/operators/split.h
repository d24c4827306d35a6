// SliceChannel: (data), cut along `axis` into `num_outputs` equal parts.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : axis(attrs.integer("axis")),
        parts(std::max<int64_t>(attrs.integer("num_outputs"), 1)),
        squeezes(attrs.integer("squeeze")) {}

  Shapes shapes(Shapes& in) override {
    Shape out = in[0];
    require(axis < out.size() && out[axis] % parts == 0, "the parts do not divide the axis");
    out[axis] /= parts;
    shape = {product_of(out, 0, axis), product_of(out, axis)};
    require(!squeezes || out[axis] == 1, "only an axis of size 1 can be squeezed");
    if (squeezes) out.erase(out.begin() + axis);
    return Shapes(parts, out);
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    for (int64_t i = 0; i < parts; ++i)
      copy_strided(shape, place(in[0], i), {out[i], {shape[1], 1}});
  }

  void backward(const Tensors&, const Tensors&, const Gradients& grads) override {
    for (int64_t i = 0; i < parts && grads.of_inputs[0].data; ++i) {
      copy_strided(shape, {grads.of_outputs[i], {shape[1], 1}}, place(grads.of_inputs[0], i));
    }
  }

  Strided place(Values whole, int64_t part) const {
    return {whole + part * shape[1], {parts * shape[1], 1}};
  }

  const size_t axis;
  const int64_t parts;
  const bool squeezes;
  Shape shape;  // of a part, as a matrix
};
