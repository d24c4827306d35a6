// The optimizers' rules for one element, shared by the scalar, AVX2 and CUDA kernels.
// V is float, or a vector of floats whose root() and clamp() the including file has defined.
// NVRTC compiles this text too, so it includes nothing.
#ifndef MXAMP_RULES_H_
#define MXAMP_RULES_H_

#ifdef __CUDACC__
#define MXAMP_INLINE __device__ __forceinline__
#define MXAMP_SQRT sqrtf
#else
#define MXAMP_INLINE inline __attribute__((always_inline))
#define MXAMP_SQRT __builtin_sqrtf
#endif

static MXAMP_INLINE float root(float x) { return MXAMP_SQRT(x); }
static MXAMP_INLINE float clamp(float x, float limit) {
  return x > limit ? limit : x < -limit ? -limit : x;
}

struct Coefficients {
  float lr, wd;
  float rescale;  // undoes the loss scale, divides by the batch size, clips by norm
  float clip;     // infinity for none
  // Adagrad: epsilon inside and outside the root. SGD: momentum. Adam: beta1, beta2, epsilon.
  float a, b, c;
};

struct AdagradRule {
  static const int kStates = 1;
  template <typename V>
  static MXAMP_INLINE V step(V w, V g, V& history, V&, const Coefficients& k) {
    g = clamp(g * k.rescale, k.clip);
    history = history + g * g;
    return w - (g / (root(history + k.a) + k.b) + w * k.wd) * k.lr;
  }
};

struct SgdRule {
  static const int kStates = 0;
  template <typename V>
  static MXAMP_INLINE V step(V w, V g, V&, V&, const Coefficients& k) {
    return w - (w * (k.lr * k.wd) + clamp(g * k.rescale, k.clip) * k.lr);
  }
};

struct MomentumRule {
  static const int kStates = 1;
  template <typename V>
  static MXAMP_INLINE V step(V w, V g, V& velocity, V&, const Coefficients& k) {
    velocity = velocity * k.a - w * (k.lr * k.wd) - clamp(g * k.rescale, k.clip) * k.lr;
    return w + velocity;
  }
};

// As in MXNet: weight decay joins the gradient before clipping, and lr holds the bias correction.
struct AdamRule {
  static const int kStates = 2;
  template <typename V>
  static MXAMP_INLINE V step(V w, V g, V& mean, V& variance, const Coefficients& k) {
    g = clamp(g * k.rescale + w * k.wd, k.clip);
    mean = mean * k.a + g * (1.f - k.a);
    variance = variance * k.b + g * (1.f - k.b) * g;
    return w - mean * k.lr / (root(variance) + k.c);
  }
};

#endif  // MXAMP_RULES_H_
