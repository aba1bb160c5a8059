
#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "overlay/model/layout/experts.h"
#include "overlay/model/quant/config_update.h"

namespace graftfs {
namespace {

constexpr std::string_view kEveryLinearLayer = "Linear";

using WeightsByKey = std::map<std::string_view, std::vector<QuantChanges::Entry>>;

class ConfigGroupUpdate {
 public:
  ConfigGroupUpdate(Declaration& declaration, const QuantChanges& changes)
      : declaration_(declaration),
        changes_(changes),
        old_(declaration),
        groups_(declaration.config["config_groups"]) {
    if (!groups_.is_object()) groups_ = Json::object();
    for (const auto& entry : changes.now) {
      const QuantFormat* format = format_of(entry.second);
      if (format != nullptr && !format->settings->key.empty())
        members_[format->settings->key].push_back(&entry);
      else if (!is_plain(entry.second))
        all_known_ = false;
    }
  }

  void run() {
    for (const ConfigGroup& group : old_.groups()) prune(group);
    for (const auto& [key, weights] : members_)
      if (!names_.contains(key)) add_group(*format_of(weights.front()->second)->settings);
    WeightsByKey unserved = find_unserved();
    if (move_class_target(unserved)) unserved = find_unserved();
    for (const auto& [key, weights] : unserved) {
      Json& targets = targets_of(key);
      for (const auto* entry : weights) targets.push_back(module_of(entry->first));
    }
    add_aliases();
    for (const ConfigGroup& group : old_.groups())
      if (groups_.contains(group.name) && !group.targets.empty() &&
          groups_[group.name]["targets"].empty())
        remove_group(group.name);
    if (regrouped_) finish_regrouping();
  }

 private:
  Json& targets_of(std::string_view key) { return groups_[names_.at(key)]["targets"]; }

  // Returns every name under which a loader may match the module.
  std::vector<std::string> modules_of(QuantChanges::Entry entry) const {
    std::vector<std::string> modules =
        changes_.layout.names().module_aliases(entry->first, entry->second);
    modules.emplace_back(module_of(entry->first));
    return modules;
  }

  void add_aliases() {
    if (members_.size() < 2 && std::ranges::any_of(old_.groups(), &ConfigGroup::takes_the_rest) &&
        !regrouped_)
      return;
    const SettingsIndex index(declaration_);
    std::unordered_set<std::string> added;
    for (const auto& [key, weights] : members_)
      for (const auto* entry : weights)
        for (std::string& alias :
             changes_.layout.names().module_aliases(entry->first, entry->second))
          if (const SettingsPtr found = index.find(alias);
              (!found || found->key != key) && added.insert(alias).second)
            targets_of(key).push_back(std::move(alias));
  }

  void remove_group(const std::string& name) {
    groups_.erase(name);
    regrouped_ = true;
  }

  void prune(const ConfigGroup& group) {
    const std::string& key = group.settings->key;
    if (all_known_ && !members_.contains(key)) return remove_group(group.name);
    names_.emplace(key, group.name);
    std::vector<bool> wrong(group.targets.size());
    for (const auto* entry : changes_.arrived) {
      const QuantFormat* format = format_of(entry->second);
      if (format != nullptr && !format->settings->key.empty() && format->settings->key != key)
        for (const std::string& module : modules_of(entry))
          group.rules.mark_covering(module, wrong);
    }
    std::unordered_set<std::string> gone;
    for (const auto* entry : changes_.departed)
      if (!is_plain(entry->second))
        for (std::string& module : modules_of(entry)) gone.insert(std::move(module));
    Json kept = Json::array();
    for (size_t index = 0; index < wrong.size(); ++index)
      if (!wrong[index] && !gone.contains(group.targets[index]))
        kept.push_back(group.targets[index]);
    groups_[group.name]["targets"] = std::move(kept);
  }

  void add_group(const QuantSettings& settings) {
    std::string name;
    for (size_t number = groups_.size(); name.empty() || groups_.contains(name); ++number)
      name = fmt::format("group_{}", number);
    groups_[name] = settings.json;
    groups_[name]["targets"] = Json::array();
    names_.emplace(settings.key, name);
    regrouped_ = true;
  }

  // Finds the weights that the config gives wrong settings, unless it did so before the step too.
  WeightsByKey find_unserved() const {
    const SettingsIndex index(declaration_);
    const auto has_arrived = [&](QuantChanges::Entry entry) {
      return std::ranges::binary_search(changes_.arrived, entry->first, {},
                                        &Tensors::value_type::first);
    };
    WeightsByKey unserved;
    for (const auto& [key, weights] : members_) {
      for (const auto* entry : weights) {
        const QuantFormat& format = *format_of(entry->second);
        if (!is_served(changes_.layout, index, entry->first, format) &&
            (has_arrived(entry) || is_served(changes_.layout, old_, entry->first, format)))
          unserved[key].push_back(entry);
      }
    }
    return unserved;
  }

  // Loaders search targets one by one, so the largest group should be the one that needs none.
  bool move_class_target(const WeightsByKey& unserved) {
    const auto holder = std::ranges::find_if(old_.groups(), &ConfigGroup::takes_the_rest);
    if (holder == old_.groups().end() || unserved.empty() || !all_known_) return false;
    const auto& [key, weights] =
        *std::ranges::max_element(unserved, {}, [](const auto& set) { return set.second.size(); });
    if (const auto held = members_.find(holder->settings->key); held != members_.end()) {
      if (held->second.size() >= weights.size()) return false;
      std::erase(groups_[holder->name]["targets"].get_ref<Json::array_t&>(),
                 Json(kEveryLinearLayer));
    }
    targets_of(key).push_back(kEveryLinearLayer);
    return true;
  }

  void finish_regrouping() {
    std::set<std::string> formats;
    const SettingsIndex index(declaration_);
    for (const ConfigGroup& group : index.groups())
      if (std::string format = text_at(group.settings->json, "format"); !format.empty()) {
        groups_[group.name]["format"] = format;
        formats.insert(std::move(format));
      }
    put_experts_first();
    if (!formats.empty())
      declaration_.config["format"] = formats.size() == 1 ? *formats.begin() : "mixed-precision";
  }

  // transformers decodes routed experts by the first group, whatever targets them.
  void put_experts_first() {
    const auto is_expert = [](const auto* entry) { return is_routed_expert(entry->first); };
    for (const auto& [key, weights] : members_) {
      if (std::ranges::none_of(weights, is_expert) || !groups_.contains(names_.at(key))) continue;
      Json ordered = Json::object();
      ordered[names_.at(key)] = nullptr;
      ordered.update(groups_);
      groups_ = std::move(ordered);
      return;
    }
  }

  Declaration& declaration_;
  const QuantChanges& changes_;
  const SettingsIndex old_;
  Json& groups_;
  WeightsByKey members_;
  std::map<std::string_view, std::string> names_;  // The group that takes each key.
  bool all_known_ = true, regrouped_ = false;
};

}  // namespace

bool is_served(const ModelLayout& layout, const SettingsIndex& index, std::string_view name,
               const QuantFormat& format) {
  const std::string_view module = module_of(name);
  // vLLM does not count a head as a linear layer, and no loader counts an embedding as one.
  const bool by_name = format.declaration->method == QuantMethod::CompressedTensors &&
                       (layout.is_head(name) || layout.is_embedding(name));
  const SettingsPtr settings = by_name ? index.find_by_name(module) : index.find(module);
  return settings && settings->key == format.settings->key;
}

void update_config_groups(Declaration& declaration, const QuantChanges& changes) {
  const auto not_plain = [](const auto* entry) { return !is_plain(entry->second); };
  if (std::ranges::any_of(changes.arrived, not_plain) ||
      std::ranges::any_of(changes.departed, not_plain))
    ConfigGroupUpdate(declaration, changes).run();
}

}  // namespace graftfs
