#include <vector>

#include "overlay/recipe/selection.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

Checkpoint apply_permute(Checkpoint model, const Node& arguments, StepContext& context) {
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

}  // namespace

Step permute_step() {
  return {"permute",
          "Reorders the axes of tensors",
          R"({tensors: "*.c_attn.weight", axes: [1, 0]})",
          Step::Form::Keys,
          {{"tensors", Takes::Patterns, kRequired, "the tensors to change"},
           {"axes", Takes::Integers, kRequired,
            "the old axes in their new order, as in torch.permute"}},
          apply_permute};
}

}  // namespace graftfs
