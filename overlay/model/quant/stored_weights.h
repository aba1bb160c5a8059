#pragma once

#include <optional>
#include <string>
#include <vector>

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Joins each quantized weight of a freshly loaded checkpoint with its scales, under `P.weight`
// (or under `P`, for stacked experts that have no such suffix when they are not quantized). One
// that graftfs cannot decode is joined too, so that it can still be moved.
void group_quantized(Checkpoint& checkpoint);

// Throws, naming the method, if the model is quantized in a way that graftfs does not know. For
// steps that change values, since such a method may keep its codes in tensors of any kind.
void refuse_unknown_quantization(const Checkpoint& checkpoint);

// For a tensor that looks like plain FP8, a neighbour whose name says that it scales it.
std::optional<std::string> find_loose_scale(const Tensors& tensors, const std::string& name);

// Makes the tensor a quantized weight if it has such a scale, and removes the scales. Throws
// for a name that does not say how it scales.
void join_loose_scale(Tensors& tensors, const std::string& name);

// Removes what only a quantized model has a use for, such as the scales of the KV cache, and
// returns how many tensors that were.
size_t drop_leftover_scales(Tensors& tensors);

}  // namespace graftfs
