// How many threads the kernels use.
#ifndef MXAMP_THREADS_H_
#define MXAMP_THREADS_H_

// The count that MXNet has set for the calling thread.
int mxnet_threads();
// The count that Python has set, or else MXNet's.
int own_threads();
// Whether the calling thread shares its work with others already.
bool is_in_team();

// While it lives, OpenMP code that this thread calls, such as oneDNN's, uses `count` threads.
class TeamSize {
 public:
  explicit TeamSize(int count);
  ~TeamSize();

 private:
  const int before_;
};

#endif  // MXAMP_THREADS_H_
