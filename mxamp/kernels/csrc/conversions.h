// The operators that only convert between dtypes, or look at their inputs. They keep no state.
#ifndef MXAMP_CONVERSIONS_H_
#define MXAMP_CONVERSIONS_H_

#include <algorithm>

#include "loops.h"
#include "threads.h"

// The gradient of each goes the opposite way, and is rounded in the same manner.
struct Conversion {
  const char* name;
  int from, via, to;
};
const Conversion kConversions[] = {
    {"_mxamp_round_float16", kFloat32, kFloat16, kFloat32},
    {"_mxamp_widen_float16", kFloat16, kFloat16, kFloat32},
    {"_mxamp_narrow_float16", kFloat32, kFloat16, kFloat16},
    {"_mxamp_round_bfloat16", kFloat32, kBfloat16, kFloat32},
    {"_mxamp_widen_bfloat16", kBfloat16, kBfloat16, kFloat32},
    {"_mxamp_narrow_bfloat16", kFloat32, kBfloat16, kBfloat16},
    // No conversion: how often each of its inputs has been written. Only this ABI tells that.
    {"_mxamp_versions", 0, 0, kInt64},
};
const int kConversionCount = sizeof(kConversions) / sizeof(Conversion);
const Conversion* const kVersions = &kConversions[kConversionCount - 1];

inline void convert(const void* in, int from, int via, void* out, int to, int64_t size) {
  // Between MXNet's operators, a team of another size is worth starting only for a large array.
#pragma omp parallel for schedule(static) if (size > kBlock) \
    num_threads(size > 16 * kBlock ? own_threads() : mxnet_threads())
  for (int64_t at = 0; at < size; at += kBlock) {
    loops().convert(static_cast<const char*>(in) + at * item_size(from), from, via,
                    static_cast<char*>(out) + at * item_size(to), to, std::min(kBlock, size - at));
  }
}

#endif  // MXAMP_CONVERSIONS_H_
