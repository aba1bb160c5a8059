#pragma once

#include <string_view>

#include "overlay/steps/step.h"

namespace graftfs {

// For steps written `step: DTYPE` or `step: {to: DTYPE, ...}`.
Dtype target_dtype(const Node& arguments);

// The name of BF16, F16 or F32 in a config, such as "bfloat16".
std::string_view config_dtype_name(Dtype dtype);

}  // namespace graftfs
