
#include <re2/re2.h>

#include <algorithm>
#include <set>
#include <unordered_set>

#include "overlay/model/layout/experts.h"
#include "overlay/model/layout/ties.h"
#include "overlay/model/quant/config_update.h"

namespace graftfs {
namespace {

// Updates one ignore list after a step.
class IgnoreListUpdate {
 public:
  IgnoreListUpdate(const Json& list, QuantMethod method, const QuantChanges& changes)
      : method_(method),
        changes_(changes),
        layout_(changes.layout),
        entries_(texts_in(list)),
        old_rules_(ignore_rules(list, method)) {}

  std::vector<std::string> run(bool list_is_new) {
    const bool dropped = drop_entries();
    const ModuleRules kept = ignore_rules(entries_, method_);
    const auto add = [&](std::string name) {
      if (!kept.covers(name) && added_.insert(name).second) entries_.push_back(std::move(name));
    };
    if (needs_implied_head(list_is_new)) add(std::string(kUsualHead));
    if (list_is_new && lists_only_exceptions(method_))
      for (const auto& [name, tensor] : changes_.now)
        if (is_plain(tensor) && is_matrix(name, tensor) && layout_.is_head(name))
          add(std::string(module_of(name)));
    for (const auto* entry : changes_.arrived)
      if (is_plain(entry->second))
        for (std::string& name : names_for_arrival(entry->first, entry->second))
          add(std::move(name));
    if (dropped)
      for (const auto& [name, tensor] : changes_.now)
        for (std::string& alias : names_to_ignore(layout_, name, tensor, method_))
          if (old_rules_.covers(alias)) add(std::move(alias));
    if (method_ == QuantMethod::CompressedTensors) add_towers();
    if (needs_aliases()) add_aliases(dropped);
    return std::move(entries_);
  }

 private:
  bool needs_aliases() const {
    return method_ == QuantMethod::CompressedTensors || lists_only_exceptions(method_);
  }

  std::vector<std::string> aliases(const Tensors::value_type& entry) const {
    if (!needs_aliases()) return {};
    return layout_.names().module_aliases(entry.first, entry.second);
  }

  // The class `Linear` takes every module that a loader builds, whatever it is stored as.
  void add_aliases(bool dropped) {
    const ModuleRules listed = ignore_rules(entries_, method_);
    if (!listed.understood()) return;
    const auto add = [&](std::string module) {
      if (!listed.covers(module) && added_.insert(module).second)
        entries_.push_back(std::move(module));
    };
    const auto add_plain = [&](const Tensors::value_type& entry) {
      if (is_plain(entry.second)) std::ranges::for_each(aliases(entry), add);
    };
    if (dropped) std::ranges::for_each(changes_.now, add_plain);
    for (const auto* entry : changes_.arrived) add_plain(*entry);

    if (!changes_.first) return;
    for (const std::string& name : Ties(changes_.now, layout_).unstored(changes_.now))
      if (layout_.is_output_head(name))
        add(std::string(module_of(layout_.names().in_memory(name).front())));
  }

  // Drops the entries that cover a quantized weight, or that name a tensor which is gone.
  bool drop_entries() {
    std::vector<bool> wrong(entries_.size());
    for (const auto* entry : changes_.arrived) {
      if (is_plain(entry->second) || entries_.empty()) continue;
      old_rules_.mark_covering(module_of(entry->first), wrong);
      for (const std::string& alias : aliases(*entry)) old_rules_.mark_covering(alias, wrong);
    }
    std::unordered_set<std::string> gone;
    for (const auto* entry : changes_.departed) {
      const auto& [name, tensor] = *entry;
      if (format_of(tensor) != nullptr || changes_.now.contains(name)) continue;
      std::vector<std::string> names = names_to_ignore(layout_, name, tensor, method_);
      names.emplace_back(module_of(name));
      std::ranges::move(aliases(*entry), std::back_inserter(names));
      for (std::string& alias : names)
        if (old_rules_.names(alias) && alias != kUsualHead) gone.insert(std::move(alias));
    }
    std::vector<std::string> kept;
    for (size_t index = 0; index < entries_.size(); ++index)
      if (!wrong[index] && !gone.contains(entries_[index]))
        kept.push_back(std::move(entries_[index]));
    entries_ = std::move(kept);
    return entries_.size() != wrong.size();
  }

  // A tied head has no tensor, but it is a linear layer to the loader.
  bool needs_implied_head(bool list_is_new) const {
    const auto quantized_head = [](const Tensors::value_type& entry) {
      return leaf_of(module_of(entry.first)) == kUsualHead && format_of(entry.second) != nullptr;
    };
    const bool lost = std::ranges::any_of(
        changes_.departed, [&](const auto* entry) { return quantized_head(*entry); });
    return method_ != QuantMethod::Mxfp4 &&
           (list_is_new || changes_.first || lost || old_rules_.covers(kUsualHead)) &&
           std::ranges::none_of(changes_.now, quantized_head);
  }

  std::vector<std::string> names_for_arrival(const std::string& name, const Tensor& tensor) const {
    std::vector<std::string> names = names_to_ignore(layout_, name, tensor, method_);
    const QuantChanges::Entry origin = changes_.origin_of(tensor);
    if (origin == nullptr) return names;
    const std::string_view module = module_of(name), old_module = module_of(origin->first);
    if (names.empty()) {
      if (old_rules_.names(old_module)) names.emplace_back(module);
      return names;
    }
    // A module that the original list left out, such as a router, needs no entry after a move.
    const auto old_names = names_to_ignore(layout_, origin->first, origin->second, method_);
    if (leaf_of(module) == leaf_of(old_module) && !old_names.empty() &&
        !old_rules_.covers(old_names.front()) && old_rules_.understood())
      names.clear();
    return names;
  }

  // Loaders rename and fuse the modules of towers, so exact names are not enough there.
  void add_towers() {
    std::set<std::string> towers;
    for (const std::string& name : added_) towers.insert(layout_.tower_of(name));
    towers.erase("");
    if (towers.empty()) return;
    for (const auto& entry : changes_.now) {
      if (format_of(entry.second) == nullptr) continue;
      std::vector<std::string> names = aliases(entry);
      names.push_back(entry.first);
      for (const std::string& name : names)
        std::erase_if(towers, [&](std::string_view tower) { return contains(name, tower); });
    }
    for (const std::string& tower : towers)
      entries_.push_back(R"(re:(.*\.)?)" + RE2::QuoteMeta(tower) + R"(\..*)");
  }

  QuantMethod method_;
  const QuantChanges& changes_;
  const ModelLayout& layout_;
  std::vector<std::string> entries_;
  ModuleRules old_rules_;
  std::unordered_set<std::string> added_;
};

Json& new_ignore_list(Declaration& declaration) {
  const std::vector<Json*> places = declaration.places();
  Json& config = declaration.method == QuantMethod::Awq ? *places.front() : declaration.config;
  if (declaration.method == QuantMethod::CompressedTensors) return config["ignore"];
  if (declaration.method == QuantMethod::Bitsandbytes) return config["llm_int8_skip_modules"];
  if (declaration.method != QuantMethod::ModelOpt) return config["modules_to_not_convert"];
  for (auto root = places.rbegin(); root != places.rend(); ++root)
    if (value_at(**root, "quantization").is_object())
      return (**root)["quantization"]["exclude_modules"];
  return config["ignore"];
}

}  // namespace

std::vector<Json*> ignore_lists(Declaration& declaration) {
  std::vector<Json*> lists;
  const auto look_in = [&](Json& holder) {
    for (const char* key : {"ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules",
                            "llm_int8_skip_modules"})
      if (value_at(holder, key).is_array()) lists.push_back(&holder[key]);
  };
  for (Json* root : declaration.places()) {
    look_in(*root);
    if (value_at(*root, "quantization").is_object()) look_in((*root)["quantization"]);
  }
  return lists;
}

ModuleRules ignore_rules(const Json& list, QuantMethod method) {
  using enum ModuleRules::Style;
  return {texts_in(list), method == QuantMethod::CompressedTensors ? Strict
                          : method == QuantMethod::Awq             ? Substring
                                                                   : Loose};
}

std::vector<std::string> names_to_ignore(const ModelLayout& layout, std::string_view name,
                                         const Tensor& tensor, QuantMethod method) {
  if (!is_plain(tensor)) return {};
  const std::string_view module = module_of(name);
  if (is_matrix(name, tensor) && method != QuantMethod::Mxfp4) return {std::string(module)};
  if (!is_stacked_experts(layout, name, tensor)) return {};
  // transformers asks about the module that holds the stack, and vLLM about its first expert.
  std::vector<std::string> names{std::string(parent_of(module))};
  for (const std::string& projection : layout.names().projections(name))
    names.push_back(fmt::format("{}.0.{}", parent_of(module), projection));
  return names;
}

void update_ignore_lists(Declaration& declaration, const QuantChanges& changes) {
  const std::vector<Json*> lists = ignore_lists(declaration);
  for (Json* list : lists) *list = IgnoreListUpdate(*list, declaration.method, changes).run(false);
  // GPTQ and AutoRound exclude modules by their rules.
  if (!lists.empty() || declaration.method == QuantMethod::Gptq ||
      declaration.method == QuantMethod::AutoRound)
    return;
  const Json none = Json::array();
  if (IgnoreListUpdate(none, declaration.method, changes).run(false).empty()) return;
  // A list replaces the loader's default, which leaves the head plain.
  new_ignore_list(declaration) = IgnoreListUpdate(none, declaration.method, changes).run(true);
}

}  // namespace graftfs
