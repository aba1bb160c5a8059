#pragma once

// Some dialects keep a weight's scales as tensors of their own. These go wherever the weight goes.

#include "overlay/recipe/selection.h"

namespace graftfs {

// Adds the scales that `moves`, which is in name order, leaves out. `tensors` are the model's.
std::vector<Renaming> with_scales(const Checkpoint& model, const Tensors& tensors,
                                  std::vector<Renaming> moves);

// Returns these tensors of the model, and their scales.
Tensors with_scales(const Checkpoint& model, const std::vector<std::string>& names);

}  // namespace graftfs
