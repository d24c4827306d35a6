// Matrix products and convolutions, which a second library provides if oneDNN is installed.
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

enum ConvolutionPass : int64_t { kForward, kDataGradient, kWeightGradient };

// The stride is 1. The data and the result have their channels last.
struct ConvolutionForm {
  int64_t images, channels, filters, groups;
  int64_t axes;  // the last so many of each three extents count
  int64_t data[3], result[3], kernel[3], dilate[3], pad[3];
  int64_t operand_type, weight_type, weight_is_channels_last;
  int64_t pass, has_bias, threads;
};

// A backward pass reads the result's gradient, and writes that of the data or of the weights.
struct ConvolutionArrays {
  void *data, *weights, *bias, *result;
};

// The calling thread must have set OpenMP to `threads`. The functions return null, or an error.
struct Products {
  bool (*supports)(const ProductForm& form);
  int64_t (*packed_bytes)(const ProductForm& form);
  const char* (*pack)(const ProductForm& form, const void* b, void* packed);
  const char* (*multiply)(const ProductForm& form, const void* a, const void* b, const float* bias,
                          void* c);
  bool (*supports_convolution)(const ConvolutionForm& form);
  const char* (*convolve)(const ConvolutionForm& form, const ConvolutionArrays& arrays);
};

// Null without the second library.
const Products* products();

#endif  // MXAMP_PRODUCTS_H_
