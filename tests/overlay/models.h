#pragma once

// Checkpoints that have a config and names, but no values.

#include "overlay/model/checkpoint.h"

namespace graftfs {

using Shapes = std::vector<std::pair<std::string, Shape>>;

inline Checkpoint model_of(const Json& config, const Shapes& shapes = {}) {
  Checkpoint model;
  model.write_json(config);
  for (const auto& [name, shape] : shapes)
    model.tensors.emplace(name, Tensor(Dtype::F32, shape, zero_data(byte_size(Dtype::F32, shape))));
  return model;
}

inline std::vector<std::string_view> codes_of(const Diagnostics& diagnostics) {
  std::vector<std::string_view> codes(diagnostics.all.size());
  std::ranges::transform(diagnostics.all, codes.begin(), [](auto& each) { return each.code.name; });
  return codes;
}

}  // namespace graftfs
