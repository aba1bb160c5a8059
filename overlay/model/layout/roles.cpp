#include "overlay/model/layout/roles.h"

#include "overlay/model/quant/declaration.h"

namespace graftfs {
namespace {

constexpr std::string_view kExpertsWord = ".experts.";

}  // namespace

bool is_head(const Architecture& architecture, std::string_view name) {
  return architecture.is(name, Mark::OutputHead) || architecture.is(name, Mark::TaskHead) ||
         (architecture.is(name, Mark::OtherHead) &&
          architecture.is(architecture.memory_names(name).front(), Mark::OutputHead));
}

bool is_matrix(std::string_view name, const Tensor& tensor) {
  return tensor.shape().size() == 2 && name.ends_with(".weight");
}

bool is_linear(const Architecture& architecture, std::string_view name) {
  return architecture.is(name, Mark::SparedLinear) ||
         !(architecture.is_embedding(name) || architecture.is(name, Mark::Router) ||
           architecture.is(name, Mark::Norm) || architecture.is(name, Mark::Bare));
}

bool is_stacked_experts(const Architecture& architecture, std::string_view name,
                        const Tensor& tensor) {
  return tensor.shape().size() == 3 && !contains_any(name, {"conv", "lora"}) &&
         architecture.is(name, Mark::StackedExperts);
}

bool is_routed_expert(std::string_view name) { return contains(name, kExpertsWord); }

std::vector<std::string> projections_in(const Architecture& architecture, std::string_view name) {
  const std::string_view leaf = leaf_of(module_of(name));
  if (const Json* parts = find_path(architecture.fact("expert_parts"), leaf))
    return texts_in(*parts);
  if (leaf == "gate_up_proj") return {"gate_proj", "up_proj"};
  return {std::string(leaf)};
}

std::optional<std::string> fused_matrix_of(const Architecture& architecture,
                                           std::string_view name) {
  if (!name.ends_with(".weight")) return std::nullopt;
  const std::string_view module = module_of(name), whole = architecture.fused_leaf(module);
  if (whole.empty()) return std::nullopt;
  return std::string(module.substr(0, module.size() - leaf_of(module).size())).append(whole);
}

std::optional<std::string> fused_layer_of(const Architecture& architecture, std::string_view name,
                                          const Tensor& tensor) {
  if (!is_matrix(name, tensor) && !is_stacked_experts(architecture, name, tensor))
    return std::nullopt;
  const size_t experts = name.find(kExpertsWord);
  if (experts == std::string_view::npos || architecture.is(name, Mark::Norm))
    return fused_matrix_of(architecture, name);
  return std::string(name.substr(0, experts + kExpertsWord.size()));
}

}  // namespace graftfs
