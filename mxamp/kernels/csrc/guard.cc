// An update that checks its own gradients inside MXNet's engine, so that Python waits for nothing.
#include <string.h>

#include <memory>

#include "engine.h"

using namespace engine;

namespace {

// What a guard does with an array. native_guard.py has the same numbers.
enum Role {
  kGradient,   // must be finite
  kSum,        // a gradient that accumulates, which a skip also zeroes
  kLoss,       // must be finite
  kWitness,    // if it is all zeros, the losses before it are of batches that the script dropped
  kStatistic,  // after a skip, its whole group is restored if a value in the group is not finite
};
const uint8_t kNeverRan = 2;

// A statistic is float32, and has a backup at `offset` in `store`. An offset of 0 begins a group.
struct GuardEntry { int64_t role, array, dtype, size, store, offset; };
using Entries = std::vector<GuardEntry>;

// The arrays of an operation that locates them only when it runs. By then Python may have freed its
// handles, so these are copies. All count as written, since their layout may have to be changed.
class HeldArrays {
 public:
  HeldArrays() = default;
  HeldArrays(const HeldArrays&) = delete;
  ~HeldArrays() { std::for_each(copies_.begin(), copies_.end(), mxnet.free_handle); }

  int64_t hold(int64_t array) {
    Handle copy = nullptr;
    if (array != 0) has_failed_ |= mxnet.copy_handle(handle(array), &copy) != 0;
    if (copy != nullptr) copies_.push_back(copy);
    return address(copy);
  }
  GuardEntry hold(GuardEntry e) {
    e.array = hold(e.array), e.store = hold(e.store);
    return e;
  }
  bool has_failed() const { return has_failed_; }

  Access access() const {
    Access all{{}, copies_};
    all.merge_views();
    return all;
  }

  // Without this, `locate` would queue the change behind the running operation, and wait for ever.
  void use_plain_layout() const {
    if (mxnet.use_plain_layout == nullptr) return;
    for (Handle array : copies_) mxnet.use_plain_layout(storage_of(array));
  }

 private:
  std::vector<Handle> copies_;
  bool has_failed_ = false;
};

bool any(const uint8_t* flags, size_t n) { return std::count(flags, flags + n, 1); }

// If an array cannot be located, all are reported as not finite.
void scan(const Entries& entries, uint8_t* non_finite, double* sum_of_squares = nullptr) {
  std::vector<ScanEntry> rows;
  for (const GuardEntry& e : entries) rows.push_back({e.array, e.dtype, e.size});
  Scan job{rows.data(), non_finite, sum_of_squares};
  job.partition.leave_spare_cores_alone();
  const bool is_located = job.locate_arrays(rows.size());
  std::fill_n(non_finite, rows.size(), !is_located);
  if (is_located) job.run();
}

bool all_finite(const Entries& entries) {
  std::vector<uint8_t> flags(entries.size());
  scan(entries, flags.data());
  return !any(flags.data(), flags.size());
}

bool is_all_zeros(const GuardEntry& e) {
  uint8_t is_unread;
  double squares = 0;
  scan({e}, &is_unread, &squares);
  return !is_unread && squares == 0;
}

void restore(const Entries& entries) {
  for (const GuardEntry& e : entries) {
    float *array, *store;
    if (e.size == 0 || !locate(e.array, &array) || !locate(e.store, &store)) continue;
    std::copy_n(store + e.offset, e.size, array);
  }
}

struct GuardedUpdate {
  HeldArrays arrays;
  std::vector<UpdateEntry> entries;
  std::vector<int64_t> states;
  Entries gradients, losses;  // `losses` has the witnesses among them
  std::vector<Entries> statistics;
  int64_t overflowed;
  uint8_t* non_finite;
  Update update;

  void add(const GuardEntry& e) {
    if (e.role == kStatistic && e.offset == 0) statistics.emplace_back();
    if (e.role == kStatistic) return statistics.back().push_back(e);
    (e.role <= kSum ? gradients : losses).push_back(e);
  }

  void run() {
    arrays.use_plain_layout();
    const size_t n = gradients.size();
    scan(gradients, non_finite);
    non_finite[n] = has_bad_loss(/*dropped_ones_count=*/any(non_finite, n));
    if (any(non_finite, n + 1)) return skip();
    if (update.locate_arrays(entries.data(), states.data(), entries.size(), overflowed) == kOk) {
      update.run();
    } else {
      std::fill_n(non_finite, n + 1, kNeverRan);
    }
  }

  bool has_bad_loss(bool dropped_ones_count) const {
    bool is_bad = false;
    for (const GuardEntry& e : losses) {
      if (e.role == kLoss) is_bad = is_bad || !all_finite({e});
      if (e.role == kWitness && is_bad && !dropped_ones_count) is_bad = !is_all_zeros(e);
    }
    return is_bad;
  }

  void skip() const {
    for (const GuardEntry& e : gradients) {
      void* sum;
      if (e.role != kSum || e.size == 0 || !locate(e.array, &sum)) continue;
      memset(sum, 0, e.size * item_size(e.dtype));
    }
    for (const Entries& group : statistics) {
      if (!all_finite(group)) restore(group);
    }
  }
};

}  // namespace

// Queues a check, and an update of dense tensors that takes place only if the check passes. The
// array `non_finite`, whose bytes are `flags`, gets one flag for each gradient and one for the
// losses. If an earlier operator fails, the engine leaves this out, and the flags stay kNeverRan.
MXAMP_EXPORT int mxamp_guarded_update(const GuardEntry* guarded, int64_t n_guarded,
                                      Handle non_finite, uint8_t* flags, const char* name,
                                      const UpdateEntry* entries, const int64_t* states,
                                      const float* hyperparameters, int64_t n, Handle overflowed) {
  auto job = std::make_unique<GuardedUpdate>();
  HeldArrays& held = job->arrays;
  const RuleLoops* rule = job->update.rule = loops().find_rule(name);
  if (rule == nullptr) return kUnknownRule;
  job->update.partition.leave_spare_cores_alone();
  job->update.hyperparameters.assign(hyperparameters,
                                     hyperparameters + n * rule->n_hyperparameters);
  job->overflowed = held.hold(address(overflowed));
  for (const UpdateEntry* e = entries; e != entries + n; ++e) {
    job->entries.push_back(
        {held.hold(e->grad), 0, held.hold(e->weight), held.hold(e->master), e->dtype, e->size});
  }
  for (int64_t s = 0; s < n * rule->n_states; ++s) job->states.push_back(held.hold(states[s]));
  for (const GuardEntry* e = guarded; e != guarded + n_guarded; ++e) job->add(held.hold(*e));
  held.hold(address(non_finite));
  if (held.has_failed() || mxnet.wait_to_read(non_finite)) return kMxnetError;
  std::fill_n(job->non_finite = flags, job->gradients.size() + 1, kNeverRan);
  Access access = held.access();
  const bool pushed = access.push(run_job<GuardedUpdate>, job.release(),
                                  release_job<GuardedUpdate>, "mxamp_guarded_update");
  return pushed ? kOk : kMxnetError;
}
