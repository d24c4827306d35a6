// Matrix products by oneDNN 3. MXNet's own oneDNN exports no C function, so the two never meet.
#include "../products.h"

#include <string.h>

#include <map>
#include <memory>
#include <oneapi/dnnl/dnnl.hpp>

#include "../loops.h"

namespace {

using Memory = dnnl::memory;
using Tag = Memory::format_tag;

const size_t kMaxPrepared = 512;

Memory::data_type type_of(int64_t dtype) {
  return dtype == kBfloat16 ? Memory::data_type::bf16 : Memory::data_type::f32;
}

// Never destroyed, since MXNet's threads may still be running when the process exits.
const dnnl::engine& engine() {
  static const dnnl::engine* cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

Memory::desc matrices(int64_t batch, int64_t rows, int64_t columns, int64_t dtype,
                      bool is_transposed) {
  // A vector is the same in either order, and the fast kernels are written for the plain one.
  is_transposed = is_transposed && rows > 1 && columns > 1;
  if (batch == 1) return {{rows, columns}, type_of(dtype), is_transposed ? Tag::ba : Tag::ab};
  return {{batch, rows, columns}, type_of(dtype), is_transposed ? Tag::acb : Tag::abc};
}

struct Prepared {
  explicit Prepared(const ProductForm& f) : stream(engine()) {
    const auto a = matrices(f.batch, f.m, f.k, f.operand_type, f.a_is_transposed);
    const auto c = matrices(f.batch, f.m, f.n, f.result_type, false);
    const auto bias = f.has_bias ? matrices(1, 1, f.n, kFloat32, false) : Memory::desc();
    plain_b = matrices(f.batch, f.k, f.n, f.operand_type, f.b_is_transposed);
    const Memory::desc any_b(plain_b.get_dims(), type_of(f.operand_type), Tag::any);
    const dnnl::matmul::primitive_desc found(engine(), a, f.b_is_packed ? any_b : plain_b, bias, c,
                                             {}, /*allow_empty=*/true);
    if (!found) return;
    matmul = dnnl::matmul(found);
    arguments = {{DNNL_ARG_SRC, Memory(a, engine(), nullptr)},
                 {DNNL_ARG_WEIGHTS, Memory(found.weights_desc(), engine(), nullptr)},
                 {DNNL_ARG_DST, Memory(c, engine(), nullptr)}};
    if (f.has_bias) arguments[DNNL_ARG_BIAS] = Memory(bias, engine(), nullptr);
  }

  const Memory& at(int argument, const void* data) {
    arguments.at(argument).set_data_handle(const_cast<void*>(data));
    return arguments.at(argument);
  }

  dnnl::stream stream;
  dnnl::matmul matmul;  // empty if oneDNN has no kernel for this CPU
  Memory::desc plain_b;
  std::unordered_map<int, Memory> arguments;
};

struct ByBytes {
  bool operator()(const ProductForm& a, const ProductForm& b) const {
    return memcmp(&a, &b, sizeof(ProductForm)) < 0;
  }
};

// A primitive's scratch memory belongs to the thread that made it, so each thread keeps its own.
Prepared& prepared(const ProductForm& form) {
  static thread_local auto& known = *new std::map<ProductForm, Prepared, ByBytes>;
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

bool supports(const ProductForm& form) {
  bool found = false;
  error_of([&] { found = bool(prepared(form).matmul); });
  return found;
}

int64_t packed_bytes(const ProductForm& form) {
  return prepared(form).arguments.at(DNNL_ARG_WEIGHTS).get_desc().get_size();
}

const char* pack(const ProductForm& form, const void* b, void* packed) {
  return error_of([&] {
    Prepared& product = prepared(form);
    Memory from(product.plain_b, engine(), const_cast<void*>(b));
    Memory to = product.at(DNNL_ARG_WEIGHTS, packed);
    dnnl::reorder(from, to).execute(product.stream, from, to);
    product.stream.wait();
  });
}

const char* multiply(const ProductForm& form, const void* a, const void* b, const float* bias,
                     void* c) {
  return error_of([&] {
    Prepared& product = prepared(form);
    product.at(DNNL_ARG_SRC, a);
    product.at(DNNL_ARG_WEIGHTS, b);
    product.at(DNNL_ARG_DST, c);
    if (form.has_bias) product.at(DNNL_ARG_BIAS, bias);
    product.matmul.execute(product.stream, product.arguments);
    product.stream.wait();
  });
}

const Products kProducts = {supports, packed_bytes, pack, multiply};

}  // namespace

MXAMP_EXPORT const Products* mxamp_onednn_products() { return &kProducts; }
MXAMP_EXPORT const dnnl_version_t* mxamp_onednn_version() { return dnnl_version(); }
