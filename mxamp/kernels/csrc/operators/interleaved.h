// MXNet's four interleaved attention products. Their projections are laid out as
// (length, batch, heads * parts * depth), where the parts are query, key and value, or fewer.
//
//   scores, of self-attention:    (projections)              parts = 3
//   scores, of cross-attention:   (queries, keys and values) parts = 2
//   context:                      (projections, weights)     parts = 3 or 2
struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : heads(attrs.integer("heads")),
        parts(attrs.integer("parts")),
        makes_scores(attrs.text("result") == "scores"),
        type(attrs.dtype("product_type")) {}

  Shapes shapes(Shapes& in) override {
    require(in.front().size() == 3 && in.back().size() == 3, "the inputs must have three axes");
    const Shape& keys = makes_scores ? in.back() : in.front();
    require(heads > 0 && keys[2] % (heads * parts) == 0, "the heads do not divide the width");
    batch = keys[1] * heads, depth = keys[2] / (heads * parts), n_keys = keys[0];
    n_queries = makes_scores ? in[0][0] : in[1][1];
    const Shape scores = {batch, n_queries, n_keys}, queries = {n_queries, keys[1], heads * depth};
    require(in.size() == 1 || (makes_scores ? in[0] == queries : in[1] == scores),
            "the inputs do not fit each other");
    return {makes_scores ? scores : queries};
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    if (makes_scores) {
      const Buffer q = by_head(in[0], query()), k = by_head(in.back(), key());
      return multiply_scaled(score_extents(), plain(q), transposed(k), plain(out[0]), scale());
    }
    const Buffer context(batch * n_queries * depth, out[0].dtype);
    multiply(context_extents(), plain(converted(in[1], type)), plain(by_head(in[0], value())),
             context);
    interleave(context, out[0], {n_queries, 0, 1});
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    const Tensor& keys_grad = makes_scores ? grads.of_inputs.back() : grads.of_inputs.front();
    // The parts that this product does not read get a gradient of zero.
    if (keys_grad.data) fill_zeros(keys_grad, product_of(keys_grad.shape));
    const Buffer part_grad = keys_grad.data ? Buffer(batch * n_keys * depth) : Buffer();
    if (makes_scores) {
      const Buffer q = by_head(in[0], query()), k = by_head(in.back(), key());
      const Buffer q_grad = grads.of_inputs[0].data ? Buffer(batch * n_queries * depth) : Buffer();
      multiply_backward(score_extents(), plain(q), transposed(k),
                        converted(grads.of_outputs[0], type), q_grad, part_grad, scale());
      interleave(q_grad, grads.of_inputs[0], query());
    } else {
      multiply_backward(
          context_extents(), plain(converted(in[1], type)), plain(by_head(in[0], value())),
          by_head(grads.of_outputs[0], {n_queries, 0, 1}), grads.of_inputs[1], part_grad);
    }
    interleave(part_grad, keys_grad, makes_scores ? key() : value());
  }

  struct Part {
    int64_t length, index, among;
  };
  Part query() const { return {n_queries, 0, parts == 3 ? 3 : 1}; }
  Part key() const { return {n_keys, parts - 2, parts}; }
  Part value() const { return {n_keys, parts - 1, parts}; }

  Extents score_extents() const { return {batch, n_queries, n_keys, depth}; }
  Extents context_extents() const { return {batch, n_queries, depth, n_keys}; }
  float scale() const { return 1 / sqrt(double(depth)); }

  Strided place(Values all, Part part) const {
    return {all + part.index * depth, {part.among * depth, batch * part.among * depth, 1}};
  }

  // One part as dense (batch * heads, length, depth) matrices.
  Buffer by_head(Values all, Part part) const {
    const Shape shape = {batch, part.length, depth};
    const Buffer dense(product_of(shape), type);
    copy_strided(shape, place(all, part), {dense, dense_strides(shape)});
    return dense;
  }

  void interleave(Values dense, Values all, Part part) const {
    const Shape shape = {batch, part.length, depth};
    if (all) copy_strided(shape, {dense, dense_strides(shape)}, place(all, part));
  }

  const int64_t heads, parts;
  const bool makes_scores;
  const int type;
  int64_t batch, depth, n_queries, n_keys;
};
