#include "overlay/steps/selection.h"

namespace graftfs {

Checkpoint zero_step(Checkpoint model, const Node& arguments, StepContext& context) {
  for (const auto& name : select_tensors(model.tensors, tensors_argument(arguments), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] {
      const uint64_t size = tensor.data()->size();
      if (tensor.dtype() == Dtype::F8_E8M0) fail("F8_E8M0 has no zero; leave it out of the step");
      return Tensor(tensor.dtype(), tensor.shape(), zero_data(size));
    });
  }
  return model;
}

}  // namespace graftfs
