#pragma once

// Scales that loading does not join to a weight, since no config speaks of them.

#include <optional>
#include <string>

#include "overlay/model/checkpoint.h"

namespace graftfs {

// For a tensor that looks like plain FP8, a neighbour whose name says that it scales it.
std::optional<std::string> find_loose_scale(const Tensors& tensors, const std::string& name);

// Makes the tensor a quantized weight if it has such a scale, and removes the scales. Throws
// for a name that does not say how it scales.
void join_loose_scale(Tensors& tensors, const std::string& name);

// Removes what only a quantized model has a use for, such as the scales of the KV cache, and
// returns how many tensors that were.
size_t drop_leftover_scales(Tensors& tensors);

}  // namespace graftfs
