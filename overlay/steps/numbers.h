#pragma once

// Numbers in the arguments of steps.

#include <cstdint>
#include <optional>
#include <string_view>

#include "overlay/steps/node.h"

namespace graftfs {

// A length along an axis, from 0 to kMaxBytes.
uint64_t side_of(const Node& number);
// Rounds to F32, and refuses at `where` a value that does not fit.
float to_f32(double value, const Node& where);

}  // namespace graftfs
