// attention.h on the projections of interleaved.h: (projections[, mask]) for self-attention, and
// (queries, keys and values[, mask]) for cross-attention.
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : layout(attrs), attention(attrs), sources(layout.parts == 3 ? 1 : 2) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() >= sources, "an input is missing");
    Shapes projections(in.begin(), in.begin() + sources);
    layout.shapes(projections);
    Shapes matrices = {shape_of(layout.query()), shape_of(layout.key()), shape_of(layout.value())};
    matrices.insert(matrices.end(), in.begin() + sources, in.end());
    attention.shapes(matrices), attention.score_scale = layout.scale();
    return {{layout.n_queries, in[0][1], layout.heads * layout.depth}};
  }

  bool takes(int input, int dtype) const override {
    return attention.takes(size_t(input) < sources ? 0 : 3, dtype);
  }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    Held held;
    const Tensor context = held.add(Buffer(product_of(out[0].shape), out[0].dtype));
    attention.forward(by_head(in, held), {context}, generators);
    layout.interleave(context, out[0], whole());
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    Held held;
    const Tensors& to = grads.of_inputs;
    Tensors terms;
    each_part([&](size_t source, Part part) {
      terms.push_back(held.add(to[source].data ? Buffer(product_of(shape_of(part))) : Buffer()));
    });
    terms.insert(terms.end(), to.begin() + sources, to.end());
    const Tensors heads = {held.add(layout.by_head(grads.of_outputs[0], whole()))};
    attention.backward(by_head(in, held), {}, {heads, terms});
    auto term = terms.begin();
    each_part([&](size_t source, Part part) { layout.interleave(*term++, to[source], part); });
  }

  using Part = interleaved_operator::Op::Part;

  struct Held : std::vector<Buffer> {
    Tensor add(const Buffer& buffer) {
      return push_back(buffer), Tensor{buffer.data, buffer.dtype};
    }
  };

  template <class Visit>
  void each_part(const Visit& visit) const {
    visit(0, layout.query()), visit(sources - 1, layout.key()), visit(sources - 1, layout.value());
  }

  Tensors by_head(const Tensors& in, Held& held) const {
    Tensors all;
    each_part([&](size_t i, Part part) { all.push_back(held.add(layout.by_head(in[i], part))); });
    all.insert(all.end(), in.begin() + sources, in.end());
    return all;
  }

  Part whole() const { return {layout.n_queries, 0, 1}; }
  Shape shape_of(Part part) const { return {layout.batch, part.length, layout.depth}; }

  interleaved_operator::Op layout;
  attention_operator::Op attention;
  const size_t sources;
};
