// A residual or a bias: (whole, part), where `part` is broadcast to the shape of `whole`.
struct Op : Operator {
  explicit Op(const Attributes&) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() == 2, "it takes two operands");
    shape = in[0], size = product_of(shape), part_size = product_of(in[1]);
    strides = broadcast_strides(in[1], shape);
    Shape dense = dense_strides(shape);
    merge_axes(shape, dense, strides);
    runs_in_row = (shape.back() + kRun - 1) / kRun;
    runs = product_of(shape, 0, shape.size() - 1) * runs_in_row;
    return {in[0]};
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    in_parallel(runs, std::min(kRun, shape.back()), [&](int64_t run, int64_t end) {
      for (float scratch[kRun], terms[kRun]; run < end; ++run) {
        const Run r = find(run);
        const Values to = Values(out[0]) + r.at;
        const float* x = (Values(in[0]) + r.at).read(r.n, scratch);
        const float* term = (Values(in[1]) + r.in_part).read(is_repeated() ? 1 : r.n, terms);
        float *y = to.target(scratch), first = *term;
        if (is_repeated()) {
          MXAMP_EACH(i, r.n) y[i] = x[i] + first;
        } else {
          MXAMP_EACH(i, r.n) y[i] = x[i] + term[i];
        }
        to.write(y, r.n);
      }
    });
  }

  void backward(const Tensors&, const Tensors&, const Gradients& grads) override {
    const Values heads = grads.of_outputs[0], part_grad = grads.of_inputs[1];
    if (grads.of_inputs[0].data) copy(heads, grads.of_inputs[0], size);
    if (!part_grad) return;
    if (part_size == size) return copy(heads, part_grad, size);
    const int64_t work = std::min(kRun, shape.back());
    const Buffer sums =
        summed_over_rows(runs, work, part_size, [&](int64_t run, int64_t end, float* sum) {
          for (float scratch[kRun]; run < end; ++run) {
            const Run r = find(run);
            const float* head = (heads + r.at).read(r.n, scratch);
            if (is_repeated()) {
              float total = 0;
              MXAMP_EACH(i, r.n, reduction(+ : total)) total += head[i];
              sum[r.in_part] += total;
            } else {
              add_to(sum + r.in_part, head, r.n);
            }
          }
        });
    copy(sums, part_grad, part_size);
  }

  struct Run {
    int64_t at, in_part, n;
  };

  Run find(int64_t run) const {
    const int64_t row = run / runs_in_row, column = run % runs_in_row * kRun;
    const int64_t in_part =
        offset_of(row, shape, strides, shape.size() - 1) + column * strides.back();
    return {row * shape.back() + column, in_part, std::min(kRun, shape.back() - column)};
  }

  // Whether one value of the part is added to a whole row.
  bool is_repeated() const { return strides.back() == 0; }

  Shape shape, strides;
  int64_t size, part_size, runs, runs_in_row;
};
