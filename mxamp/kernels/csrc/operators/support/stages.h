// The interpreter of fused programs: it runs each instruction of a stage on one tile after another.

struct Summing {
  static constexpr float kStart = 0.f;
  template <class T>
  static MXAMP_INLINE T of(T a, T b) {
    return a + b;
  }
};

// A NaN wins.
struct Maximizing {
  static constexpr float kStart = -INFINITY;
  template <class T>
  static MXAMP_INLINE T of(T a, T b) {
    return (a > b) | (a != a) ? a : b;
  }
};

// Reads up to kLanes values past the last. The compiler's own reduction is slow on short runs.
template <class By>
MXAMP_INLINE float reduced(By by, const float* values, int64_t n) {
  const Lanes start = Lanes{} + by.kStart, places = {0, 1, 2, 3, 4, 5, 6, 7};
  Lanes even = start, odd = start;
  for (; n >= 2 * kLanes; n -= 2 * kLanes, values += 2 * kLanes) {
    even = by.of(even, lanes_at(values)), odd = by.of(odd, lanes_at(values + kLanes));
  }
  for (; n > 0; n -= kLanes, values += kLanes) {
    even = by.of(even, places < float(n) ? lanes_at(values) : start);
  }
  Lanes all = by.of(even, odd);
  all = by.of(all, Lanes(_mm256_permute2f128_ps(all, all, 1)));
  all = by.of(all, Lanes(_mm256_permute_ps(all, 0x4e)));
  return by.of(all[0], all[1]);
}

// Calls `body` with the arithmetic of a reducing instruction.
template <class Body>
MXAMP_INLINE void with_reduction(const Instruction& instruction, const Body& body) {
  instruction.kind == Instruction::kSum ? body(Summing()) : body(Maximizing());
}

// Asks for the next tile of each large tensor while this one is computed, a share before each
// primitive. The CPU's own prefetcher runs only while a tensor is being read.
class Prefetcher {
 public:
  Prefetcher(const Stage& stage, const std::vector<Access*>& accesses) {
    for (const Access* each : accesses) {
      if (each->is_dense() && each->size > 64 * kTile) streams_.push_back({each});
    }
    primitives_ = std::max<int64_t>(stage.code.size() - accesses.size(), 1);
  }

  template <class PlaceOf>
  MXAMP_INLINE void start(int64_t n, const PlaceOf& place_of) {
    for (Stream& each : streams_) {
      const Access& access = *each.access;
      each.next =
          static_cast<const char*>((access.values + (place_of(access) + access.steps.back())).data);
      each.end = each.next + n * item_size(access.values.dtype);
    }
  }

  MXAMP_INLINE void advance() {
    const int64_t lines = (kTile * sizeof(float) / kLine + primitives_ - 1) / primitives_;
    for (Stream& each : streams_) {
      const char *next = each.next, *end = std::min(each.end, next + lines * kLine);
      for (; next < end; next += kLine) __builtin_prefetch(next, 0, 2);
      each.next = next;
    }
  }

 private:
  static const int64_t kLine = 64;
  struct Stream {
    const Access* access;
    const char *next, *end;
  };
  std::vector<Stream> streams_;
  int64_t primitives_;
};

class StageRun {
 public:
  // `accesses` has an entry for each instruction, which is unused for a primitive.
  StageRun(const Stage& stage, const Shape& extents, std::vector<Access> accesses)
      : stage_(stage),
        accesses_(std::move(accesses)),
        used_(in_use(stage, accesses_)),
        tiling_(extents, used_),
        totals_(stage.code.size()) {}

  void run() {
    const int64_t work = tiling_.values() * stage_.code.size() / 4;
    const int64_t tiles = tiling_.tiles();
    if (std::none_of(stage_.code.begin(), stage_.code.end(), reduces)) {
      return in_parallel(tiles, work / tiles, [&](int64_t at, int64_t end) { run(0, at, end); });
    }
    const int64_t block = plan_parts(work), blocks = tiles / block;
    in_parallel(parts_, work / parts_, [&](int64_t part, int64_t end) {
      for (; part < end; ++part) {
        run(part, blocks * part / parts_ * block, blocks * (part + 1) / parts_ * block);
      }
    });
    for (size_t at = 0; at < totals_.size(); ++at) {
      if (reduces(stage_.code[at])) finish(at);
    }
  }

 private:
  // A tile gathers so many terms in float32 before they are added to the total in float64.
  static const int kTermsInTile = 32;

  struct Totals {
    std::vector<double> values;
    int64_t per_part;  // 0 if no two parts meet in one value
  };

  // What one instruction has in its tile.
  struct Held {
    int64_t place = -1, size = 0;
    int terms = 0;
  };

  static bool reduces(const Instruction& x) { return x.kind >= Instruction::kSum; }

  static std::vector<Access*> in_use(const Stage& stage, std::vector<Access>& accesses) {
    std::vector<Access*> used;
    for (size_t at = 0; at < accesses.size(); ++at) {
      if (stage.code[at].kind != Instruction::kApply) used.push_back(&accesses[at]);
    }
    return used;
  }

  // Cuts the work into parts that do not depend on the number of threads, so that neither do the
  // sums. Returns the number of tiles that a part must keep together.
  int64_t plan_parts(int64_t work) {
    std::vector<size_t> reducing;
    for (size_t at = 0; at < totals_.size(); ++at) {
      if (reduces(stage_.code[at])) reducing.push_back(at);
    }
    const auto is_smaller = [&](size_t a, size_t b) {
      return accesses_[a].size < accesses_[b].size;
    };
    const size_t largest = *std::max_element(reducing.begin(), reducing.end(), is_smaller);
    size_t leading = tiling_.lead_with(accesses_[largest], used_);
    const bool has_few_blocks = product_of(tiling_.counts, 0, leading) < 16;
    if (has_few_blocks) leading = tiling_.counts.size();
    int64_t copied = 0;
    for (size_t at : reducing) {
      const Access& access = accesses_[at];
      bool is_shared = false;
      for (size_t loop = 0; loop < leading; ++loop) {
        is_shared |= access.steps[loop] == 0 && tiling_.counts[loop] > 1;
      }
      copied += totals_[at].per_part = is_shared ? access.size : 0;
    }
    const int64_t most = std::min({product_of(tiling_.counts, 0, leading), work >> 13, int64_t(64),
                                   std::max<int64_t>(work / (32 * copied + 1), 2)});
    for (parts_ = 1; 2 * parts_ <= most;) parts_ *= 2;
    for (size_t at : reducing) {
      const int64_t size = accesses_[at].size + totals_[at].per_part * (parts_ - 1);
      with_reduction(stage_.code[at],
                     [&](auto by) { totals_[at].values.assign(size, +by.kStart); });
    }
    return product_of(tiling_.counts, leading);
  }

  void run(int64_t part, int64_t begin, int64_t end) {
    const std::vector<Instruction>& code = stage_.code;
    const Shape& counts = tiling_.counts;
    const Buffer scratch(stage_.slots * kSlot);
    std::vector<const float*> results(code.size());
    std::vector<Held> held(code.size());
    Prefetcher prefetcher(stage_, used_);
    Shape index(counts.size());
    for (int64_t loop = counts.size(), rest = begin; loop-- > 0; rest /= counts[loop]) {
      index[loop] = rest % counts[loop];
    }
    const auto place_of = [&](const Access& access) {
      return std::inner_product(index.begin(), index.end(), access.steps.begin(), int64_t(0));
    };
    for (; begin < end; ++begin) {
      const int64_t n = tiling_.size_at(index);
      prefetcher.start(n, place_of);
      for (size_t at = 0; at < code.size(); ++at) {
        const Instruction& step = code[at];
        const Access& access =
            accesses_[step.kind == Instruction::kApply ? std::max(step.store, 0) : at];
        float* tile = scratch.floats() + step.slot * kSlot;
        if (step.kind == Instruction::kApply) {
          const int* from = step.operands;
          const float* operands[] = {results[from[0]], results[from[1]], results[from[2]]};
          if (step.store >= 0 && access.is_dense()) {
            tile = (access.values + place_of(access)).target(tile);
          }
          prefetcher.advance();
          step.loop(tile, operands, n);
          results[at] = tile;
          continue;
        }
        const int64_t place = place_of(access);
        if (step.kind == Instruction::kStore) {
          access.store(results[step.operands[0]], access.values + place, n);
        } else if (step.kind != Instruction::kLoad) {
          accumulate(at, part, results[step.operands[0]], {place, n}, held[at], tile);
        } else if (access.is_dense()) {
          results[at] = (access.values + place).read(n, tile);
        } else if (place != held[at].place || n > held[at].size) {
          access.load(access.values + place, tile, n);
          results[at] = tile, held[at] = {place, n};
        }
      }
      for (size_t loop = counts.size(); loop-- > 0 && ++index[loop] == counts[loop];)
        index[loop] = 0;
    }
    for (size_t at = 0; at < code.size(); ++at) {
      if (held[at].terms)
        add_to_totals(at, part, scratch.floats() + code[at].slot * kSlot, held[at]);
    }
  }

  // Tiles that go to the same totals are combined lane by lane first, which is far cheaper.
  void accumulate(size_t at, int64_t part, const float* terms, Held next, Held& held, float* tile) {
    if (held.terms &&
        (next.place != held.place || next.size > held.size || held.terms == kTermsInTile)) {
      add_to_totals(at, part, tile, held);
      held.terms = 0;
    }
    if (held.terms++) {
      with_reduction(stage_.code[at], [&](auto by) {
        MXAMP_EACH(i, next.size) tile[i] = by.of(tile[i], terms[i]);
      });
    } else {
      memcpy(tile, terms, next.size * sizeof(float));
      held.place = next.place, held.size = next.size;
    }
  }

  void add_to_totals(size_t at, int64_t part, const float* tile, const Held& held) {
    const Access& access = accesses_[at];
    double* totals = totals_[at].values.data() + part * totals_[at].per_part + held.place;
    with_reduction(stage_.code[at], [&](auto by) {
      if (access.run == 1) {
        for (int64_t i = 0; i < held.size; ++i) {
          totals[access.starts[i]] = by.of(totals[access.starts[i]], double(tile[i]));
        }
        return;
      }
      access.each_run(held.size, [&](int64_t from, int64_t to, int64_t n) {
        if (access.repeats) {
          totals[to] = by.of(totals[to], double(reduced(by, tile + from, n)));
        } else {
          MXAMP_EACH(i, n) totals[to + i] = by.of(totals[to + i], double(tile[from + i]));
        }
      });
    });
  }

  void finish(size_t at) {
    double* totals = totals_[at].values.data();
    const int64_t size = accesses_[at].size, copies = totals_[at].per_part ? parts_ : 1;
    with_reduction(stage_.code[at], [&](auto by) {
      for (int64_t part = 1; part < copies; ++part) {
        MXAMP_EACH(i, size) totals[i] = by.of(totals[i], totals[part * size + i]);
      }
    });
    std::copy(totals, totals + size, accesses_[at].values.floats());
  }

  const Stage& stage_;
  std::vector<Access> accesses_;
  std::vector<Access*> used_;
  Tiling tiling_;
  std::vector<Totals> totals_;
  int64_t parts_ = 1;
};
