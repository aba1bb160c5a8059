#pragma once

#include "overlay/checkpoint.h"

namespace graftfs {

// Joins each quantized weight of a freshly loaded checkpoint with its scales, under `P.weight`.
void group_quantized(Checkpoint& checkpoint);

// Brings the quantization keys of the config in line with a step that changed `before`.
void follow_quantization(const Tensors& before, Checkpoint& checkpoint);

}  // namespace graftfs
