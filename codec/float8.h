#pragma once

#include <array>

#include "codec/dtype.h"

namespace graftfs {

using Float8Values = std::array<float, 256>;

// The value of each code of an F8 dtype. Null for any other dtype.
const Float8Values* float8_values(Dtype dtype);

}  // namespace graftfs
