#include "overlay/mergekit/groups.h"

#include <algorithm>

#include "overlay/tensor/reshape.h"

namespace graftfs {
namespace {

std::optional<std::string> stack_name(std::string_view name, const Architecture& architecture) {
  if (!architecture.has("stacks_experts") || !name.ends_with(".weight")) return std::nullopt;
  const std::string in_memory = architecture.memory_names(name).front();
  const auto expert = cut_at_expert(in_memory);
  if (!expert) return std::nullopt;
  static const Json usual{{"gate_up_proj", {"gate_proj", "up_proj"}}};
  const Json& own = architecture.fact("expert_parts");
  std::string part(leaf_of(module_of(in_memory)));
  for (const auto& item : (own.is_null() ? usual : own).items())
    if (std::count(item.value().begin(), item.value().end(), part) > 0) part = item.key();
  return std::string(expert->prefix) + part;
}

}  // namespace

std::vector<MergeBundle> bundles_of(const Tensors& tensors, const Architecture& architecture) {
  std::vector<MergeBundle> bundles;
  std::map<std::tuple<std::string, Dtype, Shape>, MergeBundle> stacks;
  for (const auto& [name, tensor] : tensors) {
    const auto stack = stack_name(name, architecture);
    if (stack && tensor.shape().size() == 2 && element_count(tensor.shape()) > 0)
      stacks[{*stack, tensor.dtype(), tensor.shape()}].push_back(name);
    else
      bundles.push_back({name});
  }
  for (auto& [stack, bundle] : stacks)
    std::ranges::sort(bundles.emplace_back(std::move(bundle)), natural_less);
  return bundles;
}

FilterNames filter_names(std::string_view name, const Architecture& architecture) {
  if (const auto stack = stack_name(name, architecture)) return {*stack, *stack};
  const std::string in_memory = architecture.memory_names(name).front();
  return {architecture.has("stacks_experts") ? in_memory : std::string(name), in_memory};
}

Tensor bundled(const MergeBundle& bundle, const std::vector<Tensor>& parts) {
  if (parts.size() == 1) return parts.front();
  const auto first = cut_at_expert(bundle.front());
  const auto is_of_first = [&](const std::string& name) {
    return first && cut_at_expert(name).value_or(*first).number == first->number;
  };
  uint64_t per_expert = std::ranges::count_if(bundle, is_of_first);
  if (per_expert == 0 || parts.size() % per_expert != 0) per_expert = 1;
  const Shape& shape = parts.front().shape();
  return reshape(stack(parts), {parts.size() / per_expert, per_expert * shape[0], shape[1]});
}

std::vector<Tensor> unbundled(const MergeBundle& bundle, const Tensor& whole) {
  if (bundle.size() == 1) return {whole};
  const Shape& shape = whole.shape();
  const Tensor all = reshape(whole, {bundle.size(), shape[0] * shape[1] / bundle.size(), shape[2]});
  std::vector<Tensor> parts;
  parts.reserve(bundle.size());
  for (size_t i = 0; i < bundle.size(); ++i) parts.push_back(take(all, i));
  return parts;
}

}  // namespace graftfs
