#include "overlay/model/quant/experts.h"

#include "base/error.h"
#include "overlay/model/quant/roles.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {

bool has_expert_projections(std::string_view name) {
  return leaf_of(parent_of(module_of(name))) == "experts";
}

std::vector<NamedTensor> parted_experts(std::string_view name, const Tensor& stack,
                                        SchemeFamily family) {
  if (family == SchemeFamily::Mlx && name.ends_with(".weight")) return {};
  const std::string_view holder = parent_of(module_of(name));
  const std::vector<std::string_view> projections = projections_in(name);
  const uint64_t experts = stack.shape()[0], rows = stack.shape()[1] / projections.size();
  if (rows * projections.size() != stack.shape()[1])
    fail("{} has an odd number of rows, so it cannot be split into gate and up; `skip` it",
         shape_text(stack.shape()));
  if (experts > kMaxTensors / projections.size())
    fail("{} experts are over the limit of {} tensors", experts, kMaxTensors);

  std::vector<NamedTensor> parts;
  uint64_t start = 0;
  for (const std::string_view projection : projections) {
    if (family == SchemeFamily::Mlx) {
      const std::string_view block = holder.substr(0, holder.size() - leaf_of(holder).size());
      parts.push_back(
          {fmt::format("{}switch_mlp.{}.weight", block, projection), cut(stack, 1, start, rows)});
    } else {
      for (uint64_t expert = 0; expert < experts; ++expert)
        parts.push_back({fmt::format("{}.{}.{}.weight", holder, expert, projection),
                         cut(take(stack, expert), 0, start, rows)});
    }
    start += rows;
  }
  return parts;
}

}  // namespace graftfs
