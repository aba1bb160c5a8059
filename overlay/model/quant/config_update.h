#pragma once

// Loaders match a compressed-tensors config against their own names for a module, which may not be
// the stored one.

#include <string>
#include <unordered_map>
#include <vector>
#include "overlay/model/layout/model_layout.h"
#include "overlay/model/quant/format.h"
#include "overlay/model/quant/module_rules.h"
#include "overlay/model/quant/settings.h"

namespace graftfs {

// What a step did, as far as a quantization config cares: a name counts as departed and arrived
// when it changes between plain and quantized, or between settings, but not when only values do.
struct QuantChanges {
  using Entry = const Tensors::value_type*;

  QuantChanges(const TensorSnapshot& before, const Tensors& after, const Architecture& described);

  // The name that an arrived plain tensor had before it was renamed or copied, or null.
  Entry origin_of(const Tensor& plain) const;

  const Tensors& now;
  const Architecture& architecture;
  std::vector<Entry> arrived, departed;
  bool first = false;  // The declaration was not written for this model, so all has arrived.

 private:
  std::unordered_map<const Data*, Entry> origins_;
};

// Null for a plain or absent tensor.
const QuantFormat* format_of(const Tensor& tensor);
bool is_plain(const Tensor& tensor);

// The linear layers that transformers makes of the tensor, if they have other names.
std::vector<std::string> transformers_aliases(const Architecture& architecture,
                                              std::string_view name, const Tensor& tensor);
// What SGLang asks about in its place.
std::vector<std::string> sglang_aliases(const Architecture& architecture, std::string_view name,
                                        const Tensor& tensor);
// Those that a config should list: SGLang's only in a view that is for it.
std::vector<std::string> aliases_of(const Architecture& architecture, std::string_view name,
                                    const Tensor& tensor);

// Whether a loader would give this quantized weight the settings that it needs.
bool is_served(const Architecture& architecture, const SettingsIndex& index, std::string_view name,
               const QuantFormat& format);

// Makes the groups of a compressed-tensors declaration target the right weights.
void update_config_groups(Declaration& declaration, const QuantChanges& changes);

// The lists, in a declaration, of modules that are not quantized. Loaders differ in which they
// read.
std::vector<Json*> ignore_lists(Declaration& declaration);
ModuleRules ignore_rules(const Json& list, QuantMethod method);

// The names under which loaders would expect this tensor to be quantized unless they are listed.
// Empty for a tensor that the method never quantizes.
std::vector<std::string> names_to_ignore(const Architecture& architecture, std::string_view name,
                                         const Tensor& tensor, QuantMethod method);

void update_ignore_lists(Declaration& declaration, const QuantChanges& changes);

}  // namespace graftfs
