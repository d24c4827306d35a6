// Matrix products by oneDNN 3, and the table by which the operators reach this library.
#include "primitives.h"

namespace {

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
    primitive = dnnl::matmul(found);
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
  dnnl::matmul primitive;  // empty if oneDNN has no kernel for this CPU
  Memory::desc plain_b;
  std::unordered_map<int, Memory> arguments;
};

int64_t packed_bytes(const ProductForm& form) {
  return prepared<Prepared>(form).arguments.at(DNNL_ARG_WEIGHTS).get_desc().get_size();
}

const char* pack(const ProductForm& form, const void* b, void* packed) {
  return error_of([&] {
    Prepared& product = prepared<Prepared>(form);
    Memory from(product.plain_b, engine(), const_cast<void*>(b));
    Memory to = product.at(DNNL_ARG_WEIGHTS, packed);
    dnnl::reorder(from, to).execute(product.stream, from, to);
    product.stream.wait();
  });
}

const char* multiply(const ProductForm& form, const void* a, const void* b, const float* bias,
                     void* c) {
  return error_of([&] {
    Prepared& product = prepared<Prepared>(form);
    product.at(DNNL_ARG_SRC, a);
    product.at(DNNL_ARG_WEIGHTS, b);
    product.at(DNNL_ARG_DST, c);
    if (form.has_bias) product.at(DNNL_ARG_BIAS, bias);
    product.primitive.execute(product.stream, product.arguments);
    product.stream.wait();
  });
}

const Products kProducts = {supports<Prepared>, packed_bytes,         pack,
                            multiply,           supports_convolution, convolve};

}  // namespace

MXAMP_EXPORT const Products* mxamp_onednn_products() { return &kProducts; }
MXAMP_EXPORT const dnnl_version_t* mxamp_onednn_version() { return dnnl_version(); }
