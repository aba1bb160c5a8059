#pragma once

// Shape operations on plain tensors of any dtype. All but a true permutation are copies. Each
// throws for a quantized weight, and where a cut would fall inside a byte; the caller adds the
// tensor's name to the error.

#include <cstdint>
#include <vector>

#include "overlay/tensor/tensor.h"

namespace graftfs {

// Counts a negative `axis` from the end. Throws if the shape has no such axis.
size_t resolve_axis(const Shape& shape, int64_t axis);

Tensor zeros(Dtype dtype, Shape shape);
// The same bytes in another shape of as many elements.
Tensor reshape(const Tensor& tensor, Shape shape);

// Places [start, start + length) along `axis`.
Tensor cut(const Tensor& tensor, size_t axis, uint64_t start, uint64_t length);
// The parts must agree in dtype, and in every side but `axis`.
Tensor concatenate(const std::vector<Tensor>& parts, size_t axis);

// Joins tensors of one dtype and shape along a new first axis.
Tensor stack(const std::vector<Tensor>& parts);
// tensor[place], without the first axis.
Tensor take(const Tensor& tensor, uint64_t place);

// Axis i of the result is axis axes[i] of `tensor`, as in numpy's transpose.
Tensor permute(const Tensor& tensor, const std::vector<size_t>& axes);

// The shapes that concatenate and stack give, with their checks. These take quantized weights.
Shape concatenated_shape(const std::vector<Tensor>& parts, size_t axis);
Shape stacked_shape(const std::vector<Tensor>& parts);

}  // namespace graftfs
