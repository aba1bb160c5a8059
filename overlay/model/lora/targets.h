#pragma once

#include <string>
#include <vector>

#include "overlay/model/layout/name_map.h"
#include "overlay/model/lora/adapter.h"

namespace graftfs {

// A pair of an adapter's factors, with the tensor that they change.
struct LoraTarget {
  const AdaptedModule* module;
  std::string name;     // In memory.
  std::string setting;  // What `rank_pattern` and `alpha_pattern` match.
  bool is_parameter;    // One of `target_parameters`.
  Sites sites;          // Empty if the model lacks it.
};

std::vector<LoraTarget> find_targets(const LoraAdapter& adapter, const SiteIndex& index);

// Throws, naming the adapter's tensor, if the model has no such name.
Tensor& adapter_target(Tensors& tensors, const std::string& name, const NamedTensor& user);

}  // namespace graftfs
