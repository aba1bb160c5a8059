#pragma once

// The `qzeros` of GPTQ and AWQ. Plain zero points are a stream of codes, in words of I32.

#include "overlay/model/quant/declaration.h"

namespace graftfs {

struct ZeroCoding {
  ColumnLayout layout;
  unsigned bits;
};

// If the weight is said to be symmetric, its zero points may be stored under any convention.
Tensor plain_zeros(const Tensor& stored, ZeroCoding coding, bool is_said_symmetric);

// No zero point may be 0, on which loaders disagree.
Tensor coded_zeros(const Tensor& plain, ZeroCoding coding);

// Returns stored zero points that are all the middle code.
Tensor symmetric_zeros(const Shape& shape, ZeroCoding coding);

// Gives the bytes of `data`, but only if those zero points are all the middle code.
DataPtr checked_symmetric(DataPtr data, const Tensor& stored, ZeroCoding coding);

}  // namespace graftfs
