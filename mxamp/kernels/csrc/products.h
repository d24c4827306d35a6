// Matrix products, which a second library provides if oneDNN is installed.
#ifndef MXAMP_PRODUCTS_H_
#define MXAMP_PRODUCTS_H_

#include <stdint.h>

// For each of `batch` pairs of dense row-major matrices, c[m, n] = a[m, k] b[k, n] + bias[n].
// All fields have one type, so that two of these can be compared as bytes.
struct ProductForm {
  int64_t batch, m, n, k;
  int64_t a_is_transposed, b_is_transposed;
  int64_t operand_type, result_type;  // the sums and the bias are float32
  int64_t has_bias;
  int64_t b_is_packed;  // for a matrix that is used many times
  int64_t threads;
};

// The calling thread must have set OpenMP to `threads`. The functions return null, or an error.
struct Products {
  bool (*supports)(const ProductForm& form);
  int64_t (*packed_bytes)(const ProductForm& form);
  const char* (*pack)(const ProductForm& form, const void* b, void* packed);
  const char* (*multiply)(const ProductForm& form, const void* a, const void* b, const float* bias,
                          void* c);
};

// Null without the second library.
const Products* products();

#endif  // MXAMP_PRODUCTS_H_
