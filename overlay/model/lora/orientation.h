#pragma once

#include "overlay/model/lora/adapter.h"

namespace graftfs {

// Decides which weights are stored as [inputs, outputs]. `fan_in_fan_out` alone cannot: PEFT sets
// it for each module by that module's class, and saves whatever the last one needed.
class LoraOrientation {
 public:
  LoraOrientation(const Tensors& model, const Architecture& architecture,
                  const LoraAdapter& adapter);

  // Throws if the weight fits its factors neither way.
  bool is_transposed(const std::string& name, const AdaptedModule& module) const;

 private:
  const Tensors& model_;
  const Architecture& architecture_;
  bool fan_in_fan_out_;  // As declared, unless a weight's shape contradicts it.
};

}  // namespace graftfs
