#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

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

class ConflictCheck {
 public:
  ConflictCheck(Declaration declaration, const ModelLayout& layout)
      : declaration_(std::move(declaration)), settings_(declaration_), layout_(layout) {
    if (declaration_.method == QuantMethod::Undeclared || declaration_.method == QuantMethod::Mlx)
      return;
    // Only the first list is checked, so that no weight counts twice.
    const std::vector<Json*> lists = ignore_lists(declaration_);
    ignored_ = ignore_rules(lists.empty() ? Json::array() : *lists.front(), declaration_.method);
  }

  void run(const Tensors& tensors, Diagnostics& diagnostics) {
    std::vector<const Entry*> plain;
    for (const Entry& entry : tensors) {
      if (const QuantFormat* format = format_of(entry.second))
        check_quantized(entry.first, *format);
      else if (ignored_)
        plain.push_back(&entry);
      if (ignored_ && !entry.second.is_absent()) check_fused(entry);
    }
    if (ignored_ && ignored_->understood() && declaration_.method != QuantMethod::Other &&
        !lists_only_exceptions(declaration_.method))
      for (const Entry* entry : plain) check_plain(entry->first, entry->second);
    tally_.report(diagnostics);
  }

 private:
  using Entry = Tensors::value_type;

  // Outside compressed-tensors, a model's own code decides which of its layers are quantized.
  bool goes_by_config() const { return declaration_.method == QuantMethod::CompressedTensors; }

  void check_quantized(std::string_view name, const QuantFormat& format) {
    if (!goes_by_config()) quantized_leaves_.insert(leaf_of(module_of(name)));
    if (ignored_ && ignored_->covers(module_of(name)))
      tally_.add("is quantized, but the config's ignore list covers it", name);
    if (declaration_.method == QuantMethod::Undeclared)
      return tally_.add("is quantized, but the config declares no quantization", name);
    if (declaration_.method == QuantMethod::Other ||
        format.declaration->method == QuantMethod::Undeclared)
      return;
    if (!format.problem.empty())
      tally_.add("can be moved but not decoded: ", name, format.problem);
    else if (settings_.understood() && !is_served(layout_, settings_, name, format) &&
             !is_served_in_memory(name, format))
      tally_.add("is not quantized as the config says", name);
  }

  // The rules of GPTQ and AutoRound may have a module under the name that transformers gives it.
  bool is_served_in_memory(std::string_view name, const QuantFormat& format) const {
    return declaration_.layout != ColumnLayout::None &&
           std::ranges::any_of(layout_.names().in_memory(name), [&](const std::string& alias) {
             return is_served(layout_, settings_, alias, format);
           });
  }

  void check_plain(std::string_view name, const Tensor& tensor) {
    const Names names = names_to_ignore(layout_, name, tensor, declaration_.method);
    if (names.empty() || ignored_->covers(names.back()) ||
        std::ranges::any_of(layout_.names().modules_in_memory(name, tensor),
                            [&](const std::string& alias) { return ignored_->covers(alias); }))
      return;
    if (goes_by_config() ? settings_.find(names.back()) && layout_.is_linear(name)
                         : quantized_leaves_.contains(leaf_of(module_of(name))))
      tally_.add("is not quantized, but the config's ignore list lacks it", name);
  }

  void check_fused(const Entry& entry) {
    const auto& [name, tensor] = entry;
    auto layer = layout_.names().fused_layer(name, tensor);
    if (!layer) return;
    const Entry* first = firsts_.try_emplace(std::move(*layer), &entry).first->second;
    const QuantFormat *one = format_of(tensor), *other = format_of(first->second);
    if (one != other && (!one || !other || one->settings->key != other->settings->key))
      tally_.add("is not quantized like a weight that servers fuse it with: ", name, first->first);
  }

  Declaration declaration_;
  const SettingsIndex settings_;
  const ModelLayout& layout_;
  std::optional<ModuleRules> ignored_;  // Null for a method without ignore lists and fused layers.
  std::set<std::string_view> quantized_leaves_;
  std::unordered_map<std::string, const Entry*> firsts_;  // The first weight of each fused layer.
  ConflictTally tally_;
};

}  // namespace

void check_quantization_config(const Checkpoint& checkpoint, const ModelLayout& layout,
                               Diagnostics& diagnostics) {
  if (checkpoint.files.contains(kConfigFile))
    ConflictCheck(read_declaration(checkpoint), layout).run(checkpoint.tensors, diagnostics);
}

}  // namespace graftfs
