// An operator whose one result is given `copies` more times, so that each user can have its own.
// MXNet would add the users' bfloat16 gradients one value at a time, and cut off each sum's digits.
class WithCopies : public Operator {
 public:
  WithCopies(Operator* op, int64_t copies) : op_(op), copies_(copies) {}

  Shapes shapes(Shapes& in) override { return Shapes(1 + copies_, op_->shapes(in)[0]); }
  bool completes(int input, int inputs) const override { return op_->completes(input, inputs); }
  bool takes(int input, int dtype) const override { return op_->takes(input, dtype); }

  void forward(const Tensors& in, const Tensors& out, Generators generators) override {
    op_->forward(in, {out[0]}, generators);
    each_run(product_of(out[0].shape), [&](int64_t at, int64_t n) {
      for (size_t i = 1; i < out.size(); ++i) copy_run(Values(out[0]) + at, Values(out[i]) + at, n);
    });
  }

  void backward(const Tensors& in, const Tensors& out, const Gradients& grads) override {
    const Tensors& heads = grads.of_outputs;
    const Buffer total(product_of(out[0].shape), out[0].dtype);
    each_run(product_of(out[0].shape), [&](int64_t at, int64_t n) {
      float sum[kRun], scratch[kRun];
      copy_run(Values(heads[0]) + at, sum, n);
      for (size_t i = 1; i < heads.size(); ++i)
        add_to(sum, (Values(heads[i]) + at).read(n, scratch), n);
      (total + at).write(sum, n);
    });
    op_->backward(in, {out[0]}, {{{total.data, total.dtype, out[0].shape}}, grads.of_inputs});
  }

 private:
  const std::unique_ptr<Operator> op_;
  const int64_t copies_;
};
