// Functions of one value without branches or calls, so that loops over them vectorise.
// Each is right to a few units of float32's last place, and gives NaN for NaN.

// ln 2 in two parts, of which the first times a small integer is exact.
const float kLogTwo = 0.693359375f, kLogTwoRest = -2.12194440e-4f;

// e^x is `fraction` times a power of two, whose exponent is in the low bits of `power`.
struct Exponential {
  float fraction;
  uint32_t power;
};

MXAMP_INLINE Exponential split_exponential(float x) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const float shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  const float r = x - n * kLogTwo - n * kLogTwoRest;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  return {1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail))), bits_of(shifted)};
}

// For x from -87 to 88, where the result is a normal number.
MXAMP_INLINE float moderate_exponential(float x) {
  const Exponential parts = split_exponential(x);
  return parts.fraction * from_bits((parts.power + 127) << 23);
}

MXAMP_INLINE float exponential(float x) {
  // An underflow takes some CPUs a hundred cycles, so a masked score must not compute one.
  const bool vanishes = x < -104.f;
  const Exponential parts = split_exponential(vanishes ? 0.f : 89.f < x ? 89.f : x);
  // The power of two comes in two factors, since it may lie outside the normal numbers.
  const uint32_t both = parts.power + 2 * 127, half = both >> 1;
  return vanishes ? 0.f : parts.fraction * from_bits(half << 23) * from_bits((both - half) << 23);
}

MXAMP_INLINE float exponential_minus_one(float x) {
  const float tail = 1.f / 120 + x * (1.f / 720 + x * (1.f / 5040 + x * (1.f / 40320)));
  const float series = x + x * x * (0.5f + x * (1.f / 6 + x * (1.f / 24 + x * tail)));
  return fabsf(x) < 0.5f ? series : exponential(x) - 1.f;
}

// x is 2^power times a fraction between the root of a half and the root of two.
struct Logarithm {
  float fraction, power;
};

MXAMP_INLINE Logarithm split_logarithm(float x) {
  const uint32_t root = 0x3f3504f3, bits = bits_of(x < FLT_MIN ? x * 8388608.f : x) - root;
  return {from_bits((bits & 0x7fffff) + root),
          float(int32_t(bits) >> 23) - (x < FLT_MIN ? 23.f : 0.f)};
}

MXAMP_INLINE float logarithm(float x) {
  const Logarithm parts = split_logarithm(x);
  const float n = parts.power, s = (parts.fraction - 1.f) / (parts.fraction + 1.f), z = s * s;
  const float series = s * (2.f + z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9)))));
  const float result = n * kLogTwo + (series + n * kLogTwoRest);
  return x > 0.f ? (x < INFINITY ? result : x) : x == 0.f ? -INFINITY : NAN;
}

MXAMP_INLINE float logarithm_of_one_plus(float x) {
  // The quotient makes up for the digits that the sum has lost.
  const float sum = 1.f + x, result = logarithm(sum) * (x / (sum - 1.f));
  return sum == 1.f || sum == INFINITY ? x : result;
}

MXAMP_INLINE float sigmoid(float x) { return 1.f / (1.f + exponential(-x)); }

MXAMP_INLINE float hyperbolic_tangent(float x) {
  // Near 0 the quotient would cancel, so the series is used there.
  const float s = x * x;
  const float series =
      x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  const float growth = moderate_exponential(2.f * (10.f < fabsf(x) ? 10.f : fabsf(x)));
  return s < 0.09f ? series : copysignf(1.f - 2.f / (growth + 1.f), x);
}

MXAMP_INLINE float rectified(float x) { return x <= 0.f ? 0.f : x; }

// Away from 0 by formula 7.1.26 of Abramowitz and Stegun, whose absolute error is 1.5e-7.
MXAMP_INLINE float error_function(float x) {
  const float s = x * x, t = 1.f / (1.f + 0.3275911f * fabsf(x));
  const float tail = -1.f / 42 + s * (1.f / 216 + s * (-1.f / 1320));
  const float series = 1.12837917f * x * (1.f + s * (-1.f / 3 + s * (0.1f + s * tail)));
  const float terms =
      0.254829592f +
      t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float bell = moderate_exponential(25.f < s ? -25.f : -s);
  return s < 0.25f ? series : copysignf(1.f - t * terms * bell, x);
}

// For a finite base that is positive or +0, and a finite exponent.
MXAMP_INLINE float power(float base, float exponent) {
  // The exponent magnifies the logarithm's error, so that is found in float64.
  const Logarithm parts = split_logarithm(base);
  const double s = (parts.fraction - 1.) / (parts.fraction + 1.), z = s * s;
  const double tail = 2. / 7 + z * (2. / 9 + z * (2. / 11 + z * (2. / 13)));
  const double series = s * (2 + z * (2. / 3 + z * (2. / 5 + z * tail)));
  const double t = exponent * (parts.power * 0.6931471805599453 + series);
  const float head = float(t), rest = fabsf(head) < 200.f ? float(t - head) : 0.f;
  const float of_zero = exponent > 0.f ? 0.f : exponent < 0.f ? INFINITY : 1.f;
  return base == 0.f ? of_zero : exponential(head) * (1.f + rest);
}

MXAMP_INLINE float arctangent(float x) {
  // Turning by 0, 45 or 90 degrees leaves a tangent below that of 22.5 degrees.
  const float a = fabsf(x);
  const bool is_steep = a > 2.41421356f, is_flat = a < 0.41421356f;
  const float t = (is_flat    ? a
                   : is_steep ? -1.f
                              : a - 1.f) /
                  (is_flat    ? 1.f
                   : is_steep ? a
                              : a + 1.f);
  const float s = t * t, far = 1.f / 13 + s * (-1.f / 15 + s * (1.f / 17 + s * (-1.f / 19)));
  const float near = 1.f / 5 + s * (-1.f / 7 + s * (1.f / 9 + s * (-1.f / 11 + s * far)));
  const float turn = is_flat ? 0.f : is_steep ? 1.57079633f : 0.78539816f;
  return copysignf(turn + (t + t * s * (-1.f / 3 + s * near)), x);
}

const float kLargestAngle = 1e6f;

// The sine of `x` plus so many quarter turns, for angles up to kLargestAngle.
MXAMP_INLINE float sine(float x, int quarters) {
  const float shifted = x * 0.636619772f + 12582912.f;
  const double n = shifted - 12582912.f;
  const float r = x - n * 1.5707963267341256 - n * 6.077100506506192e-11, s = r * r;
  const float odd = r + r * s * (-1.f / 6 + s * (1.f / 120 + s * (-1.f / 5040 + s / 362880)));
  const float tail = -1.f / 720 + s * (1.f / 40320 + s * (-1.f / 3628800));
  const float even = 1.f + s * (-0.5f + s * (1.f / 24 + s * tail));
  const uint32_t quadrant = bits_of(shifted) + quarters;
  return from_bits(bits_of(quadrant & 1 ? even : odd) ^ (quadrant & 2) << 30);
}
