#include "overlay/mergekit/groups.h"

#include <algorithm>

#include "base/text.h"
#include "overlay/model/layout/experts.h"
#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

std::optional<std::string> stack_name(std::string_view name, const ModelLayout& layout) {
  if (!layout.has(Trait::StacksExperts) || !cut_at_expert(name)) return std::nullopt;
  const auto stacks = layout.names().stacks_in_memory(name);
  return stacks.empty() ? std::nullopt : std::optional(stacks.front().stack);
}

}  // namespace

std::vector<MergeGroup> merge_groups(const Tensors& tensors, const ModelLayout& layout) {
  std::vector<MergeGroup> groups;
  std::map<std::tuple<std::string, Dtype, Shape>, MergeGroup> stacks;
  for (const auto& [name, tensor] : tensors) {
    const auto stack = stack_name(name, layout);
    if (stack && tensor.shape().size() == 2 && element_count(tensor.shape()) > 0)
      stacks[{*stack, tensor.dtype(), tensor.shape()}].push_back(name);
    else
      groups.push_back({name});
  }
  for (auto& [stack, group] : stacks)
    std::ranges::sort(groups.emplace_back(std::move(group)), natural_less);
  return groups;
}

FilterNames filter_names(std::string_view name, const ModelLayout& layout) {
  if (const auto stack = stack_name(name, layout)) return {*stack, *stack};
  const std::string in_memory = layout.names().in_memory(name).front();
  return {layout.has(Trait::StacksExperts) ? in_memory : std::string(name), in_memory};
}

Tensor stacked_as_one(const MergeGroup& group, const std::vector<Tensor>& parts) {
  if (parts.size() == 1) return parts.front();
  const auto first = cut_at_expert(group.front());
  const auto is_of_first = [&](const std::string& name) {
    return first && cut_at_expert(name).value_or(*first).number == first->number;
  };
  uint64_t per_expert = std::ranges::count_if(group, is_of_first);
  if (per_expert == 0 || parts.size() % per_expert != 0) per_expert = 1;
  const Shape& shape = parts.front().shape();
  return reshape(stack(parts), {parts.size() / per_expert, per_expert * shape[0], shape[1]});
}

std::vector<Tensor> unstacked(const MergeGroup& group, const Tensor& whole) {
  if (group.size() == 1) return {whole};
  const Shape& shape = whole.shape();
  const Tensor all = reshape(whole, {group.size(), shape[0] * shape[1] / group.size(), shape[2]});
  std::vector<Tensor> parts;
  parts.reserve(group.size());
  for (size_t i = 0; i < group.size(); ++i) parts.push_back(take(all, i));
  return parts;
}

}  // namespace graftfs
