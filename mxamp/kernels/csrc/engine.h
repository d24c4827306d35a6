// The loops over many arrays, as jobs for MXNet's dependency engine.
#ifndef MXAMP_ENGINE_H_
#define MXAMP_ENGINE_H_

#include <algorithm>
#include <unordered_set>
#include <vector>

#include "loops.h"
#include "threads.h"

namespace engine {

using Handle = void*;
enum Status { kOk = 0, kMxnetError = -1, kRowOutOfRange = -2, kUnknownRule = -3 };

// MXNet's C API, handed over by Python so that this library links against no particular build.
struct MxnetApi {
  int (*push)(void (*run)(void*, void*), void* job, void (*release)(void*), const void* context,
              Handle* reads, int n_reads, Handle* writes, int n_writes, const void* property,
              int priority, const char* name);
  int (*wait_to_read)(Handle);
  int (*get_data)(Handle, void**);
  int (*copy_handle)(Handle, Handle*);
  int (*free_handle)(Handle);
  void (*use_plain_layout)(void* storage);  // null in a build without MKLDNN
};
extern MxnetApi mxnet;

const int32_t kCpu[2] = {1, 0};  // mxnet::Context{kCPU, 0}
// FnProperty::kAsync. If the arrays of such an operation are ready, the caller's thread runs it.
const int32_t kAtOnce = 4;
// A trip through the engine's threads takes longer than this much work.
const int64_t kBlocksScannedByCaller = 8, kBlocksUpdatedByCaller = 1;

// Rows of the int64 tables that native.py builds.
struct ScanEntry { int64_t array, dtype, size; };
struct UpdateEntry { int64_t grad, rows, weight, master, dtype, size, width, height; };

inline Handle handle(int64_t address) { return reinterpret_cast<Handle>(address); }
inline int64_t address(Handle array) { return reinterpret_cast<int64_t>(array); }
// An NDArray begins with the pointer to its storage.
inline void* storage_of(Handle array) { return *static_cast<void**>(array); }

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

template <typename Job>
void run_job(void*, void* job) { static_cast<Job*>(job)->run(); }

template <typename Job>
void release_job(void* job) { delete static_cast<Job*>(job); }

}  // namespace engine

#endif  // MXAMP_ENGINE_H_
