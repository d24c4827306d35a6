// Functions of one value without branches or calls, so that loops over them vectorise.
// Each is right to a few units of float32's last place, and gives NaN for NaN.

// Results below float32's smallest normal number are 0.
MXAMP_INLINE float exponential(float x) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const float shifted = x * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  // ln 2 in two parts, of which the first times `n` is exact.
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail)));
  const float result = series * from_bits((bits_of(shifted) + 127) << 23);
  return x < -87.f ? 0.f : x > 88.f ? INFINITY : result;
}

MXAMP_INLINE float sigmoid(float x) { return 1.f / (1.f + exponential(-x)); }

MXAMP_INLINE float hyperbolic_tangent(float x) {
  // Near 0 the quotient would cancel, so the series is used there.
  const float s = x * x;
  const float series =
      x + x * s * (-1.f / 3 + s * (2.f / 15 + s * (-17.f / 315 + s * (62.f / 2835))));
  return s < 0.09f ? series : 1.f - 2.f / (exponential(2.f * x) + 1.f);
}

MXAMP_INLINE float rectified(float x) { return x <= 0.f ? 0.f : x; }

struct Normal {
  float cumulative, density;
};

// By formula 7.1.26 of Abramowitz and Stegun, whose absolute error is below 1e-7 here.
MXAMP_INLINE Normal standard_normal(float x) {
  const float bell = exponential(-0.5f * x * x), t = 1.f / (1.f + 0.231641888f * fabsf(x));
  const float terms =
      0.254829592f +
      t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = 0.5f * t * terms * bell;
  return {x < 0.f ? tail : 1.f - tail, 0.398942280f * bell};
}
