// What an operator is: one file in operators/, which defines `struct Op : Operator`.
//
// An operator reads float32 and bfloat16 in any mix, computes in float32, and writes the dtype that
// its attribute `out_type` names. Each gradient has the dtype of its input. MXNet makes one
// instance for a forward pass and its backward pass, so members may carry values between the two.
#ifndef MXAMP_OPERATOR_H_
#define MXAMP_OPERATOR_H_

#include <stdint.h>
#include <stdlib.h>

#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "loops.h"

using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;

// Values in row-major order. A gradient that nothing needs has no data.
struct Tensor {
  void* data;
  int dtype;
  Shape shape;
};
using Tensors = std::vector<Tensor>;

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

class Attributes {
 public:
  Attributes(const char* const* keys, const char* const* values, int n) {
    for (int i = 0; i < n; ++i) texts_[keys[i]] = values[i];
  }
  explicit Attributes(const std::map<std::string, std::string>& texts) : texts_(texts) {}
  std::string text(const char* key) const {
    const auto found = texts_.find(key);
    return found == texts_.end() ? "" : found->second;
  }
  // A fraction is passed as the bits of a double, since parsing one would depend on the locale.
  double number(const char* key, double otherwise = 0) const {
    union {
      uint64_t bits;
      double value;
    } parsed = {strtoull(text(key).c_str(), nullptr, 16)};
    return text(key).empty() ? otherwise : parsed.value;
  }
  int64_t integer(const char* key) const { return atoll(text(key).c_str()); }
  // Written with spaces between them.
  Shape integers(const char* key) const {
    const std::string all = text(key);
    Shape found;
    char* end = nullptr;
    for (const char* at = all.c_str(); found.push_back(strtoll(at, &end, 10)), end != at;) at = end;
    found.pop_back();
    return found;
  }
  int dtype(const char* key) const { return text(key) == "bfloat16" ? kBfloat16 : kFloat32; }

 private:
  std::map<std::string, std::string> texts_;
};

// MXNet's generators for parallel sampling, which `mx.random.seed` seeds.
using Generators = std::mt19937*;

struct Gradients {
  const Tensors& of_outputs;
  const Tensors& of_inputs;
};

class Operator {
 public:
  virtual ~Operator() {}
  // The outputs' shapes. It is called before `forward`, and may complete the inputs' shapes.
  virtual Shapes shapes(Shapes& in) = 0;
  // Whether `shapes` fills in this input's shape, so that it need not be known before.
  virtual bool completes(int input, int inputs) const { return false; }
  virtual bool takes(int input, int dtype) const { return dtype == kFloat32 || dtype == kBfloat16; }
  virtual int output_type(int output, int out_type) const { return out_type; }
  virtual void forward(const Tensors& in, const Tensors& out, Generators generators) = 0;
  virtual void backward(const Tensors& in, const Tensors& out, const Gradients& grads) = 0;

  // A region plans its memory by these. `backward` may be given no data for what it does not read.
  // `needs_gradient` has a '1' for each input whose gradient is wanted.
  virtual bool reads_input(int input, const std::string& needs_gradient) const { return true; }
  virtual bool reads_results() const { return false; }
  virtual bool is_view() const { return false; }
  // Whether `repeat` takes about as long as a copy.
  virtual bool is_cheap() const { return false; }
  // Gives the results of the latest `forward` again. Without generators, a mask stays as it is.
  virtual void repeat(const Tensors& in, const Tensors& out) { forward(in, out, nullptr); }
};

struct OperatorEntry {
  const char* name;  // null ends a table
  Operator* (*create)(const Attributes&);
};

// The same operators, compiled for each instruction set.
extern const OperatorEntry kAvx2Operators[];
extern const OperatorEntry kAvx512Operators[];

#endif  // MXAMP_OPERATOR_H_
