// The operators that only convert between dtypes, or look at their inputs. They keep no state.
#ifndef MXAMP_CONVERSIONS_H_
#define MXAMP_CONVERSIONS_H_

#include <string.h>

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
    // No conversion: a checksum of each of its inputs.
    {"_mxamp_checksums", 0, 0, kInt64},
};
const int kConversionCount = sizeof(kConversions) / sizeof(Conversion);
const Conversion* const kChecksums = &kConversions[kConversionCount - 1];

inline void convert(const void* in, int from, int via, void* out, int to, int64_t size) {
  // Between MXNet's operators, a team of another size is worth starting only for a large array.
#pragma omp parallel for schedule(static) if (size > kBlock) \
    num_threads(size > 16 * kBlock ? own_threads() : mxnet_threads())
  for (int64_t at = 0; at < size; at += kBlock) {
    loops().convert(static_cast<const char*>(in) + at * item_size(from), from, via,
                    static_cast<char*>(out) + at * item_size(to), to, std::min(kBlock, size - at));
  }
}

// Each term is one-to-one in its word, so the sum changes for certain if just one word does.
inline uint64_t checksum(const void* data, int64_t bytes) {
  const auto term = [data](int64_t index, int64_t size) {
    uint64_t word = 0;
    memcpy(&word, static_cast<const char*>(data) + 8 * index, size);
    word = (word + index * 0x9e3779b97f4a7c15) * 0xd6e8feb86659fd93;
    return word ^ word >> 32;
  };
  const int64_t words = bytes / 8;
  uint64_t sum = bytes % 8 ? term(words, bytes % 8) : 0;
#pragma omp parallel for schedule(static) reduction(+ : sum) if (words > 4 * kBlock) \
    num_threads(own_threads())
  for (int64_t i = 0; i < words; ++i) sum += term(i, 8);
  return sum;
}

#endif  // MXAMP_CONVERSIONS_H_
