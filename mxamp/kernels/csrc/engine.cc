// Runs the loops over many arrays as single operations of MXNet's dependency engine.
#include <algorithm>
#include <memory>
#include <unordered_set>
#include <vector>

#include "loops.h"
#include "threads.h"

namespace {

using Handle = void*;
enum Status { kOk = 0, kMxnetError = -1, kRowOutOfRange = -2, kUnknownRule = -3 };

// MXNet's C API, handed over by Python so that this library links against no particular build.
struct {
  int (*push)(void (*run)(void*, void*), void* job, void (*release)(void*), const void* context,
              Handle* reads, int n_reads, Handle* writes, int n_writes, const void* property,
              int priority, const char* name);
  int (*wait_to_read)(Handle);
  int (*get_data)(Handle, void**);
  int (*copy_handle)(Handle, Handle*);
  int (*free_handle)(Handle);
  void (*use_plain_layout)(void* storage);  // null in a build without MKLDNN
} mxnet;

const int32_t kCpu[2] = {1, 0};  // mxnet::Context{kCPU, 0}
// FnProperty::kAsync. If the arrays of such an operation are ready, the caller's thread runs it.
const int32_t kAtOnce = 4;
// A trip through the engine's threads takes longer than this much work.
const int64_t kBlocksScannedByCaller = 8, kBlocksUpdatedByCaller = 1;

// Rows of the int64 tables that native.py builds.
struct ScanEntry { int64_t array, dtype, size; };
struct UpdateEntry { int64_t grad, rows, weight, master, dtype, size, width, height; };
struct BackupEntry { int64_t array, size, values, offset; };  // an offset of 0 begins a group

Handle handle(int64_t address) { return reinterpret_cast<Handle>(address); }
int64_t address(Handle array) { return reinterpret_cast<int64_t>(array); }
// An NDArray begins with the pointer to its storage.
void* storage_of(Handle array) { return *static_cast<void**>(array); }

struct Access {
  std::vector<Handle> reads, writes;

  // Views of one array share an engine variable, and an operation that lists a written variable
  // twice waits for itself for ever. So this keeps one array of each storage, written if any is.
  void merge_views() {
    std::unordered_set<const void*> seen;
    const auto is_repeat = [&](Handle h) { return !seen.insert(storage_of(h)).second; };
    for (std::vector<Handle>* list : {&writes, &reads}) {
      list->erase(std::remove_if(list->begin(), list->end(), is_repeat), list->end());
    }
  }

  bool push(void (*run)(void*, void*), void* job, void (*release)(void*), const char* name,
            bool is_short = false) {
    return mxnet.push(run, job, release, kCpu, reads.data(), reads.size(), writes.data(),
                      writes.size(), is_short ? &kAtOnce : nullptr, 0, name) == 0;
  }

  // An array's address and layout are final only once earlier work on it is done. One empty
  // operation waits for all of them; by advancing the version of the written ones, it also
  // cancels the reordering of weights that MKLDNN inference queues behind itself.
  bool settle(Handle token) {
    return push([](void*, void*) {}, nullptr, nullptr, "mxamp_settle", true) &&
           mxnet.wait_to_read(token) == 0;
  }

  // Costs nothing for an array that is ready. The first layer's gradient is the last to be.
  bool wait_for_each_read() {
    return std::all_of(reads.begin(), reads.end(), [](Handle h) { return !mxnet.wait_to_read(h); });
  }
};

// MXNDArrayGetData also brings an array out of an MKLDNN layout.
template <typename T>
bool locate(int64_t array, T** data) {
  void* start = nullptr;
  if (array != 0 && mxnet.get_data(handle(array), &start) != 0) return false;
  *data = static_cast<T*>(start);
  return true;
}

// Lays the tensors end to end and cuts that into equal blocks: threads share values, not tensors.
class Partition {
 public:
  void add(int64_t size) { ends_.push_back(total() + size); }
  void use_one_thread() { is_parallel_ = false; }
  void leave_spare_cores_alone() { may_take_spare_cores_ = false; }
  int64_t blocks() const { return (total() + kBlock - 1) / kBlock; }

  // Calls visit(block, tensor, offset, count) for every piece, in parallel.
  template <typename Visit>
  void each(Visit visit) const {
    const int64_t n = blocks();
    // A thread spins for milliseconds after its work, on a core that Python may need.
    [[gnu::unused]] const int threads =
        may_take_spare_cores_ && n > 16 ? own_threads() : mxnet_threads();
#pragma omp parallel for schedule(guided) if (n > 1 && is_parallel_) num_threads(threads)
    for (int64_t block = 0; block < n; ++block) {
      int64_t at = block * kBlock;
      const int64_t stop = std::min(at + kBlock, total());
      for (size_t t = std::upper_bound(ends_.begin(), ends_.end(), at) - ends_.begin(); at < stop;
           ++t) {
        const int64_t end = std::min(ends_[t], stop);
        visit(block, t, at - (t > 0 ? ends_[t - 1] : 0), end - at);
        at = end;
      }
    }
  }

 private:
  int64_t total() const { return ends_.empty() ? 0 : ends_.back(); }
  std::vector<int64_t> ends_;
  bool is_parallel_ = true, may_take_spare_cores_ = true;
};

struct Scan {
  const ScanEntry* entries;
  uint8_t* non_finite;
  double* sum_of_squares;
  std::vector<const char*> data;
  Partition partition;

  // Earlier work on the arrays must be done.
  bool locate_arrays(int64_t n) {
    data.resize(n);
    for (int64_t i = 0; i < n; ++i) {
      if (entries[i].size > 0 && !locate(entries[i].array, &data[i])) return false;
      partition.add(entries[i].size);
    }
    if (partition.blocks() <= kBlocksScannedByCaller) partition.use_one_thread();
    return true;
  }

  void run() {
    std::vector<double> sums(partition.blocks());
    partition.each([&](int64_t block, size_t t, int64_t offset, int64_t n) {
      const int dtype = entries[t].dtype;
      const char* values = data[t] + offset * item_size(dtype);
      if (sum_of_squares != nullptr) {
        sums[block] += loops().sum_of_squares(values, dtype, n);
      } else if (!loops().all_finite(values, dtype, n)) {
        __atomic_store_n(non_finite + t, 1, __ATOMIC_RELAXED);
      }
    });
    if (sum_of_squares != nullptr) {
      for (double sum : sums) *sum_of_squares += sum;
    }
  }
};

struct Update {
  struct Tensor {
    UpdateRun arrays;
    const int64_t* rows;  // null for a dense gradient
    int64_t width;
    int dtype;
  };
  const RuleLoops* rule;
  std::vector<float> hyperparameters;
  std::vector<float*> states;
  std::vector<Tensor> tensors;
  uint8_t* overflowed;
  Partition partition;

  float* numbers(size_t t) { return &hyperparameters[t * rule->n_hyperparameters]; }

  // Earlier work on the arrays must be done.
  Status locate_arrays(const UpdateEntry* entries, const int64_t* state_arrays, int64_t n,
                       int64_t overflow_flags) {
    states.resize(n * rule->n_states);
    tensors.resize(n);
    if (!locate(overflow_flags, &overflowed)) return kMxnetError;
    for (int64_t i = 0; i < n; ++i) {
      const UpdateEntry& e = entries[i];
      partition.add(e.size);
      if (e.size == 0) continue;
      Tensor& t = tensors[i] = {{}, nullptr, e.width, int(e.dtype)};
      if (!(locate(e.grad, &t.arrays.grad) && locate(e.rows, &t.rows) &&
            locate(e.weight, &t.arrays.weight) && locate(e.master, &t.arrays.master))) {
        return kMxnetError;
      }
      t.arrays.states = states.data() + i * rule->n_states;
      for (int64_t s = i * rule->n_states; s < (i + 1) * rule->n_states; ++s) {
        if (!locate(state_arrays[s], &states[s])) return kMxnetError;
      }
      for (int64_t r = 0; t.rows != nullptr && r < e.size / e.width; ++r) {
        if (t.rows[r] < 0 || t.rows[r] >= e.height) return kRowOutOfRange;
      }
    }
    return kOk;
  }

  // Calls visit(block, tensor, run, count) for every contiguous run, in parallel.
  template <typename Visit>
  void each_run(Visit visit) const {
    partition.each([&](int64_t block, size_t index, int64_t offset, int64_t n) {
      const Tensor& t = tensors[index];
      UpdateRun run = t.arrays;
      for (const int64_t end = offset + n; offset < end; offset += n) {
        run.in_grad = run.in_weight = offset;
        if (t.rows != nullptr) {
          const int64_t column = offset % t.width;
          run.in_weight = t.rows[offset / t.width] * t.width + column;
          n = std::min(t.width - column, end - offset);
        }
        visit(block, index, run, n);
      }
    });
  }

  void adapt() {
    // Each piece has its own slot, block + tensor, so that the sums are formed in a fixed order.
    struct Piece { size_t tensor; Squares squares; };
    std::vector<Piece> pieces(partition.blocks() + tensors.size());
    each_run([&](int64_t block, size_t t, const UpdateRun& run, int64_t n) {
      pieces[block + t].tensor = t;
      add(&pieces[block + t].squares, rule->measure(tensors[t].dtype, run, n, numbers(t)));
    });
    std::vector<Squares> sums(tensors.size());
    for (const Piece& piece : pieces) add(&sums[piece.tensor], piece.squares);
    for (size_t t = 0; t < tensors.size(); ++t) rule->adapt(numbers(t), sums[t]);
  }

  static void add(Squares* sum, Squares more) {
    sum->weight += more.weight;
    sum->direction += more.direction;
  }

  void run() {
    if (rule->adapt != nullptr) adapt();
    std::fill_n(overflowed, tensors.size(), 0);
    each_run([&](int64_t, size_t t, const UpdateRun& run, int64_t n) {
      if (rule->update(tensors[t].dtype, run, n, numbers(t))) {
        __atomic_store_n(overflowed + t, 1, __ATOMIC_RELAXED);
      }
    });
  }
};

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

// A flag for each entry. One that cannot be read counts as not finite.
std::vector<uint8_t> flags_of(const std::vector<ScanEntry>& entries) {
  std::vector<uint8_t> flags(entries.size());
  Scan scan{entries.data(), flags.data(), nullptr};
  scan.partition.leave_spare_cores_alone();
  if (!scan.locate_arrays(entries.size())) return std::vector<uint8_t>(entries.size(), 1);
  scan.run();
  return flags;
}

bool any(const std::vector<uint8_t>& flags) { return std::count(flags.begin(), flags.end(), 1); }

struct GuardedUpdate {
  HeldArrays arrays;
  std::vector<UpdateEntry> entries;
  std::vector<int64_t> states;
  std::vector<ScanEntry> checked;  // the gradients, and then the losses
  std::vector<BackupEntry> backups;
  int64_t overflowed;
  uint8_t* non_finite;
  Update update;

  void run() {
    arrays.use_plain_layout();
    const int64_t n = entries.size();
    if (update.locate_arrays(entries.data(), states.data(), n, overflowed) != kOk) return;
    const std::vector<uint8_t> flags = flags_of(checked);
    std::copy_n(flags.begin(), n, non_finite);
    non_finite[n] = any({flags.begin() + n, flags.end()});
    if (!any(flags)) return update.run();
    const auto begins_group = [](const BackupEntry& e) { return e.offset == 0; };
    for (auto first = backups.cbegin(), end = first; first != backups.cend(); first = end) {
      end = std::find_if(first + 1, backups.cend(), begins_group);
      restore_if_spoilt({first, end});
    }
  }

  static void restore_if_spoilt(const std::vector<BackupEntry>& group) {
    std::vector<ScanEntry> present;
    for (const BackupEntry& e : group) present.push_back({e.array, kFloat32, e.size});
    if (!any(flags_of(present))) return;
    for (const BackupEntry& e : group) {
      float *array, *values;
      if (locate(e.array, &array) && locate(e.values, &values)) {
        std::copy_n(values + e.offset, e.size, array);
      }
    }
  }
};

template <typename Job>
void run_job(void*, void* job) { static_cast<Job*>(job)->run(); }

template <typename Job>
void release_job(void* job) { delete static_cast<Job*>(job); }

}  // namespace

MXAMP_EXPORT void mxamp_connect(void* push, void* wait_to_read, void* get_data, void* copy_handle,
                                void* free_handle, void* use_plain_layout) {
  mxnet.push = reinterpret_cast<decltype(mxnet.push)>(push);
  mxnet.wait_to_read = reinterpret_cast<decltype(mxnet.wait_to_read)>(wait_to_read);
  mxnet.get_data = reinterpret_cast<decltype(mxnet.get_data)>(get_data);
  mxnet.copy_handle = reinterpret_cast<decltype(mxnet.copy_handle)>(copy_handle);
  mxnet.free_handle = reinterpret_cast<decltype(mxnet.free_handle)>(free_handle);
  mxnet.use_plain_layout = reinterpret_cast<decltype(mxnet.use_plain_layout)>(use_plain_layout);
}

// Adds to *sum_of_squares if that is given, else flags the non-finite arrays. Waits for the result.
MXAMP_EXPORT int mxamp_scan(const ScanEntry* entries, int64_t n, Handle token, uint8_t* non_finite,
                            double* sum_of_squares) {
  Access access{{}, {token}};
  for (int64_t i = 0; i < n; ++i) access.reads.push_back(handle(entries[i].array));
  // A trip through the engine's threads takes longer than scanning a few blocks here.
  int64_t total = 0;
  for (int64_t i = 0; i < n; ++i) total += entries[i].size;
  const bool is_small = total <= kBlocksScannedByCaller * kBlock;
  if (!(is_small ? access.wait_for_each_read() : access.settle(token))) return kMxnetError;
  Scan scan{entries, non_finite, sum_of_squares};
  if (!scan.locate_arrays(n)) return kMxnetError;
  if (is_small) {
    scan.run();
    return kOk;
  }
  if (!access.push(run_job<Scan>, &scan, nullptr, "mxamp_scan")) return kMxnetError;
  return mxnet.wait_to_read(token) == 0 ? kOk : kMxnetError;
}

// The names of a rule's hyperparameters, and its number of states; null if there is no such rule.
MXAMP_EXPORT const char* mxamp_describe_rule(const char* name, int* n_states) {
  const RuleLoops* rule = loops().find_rule(name);
  if (rule == nullptr) return nullptr;
  *n_states = rule->n_states;
  return rule->hyperparameters;
}

// Queues the update and returns. No value may be written by two entries, whose threads would race.
// `states` and `hyperparameters` have a row for each entry, and the array `overflowed` a byte.
MXAMP_EXPORT int mxamp_update(const char* name, const UpdateEntry* entries, const int64_t* states,
                              const float* hyperparameters, int64_t n, Handle overflowed) {
  const RuleLoops* rule = loops().find_rule(name);
  if (rule == nullptr) return kUnknownRule;
  Access access{{}, {overflowed}};
  for (const UpdateEntry* e = entries; e != entries + n; ++e) {
    for (int64_t array : {e->grad, e->rows}) {
      if (array != 0) access.reads.push_back(handle(array));
    }
    for (int64_t array : {e->weight, e->master}) {
      if (array != 0) access.writes.push_back(handle(array));
    }
  }
  for (int64_t s = 0; s < n * rule->n_states; ++s) access.writes.push_back(handle(states[s]));
  access.merge_views();
  if (!access.settle(overflowed)) return kMxnetError;
  std::unique_ptr<Update> update(new Update{rule});
  update->hyperparameters.assign(hyperparameters, hyperparameters + n * rule->n_hyperparameters);
  const Status status = update->locate_arrays(entries, states, n, address(overflowed));
  if (status != kOk) return status;
  const bool is_short = update->partition.blocks() <= kBlocksUpdatedByCaller;
  const bool pushed = access.push(run_job<Update>, update.release(), release_job<Update>,
                                  "mxamp_update", is_short);
  return pushed ? kOk : kMxnetError;
}

// Queues an update of dense tensors that takes place only if their gradients and the losses are
// finite, and waits for none of them. `non_finite` gets a byte for each entry, and one for the
// losses. If an earlier operation fails, so that this one never runs, they are all left at 2.
MXAMP_EXPORT int mxamp_guarded_update(const char* name, const UpdateEntry* entries,
                                      const int64_t* states, const float* hyperparameters,
                                      int64_t n, Handle overflowed, const ScanEntry* losses,
                                      int64_t n_losses, const BackupEntry* backups,
                                      int64_t n_backups, Handle non_finite) {
  const RuleLoops* rule = loops().find_rule(name);
  if (rule == nullptr) return kUnknownRule;
  uint8_t* flags;
  if (mxnet.wait_to_read(non_finite) || !locate(address(non_finite), &flags)) return kMxnetError;
  std::fill_n(flags, n + 1, 2);

  auto job = std::make_unique<GuardedUpdate>();
  HeldArrays& held = job->arrays;
  job->update.rule = rule;
  job->update.partition.leave_spare_cores_alone();
  job->update.hyperparameters.assign(hyperparameters,
                                     hyperparameters + n * rule->n_hyperparameters);
  job->non_finite = flags;
  job->overflowed = held.hold(address(overflowed));
  held.hold(address(non_finite));
  for (const UpdateEntry* e = entries; e != entries + n; ++e) {
    job->entries.push_back(
        {held.hold(e->grad), 0, held.hold(e->weight), held.hold(e->master), e->dtype, e->size});
    job->checked.push_back({job->entries.back().grad, e->dtype, e->size});
  }
  for (const ScanEntry* e = losses; e != losses + n_losses; ++e) {
    job->checked.push_back({held.hold(e->array), e->dtype, e->size});
  }
  for (int64_t s = 0; s < n * rule->n_states; ++s) job->states.push_back(held.hold(states[s]));
  for (const BackupEntry* e = backups; e != backups + n_backups; ++e) {
    job->backups.push_back({held.hold(e->array), e->size, held.hold(e->values), e->offset});
  }
  if (held.has_failed()) return kMxnetError;
  Access access = held.access();
  const bool pushed = access.push(run_job<GuardedUpdate>, job.release(), release_job<GuardedUpdate>,
                                  "mxamp_guarded_update");
  return pushed ? kOk : kMxnetError;
}
