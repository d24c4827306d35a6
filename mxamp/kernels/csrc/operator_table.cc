// Every file in operators/, as one table. This is compiled once for each instruction set, and all
// that it defines is private to it, so that the linker cannot mix the sets.
#include <float.h>
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <numeric>
#include <sstream>

#include "operator.h"
#include "products.h"
#include "slabs.h"
#include "threads.h"

namespace {
// Each header builds on those above it.
#include "operators/support/values.h"
#include "operators/support/functions.h"
#include "operators/support/layouts.h"
#include "operators/support/images.h"
#include "operators/support/masks.h"
#include "operators/support/softmaxing.h"
#include "operators/support/multiply.h"
#include "operators/support/convolving.h"
#include "operators/support/panels.h"
#include "operators/support/sweeps.h"
#include "operators/support/sweeping.h"
#include "operators/support/winograd.h"
#include "operators/support/convolving_float32.h"
#include "all_operators.h"

template <class Op>
Operator* create(const Attributes& attrs) {
  return new Op(attrs);
}
}  // namespace

#define MXAMP_ENTRY(name) {"_mxamp_" #name, create<name##_operator::Op>},
const OperatorEntry MXAMP_TABLE[] = {MXAMP_EACH_OPERATOR(MXAMP_ENTRY){nullptr, nullptr}};
