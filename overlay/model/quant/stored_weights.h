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

// Throws, naming the method, if graftfs does not know how the model is quantized. Steps that change
// values call it, since such a method may keep its codes in tensors of any kind.
void refuse_unknown_quantization(const Checkpoint& checkpoint);

// For a tensor that looks like plain FP8, finds a neighbour that is named like its scale.
std::optional<std::string> find_loose_scale(const Tensors& tensors, const std::string& name);

// Joins the tensor with its loose scale, if it has one, and removes the scale tensors beside it.
// Throws if the scale's name does not say whether it multiplies.
void join_loose_scale(Tensors& tensors, const std::string& name);

// Removes the tensors that only a quantized model uses, such as KV-cache scales. Returns how many.
size_t drop_leftover_scales(Tensors& tensors);

}  // namespace graftfs
