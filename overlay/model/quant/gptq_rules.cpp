// Keeps the rules and lists of GPTQ, AWQ and AutoRound in line with the weights.

#include <algorithm>
#include <set>
#include <unordered_set>

#include "base/error.h"
#include "overlay/model/names.h"
#include "overlay/model/quant/config_update.h"

namespace graftfs {
namespace {

constexpr const char* kKindsKey = "modules_in_block_to_quantize";

// Lists the texts of a value that may be a list of lists, or one text with commas.
Names flat_texts(const Json& value) {
  Names texts;
  if (value.is_string())
    for (const std::string_view text : split_at(value.get_ref<const std::string&>(), ","))
      texts.emplace_back(text);
  if (value.is_array())
    for (const Json& item : value) std::ranges::move(flat_texts(item), std::back_inserter(texts));
  return texts;
}

bool starts_with_any(std::string_view module, const Names& prefixes) {
  return std::ranges::any_of(prefixes,
                             [&](const std::string& prefix) { return module.starts_with(prefix); });
}

std::string_view key_or_nothing(const QuantSettings* settings) {
  return settings != nullptr ? std::string_view(settings->key) : "";
}

// What a declaration tells a loader about each module.
struct ColumnRules {
  explicit ColumnRules(const Declaration& declaration)
      : blocks_key(declaration.setting("to_quant_block_names").is_null() ? "block_name_to_quantize"
                                                                         : "to_quant_block_names"),
        blocks(flat_texts(declaration.setting(blocks_key))),
        defaults(default_column_settings(declaration)),
        overrides(declaration) {}

  // Returns null for a module that is left plain.
  const QuantSettings* find(std::string_view module) const {
    if (const ModuleOverrides::Rule* rule = overrides.find(module)) return rule->settings.get();
    const bool in_block =
        blocks.empty() ? cut_at_layer(module).has_value() : starts_with_any(module, blocks);
    return in_block ? defaults.get() : nullptr;
  }

  const char* blocks_key;
  Names blocks;  // The prefixes of the layers that are quantized, if the config has them.
  SettingsPtr defaults;
  ModuleOverrides overrides;
};

class ColumnRuleUpdate {
 public:
  ColumnRuleUpdate(Declaration& declaration, const QuantChanges& changes)
      : declaration_(declaration), changes_(changes), layout_(changes.layout), old_(declaration) {
    for (const auto& entry : changes.now)
      if (is_module(entry)) modules_.push_back(&entry);
    for (const auto* entry : changes.arrived)
      if (is_module(*entry)) arrived_.insert(entry);
  }

  void run() {
    if (arrived_.empty() &&
        std::ranges::none_of(changes_.departed, [&](Entry entry) { return is_module(*entry); }))
      return;
    update_blocks();
    if (declaration_.method == QuantMethod::Awq) return;
    if (declaration_.method == QuantMethod::Gptq) update_head();
    update_kinds();
    drop_rules();
    add_rules();
  }

 private:
  using Entry = QuantChanges::Entry;

  bool is_module(const Tensors::value_type& entry) const {
    const auto& [name, tensor] = entry;
    return format_of(tensor) != nullptr ||
           (is_plain(tensor) && is_matrix(name, tensor) && layout_.is_linear(name));
  }

  static const QuantSettings* settings_of(Entry entry) {
    const QuantFormat* format = format_of(entry->second);
    return format != nullptr ? format->settings.get() : nullptr;
  }

  // The first is the name that transformers has for it.
  Names names_of(Entry entry) const {
    Names names = layout_.names().module_aliases(entry->first, entry->second);
    names.emplace_back(module_of(entry->first));
    return names;
  }

  // vLLM matches `dynamic` against the layers that it fuses.
  Names names_with_fused(Entry entry) const {
    Names names = names_of(entry);
    if (declaration_.method != QuantMethod::Gptq) return names;
    if (std::optional<std::string> fused =
            layout_.names().fused_layer(entry->first, entry->second)) {
      if (fused->ends_with('.')) fused->pop_back();
      names.push_back(std::move(*fused));
    }
    return names;
  }

  // Null removes the key.
  void set(const char* key, const Json& value) {
    for (Json* place : declaration_.places()) {
      if (value.is_null())
        place->erase(key);
      else
        (*place)[key] = value;
    }
  }

  void update_blocks() {
    if (old_.blocks.empty()) return;
    std::set<std::string> needed;
    bool is_stale = false;
    for (const Entry entry : modules_) {
      if (settings_of(entry) == nullptr) continue;
      const Names names = names_of(entry);
      const auto layer = cut_at_layer(names.front());
      if (!layer) continue;
      needed.emplace(layer->prefix);
      is_stale |=
          arrived_.contains(entry) && std::ranges::none_of(names, [&](const std::string& name) {
            return starts_with_any(name, old_.blocks);
          });
    }
    if (is_stale) set(old_.blocks_key, needed.size() == 1 ? Json(*needed.begin()) : Json(needed));
  }

  void update_head() {
    const bool is_quantized = std::ranges::any_of(modules_, [&](Entry entry) {
      return settings_of(entry) != nullptr && layout_.is_output_head(entry->first);
    });
    const std::string key(kUsualHead);
    if (is_quantized != (declaration_.setting(key) == true)) set(key.c_str(), is_quantized);
  }

  // Some loaders know no rules, but only which modules of every layer are quantized.
  void update_kinds() {
    const Names listed = flat_texts(declaration_.setting(kKindsKey));
    if (listed.empty() && declaration_.method != QuantMethod::Gptq) return;
    const ModuleRules kinds(listed, ModuleRules::Style::Substring);
    std::set<std::string> quantized, lost;
    bool is_stale = false;
    for (const Entry entry : modules_) {
      const std::string_view module = module_of(entry->first);
      const auto layer = cut_at_layer(module);
      if (!layer || layer->rest.empty()) continue;
      const bool is_listed = listed.empty() || kinds.covers(module);
      if (settings_of(entry) != nullptr) {
        quantized.emplace(layer->rest.substr(1));
        is_stale |= !is_listed && arrived_.contains(entry);
      } else if (is_listed && arrived_.contains(entry) && old_.find(module) != nullptr) {
        lost.emplace(layer->rest.substr(1));
      }
    }
    if (is_stale || !std::ranges::includes(quantized, lost))
      set(kKindsKey, Json::array({Json(quantized)}));
  }

  // Loaders try rules in different orders, so none may stay that is wrong for a module.
  void drop_rules() {
    const std::vector<ModuleOverrides::Rule>& rules = old_.overrides.rules();
    const ModuleRules& matcher = old_.overrides.modules();
    std::unordered_set<std::string_view> dropped;
    for (const Entry entry : arrived_)
      for (const std::string& name : names_of(entry))
        for (const size_t index : matcher.covering(name))
          if (key_or_nothing(rules[index].settings.get()) != key_or_nothing(settings_of(entry)))
            dropped.insert(rules[index].key);
    std::unordered_set<std::string> gone;
    for (const Entry entry : changes_.departed) {
      if (!is_module(*entry)) continue;
      for (const std::string& name : names_with_fused(entry))
        gone.insert(ModuleOverrides::rule_for(declaration_.method, name, settings_of(entry)).first);
    }
    for (const size_t index : matcher.not_understood()) {
      const SettingsPtr& settings = rules[index].settings;
      // The shapes tell everything else that such a rule says.
      for (const char* key : {"sym", "desc_act"})
        if (settings && settings->json.at(key) != old_.defaults->json.at(key))
          fail(
              "the config's rule '{}' sets `{}`, and graftfs cannot tell for which modules; "
              "`dequantize` the whole model first",
              rules[index].key, key);
      dropped.insert(rules[index].key);
    }
    if (const Json& given = declaration_.setting(rules_key()); given.is_object())
      for (const auto& [key, value] : given.get_ref<const Json::object_t&>())
        if (!dropped.contains(key) && !gone.contains(key)) kept_.emplace_back(key, value);
    if (kept_.size() != rules.size()) set(rules_key(), kept_.empty() ? Json() : Json(kept_));
  }

  // Other plain modules were plain without a rule, by the choice of the method's own code.
  bool needs_to_be_excluded(Entry entry, std::string_view name) const {
    return arrived_.contains(entry) || old_.find(name) == nullptr ||
           !old_.overrides.modules().understood();
  }

  void add_rules() {
    const ColumnRules kept(declaration_);
    // Appending to the underlying list avoids a search for each key.
    Json::object_t rules;
    std::unordered_set<std::string> named, keys;
    for (const Entry entry : modules_) {
      const QuantSettings* wanted = settings_of(entry);
      for (const std::string& name : names_with_fused(entry)) {
        if (key_or_nothing(kept.find(name)) == key_or_nothing(wanted) ||
            (wanted == nullptr && !needs_to_be_excluded(entry, name)) || !named.insert(name).second)
          continue;
        auto [key, value] = ModuleOverrides::rule_for(declaration_.method, name, wanted);
        keys.insert(key);
        rules.emplace_back(key, std::move(value));
      }
    }
    if (rules.empty()) return;
    for (const auto& [key, value] : kept_)
      if (!keys.contains(key)) rules.emplace_back(key, value);
    set(rules_key(), Json(std::move(rules)));
  }

  const char* rules_key() const { return ModuleOverrides::key_in_config(declaration_.method); }

  Declaration& declaration_;
  const QuantChanges& changes_;
  const ModelLayout& layout_;
  const ColumnRules old_;
  std::vector<Entry> modules_;
  std::unordered_set<Entry> arrived_;
  Json::object_t kept_;
};

}  // namespace

void update_column_rules(Declaration& declaration, const QuantChanges& changes) {
  ColumnRuleUpdate(declaration, changes).run();
}

}  // namespace graftfs
