#pragma once

#include "overlay/model/checkpoint.h"
#include "overlay/model/gguf/settings.h"

namespace graftfs {

// Llama 3's scaling and LongRoPE are tensors in GGUF: a divisor for each frequency.
void add_rope_factors(const ModelSettings& settings, Checkpoint& model);

}  // namespace graftfs
