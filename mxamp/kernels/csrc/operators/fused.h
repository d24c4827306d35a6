// Any number of pointwise, broadcast and reducing operators as one: (inputs...). mxamp/compiler/
// writes its `program`, which serves all shapes that broadcast in the same way.

// Each header builds on those above it.
#include "support/primitives.h"
#include "support/programs.h"
#include "support/tiling.h"
#include "support/stages.h"

struct Op : Operator {
  explicit Op(const Attributes& attrs)
      : program(parsed<Program>(attrs.text("program"))), tensors(program.tensors.size()) {}

  Shapes shapes(Shapes& in) override {
    require(in.size() == program.inputs, "the inputs do not fit the program");
    extents = program.extents;
    for (size_t i = 0; i < in.size(); ++i) {
      const Layout& layout = program.tensors[i].layout;
      require(layout.size() == in[i].size(), "an input has the wrong number of axes");
      for (size_t dim = 0; dim < layout.size(); ++dim) {
        const int64_t known = size_of(layout[dim]);
        for (int64_t axis : layout[dim]) {
          if (!extents[axis]) extents[axis] = in[i][dim] / known;
        }
        const auto is_known = [&](int64_t axis) { return extents[axis] > 0; };
        const bool has_all = std::all_of(layout[dim].begin(), layout[dim].end(), is_known);
        require(has_all && size_of(layout[dim]) == in[i][dim], "the inputs' shapes do not match");
      }
    }
    Shapes out(program.outputs);
    for (size_t i = 0; i < out.size(); ++i) {
      for (const Shape& axes : program.tensors[in.size() + i].layout)
        out[i].push_back(size_of(axes));
    }
    return out;
  }

  bool takes(int input, int dtype) const override {
    return Operator::takes(input, dtype) || is_integer(dtype);
  }

  int output_type(int output, int) const override {
    return program.tensors[program.inputs + output].detail[0];
  }

  void forward(const Tensors& in, const Tensors& out, Generators) override {
    tensors.assign(tensors.size(), Buffer());
    for (size_t i = 0; i < out.size(); ++i) tensors[in.size() + i] = Buffer(out[i]);
    for (const Stage& stage : program.forward) run(stage, in, tensors, {});
    if (program.backward.empty()) tensors.assign(tensors.size(), Buffer());
  }

  bool reads_input(int input, const std::string&) const override {
    return program.tensors[input].is_read_in_backward;
  }

  bool is_cheap() const override { return true; }

  // The sums and maxima of the forward pass still hold.
  void repeat(const Tensors& in, const Tensors& out) override {
    if (program.backward.empty()) return forward(in, out, nullptr);
    for (size_t i = 0; i < out.size(); ++i) tensors[in.size() + i] = Buffer(out[i]);
    for (const Stage& stage : program.forward) {
      if (stage.writes_output) run(stage, in, tensors, {});
    }
  }

  void backward(const Tensors& in, const Tensors&, const Gradients& grads) override {
    Tensors gradients = grads.of_inputs;
    gradients.insert(gradients.end(), grads.of_outputs.begin(), grads.of_outputs.end());
    // Below BlockGrad MXNet passes zeros, which an infinite derivative would turn into NaN.
    const bool is_idle = std::all_of(grads.of_outputs.begin(), grads.of_outputs.end(), is_zero);
    for (size_t i = 0; i < in.size(); ++i) {
      const bool is_written = !is_idle && program.tensors[i].has_gradient;
      if (gradients[i].data && !is_written) fill_zeros(gradients[i], product_of(in[i].shape));
    }
    std::vector<Buffer> with_temporaries = tensors;
    if (is_idle) return;
    for (const Stage& stage : program.backward) run(stage, in, with_temporaries, gradients);
  }

  void run(const Stage& stage, const Tensors& in, std::vector<Buffer>& values,
           const Tensors& gradients) const {
    std::vector<Buffer> inputs(in.size());
    std::vector<Access> accesses(stage.code.size());
    for (size_t at = 0; at < accesses.size(); ++at) {
      const Instruction& step = stage.code[at];
      if (step.kind == Instruction::kApply) continue;
      const size_t i = step.tensor;
      Buffer& held = i < in.size() ? inputs[i] : values[i];
      if (!step.is_gradient && !held)
        held = i < in.size() ? as_floats(in[i]) : made(program.tensors[i], gradients);
      accesses[at] = access(step, step.is_gradient ? Values(gradients[i]) : held, stage.axes);
    }
    StageRun(stage, permuted(extents, stage.axes), std::move(accesses)).run();
  }

  Access access(const Instruction& step, Values start, const Shape& axes) const {
    Shape strides(extents.size());
    int64_t size = 1;
    const Layout& layout = program.tensors[step.tensor].layout;
    for (auto dim = layout.rbegin(); dim != layout.rend(); ++dim) {
      for (auto axis = dim->rbegin(); axis != dim->rend(); size *= extents[*axis++])
        strides[*axis] = size;
    }
    const int64_t offset = step.part_axis < 0 ? 0 : step.part * strides[step.part_axis];
    return {start + offset, permuted(strides, axes), size};
  }

  // A tensor that is neither an input nor an output.
  Buffer made(const ProgramTensor& tensor, const Tensors& gradients) const {
    int64_t size = 1;
    for (const Shape& axes : tensor.layout) size *= size_of(axes);
    const Buffer buffer(size);
    float* values = buffer.floats();
    if (tensor.kind == "constant") *values = from_bits(tensor.detail[0]);
    if (tensor.kind == "size") *values = size_of(tensor.detail);
    if (tensor.kind == "position") std::iota(values, values + size, 0);
    if (tensor.kind == "has_gradient")
      *values = !is_zero(gradients[program.inputs + tensor.detail[0]]);
    return buffer;
  }

  // An axis whose extent is not known yet counts as 1.
  int64_t size_of(const Shape& axes) const {
    int64_t size = 1;
    for (int64_t axis : axes) size *= std::max<int64_t>(extents[axis], 1);
    return size;
  }

  static bool is_integer(int dtype) { return dtype == kInt32 || dtype == kInt64 || dtype == kBool; }

  static Buffer as_floats(const Tensor& tensor) {
    const int64_t size = product_of(tensor.shape);
    if (!is_integer(tensor.dtype)) return converted(tensor, tensor.dtype);
    const Buffer result(size);
    const auto convert = [&](auto* from) {
      each_run(size,
               [&](int64_t at, int64_t n) { std::copy_n(from + at, n, result.floats() + at); });
    };
    if (tensor.dtype == kInt32) convert(static_cast<const int32_t*>(tensor.data));
    if (tensor.dtype == kInt64) convert(static_cast<const int64_t*>(tensor.data));
    if (tensor.dtype == kBool) convert(static_cast<const uint8_t*>(tensor.data));
    return result;
  }

  static bool is_zero(const Tensor& tensor) {
    const char* bytes = static_cast<const char*>(tensor.data);
    return !*bytes &&
           !memcmp(bytes, bytes + 1, product_of(tensor.shape) * item_size(tensor.dtype) - 1);
  }

  const Program& program;
  Shape extents;
  std::vector<Buffer> tensors;  // the forward pass's temporaries are kept for the backward pass
};
