// The native operators, offered to MXNet through its extension ABI (version 11, MXNet 1.9).
// That ABI is plain C. Speaking it directly means that building needs no MXNet headers.
// MXNet passes each function pointer below back to us and never calls it itself, so it serves
// as a pointer to the operator's description.
#include <string.h>

#include <memory>

#include "conversions.h"
#include "operator.h"
#include "products.h"

namespace {

struct Description {
  const Conversion* conversion;  // or else
  const OperatorEntry* entry;
};
using Op = const Description*;
using Strings = const char* const*;

const Products* connected_products = nullptr;
thread_local std::string message;

struct OperatorSet {
  const char* name;
  const OperatorEntry* table;
};

OperatorSet operator_set() {
#ifdef MXAMP_HAS_OPERATORS
  const std::string limit = getenv("MXAMP_ISA") ? getenv("MXAMP_ISA") : "";
  if (limit != "scalar" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") &&
                            __builtin_cpu_supports("avx512vl");
    if (has_avx512 && limit != "avx2") return {"avx512", kAvx512Operators};
    return {"avx2", kAvx2Operators};
  }
#endif
  return {nullptr, nullptr};
}

// Never destroyed, since MXNet's threads may still be running when the process exits.
const std::vector<Description>& descriptions() {
  static const auto* all = [] {
    auto* found = new std::vector<Description>;
    for (const Conversion& each : kConversions) found->push_back({&each, nullptr});
    for (auto* each = operator_set().table; each && each->name; ++each)
      found->push_back({nullptr, each});
    return found;
  }();
  return *all;
}

// An operator with the shapes of its arrays. MXNet passes shapes in each call too, but their
// pointers dangle once it has copied two inputs out of oneDNN's layout (c_api.cc).
struct Instance {
  // MXNet reads these three as the start of its own CustomStatefulOp.
  void* virtual_table = nullptr;
  bool ignores_warning = true, was_created = true;

  std::unique_ptr<Operator> op;
  Shapes in, out;
  bool rounds;                 // the first output is float32, and is rounded to bfloat16
  std::string needs_gradient;  // a 0 for each input that needs none
};

template <class Action>
int succeeds(Action action) {
  try {
    action();
    return 1;
  } catch (const std::exception& error) {
    message = error.what();
    return 0;
  }
}

Shapes shapes_from(uint32_t** extents, const int* ndims, int n, const Operator* op) {
  Shapes shapes;
  for (int i = 0; i < n; ++i) {
    // The ABI cannot express an unknown extent; the graph pass then takes MXNet's own operators.
    require(ndims[i] >= 0, "a shape is not known");
    shapes.emplace_back(extents[i], extents[i] + ndims[i]);
    const bool is_known = std::count(shapes[i].begin(), shapes[i].end(), uint32_t(-1)) == 0;
    require(is_known || (op && op->completes(i, n)), "a shape is not known");
  }
  return shapes;
}

// MXNet frees what this allocates.
void hand_over(const Shapes& shapes, uint32_t*** extents, int** ndims) {
  *ndims = static_cast<int*>(malloc(sizeof(int) * shapes.size()));
  *extents = static_cast<uint32_t**>(malloc(sizeof(uint32_t*) * shapes.size()));
  for (size_t i = 0; i < shapes.size(); ++i) {
    (*ndims)[i] = shapes[i].size();
    (*extents)[i] = static_cast<uint32_t*>(malloc(sizeof(uint32_t) * (shapes[i].size() + 1)));
    std::copy(shapes[i].begin(), shapes[i].end(), (*extents)[i]);
  }
}

Tensors tensors_from(void** data, const int* dtypes, const Shapes& shapes) {
  Tensors tensors;
  for (size_t i = 0; i < shapes.size(); ++i) tensors.push_back({data[i], dtypes[i], shapes[i]});
  return tensors;
}

}  // namespace

const Products* products() { return connected_products; }
MXAMP_EXPORT void mxamp_use_products(const Products* given) { connected_products = given; }
// Null if this CPU or this build has none.
MXAMP_EXPORT const char* mxamp_operator_instruction_set() { return operator_set().name; }

MXAMP_EXPORT int _opVersion() { return 11; }
MXAMP_EXPORT int initialize(int mxnet_version) { return mxnet_version / 100 == 109; }
MXAMP_EXPORT int _opRegSize() { return descriptions().size(); }
MXAMP_EXPORT void _opCallFree(void* memory) { free(memory); }
MXAMP_EXPORT int _msgSize() { return !message.empty(); }

// MXNet asks for the count again after each message, so one that has been read is dropped.
MXAMP_EXPORT int _msgGet(int, const char** text) {
  static thread_local std::string last;
  last = std::move(message);
  message.clear();
  *text = last.c_str();
  return 1;
}

MXAMP_EXPORT void _opRegGet(int index, const char** name, int* is_subgraph,
                            Strings* forward_devices, const Op** forward, int* n_forward,
                            Strings* backward_devices, const Op** backward, int* n_backward,
                            Strings* stateful_devices, const Op** create, int* n_stateful,
                            Op* parse, Op* infer_type, Op* infer_storage, Op* infer_shape,
                            Op* mutate) {
  static const char* const devices[] = {"cpu"};
  static Op op;  // MXNet copies it before it asks for the next one
  *parse = *infer_type = *infer_storage = *infer_shape = op = &descriptions()[index];
  *mutate = nullptr;
  *name = op->entry ? op->entry->name : op->conversion->name;
  *forward_devices = *backward_devices = *stateful_devices = devices;
  *forward = *backward = *create = &op;
  *n_forward = *n_backward = op->entry == nullptr;
  *n_stateful = op->entry != nullptr;
  *is_subgraph = 0;
}

MXAMP_EXPORT int _opCallParseAttrs(Op, Strings keys, Strings values, int n, int* n_inputs,
                                   int* n_outputs) {
  *n_inputs = *n_outputs = 1;
  for (int i = 0; i < n; ++i) {
    if (strcmp(keys[i], "num_args") == 0) *n_inputs = atoi(values[i]);
    if (strcmp(keys[i], "num_outputs") == 0) *n_outputs = atoi(values[i]);
  }
  return 1;
}

MXAMP_EXPORT int _opCallInferType(Op op, Strings keys, Strings values, int n, int* in, int n_in,
                                  int* out, int n_out) {
  return succeeds([&] {
    if (op->conversion) {
      if (op->conversion != kChecksums) *in = op->conversion->from;
      *out = op->conversion->to;
      return;
    }
    const Attributes attrs(keys, values, n);
    const std::unique_ptr<Operator> made(op->entry->create(attrs));
    for (int i = 0; i < n_in; ++i) {
      if (in[i] < 0) in[i] = kFloat32;
      require(made->takes(i, in[i]), "an input has a dtype that it does not take");
    }
    for (int i = 0; i < n_out; ++i) out[i] = made->output_type(i, attrs.dtype("out_type"));
  });
}

// MXNet's default for extensions rejects a storage type that is merely not known yet.
MXAMP_EXPORT int _opCallInferSType(Op, Strings, Strings, int, int* in, int n_in, int* out,
                                   int n_out) {
  const int kDense = 0;
  if (*std::max_element(in, in + n_in) > kDense) return 0;
  std::fill(in, in + n_in, kDense);
  std::fill(out, out + n_out, kDense);
  return 1;
}

MXAMP_EXPORT int _opCallInferShape(Op op, Strings keys, Strings values, int n, uint32_t** extents,
                                   int* ndims, int n_in, uint32_t*** in_extents, int** in_ndims,
                                   uint32_t*** out_extents, int** out_ndims, int n_out) {
  return succeeds([&] {
    const std::unique_ptr<Operator> made(op->entry ? op->entry->create({keys, values, n})
                                                   : nullptr);
    Shapes in = shapes_from(extents, ndims, n_in, made.get());
    const Shapes out =
        made ? made->shapes(in) : Shapes{op->conversion == kChecksums ? Shape{n_in} : in[0]};
    require(int(out.size()) == n_out, "num_outputs is wrong");
    hand_over(in, in_extents, in_ndims);
    hand_over(out, out_extents, out_ndims);
  });
}

// Forward and backward alike convert their first input. Further arguments are left undeclared.
MXAMP_EXPORT int _opCallFCompute(Op op, Strings keys, Strings values, int n, const int64_t**, int*,
                                 void** in, int* in_types, size_t*, Strings, int*, int n_in,
                                 const int64_t** shapes, int* ndims, void** out, int* out_types) {
  if (op->conversion == kChecksums) {
    const Shape bytes = Attributes(keys, values, n).integers("bytes");
    for (int i = 0; i < n_in; ++i) static_cast<uint64_t*>(*out)[i] = checksum(in[i], bytes[i]);
    return 1;
  }
  int64_t size = 1;
  for (int axis = 0; axis < *ndims; ++axis) size *= (*shapes)[axis];
  convert(*in, *in_types, op->conversion->via, *out, *out_types, size);
  return 1;
}

MXAMP_EXPORT int _opCallCreateOpState(Op op, Strings keys, Strings values, int n, const char*, int,
                                      uint32_t** extents, int* ndims, int n_in, const int*,
                                      Instance** result) {
  return succeeds([&] {
    const Attributes attrs(keys, values, n);
    auto instance = std::make_unique<Instance>();
    instance->op.reset(op->entry->create(attrs));
    instance->in = shapes_from(extents, ndims, n_in, nullptr);
    instance->out = instance->op->shapes(instance->in);
    instance->rounds = attrs.integer("rounds");
    instance->needs_gradient = attrs.text("needs_gradient");
    instance->needs_gradient.resize(n_in, '1');
    *result = instance.release();
  });
}

MXAMP_EXPORT int _opCallDestroyOpState(Instance* instance) {
  delete instance;
  return 1;
}

// A backward pass is given the outputs' gradients, then the inputs, then the outputs.
MXAMP_EXPORT int _opCallFStatefulCompute(
    int is_forward, Instance* instance, void*, void*, void** in, int* in_types, void*, void*, void*,
    int, void*, void*, void** out, int* out_types, void*, void*, void*, int,
    // Allocators and a stream, then the descriptions of sparse arrays.
    void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
    void*, void*, void*, void*, Generators generators) {
  return succeeds([&] {
    if (is_forward) {
      instance->op->forward(tensors_from(in, in_types, instance->in),
                            tensors_from(out, out_types, instance->out), generators);
      int64_t size = instance->rounds;
      for (int64_t extent : instance->out[0]) size *= extent;
      return convert(*out, kFloat32, kBfloat16, *out, kFloat32, size);
    }
    const size_t inputs = instance->out.size(), outputs = inputs + instance->in.size();
    Tensors results = tensors_from(out, out_types, instance->in);
    for (size_t i = 0; i < results.size(); ++i) {
      if (instance->needs_gradient[i] == '0') results[i].data = nullptr;
    }
    instance->op->backward(tensors_from(in + inputs, in_types + inputs, instance->in),
                           tensors_from(in + outputs, in_types + outputs, instance->out),
                           {tensors_from(in, in_types, instance->out), results});
  });
}

// MXNet insists on finding these, though we have no mutable inputs, partitioners or passes.
#define MXAMP_UNUSED(name) MXAMP_EXPORT int name() { return 0; }
MXAMP_UNUSED(_opCallMutateInputs)
MXAMP_UNUSED(_partRegSize) MXAMP_UNUSED(_partRegGetCount) MXAMP_UNUSED(_partRegGet)
MXAMP_UNUSED(_partCallSupportedOps) MXAMP_UNUSED(_partCallCreateSelector)
MXAMP_UNUSED(_partCallSelect) MXAMP_UNUSED(_partCallSelectInput)
MXAMP_UNUSED(_partCallSelectOutput) MXAMP_UNUSED(_partCallFilter) MXAMP_UNUSED(_partCallReset)
MXAMP_UNUSED(_partCallReviewSubgraph)
MXAMP_UNUSED(_passRegSize) MXAMP_UNUSED(_passRegGet) MXAMP_UNUSED(_passCallGraphPass)
