#pragma once

#include "overlay/tensor/tensor.h"

namespace graftfs {

// The tensor whose element at [i, j, ...] is the element i * strides[0] + j * strides[1] + ... of
// `data`, which ends with the last of them. It is a copy unless the strides transpose it.
Tensor strided_view(Dtype dtype, const Shape& shape, const Shape& strides, DataPtr data);

}  // namespace graftfs
