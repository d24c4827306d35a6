// Reading and writing runs of values in either dtype, and sharing a loop among threads.
//
// The loops are plain C++ that the compiler vectorises. An operator reads a run as float32, which
// costs nothing for a float32 tensor, and goes through a small scratch array for a bfloat16 one.

#define MXAMP_INLINE inline __attribute__((always_inline))
#define MXAMP_PRAGMA(text) _Pragma(#text)
// A loop whose rounds are independent, but for the reductions that are named.
#define MXAMP_EACH(i, n, ...) MXAMP_PRAGMA(omp simd __VA_ARGS__) for (int64_t i = 0; i < (n); ++i)

const int64_t kRun = 1024;  // values of a scratch array that stays in the first cache

MXAMP_INLINE uint32_t bits_of(float value) {
  union {
    float value;
    uint32_t bits;
  } both = {value};
  return both.bits;
}

MXAMP_INLINE float from_bits(uint32_t bits) {
  union {
    uint32_t bits;
    float value;
  } both = {bits};
  return both.value;
}

// To the nearest, and ties to even. A NaN keeps a set bit, so that it cannot become an infinity.
MXAMP_INLINE uint16_t to_bfloat16(float value) {
  const uint32_t bits = bits_of(value);
  return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

int64_t product_of(const Shape& shape, size_t begin = 0, size_t end = 1024) {
  int64_t size = 1;
  for (size_t axis = begin; axis < std::min(end, shape.size()); ++axis) size *= shape[axis];
  return size;
}

// A place in a tensor, from which values are counted.
struct Values {
  Values(void* data = nullptr, int dtype = kFloat32) : data(data), dtype(dtype) {}
  Values(const Tensor& tensor) : Values(tensor.data, tensor.dtype) {}
  explicit operator bool() const { return data != nullptr; }
  Values operator+(int64_t n) const {
    return {data ? static_cast<char*>(data) + n * item_size(dtype) : nullptr, dtype};
  }
  float* floats() const { return static_cast<float*>(data); }

  // The first `n` values as float32, in place or in `scratch`.
  const float* read(int64_t n, float* scratch) const {
    if (dtype == kFloat32) return floats();
    const uint16_t* from = static_cast<const uint16_t*>(data);
    MXAMP_EACH(i, n) scratch[i] = from_bits(uint32_t(from[i]) << 16);
    return scratch;
  }
  // Where to compute values that `write` is then given.
  float* target(float* scratch) const { return dtype == kFloat32 ? floats() : scratch; }
  void write(const float* values, int64_t n) const {
    uint16_t* to = static_cast<uint16_t*>(data);
    if (dtype != kFloat32) {
      MXAMP_EACH(i, n) to[i] = to_bfloat16(values[i]);
    } else if (values != data) {
      memcpy(data, values, n * sizeof(float));
    }
  }

  void* data;
  int dtype;
};

// Owned values, which start out undefined, or borrowed ones.
class Buffer : public Values {
 public:
  Buffer() = default;
  explicit Buffer(Values borrowed, std::shared_ptr<void> owner = nullptr)
      : Values(borrowed), owner_(std::move(owner)) {}
  // glibc does not reuse a block of posix_memalign for the next one of that size, so its heap
  // grows.
  explicit Buffer(int64_t size, int dtype = kFloat32)
      : Values(nullptr, dtype), owner_(malloc(size * item_size(dtype) + 64), free) {
    if (!owner_) throw std::bad_alloc();
    data = reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(owner_.get()) + 63) / 64 * 64);
  }

 private:
  std::shared_ptr<void> owner_;
};

// `work` counts values that take a few cycles each.
int threads_for(int64_t work) {
  if (work < (1 << 14) || is_in_team()) return 1;
  // Changing the size of OpenMP's team ends and starts threads, which only much work pays for.
  return work > (1 << 20) || mxnet_threads() == 1 ? own_threads() : mxnet_threads();
}

// Calls `body(begin, end)` for one range of the `count` items in each thread.
template <class Body>
void in_parallel(int64_t count, int64_t work_of_item, const Body& body) {
  const int64_t threads = std::min<int64_t>(threads_for(count * work_of_item), count);
  if (threads <= 1) return body(0, count);
  // A thread with no range still joins the team, whose size then stays the same.
#pragma omp parallel for schedule(static) num_threads(threads_for(count* work_of_item))
  for (int64_t part = 0; part < threads; ++part) {
    body(count * part / threads, count * (part + 1) / threads);
  }
}

// The same for a body that may throw, which would end the process from inside a team.
template <class Body>
void in_parallel_or_throw(int64_t count, int64_t work_of_item, const Body& body) {
  std::exception_ptr failure;
  in_parallel(count, work_of_item, [&](int64_t begin, int64_t end) {
    try {
      body(begin, end);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

// Calls `body(at, n)` for runs of at most kRun values that cover `size`.
template <class Body>
void each_run(int64_t size, const Body& body) {
  in_parallel((size + kRun - 1) / kRun, kRun, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) body(run * kRun, std::min(kRun, size - run * kRun));
  });
}

void copy_run(Values from, Values to, int64_t n) {
  if (from.dtype == to.dtype) {
    memcpy(to.data, from.data, n * item_size(to.dtype));
  } else if (to.dtype == kFloat32) {
    from.read(n, to.floats());
  } else {
    to.write(from.floats(), n);
  }
}

void copy(Values from, Values to, int64_t size) {
  each_run(size, [&](int64_t at, int64_t n) { copy_run(from + at, to + at, n); });
}

void fill_zeros(Values to, int64_t size) { memset(to.data, 0, size * item_size(to.dtype)); }

void add_to(float* sum, const float* terms, int64_t n) { MXAMP_EACH(i, n) sum[i] += terms[i]; }

// `values` in `dtype`. It owns a copy only if they were in the other one.
Buffer converted(Values values, int64_t size, int dtype) {
  if (!values || values.dtype == dtype) return Buffer(values);
  const Buffer result(size, dtype);
  copy(values, result, size);
  return result;
}

// Calls `body(begin, end, sums)` for ranges of rows, and returns the total of what it adds to the
// `width` sums. The ranges do not depend on the number of threads, so neither does the result.
template <class Body>
Buffer summed_over_rows(int64_t rows, int64_t work_of_row, int64_t width, const Body& body) {
  const int64_t worthwhile = rows * work_of_row / (16 * std::max(width, kRun));
  const int64_t parts = std::max<int64_t>(std::min({worthwhile, rows, int64_t(32)}), 1);
  const Buffer sums(parts * width);
  in_parallel(parts, rows * work_of_row / parts, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      fill_zeros(sums + part * width, width);
      body(rows * part / parts, rows * (part + 1) / parts, sums.floats() + part * width);
    }
  });
  for (int64_t part = 1; part < parts; ++part) {
    add_to(sums.floats(), sums.floats() + part * width, width);
  }
  return sums;
}

// The gradient of a bias.
void sum_rows(Values matrix, int64_t rows, int64_t width, Values total) {
  if (!total) return;
  const Buffer sums =
      summed_over_rows(rows, width, width, [&](int64_t row, int64_t end, float* sum) {
        std::vector<float> scratch(width);
        for (; row < end; ++row)
          add_to(sum, (matrix + row * width).read(width, scratch.data()), width);
      });
  total.write(sums.floats(), width);
}

// MXNet makes an operator anew for each call, so each text is read only once.
template <class Parsed>
const Parsed& parsed(const std::string& text) {
  // Never destroyed, since MXNet's threads may still be running when the process exits.
  static auto* const known = new std::map<std::string, Parsed>;
  static std::mutex mutex;
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = known->find(text);
  return (found != known->end() ? found : known->emplace(text, text).first)->second;
}
