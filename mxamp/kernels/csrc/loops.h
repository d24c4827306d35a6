// The single-threaded loops over a run of values, as one table for each instruction set.
#ifndef MXAMP_LOOPS_H_
#define MXAMP_LOOPS_H_

#include <stdint.h>

#define MXAMP_EXPORT extern "C" __attribute__((visibility("default")))

struct Coefficients;

// MXNet's type codes.
enum Dtype { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBfloat16 = 12 };
enum Rule { kAdagrad = 0, kSgd = 1, kMomentum = 2, kAdam = 3 };

static inline int64_t item_size(int dtype) {
  return dtype == kFloat64 ? 8 : dtype == kFloat32 ? 4 : 2;
}

struct UpdateRun {
  const void* grad;
  void* weight;
  float* master;  // null for a float32 weight
  float* state[2];
};

struct Loops {
  const char* name;
  bool (*all_finite)(const void* values, int dtype, int64_t n);
  double (*sum_of_squares)(const void* values, int dtype, int64_t n);
  // Reads `from`, rounds to `via`, writes `to`; `from` and `to` are each float32 or `via`.
  void (*convert)(const void* in, int from, int via, void* out, int to, int64_t n);
  void (*update)(int rule, int dtype, const UpdateRun& run, int64_t n, const Coefficients& k);
};

extern const Loops kScalarLoops;
extern const Loops kAvx2Loops;
const Loops& loops();

// Values that one thread takes at a time. Fixed, so that sums do not depend on the thread count.
static const int64_t kBlock = 1 << 16;

#endif  // MXAMP_LOOPS_H_
