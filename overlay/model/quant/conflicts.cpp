#include <algorithm>
#include <map>
#include <set>

#include "overlay/model/names.h"
#include "overlay/model/quant/config_update.h"

namespace graftfs {
namespace {

// Counts the weights with each kind of conflict, and describes the first.
class ConflictTally {
 public:
  void add(std::string_view kind, std::string_view name, std::string_view detail = {}) {
    Kind& found = kinds_[kind];
    if (found.count++ == 0) found.first = fmt::format("{} {}{}", name, kind, detail);
  }

  void report(Diagnostics& diagnostics) const {
    for (const auto& [kind, found] : kinds_)
      diagnostics.report(code::kQuantizationConfig, "{}{}", found.first,
                         found.count > 1
                             ? fmt::format(" (and {})", count_of(found.count - 1, "more weight"))
                             : "");
  }

 private:
  struct Kind {
    std::string first;
    uint64_t count = 0;
  };
  std::map<std::string_view, Kind> kinds_;
};

void tally_ignore_list(const Tensors& tensors, const ModelLayout& layout, const Json& list,
                       const Declaration& declaration, const SettingsIndex& settings,
                       ConflictTally& tally) {
  const ModuleRules rules = ignore_rules(list, declaration.method);
  // Outside compressed-tensors, a model's own code decides which of its layers are quantized.
  const bool by_class = declaration.method == QuantMethod::CompressedTensors;
  std::set<std::string_view> quantized_leaves;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.quantized() == nullptr) continue;
    if (!by_class) quantized_leaves.insert(leaf_of(module_of(name)));
    if (rules.covers(module_of(name)))
      tally.add("is quantized, but the config's ignore list covers it", name);
  }
  if (!rules.understood() || declaration.method == QuantMethod::Other) return;
  for (const auto& [name, tensor] : tensors) {
    const std::vector<std::string> names =
        names_to_ignore(layout, name, tensor, declaration.method);
    if (names.empty() || rules.covers(names.back()) ||
        std::ranges::any_of(layout.names().modules_in_memory(name, tensor),
                            [&](const std::string& alias) { return rules.covers(alias); }))
      continue;
    const bool expected = by_class ? settings.find(names.back()) && layout.is_linear(name)
                                   : quantized_leaves.contains(leaf_of(module_of(name)));
    if (expected) tally.add("is not quantized, but the config's ignore list lacks it", name);
  }
}

void tally_fused_layers(const Tensors& tensors, const ModelLayout& layout, ConflictTally& tally) {
  std::map<std::string, const Tensors::value_type*> firsts;
  for (const auto& entry : tensors) {
    const auto& [name, tensor] = entry;
    auto layer = tensor.is_absent() ? std::nullopt : layout.names().fused_layer(name, tensor);
    if (!layer) continue;
    const auto* first = firsts.try_emplace(firsts.end(), std::move(*layer), &entry)->second;
    const QuantFormat *one = format_of(tensor), *other = format_of(first->second);
    if (one != other && (!one || !other || one->settings->key != other->settings->key))
      tally.add("is not quantized like a weight that servers fuse it with: ", name, first->first);
  }
}

}  // namespace

void check_quantization_config(const Checkpoint& checkpoint, const ModelLayout& layout,
                               Diagnostics& diagnostics) {
  if (!checkpoint.files.contains(kConfigFile)) return;
  Declaration declaration = read_declaration(checkpoint);
  const bool declared = declaration.method != QuantMethod::Undeclared;
  const SettingsIndex settings(declaration);
  ConflictTally tally;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const QuantFormat* format = format_of(tensor);
    if (format == nullptr || declaration.method == QuantMethod::Other) continue;
    if (!declared)
      tally.add("is quantized, but the config declares no quantization", name);
    else if (format->declaration->method == QuantMethod::Undeclared)
      continue;
    else if (!format->problem.empty())
      tally.add("can be moved but not decoded: ", name, format->problem);
    else if (!is_served(layout, settings, name, *format))
      tally.add("is not quantized as the config says", name);
  }
  if (declared && declaration.method != QuantMethod::Mlx) {
    // Only the first list is checked, so that no weight counts twice.
    const std::vector<Json*> lists = ignore_lists(declaration);
    tally_ignore_list(checkpoint.tensors, layout, lists.empty() ? Json::array() : *lists.front(),
                      declaration, settings, tally);
    tally_fused_layers(checkpoint.tensors, layout, tally);
  }
  tally.report(diagnostics);
}

}  // namespace graftfs
