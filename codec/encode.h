#pragma once

#include "codec/decode.h"

namespace graftfs {

// Rows that share their scales: one row, or a band of blocks.
struct EncodeBand {
  uint64_t columns;
  std::span<const float> values;
  std::span<const uint32_t> group_of;  // Each column's group, unless the groups follow each other.
  unsigned value_bits;                 // Fewer than a code has, if integers are stored as bytes.
  float global_scale = 1;
  bool has_scales = false;  // The scales are given, and are not fitted to the values.
  Bytes codes, scales;
  std::span<int8_t> zero_points;  // Empty if the codes are symmetric.
  // For integers, the grids that the groups had before, or none. Both are in the scales' dtype.
  ConstBytes old_scales = {}, old_zero_points = {};
  uint64_t first_row = 0;  // In the weight. It seeds the rounding.
};

enum class Encoded : uint8_t { Done, NotFinite, OverGlobalScale };

// The magnitude that a scale of 1 is fitted to.
float code_range(CodeKind kind, unsigned bits);

// The inverse of `decode` for FP8, FP4, and Offset or Signed codes. Each scale is fitted to the
// extremes of its group as in compressed-tensors, but in F32.
//
// A group that still lies near its old grid keeps it, since another would add noise where nothing
// has changed. Its values go up or down by a fixed draw, in proportion to how far they have moved,
// because rounding to nearest would undo a small change such as an adapter's.
Encoded encode(const Encoding& encoding, const EncodeBand& band);

}  // namespace graftfs
