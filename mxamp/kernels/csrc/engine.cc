// Scans and updates whose arrays are waited for first, each as one operation of MXNet's engine.
#include "engine.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <future>
#include <memory>

using namespace engine;

MxnetApi engine::mxnet;

MXAMP_EXPORT void mxamp_connect(void* push, void* wait_to_read, void* get_data, void* copy_handle,
                                void* free_handle, void* use_plain_layout) {
  mxnet.push = reinterpret_cast<decltype(mxnet.push)>(push);
  mxnet.wait_to_read = reinterpret_cast<decltype(mxnet.wait_to_read)>(wait_to_read);
  mxnet.get_data = reinterpret_cast<decltype(mxnet.get_data)>(get_data);
  mxnet.copy_handle = reinterpret_cast<decltype(mxnet.copy_handle)>(copy_handle);
  mxnet.free_handle = reinterpret_cast<decltype(mxnet.free_handle)>(free_handle);
  mxnet.use_plain_layout = reinterpret_cast<decltype(mxnet.use_plain_layout)>(use_plain_layout);
}

// Waits for the arrays, and tells whether an operator that they depend on has failed. The engine
// then leaves the probe out. Unlike MXNet's own waits, this does not clear the error.
MXAMP_EXPORT int mxamp_has_failed(const Handle* arrays, int64_t n) {
  struct Probe {
    std::promise<bool> was_left_out;
    bool has_run = false;
    void run() { has_run = true; }
    ~Probe() { was_left_out.set_value(!has_run); }
  };
  // One at a time. A probe of several would hold some while it waits for others, and so block a
  // Python operator that writes the former before it can finish the latter.
  return std::any_of(arrays, arrays + n, [](Handle array) {
    Probe* probe = new Probe;
    std::future<bool> answer = probe->was_left_out.get_future();
    Access access{{array}, {}};
    return !access.push(run_job<Probe>, probe, release_job<Probe>, "mxamp_probe", true) ||
           answer.get();
  });
}

// Turns an exit status of 0 into 1. Python's own exit handlers could do that only by ending the
// process at once, with other handlers not run and files not flushed.
MXAMP_EXPORT void mxamp_exit_with_failure() {
#ifdef __GLIBC__
  on_exit([](int status, void*) { fflush(nullptr), _exit(status == 0 ? 1 : status); }, nullptr);
#else
  atexit([] { fflush(nullptr), _exit(1); });
#endif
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
