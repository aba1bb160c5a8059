#pragma once

#include <optional>

#include "overlay/model/checkpoint.h"

namespace graftfs {

// Some families compute with 1 + w, and mlx_lm.convert stores that sum where the Hub has w.
// Whether this model's norms hold the sum; null if there is no telling.
std::optional<bool> has_mlx_norms(const Checkpoint& model);

}  // namespace graftfs
