#pragma once

#include "overlay/tensor/tensor.h"

namespace graftfs {

// A floating-point tensor, rounded to BF16, F16 or F32.
Tensor cast_tensor(const Tensor& tensor, Dtype to);

}  // namespace graftfs
