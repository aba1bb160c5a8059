#pragma once

// The quantizers of bitsandbytes. Each returns false if a value is NaN or infinite.

#include "base/bytes.h"

namespace graftfs {

// Scales each block of values by its largest magnitude, and gives each value the code of the
// nearest entry of `table`. Sixteen entries give nibbles, the high one first, and 256 give bytes.
// The last block may be short. `magnitudes` are F32, and `block_size` is even and at most 4,096.
[[nodiscard]] bool encode_by_table(std::span<const float> values, std::span<const float> table,
                                   uint64_t block_size, Bytes codes, Bytes magnitudes);

// Scales each row so that its largest magnitude is 127, and rounds it to signed bytes.
[[nodiscard]] bool encode_over_127(std::span<const float> values, uint64_t columns, Bytes codes,
                                   Bytes magnitudes);

}  // namespace graftfs
