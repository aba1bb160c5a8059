#include "overlay/model/quant/aliases.h"

#include <fmt/core.h>

#include "overlay/model/layout/roles.h"

namespace graftfs {

std::vector<std::string> transformers_aliases(const Architecture& architecture,
                                              std::string_view name, const Tensor& tensor) {
  if (tensor.is_absent() || tensor.shape().size() != 2 || !is_linear(architecture, name) ||
      (architecture.has("stacks_experts") && cut_at_expert(name)))
    return {};
  std::vector<std::string> modules;
  for (const std::string& in_memory : architecture.memory_names(name))
    if (in_memory != name && in_memory.ends_with(".weight"))
      modules.emplace_back(module_of(in_memory));
  return modules;
}

std::vector<std::string> sglang_aliases(const Architecture& architecture, std::string_view name,
                                        const Tensor& tensor) {
  if (tensor.is_absent() || !is_matrix(name, tensor) || !is_linear(architecture, name)) return {};
  std::string module(module_of(name));
  if (const auto expert = cut_at_expert(name)) {
    // It asks about a layer's first expert, and by the usual names.
    if (expert->number != 0) return {};
    for (const auto& [stored, usual] : {std::pair{".w1.weight", "gate_proj"},
                                        {".w2.weight", "down_proj"},
                                        {".w3.weight", "up_proj"}})
      if (expert->rest == stored) module = fmt::format("{}0.{}", expert->prefix, usual);
  } else if (tensor.quantized() != nullptr) {
    // It tries the class `Linear` before it looks at the parts of a fused layer.
    module = fused_matrix_of(architecture, name).value_or(module);
  }
  if (architecture.is(name, Mark::SglangDecoder) && architecture.is_mtp(name))
    if (const auto layer = cut_at_layer(module);
        layer && architecture.fact("sglang_mtp_layer") != layer->number)
      module = fmt::format("model.decoder{}", layer->rest);
  if (module == module_of(name)) return {};
  return {module};
}

std::vector<std::string> aliases_of(const Architecture& architecture, std::string_view name,
                                    const Tensor& tensor) {
  std::vector<std::string> modules = transformers_aliases(architecture, name, tensor);
  if (architecture.loader() == Loader::Sglang)
    for (std::string& module : sglang_aliases(architecture, name, tensor))
      modules.push_back(std::move(module));
  return modules;
}

}  // namespace graftfs
