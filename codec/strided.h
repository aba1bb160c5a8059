#pragma once

#include <vector>

#include "base/bytes.h"

namespace graftfs {

// One axis of a box of cells, with the bytes between neighbours on either side of a copy.
struct StridedAxis {
  uint64_t extent, in_stride, out_stride;
};

// Copies every cell of a box, in tiles that fit the CPU's cache. The box starts at the first byte
// of each span, and must lie within both.
void copy_strided(std::vector<StridedAxis> box, uint64_t cell_bytes, ConstBytes in, Bytes out);

}  // namespace graftfs
