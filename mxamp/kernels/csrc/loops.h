// The single-threaded loops over a run of values, as one table for each instruction set.
#ifndef MXAMP_LOOPS_H_
#define MXAMP_LOOPS_H_

#include <stdint.h>

#define MXAMP_EXPORT extern "C" __attribute__((visibility("default")))

// MXNet's type codes.
enum Dtype { kFloat32, kFloat64, kFloat16, kInt32 = 4, kInt64 = 6, kBool, kBfloat16 = 12 };

static inline int64_t item_size(int dtype) {
  if (dtype == kFloat64 || dtype == kInt64) return 8;
  return dtype == kFloat32 || dtype == kInt32 ? 4 : dtype == kBool ? 1 : 2;
}

// A tensor's arrays, and where a run starts in them. The two places differ for a sparse gradient.
struct UpdateRun {
  const void* grad;
  void* weight;
  float* master;  // null for a float32 weight
  float* const* states;
  int64_t in_grad, in_weight;
};

struct Squares { double weight, direction; };

struct RuleLoops {
  const char* name;
  const char* hyperparameters;  // their names, with commas between
  int n_hyperparameters, n_states;
  // Returns whether it left a float16 weight infinite or NaN.
  bool (*update)(int dtype, const UpdateRun& run, int64_t n, const float* hyperparameters);
  // Null, but for a rule that adapts its hyperparameters to the norms of each whole tensor.
  Squares (*measure)(int dtype, const UpdateRun& run, int64_t n, const float* hyperparameters);
  void (*adapt)(float* hyperparameters, Squares squares);
};

struct Loops {
  const char* name;
  bool (*all_finite)(const void* values, int dtype, int64_t n);
  double (*sum_of_squares)(const void* values, int dtype, int64_t n);
  // Reads `from`, rounds to `via`, writes `to`; `from` and `to` are each float32 or `via`.
  void (*convert)(const void* in, int from, int via, void* out, int to, int64_t n);
  const RuleLoops* (*find_rule)(const char* name);  // null if there is none
};

extern const Loops kScalarLoops;
extern const Loops kAvx2Loops;
const Loops& loops();

// Values that one thread takes at a time. Fixed, so that sums do not depend on the thread count.
static const int64_t kBlock = 1 << 16;

#endif  // MXAMP_LOOPS_H_
