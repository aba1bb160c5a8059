#pragma once

// Tensors of ggml's block types, computed when read.

#include "overlay/tensor/tensor.h"

namespace graftfs {

// A BF16, F16 or F32 tensor as one of those, or as a type that encode_blocks gives.
Tensor encoded_as(const Tensor& tensor, Dtype dtype);
// As F32, for a type that can_decode_blocks.
Tensor decoded_blocks(const Tensor& tensor);
// The experts of gpt-oss with the same codes, as [experts, outputs, inputs].
Tensor repacked_mxfp4(const Quantized& weight);

}  // namespace graftfs
