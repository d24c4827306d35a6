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
} mxnet;

const int32_t kCpu[2] = {1, 0};  // mxnet::Context{kCPU, 0}
// FnProperty::kAsync. If the arrays of such an operation are ready, the caller's thread runs it.
const int32_t kAtOnce = 4;
// A trip through the engine's threads takes longer than this much work.
const int64_t kBlocksScannedByCaller = 8, kBlocksUpdatedByCaller = 1;

// Rows of the int64 tables that native.py builds.
struct ScanEntry { int64_t array, dtype, size; };
struct UpdateEntry { int64_t grad, rows, weight, master, dtype, size, width, height; };

Handle handle(int64_t address) { return reinterpret_cast<Handle>(address); }

struct Access {
  std::vector<Handle> reads, writes;

  // Views of one array share an engine variable, and an operation that lists a written variable
  // twice waits for itself for ever. So this keeps one array of each storage, written if any is.
  void merge_views() {
    std::unordered_set<const void*> seen;
    // An NDArray begins with the pointer to its storage.
    const auto is_repeat = [&](Handle h) { return !seen.insert(*static_cast<void**>(h)).second; };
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
  void* address = nullptr;
  if (array != 0 && mxnet.get_data(handle(array), &address) != 0) return false;
  *data = static_cast<T*>(address);
  return true;
}

// Lays the tensors end to end and cuts that into equal blocks: threads share values, not tensors.
class Partition {
 public:
  void add(int64_t size) { ends_.push_back(total() + size); }
  void use_one_thread() { is_parallel_ = false; }
  int64_t blocks() const { return (total() + kBlock - 1) / kBlock; }

  // Calls visit(block, tensor, offset, count) for every piece, in parallel.
  template <typename Visit>
  void each(Visit visit) const {
    const int64_t n = blocks();
#pragma omp parallel for schedule(guided) if (n > 1 && is_parallel_) num_threads(own_threads())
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
  bool is_parallel_ = true;
};

struct Scan {
  const ScanEntry* entries;
  uint8_t* non_finite;
  double* sum_of_squares;
  std::vector<const char*> data;
  Partition partition;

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

template <typename Job>
void run_job(void*, void* job) { static_cast<Job*>(job)->run(); }

}  // namespace

MXAMP_EXPORT void mxamp_connect(void* push, void* wait_to_read, void* get_data) {
  mxnet.push = reinterpret_cast<decltype(mxnet.push)>(push);
  mxnet.wait_to_read = reinterpret_cast<decltype(mxnet.wait_to_read)>(wait_to_read);
  mxnet.get_data = reinterpret_cast<decltype(mxnet.get_data)>(get_data);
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
  Scan scan{entries, non_finite, sum_of_squares, std::vector<const char*>(n), {}};
  for (int64_t i = 0; i < n; ++i) {
    if (entries[i].size > 0 && !locate(entries[i].array, &scan.data[i])) return kMxnetError;
    scan.partition.add(entries[i].size);
  }
  if (is_small) {
    scan.partition.use_one_thread();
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
  update->states.resize(n * rule->n_states);
  update->tensors.resize(n);
  if (!locate(reinterpret_cast<int64_t>(overflowed), &update->overflowed)) return kMxnetError;
  for (int64_t i = 0; i < n; ++i) {
    const UpdateEntry& e = entries[i];
    update->partition.add(e.size);
    if (e.size == 0) continue;
    Update::Tensor& t = update->tensors[i] = {{}, nullptr, e.width, int(e.dtype)};
    if (!(locate(e.grad, &t.arrays.grad) && locate(e.rows, &t.rows) &&
          locate(e.weight, &t.arrays.weight) && locate(e.master, &t.arrays.master))) {
      return kMxnetError;
    }
    t.arrays.states = update->states.data() + i * rule->n_states;
    for (int64_t s = i * rule->n_states; s < (i + 1) * rule->n_states; ++s) {
      if (!locate(states[s], &update->states[s])) return kMxnetError;
    }
    for (int64_t r = 0; t.rows != nullptr && r < e.size / e.width; ++r) {
      if (t.rows[r] < 0 || t.rows[r] >= e.height) return kRowOutOfRange;
    }
  }
  const auto release = [](void* job) { delete static_cast<Update*>(job); };
  const bool is_short = update->partition.blocks() <= kBlocksUpdatedByCaller;
  const bool pushed = access.push(run_job<Update>, update.release(), release, "mxamp_update", is_short);
  return pushed ? kOk : kMxnetError;
}
