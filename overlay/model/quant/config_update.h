#pragma once

// Keeps a model's quantization config in line with its weights, and checks that it is.

#include <unordered_map>

#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/settings.h"

namespace graftfs {

// Updates the config after a step changed the tensors from `before`. Throws for a mixture of
// methods that no loader reads. Returns the new method if the declaration was replaced or removed.
std::optional<QuantMethod> update_quantization_config(const TensorSnapshot& before,
                                                      Checkpoint& checkpoint);

// Reports each way in which the weights and the config are at odds.
void check_quantization_config(const Checkpoint& checkpoint, const ModelLayout& layout,
                               Diagnostics& diagnostics);

// Lists the changes of a step that matter to a quantization config. A name both departs and arrives
// if it changes between plain and quantized, or between settings, but not if only its values do.
struct QuantChanges {
  using Entry = const Tensors::value_type*;

  QuantChanges(const TensorSnapshot& before, const Tensors& after, const ModelLayout& described);

  // Returns the entry that an arrived plain tensor was renamed or copied from, or null.
  Entry origin_of(const Tensor& plain) const;

  // Takes out of `arrived` the tensors that the declaration was written for.
  void leave_out_known(const Declaration& declaration);

  const Tensors& now;
  const ModelLayout& layout;
  std::vector<Entry> arrived, departed;  // In name order.
  bool first = false;  // The declaration is new to this model, so every tensor has arrived.

 private:
  std::unordered_map<const Data*, Entry> origins_;
};

// Whether a loader would give this quantized weight the settings that it needs.
bool is_served(const ModelLayout& layout, const SettingsIndex& index, std::string_view name,
               const QuantFormat& format);

// Makes the groups of a compressed-tensors declaration target the right weights.
void update_config_groups(Declaration& declaration, const QuantChanges& changes);

// Brings the rules and lists of GPTQ, AWQ or AutoRound that say what is quantized up to date.
void update_column_rules(Declaration& declaration, const QuantChanges& changes);

// Returns the lists of modules that are not quantized. Loaders differ in which they read.
std::vector<Json*> ignore_lists(Declaration& declaration);

ModuleRules ignore_rules(const Json& list, QuantMethod method);

// Returns the names that an ignore list needs, so that loaders do not expect this tensor to be
// quantized. There are none for a tensor that the method never quantizes.
Names names_to_ignore(const ModelLayout& layout, std::string_view name, const Tensor& tensor,
                      QuantMethod method);

void update_ignore_lists(Declaration& declaration, const QuantChanges& changes);

}  // namespace graftfs
