// Matrix products of operands in either dtype.

// Dense matrices, one after another, each read as it is stored or transposed.
struct Matrices {
  Values values;
  bool is_transposed;
  Matrices transposed() const { return {values, !is_transposed}; }
};

Matrices plain(Values values) { return {values, false}; }
Matrices transposed(Values values) { return {values, true}; }

struct Extents {
  int64_t batch, m, n, k;
};

void check(const char* error) {
  if (error) throw std::runtime_error(std::string("oneDNN: ") + error);
}

// A product whose operands have one dtype. On a CPU for which oneDNN has no bfloat16 kernel they
// are widened first, which gives the same numbers.
class Product {
 public:
  Product(Extents e, Matrices a, Matrices b, int result_type, bool has_bias, bool packs_b = false)
      : form_{e.batch,
              e.m,
              e.n,
              e.k,
              a.is_transposed,
              b.is_transposed,
              b.values.dtype,
              result_type,
              has_bias,
              packs_b,
              threads_for(e.batch * e.m * e.n * e.k / 32)} {
    require(products() != nullptr, "it needs oneDNN, which is not installed");
    if (is_empty()) return;
    const TeamSize team(form_.threads);
    if (!products()->supports(form_)) form_.operand_type = form_.result_type = kFloat32;
    require(products()->supports(form_), "oneDNN has no kernel for this product");
    b_ = converted(b.values, e.batch * e.k * e.n, form_.operand_type);
    if (packs_b) {
      const Buffer packed(products()->packed_bytes(form_) / sizeof(float) + 1);
      check(products()->pack(form_, b_.data, packed.data));
      b_ = packed;
    }
  }

  void operator()(Values a, Values c, const float* bias = nullptr) const {
    const int64_t size = form_.batch * form_.m * form_.n;
    if (is_empty()) return fill_zeros(c, size);
    const Buffer left = converted(a, form_.batch * form_.m * form_.k, form_.operand_type);
    const Buffer wide = c.dtype == form_.result_type ? Buffer() : Buffer(size);
    {
      const TeamSize team(form_.threads);
      check(products()->multiply(form_, left.data, b_.data, bias, wide ? wide.data : c.data));
    }
    if (wide) copy(wide, c, size);
  }

 private:
  bool is_empty() const { return form_.batch * form_.m * form_.n * form_.k == 0; }

  ProductForm form_;
  Buffer b_;
};

// c = a b + bias, unless `c` is a gradient that nothing needs. `a` and `b` have one dtype.
void multiply(Extents e, Matrices a, Matrices b, Values c, const float* bias = nullptr) {
  if (c) Product(e, a, b, c.dtype, bias != nullptr)(a.values, c, bias);
}

// c = scale a b, where `c` may be stored transposed.
void multiply_scaled(Extents e, Matrices a, Matrices b, Matrices c, float scale) {
  if (c.is_transposed) {
    return multiply_scaled({e.batch, e.n, e.m, e.k}, b.transposed(), a.transposed(), c.transposed(),
                           scale);
  }
  if (scale == 1.f || !c.values) return multiply(e, a, b, c.values);
  const int64_t size = e.batch * e.m * e.n;
  const Buffer sums =
      c.values.dtype == kFloat32 ? converted(c.values, size, kFloat32) : Buffer(size);
  multiply(e, a, b, sums);
  each_run(size, [&](int64_t at, int64_t n) {
    float* run = sums.floats() + at;
    MXAMP_EACH(i, n) run[i] *= scale;
    (c.values + at).write(run, n);
  });
}

// The gradients of c = scale a b, each stored as its operand is.
void multiply_backward(Extents e, Matrices a, Matrices b, Values c_grad, Values a_grad,
                       Values b_grad, float scale = 1.f) {
  multiply_scaled({e.batch, e.m, e.k, e.n}, plain(c_grad), b.transposed(),
                  {a_grad, a.is_transposed}, scale);
  multiply_scaled({e.batch, e.k, e.n, e.m}, a.transposed(), plain(c_grad),
                  {b_grad, b.is_transposed}, scale);
}

Buffer converted(const Tensor& tensor, int dtype) {
  return converted(tensor, product_of(tensor.shape), dtype);
}
