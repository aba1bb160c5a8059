#include <vector>

#include "overlay/steps/selection.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {

Checkpoint permute_step(Checkpoint model, const Node& arguments, StepContext& context) {
  arguments.allow_keys({"tensors", "axes"});
  std::vector<int64_t> signed_axes;
  for (const Node& axis : arguments.at("axes").items()) signed_axes.push_back(axis.integer());

  for (const std::string& name : select_tensors(model.tensors, arguments.at("tensors"), context)) {
    Tensor& tensor = model.tensors.at(name);
    tensor = with_context(name, [&] {
      std::vector<size_t> axes;
      axes.reserve(signed_axes.size());
      for (const int64_t axis : signed_axes) axes.push_back(resolve_axis(tensor.shape(), axis));
      return permute(tensor, axes);
    });
  }
  return model;
}

}  // namespace graftfs
