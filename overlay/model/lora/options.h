#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "overlay/model/pattern.h"

namespace graftfs {

// A number with exceptions for some modules, as `r` with `rank_pattern`.
class PerModuleSetting {
 public:
  PerModuleSetting(const Json& config, std::string_view key, std::string_view pattern_key);

  // The first exception wins that matches all of `module`, or all that follows one of its dots.
  double of(std::string_view module) const;

  // Gives this very module a value, which no exception overrules.
  void set(const std::string& module, double value) { own_[module] = value; }

 private:
  double usual_;
  std::map<std::string, double, std::less<>> own_;
  std::vector<double> exceptions_;
  // Both hold indexes into exceptions_. Some adapters list every module, so names are looked up.
  std::map<std::string, size_t, std::less<>> names_;
  std::vector<std::pair<Pattern, size_t>> expressions_;
};

// Translates mlx-lm's settings into a PEFT config.
Json as_peft_config(const Json& mlx_config);

// What a PEFT adapter's config says about merging it.
struct LoraOptions {
  // Throws for an option that would change the merge and is not implemented. The caller adds
  // where the config lies.
  explicit LoraOptions(const Json& config);

  double scale_of(std::string_view module) const;

  // Whether the module is, or lies in, one of `modules_to_save`.
  bool saves(std::string_view module) const;

  // Returns the rows that `trainable_token_indices` gives the module, if any.
  std::vector<uint64_t> trained_tokens(std::string_view module) const;

  PerModuleSetting rank, alpha;
  bool rank_stabilized, dora, has_bias, fan_in_fan_out, keeps_tie;
  // How the class's name ends, as in "TokenClassification". Empty unless the task has a head that
  // a language model lacks.
  std::string task;
  std::string base_class;  // PEFT records it only for an adapter without a task_type.
  // Before 0.19, PEFT took a stack's last axis for the outputs, whatever it was.
  bool knows_stack_axes;
  std::vector<std::string> modules_to_save, target_parameters;
  Json token_indices;
};

}  // namespace graftfs
