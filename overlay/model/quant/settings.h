#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "overlay/model/quant/gptq_config.h"

namespace graftfs {

// One of compressed-tensors' `config_groups`.
struct ConfigGroup {
  std::string name;
  SettingsPtr settings;
  std::vector<std::string> targets;
  ModuleRules rules;

  // Whether it takes every linear layer that no group picks by name.
  bool takes_the_rest() const { return rules.names("Linear"); }
};

// Finds the settings that a declaration gives each module, leaving its ignore list aside.
class SettingsIndex {
 public:
  explicit SettingsIndex(const Declaration& declaration);

  // Returns the module's settings, or null if no config group takes it or a rule excludes it.
  SettingsPtr find(std::string_view module) const;

  // Finds only settings that name the module, and never the default ones.
  SettingsPtr find_by_name(std::string_view module) const;

  // Only the groups that quantize weights are listed.
  const std::vector<ConfigGroup>& groups() const { return groups_; }

  // Whether `find` can be trusted, which it cannot if a rule needs Python's regex features.
  bool understood() const { return !overrides_ || overrides_->modules().understood(); }

 private:
  void read_groups(const Json& config);
  void read_overrides(const Json& overrides, SettingsPtr (*read)(const Json&));

  SettingsPtr default_;
  std::map<std::string, SettingsPtr, std::less<>> by_name_;
  std::vector<ConfigGroup> groups_;
  std::optional<ModuleOverrides> overrides_;
};

// Makes settings whose key has the values at these paths.
SettingsPtr settings_from(Json json, std::initializer_list<std::string_view> paths);

// Returns the object that holds ModelOpt's `quant_algo`.
const Json& modelopt_settings(const Declaration& declaration);

}  // namespace graftfs
