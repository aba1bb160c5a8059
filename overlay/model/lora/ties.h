#pragma once

#include <map>
#include <set>
#include <string>

#include "overlay/model/layout/ties.h"
#include "overlay/model/lora/adapter.h"

namespace graftfs {

// A tensor of the adapter that takes the place of the model's.
struct SavedTensor {
  NamedTensor saved;
  bool in_module_to_save;
};

using SavedTensors = std::map<std::string, SavedTensor>;  // By stored name.

// The name of the output head that the adapter changes, or "".
std::string adapted_head(const LoraAdapter& adapter, const Architecture& architecture);

// If the adapter changes one of several tensors that the model ties together, gives each a tensor
// of its own and says so in the config. A saved tensor that PEFT would load into their shared
// storage becomes the replacement of all. Returns whether it untied them.
bool untie_for_adapter(Checkpoint& model, const Architecture& architecture, const Ties& ties,
                       const std::set<std::string>& merged, SavedTensors& saved, bool keeps_tie);

}  // namespace graftfs
