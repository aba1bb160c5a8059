#pragma once

// Reads the configs of GPTQ, AWQ and AutoRound.

#include "overlay/model/quant/format.h"
#include "overlay/model/quant/module_rules.h"

namespace graftfs {

// Sets the layout. If graftfs does not know it, the method becomes Other, and its name says why.
void choose_column_layout(Declaration& declaration);

// Settings have `bits`, `group_size`, `sym` and `desc_act`. This changes those that are `given`.
SettingsPtr column_settings(Json settings, const Json& given);
SettingsPtr default_column_settings(const Declaration& declaration);

// GPTQ's `dynamic`, or AutoRound's `extra_config`: the modules that have settings of their own.
class ModuleOverrides {
 public:
  struct Rule {
    std::string key;       // As the config has it.
    SettingsPtr settings;  // Null if it leaves its modules plain.
  };

  explicit ModuleOverrides(const Declaration& declaration);

  static const char* key_in_config(QuantMethod method);

  // Makes the rule for exactly one module, as the config holds it.
  static std::pair<std::string, Json> rule_for(QuantMethod method, std::string_view module,
                                               const QuantSettings* settings);

  // Returns the rule that decides, or null.
  const Rule* find(std::string_view module) const;

  const std::vector<Rule>& rules() const { return rules_; }
  const ModuleRules& modules() const { return modules_; }  // It has an entry for each rule.

 private:
  std::vector<std::string> read_rules(const Declaration& declaration);

  std::vector<Rule> rules_;
  ModuleRules modules_;
};

}  // namespace graftfs
