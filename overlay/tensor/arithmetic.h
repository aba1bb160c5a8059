#pragma once

// Element-wise arithmetic on plain tensors, computed when read.

#include "overlay/tensor/tensor.h"

namespace graftfs {

// The data of a tensor that arithmetic can read. Throws for any other.
DataPtr float_data(const Tensor& tensor);

Tensor add_to_tensor(const Tensor& tensor, float value);
Tensor scale_tensor(const Tensor& tensor, float value);

// A floating-point tensor, rounded to BF16, F16 or F32.
Tensor cast_tensor(const Tensor& tensor, Dtype to);

}  // namespace graftfs
