#include "overlay/model/lora/orientation.h"

#include "base/error.h"

namespace graftfs {
namespace {

Shape lora_delta_shape(const AdaptedModule& module) {
  return {module.b->tensor.shape()[0], module.a->tensor.shape()[1]};
}

// Models with Conv1D modules use these names, but so do a few with Linear ones. The first of a
// block has more outputs than inputs, which tells them apart.
std::optional<bool> conv1d_by_sibling(const Tensors& model, const std::string& path) {
  const std::string parent = path.substr(0, path.rfind('.') + 1);
  for (const char* first : {"c_attn.weight", "c_fc.weight"}) {
    const auto found = model.find(parent + first);
    if (found == model.end() || found->second.is_absent()) continue;
    const Shape& shape = found->second.shape();
    if (shape.size() == 2 && shape[0] != shape[1]) return shape[0] < shape[1];
  }
  return std::nullopt;
}

}  // namespace

LoraOrientation::LoraOrientation(const Tensors& model, const Architecture& architecture,
                                 const LoraAdapter& adapter)
    : model_(model), architecture_(architecture), fan_in_fan_out_(adapter.options.fan_in_fan_out) {
  for (const auto& [path, module] : adapter.modules) {
    const auto weight = model.find(path + ".weight");
    if (!module.a || module.embedding || weight == model.end() ||
        architecture.is_output_head(weight->first))
      continue;
    const Shape delta = lora_delta_shape(module);
    if (delta[0] != delta[1] && weight->second.shape() == delta) fan_in_fan_out_ = false;
  }
}

bool LoraOrientation::is_transposed(const std::string& name, const AdaptedModule& module) const {
  const std::string path(module_of(name));
  const Shape& shape = model_.at(name).shape();
  const Shape straight = lora_delta_shape(module), turned = {straight[1], straight[0]};
  const bool expected = module.embedding || architecture_.is(name, Mark::Transposed) ||
                        (!architecture_.is_output_head(name) &&
                         conv1d_by_sibling(model_, path).value_or(fan_in_fan_out_));
  if (shape == (expected ? turned : straight)) return expected;
  if (shape == straight && !module.embedding) return false;
  fail("'{}' is {}, but the adapter's '{}' and '{}' make {}; is it an adapter for this model?",
       name, shape_text(shape), module.a->name, module.b->name,
       shape_text(expected ? turned : straight));
}

}  // namespace graftfs
