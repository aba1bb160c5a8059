#include "overlay/steps/numbers.h"

#include <cmath>
#include <limits>

#include "codec/dtype.h"

namespace graftfs {

uint64_t side_of(const Node& number) {
  const int64_t side = number.integer();
  if (side < 0 || side > static_cast<int64_t>(kMaxBytes))
    number.refuse("a size must be from 0 to {}, not {}", kMaxBytes, side);
  return static_cast<uint64_t>(side);
}

float to_f32(double value, const Node& where) {
  if (std::abs(value) > std::numeric_limits<float>::max())
    where.refuse("{} does not fit F32, in which the arithmetic is done", value);
  return static_cast<float>(value);
}

}  // namespace graftfs
