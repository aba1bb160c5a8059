// These merge methods work element by element, with no statistics of the whole tensor.

#include "overlay/model/merge/method.h"

namespace graftfs {
namespace {

DataPtr merge_linear(const MergeInputs& inputs) {
  std::vector<double> weights = inputs.of_each_model("weight");
  if (inputs.shared.at("normalize") != 0) normalize_weights(weights);
  return with_offsets("linear", inputs.tensors, weights);
}

DataPtr merge_passthrough(const MergeInputs& inputs) {
  return with_offsets("passthrough", inputs.tensors, inputs.of_each_model("scale"));
}

DataPtr merge_nearswap(const MergeInputs& inputs) {
  const auto t = static_cast<float>(inputs.shared.at("t"));
  if (t <= 0) return inputs.tensors.base;
  return make_job(inputs.tensors, {"nearswap", fmt::format("1 {:a}", t),
                                   [t](const Operands& operands, uint64_t /*first*/, Bytes out) {
                                     return swap_near(operands, t, out);
                                   }});
}

}  // namespace

std::vector<MergeMethod> linear_methods() {
  using enum MergeMethod::Base;
  using enum MergeParameter::Of;
  constexpr auto kFlag = MergeParameter::Type::Flag;
  return {{"linear",
           Ignored,
           1,
           MergeMethod::kMostModels,
           {{"weight", Model}, {"normalize", Merge, 1, kFlag}},
           merge_linear},
          {"passthrough", Ignored, 1, 1, {{"scale", Model, 1}}, merge_passthrough},
          {"nearswap", Required, 1, 1, {{"t", Merge}}, merge_nearswap}};
}

}  // namespace graftfs
