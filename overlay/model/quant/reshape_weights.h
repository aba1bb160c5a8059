#pragma once

// The cuts and joins of tensor/reshape.h, for tensors that may be quantized weights. The scales
// move with them; a move that cuts across them is an error that points to `dequantize`.

#include <cstdint>
#include <vector>

#include "overlay/tensor/tensor.h"

namespace graftfs {

Tensor cut_weight(const Tensor& weight, size_t axis, uint64_t start, uint64_t length);
Tensor take_weight(const Tensor& weight, uint64_t place);
Tensor concatenate_weights(const std::vector<Tensor>& weights, size_t axis);
Tensor stack_weights(const std::vector<Tensor>& weights);

// Returns every `count`th index of an axis, starting at `place`.
Tensor take_alternate(const Tensor& weight, size_t axis, uint64_t place, uint64_t count);

// The axis starts with `count` blocks of `length`. Returns the `chosen` blocks, then the remainder.
Tensor pick_blocks(const Tensor& weight, size_t axis, uint64_t count, uint64_t length,
                   const std::vector<uint64_t>& chosen);

// Adds the results of such moves. Block FP8 is stored as loaders expect under the new name:
// `P.weight` with `P.weight_scale_inv`, or a bare `X`, as for stacked experts, with `X_scale_inv`.
void add_weights(Tensors& tensors, const std::vector<NamedTensor>& weights);

}  // namespace graftfs
