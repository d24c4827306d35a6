// The pointwise primitives of fused programs, each as one vectorised loop over a tile.
// compiler/programs/gradients.py has their derivatives. The result may be an operand's register.

using Loop = void (*)(float* y, const float* const* operands, int64_t n);

struct Primitive {
  const char* name;
  int operands;
  Loop loop;
};

#define MXAMP_PRIMITIVE(name, count, formula)                                       \
  {name, count, [](float* y, const float* const* operands, int64_t n) {             \
     const float *as = operands[0], *bs = operands[1], *cs = operands[2];           \
     MXAMP_EACH(i, n) {                                                             \
       const float a = as[i], b = count > 1 ? bs[i] : a, c = count > 2 ? cs[i] : b; \
       y[i] = ((void)c, formula);                                                   \
     }                                                                              \
   }}

template <int quarters>
void sines(float* y, const float* const* operands, int64_t n) {
  const float* x = operands[0];
  int huge = 0;
  MXAMP_EACH(i, n, reduction(| : huge)) huge |= fabsf(x[i]) > kLargestAngle;
  if (huge) {
    for (int64_t i = 0; i < n; ++i) y[i] = quarters ? cosf(x[i]) : sinf(x[i]);
  } else {
    MXAMP_EACH(i, n) y[i] = sine(x[i], quarters);
  }
}

void powers(float* y, const float* const* operands, int64_t n) {
  const float *base = operands[0], *exponent = operands[1];
  int odd = 0;
  MXAMP_EACH(i, n, reduction(| : odd))
  odd |= (bits_of(base[i]) >= bits_of(INFINITY)) | !(fabsf(exponent[i]) < INFINITY);
  if (odd) {
    for (int64_t i = 0; i < n; ++i) y[i] = powf(base[i], exponent[i]);
  } else {
    MXAMP_EACH(i, n) y[i] = power(base[i], exponent[i]);
  }
}

// A function and not a table, whose initialiser would run vector code on any CPU.
Primitive primitive_named(const std::string& name) {
  const Primitive all[] = {
      MXAMP_PRIMITIVE("add", 2, a + b),
      MXAMP_PRIMITIVE("subtract", 2, a - b),
      MXAMP_PRIMITIVE("multiply", 2, a * b),
      MXAMP_PRIMITIVE("divide", 2, a / b),
      MXAMP_PRIMITIVE("maximum", 2, a > b || a != a ? a : b),
      MXAMP_PRIMITIVE("minimum", 2, a < b || a != a ? a : b),
      MXAMP_PRIMITIVE("less", 2, a < b ? 1.f : 0.f),
      MXAMP_PRIMITIVE("less_equal", 2, a <= b ? 1.f : 0.f),
      MXAMP_PRIMITIVE("equal", 2, a == b ? 1.f : 0.f),
      MXAMP_PRIMITIVE("where", 3, a != 0.f ? b : c),
      MXAMP_PRIMITIVE("abs", 1, fabsf(a)),
      MXAMP_PRIMITIVE("floor", 1, floorf(a)),
      MXAMP_PRIMITIVE("sqrt", 1, sqrtf(a)),
      MXAMP_PRIMITIVE("exp", 1, exponential(a)),
      MXAMP_PRIMITIVE("expm1", 1, exponential_minus_one(a)),
      MXAMP_PRIMITIVE("log", 1, logarithm(a)),
      MXAMP_PRIMITIVE("log1p", 1, logarithm_of_one_plus(a)),
      MXAMP_PRIMITIVE("sigmoid", 1, sigmoid(a)),
      MXAMP_PRIMITIVE("tanh", 1, hyperbolic_tangent(a)),
      MXAMP_PRIMITIVE("erf", 1, error_function(a)),
      MXAMP_PRIMITIVE("arctan", 1, arctangent(a)),
      {"power", 2, powers},
      {"sin", 1, sines<0>},
      {"cos", 1, sines<1>},
  };
  for (const Primitive& each : all) {
    if (name == each.name) return each;
  }
  throw std::invalid_argument("there is no primitive named " + name);
}
#undef MXAMP_PRIMITIVE
