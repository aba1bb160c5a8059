#include "overlay/recipe/selection.h"

namespace graftfs {
namespace {

Checkpoint apply_zero(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const auto& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] {
      const uint64_t size = tensor.data()->size();
      if (tensor.dtype() == Dtype::F8_E8M0) fail("F8_E8M0 has no zero; leave it out of the step");
      return Tensor(tensor.dtype(), tensor.shape(), zero_data(size));
    });
  }
  return model;
}

}  // namespace

Step zero_step() {
  return {"zero",
          "Sets every value of tensors to zero",
          R"("*.lora_B.weight")",
          Step::Form::KeysOrShort,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"}},
          apply_zero,
          Step::Gguf::Works};
}

}  // namespace graftfs
