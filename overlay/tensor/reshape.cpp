#include "overlay/tensor/reshape.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/error.h"

namespace graftfs {
namespace {

std::string layout_text(const Tensor& tensor) {
  return fmt::format("{} {}", dtype_name(tensor.dtype()), shape_text(tensor.shape()));
}

void require_axis(const Shape& shape, size_t axis) {
  resolve_axis(shape, static_cast<int64_t>(axis));
}

// How many times the axes before `axis` repeat the rest.
uint64_t rows_before_axis(const Shape& shape, size_t axis) {
  return element_count({shape.begin(), shape.begin() + static_cast<ptrdiff_t>(axis)});
}

// The bytes that `places` along `axis` take in each of those rows.
uint64_t bytes_along_axis(const Tensor& tensor, size_t axis, uint64_t places) {
  const Shape& shape = tensor.shape();
  const Shape inner(shape.begin() + static_cast<ptrdiff_t>(axis) + 1, shape.end());
  const uint64_t elements = places * element_count(inner), block = dtype_block(tensor.dtype());
  const uint64_t bits = elements / block * dtype_bits(tensor.dtype());
  if (bits % 8 != 0 || elements % block != 0)
    fail("index {} along axis {} of {} is inside a byte; choose one on a byte boundary", places,
         axis, layout_text(tensor));
  return bits / 8;
}

}  // namespace

size_t resolve_axis(const Shape& shape, int64_t axis) {
  const auto rank = static_cast<int64_t>(shape.size());
  if (axis < -rank || axis >= rank) fail("shape {} has no axis {}", shape_text(shape), axis);
  return static_cast<size_t>(axis < 0 ? axis + rank : axis);
}

Tensor zeros(Dtype dtype, Shape shape) {
  DataPtr data = zero_data(byte_size(dtype, shape));
  return {dtype, std::move(shape), std::move(data)};
}

Tensor reshape(const Tensor& tensor, Shape shape) {
  const DataPtr& data = tensor.data();
  if (shape == tensor.shape()) return tensor;
  if (element_count(shape) != element_count(tensor.shape()))
    fail("shape {} cannot become {}", shape_text(tensor.shape()), shape_text(shape));
  return {tensor.dtype(), std::move(shape), data};
}

Tensor cut(const Tensor& tensor, size_t axis, uint64_t start, uint64_t length) {
  const DataPtr& data = tensor.data();
  Shape shape = tensor.shape();
  require_axis(shape, axis);
  const uint64_t side = std::exchange(shape[axis], length);
  if (start > side || length > side - start)
    fail("axis {} of {} does not have {} entries from index {}", axis, layout_text(tensor), length,
         start);
  if (length == side) return tensor;
  if (element_count(shape) == 0) return zeros(tensor.dtype(), std::move(shape));

  const uint64_t begin = bytes_along_axis(tensor, axis, start);
  const uint64_t end = bytes_along_axis(tensor, axis, start + length);
  const uint64_t stride = bytes_along_axis(tensor, axis, side);
  DataPtr kept = weave(rows_before_axis(shape, axis), {{data, begin, end - begin, stride}});
  return {tensor.dtype(), std::move(shape), std::move(kept)};
}

Shape concatenated_shape(const std::vector<Tensor>& parts, size_t axis) {
  const Tensor& first = parts.at(0);
  Shape shape = first.shape();
  require_axis(shape, axis);
  uint64_t total = 0;
  for (const Tensor& part : parts) {
    if (part.shape().size() == shape.size()) shape[axis] = part.shape()[axis];
    if (part.dtype() != first.dtype() || part.shape() != shape)
      fail(
          "{} and {} cannot be joined along axis {}; the dtype and the other dimensions must match",
          layout_text(first), layout_text(part), axis);
    total += shape[axis];
    if (total > kMaxBytes) fail("the joined axis overflows the limit of 1 PiB");
  }
  shape[axis] = total;
  return shape;
}

Tensor concatenate(const std::vector<Tensor>& parts, size_t axis) {
  Shape shape = concatenated_shape(parts, axis);
  const Dtype dtype = parts.front().dtype();
  std::vector<Segment> segments;
  for (const Tensor& part : parts) {
    if (part.data()->size() == 0) continue;
    const uint64_t length = bytes_along_axis(part, axis, part.shape()[axis]);
    segments.push_back({part.data(), 0, length, length});
  }
  if (byte_size(dtype, shape) == 0) return zeros(dtype, std::move(shape));
  DataPtr data = weave(rows_before_axis(shape, axis), std::move(segments));
  return {dtype, std::move(shape), std::move(data)};
}

Shape stacked_shape(const std::vector<Tensor>& parts) {
  const Tensor& first = parts.at(0);
  for (const Tensor& part : parts)
    if (part.dtype() != first.dtype() || part.shape() != first.shape())
      fail("{} and {} cannot be stacked; the dtype and the shape must agree", layout_text(first),
           layout_text(part));
  Shape shape = first.shape();
  if (shape.size() >= kMaxRank) fail("a tensor can have at most {} axes", kMaxRank);
  shape.insert(shape.begin(), parts.size());
  return shape;
}

Tensor stack(const std::vector<Tensor>& parts) {
  Shape shape = stacked_shape(parts);
  std::vector<DataPtr> data(parts.size());
  std::ranges::transform(parts, data.begin(), &Tensor::data);
  return {parts.front().dtype(), std::move(shape), join(data)};
}

Tensor take(const Tensor& tensor, uint64_t place) {
  const Tensor taken = cut(tensor, 0, place, 1);
  return reshape(taken, {taken.shape().begin() + 1, taken.shape().end()});
}

}  // namespace graftfs
