// The loops for any CPU, and the choice of instruction set.
#include <stdlib.h>
#include <string.h>

#include "loops_generic.h"

const Loops kScalarLoops = make_loops<ScalarLanes>("scalar");

static const Loops& choose_loops() {
#ifdef MXAMP_HAS_AVX2
  const char* forced = getenv("MXAMP_ISA");
  if (forced != nullptr && strcmp(forced, "scalar") == 0) return kScalarLoops;
  // Every CPU with AVX2 has F16C, which older compilers cannot ask for by name.
  if (__builtin_cpu_supports("avx2")) return kAvx2Loops;
#endif
  return kScalarLoops;
}

const Loops& loops() {
  static const Loops& chosen = choose_loops();
  return chosen;
}

MXAMP_EXPORT const char* mxamp_instruction_set() { return loops().name; }
