#pragma once

#include <fmt/core.h>

#include "codec/strided.h"
#include "overlay/tensor/data.h"

namespace graftfs {

// The input that is held at a time.
inline constexpr uint64_t kPermuteTileBytes = 1 * kMiB;
// Reading this many bytes more costs about as much as one more read.
inline constexpr uint64_t kPermuteReadCost = 4 * kKiB;

// A permutation in its simplest form: no axis has size 1, axes that stay neighbours are one,
// and those that stay last are part of the cell.
struct CellOrder {
  uint64_t cell_bytes;
  std::vector<StridedAxis> axes;  // In the output's order. Empty if no byte moves.

  uint64_t input_offset(uint64_t output_offset) const {
    uint64_t offset = output_offset % cell_bytes;
    for (const StridedAxis& axis : axes)
      offset += output_offset / axis.out_stride % axis.extent * axis.in_stride;
    return offset;
  }

  std::string definition() const {
    std::string text = fmt::format("permute 1 cell {}", cell_bytes);
    for (const StridedAxis& axis : axes) text += fmt::format(" {}x{}", axis.extent, axis.in_stride);
    return text;
  }
};

// Makes the output band by band, in a job. Use it for cells too short to be read one by one.
DataPtr permute_in_bands(const DataPtr& input, const CellOrder& order);

}  // namespace graftfs
