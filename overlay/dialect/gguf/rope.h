#pragma once

#include "overlay/dialect/gguf/settings.h"
#include "overlay/model/checkpoint.h"

namespace graftfs {

// Llama 3's scaling and LongRoPE are tensors in GGUF: a divisor for each frequency.
void add_rope_factors(const ModelSettings& settings, Checkpoint& model);

}  // namespace graftfs
