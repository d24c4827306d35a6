// The three passes of a convolution by oneDNN 3, which unlike MXNet's can use AMX.
#include "primitives.h"

namespace {

const auto kDirect = dnnl::algorithm::convolution_direct;

Memory::dims joined(Memory::dims first, const int64_t* extents, int64_t axes) {
  first.insert(first.end(), extents + 3 - axes, extents + 3);
  return first;
}

Memory::desc images(const ConvolutionForm& f, int64_t channels, const int64_t* extents) {
  const Tag channels_last[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {joined({f.images, channels}, extents, f.axes), type_of(f.operand_type),
          channels_last[f.axes - 1]};
}

Memory::desc plain_weights(const ConvolutionForm& f) {
  Memory::dims dims = joined({f.filters / f.groups, f.channels / f.groups}, f.kernel, f.axes);
  if (f.groups > 1) dims.insert(dims.begin(), f.groups);
  const Tag row_major[] = {Tag::abc, Tag::abcd, Tag::abcde, Tag::abcdef};
  const Tag last[] = {Tag::owi, Tag::ohwi, Tag::odhwi},
            last_in_groups[] = {Tag::gowi, Tag::gohwi, Tag::godhwi};
  const Tag moved = (f.groups > 1 ? last_in_groups : last)[f.axes - 1];
  return {dims, type_of(f.weight_type),
          f.weight_is_channels_last ? moved : row_major[dims.size() - 3]};
}

struct Prepared {
  explicit Prepared(const ConvolutionForm& f) : stream(engine()), plain(plain_weights(f)) {
    const auto data = images(f, f.channels, f.data), result = images(f, f.filters, f.result);
    const Memory::desc weights(plain.get_dims(), type_of(f.operand_type), Tag::any);
    const Memory::desc sums(plain.get_dims(), type_of(kFloat32), Tag::any);
    const auto bias =
        f.has_bias ? Memory::desc({f.filters}, type_of(kFloat32), Tag::a) : Memory::desc();
    const Memory::dims stride(f.axes, 1), pad = joined({}, f.pad, f.axes);
    Memory::dims gaps = joined({}, f.dilate, f.axes);
    for (auto& gap : gaps) --gap;
    const dnnl::convolution_forward::primitive_desc forward(
        engine(), dnnl::prop_kind::forward_training, kDirect, data, weights, bias, result, stride,
        gaps, pad, pad, {}, /*allow_empty=*/true);
    if (!forward) return;
    if (f.pass == kForward) {
      use(forward, DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST);
      if (f.has_bias) arguments[DNNL_ARG_BIAS] = Memory(bias, engine(), nullptr);
      return;
    }
    if (f.pass == kWeightGradient) {
      use(dnnl::convolution_backward_weights::primitive_desc(
              engine(), kDirect, data, sums, result, stride, gaps, pad, pad, forward, {}, true),
          DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST);
      return;
    }
    use(dnnl::convolution_backward_data::primitive_desc(engine(), kDirect, data, weights, result,
                                                        stride, gaps, pad, pad, forward, {}, true),
        DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST);
  }

  // The arguments are oneDNN's numbers for the three arrays in this pass.
  void use(const dnnl::primitive_desc& found, int data, int weights, int result) {
    if (!found) return;
    primitive = dnnl::primitive(found);
    for (int each : {data_argument = data, weight_argument = weights, result_argument = result}) {
      arguments[each] = Memory(found.query_md(dnnl::query::exec_arg_md, each), engine(), nullptr);
    }
    const Memory ours(plain, engine(), nullptr), &theirs = arguments[weights];
    reorder =
        weights == DNNL_ARG_WEIGHTS ? dnnl::reorder(ours, theirs) : dnnl::reorder(theirs, ours);
  }

  dnnl::stream stream;
  Memory::desc plain;
  dnnl::primitive primitive;  // empty if oneDNN has no kernel for this CPU
  dnnl::reorder reorder;      // between the plain weights and the kernel's layout of them
  std::unordered_map<int, Memory> arguments;
  int data_argument, weight_argument, result_argument;
};

}  // namespace

bool supports_convolution(const ConvolutionForm& form) { return supports<Prepared>(form); }

const char* convolve(const ConvolutionForm& form, const ConvolutionArrays& arrays) {
  return error_of([&] {
    Prepared& p = prepared<Prepared>(form);
    auto arguments = p.arguments;
    arguments.at(p.data_argument).set_data_handle(arrays.data);
    arguments.at(p.result_argument).set_data_handle(arrays.result);
    if (form.has_bias) arguments.at(DNNL_ARG_BIAS).set_data_handle(arrays.bias);
    Memory plain(p.plain, engine(), arrays.weights), &packed = arguments.at(p.weight_argument);
    packed = Memory(packed.get_desc(), engine());
    if (form.pass != kWeightGradient) p.reorder.execute(p.stream, plain, packed);
    p.primitive.execute(p.stream, arguments);
    if (form.pass == kWeightGradient) p.reorder.execute(p.stream, packed, plain);
    p.stream.wait();
  });
}
