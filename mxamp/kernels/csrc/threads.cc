#include "threads.h"

#include <pthread.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "loops.h"

static int chosen = 0;

int mxnet_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

int own_threads() { return chosen > 0 ? chosen : mxnet_threads(); }

bool is_in_team() {
#ifdef _OPENMP
  return omp_in_parallel();
#else
  return false;
#endif
}

static void set_threads(int count) {
#ifdef _OPENMP
  omp_set_num_threads(count);
#endif
}

TeamSize::TeamSize(int count) : before_(mxnet_threads()) { set_threads(count); }
TeamSize::~TeamSize() { set_threads(before_); }

// Zero follows MXNet. Returns whether the library was built with threads at all.
MXAMP_EXPORT int mxamp_use_threads(int count) {
  // OpenMP hangs in a forked child, such as a DataLoader's worker, if it starts a team there.
  static const int registered = pthread_atfork(nullptr, nullptr, [] { chosen = 1; });
  chosen = registered == 0 ? count : 0;
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}
