// Dropout masks. They are the very masks that MXNet's Dropout would draw, and leave its generators
// in the same state, so a seeded run draws the same numbers with and without mxamp's operators.

// The fields of libstdc++'s std::mt19937, whose own code yields one number at a time.
struct Twister {
  static const int64_t kWords = 624, kShift = 397;
  uint64_t words[kWords];
  uint64_t next;

  MXAMP_INLINE void renew(int64_t word, int64_t following, int64_t shifted) {
    const uint64_t joined = (words[word] & 0x80000000) | (words[following] & 0x7fffffff);
    words[word] = words[shifted] ^ joined >> 1 ^ (-(joined & 1) & 0x9908b0df);
  }

  void twist() {
    const int64_t head = kWords - kShift;
    for (int64_t i = 0; i < head; ++i) renew(i, i + 1, i + kShift);
    for (int64_t i = head; i < kWords - 1; ++i) renew(i, i + 1, i - head);
    renew(kWords - 1, 0, kShift - 1);
    next = 0;
  }

  // For each of the next `count` numbers, whether it is below `limit`.
  void draw(uint8_t* __restrict is_below, int64_t count, uint32_t limit) {
    while (count > 0) {
      if (next >= kWords) twist();
      const int64_t n = std::min<int64_t>(count, kWords - next);
      const uint64_t* from = words + next;
      for (int64_t i = 0; i < n; ++i) {
        uint32_t y = from[i];
        y ^= y >> 11;
        y ^= y << 7 & 0x9d2c5680;
        y ^= y << 15 & 0xefc60000;
        is_below[i] = (y ^ y >> 18) < limit;
      }
      next += n, is_below += n, count -= n;
    }
  }

  void skip(int64_t count) {
    for (; count > kWords - int64_t(next); twist()) count -= kWords - next;
    next += count;
  }
};
static_assert(sizeof(Twister) == sizeof(std::mt19937), "MXNet's generators have another layout");

// If it `saves_memory`, a large mask is not stored. Each part is drawn when it is applied, from
// copies of the generators, which is quick as long as each thread goes through it in order.
class DropoutMask {
 public:
  explicit DropoutMask(double rate, bool saves_memory = false)
      : keep_(1.0 - float(rate)), saves_memory_(saves_memory) {}
  bool drops() const { return keep_ < 1.f; }

  void draw(int64_t size, Generators generators) {
    if (!drops() || size == 0 || !generators) return;
    // MXNet rounds each number to float32 before it compares (dropout-inl.h).
    limit_ = uint32_t(keep_ * 4294967296.0);
    while (float(limit_) * (1.f / 4294967296.f) <= keep_) ++limit_;
    // This is how MXNet shares the values among its generators (LaunchRNG in sampler.h).
    const int64_t used = std::min<int64_t>((size + 63) / 64, 1024);
    step_ = (size + used - 1) / used;
    Twister* twisters = reinterpret_cast<Twister*>(generators);
    const bool is_stored = !saves_memory_ || size < 2 * used * int64_t(sizeof(Twister));
    static std::atomic<int64_t> draws;
    first_states_.assign(twisters, twisters + (is_stored ? 0 : used)), number_ = ++draws;
    storage_ = is_stored ? Buffer(size / sizeof(float) + 1) : Buffer();
    uint8_t* kept = static_cast<uint8_t*>(storage_.data);
    in_parallel(used, step_, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end && i * step_ < size; ++i) {
        const int64_t count = std::min(step_, size - i * step_);
        kept ? twisters[i].draw(kept + i * step_, count, limit_) : twisters[i].skip(count);
      }
    });
  }

  // A dropped NaN stays NaN, as in MXNet. `to` may be `from`.
  void apply(int64_t at, int64_t n, const float* from, float* to) const {
    const uint8_t* kept = storage_ ? static_cast<const uint8_t*>(storage_.data) + at : drawn(at, n);
    const float scale = 1.f / keep_;
    MXAMP_EACH(i, n) to[i] = from[i] * (kept[i] * scale);
  }

  void apply(Values from, Values to, int64_t size) const {
    each_run(size, [&](int64_t at, int64_t n) {
      float scratch[kRun], *result = (to + at).target(scratch);
      apply(at, n, (from + at).read(n, scratch), result);
      (to + at).write(result, n);
    });
  }

 private:
  // The part that this thread has drawn last, and its generator as that left it.
  struct Cursor {
    int64_t number, begin, end;
    Twister twister;
    std::vector<uint8_t> kept;
  };

  const uint8_t* drawn(int64_t at, int64_t n) const {
    static thread_local Cursor last;
    const bool is_mine = last.number == number_;
    if (is_mine && last.begin == at && last.end == at + n) return last.kept.data();
    last.kept.resize(n);
    for (int64_t from = at, count; from < at + n; from += count) {
      if (from % step_ == 0 || !(is_mine && last.end == from)) {
        last.twister = first_states_[from / step_];
        last.twister.skip(from % step_);
      }
      count = std::min(at + n - from, step_ - from % step_);
      last.twister.draw(last.kept.data() + (from - at), count, limit_);
    }
    last.number = number_, last.begin = at, last.end = at + n;
    return last.kept.data();
  }

  float keep_;
  bool saves_memory_;
  uint32_t limit_;
  int64_t step_, number_;  // the values of one generator, and what tells this draw from all others
  Buffer storage_;
  std::vector<Twister> first_states_;
};
