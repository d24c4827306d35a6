// The loops, written once over a Lanes type. Include after that type's root() and clamp().
#ifndef MXAMP_LOOPS_GENERIC_H_
#define MXAMP_LOOPS_GENERIC_H_

#include "loops.h"
#include "rules.h"
#include "scalar_lanes.h"

namespace {

const int64_t kPrefetchDistance = 512;  // values

// Calls body(Lanes, index) over n values, and body(ScalarLanes, index) over what is left.
template <typename Lanes, typename Body>
MXAMP_INLINE void sweep(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + Lanes::kWidth <= n; i += Lanes::kWidth) body(Lanes(), i);
  for (; i < n; ++i) body(ScalarLanes(), i);
}

// Infinities and NaNs, and nothing else, have every exponent bit set.
template <typename Bits>
bool no_full_exponent(const void* values, int64_t n, Bits exponent) {
  const Bits* bits = static_cast<const Bits*>(values);
  Bits largest = 0;
  const auto take = [&](int64_t i) {
    const Bits masked = bits[i] & exponent;
    largest = masked > largest ? masked : largest;
  };
  // One stream of reads leaves the memory system idle part of the time; four do not.
  const int64_t quarter = n / 4;
  for (int64_t i = 0; i < quarter; ++i) {
    take(i), take(i + quarter), take(i + 2 * quarter), take(i + 3 * quarter);
  }
  for (int64_t i = 4 * quarter; i < n; ++i) take(i);
  return largest != exponent;
}

bool all_finite(const void* values, int dtype, int64_t n) {
  switch (dtype) {
    case kFloat16: return no_full_exponent<uint16_t>(values, n, 0x7c00);
    case kBfloat16: return no_full_exponent<uint16_t>(values, n, 0x7f80);
    case kFloat32: return no_full_exponent<uint32_t>(values, n, 0x7f800000);
    default: return no_full_exponent<uint64_t>(values, n, 0x7ff0000000000000);
  }
}

template <typename Lanes, typename T>
double sum_of_squares_of(const T* values, int64_t n) {
  typename Lanes::Sum body;
  ScalarLanes::Sum tail;
  int64_t i = 0;
  for (; i + Lanes::kWidth <= n; i += Lanes::kWidth) body.add_square(Lanes::load(values + i));
  for (; i < n; ++i) tail.add_square(ScalarLanes::load(values + i));
  return body.total() + tail.total();
}

template <typename Lanes>
double sum_of_squares(const void* values, int dtype, int64_t n) {
  switch (dtype) {
    case kFloat16: return sum_of_squares_of<Lanes>(static_cast<const Half*>(values), n);
    case kBfloat16: return sum_of_squares_of<Lanes>(static_cast<const Brain*>(values), n);
    case kFloat32: return sum_of_squares_of<Lanes>(static_cast<const float*>(values), n);
  }
  const double* wide = static_cast<const double*>(values);
  double sum = 0;
  for (int64_t i = 0; i < n; ++i) sum += wide[i] * wide[i];
  return sum;
}

template <typename Lanes, typename From, typename To>
void copy_as(const void* in, void* out, int64_t n) {
  sweep<Lanes>(n, [=](auto lanes, int64_t i) {
    lanes.store(static_cast<To*>(out) + i, lanes.load(static_cast<const From*>(in) + i));
  });
}

template <typename Lanes, typename Low>
void convert_via(const void* in, int from, void* out, int to, int64_t n) {
  if (from != kFloat32) return copy_as<Lanes, Low, float>(in, out, n);
  if (to != kFloat32) return copy_as<Lanes, float, Low>(in, out, n);
  sweep<Lanes>(n, [=](auto lanes, int64_t i) {
    const auto x = lanes.load(static_cast<const float*>(in) + i);
    lanes.store(static_cast<float*>(out) + i, lanes.rounded(x, static_cast<Low*>(nullptr)));
  });
}

template <typename Lanes>
void convert(const void* in, int from, int via, void* out, int to, int64_t n) {
  if (via == kFloat16) return convert_via<Lanes, Half>(in, from, out, to, n);
  convert_via<Lanes, Brain>(in, from, out, to, n);
}

template <typename Lanes, typename R, typename T>
void update_run(const UpdateRun run, int64_t n, const Coefficients k) {
  constexpr bool kHasMaster = sizeof(T) < sizeof(float);
  const T* grad = static_cast<const T*>(run.grad);
  T* weight = static_cast<T*>(run.weight);
  sweep<Lanes>(n, [=](auto lanes, int64_t i) __attribute__((always_inline)) {
    // The hardware's prefetcher stops at each page's end, and here are up to five streams.
    const int64_t ahead = i + kPrefetchDistance;
    if (i % 16 == 0 && ahead < n) {
      __builtin_prefetch(grad + ahead);
      __builtin_prefetch(weight + ahead);
      if (kHasMaster) __builtin_prefetch(run.master + ahead);
      for (int s = 0; s < R::kStates; ++s) __builtin_prefetch(run.state[s] + ahead);
    }
    auto w = lanes.load(weight + i);
    if (kHasMaster) {
      // A weight that is no longer its master's rounding was set by the user, and wins.
      const auto master = lanes.load(run.master + i);
      w = lanes.if_equal(lanes.rounded(master, weight), w, master, w);
    }
    decltype(w) first{}, second{};
    if (R::kStates > 0) first = lanes.load(run.state[0] + i);
    if (R::kStates > 1) second = lanes.load(run.state[1] + i);
    w = R::step(w, lanes.load(grad + i), first, second, k);
    if (R::kStates > 0) lanes.store(run.state[0] + i, first);
    if (R::kStates > 1) lanes.store(run.state[1] + i, second);
    if (kHasMaster) lanes.store(run.master + i, w);
    lanes.store(weight + i, w);
  });
}

template <typename Lanes, typename R>
void update_by(int dtype, const UpdateRun& run, int64_t n, const Coefficients& k) {
  switch (dtype) {
    case kFloat16: return update_run<Lanes, R, Half>(run, n, k);
    case kBfloat16: return update_run<Lanes, R, Brain>(run, n, k);
    default: return update_run<Lanes, R, float>(run, n, k);
  }
}

template <typename Lanes>
void update(int rule, int dtype, const UpdateRun& run, int64_t n, const Coefficients& k) {
  switch (rule) {
    case kAdagrad: return update_by<Lanes, AdagradRule>(dtype, run, n, k);
    case kSgd: return update_by<Lanes, SgdRule>(dtype, run, n, k);
    case kMomentum: return update_by<Lanes, MomentumRule>(dtype, run, n, k);
    default: return update_by<Lanes, AdamRule>(dtype, run, n, k);
  }
}

template <typename Lanes>
constexpr Loops make_loops(const char* name) {
  return {name, all_finite, sum_of_squares<Lanes>, convert<Lanes>, update<Lanes>};
}

}  // namespace

#endif  // MXAMP_LOOPS_GENERIC_H_
