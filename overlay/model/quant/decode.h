#pragma once

#include "overlay/tensor/tensor.h"

namespace graftfs {

// A quantized weight as BF16, F16 or F32, computed when read. Throws, with the cause, if its
// format has a `problem`.
Tensor decoded(const Tensor& weight, Dtype dtype);

}  // namespace graftfs
