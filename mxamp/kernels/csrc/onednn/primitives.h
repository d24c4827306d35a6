// What the files of the oneDNN library share: the engine, prepared primitives, and errors.
// MXNet's own oneDNN exports no C function, so the two never meet.
#ifndef MXAMP_ONEDNN_PRIMITIVES_H_
#define MXAMP_ONEDNN_PRIMITIVES_H_

#include <string.h>

#include <map>
#include <oneapi/dnnl/dnnl.hpp>

#include "../loops.h"
#include "../products.h"

using Memory = dnnl::memory;
using Tag = Memory::format_tag;

inline Memory::data_type type_of(int64_t dtype) {
  return dtype == kBfloat16 ? Memory::data_type::bf16 : Memory::data_type::f32;
}

// Never destroyed, since MXNet's threads may still be running when the process exits.
inline const dnnl::engine& engine() {
  static const dnnl::engine* cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

struct ByBytes {
  template <class Form>
  bool operator()(const Form& a, const Form& b) const {
    return memcmp(&a, &b, sizeof(Form)) < 0;
  }
};

// A primitive's scratch memory belongs to the thread that made it, so each thread keeps its own.
// The result is valid until the next call.
template <class Prepared, class Form>
Prepared& prepared(const Form& form) {
  const size_t kMaxPrepared = 1024;
  static thread_local auto& known = *new std::map<Form, Prepared, ByBytes>;
  const auto found = known.find(form);
  if (found != known.end()) return found->second;
  if (known.size() >= kMaxPrepared) known.clear();
  return known.emplace(form, Prepared(form)).first->second;
}

template <class Action>
const char* error_of(Action action) {
  static thread_local char message[256];
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return strncpy(message, error.what(), sizeof(message) - 1);
  }
}

// Whether oneDNN has a kernel for this form on this CPU.
template <class Prepared, class Form>
bool supports(const Form& form) {
  bool found = false;
  error_of([&] { found = bool(prepared<Prepared>(form).primitive); });
  return found;
}

bool supports_convolution(const ConvolutionForm& form);
const char* convolve(const ConvolutionForm& form, const ConvolutionArrays& arrays);

#endif  // MXAMP_ONEDNN_PRIMITIVES_H_
