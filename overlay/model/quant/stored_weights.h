#pragma once

#include <string>
#include <vector>

#include "overlay/model/layout/model_layout.h"

namespace graftfs {

// Joins each quantized weight of a freshly loaded checkpoint with its scales, under `P.weight`
// (or under `P`, for stacked experts that have no such suffix when they are not quantized). One
// that graftfs cannot decode is joined too, so that it can still be moved.
void group_quantized(Checkpoint& checkpoint);

// Brings the quantization keys of the config in line with a step that changed `before`. Throws
// for a mixture of methods that no loader reads.
void update_quantization_config(const TensorSnapshot& before, Checkpoint& checkpoint);

// Throws, naming the method, if the model is quantized in a way that graftfs does not know. For
// steps that change values, since such a method may keep its codes in tensors of any kind.
void refuse_unknown_quantization(const Checkpoint& checkpoint);

// Where the weights and the quantization settings are at odds: one warning for each kind.
std::vector<std::string> quantization_conflicts(const Checkpoint& checkpoint,
                                                const Architecture& architecture);

}  // namespace graftfs
